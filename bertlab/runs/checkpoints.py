"""The `.ckpt` file format. Reading one runs none of its author's code."""

import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from bertlab.errors import RunError, UserError, first_line
from bertlab.runs import atomic

CHECKPOINT_FORMAT = 1
LORA_CHECKPOINT_FORMAT = 2  # It leaves out the frozen weights, and names the model that has them.
MODEL_PREFIX = "network.model."  # Of the model's own weights, among those of all that is trained.


def write_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    try:
        with atomic.atomic_path(path) as temporary, temporary.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        cause: BaseException = error
        while not isinstance(cause, OSError) and cause.__context__:  # PyTorch hides it behind its own.
            cause = cause.__context__
        raise RunError(
            f"Cannot write {path}: {first_line(cause)}. The previous checkpoint is whole."
        ) from error


def read_checkpoint(path: Path) -> dict[str, Any]:
    return migrate_checkpoint(read_torch_file(path), path)


def migrate_checkpoint(state: Any, path: Path) -> dict[str, Any]:
    """What any release stored, with every entry that today's checkpoints have."""
    if not is_checkpoint(state):
        raise UserError(f"{path} is not a checkpoint that bertlab wrote.")
    if state["format"] not in (CHECKPOINT_FORMAT, LORA_CHECKPOINT_FORMAT):
        raise UserError(
            f"{path} has checkpoint format {state['format']!s:.20}, and this version reads up to "
            f"{LORA_CHECKPOINT_FORMAT}. Upgrade bertlab."
        )
    return {"callbacks": [], "warnings": [], "kept_weights": {}, "lora": None} | state


def is_checkpoint(state: Any) -> bool:
    """Whether the content of a PyTorch file is bertlab's own."""
    return isinstance(state, dict) and {"format", "state_dict"} <= state.keys()


def read_torch_file(path: Path) -> Any:
    """Tensors and plain values, from bertlab or from anywhere else."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged, or holds objects other than tensors, whose loading could run code. If you "
            "trust it, load it yourself and save its state dict alone."
        ) from error
    except Exception as error:  # PyTorch has no one type for a damaged file.
        raise UserError(f"{path} is not a whole PyTorch checkpoint: {first_line(error):.200}") from error
