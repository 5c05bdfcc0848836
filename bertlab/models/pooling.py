"""An embedding model: a bare encoder whose config says how its states become one vector of length 1."""

from pathlib import Path
from typing import Any, Literal

from torch import Tensor
from torch.nn.functional import normalize

from bertlab.runs import atomic

POOLING = "embedding_pooling"  # The config's key.
Pooling = Literal["mean", "first"]
SENTENCE_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json")


def pooling_of(config: Any) -> Pooling | None:
    return getattr(config, POOLING, None)


def unit_vectors(_model: Any, pooled: Tensor) -> Tensor:
    return normalize(pooled if pooled.element_size() > 2 else pooled.float(), dim=-1)


def mean(states: Tensor, weights: Tensor) -> Tensor:
    """[..., tokens, hidden] and [..., means, tokens] to [..., means, hidden], for packed or padded tokens.

    Unlike a scatter-add, a product is deterministic.
    """
    return (weights / weights.sum(-1, keepdim=True)).to(states.dtype) @ states


def pool(mode: str | None, states: Tensor, mask: Tensor) -> Tensor:
    """[inputs, length, hidden] and [inputs, length] to [inputs, hidden]."""
    return states[:, 0] if mode == "first" else mean(states, mask[:, None])[:, 0]


def from_padded(model: Any, states: Tensor, mask: Tensor) -> Tensor:
    return unit_vectors(model, pool(pooling_of(model.config), states, mask))


def write_sentence_files(folder: Path, config: Any, max_length: int) -> None:
    """For sentence-transformers, in the older of its two forms, which text-embeddings-inference needs."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    pooling = {
        "word_embedding_dimension": config.hidden_size,
        "pooling_mode_cls_token": pooling_of(config) == "first",
        "pooling_mode_mean_tokens": pooling_of(config) == "mean",
    }
    contents = modules, {"max_seq_length": max_length, "do_lower_case": False}, pooling
    for name, content in zip(SENTENCE_FILES, contents, strict=True):
        atomic.write_json(folder / name, content)
