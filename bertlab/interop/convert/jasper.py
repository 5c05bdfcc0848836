"""NVIDIA's Jasper checkpoints, under the names of both their TOML and their YAML era."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertlab.config.settings import Hints
from bertlab.errors import UserError
from bertlab.interop.convert.naming import Target
from bertlab.interop.convert.sources import Weights, is_dense, rename_tensors
from bertlab.interop.convert.verify import empty_model, stored_shapes, verify_tensors
from bertlab.models.jasper.config import read_blueprint
from bertlab.models.jasper.load import config_of

_BLOCK = re.compile(
    r"(?:module\.)?(?:jasper_encoder\.encoder|encoder\.layers)\.(\d+)\.(conv|res\.(\d+))\.(\d+)\.(\w+)"
)
_DECODER = re.compile(r"(?:module\.)?(?:jasper_decoder\.decoder_layers|decoder\.layers)\.0\.(\w+)")
# The filters and window follow from the model file, and `acoustic_model` repeats the weights.
_NOT_WEIGHTS = re.compile(r"(?:module\.)?(?:audio_preprocessor|acoustic_model)\..*")
_MODULES_PER_STEP = 4  # Convolution, batch norm, ReLU, dropout.


def is_jasper(state: Any) -> bool:
    return any(_BLOCK.fullmatch(str(name)) for name in _state_dict(state))


def to_jasper(path: Path, state: Any, hints: Hints, ignore: Sequence[str]) -> tuple[Any, Weights]:
    """The config, by default that of the published model, and the weights that go with it."""
    if hints.tokenizer or hints.num_attention_heads:
        raise UserError(f"{path} is a Jasper. Describe it with model.config=FILE.toml alone.")
    config, tensors = config_of(read_blueprint(hints.config or "jasper_10x5dr")), _state_dict(state)
    names = [str(name) for name in tensors if not _NOT_WEIGHTS.fullmatch(str(name))]

    def target(name: str) -> Target | None:
        new_name = _bertlab_name(name)
        return Target(new_name) if new_name and is_dense(tensors[name]) else None

    weights = rename_tensors(path, "NVIDIA", names, lambda name: tensors[name].float(), target, str, ignore)
    weights.left_out.extend(tensors.keys() - set(names))
    if "ema_state_dict" in state:
        weights.left_out.append("ema_state_dict")
    verify_tensors(
        path, weights.tensors, stored_shapes(empty_model(config)), weights.unknown, weights.original_name
    )
    return config, weights


def _state_dict(state: Any) -> Mapping[Any, Any]:
    tensors = state.get("state_dict", state) if isinstance(state, Mapping) else None
    return tensors if isinstance(tensors, Mapping) else {}


def _bertlab_name(name: str) -> str | None:
    if found := _DECODER.fullmatch(name):
        return f"decoder.{found[1]}"
    if not (found := _BLOCK.fullmatch(name)):
        return None
    block, _, source, index, tensor = found.groups()
    step, module = divmod(int(index), _MODULES_PER_STEP)
    part = f"steps.{step}" if source is None else f"shortcuts.{source}"
    return f"blocks.{block}.{part}.{'norm' if module else 'conv'}.{tensor}"
