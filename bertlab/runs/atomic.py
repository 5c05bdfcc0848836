"""Files and folders that appear whole or not at all: written under another name, flushed, then renamed."""

import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_TEMPORARY_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.partial")
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(target: Path) -> Iterator[None]:
    """Make a fault of the disk an OSError that names `target`, whichever library met it."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(target)
        raise
    except Exception as error:  # safetensors and tokenizers keep only the number, in their message.
        if found := _RUST_ERROR.search(str(error)):
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(target)) from error
        raise


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder; it replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary, replaced = _temporary_beside(target), _temporary_beside(target)
    try:
        with writing_to(target):
            yield temporary
            _flush(temporary)
        if target.is_dir():  # A rename cannot replace a folder that has content.
            target.rename(replaced)
        temporary.replace(target)
    finally:
        for leftover in filter(os.path.lexists, (temporary, replaced)):
            remove(leftover)


def write_text(target: Path, text: str) -> None:
    write_lines(target, [text.removesuffix("\n")])


def write_lines(target: Path, lines: Iterable[str]) -> None:
    # backslashreplace keeps an undecodable file name from costing a run its results.
    with (
        atomic_path(target) as temporary,
        temporary.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)


def write_json(target: Path, value: Any) -> None:
    write_text(target, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_leftovers(folder: Path) -> None:
    """Delete what a killed writer left behind. Only for a folder that nothing else is writing to."""
    for path in list(folder.rglob(".*.partial")):
        if _TEMPORARY_NAME.fullmatch(path.name):
            remove(path)


def _temporary_beside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}.partial")


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the new name pointing at content that was never stored."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
