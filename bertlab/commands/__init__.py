"""One module per command: config in, result out.

Each has a `COMMAND` and a `conf/NAME.yaml`. It imports heavy libraries only inside its `run`, so that
help and config errors come at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bertlab.compose import hydra_settings
from bertlab.compose.request import Request
from bertlab.config.schema import Settings

SUMMARIES = {
    "train": "fine-tune or distil a model",
    "eval": "score a model and write its predictions",
    "audit": "list the rows whose labels look wrong",
    "pretrain": "train a masked language model on shards",
    "prepare": "turn raw text into HDF5 shards",
    "predict": "label new input",
    "index": "keep a passage cache level with a folder of documents, or with tables",
    "ask": "put questions to a passage cache",
    "serve": "answer HTTP requests with a model",
    "push": "upload a run's model to the Hugging Face Hub",
    "embed": "write sentence and token vectors",
    "convert": "turn a Paddle, NVIDIA or training checkpoint into a transformers folder",
    "export": "write a model as ONNX graphs for serving",
    "compress": "find the fastest model that keeps a share of the score",
    "benchmark": "measure throughput, latency, FLOPs and memory",
    "compare": "put runs side by side",
    "submission": "gather GLUE test predictions into the benchmark's zip",
    "samples": "write the small files that the README and the tutorials use",
}


@dataclass(frozen=True)
class Command:
    schema: type[Settings]
    run: Callable[[Any], None]  # Takes an instance of `schema`.
    examples: Sequence[str]
    configure: Callable[[Request], dict[str, Any]] = Request.compose
    preview: Callable[[dict[str, Any]], dict[str, Any]] = dict  # Fills in, for --cfg, what the run would.

    def config(self, request: Request) -> dict[str, Any]:
        """Of a single run."""
        config = self.configure(request)
        hydra_settings.check_supported(request)
        hydra_settings.check_own_keys(request, config)
        return hydra_settings.with_run_dir(request, config)
