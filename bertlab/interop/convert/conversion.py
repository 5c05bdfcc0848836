"""A checkpoint of any kind, written as a transformers folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from bertlab.config.settings import Hints
from bertlab.errors import UserError
from bertlab.interop.convert.bert import to_bert
from bertlab.interop.convert.jasper import is_jasper, to_jasper
from bertlab.interop.convert.own_checkpoint import training_history, unpack
from bertlab.interop.convert.sidecars import read_config, read_tokenizer
from bertlab.interop.convert.sources import Checkpoint, Weights, paddle_weights, pytorch_weights
from bertlab.models.io.repository import write_checksums
from bertlab.models.io.save import write_weights
from bertlab.models.io.stored import Variant
from bertlab.runs.checkpoints import is_checkpoint, read_torch_file
from bertlab.runs.folder import read_json


@dataclass(frozen=True)
class Conversion:
    """What was done, for the model card and the user."""

    system: str  # The framework that wrote the checkpoint.
    config: dict[str, Any]
    tensor_count: int
    left_out: Sequence[str]
    history: Mapping[str, Any]  # What the checkpoint knows of its training.


def convert(checkpoint: Checkpoint, folder: Path, hints: Hints, ignore: Sequence[str] = ()) -> Conversion:
    """Fill the existing, empty `folder`. `ignore` has shell patterns for tensors to leave out."""
    path = checkpoint.path
    if checkpoint.format != "pytorch":
        return _convert_bert(checkpoint, paddle_weights(checkpoint, ignore), folder, hints)
    state = read_torch_file(path)
    if is_jasper(state):
        config, weights = to_jasper(path, state, hints, ignore)
        return _write_foreign(folder, config, weights.tensors, weights)
    if not is_checkpoint(state):
        return _convert_bert(checkpoint, pytorch_weights(path, state, ignore), folder, hints)
    if ignore or hints.config or hints.tokenizer:
        raise UserError(
            f"{path} is bertlab's own, and complete. Drop ignore, model.config and model.tokenizer."
        )
    stored, tensors = unpack(path, state, folder)
    _finish(folder, tensors, stored.variant)
    return Conversion("bertlab", read_json(folder / "config.json"), len(tensors), [], training_history(state))


def _convert_bert(checkpoint: Checkpoint, weights: Weights, folder: Path, hints: Hints) -> Conversion:
    tokenizer = read_tokenizer(checkpoint, hints)
    given = hints.model_dump(include={"num_attention_heads"}, exclude_none=True)
    config, tensors = to_bert(checkpoint.path, weights, read_config(checkpoint, hints) | given, tokenizer)
    tokenizer.model_max_length = config.max_position_embeddings
    tokenizer.save_pretrained(folder)
    return _write_foreign(folder, config, tensors, weights)


def _write_foreign(folder: Path, config: Any, tensors: Mapping[str, Tensor], source: Weights) -> Conversion:
    config.save_pretrained(folder)
    _finish(folder, tensors)
    return Conversion(source.framework, read_json(folder / "config.json"), len(tensors), source.left_out, {})


def _finish(folder: Path, tensors: Mapping[str, Tensor], variant: Variant | None = None) -> None:
    """Add the weights to the config and the tokenizer, and the checksums of them all."""
    # Copies, because the views of an optimizer's flat buffer share their memory.
    write_weights(folder, {name: tensor.detach().clone() for name, tensor in tensors.items()}, variant)
    write_checksums(folder)
