"""What `bertlab export` writes: the graphs, and all else that a server needs to feed and read them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertlab.data.batch import Batch
from bertlab.data.features import collate
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.inference.embedder import Embedder
from bertlab.inference.predictor import Predictor
from bertlab.inference.writers import checksums_in
from bertlab.interop.onnx.export import OnnxExport, task_graphs
from bertlab.interop.onnx.graphs import SentenceGraph, SigmoidGraph, WindowedGraph
from bertlab.models.architectures.base import OWN_HEAD
from bertlab.models.encoder import load_encoder
from bertlab.models.io.load import trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.runs.publishing import public_name, without_paths
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import task_of
from bertlab.tasks.windows import MOST_TOKENS, mean_over_windows, windowed
from bertlab.training.runtime.precision import Precision

EXPORT_FORMAT, MATCHING_EXPORT_FORMAT = 1, 2  # In the second, `passage_states` has the token ids too.


def export(stored: StoredModel, checkpoint: str, folder: Path, *, int8: bool) -> dict[str, Any]:
    """Fill the existing `folder`, and return the content of its export.json. `checkpoint` names the model."""
    if stored.variant == "ngrams":
        raise UserError(
            f"{checkpoint} has an n-gram encoder, whose matching of n-grams ONNX cannot express. "
            "Serve it with bertlab.load."
        )
    if not isinstance(task := task_of(stored, checkpoint), TextTask):
        raise UserError(f"{stored.location} is a speech model, and only text models can be exported.")
    if getattr(stored.config, OWN_HEAD, None):
        raise UserError(f"{checkpoint} has its task's own head, which is not exported. Use bertlab.load.")
    gives_vectors = task.head_kind == "embedding"
    onnx, described = (_of_vectors if gives_vectors else _of_logits)(stored, task)
    is_matching = onnx.layout is not None and onnx.layout.join == "match"
    about = {
        "format": MATCHING_EXPORT_FORMAT if is_matching else EXPORT_FORMAT,
        "checkpoint": public_name(checkpoint),
        "graphs": list(onnx.graphs),
        "weights": "int8" if int8 else "fp32",
        "largest_difference": onnx.write(folder, int8=int8),
        "max_length": onnx.encoder.max_length,
        **described,
    }
    # Some tokenizer files switch on a length of their own, which `tokenizers` alone would apply.
    onnx.tokenizer.backend_tokenizer.no_truncation()
    onnx.tokenizer.backend_tokenizer.no_padding()
    onnx.tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"
    atomic.write_json(settings, without_paths(json.loads(settings.read_bytes())))
    atomic.write_json(folder / "export.json", about | {"crc32": checksums_in(folder)})
    return about


def _of_logits(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, dict[str, Any]]:
    """The graphs, and their part of export.json."""
    predictor = Predictor(stored, task, Precision.choose("32", torch.device("cpu")), 1, max_length=None)
    task, layout, tokenizer = predictor.task, stored.decomposition, predictor.tokenizer
    model = trained_model(stored, task.head)  # A second copy: the first has packed layers by now.
    encoder, reads_types = predictor.encoder, predictor.network.reads_types
    graphs = task_graphs(model, task.head_kind, reads_types, layout, tokenizer.all_special_ids)
    has_windows = bool(getattr(task, "windows", None)) and not task.has_pairs
    if has_windows:
        width = encoder.room(pair=False)
        graphs["model.onnx"] = WindowedGraph(model, reads_types, encoder, width - width // 4, MOST_TOKENS)
        task = task.but(windows=None)  # They are no longer the server's concern.
    elif predictor.has_sigmoid:
        graphs["model.onnx"] = SigmoidGraph(model, reads_types)

    def outputs(inputs: Sequence[Tokens]) -> Tensor:
        if has_windows:
            lead = encoder.leading_specials
            texts = [
                one.input_ids[lead : lead + len(one.input_ids) - encoder.max_length + width] for one in inputs
            ]
            batch = _batch_of([windowed(text, None, encoder, task.cached)[0] for text in texts])
            return mean_over_windows(predictor.runner.logits(batch), batch)
        logits = predictor.runner.logits(_batch_of(inputs))
        return logits.sigmoid() if predictor.has_sigmoid else logits

    described = task.export_data(stored) | (
        {"max_length": MOST_TOKENS + encoder.max_length - width} if has_windows else {}
    )
    if layout is not None:
        described["decomposition"] = layout.model_dump() | _segment_templates(encoder)
        described["cache_model"] = predictor.indexer.fingerprint
    return OnnxExport(graphs, outputs, tokenizer, encoder, layout), described


def _of_vectors(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, dict[str, Any]]:
    embedder = Embedder(stored.location, device="cpu")
    pipeline, own = embedder.pipeline, embedder.pipeline.task.recipe
    if own is None:
        raise UserError(f"{stored.location} has lost its modules.json, which says how it makes its vectors.")
    model, _ = load_encoder(stored)
    graph = SentenceGraph(model, embedder.network.network.reads_types, own.head, not own.pools_prompt)

    def vectors(inputs: Sequence[Tokens]) -> Tensor:
        batch = _batch_of(inputs)
        return pipeline.task.vectors(pipeline.runner.logits(batch), batch)

    prompts = {
        name: {
            "text": text,
            "unpooled_tokens": pipeline.task.with_prompt(name).unpooled_tokens(pipeline.encoder),
        }
        for name, text in own.prompts.items()
    }
    described = task.export_data(stored)
    described["embedding"] = {
        "normalize": embedder.normalize,
        "similarity": own.similarity,
        "lower_case": own.lower_case,
        "prompts": prompts,
        "default_prompt": own.default_prompt,
    }
    return OnnxExport({"model.onnx": graph}, vectors, pipeline.tokenizer, pipeline.encoder, None), described


def _batch_of(inputs: Sequence[Tokens]) -> Batch:
    return collate([{**one._asdict(), "target": 0} for one in inputs])


def _segment_templates(encoder: InputEncoder) -> dict[str, Any]:
    """For each segment, the special tokens before and after its text, and its type id."""
    placeholder = -1
    ids, types, (split, _) = encoder.join([placeholder], [placeholder])
    templates = {}
    for side, part in (("first", slice(split)), ("second", slice(split, None))):
        text = ids[part].index(placeholder)
        templates[side] = {
            "before": ids[part][:text],
            "after": ids[part][text + 1 :],
            "type_id": types[part][text],
        }
    return templates
