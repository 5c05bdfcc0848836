"""Each query with the candidates to rank: those that its file lists, those of a run, or BM25's."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

from bertlab.data.bm25 import Bm25
from bertlab.data.columns import ID_NAMES, Columns, Header, plain
from bertlab.data.labels import label_key
from bertlab.data.reader import Layout, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id, as_number, as_text, is_blank, parse_nested, shown
from bertlab.data.sources import Source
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
    read_corpus,
    read_queries,
    read_run,
    trec,
)

log = logging.getLogger(__name__)

_POSITIVE_NAMES = ("positive", "positives", "pos", "positive_passages", "positive_ctxs")
_NEGATIVE_NAMES = (
    *("negative", "negatives", "neg", "hard_negative", "hard_negatives"),
    *("negative_passages", "negative_ctxs", "hard_negative_ctxs"),
)
_LIST_NAMES = ("candidates", "passages", "documents", "docs", "texts")
_TEXT_NAMES = (*_POSITIVE_NAMES, *_LIST_NAMES, *PASSAGE_NAMES)  # Of the passages, the likeliest first.
_LABEL_NAMES = (
    *("label", "labels", "relevance", "grade", "relevant", "is_relevant", "rel", "target"),
    *("score", "scores"),  # Last, since they may be a first stage's.
)
_ID_NAMES = (*QUERY_ID_NAMES, *PASSAGE_ID_NAMES, *DOCUMENT_ID_NAMES, *ID_NAMES)
_LAYOUT = Layout(
    (*QUERY_NAMES, *_TEXT_NAMES, *_NEGATIVE_NAMES, *_LABEL_NAMES, *_ID_NAMES),
    plain_columns=("query",),
    list_columns=("query", "positive", "negative"),
    own_format=lambda file, hints: trec(file, hints) or ids_and_texts(file, hints),
)


@dataclass(frozen=True, slots=True)
class Candidate:
    id: str | int
    text: str
    grade: float = 0.0  # Above 0 if it is relevant.


@dataclass(frozen=True, slots=True)
class RankExample:
    """A query with the passages to put in order."""

    id: str | int
    query: str
    candidates: tuple[Candidate, ...]  # In the first stage's order.
    missed: tuple[Candidate, ...] = ()  # Relevant passages that the first stage did not find.
    is_labelled: bool = False
    is_pair: bool = False  # Whether it asks for the score of its one candidate, rather than for an order.

    @property
    def passages(self) -> tuple[Candidate, ...]:
        return (*self.candidates, *self.missed)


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
    return list(queries.values())


def lists_candidates(reader: SplitReader) -> bool:
    """Whether the data has queries with passages in a form that is no usual pair of texts."""
    header = reader.first_header(_LAYOUT)
    names = ("text", *_LIST_NAMES, *_POSITIVE_NAMES)
    return not reader.columns.text and bool(header.find(QUERY_NAMES) and header.find(names))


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
        text = as_text(value, "label")
        grade = as_number({"yes": "1", "no": "0"}.get(text.strip().lower()) or label_key(text))
        if grade is None:
            raise BrokenRow(f"its label {shown(value)} should be a number, or true or false")
        return max(grade, 0.0)


def _listed(row: Row, column: str) -> list[tuple[Id | None, str | None]]:
    """The id and text of each passage in a cell: one text, or a list of texts, of records or of ids."""
    listed: list[tuple[Id | None, str | None]] = []
    cell = row.value(column)
    for item in _as_list(cell):
        if isinstance(item, dict):
            cells = {plain(str(name)): value for name, value in item.items() if not is_blank(value)}
            if (text := next((cells[name] for name in PASSAGE_NAMES if name in cells), None)) is None:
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
    parsed = parse_nested(value) if isinstance(value, str) else value
    if isinstance(parsed, str) and parsed.startswith(("['", '["')) and parsed.endswith(("']", '"]')):
        raise BrokenRow(f"the list {shown(parsed)} cannot be read (write it as JSON)")
    return parsed if isinstance(parsed, list) else [] if value is None else [value]


def read_rankings(reader: SplitReader, depth: int) -> Iterator[RankExample]:
    """`depth` is how many candidates a query takes from BM25 or from a run."""
    queries, beside = read_judgements(reader), reader.source.beside
    texts = (
        _by_id(read_queries(SplitReader(beside["queries"], needs_id=True)), beside["queries"])
        if "queries" in beside
        else {}
    )
    run = read_run(beside["run"], depth) if "run" in beside else None
    is_by_ids = run is not None or any(one.text is None for query in queries for one in query.mentions)
    corpus = _Corpus(beside.get("corpus"), queries, needs_id=is_by_ids)
    if corpus.is_given and not is_by_ids and all(query.is_ordered for query in queries):
        log.warning(
            "%s lists each query's candidates, so it takes none from data.corpus.", reader.source.description
        )
    is_empty = True
    for number, query in enumerate(queries):
        query.id = number if query.id is None else query.id
        try:
            if query.text is None:
                query.text = _text_of(query.id, texts, "query", "data.queries")
            example = _example(query, corpus, run, depth)
        except BrokenRow as problem:
            reader.report(getattr(problem, "where", query.where), problem)
        else:
            is_empty = False
            yield example
    if is_empty:
        raise UserError(f"No query of {reader.source.description} is whole. Leave out data.skip_broken.")


class _BrokenMention(BrokenRow):
    """In another row than the query's first."""

    def __init__(self, problem: str, mention: Mention) -> None:
        super().__init__(problem)
        self.where = mention.where


class _Corpus:
    """The passages of `data.corpus`, and those that only the ranking file has."""

    def __init__(self, source: Source | None, queries: Sequence[Query], *, needs_id: bool) -> None:
        self.is_given, self._queries = source is not None, queries
        self.texts = _by_id(read_corpus(SplitReader(source, needs_id=needs_id)), source) if source else {}

    def id_of(self, mention: Mention) -> Id:
        """A text is known by its content, since a file's own ids may count anew for each query."""
        if mention.text is not None:
            return self._ids_by_text[mention.text]
        assert mention.id is not None
        return mention.id

    def text_of(self, passage_id: Id) -> str:
        return _text_of(passage_id, self.texts, "passage", "data.corpus")

    def best(self, query: str, count: int) -> list[Id]:
        ids, index = self._index
        return [ids[number] for number in index.best(query, count)]

    def in_bm25_order(self, query: str, ids: Iterable[Id]) -> list[Id]:
        scores = self._index[1].scores(query)
        return sorted(ids, key=lambda one: (-scores[self._numbers[one]], self.texts[one]))

    @cached_property
    def _ids_by_text(self) -> dict[str, Id]:
        ids = {text: passage_id for passage_id, text in reversed(self.texts.items())}
        free = (number for number in count() if number not in self.texts)
        for given, text, *_ in (mention for query in self._queries for mention in query.mentions):
            if text is not None and text not in ids:
                ids[text] = next(free) if given is None or given in self.texts else given
                self.texts[ids[text]] = text
        return ids

    @cached_property
    def _index(self) -> tuple[list[Id], Bm25]:
        if not self._ids_by_text:
            raise UserError(f"{self._queries[0].where}: the query has no passages. Give data.corpus=FILE.")
        return list(self.texts), Bm25.of(self.texts.values())

    @cached_property
    def _numbers(self) -> dict[Id, int]:
        return {passage_id: number for number, passage_id in enumerate(self._index[0])}


def _example(query: Query, corpus: _Corpus, run: dict[Id, list[Id]] | None, depth: int) -> RankExample:
    assert query.id is not None and query.text is not None
    has_own = query.is_ordered and run is None
    texts: dict[Id, str] = {}
    grades: dict[Id, float | None] = {}
    for place, mention in enumerate(query.mentions):
        passage_id = (place if mention.id is None else mention.id) if has_own else corpus.id_of(mention)
        if (text := mention.text) is None:
            try:
                text = corpus.text_of(passage_id)
            except BrokenRow as problem:
                raise _BrokenMention(str(problem), mention) from None
        if (
            texts.setdefault(passage_id, text) != text
            or grades.setdefault(passage_id, mention.grade) != mention.grade
        ):
            raise _BrokenMention(
                "its query has this passage already, with another label or text (if the id is the "
                "query's, say so with data.id=NAME)",
                mention,
            )

    if run is not None:
        if query.id not in run:
            raise BrokenRow(f"data.run has no line for the query {query.id!r}")
        ranked = run[query.id]
    elif has_own:
        ranked = list(texts)
    elif not corpus.is_given and query.has_negatives:  # The file's order would give the labels away.
        ranked = corpus.in_bm25_order(query.text, texts)
    else:
        found = corpus.best(query.text, depth + 1)
        # In some BEIR sets, each query is also a passage.
        ranked = [one for one in found if one != query.id or not corpus.texts[one].endswith(query.text)][
            :depth
        ]

    def candidate(passage_id: Id) -> Candidate:
        text = texts[passage_id] if passage_id in texts else corpus.text_of(passage_id)
        return Candidate(passage_id, text, grades.get(passage_id) or 0.0)

    listed = set(ranked)
    missed = [one for one, grade in grades.items() if grade and one not in listed]
    is_labelled = any(grade is not None for grade in grades.values())
    return RankExample(
        query.id, query.text, tuple(map(candidate, ranked)), tuple(map(candidate, missed)), is_labelled
    )


def _text_of(given: Id, texts: dict[Id, str], kind: str, key: str) -> str:
    if not texts:
        raise UserError(f"The data names each {kind} by its id. Give their texts with {key}=FILE.")
    if given not in texts:
        raise BrokenRow(f"{key} has no {kind} with the id {given!r}")
    return texts[given]


def _by_id(texts: Iterable[tuple[Id | None, str]], source: Source) -> dict[Id, str]:
    found: dict[Id, str] = {}
    for number, (given, text) in enumerate(texts):
        if found.setdefault(number if given is None else given, text) != text:
            raise UserError(f"{source.description} has two texts with the id {given!r}. Give each its own.")
    return found
