"""CSV and TSV as people save them, and records of cells as rows with named columns."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from statistics import multimode

from bertlab.data.columns import plain
from bertlab.data.formats.text import MAX_LINE, TextFile
from bertlab.data.rows import BrokenRow, Row, shown
from bertlab.errors import UserError

HEADER_SEARCH_LINES = 30

Record = tuple[int, list[str] | BrokenRow]  # With the number of its first line.
Remark = Callable[[str, str], None]  # From a topic and a message for the user.
_QUOTED_CELL = re.compile(r'"(?:[^"]++|"")*+"')
_DELIMITERS = "\t,;|"
_NO_DELIMITER = "\ud800"  # For a file of one column: no decoded text holds it.
_PROBLEMS = {  # By the start of the csv module's message.
    "unexpected end": "a quote is opened and never closed",
    "field larger": f"a quote is not closed within the limit of {MAX_LINE:,} characters",
    "": 'a quoted cell does not end at its closing quote (write a quote in it as "")',
}


@dataclass(frozen=True)
class Naming:
    """How a table's columns get their names."""

    known: Collection[str]  # The names by which a header line is recognised, in plain form.
    remark: Remark
    given: Sequence[str] | None = None  # `data.columns`, for a table without a header.
    usual: Sequence[str] | None = None  # A named task's own, likewise.

    def count_known(self, cells: Iterable[str]) -> int:
        return len({plain(cell) for cell in cells if len(cell) < 200}.intersection(self.known))


@dataclass(frozen=True)
class Heading:
    names: list[str]
    line: int  # 0 if the file has no header.
    delimiter: str
    padded_width: int = 0  # With the empty cells that follow the names.

    @classmethod
    def of(cls, line: int, cells: Sequence[str], delimiter: str) -> "Heading":
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        return cls(names, line, delimiter, len(cells))

    def fits(self, cells: list[str]) -> bool:
        """Spreadsheets pad rows with empty cells, so those do not count."""
        width = len(self.names)
        return len(cells) == width or (len(cells) > width and is_empty(cells[width:]))


def is_empty(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def find_heading(path: Path, top: Mapping[int, Mapping[str, list[str]]], naming: Naming) -> Heading:
    """The header among the first lines, each given as its cells under every delimiter that it may have."""
    if not top:
        raise UserError(f"{path} is empty. Check the export or download that made it.")
    headings = [
        Heading.of(line, cells, mark) for line, splits in top.items() for mark, cells in splits.items()
    ]
    first_line = [it for it in headings if it.line == min(top)]

    def known(heading: Heading) -> int:
        return naming.count_known(heading.names)

    # The first line with two known names wins, however many a text below it happens to hold.
    best = max(headings, key=lambda it: (min(known(it), 2), -it.line, known(it), len(it.names)))
    above = [it for it in headings if it.delimiter == best.delimiter and it.line < best.line]
    follows_its_like = any(sum(map(bool, it.names)) >= len(best.names) > 1 for it in above)
    if naming.given:
        is_lone_name = known(best) == len(best.names) == len(naming.given) and not above
        if follows_its_like or not (known(best) > 1 or is_lone_name):
            return _given_heading(path, headings, naming.given, naming)
        naming.remark(
            "columns", f"data.columns does not apply to {path}, whose line {best.line} is a header."
        )
    elif naming.usual and not any(map(known, first_line)):
        for heading in first_line:
            if len(heading.names) == len(naming.usual):
                return Heading(list(naming.usual), 0, heading.delimiter)
    # One familiar word in a cell does not make a header of a row that follows others of its shape.
    if known(best) < 2 and follows_its_like:
        return max(first_line, key=lambda it: len(it.names))
    if above:
        naming.remark(str(path), f"{path}: the header is on line {best.line}; what is above it is a title.")
    return best


def _given_heading(path: Path, headings: list[Heading], names: Sequence[str], naming: Naming) -> Heading:
    fitting = Counter(it.delimiter for it in headings if len(it.names) <= len(names) <= it.padded_width)
    if not fitting:
        width = max(len(it.names) for it in headings if it.line == headings[0].line)
        raise UserError(f"data.columns names {len(names)} columns, but {path} has {width}. Name them all.")
    delimiter = fitting.most_common(1)[0][0]
    first = next(it for it in headings if it.delimiter == delimiter)
    if naming.count_known(first.names):
        naming.remark(
            "columns",
            f"{path}: with data.columns, line {first.line} is read as an example: {shown(first.names)}. "
            "If it is a header, name its columns with data.text and data.label instead.",
        )
    return Heading(list(names), 0, delimiter)


def named_rows(records: Iterator[Record], heading: Heading, naming: Naming, place: str) -> Iterator[Row]:
    """The records below the header. `place` is what precedes a line's number in a message."""
    top = list(islice(records, HEADER_SEARCH_LINES))
    is_padded = _padding_test(heading, [cells for _, cells in top if isinstance(cells, list)])
    names, width = heading.names, len(heading.names)
    # Looking up a row's outer cells here spares nearly all rows the full comparison with the header.
    words = {*naming.known, *map(str.lower, names)}
    for number, cells in chain(top, records):
        where = f"{place} {number}"
        if isinstance(cells, BrokenRow):
            yield Row({}, where, str(cells))
        elif width == 1 and cells == [""]:  # An empty text in quotes, which is no blank line.
            yield Row({names[0]: ""}, where)
        elif is_empty(cells):
            continue
        elif (
            width > 1
            and (cells[0].strip().lower() in words or cells[-1].strip().lower() in words)
            and (repeated := _repeated_header(cells, names))
        ):
            names = repeated
        elif len(cells) == width or is_padded(cells):
            yield Row(dict(zip(names, cells, strict=False)), where)
        else:
            yield Row({}, where, _misfit(len(cells), heading))


def _repeated_header(cells: list[str], names: list[str]) -> list[str] | None:
    """Files that were joined end to end repeat their header, perhaps in another case or order."""
    again, before = [plain(name) for name in Heading.of(0, cells, "").names], list(map(plain, names))
    if again == before:
        return names
    return [names[before.index(name)] for name in again] if sorted(again) == sorted(before) else None


def _padding_test(heading: Heading, top: list[list[str]]) -> Callable[[list[str]], bool]:
    """Whether a row's spare cells are padding.

    A delimiter in an unquoted text moves the later cells right, and an empty last one then looks the same.
    """
    width, filled = len(heading.names), [cells for cells in top if not is_empty(cells)]
    usual_width = max(heading.padded_width, min(multimode(map(len, filled)), default=0))
    may_end_empty = any(len(cells) >= width and is_empty(cells[width - 1 :]) for cells in filled)

    def is_padded(cells: list[str]) -> bool:
        is_suspect = may_end_empty or any(cell.startswith(" ") for cell in cells[1:width])
        return heading.fits(cells) and not (len(cells) > usual_width and is_suspect)

    return is_padded


def _misfit(count: int, heading: Heading) -> str:
    if count < len(heading.names):
        return f"it has {count} of the {len(heading.names)} columns"
    advice = f" (a text that holds {heading.delimiter!r} needs quotes around it)" if heading.delimiter else ""
    return f"it has {count} cells for {len(heading.names)} columns{advice}"


def uses_quoting(file: TextFile, heading: Heading, body: Callable[[bool], Iterator[Record]]) -> bool:
    """`body(quoted)` gives the records below the header under either reading."""
    with file.open() as text:
        if not any('"' in chunk for chunk in iter(lambda: text.read(1 << 16), "")):
            return False

    def survey(quoted: bool) -> tuple[int, int]:
        fit = Counter(
            not isinstance(cells, BrokenRow) and heading.fits(cells)
            for _, cells in body(quoted)
            if isinstance(cells, BrokenRow) or not is_empty(cells)
        )
        return fit[False], fit[True]

    (literal_faults, literal_rows), (quoted_faults, quoted_rows) = survey(False), survey(True)
    if literal_faults != quoted_faults:
        return quoted_faults < literal_faults
    if quoted_rows < literal_rows and len(heading.names) == 1:
        return True  # With one column every line is a whole row, so the count of faults says nothing.
    return _looks_written_by_a_program(body(False))


def _looks_written_by_a_program(literal: Iterator[Record]) -> bool:
    """A CSV writer doubles the quotes within a cell, and wraps all cells or only those that need it."""
    escaped = bare = 0
    needlessly_wrapped, unwrapped = set(), set()
    for _, cells in literal:
        assert not isinstance(cells, BrokenRow)
        for column, cell in enumerate(map(str.strip, cells)):
            if not _QUOTED_CELL.fullmatch(cell):
                bare += '"' in cell
                if cell:
                    unwrapped.add(column)
            elif '"' in cell[1:-1]:
                escaped += 1
            elif not re.search("[,;]", cell):
                needlessly_wrapped.add(column)
    return escaped > bare if escaped or bare else not needlessly_wrapped & unwrapped


def read_delimited(file: TextFile, naming: Naming, *, quoting: bool) -> tuple[list[str], Iterator[Row]]:
    """The column names and the rows. Without `quoting`, a quote in a tab-separated file is text."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    top = dict(islice((line for line in file.lines() if line[1].strip()), HEADER_SEARCH_LINES))
    cells = {number: {mark: _cells(text, mark) for mark in _DELIMITERS} for number, text in top.items()}
    heading = find_heading(file.path, cells, naming)
    if len(heading.names) == 1:  # Its texts keep their commas, unless the header is padded with some.
        padding = (
            mark for mark, split in cells.get(heading.line, {}).items() if split[1:] and is_empty(split[1:])
        )
        heading = replace(heading, delimiter=next(padding, _NO_DELIMITER))

    def body(quoted: bool) -> Iterator[Record]:
        lines = dropwhile(lambda line: line[0] <= heading.line, file.lines())
        return split_records(lines, heading.delimiter, quoted)

    quoted = heading.delimiter not in ("\t", _NO_DELIMITER) or (quoting and uses_quoting(file, heading, body))
    return heading.names, named_rows(body(quoted), heading, naming, f"{file.path}, line")


def split_records(lines: Iterator[tuple[int, str]], delimiter: str, quoted: bool) -> Iterator[Record]:
    """A stray quote breaks its own line only: those that it swallowed are read again."""
    dialect = csv.reader((), delimiter=delimiter, strict=True).dialect
    space, within = rf"[^\S{delimiter}]", f"[^{delimiter}]"
    may_be_padded = re.compile(rf'"(?:(?<=[ {delimiter}] ")|(?<=^ ")|{space}+(?!{within}))').search
    padded = re.compile(rf'(?<!{within}) *("(?:[^"]++|"")*+(?:"|\Z)){space}*(?!{within})')

    def unpadded(text: str) -> str:
        """People type spaces around a quoted cell, which the csv module does not allow."""
        return padded.sub(r"\1", text) if may_be_padded(text) else text

    reread = 0
    while line := next(lines, None):
        number, text = line
        if not quoted or '"' not in text:
            yield number, text.split(delimiter) if text else []
            continue
        lines, ahead = tee(lines)
        # If every line opened a quote that runs to the end of the file, reading again would be quadratic.
        following = islice(ahead, None if reread < 100_000 + 10 * number else 0)
        continued = ("\n" + unpadded(f'"{it}')[1:] for _, it in following)
        reader = csv.reader(chain([unpadded(text)], continued), dialect)
        try:
            yield number, next(reader)
            lines = ahead
        except csv.Error as error:
            reread += reader.line_num
            del ahead, following, continued, reader  # Left behind, they would hold every later line.
            yield (
                number,
                BrokenRow(next(it for start, it in _PROBLEMS.items() if str(error).startswith(start))),
            )


def _cells(line: str, delimiter: str) -> list[str]:
    _, cells = next(split_records(iter([(1, line)]), delimiter, quoted=True))
    return line.split(delimiter) if isinstance(cells, BrokenRow) else cells
