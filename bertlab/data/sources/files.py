"""From a path or a glob to files: the one finder under tables, corpora, shards and recordings."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.formats.text import format_suffix
from bertlab.errors import UserError

log = logging.getLogger(__name__)

Order = Callable[[Path], Any]

_HIDDEN = (".", "~$")  # The second is Office's lock file.
_HIDDEN_FOLDERS = (*_HIDDEN, "__", "node_modules")
# README_en.txt and LICENSE-MIT are notes. license_requests.txt is not, and neither is a table of any name.
_NOTES = re.compile(r"(?i:readme.*|licen[cs]e(\.\w+)*)|LICEN[CS]E[-_ ].*")
_MOST_NAMED = 10


def natural_order(path: Path) -> list[str | int]:
    """Sorts 2.txt before 10.txt, the same on every file system."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def expand(location: str, order: Order = natural_order) -> list[Path]:
    """The path itself, or what it matches as a glob."""
    path = Path(location).expanduser()
    if location and path.exists():
        return [path]
    if location and (matches := glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return sorted(map(Path, matches), key=order)
    raise UserError(f"No file matches {location!r} (looked for {path.absolute()}).")


def normal(path: str | Path) -> Path:
    """Absolute and without "..", but by the same links."""
    return Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100


def is_hidden(relative: Path) -> bool:
    """Whether `walk` passes over the file at this place in its folder."""
    folders = relative.parent.parts
    return relative.name.startswith(_HIDDEN) or any(one.startswith(_HIDDEN_FOLDERS) for one in folders)


def walk(folder: Path, order: Order = natural_order, without: Path | None = None) -> list[Path]:
    """The files at any depth that are not hidden. A folder that several links lead to is entered once."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    files, visited = [], {without}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN_FOLDERS))
        files += [Path(parent, name) for name in names if not name.startswith(_HIDDEN)]
    return sorted(files, key=order)


def select(files: Iterable[Path], why_not: Callable[[Path], str | None]) -> tuple[list[Path], list[Path]]:
    """The files to read and the others, which the log names. `why_not` gives a reason to skip one."""
    reasons = {file: "describes the data" if is_note(file) else why_not(file) for file in files}
    skipped = {file: reason for file, reason in reasons.items() if reason}
    if skipped:
        named = "; ".join(f"{file}, which {reason}" for file, reason in islice(skipped.items(), _MOST_NAMED))
        more = f"; and {len(skipped) - _MOST_NAMED:,} more" if len(skipped) > _MOST_NAMED else ""
        level = logging.INFO if all(map(is_note, skipped)) else logging.WARNING
        log.log(level, "Skipped %s%s.", named, more)
    return [file for file in reasons if file not in skipped], list(skipped)


def is_note(file: Path) -> bool:
    return _NOTES.fullmatch(file.name) is not None and format_suffix(file) not in TABLE_SUFFIXES
