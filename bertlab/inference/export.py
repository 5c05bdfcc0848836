"""What `bertlab export` writes: the graphs, and all else that a server needs to feed and read them."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertlab.data.batch import Batch
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.inference.embedder import Embedder
from bertlab.inference.predictor import Predictor
from bertlab.interop.onnx.export import OnnxExport, SentenceGraph, task_graphs
from bertlab.models.architectures.registry import OWN_HEAD
from bertlab.models.encoder import load_encoder
from bertlab.models.io.load import trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import task_of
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
    gives_vectors = task.for_model(stored).output == "vectors"
    onnx, described = (_of_vectors if gives_vectors else _of_logits)(stored, task)
    is_matching = onnx.layout is not None and onnx.layout.join == "match"
    about = {
        "format": MATCHING_EXPORT_FORMAT if is_matching else EXPORT_FORMAT,
        "checkpoint": checkpoint,
        "graphs": list(onnx.graphs),
        "weights": "int8" if int8 else "fp32",
        "largest_difference": onnx.write(folder, int8=int8),
        "max_length": onnx.encoder.max_length,
        **described,
    }
    atomic.write_json(folder / "export.json", about)
    # Some tokenizer files switch on a length of their own, which `tokenizers` alone would apply.
    onnx.tokenizer.backend_tokenizer.no_truncation()
    onnx.tokenizer.backend_tokenizer.no_padding()
    onnx.tokenizer.save_pretrained(folder)
    return about


def _of_logits(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, dict[str, Any]]:
    """The graphs, and their part of export.json."""
    predictor = Predictor(stored, task, Precision.choose("32", torch.device("cpu")), 1, max_length=None)
    task, layout, tokenizer = predictor.task, stored.decomposition, stored.tokenizer()
    model = trained_model(stored, task.head)  # A second copy: the first has packed layers by now.
    graphs = task_graphs(
        model, task.head_kind, predictor.network.reads_types, layout, tokenizer.all_special_ids
    )

    described = task.export_data(stored)
    if layout is not None:
        described["decomposition"] = layout.model_dump() | _segment_templates(predictor.encoder)
        described["cache_model"] = predictor.indexer.fingerprint
    return OnnxExport(graphs, predictor.runner.logits, tokenizer, predictor.encoder, layout), described


def _of_vectors(stored: StoredModel, task: TextTask) -> tuple[OnnxExport, dict[str, Any]]:
    embedder = Embedder(stored.location, device="cpu")
    pipeline, own = embedder.pipeline, embedder.pipeline.task.recipe
    if own is None:
        raise UserError(f"{stored.location} has lost its modules.json, which says how it makes its vectors.")
    model, _ = load_encoder(stored)
    graph = SentenceGraph(model, embedder.network.network.reads_types, own.head, not own.pools_prompt)

    def vectors(batch: Batch) -> Tensor:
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
    return OnnxExport({"model.onnx": graph}, vectors, embedder.tokenizer, pipeline.encoder, None), described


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
