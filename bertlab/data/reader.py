"""The one table reader under every family: a split's files as rows, and what happens to a broken one.

A family describes its files with a `Layout`, and gives `SplitReader.parse` a parser for each file's columns.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeVar

from bertlab.data.columns import ID_NAMES, Columns, Header, Table, plain, with_joined_texts
from bertlab.data.formats import JSON_SUFFIXES, TABLE_SUFFIXES, fasttext
from bertlab.data.formats.annotations import Annotation, as_plain_table, from_spacy_pair
from bertlab.data.formats.csv import read_delimited
from bertlab.data.formats.excel import WORKBOOK_MAGICS, read_workbook
from bertlab.data.formats.json import JsonFile, Records, json_rows, starts_like_json
from bertlab.data.formats.parquet import PARQUET_MAGIC, read_parquet
from bertlab.data.formats.table import HeaderHints
from bertlab.data.formats.text import NoExamples, TextFile, first_bytes, format_suffix
from bertlab.data.rows import BrokenRow, Row, as_id, shown_all
from bertlab.data.sources import Source
from bertlab.data.sources.hub import SPLIT_WORDS, name_among
from bertlab.errors import UserError

__all__ = ["Columns", "Layout", "Parser", "SplitReader"]

log = logging.getLogger(__name__)

T = TypeVar("T")
Parser = Callable[[Row, str | int], T]  # From a row and its id. Raises BrokenRow.

_ROWS_THAT_NAME_COLUMNS = 100  # JSON has no header, and an optional field may be missing at first.
_SAMPLE_ROWS = 100


@dataclass(frozen=True)
class Layout:
    """What a family expects of its files."""

    names: Iterable[str]  # The usual column names, by which the header line is found.
    flatten: Callable[[Row], Iterable[Row]] = lambda row: (row,)  # One row per example from a nested record.
    regroup: Callable[[Table, "SplitReader"], Table] = lambda table, reader: table  # Or one from several.
    annotation: Annotation | None = None  # What it takes from the exports of annotation tools.
    plain_columns: tuple[str, ...] = ()  # What the tab-separated parts of a line of plain text are.
    takes_labelled_text: bool = False  # Whether fastText's lines and a folder for each class make sense.
    list_columns: tuple[str, ...] = ()  # What the cells of a JSON record that is a list usually are.
    own_format: Callable[[TextFile, HeaderHints], Table | None] = lambda file, hints: None  # Such as CoNLL.


@dataclass
class SplitReader:
    source: Source
    columns: Columns = field(default_factory=Columns)
    labelled: bool | None = True  # True: labels are required. None: used if present. False: ignored.
    skip_broken: bool = False
    notes: Counter[str] = field(default_factory=Counter)  # "skipped_rows" and "repaired_answers".
    needs_id: bool = False  # Whether a file must have `columns.id`, which a model may merely remember.
    # The last JSON file, which is parsed only once for all looks ahead.
    _json: dict[Path, JsonFile] = field(default_factory=dict, repr=False)

    def aside(self) -> "SplitReader":
        """The same reading for a look ahead, which must not count in the notes."""
        source = self.source if self.source.rows_read is None else replace(self.source, rows_read=None)
        return replace(self, source=source, notes=Counter())

    def traced(self, read: Callable[["SplitReader"], Iterable[T]]) -> Iterator[tuple[T, Header, Row]]:
        """Each example beside the row that it came from. `read` must yield one for each of `parse`."""
        origins: deque[tuple[Header, Row]] = deque()
        unmatched = UserError(
            f"The examples of {self.source.description} do not each come from one row, "
            "so they cannot take its other columns. Join them by their ids."
        )
        for example in read(replace(self, source=replace(self.source, rows_read=origins))):
            if not origins:
                raise unmatched
            yield example, *origins.popleft()
        if origins:
            raise unmatched

    def parse(self, layout: Layout, parser_for: Callable[[Header], Parser[T]]) -> Iterator[T]:
        """Every row of every file, through the parser that suits the file's columns."""
        number = parsed = 0
        first_problem, has_rejected = None, False
        for path in self.source.files:
            header, rows = self.table(path, layout)
            parser = None
            id_column = self.id_column(header)
            self._refuse_other_ids(header, layout)
            for row in rows:
                number += 1
                if row.is_rejected and self.labelled and not row.problem:
                    self.notes["rejected_or_ignored_rows"] += 1
                    has_rejected = True
                    continue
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
                    if self.source.rows_read is not None:
                        self.source.rows_read.append((header, row))
                    yield example
        if first_problem and not parsed:
            raise UserError(f"Every row of {self.source.description} is broken. The first is {first_problem}")
        if has_rejected and not parsed:
            raise UserError(f"No row of {self.source.description} has an annotation that was accepted.")
        if not parsed:
            if header.names:
                parser_for(header)  # A lone line may be an example rather than a header; this says so.
            raise NoExamples(f"{self.source.description} has no examples. Check the export that made it.")

    def id_column(self, header: Header) -> str | None:
        given = self.columns.id
        if given and (self.needs_id or header.find((), given)):
            return header.require((), given, holds="id", key="data.id")
        return header.find(ID_NAMES)

    def label_column(self, header: Header, usual: Sequence[str], holds: str = "label") -> str | None:
        """None if labels are ignored, or if they are optional and the file has none."""
        if self.labelled:
            return header.require(usual, self.columns.label, holds=holds, key="data.label")
        return None if self.labelled is False else header.find(usual, self.columns.label)

    def choose_column(
        self,
        header: Header,
        usual: Sequence[str],
        key: Literal["text", "label"],
        layout: Layout,
        is_of_its_kind: Callable[[list[Any]], bool],
        fits: Callable[[list[Any]], bool] = lambda cells: True,
    ) -> str:
        """The column for the text or the label. Of several, one alone must fit, or the user must choose.

        Both tests get a column's first cells. Their kind can rule a rival out, but never makes it the choice.
        """
        given, usual_names = getattr(self.columns, key), set(map(plain, usual))
        column = header.require(usual, given, holds=key, key=f"data.{key}")
        if given or plain(column) == "goldlabel":
            return column
        rivals = header.numbered(column) if key == "label" else [column]
        if plain(column).removesuffix("s") != key:
            rivals += [name for name in header.names if plain(name) in usual_names and name not in rivals]
        if len(rivals) == 1:
            return column
        rows = list(islice(self.table(header.path, layout)[1], _SAMPLE_ROWS))
        cells = {name: [cell for row in rows if (cell := row.value(name)) is not None] for name in rivals}
        if is_of_its_kind(cells[column]):
            rivals = [name for name in rivals if not cells[name] or is_of_its_kind(cells[name])]
        fitting = [name for name in rivals if len(rivals) == 1 or fits(cells[name])]
        if len(fitting) != 1:
            raise header.ambiguous(rivals, holds=key, key=f"data.{key}")
        return fitting[0]

    def report(self, where: str, problem: BrokenRow) -> None:
        """Stop at a broken row, or count it if the user chose to skip such rows."""
        if not self.skip_broken:
            skip = ", or skip such rows with data.skip_broken=true" if self.labelled else ""
            raise UserError(f"{where}: {problem}. Fix the row{skip}.") from None
        self.notes["skipped_rows"] += 1

    def warn(self, topic: str, message: str) -> None:
        """Of a choice that the files left open, once for each topic."""
        self._log(logging.WARNING, topic, message)

    def inform(self, topic: str, message: str) -> None:
        """Of how a healthy file was read, likewise."""
        self._log(logging.INFO, topic, message)

    def text_file(self, path: Path) -> TextFile:
        encoding = self.source.encoding or self.source.detected_encodings.get(path)
        file = TextFile(path, encoding)
        if not encoding:
            if notice := file.encoding_notice():
                self.warn(file.encoding, notice)
            self.source.detected_encodings[path] = file.encoding
        return file

    def first_header(self, layout: Layout) -> Header:
        return self.table(self.source.files[0], layout)[0]

    def table(self, path: Path, layout: Layout) -> Table:
        """A file's columns and rows."""
        table = self._stored_table(path, layout)
        if layout.annotation:
            wanted = None if self.labelled is False else layout.annotation
            table = as_plain_table(table, wanted, self.columns.label)
        return with_joined_texts(*layout.regroup(table, self), self.columns)

    def _log(self, level: int, topic: str, message: str) -> None:
        if topic not in self.source.topics_raised:
            self.source.topics_raised.add(topic)
            log.log(level, "%s", message)

    def _refuse_other_ids(self, header: Header, layout: Layout) -> None:
        """A file may lack the ids that a model remembers only if no other column could hold them."""
        given = None if self.source.split == "train" else self.columns.id  # Unlabelled texts need no ids.
        if given and not (header.is_plain_text or header.find((), given)):
            known = set(map(plain, chain(layout.names, self.columns.given()))) - set(ID_NAMES)
            if others := [name for name in header.names if plain(name) not in known]:
                raise UserError(
                    f"{header.path} has no column {given!r}, which had the ids in training. Name one of "
                    f"{shown_all(others)} with data.id=NAME, or do without with 'data.id=\"\"'."
                )

    def _example_id(self, row: Row, column: str | None, number: int) -> str | int:
        if column is not None and (value := row.value(column)) is not None:
            return as_id(value, column)
        if column is not None and self.columns.id:  # Its number could be another row's id.
            raise BrokenRow(f"its id ({column!r}) is missing")
        return number

    def _stored_table(self, path: Path, layout: Layout) -> Table:
        """A file's content decides the format wherever its name could mislead."""
        source, magic, suffix = self.source, first_bytes(path, 4), format_suffix(path)
        given = source.column_names
        known = set(map(plain, chain(layout.names, self.columns.given(), given or (), ID_NAMES))) - {""}
        hints = HeaderHints(known, self.warn, self.inform, given, source.header)
        if magic in WORKBOOK_MAGICS:
            return read_workbook(path, source.sheet, hints)
        if source.sheet:
            self.warn("sheet", f"data.sheet does not apply to {path}, which is not a workbook.")
        if magic == PARQUET_MAGIC:
            self._warn_of_own_names(path)
            return _with_header(path, read_parquet(path), layout)
        if layout.takes_labelled_text and self.labelled is not False and source.class_root:
            row = fasttext.document_row(path, source.class_root, self.text_file)
            return Header(path, fasttext.COLUMN_NAMES), iter([row])

        file = self.text_file(path)
        if suffix == ".parquet":
            raise UserError(f"{path} is not a Parquet file. Download it again, or correct its name.")
        if suffix in JSON_SUFFIXES or starts_like_json(file):
            return _with_header(
                path, json_rows(self._json_records(file), given or layout.list_columns), layout
            )
        if table := layout.own_format(file, hints):
            return table
        if layout.takes_labelled_text and not given and fasttext.is_fasttext(file):
            return Header(path, fasttext.COLUMN_NAMES), fasttext.fasttext_rows(file)
        has_header = any(hints.count_known(file.first_line[:1000].split(mark)) > 1 for mark in "\t,;")
        if (
            layout.plain_columns
            and self.labelled is False
            and not (given or has_header or suffix in TABLE_SUFFIXES)
        ):
            return Header(path, layout.plain_columns, is_plain_text=True), _plain_lines(
                file, layout.plain_columns
            )
        return read_delimited(file, hints, quoting=source.quoting)

    def _json_records(self, file: TextFile) -> Records:
        if file.path not in self._json:
            self._json.clear()
            self._json[file.path] = JsonFile(file)
        split, content = self.source.split, self._json[file.path]
        if splits := content.splits(SPLIT_WORDS):
            if (name := name_among(splits, split)) is None:
                raise UserError(f"{file.path} has no {split} split. It has {', '.join(splits)}.")
            self.inform("splits", f"{file.path} holds {', '.join(splits)}. Only {name!r} is read as {split}.")
            records = splits[name]
        else:
            records = content.records()
        for where, record in records:
            if isinstance(record, dict):
                self._warn_of_own_names(file.path)
            yield where, record if self.source.column_names else from_spacy_pair(record)

    def _warn_of_own_names(self, path: Path) -> None:
        if self.source.column_names:
            self.warn("columns", f"data.columns does not apply to {path}, which names its own.")


def _with_header(path: Path, records: Iterator[Row], layout: Layout) -> Table:
    rows = chain.from_iterable(map(layout.flatten, records))
    first: list[Row] = []
    for row in rows:
        first.append(row)
        if not row.problem:
            break
    first += islice(rows, _ROWS_THAT_NAME_COLUMNS)
    return Header(path, list(dict.fromkeys(name for row in first for name in row.cells))), chain(first, rows)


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
