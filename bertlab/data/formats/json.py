"""The records of a JSON file: on its lines, in its array, or in one of the usual wrappings."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any

from bertlab.data.formats.text import TextFile, format_suffix
from bertlab.data.rows import BrokenRow, Row, shown
from bertlab.errors import UserError

_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has only one possible meaning.
_NOT_SPACE = re.compile(r"\S")
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "items")

Records = Iterable[tuple[str, Any]]  # Each with its place, for messages.


def starts_like_json(file: TextFile) -> bool:
    return "".join(file.start[:200].split()).startswith(('{"', '[{"'))


class JsonFile:
    """One that is not JSON Lines is parsed whole, and only once however often its records are read."""

    def __init__(self, file: TextFile) -> None:
        self._file, self.path = file, file.path

    def records(self) -> Records:
        first, _, rest = (part.strip() for part in self._file.start.partition("\n"))
        has_a_value_per_line = first[0] + first[-1] in ("{}", "[]") and rest.startswith(first[0])
        is_named_as_lines = format_suffix(self.path) in (".jsonl", ".ndjson")
        if has_a_value_per_line or (is_named_as_lines and first[0] != "[" and first != "{"):
            return _lines(self._file)
        if len(self._documents) == 1:
            return _unwrapped(self._documents[0], str(self.path))
        return _numbered(self._documents, str(self.path))

    def splits(self, names: Collection[str]) -> dict[str, Records]:
        """The records under each key, if the file is one object with a list for each split."""
        pattern = rf'(?s){{.*"(\w+_)?({"|".join(names)})"\s*:\s*\['
        if format_suffix(self.path) != ".json" or not re.match(pattern, self._file.start):
            return {}
        document, *others = self._documents
        lists = {key: value for key, value in document.items() if isinstance(value, list)}
        if others or len(lists) < 2 or lists.keys().isdisjoint(names) or lists.keys() & _WRAPPER_KEYS:
            return {}
        if not all(isinstance(record, dict | list) for records in lists.values() for record in records[:1]):
            return {}
        return {key: _numbered(records, f"{self.path}, {key!r}") for key, records in lists.items()}

    @cached_property
    def _documents(self) -> list[Any]:
        return _parse_documents(self._file)


def json_rows(records: Records, names: Sequence[str] | None = None) -> Iterator[Row]:
    """`names` are for records that are lists."""
    for where, record in records:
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


def _lines(file: TextFile) -> Records:
    for number, line in file.lines():
        if line.strip():
            try:
                record = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                record = BrokenRow(f"it is not valid JSON ({_reason(error)})")
            yield f"{file.path}, line {number}", record


def _parse_documents(file: TextFile) -> list[Any]:
    """Usually one. `jq` writes one indented object after another."""
    with file.open() as stream:
        text = stream.read()
    text = text[:-100] + re.sub(r",(?=\s*]\s*\Z)", "", text[-100:])  # A loop that wrote a comma after each.
    documents, end = [], 0
    try:
        while start := _NOT_SPACE.search(text, end):
            document, end = _DECODER.raw_decode(text, start.start())
            documents.append(document)
    except (ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"{file.path}{line}: not valid JSON ({_reason(error)}). Fix the file, or download it again."
        ) from None
    return documents


def _reason(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        is_cut = error.pos >= len(error.doc)
        return (
            "it is cut short" if is_cut else error.msg.removesuffix(" at").removesuffix(" starting").lower()
        )
    return "it is nested too deeply" if isinstance(error, RecursionError) else "a number is too long"


def _unwrapped(document: Any, name: str) -> Records:
    """The records in a file that is one JSON value."""
    if isinstance(document, list):
        return _numbered(document, name)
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
