"""What a ranking file says: each query with its passages and their labels, in any of the layouts."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice
from typing import Any, NamedTuple

from bertlab.data.columns import ID_NAMES, Columns, Header, Table, plain
from bertlab.data.labels import label_key
from bertlab.data.reader import Layout, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id, as_number, as_text, is_blank, parse_nested, shown
from bertlab.errors import UserError
from bertlab.tasks.ranking.collection import (
    DOCUMENT_ID_NAMES,
    PASSAGE_ID_NAMES,
    PASSAGE_NAMES,
    QUERY_ID_NAMES,
    QUERY_NAMES,
    Id,
    id_in,
    ids_and_texts,
    trec,
)

_POSITIVE_NAMES = ("positive", "positives", "pos", "positive_passages", "positive_ctxs")
_NEGATIVE_NAMES = (
    *("negative", "negatives", "neg", "hard_negative", "hard_negatives"),
    *("negative_passages", "negative_ctxs", "hard_negative_ctxs"),
)
_LIST_NAMES = ("candidates", "passages", "documents", "docs", "texts", "ctxs")
_TEXT_NAMES = (*_POSITIVE_NAMES, *_LIST_NAMES, *PASSAGE_NAMES)  # Of the passages, the likeliest first.
_GRADE_NAMES = (
    *("label", "labels", "relevance", "grade", "relevant", "is_relevant", "rel", "target"),
    *("is_selected", "has_answer"),
)
_SCORE_NAMES = ("score", "scores")  # They may as well be a first stage's.
_LABEL_NAMES = (*_GRADE_NAMES, *_SCORE_NAMES)
_GRADE_WORDS = {"yes": "1", "no": "0", "relevant": "1", "irrelevant": "0", "not relevant": "0"}
_ID_NAMES = (*QUERY_ID_NAMES, *PASSAGE_ID_NAMES, *DOCUMENT_ID_NAMES, *ID_NAMES)
_NO_LABELS = {
    *map(plain, (*QUERY_NAMES, *_TEXT_NAMES, *_ID_NAMES)),
    "title",
    "iteration",
    "q0",
    "unnamed0",
    "",
}
_SAMPLE_ROWS = 100
_TOP_GRADE = 10
_PLACE_OR_ID = re.compile(r"(?i)(rank|position|[\W_]id)$")
_LAYOUT = Layout(
    (*QUERY_NAMES, *_TEXT_NAMES, *_NEGATIVE_NAMES, *_LABEL_NAMES, *_ID_NAMES),
    regroup=lambda table, reader: _with_passage_fields(table),
    plain_columns=("query",),
    list_columns=("query", "positive", "negative"),
    own_format=lambda file, hints: trec(file, hints) or ids_and_texts(file, hints),
)


class Mention(NamedTuple):
    """A passage as a row gives it: by its id, its text, or both."""

    id: Id | None
    text: str | None
    grade: float | None
    where: str


@dataclass
class Query:
    id: Id | None
    text: str | None
    where: str
    mentions: list[Mention] = field(default_factory=list)
    is_ordered: bool = False  # Whether the file lists candidates, rather than only saying which are right.
    has_negatives: bool = False  # In a column of their own, so it is known even if no label is read.

    @property
    def is_by_ids(self) -> bool:
        return any(one.text is None for one in self.mentions)


def read_judgements(reader: SplitReader) -> list[Query]:
    """A query's rows need not be neighbours, so the whole split is held in memory."""
    queries: dict[Any, Query] = {}
    numbers = count()
    for row in reader.parse(_LAYOUT, lambda header: _Parser(header, reader, numbers).parse):
        query = queries.setdefault((row.id, row.text if row.id is None else None), row)
        if query.text != row.text:
            reader.report(row.where, BrokenRow(f"the query {row.id!r} has another text at {query.where}"))
        elif query is not row:
            query.mentions += row.mentions
            query.has_negatives |= row.has_negatives
    if {one.grade for query in queries.values() for one in query.mentions} == {1}:
        for query in queries.values():  # A label that is always 1 only says which are right.
            query.is_ordered = False
    elif reader.labelled is not False and not reader.columns.label:
        _check_scores(reader, list(queries.values()))
    return list(queries.values())


def lists_candidates(reader: SplitReader) -> bool:
    """Whether the data has queries with passages in a form that is no usual pair of texts."""
    header = reader.first_header(_LAYOUT)
    names = ("text", *_LIST_NAMES, *_POSITIVE_NAMES)
    return not reader.columns.text and bool(header.find(QUERY_NAMES) and header.find(names))


def _check_scores(reader: SplitReader, queries: Sequence[Query]) -> None:
    """A first stage's scores, taken for labels, would make every passage relevant and any order perfect."""
    grades = [one.grade for query in queries if query.is_ordered for one in query.mentions]
    if len(grades) <= len(queries) or not all(grades):
        return
    header = reader.first_header(_LAYOUT)
    if header.find(_GRADE_NAMES) or not (column := header.find(_SCORE_NAMES)):
        return
    if reader.labelled:
        raise UserError(
            f"Every {column!r} in {header.path} is above 0, so as labels they make every passage relevant. "
            f"Add a column of labels or, if these are grades, say so with data.label={column}."
        )
    for query in queries:
        query.mentions = [one._replace(grade=None) for one in query.mentions]


def _with_passage_fields(table: Table) -> Table:
    """MS MARCO and DPR keep a passage's label with its text. Each such field becomes a column of lists."""
    header, rows = table
    if (column := next((name for name in header.names if plain(name) in _LIST_NAMES), None)) is None:
        return table

    def with_fields(row: Row) -> Row:
        passages = parse_nested(row.cells.get(column))
        if isinstance(passages, dict) and all(isinstance(it, list) for it in passages.values()):
            if len(set(map(len, passages.values()))) > 1:
                return replace(row, problem=f"the lists under {column!r} differ in length")
            passages = [
                dict(zip(passages, cells, strict=True)) for cells in zip(*passages.values(), strict=True)
            ]
        if not (isinstance(passages, list) and all(isinstance(one, dict) for one in passages)):
            return row
        names = [name for name in dict.fromkeys(chain(*passages)) if plain(str(name)) not in _NO_LABELS]
        fields = {str(name): [one.get(name) for one in passages] for name in names}
        return replace(row, cells={**fields, **row.cells, column: passages})

    rows = map(with_fields, rows)
    top = list(islice(rows, _SAMPLE_ROWS))
    added = dict.fromkeys(name for row in top for name in row.cells if name not in header.names)
    return replace(header, names=[*header.names, *added]), chain(top, rows)


class _Parser:
    """For the rows of one file."""

    def __init__(self, header: Header, reader: SplitReader, numbers: Iterator[int]) -> None:
        given, self._labelled = Columns() if header.is_plain_text else reader.columns, reader.labelled
        self._query_id, names = header.find(QUERY_ID_NAMES, given.id), (*QUERY_NAMES, "text")
        is_by_ids = self._query_id and header.find((*PASSAGE_ID_NAMES, *DOCUMENT_ID_NAMES))
        self._query = header.find(names, given.text)
        if self._query is None and (given.text or not is_by_ids):
            header.require(names, given.text, holds="query", key="data.text")
        rest = Header(
            header.path, [name for name in header.names if name not in (self._query, self._query_id)]
        )
        negative_names = set(map(plain, _NEGATIVE_NAMES))
        self._negatives = [name for name in rest.names if plain(name).rstrip("0123456789") in negative_names]
        self._passages = rest.find(_TEXT_NAMES, given.text_pair)
        if self._passages is None and (
            given.text_pair or self._negatives or (self._labelled and not is_by_ids)
        ):
            rest.require(PASSAGE_NAMES, given.text_pair, holds="passage", key="data.text_pair")
        self._label = None if self._labelled is False else rest.find(_LABEL_NAMES, given.label)
        if self._label and not (given.label or self._negatives):
            _refuse_rivals(self._label, rest, reader)
        if self._negatives and given.label and self._label:
            raise UserError(f"{header.path} has positives and negatives, which need no data.label.")
        self._are_positives = self._says_which_are_right(rest, bool(given.label))
        if self._labelled and not (self._label or self._are_positives):
            rest.require(_LABEL_NAMES, given.label, holds="label", key="data.label")
        self._is_list = plain(self._passages or "") in _LIST_NAMES
        self._may_be_list = bool(given.text_pair)
        is_pair = self._passages and not (self._is_list or self._are_positives)
        self._passage_id = rest.find((*PASSAGE_ID_NAMES, *(ID_NAMES if is_pair else ()), *DOCUMENT_ID_NAMES))
        self._query_id = self._query_id or (None if is_pair else rest.find(ID_NAMES))
        self._is_ordered = bool(self._passages and not self._are_positives) or "run_score" in header.names
        # A benchmark's row counts even without its passage, so that scores cover the published set.
        self._needs_texts = self._labelled and not reader.source.is_benchmark
        self._rows = numbers  # Over all files.

    def _says_which_are_right(self, rest: Header, is_label_named: bool) -> bool:
        """Without a label, pairs count as right only if no other column could be one."""
        if self._negatives or self._label or is_label_named or self._passages is None:
            return bool(self._negatives)
        name = plain(self._passages)
        if name in map(plain, _POSITIVE_NAMES) or (name == "answer" and self._labelled is not False):
            return True
        known = {name, "title", *map(plain, _ID_NAMES)}
        return bool(self._labelled) and name not in _LIST_NAMES and set(map(plain, rest.names)) <= known

    def parse(self, row: Row, _: Id) -> Query:
        text = row.text(self._query).strip() if self._query else None
        if text == "":
            raise BrokenRow("its query is empty")
        mentions = list(self._mentions(row, next(self._rows)))
        if self._passages and not mentions:
            raise BrokenRow("it has no passage")
        if self._needs_texts and any(one.text == "" for one in mentions):
            raise BrokenRow("it has an empty passage")
        if self._needs_texts and self._are_positives and row.value(self._passages) is None:
            raise BrokenRow(f"its relevant passage ({self._passages!r}) is empty")
        query_id = id_in(row, self._query_id) if self._query_id else None
        has_negatives = any(_listed(row, column) for column in self._negatives)
        return Query(query_id, text, row.where, mentions, self._is_ordered, has_negatives)

    def _mentions(self, row: Row, number: int) -> Iterator[Mention]:
        passages, cell = self._passages, row.value(self._passages)
        if self._are_positives:
            for column in filter(None, (passages, *self._negatives)):
                grade = None if self._labelled is False else float(column == passages)
                yield from (Mention(*one, grade, row.where) for one in _listed(row, column))
        elif passages and (self._is_list or (self._may_be_list and _as_list(cell) not in ([cell], []))):
            listed = _listed(row, passages)
            grades = _as_list(row.value(self._label)) or [None] * len(listed)
            if len(grades) != len(listed):
                raise BrokenRow(f"it has {len(listed)} passages and {len(grades)} labels")
            for one, value in zip(listed, grades, strict=True):
                yield Mention(*one, self._grade(value), row.where)
        elif passages or self._passage_id:
            own = id_in(row, self._passage_id) if self._passage_id else None
            text = row.text(passages).strip() if passages else None
            yield Mention(
                number if own is None else own, text, self._grade(row.value(self._label)), row.where
            )

    def _grade(self, value: Any) -> float | None:
        """TREC marks spam with a grade below 0, which its scorer takes as 0."""
        if is_blank(value):
            if self._labelled:
                raise BrokenRow("its label is missing")
            return None
        if (grade := _as_grade(value)) is None:
            raise BrokenRow(f"its label {shown(value)} should be a number, or true or false")
        return max(grade, 0.0)


def _as_grade(value: Any) -> float | None:
    key = label_key(value)
    return as_number(_GRADE_WORDS.get(key, key))


def _refuse_rivals(label: str, header: Header, reader: SplitReader) -> None:
    """`label` has no rival among other names, and `score` has one in any column of grades."""
    rivals = header.numbered(label)
    if plain(label) in _SCORE_NAMES:
        rows = list(islice(reader.table(header.path, _LAYOUT)[1], _SAMPLE_ROWS))
        others = {name: _grades_in(rows, name) for name in header.names if plain(name) not in _NO_LABELS}
        if set(others[label]) <= set(range(_TOP_GRADE + 1)):  # No first stage's, so a year is no rival.
            others = {
                name: grades
                for name, grades in others.items()
                if max(grades, default=0) <= _TOP_GRADE and not _PLACE_OR_ID.search(name)
            }
        rivals += [name for name, grades in others.items() if grades]
    elif plain(label) not in ("label", "labels"):
        rivals += [name for name in header.names if plain(name) in map(plain, _GRADE_NAMES)]
    if len(rivals := list(dict.fromkeys(rivals))) > 1:
        raise header.ambiguous(rivals, holds="label", key="data.label")


def _grades_in(rows: Sequence[Row], column: str) -> list[float]:
    """Empty unless most cells hold one."""
    cells = (parse_nested(cell) for row in rows if (cell := row.value(column)) is not None)
    grades = [_as_grade(one) for cell in cells for one in (cell if isinstance(cell, list) else [cell])]
    return [grade for grade in grades if grade is not None] if 2 * grades.count(None) < len(grades) else []


def _listed(row: Row, column: str) -> list[tuple[Id | None, str | None]]:
    """The id and text of each passage in a cell: one text, or a list of texts, of records or of ids."""
    listed: list[tuple[Id | None, str | None]] = []
    cell = row.value(column)
    for item in _as_list(cell):
        if isinstance(item, dict):
            cells = {plain(str(name)): value for name, value in item.items() if not is_blank(value)}
            texts = (cells[name] for name in map(plain, PASSAGE_NAMES) if name in cells)
            if (text := next(texts, None)) is None:
                raise BrokenRow(f"the passage {shown(item)} has no 'text'")
            names = map(plain, (*PASSAGE_ID_NAMES, "id", *DOCUMENT_ID_NAMES))
            ids = (as_id(cells[name], name) for name in names if name in cells)
            title = as_text(cells.get("title"), "title")
            listed.append((next(ids, None), f"{title} {as_text(text, column)}".strip()))
        elif isinstance(item, int) and item is not cell:
            listed.append((item, None))
        else:
            listed.append((None, as_text(item, column).strip()))
    return listed


def _as_list(value: Any) -> list[Any]:
    parsed = parse_nested(value)
    if isinstance(parsed, str) and parsed.startswith(("['", '["')) and parsed.endswith(("']", '"]')):
        raise BrokenRow(f"the list {shown(parsed)} cannot be read (write it as JSON)")
    return parsed if isinstance(parsed, list) else [] if value is None else [value]
