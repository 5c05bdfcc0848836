"""A foreign checkpoint, written as a transformers folder."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from bertlab.config.settings import Hints
from bertlab.errors import UserError
from bertlab.interop.convert import own_checkpoint
from bertlab.interop.convert.architecture import assemble
from bertlab.interop.convert.jasper import is_jasper, jasper_weights
from bertlab.interop.convert.sidecars import read_config, read_tokenizer
from bertlab.interop.convert.sources import Checkpoint, Weights, paddle_weights, pytorch_weights, read_torch
from bertlab.models.io.stored import Variant, write_weights


@dataclass(frozen=True)
class Conversion:
    system: str
    config: dict[str, Any]
    tensor_count: int
    left_out: list[str]
    history: dict[str, Any]  # What the checkpoint knows of its training.


def convert(checkpoint: Checkpoint, folder: Path, hints: Hints, ignore: Sequence[str] = ()) -> Conversion:
    """Fill the existing, empty `folder`. `ignore` has shell patterns for tensors to leave out."""
    path = checkpoint.path
    if checkpoint.format != "pytorch":
        return _convert_foreign(checkpoint, paddle_weights(checkpoint, ignore), folder, hints)
    state = read_torch(path)
    if is_jasper(state):
        jasper_config, weights = jasper_weights(path, state, hints, ignore)
        jasper_config.save_pretrained(folder)
        return Conversion(
            weights.system, _finish(folder, weights.tensors), len(weights.tensors), weights.left_out, {}
        )
    if not own_checkpoint.is_own(state):
        return _convert_foreign(checkpoint, pytorch_weights(path, state, ignore), folder, hints)
    if ignore or hints.config or hints.tokenizer:
        raise UserError(
            f"{path} is bertlab's own, and complete. Drop ignore, model.config and model.tokenizer."
        )
    stored, tensors = own_checkpoint.unpack(path, state, folder)
    config = _finish(folder, tensors, stored.variant)
    return Conversion("bertlab", config, len(tensors), [], own_checkpoint.history(state))


def _convert_foreign(checkpoint: Checkpoint, weights: Weights, folder: Path, hints: Hints) -> Conversion:
    tokenizer = read_tokenizer(checkpoint, hints)
    given = hints.model_dump(include={"num_attention_heads"}, exclude_none=True)
    config, tensors = assemble(checkpoint.path, weights, read_config(checkpoint, hints) | given, tokenizer)
    tokenizer.model_max_length = config.max_position_embeddings
    tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    return Conversion(weights.system, _finish(folder, tensors), len(tensors), weights.left_out, {})


def _finish(folder: Path, tensors: Mapping[str, Tensor], variant: Variant | None = None) -> dict[str, Any]:
    # Copies, because the views of an optimizer's flat buffer share their memory.
    write_weights(folder, {name: tensor.detach().clone() for name, tensor in tensors.items()}, variant)
    return json.loads((folder / "config.json").read_bytes())
