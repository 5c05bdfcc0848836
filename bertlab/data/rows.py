"""One record of any file format, its cells as the types that the readers need, and records inside it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")  # What a byte becomes that does not decode.

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_INTEGER = re.compile(r"([+-]?\d{1,18})(?!,000$)([.,]0*)?")  # 1,000 may be a thousand.
_SCIENTIFIC = re.compile(r"[+-]?\d([.,]\d+)?[eE]\+(0\d|1[0-4])")  # As spreadsheets and NumPy write numbers.
_MAX_LITERAL = 100_000
# Strings come first, so that nothing inside one is touched.
_NUMPY_SYNTAX = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s+(?=['"]))?|\barray|,\s*dtype=\w+""")

Warn = Callable[[str, str], None]  # From a topic, which is raised only once, and a message.


class BrokenRow(Exception):
    """What is wrong with one row. Whoever catches it knows the file and the line."""


@dataclass(frozen=True, slots=True)
class Row:
    cells: Mapping[str, Any]
    where: str
    problem: str | None = None  # Why the row could not be parsed. Later rows may still be fine.
    follows_blank: bool = False  # Whether an empty line of a table comes before it.
    is_rejected: bool = False  # By its annotator, or ignored or skipped, so that it has no label.

    def text(self, column: str) -> str:
        """The cell as it stands. A number is text too: exports turn a text such as 1984 into one."""
        if column not in self.cells:
            raise BrokenRow(f"it has no {column!r}")
        return as_text(self.cells[column], column)

    def value(self, column: str | None) -> Any:
        """The cell, or None if it is absent or blank."""
        value = None if column is None else self.cells.get(column)
        return None if is_blank(value) else value


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, column: str) -> str:
    if isinstance(value, str):
        if not value.isascii() and SURROGATE.search(value):
            raise BrokenRow(
                f"{column!r} holds bytes that are not valid text (data.encoding names the file's encoding)"
            )
        return value
    if isinstance(value, list | dict | bytes):
        raise BrokenRow(f"{column!r} should be one text or number, but is {shown(value)}")
    if isinstance(value, bool):
        return str(value).lower()
    return "" if is_blank(value) else str(value)


def as_integer(value: object) -> int | None:
    """The whole number that 3, 3.0, "3", "3,0" or "3E+00" stands for, or None."""
    text = str(value).strip()
    if match := _INTEGER.fullmatch(text):
        return int(match[1])
    number = as_number(text) if _SCIENTIFIC.fullmatch(text) else None
    return int(number) if number is not None and number.is_integer() else None


def as_id(value: object, column: str) -> str | int:
    text = as_text(value, column).strip()
    integer = as_integer(text)
    # "007" stays text, so that predictions can be joined back on it.
    return integer if integer is not None and text in (str(integer), f"{integer}.0") else text


def as_number(value: object) -> float | None:
    """A finite number, written with a decimal point or comma, or None."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def shown(value: object) -> str:
    """A value, short enough for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def shown_all(values: Sequence[object], most: int = 20) -> str:
    return ", ".join(map(shown, values[:most])) + (", ..." if len(values) > most else "")


def one_text_per_id() -> Callable[[str | int, str], tuple[str | int, str]]:
    """A check that hands back each id with its text, and breaks a row that gives an id another one."""
    hashes: dict[str | int, int] = {}

    def check(own: str | int, text: str) -> tuple[str | int, str]:
        if hashes.setdefault(own, hash(text)) != hash(text):
            raise BrokenRow(f"an earlier row has the id {own!r} too, with another text")
        return own, text

    return check


def children(parent: Row, key: str, noun: str) -> Iterator[Row]:
    """The records listed under `key`, each with its parent's context; or the parent, if it lists none."""
    if key not in parent.cells:
        yield parent
        return
    records = parent.cells[key]
    if not isinstance(records, list):
        yield Row({}, parent.where, f"{key!r} should be a list, but is {shown(records)}")
        return
    inherited = {
        name: value for name, value in parent.cells.items() if name not in (key, "id", "idx", "index")
    }
    for number, record in enumerate(records, start=1):
        where = f"{parent.where}, {noun} {number}"
        if isinstance(record, dict):
            yield Row(inherited | record, where)
        else:
            yield Row({}, where, f"it should be a JSON object, but is {shown(record)}")


def parse_nested(cell: Any) -> Any:
    """The list or dict that a cell spells in JSON, Python's or NumPy's notation; else the cell itself."""
    if not isinstance(cell, str) or not (text := cell.strip()).startswith(("[", "{")):
        return cell
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if len(text) > _MAX_LITERAL:
            return cell
    # NumPy prints no commas between strings, which Python would join into one.
    text = _NUMPY_SYNTAX.sub(lambda match: (match[1] or "") + ("," if match[2] else ""), text)
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return cell
    return value if isinstance(value, list | dict) else cell
