"""CSV and TSV. The header line shows the delimiter, and the `csv` module does the parsing."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, dropwhile, islice

from bertlab.data.columns import Header, Table
from bertlab.data.formats.table import (
    HEADER_SEARCH_LINES,
    HeaderHints,
    HeaderLine,
    Record,
    find_header,
    is_empty,
    named_rows,
)
from bertlab.data.formats.text import MAX_LINE, TextFile, format_suffix
from bertlab.data.rows import BrokenRow, Warn
from bertlab.errors import UserError

DELIMITERS = "\t,;|"

_NO_DELIMITER = "\ud800"  # For a file of one column: no decoded text holds it.
_WRAPPED = re.compile(r'"(?:[^"]++|"")*+"')
_SURE_FROM = 3  # Fewer cells in quotes may be quotations.


def read_delimited(file: TextFile, hints: HeaderHints, *, quoting: bool = True) -> Table:
    """Without `quoting`, a quote in a tab-separated file is text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = first_lines(file)
    header = find_header(file.path, top, hints)
    if len(header.names) == 1:  # Its texts keep their commas, unless the header is padded with some.
        splits = top.get(header.number, {}).items()
        padding = (delimiter for delimiter, cells in splits if cells[1:] and is_empty(cells[1:]))
        header = replace(header, delimiter=next(padding, _NO_DELIMITER))
    quoted = header.delimiter not in ("\t", _NO_DELIMITER) or (
        quoting and _is_quoted(file, header, hints.warn)
    )
    rows = named_rows(_records(file, header, quoted), header, f"{file.path}, line")
    return Header(file.path, header.names), rows


def first_lines(file: TextFile) -> dict[int, dict[str, list[str]]]:
    """Those among which the header is, by their numbers, as their cells under each delimiter."""

    def cells(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))

    lines = islice((line for line in file.lines() if line[1].strip()), HEADER_SEARCH_LINES)
    return {number: {delimiter: cells(text, delimiter) for delimiter in DELIMITERS} for number, text in lines}


def _body(file: TextFile, header: HeaderLine) -> Iterator[tuple[int, str]]:
    return dropwhile(lambda line: line[0] <= header.number, file.lines())


def _is_quoted(file: TextFile, header: HeaderLine, warn: Warn) -> bool:
    """Whether a CSV writer made this TSV file, as Excel's does. In one such as GLUE's, a quote is text."""
    with file.open() as text:
        if not any('"' in chunk for chunk in iter(lambda: text.read(1 << 16), "")):
            return False
    kinds: Counter[str] = Counter()  # Of the cells that have quotes.
    first_with: dict[str, int] = {}
    misfits = 0
    for number, cells in _split_lines(file, header):
        misfits += _is_misfit(cells, header)
        for cell in (cell.strip() for cell in cells if '"' in cell):
            kind = "bare" if not _WRAPPED.fullmatch(cell) else "escaped" if '""' in cell else "wrapped"
            kinds[kind] += 1
            first_with.setdefault(kind, number)
    if misfits or (kinds["bare"] and len(header.names) == 1):  # Quotes may hold tabs or line breaks.
        left = spanning = 0
        try:
            for _, record in _records(file, header, quoted=True):
                left += isinstance(record, BrokenRow) or _is_misfit(record, header)
                spanning += isinstance(record, list) and any("\n" in cell for cell in record)
        except UserError:
            return False
        if left != misfits or (spanning and len(header.names) == 1):  # With one column, every line fits.
            return left <= misfits

    if kinds["bare"] or kinds["escaped"]:
        is_quoted = kinds["escaped"] > kinds["bare"]
        doubt = "bare" if not is_quoted and 10 * kinds["escaped"] > kinds["bare"] else None
    elif not kinds or format_suffix(file.path) == ".csv":
        return True
    else:
        is_quoted = _are_wrapped_by_rule(cells for _, cells in _split_lines(file, header))
        doubt = None if is_quoted and kinds["wrapped"] >= _SURE_FROM else "wrapped"
    if doubt:
        warn(
            "quotes",
            f"{file.path}, line {first_with[doubt]}: quotes may be text or may wrap cells, and they are "
            f"{'removed' if is_quoted else 'kept'}. If that is wrong, save the file as JSON Lines.",
        )
    return is_quoted


def _split_lines(file: TextFile, header: HeaderLine) -> Iterator[tuple[int, list[str]]]:
    return ((number, text.split(header.delimiter)) for number, text in _body(file, header))


def _is_misfit(cells: list[str], header: HeaderLine) -> bool:
    width = len(header.names)
    return len(cells) != width and not is_empty(cells[width:] if len(cells) > width else cells)


def _are_wrapped_by_rule(rows: Iterable[list[str]]) -> bool:
    """A writer wraps all cells of a column, or all that hold a comma, or a semicolon. A few may be edited."""
    balance: Counter[int | str] = Counter()  # For each rule.
    wrapped: set[tuple[int | str, ...]] = set()
    for cells in rows:
        for column, cell in enumerate(map(str.strip, cells)):
            rules: tuple[int | str, ...] = (column, *(mark for mark in ",;" if mark in cell))
            if cell.startswith('"'):
                wrapped.add(rules)
            for rule in rules if cell else ():
                balance[rule] += 1 if cell.startswith('"') else -2
    return all(any(balance[rule] > 0 for rule in rules) for rules in wrapped)


def _records(file: TextFile, header: HeaderLine, quoted: bool) -> Iterator[Record]:
    delimiter, lines = header.delimiter, _body(file, header)
    dialect = csv.reader((), delimiter=delimiter, strict=True).dialect
    spaced_cell = re.compile(rf'(?<![^{delimiter}]) *("(?:[^"]++|"")*+(?:"|\Z)) *(?![^{delimiter}])')

    def unspaced(text: str) -> str:
        """People type spaces around a quoted cell. `skipinitialspace` would move the offsets in others."""
        return spaced_cell.sub(r"\1", text) if ' "' in text or '" ' in text else text

    for number, text in lines:
        if not quoted or '"' not in text:
            yield number, text.split(delimiter) if text else []
            continue
        continued = ("\n" + unspaced(f'"{more}')[1:] for _, more in lines)
        reader = csv.reader(chain([unspaced(text)], continued), dialect)
        try:
            yield number, next(reader)
        except csv.Error:
            problem = (
                'a quote is opened and does not close at the end of its cell (write a quote in one as "")'
            )
            if reader.line_num > 1:  # It has swallowed other rows, which skipping it would lose.
                raise UserError(f"{file.path}, line {number}: {problem}. Fix the row.") from None
            yield number, BrokenRow(problem)
