"""What `bertlab export` writes: the graphs, and all else that a server needs to feed and read them."""

from pathlib import Path
from typing import Any

import torch

from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.inference.predictor import Predictor
from bertlab.interop.onnx.export import OnnxExport
from bertlab.models.architectures.registry import OWN_HEAD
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
    if not isinstance(text_task := task_of(stored, checkpoint), TextTask):
        raise UserError(f"{stored.location} is a speech model, and only text models can be exported.")
    if getattr(stored.config, OWN_HEAD, None):
        raise UserError(f"{checkpoint} has its task's own head, which is not exported. Use bertlab.load.")
    model = Predictor(
        stored, text_task, Precision.choose("32", torch.device("cpu")), batch_size=1, max_length=None
    )
    task, encoder = model.task, model.encoder
    tokenizer, layout = stored.tokenizer(), stored.decomposition
    # A second copy of the model: the first has had its layers replaced by packed ones.
    onnx = OnnxExport(trained_model(stored, task.head), model.network, tokenizer, encoder, layout)
    graphs, difference = onnx.write(folder, int8=int8)
    about: dict[str, Any] = {
        "format": MATCHING_EXPORT_FORMAT if layout and layout.join == "match" else EXPORT_FORMAT,
        "checkpoint": checkpoint,
        "graphs": graphs,
        "weights": "int8" if int8 else "fp32",
        "largest_difference": difference,
        "max_length": encoder.max_length,
        **task.export_data(stored),
    }
    if layout is not None:
        about["decomposition"] = layout.model_dump() | _segment_templates(encoder)
        about["cache_model"] = model.indexer.fingerprint
    atomic.write_json(folder / "export.json", about)
    # Some tokenizer files switch on a length of their own, which `tokenizers` alone would apply.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.save_pretrained(folder)
    return about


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
