"""CSV and TSV as people save them: any usual delimiter, a title above the header, quotes or none."""

import logging
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import dropwhile, islice
from pathlib import Path

from bertlab.data.columns import plain
from bertlab.data.decoding import MAX_LINE, TextFile
from bertlab.data.rows import BrokenRow, Row
from bertlab.errors import UserError

log = logging.getLogger(__name__)

Lines = Iterable[tuple[int, str]]

_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\n"  # For a file of one column: no line holds it.
_HEADER_SEARCH_LINES = 30
_OPENING_QUOTE = re.compile(r' *"')
_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    header_line: int  # 0 if the file has none.

    def body(self, file: TextFile) -> Lines:
        return dropwhile(lambda line: line[0] <= self.header_line, file.lines())

    def fits(self, cells: list[str]) -> bool:
        """Spreadsheets pad rows with empty cells, so those do not count."""
        width = len(self.names)
        return len(cells) == width or (len(cells) > width and _is_empty(cells[width:]))


def read_delimited(
    file: TextFile, known: Collection[str], *, quoting: bool, header: Sequence[str] | None
) -> tuple[list[str], Iterator[Row]]:
    """The column names and the rows. The header is recognised by the `known` names, in plain form."""
    layout = _find_layout(file, known, header)
    always_quoted = layout.delimiter not in ("\t", _NO_DELIMITER)
    quoted = always_quoted or (quoting and _uses_quoting(file, layout))
    return layout.names, _rows(file, layout, quoted)


def _rows(file: TextFile, layout: _Layout, quoted: bool) -> Iterator[Row]:
    for number, cells in split_records(layout.body(file), layout.delimiter, quoted):
        where = f"{file.path}, line {number}"
        if isinstance(cells, BrokenRow):
            yield Row({}, where, str(cells))
        elif len(layout.names) == 1 and cells == [""]:  # An empty text in quotes, which is no blank line.
            yield Row({layout.names[0]: ""}, where)
        elif _is_empty(cells) or (len(cells) > 1 and cells == layout.names):
            continue  # Files that were joined end to end repeat their header.
        elif layout.fits(cells):
            yield Row(dict(zip(layout.names, cells, strict=False)), where)
        else:
            problem = f"it has {len(cells)} of the {len(layout.names)} columns"
            if len(cells) > len(layout.names):
                problem = (
                    f"it has {len(cells)} cells for {len(layout.names)} columns "
                    f"(a text that holds {layout.delimiter!r} needs quotes around it)"
                )
            yield Row({}, where, problem)


def split_records(lines: Lines, delimiter: str, quoted: bool) -> Iterator[tuple[int, list[str] | BrokenRow]]:
    """Each record's first line number and its cells.

    The csv module cannot give back the lines that a stray quote swallowed. Here such a quote breaks
    its own line only, and the following ones are read again.
    """
    unread = iter(lines)
    returned: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []
    reread = 0

    def continuation() -> Iterator[str]:
        size = 0
        while size <= MAX_LINE and (line := returned.popleft() if returned else next(unread, None)):
            taken.append(line)
            size += len(line[1]) + 1
            yield line[1]

    while line := returned.popleft() if returned else next(unread, None):
        number, text = line
        if not quoted or '"' not in text:
            yield number, text.split(delimiter) if text else []
            continue
        taken.clear()
        # If every line opened a quote that runs to the end of the file, reading again would be quadratic.
        following = continuation() if reread < 100_000 + 10 * number else iter(())
        try:
            yield number, _split_quoted(text, following, delimiter)
        except BrokenRow as problem:
            reread += len(taken)
            returned.extendleft(reversed(taken))
            yield number, problem


def _split_quoted(line: str, continuation: Iterator[str], delimiter: str) -> list[str]:
    cells = []
    position = 0
    while position <= len(line):
        parts = []
        if opening := _OPENING_QUOTE.match(line, position):
            position = opening.end()
            while (inside := _QUOTED_TEXT.match(line, position)) and inside.end() == len(line):
                parts.append(inside[0])
                if (following := next(continuation, None)) is None:
                    raise BrokenRow("a quote is opened and never closed")
                line, position = following, 0
            assert inside is not None
            parts.append(inside[0])
            position = inside.end() + 1
        end = line.find(delimiter, position)
        rest = line[position:] if end < 0 else line[position:end]
        if opening and rest.strip():
            raise BrokenRow('a quoted cell does not end at its closing quote (write a quote in it as "")')
        cells.append("\n".join(parts).replace('""', '"') if opening else rest)
        position += len(rest) + 1
    return cells


def _find_layout(file: TextFile, known: Collection[str], header: Sequence[str] | None) -> _Layout:
    top = list(islice((line for line in file.lines() if line[1].strip()), _HEADER_SEARCH_LINES))
    if not top:
        raise UserError(f"{file.path} is empty. Check the export or download that made it.")
    layouts = [
        _Layout(delimiter, _header_cells(text, delimiter), number)
        for number, text in top
        for delimiter in _DELIMITERS
    ]

    def known_names(layout: _Layout) -> int:
        return len({plain(name) for name in layout.names if len(name) < 200}.intersection(known))

    first_line = layouts[: len(_DELIMITERS)]
    if header and not any(map(known_names, first_line)):
        for layout in first_line:
            if len(layout.names) == len(header):
                return _Layout(layout.delimiter, list(header), header_line=0)

    def rank(layout: _Layout) -> tuple[int, ...]:
        """The first line with two known names wins, however many a text below it happens to hold."""
        return min(known_names(layout), 2), -layout.header_line, known_names(layout), len(layout.names)

    best = max(layouts, key=rank)
    above = [it for it in layouts if it.delimiter == best.delimiter and it.header_line < best.header_line]
    # One familiar word in a cell does not make a header of a row that follows others of its shape.
    if known_names(best) < 2 and any(sum(map(bool, it.names)) >= len(best.names) > 1 for it in above):
        return max(first_line, key=lambda layout: len(layout.names))
    if above:
        _note_title(file.path, best.header_line)
    if len(best.names) == 1:
        padding = [
            it.delimiter for it in layouts if it.header_line == best.header_line and it.names == best.names
        ]
        line = dict(top)[best.header_line]
        return _Layout(
            next((it for it in padding if it in line), _NO_DELIMITER), best.names, best.header_line
        )
    return best


@cache  # A file is read several times.
def _note_title(path: Path, header_line: int) -> None:
    log.info("%s: the header is on line %d; the lines above it are a title.", path, header_line)


def _header_cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = _split_quoted(line, iter(()), delimiter)
    except BrokenRow:
        cells = line.split(delimiter)
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _uses_quoting(file: TextFile, layout: _Layout) -> bool:
    """Whether quotes in a tab-separated file wrap cells, as Excel writes them, or are text, as in GLUE."""
    if not any('"' in text for _, text in layout.body(file)):
        return False

    def survey(quoted: bool) -> tuple[int, int]:
        fit = Counter(
            not isinstance(cells, BrokenRow) and layout.fits(cells)
            for _, cells in split_records(layout.body(file), layout.delimiter, quoted)
            if isinstance(cells, BrokenRow) or not _is_empty(cells)
        )
        return fit[False], fit[True]

    (literal_faults, literal_rows), (quoted_faults, quoted_rows) = survey(False), survey(True)
    if literal_faults != quoted_faults:
        return quoted_faults < literal_faults
    if quoted_rows < literal_rows and len(layout.names) == 1:
        return True  # With one column every line is a whole row, so the count of faults says nothing.

    # Both readings fit the header, so ask whether a CSV writer would have written these cells.
    escaped = bare = 0
    needlessly_wrapped, unwrapped = set(), set()
    for _, text in layout.body(file):
        for column, cell in enumerate(text.split(layout.delimiter)):
            if not _QUOTED_CELL.fullmatch(cell.strip()):
                bare += '"' in cell
                if cell.strip():
                    unwrapped.add(column)
            elif '"' in cell.strip()[1:-1]:
                escaped += 1
            elif not re.search("[,;]", cell):
                needlessly_wrapped.add(column)
    return escaped > bare if escaped or bare else not needlessly_wrapped & unwrapped


def _is_empty(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))
