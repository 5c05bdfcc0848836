"""Labelled texts that are not tables: fastText's lines, and a folder of files for each class."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from bertlab.data.columns import plain
from bertlab.data.formats.json import starts_like_json
from bertlab.data.formats.text import EmptyFile, TextFile
from bertlab.data.rows import Row
from bertlab.errors import UserError

COLUMN_NAMES = ("id", "text", "label")

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?:\s*,)?\s*")


def is_fasttext(file: TextFile) -> bool:
    return _FASTTEXT_LABEL.search(file.first_line) is not None


def fasttext_rows(file: TextFile) -> Iterator[Row]:
    for number, line in file.lines():
        if line.strip():
            cells = {"text": _FASTTEXT_LABEL.sub("", line), "label": _FASTTEXT_LABEL.findall(line) or None}
            yield Row(cells, f"{file.path}, line {number}")


def root_of_classes(files: Sequence[Path], encoding: str | None) -> Path | None:
    """The folder whose subfolders are classes, if these files are single texts and not lists of examples."""
    if len({file.parent for file in files}) < 2 or any(file.suffix.lower() != ".txt" for file in files):
        return None
    try:
        first, last = (TextFile(file, encoding) for file in (files[0], files[-1]))
    except UserError:  # An empty text, say, which is for the reading to report.
        pass
    else:
        have_one_header = len(_leading_cells(first) & _leading_cells(last)) > 1
        if have_one_header or starts_like_json(first) or is_fasttext(first):
            return None
    return Path(os.path.commonpath([file.absolute() for file in files]))


def class_of(path: Path, root: Path) -> str | None:
    folders = path.absolute().relative_to(root).parts[:-1]
    return folders[0] if folders else None


def document_row(path: Path, root: Path, open_text: Callable[[Path], TextFile]) -> Row:
    if (label := class_of(path, root)) is None:
        return Row({}, str(path), "it lies beside the folders of the classes, not in one")
    try:
        text = "\n".join(line for _, line in open_text(path).lines())
    except EmptyFile:
        text = ""
    return Row({"id": path.absolute().relative_to(root).as_posix(), "text": text, "label": label}, str(path))


def _leading_cells(file: TextFile) -> set[str]:
    """What may be column names. Those of prose would be the clauses of its first lines."""
    lines = (re.split("[\t,;|]", line) for line in islice(filter(None, file.start.splitlines()), 5))
    return {plain(cell) for cells in lines if len(cells) > 1 for cell in cells if len(cell) < 30} - {""}
