"""Files and folders that appear whole or not at all: written aside, flushed, then renamed."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_ASIDE_NAME = re.compile(r"\..+\.[0-9a-f]{12}\.partial")


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder; it replaces `target` if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    aside, replaced = _aside(target), _aside(target)
    try:
        yield aside
        _flush(aside)
        if target.is_dir():  # A rename cannot replace a folder that has content.
            target.rename(replaced)
        aside.replace(target)
    finally:
        remove(aside)
        remove(replaced)


def write_text(target: Path, text: str) -> None:
    write_lines(target, [text.removesuffix("\n")])


def write_lines(target: Path, lines: Iterable[str]) -> None:
    # backslashreplace keeps an undecodable file name from costing a run its results.
    with (
        atomic_path(target) as aside,
        aside.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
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
    """Delete what a killed writer left aside. Only for a folder that nothing else is writing to."""
    for path in list(folder.rglob(".*.partial")):
        if _ASIDE_NAME.fullmatch(path.name):
            remove(path)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:12]}.partial")


def _flush(path: Path) -> None:
    """Without this, a power cut could leave the new name pointing at content that was never stored."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
