"""The records of a JSON file: on its lines, in its array, or in one of the usual wrappings."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import IO, Any

from bertlab.data.formats.text import MAX_LINE, TextFile
from bertlab.data.hub import SPLIT_NAMES
from bertlab.data.rows import BrokenRow, Row, shown
from bertlab.errors import UserError

MAX_DOCUMENT = 500_000_000  # Characters in a file that is one object, which has to be parsed whole.
_CHUNK = 1 << 18
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has only one possible meaning.
_NOT_SPACE = re.compile(r"\S|\Z")
MAX_DEPTH = 100
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")
_SPLIT_KEYS = tuple(chain(*SPLIT_NAMES.values()))
_SPLIT_LIST = re.compile(rf'"(\w+_)?({"|".join(_SPLIT_KEYS)})"\s*:\s*\[')

Records = Iterable[tuple[str, Any]]  # Each with its place, for messages.


def json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each line's number and value, which is a BrokenRow if it does not parse."""
    for number, line in file.lines():
        try:
            if line.strip():
                yield number, _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            yield number, BrokenRow(f"it is not valid JSON ({_reason(error)})")


def json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """The line and value of each element, if the file is an array, or else of each document in it."""
    with file.open() as text:
        window = _Window(text)
        try:
            is_array = window.take("[")
            while not window.take("]" if is_array else ""):
                yield window.line, window.value(MAX_LINE if is_array else MAX_DOCUMENT)
                if is_array and not window.take(",") and window.peek() != "]":
                    raise BrokenRow("expected ',' or ']'" if window.peek() else "the file is cut short")
            if window.peek():
                raise BrokenRow("there is more after the end of the array")
        except (BrokenRow, ValueError, RecursionError) as error:
            problem = f"{file.path}, line {window.line}: not valid JSON ({_reason(error)})"
            raise UserError(f"{problem}. Fix the file, or download it again.") from None


class _Window:
    """Slides over a text for `json` to decode from. Streaming parsers give no lines, and refuse NaN."""

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._position, self.line = text, "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while match := _NOT_SPACE.search(self._buffer, self._position):
            self._advance(match.start())
            if match[0] or not self._read_more():
                return match[0]
        return ""

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += len(character) * found
        return found

    def value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
                self._advance(end)
                return value
            except json.JSONDecodeError as error:
                # A token that the buffer's end cut in two is reported at its start.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if is_cut and len(self._buffer) - self._position > limit:
                    raise BrokenRow(f"a value is longer than the limit of {limit:,} characters") from None
                if not (is_cut and self._read_more()):
                    self._advance(error.pos)
                    raise

    def _advance(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Growing by a factor keeps the repeated attempts at one long value linear in its length.
        if more := self._text.read(max(_CHUNK, min(3 * (len(self._buffer) - self._position), 1 << 27))):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting").lower()
    reasons = {RecursionError: "it is nested deeper than the limit", ValueError: "a number is too long"}
    return reasons.get(type(error), str(error))


def starts_like_json(start: str) -> bool:
    return "".join(start[:200].split()).startswith(('{"', '[{"'))


def json_rows(records: Records, names: Sequence[str] | None = None) -> Iterator[Row]:
    """`names` are for records that are lists."""
    for where, record in records:
        _check_depth(record, where)
        if isinstance(record, dict):
            yield Row(record, where)
        elif isinstance(record, BrokenRow):
            yield Row({}, where, str(record))
        elif not isinstance(record, list):
            yield Row({}, where, f"it should be a JSON object with named fields, but is {shown(record)}")
        elif not names:
            yield Row({}, where, f"it is a list, {shown(record)}, whose cells need data.columns=[NAME,...]")
        elif len(record) != len(names):
            yield Row({}, where, f"it has {len(record)} cells, and data.columns names {len(names)}")
        elif record != list(names):  # Or it is a header.
            yield Row(dict(zip(names, record, strict=True)), where)


def json_records(file: TextFile, *, named_as_lines: bool) -> Records:
    first, _, rest = (part.strip() for part in file.start.partition("\n"))
    has_a_value_per_line = first[0] + first[-1] in ("{}", "[]") and rest.startswith(first[0])
    if has_a_value_per_line or (named_as_lines and first[0] != "[" and first != "{"):
        return ((f"{file.path}, line {line}", value) for line, value in json_lines(file))
    values = json_values(file)
    ahead = [] if first[0] == "[" else list(islice(values, 2))
    if len(ahead) == 1:
        return _unwrapped(ahead[0][1], str(file.path))
    numbered = enumerate(chain(ahead, values), start=1)
    return ((f"{file.path}, line {line}, record {number}", value) for number, (line, value) in numbered)


def splits_within(file: TextFile) -> dict[str, Records]:
    """The records under each key, if the file is one object with a list for each split."""
    if not (file.start.startswith("{") and _SPLIT_LIST.search(file.start)):
        return {}
    document, *others = (value for _, value in islice(json_values(file), 2))
    lists = {key: it for key, it in document.items() if isinstance(it, list)}
    if others or len(lists) < 2 or lists.keys().isdisjoint(_SPLIT_KEYS) or lists.keys() & _WRAPPER_KEYS:
        return {}
    if not all(isinstance(record, dict | list) for it in lists.values() for record in it[:1]):
        return {}
    return {key: _numbered(records, f"{file.path}, {key!r}") for key, records in lists.items()}


def _unwrapped(document: Any, name: str) -> Records:
    """The records in a file that is one JSON value."""
    if not isinstance(document, dict) or not document or {"qas", "paragraphs"} & document.keys():
        return [(name, document)]
    values = list(document.values())
    wrapper = next((key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)), None)
    records: Iterable[Any]
    if wrapper and "columns" in document:  # pandas' "split" layout.
        records = (_with_names(document["columns"], record) for record in document[wrapper])
    elif wrapper:
        records = document[wrapper]
    elif (
        len(values) == 1 and isinstance(values[0], list) and isinstance(next(iter(values[0]), 0), dict | list)
    ):
        records = values[0]
    elif all(isinstance(it, list) and len(it) == len(values[0]) for it in values):
        records = (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    elif not all(isinstance(it, dict) for it in values):
        return [(name, document)]
    elif all(key.isdecimal() for key in islice(chain(*values), 100)):  # pandas' default, column by column.
        keys = dict.fromkeys(chain(*values))
        records = ({column: cells.get(key) for column, cells in document.items()} for key in keys)
    else:  # Records under their ids.
        records = ({"id": key} | record for key, record in document.items())
    return _numbered(records, name)


def _numbered(records: Iterable[Any], name: str) -> Records:
    return ((f"{name}, record {number}", record) for number, record in enumerate(records, start=1))


def _with_names(names: Any, cells: Any) -> Any:
    if isinstance(names, list) and isinstance(cells, list) and len(names) == len(cells):
        return dict(zip(map(str, names), cells, strict=True))
    return BrokenRow(f"it does not fit the file's columns, {shown(names)}")


def _check_depth(record: Any, where: str) -> None:
    level = [record] if isinstance(record, (dict, list)) else []
    for _ in range(MAX_DEPTH):
        level = [
            child
            for it in level
            for child in (it.values() if isinstance(it, dict) else it)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return
    raise UserError(f"{where}: JSON nested deeper than the limit of {MAX_DEPTH} levels. Check the file.")
