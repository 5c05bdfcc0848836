"""The `.ckpt` file format, whose reading runs none of its author's code, and keeping such files by step."""

import os
import pickle
import re
import shutil
import zipfile
from collections.abc import Mapping
from contextlib import suppress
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


def best_weights_of(stable_checkpoint: Path) -> Path:
    """Where the best weights up to that checkpoint are kept, if they are not its own."""
    return stable_checkpoint.with_suffix(".best")


def by_step(example: Path) -> dict[int, Path]:
    """The files or folders that are named as `example` is, but for its step, in the order of their steps."""
    pattern = re.compile(re.sub(r"\d+", r"([0-9]+)", re.escape(example.name)))
    found = {
        int(name[1]): path for path in example.parent.glob("*") if (name := pattern.fullmatch(path.name))
    }
    return dict(sorted(found.items()))


def duplicate(source: Path, target: Path) -> None:
    """Copy a file or a folder. Weights are only ever replaced whole, so both can share them on disk."""

    def link_or_copy(file: str | Path, copy: str | Path) -> None:
        if Path(file).suffix in (".ckpt", ".best", ".safetensors"):
            with suppress(OSError):  # Another disk, or a file system without links.
                os.link(file, copy)
                return
        shutil.copyfile(file, copy)

    with atomic.atomic_path(target) as temporary:
        if source.is_dir():
            shutil.copytree(source, temporary, copy_function=link_or_copy)
        else:
            link_or_copy(source, temporary)
