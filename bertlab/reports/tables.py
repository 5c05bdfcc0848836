"""A table with its title and notes, laid out for the terminal or as Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.cells import cell_len

# An underscore inside a word is not markup, and names such as bert_tiny read better with it left alone.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")
_LIST_MARKER = re.compile(r"^( *\d*)([-+.)])(?= |$)")


class Cell(NamedTuple):
    text: str = ""
    number: float | None = None  # What the cell sorts by, when not by its text.


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]

    @property
    def numeric(self) -> list[bool]:
        return [any(cell.number is not None for cell in column) for column in zip(*self.rows, strict=True)]


def printable(text: str) -> str:
    """Spell out control characters, which could move a terminal's cursor or break a row in two."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def as_terminal(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Padded here, not by rich.table, which takes seconds over a thousand rows and cuts cells to fit."""
    blocks: list[Iterable[str]] = []
    for table in tables:
        header, *rows = _aligned(table, printable)
        rule = ["─" * cell_len(cell) for cell in header]
        grid = ["  ".join(cells).rstrip() for cells in (header, rule, *rows)]
        blocks += [map(printable, (table.title, table.caption)), grid, map(printable, table.notes)]
    return "\n\n".join(filter(None, map("\n".join, [*blocks, map(printable, notes)])))


def as_markdown(tables: Sequence[Table], notes: Sequence[str]) -> str:
    blocks = []
    for table in tables:
        header, *rows = _aligned(table, _escape)
        rule = [
            "-" * (cell_len(cell) - 1) + (":" if numeric else "-")
            for cell, numeric in zip(header, table.numeric, strict=True)
        ]
        grid = "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))
        blocks += [f"## {_escape(table.title)}", _escape(table.caption), grid, _bullets(table.notes)]
    if notes:
        blocks += ["## Folders that could not be read", _bullets(notes)]
    return "\n\n".join(filter(None, blocks))


def _escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _bullets(notes: Sequence[str]) -> str:
    return "\n".join("- " + _LIST_MARKER.sub(r"\1\\\2", _escape(note)) for note in notes)


def _aligned(table: Table, escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """The header and the rows, padded by display width: numbers to the right, text to the left."""
    columns = []
    for index, numeric in enumerate(table.numeric):
        texts = [escape(table.header[index]), *(escape(row[index].text) for row in table.rows)]
        width = max(2, *map(cell_len, texts))
        padded = [(" " * (width - cell_len(text)), text) for text in texts]
        columns.append([gap + text if numeric else text + gap for gap, text in padded])
    return list(zip(*columns, strict=True))
