"""CSV and TSV. The header line shows the delimiter, and the `csv` module does the parsing."""

import csv
import re
from collections.abc import Iterator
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
from bertlab.data.formats.text import MAX_LINE, TextFile
from bertlab.data.rows import BrokenRow, Warn
from bertlab.errors import UserError

DELIMITERS = "\t,;|"

_NO_DELIMITER = "\ud800"  # For a file of one column: no decoded text holds it.
_BARE_QUOTE = re.compile(r'[^"\t ] *" *[^"\t ]')  # Within a cell, and not doubled.
_ESCAPED_QUOTE = re.compile(r'(^|\t)"[^"\t]+""[^"\t]')
_QUOTED_CELL = re.compile(r'(^|\t) *"')
_CELL_THAT_NEEDS_QUOTES = re.compile(r'(^|\t) *"("$|[^"]*([,;\t]|""|$))')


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
    """Whether a CSV writer made this TSV file, as Excel's does. In one such as GLUE's, a quote is text.

    A writer doubles the quotes within a cell, and it wraps either the cells that need it or some in each row.
    """

    def lines() -> Iterator[str]:
        return (text for _, text in _body(file, header) if text.strip())

    needs_quotes = any('"' in text and _CELL_THAT_NEEDS_QUOTES.search(text) for text in lines())
    if not (needs_quotes or all(map(_QUOTED_CELL.search, lines()))):
        return False
    if bare := next((number for number, text in _body(file, header) if _BARE_QUOTE.search(text)), None):
        if any(map(_ESCAPED_QUOTE.search, lines())):
            warn(
                "quotes",
                f"{file.path}: quotes are read as text, since line {bare} has one that is not doubled. "
                "If a spreadsheet wrote the other lines, mend that one.",
            )
        return False
    try:
        # Quotes that are text can pair up by chance, and then one cell swallows the cells between them.
        return not any(
            isinstance(cells, BrokenRow)
            or any("\t" in cell and ("\n" in cell or len(cells) < len(header.names)) for cell in cells)
            for _, cells in _records(file, header, quoted=True)
        )
    except UserError:
        return False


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
