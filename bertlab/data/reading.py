"""One pass over one split: its files as rows, and what happens to a broken one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from bertlab.data.columns import ID_NAMES, Columns, Header, plain
from bertlab.data.decoding import TextFile
from bertlab.data.delimited import read_delimited
from bertlab.data.json_records import read_json
from bertlab.data.parquet import is_parquet, read_parquet
from bertlab.data.rows import BrokenRow, Row, as_integer, as_text
from bertlab.data.sources import Source, format_suffix
from bertlab.errors import UserError

__all__ = ["Columns", "Layout", "Parser", "Reading"]

T = TypeVar("T")
Parser = Callable[[Row, str | int], T]  # From a row and its id. Raises BrokenRow.

_ROWS_THAT_NAME_COLUMNS = 100  # JSON has no header, and an optional field may be missing at first.


@dataclass(frozen=True)
class Layout:
    """What a reader expects of its files."""

    names: Iterable[str]  # The usual column names, by which the header line is found.
    flatten: Callable[[Row], Iterable[Row]] = lambda row: (row,)  # One row per example from a nested record.
    plain_columns: tuple[str, ...] = ()  # What the tab-separated parts of a line of plain text are.


@dataclass
class Reading:
    source: Source
    columns: Columns = field(default_factory=Columns)
    labelled: bool | None = True  # True: labels are required. None: used if present. False: ignored.
    skip_broken: bool = False
    notes: Counter[str] = field(default_factory=Counter)  # "skipped_rows" and "repaired_answers".

    def aside(self) -> "Reading":
        """The same reading for a look ahead, which must not count in the notes."""
        return replace(self, notes=Counter())

    def parse(self, layout: Layout, parser_for: Callable[[Header], Parser[T]]) -> Iterator[T]:
        """Every row of every file, through the parser that suits the file's columns."""
        number = parsed = 0
        first_problem = None
        for path in self.source.files:
            header, rows = self.table(path, layout)
            parser = None
            id_column = header.find(ID_NAMES)
            for row in rows:
                number += 1
                try:
                    if row.problem:
                        raise BrokenRow(row.problem)
                    parser = parser or parser_for(header)
                    example = parser(row, _example_id(row, id_column, number - 1))
                except BrokenRow as problem:
                    self.report(row.where, problem)
                    first_problem = first_problem or f"{row.where}: {problem}."
                else:
                    parsed += 1
                    yield example
        if first_problem and not parsed:
            raise UserError(f"Every row of {self.source.description} is broken. The first is {first_problem}")
        if not parsed:
            if header.names:
                parser_for(header)  # A lone line may be an example rather than a header; this says so.
            raise UserError(f"{self.source.description} has no examples. Check the export that made it.")

    def report(self, where: str, problem: BrokenRow) -> None:
        """Stop at a broken row, or count it if the user chose to skip such rows."""
        if not self.skip_broken:
            skip = ", or skip such rows with data.skip_broken=true" if self.labelled else ""
            raise UserError(f"{where}: {problem}. Fix the row{skip}.") from None
        self.notes["skipped_rows"] += 1

    def table(self, path: Path, layout: Layout) -> tuple[Header, Iterator[Row]]:
        """A file's columns and rows. Its content decides the format wherever its name could mislead."""
        if is_parquet(path):
            return _with_header(path, read_parquet(path), layout)
        file = TextFile(path, self.source.encoding)
        suffix = format_suffix(path)
        if suffix == ".parquet":
            raise UserError(f"{path} is not a Parquet file. Download it again, or correct its name.")
        if suffix in (".json", ".jsonl", ".ndjson") or _starts_like_json(file.start):
            return _with_header(path, read_json(file, named_as_lines=suffix in (".jsonl", ".ndjson")), layout)
        known = {plain(name) for name in chain(layout.names, self.columns.given(), ID_NAMES)}
        is_table = suffix in (".csv", ".tsv") or _starts_with_header(file.start, known)
        if layout.plain_columns and self.labelled is False and not is_table:
            return Header(path, layout.plain_columns, is_plain_text=True), _plain_lines(
                file, layout.plain_columns
            )
        names, rows = read_delimited(file, known, quoting=self.source.quoting, header=self.source.header)
        return Header(path, names), rows


def _with_header(path: Path, records: Iterator[Row], layout: Layout) -> tuple[Header, Iterator[Row]]:
    rows = chain.from_iterable(map(layout.flatten, records))
    first: list[Row] = []
    for row in rows:
        first.append(row)
        if not row.problem:
            break
    first += islice(rows, _ROWS_THAT_NAME_COLUMNS)
    return Header(path, list(dict.fromkeys(name for row in first for name in row.cells))), chain(first, rows)


def _starts_like_json(start: str) -> bool:
    return "".join(start[:200].split()).startswith(('{"', '[{"'))


def _starts_with_header(start: str, known: set[str]) -> bool:
    line = start.partition("\n")[0][:1000]
    return any(len({plain(cell) for cell in line.split(it)} & known) > 1 for it in "\t,;")


def _plain_lines(file: TextFile, columns: tuple[str, ...]) -> Iterator[Row]:
    for number, line in file.lines():
        if not line.strip():
            continue
        where = f"{file.path}, line {number}"
        parts = line.strip().split("\t") if len(columns) > 1 else [line]
        if len(parts) == len(columns):
            yield Row(dict(zip(columns, parts, strict=True)), where)
        else:
            yield Row({}, where, f"it should hold {len(columns)} texts with one tab between them")


def _example_id(row: Row, column: str | None, number: int) -> str | int:
    value = row.value(column)
    if column is None or value is None:
        return number
    text = as_text(value, column).strip()
    integer = as_integer(text)
    # "007" stays text, so that predictions can be joined back on it.
    return integer if integer is not None and text in (str(integer), f"{integer}.0") else text
