"""Lines of cells, from a text file or a workbook, as rows with named columns."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from statistics import multimode

from bertlab.data.columns import plain
from bertlab.data.rows import BrokenRow, Row, Warn, as_number, shown
from bertlab.errors import UserError

HEADER_SEARCH_LINES = 30

_TOTAL = re.compile(r"(?i)\s*((grand )?totals?|sum):?\s*")

Record = tuple[int, list[str] | BrokenRow]  # With the number of its first line.


@dataclass(frozen=True)
class HeaderHints:
    """What is known of a table's columns before it is opened."""

    known: Collection[str]  # The names by which a header line is recognised, in plain form.
    warn: Warn
    inform: Warn  # Of a reading that leaves no doubt.
    given: Sequence[str] | None = None  # `data.columns`, for a table without a header.
    usual: Sequence[str] | None = None  # Those of a named task's files or of a format, likewise.

    def count_known(self, cells: Iterable[str]) -> int:
        return len({plain(cell) for cell in cells if len(cell) < 200}.intersection(self.known))


@dataclass(frozen=True)
class HeaderLine:
    names: list[str]
    number: int  # 0 if the file has no header.
    delimiter: str
    padded_width: int = 0  # With the empty cells that follow the names.


def is_empty(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(path: Path, top: Mapping[int, Mapping[str, list[str]]], hints: HeaderHints) -> HeaderLine:
    """The header among the first lines, each given as its cells under every delimiter that it may have."""
    lines = [
        HeaderLine(_names_in(cells), number, delimiter, len(cells))
        for number, splits in top.items()
        for delimiter, cells in splits.items()
    ]
    first_line = [line for line in lines if line.number == min(top)]

    def known(line: HeaderLine) -> int:
        return hints.count_known(line.names)

    # The first line with two known names wins, however many a text below it happens to hold.
    best = max(lines, key=lambda line: (min(known(line), 2), -line.number, known(line), len(line.names)))
    above = [line for line in lines if line.delimiter == best.delimiter and line.number < best.number]
    # One familiar word in a cell does not make a header of a row that follows others of its shape.
    is_in_the_body = any(sum(map(bool, line.names)) >= len(best.names) > 1 for line in above)
    if hints.given:
        is_lone_name = known(best) == len(best.names) == len(hints.given) and not above
        if is_in_the_body or not (known(best) > 1 or is_lone_name):
            return _given_header(path, lines, hints.given, hints)
        hints.warn("columns", f"data.columns does not apply to {path}, whose line {best.number} is a header.")
    elif hints.usual and not any(map(known, first_line)):
        for line in first_line:
            if len(line.names) == len(hints.usual):
                return HeaderLine(list(hints.usual), 0, line.delimiter)
    if known(best) < 2 and is_in_the_body:
        return max(first_line, key=lambda line: len(line.names))
    if above:
        hints.inform(str(path), f"{path}: the header is on line {best.number}; what is above it is a title.")
    return best


def named_rows(records: Iterator[Record], header: HeaderLine, place: str) -> Iterator[Row]:
    """The records below the header. `place` is what precedes a line's number in a message."""
    top = list(islice(records, HEADER_SEARCH_LINES))
    is_padded = _padding_test(header, [cells for _, cells in top if isinstance(cells, list)])
    names, width = header.names, len(header.names)
    plain_names, follows_blank = list(map(plain, names)), False
    for number, cells in _with_totals_marked(chain(top, records)):
        where = f"{place} {number}"
        if isinstance(cells, BrokenRow):
            yield Row({}, where, str(cells))
        elif is_empty(cells) and not (width == 1 and cells == [""]):  # That is an empty text in quotes.
            follows_blank = True
            continue
        elif width > 1 and (order := _repeated_header(cells, plain_names)):
            names = [header.names[column] for column in order]
        elif len(cells) == width or is_padded(cells):
            yield Row(dict(zip(names, cells, strict=False)), where, follows_blank=follows_blank)
        else:
            yield Row({}, where, _wrong_width(len(cells), header), follows_blank)
        follows_blank = False


def _with_totals_marked(records: Iterable[Record]) -> Iterator[Record]:
    """A last row of sums is broken. Further up, "total" may well be a text."""
    held: list[Record] = []
    for record in records:
        if held and not (isinstance(record[1], list) and is_empty(record[1])):
            yield from held
            held = []
        if held or (isinstance(record[1], list) and _is_total(record[1])):
            held.append(record)
        else:
            yield record
    if held:
        yield held[0][0], BrokenRow("it is a row of totals, and no example")


def _is_total(cells: list[str]) -> bool:
    if not (cells and _TOTAL.fullmatch(cells[0])):
        return False
    numbers = [as_number(cell) for cell in cells[1:] if cell.strip()]
    return None not in numbers and not set(numbers) <= {0, 1}


def _names_in(cells: Sequence[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _given_header(
    path: Path, lines: list[HeaderLine], names: Sequence[str], hints: HeaderHints
) -> HeaderLine:
    fitting = Counter(line.delimiter for line in lines if len(line.names) <= len(names) <= line.padded_width)
    if not fitting:
        width = max(len(line.names) for line in lines if line.number == lines[0].number)
        raise UserError(f"data.columns names {len(names)} columns, but {path} has {width}. Name them all.")
    delimiter = fitting.most_common(1)[0][0]
    first = next(line for line in lines if line.delimiter == delimiter)
    if hints.count_known(first.names):
        hints.warn(
            "columns",
            f"{path}: with data.columns, line {first.number} is read as an example: {shown(first.names)}. "
            "If it is a header, name its columns with data.text and data.label instead.",
        )
    return HeaderLine(list(names), 0, delimiter)


def _repeated_header(cells: list[str], plain_names: list[str]) -> Sequence[int] | None:
    """The order of the columns, if the cells repeat the header, as files do that were joined end to end."""
    if plain(cells[-1][:100]) not in ("", *plain_names):  # Spares nearly all rows the full comparison.
        return None
    again = list(map(plain, _names_in(cells)))
    if again == plain_names:
        return range(len(again))
    return list(map(plain_names.index, again)) if sorted(again) == sorted(plain_names) else None


def _padding_test(header: HeaderLine, top: list[list[str]]) -> Callable[[list[str]], bool]:
    """Whether a row's spare cells are the empty ones with which spreadsheets pad rows.

    A delimiter in an unquoted text moves the later cells right, and an empty last one then looks the same.
    """
    width, filled = len(header.names), [cells for cells in top if not is_empty(cells)]
    usual_width = max(header.padded_width, min(multimode(map(len, filled)), default=0))
    may_end_empty = any(len(cells) >= width and is_empty(cells[width - 1 :]) for cells in filled)

    def is_padded(cells: list[str]) -> bool:
        is_suspect = may_end_empty or any(cell.startswith(" ") for cell in cells[1:width])
        is_shifted = len(cells) > usual_width and is_suspect
        return len(cells) > width and is_empty(cells[width:]) and not is_shifted

    return is_padded


def _wrong_width(count: int, header: HeaderLine) -> str:
    if count < len(header.names):
        return f"it has {count} of the {len(header.names)} columns"
    if len(header.names) == 1 and header.number:
        return f"it has {count} cells, and line {header.number} has one (if that is a title, remove it)"
    advice = f" (a text that holds {header.delimiter!r} needs quotes around it)" if header.delimiter else ""
    return f"it has {count} cells for {len(header.names)} columns{advice}"
