"""One pass over one split: its files as rows, and what happens to a broken one."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from bertlab.data.columns import ID_NAMES, Columns, Header, plain, with_joined_texts
from bertlab.data.formats import fasttext
from bertlab.data.formats.csv import Naming, read_delimited
from bertlab.data.formats.excel import WORKBOOK_MAGICS, WORKBOOK_SUFFIXES, read_workbook
from bertlab.data.formats.json import Records, json_records, json_rows, splits_within, starts_like_json
from bertlab.data.formats.parquet import PARQUET_MAGIC, read_parquet
from bertlab.data.formats.text import TextFile, encoding_notice, open_bytes
from bertlab.data.hub import name_among
from bertlab.data.rows import BrokenRow, Row, as_id
from bertlab.data.sources import Source, format_suffix
from bertlab.errors import UserError

__all__ = ["Columns", "Layout", "Parser", "SplitReader"]

log = logging.getLogger(__name__)

T = TypeVar("T")
Parser = Callable[[Row, str | int], T]  # From a row and its id. Raises BrokenRow.

_ROWS_THAT_NAME_COLUMNS = 100  # JSON has no header, and an optional field may be missing at first.


@dataclass(frozen=True)
class Layout:
    """What a reader expects of its files."""

    names: Iterable[str]  # The usual column names, by which the header line is found.
    flatten: Callable[[Row], Iterable[Row]] = lambda row: (row,)  # One row per example from a nested record.
    plain_columns: tuple[str, ...] = ()  # What the tab-separated parts of a line of plain text are.
    takes_labelled_text: bool = False  # Whether fastText's lines and a folder for each class make sense.
    list_columns: tuple[str, ...] = ()  # What the cells of a JSON record that is a list usually are.
    # From a file and `data.columns` to its names and rows, if it is in a format that only this reader takes.
    own_format: Callable[[TextFile, Sequence[str] | None], tuple[list[str], Iterator[Row]] | None] | None = (
        None
    )


@dataclass
class SplitReader:
    source: Source
    columns: Columns = field(default_factory=Columns)
    labelled: bool | None = True  # True: labels are required. None: used if present. False: ignored.
    skip_broken: bool = False
    notes: Counter[str] = field(default_factory=Counter)  # "skipped_rows" and "repaired_answers".
    needs_id: bool = False  # Whether a file must have `columns.id`, which a model may merely remember.
    _origins: deque[tuple[Header, Row]] | None = None

    def aside(self) -> "SplitReader":
        """The same reading for a look ahead, which must not count in the notes."""
        return replace(self, notes=Counter(), _origins=None)

    def traced(self, read: Callable[["SplitReader"], Iterable[T]]) -> Iterator[tuple[T, Header, Row]]:
        """Each example beside the row that it came from. `read` must yield one for each of `parse`."""
        origins: deque[tuple[Header, Row]] = deque()
        unmatched = UserError(
            f"The examples of {self.source.description} do not each come from one row, "
            "so they cannot take its other columns. Join them by their ids."
        )
        for example in read(replace(self, _origins=origins)):
            if not origins:
                raise unmatched
            yield example, *origins.popleft()
        if origins:
            raise unmatched

    def parse(self, layout: Layout, parser_for: Callable[[Header], Parser[T]]) -> Iterator[T]:
        """Every row of every file, through the parser that suits the file's columns."""
        number = parsed = 0
        first_problem = None
        for path in self.source.files:
            header, rows = self.table(path, layout)
            parser = None
            id_column = self.id_column(header)
            for row in rows:
                number += 1
                try:
                    if row.problem:
                        raise BrokenRow(row.problem)
                    parser = parser or parser_for(header)
                    example = parser(row, self._example_id(row, id_column, number - 1))
                except BrokenRow as problem:
                    self.report(row.where, problem)
                    first_problem = first_problem or f"{row.where}: {problem}."
                else:
                    parsed += 1
                    if self._origins is not None:
                        self._origins.append((header, row))
                    yield example
        if first_problem and not parsed:
            raise UserError(f"Every row of {self.source.description} is broken. The first is {first_problem}")
        if not parsed:
            if header.names:
                parser_for(header)  # A lone line may be an example rather than a header; this says so.
            raise UserError(f"{self.source.description} has no examples. Check the export that made it.")

    def id_column(self, header: Header) -> str | None:
        given = self.columns.id
        if given and (self.needs_id or header.find((), given)):
            return header.require((), given, holds="id", key="data.id")
        usual = header.find(ID_NAMES)
        if given and not header.is_plain_text:
            instead = f"those in {usual!r}" if usual else "the rows' numbers"
            self.remark("id", f"{header.path} has no column {given!r}, so its ids are {instead}.")
        return usual

    def _example_id(self, row: Row, column: str | None, number: int) -> str | int:
        if column is not None and (value := row.value(column)) is not None:
            return as_id(value, column)
        if column is not None and self.columns.id:  # Its number could be another row's id.
            raise BrokenRow(f"its id ({column!r}) is missing")
        return number

    def report(self, where: str, problem: BrokenRow) -> None:
        """Stop at a broken row, or count it if the user chose to skip such rows."""
        if not self.skip_broken:
            skip = ", or skip such rows with data.skip_broken=true" if self.labelled else ""
            raise UserError(f"{where}: {problem}. Fix the row{skip}.") from None
        self.notes["skipped_rows"] += 1

    def remark(self, topic: str, message: str) -> None:
        """Warn of a choice that the files left open, once for each topic."""
        if self._is_new(topic):
            log.warning("%s", message)

    def table(self, path: Path, layout: Layout) -> tuple[Header, Iterator[Row]]:
        """A file's columns and rows."""
        return with_joined_texts(*self._stored_table(path, layout), self.columns)

    def _stored_table(self, path: Path, layout: Layout) -> tuple[Header, Iterator[Row]]:
        """A file's content decides the format wherever its name could mislead."""
        source = self.source
        with open_bytes(path) as content:
            magic = content.read(4)
        if magic in WORKBOOK_MAGICS:
            names, rows = read_workbook(path, source.sheet, self._naming(layout))
            return Header(path, names), rows
        if source.sheet:
            self.remark("sheet", f"data.sheet does not apply to {path}, which is not a workbook.")
        if magic == PARQUET_MAGIC:
            self._leave_names(path)
            return _with_header(path, read_parquet(path), layout)
        if layout.takes_labelled_text and self.labelled is not False and source.class_root:
            file = None if fasttext.is_blank_file(path) else self.text_file(path)
            row = fasttext.document_row(path, file, source.class_root)
            return Header(path, fasttext.COLUMN_NAMES), iter([row])
        return self._table_in_text(self.text_file(path), layout)

    def text_file(self, path: Path) -> TextFile:
        file = TextFile(path, self.source.encoding)
        is_guessed = not self.source.encoding
        if is_guessed and self._is_new(f"encoding of {path}") and (notice := encoding_notice(file)):
            self.remark(file.encoding, notice)
        return file

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self.source.topics_raised
        self.source.topics_raised.add(topic)
        return is_new

    def _table_in_text(self, file: TextFile, layout: Layout) -> tuple[Header, Iterator[Row]]:
        path, suffix, given = file.path, format_suffix(file.path), self.source.column_names
        if suffix == ".parquet":
            raise UserError(f"{path} is not a Parquet file. Download it again, or correct its name.")
        if suffix in (".json", ".jsonl", ".ndjson") or starts_like_json(file.start):
            return _with_header(
                path, json_rows(self._json_records(file), given or layout.list_columns), layout
            )
        if layout.own_format and (table := layout.own_format(file, given)):
            return Header(path, table[0]), table[1]
        if layout.takes_labelled_text and not given and fasttext.is_fasttext(file):
            return Header(path, fasttext.COLUMN_NAMES), fasttext.fasttext_rows(file)
        naming = self._naming(layout)
        is_table = (
            given or suffix in (".csv", ".tsv", *WORKBOOK_SUFFIXES) or _starts_with_header(file, naming)
        )
        if layout.plain_columns and self.labelled is False and not is_table:
            header = Header(path, layout.plain_columns, is_plain_text=True)
            return header, _plain_lines(file, layout.plain_columns)
        names, rows = read_delimited(file, naming, quoting=self.source.quoting)
        return Header(path, names), rows

    def _json_records(self, file: TextFile) -> Records:
        suffix, split = format_suffix(file.path), self.source.split
        if suffix == ".json" and (splits := splits_within(file)):
            if (name := name_among(splits, split)) is None:
                raise UserError(f"{file.path} has no {split} split. It has {', '.join(splits)}.")
            self.remark("splits", f"{file.path} holds {', '.join(splits)}. Only {name!r} is read as {split}.")
            records = iter(splits[name])
        else:
            records = iter(json_records(file, named_as_lines=suffix in (".jsonl", ".ndjson")))
        first = list(islice(records, 1))
        if first and isinstance(first[0][1], dict):
            self._leave_names(file.path)
        return chain(first, records)

    def _leave_names(self, path: Path) -> None:
        if self.source.column_names:
            self.remark("columns", f"data.columns does not apply to {path}, which names its own.")

    def _naming(self, layout: Layout) -> Naming:
        given = self.source.column_names
        known = set(map(plain, chain(layout.names, self.columns.given(), given or (), ID_NAMES)))
        return Naming(known - {""}, self.remark, given, self.source.header)


def _with_header(path: Path, records: Iterator[Row], layout: Layout) -> tuple[Header, Iterator[Row]]:
    rows = chain.from_iterable(map(layout.flatten, records))
    first: list[Row] = []
    for row in rows:
        first.append(row)
        if not row.problem:
            break
    first += islice(rows, _ROWS_THAT_NAME_COLUMNS)
    return Header(path, list(dict.fromkeys(name for row in first for name in row.cells))), chain(first, rows)


def _starts_with_header(file: TextFile, naming: Naming) -> bool:
    line = file.start.partition("\n")[0][:1000]
    return any(naming.count_known(line.split(it)) > 1 for it in "\t,;")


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
