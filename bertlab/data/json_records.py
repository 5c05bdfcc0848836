"""Records from JSON Lines, from a JSON array of any size, and from the usual wrappings of one."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from bertlab.data.decoding import MAX_LINE, TextFile
from bertlab.data.rows import Row, shown
from bertlab.errors import UserError

MAX_DEPTH = 100
MAX_DOCUMENT = 500_000_000  # Characters in a file that is one object, which has to be parsed whole.
_CHUNK = 1 << 18
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has only one possible meaning.


def read_json(file: TextFile, *, named_as_lines: bool) -> Iterator[Row]:
    first_line = file.start.partition("\n")[0].strip()
    is_one_line_object = first_line.startswith("{") and first_line.endswith("}")
    if named_as_lines and not first_line.startswith("[") and first_line != "{":
        return _json_lines(file)
    if is_one_line_object and file.start[len(first_line) :].lstrip().startswith("{"):
        return _json_lines(file)
    return _json_document(file)


def _json_lines(file: TextFile) -> Iterator[Row]:
    for number, line in file.lines():
        if not line.strip():
            continue
        where = f"{file.path}, line {number}"
        try:
            value = _DECODER.decode(line)
        except RecursionError:
            raise _too_deep(where) from None
        except ValueError as error:
            yield Row({}, where, f"it is not valid JSON ({_reason(error)})")
        else:
            _check_depth(value, where)
            yield _row(value, where)


def _json_document(file: TextFile) -> Iterator[Row]:
    with file.open() as text:
        scanner = _Scanner(text, str(file.path))
        if scanner.take("["):
            yield from _array(scanner)
            return
        document = scanner.value(MAX_DOCUMENT)
        if not scanner.peek():
            yield from _unwrap(document, str(file.path))
            return
        yield _row(document, f"{file.path}, record 1")
        while scanner.peek():
            where = scanner.where()
            yield _row(scanner.value(MAX_LINE), where)


def _array(scanner: "_Scanner") -> Iterator[Row]:
    number = 0
    while not scanner.take("]"):
        if number and not scanner.take(","):
            raise scanner.invalid("expected ',' or ']'" if scanner.peek() else "the file is cut short")
        if scanner.peek() != "]":
            number += 1
            where = f"{scanner.where()}, record {number}"
            yield _row(scanner.value(MAX_LINE), where)
    if scanner.peek():
        raise scanner.invalid("there is more after the end of the array")


def _unwrap(document: Any, name: str) -> Iterator[Row]:
    """The records in a file that is one JSON value."""
    if not isinstance(document, dict) or not document or {"qas", "paragraphs"} & document.keys():
        yield _row(document, name)
        return
    values = list(document.values())
    lists = [key for key, it in document.items() if isinstance(it, list) and it and isinstance(it[0], dict)]
    wrapper = next((key for key in _WRAPPER_KEYS if isinstance(document.get(key), list)), None)
    records: Any
    if wrapper and "columns" in document:  # pandas' "split" layout.
        records = (_with_names(document["columns"], record) for record in document[wrapper])
    elif wrapper or (len(document) == 1 and lists):
        records = document[wrapper or lists[0]]
    elif all(isinstance(it, list) and len(it) == len(values[0]) for it in values):
        records = (dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True))
    elif not all(isinstance(it, dict) for it in values):
        yield _row(document, name)
        return
    elif all(key.isdecimal() for key in islice(chain(*values), 100)):  # pandas' default, column by column.
        records = ({column: cells.get(key) for column, cells in document.items()} for key in values[0])
    else:  # Records under their ids.
        records = ({"id": key} | record for key, record in document.items())
    for number, record in enumerate(records, start=1):
        yield _row(record, f"{name}, record {number}")


def _with_names(names: Any, cells: Any) -> Any:
    if isinstance(names, list) and isinstance(cells, list) and len(names) == len(cells):
        return dict(zip(map(str, names), cells, strict=True))
    return cells


def _row(value: Any, where: str) -> Row:
    if isinstance(value, dict):
        return Row(value, where)
    return Row({}, where, f"it should be a JSON object with named fields, but is {shown(value)}")


class _Scanner:
    """Reads JSON values one by one, and holds little more than the current one in memory."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._buffer = ""
        self._position = 0
        self._line = 1

    def where(self) -> str:
        return f"{self._name}, line {self._line}"

    def invalid(self, reason: str) -> UserError:
        return UserError(f"{self.where()}: not valid JSON ({reason}). Fix the file, or download it again.")

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (match := _NOT_SPACE.search(self._buffer, self._position)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self, limit: int) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise _too_deep(self.where()) from None
            except json.JSONDecodeError as error:
                # A token that the buffer's end cut in two is reported at its start.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if cut and len(self._buffer) - self._position > limit:
                    raise UserError(
                        f"{self.where()}: a JSON value is longer than the limit of {limit:,} characters. "
                        "Save the data as JSON Lines, one example per line."
                    ) from None
                if not (cut and self._read_more()):
                    self._advance(error.pos)
                    raise self.invalid(_reason(error)) from None
            except ValueError as error:
                raise self.invalid(_reason(error)) from None
            else:
                _check_depth(value, self.where())
                self._advance(end)
                return value

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        # Growing by a factor keeps the repeated attempts at one long value linear in its length.
        more = self._text.read(max(_CHUNK, min(3 * (len(self._buffer) - self._position), 1 << 27)))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)


def _check_depth(value: Any, where: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [it for it in level if isinstance(it, dict | list)]
        if not containers:
            return
        level = [child for it in containers for child in (it.values() if isinstance(it, dict) else it)]
    raise _too_deep(where)


def _too_deep(where: str) -> UserError:
    return UserError(f"{where}: JSON nested deeper than the limit of {MAX_DEPTH} levels. Check the file.")


def _reason(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg.removesuffix(" at").removesuffix(" starting").lower()
    return "a number is too long"
