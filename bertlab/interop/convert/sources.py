"""Recognising a foreign checkpoint, and reading its tensors under transformers' names."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from bertlab.errors import UserError
from bertlab.interop.convert.naming import PADDLE_SCHEMES, Target, is_weight, pytorch_target
from bertlab.interop.convert.paddle import read_pdparams, read_variable, variable_files
from bertlab.interop.convert.verify import named
from bertlab.runs.folder import RunFolder

Framework = Literal["Paddle", "NVIDIA", "PyTorch"]

_SUFFIXES = (".pdparams", ".pt", ".pth", ".ckpt", ".bin")
# A zip archive, or the magic number with which PyTorch's older format begins.
_TORCH_STARTS = (b"PK", b"\x80\x02\x8a\x0a\x6c\xfc")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: Literal["fluid", "pdparams", "pytorch"]

    @classmethod
    def find(cls, path: Path) -> Self | None:
        """The checkpoint that a path is or holds; None if there is none."""
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(8)
            if start.startswith(_TORCH_STARTS):
                return cls(path, "pytorch")
            if start.startswith(b"\x80") or path.suffix == ".pdparams":
                return cls(path, "pdparams")
            raise UserError(
                f"{path} is neither a PyTorch checkpoint nor a .pdparams file. If it is one part of a "
                "model, name the model's folder; otherwise copy it again."
            )
        for folder in (path, path / "params"):
            if (folder / "word_embedding").is_file() or any(folder.glob("encoder_layer_*")):
                return cls(folder, "fluid")
        if (run := RunFolder(path)).last_checkpoint.is_file():
            return cls.find(run.last_checkpoint)
        if (path / "config.json").is_file() and any(path.glob("*.safetensors")):
            return None
        files = sorted(file for file in path.glob("*") if file.suffix in _SUFFIXES and file.is_file())
        if len(files) > 1:
            raise UserError(f"{path} holds several checkpoints ({named(f.name for f in files)}). Name one.")
        return cls.find(files[0]) if files else None

    @property
    def files(self) -> list[Path]:
        return variable_files(self.path) if self.format == "fluid" else [self.path]

    @property
    def folders(self) -> list[Path]:
        """Where its config and its vocabulary may lie."""
        return [self.path, self.path.parent] if self.format == "fluid" else [self.path.parent]


@dataclass(frozen=True)
class Weights:
    framework: Framework
    tensors: dict[str, Tensor]  # 32-bit, in transformers' names and orientation.
    original_name: Callable[[str], str]  # The checkpoint's own name for a tensor, for messages.
    unknown: list[str]  # Tensors that transformers has no name for.
    left_out: list[str]  # Those that are no weights, or that the user ignores.


def pytorch_weights(path: Path, state: Any, ignore: Sequence[str]) -> Weights:
    for key in ("model", "state_dict", "module"):
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            state = state[key]
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise UserError(f"{path} holds no state dict, neither alone nor under 'model'.")

    def target(name: str) -> Target | None:
        return pytorch_target(name) if is_dense(state[name]) else None

    framework: Framework = "NVIDIA" if any(".dense_act." in name for name in state) else "PyTorch"
    return rename_tensors(path, framework, state, lambda name: state[name].float(), target, str, ignore)


def paddle_weights(checkpoint: Checkpoint, ignore: Sequence[str]) -> Weights:
    path = checkpoint.path
    arrays = read_pdparams(path) if checkpoint.format == "pdparams" else None
    names = [file.name for file in checkpoint.files] if arrays is None else list(arrays)
    scheme = max(PADDLE_SCHEMES, key=lambda one: sum(one.target(name) is not None for name in names))

    def read(name: str) -> Tensor:
        array = read_variable(path / name) if arrays is None else arrays.pop(name)
        with np.errstate(all="ignore"):  # What is not finite is reported later, by name.
            return torch.from_numpy(array.astype(np.float32))

    return rename_tensors(path, "Paddle", names, read, scheme.target, scheme.original, ignore)


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with every value stored. A view can claim any size with a stride of 0."""
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_nested or value.is_complex())
        and value.nbytes <= value.untyped_storage().nbytes()
    )


def rename_tensors(
    path: Path,
    framework: Framework,
    names: Collection[str],
    read: Callable[[str], Tensor],
    target_of: Callable[[str], Target | None],
    expected_name: Callable[[str], str],
    ignore: Sequence[str],
) -> Weights:
    """`expected_name` says what the checkpoint would call a tensor that it lacks."""
    for pattern in ignore:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UserError(f"ignore={pattern} matches no tensor of {path}.")
    tensors: dict[str, Tensor] = {}
    originals, unknown, left_out = {}, [], []
    for name in names:
        if not is_weight(name) or any(fnmatchcase(name, pattern) for pattern in ignore):
            left_out.append(name)
        elif (target := target_of(name)) is None or target.name in tensors:
            unknown.append(name)
        else:
            tensor = read(name)
            tensors[target.name] = tensor.T.contiguous() if target.transposed and tensor.ndim == 2 else tensor
            originals[target.name] = name
    return Weights(
        framework, tensors, lambda name: originals.get(name) or expected_name(name), unknown, left_out
    )
