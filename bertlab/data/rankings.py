"""Each query with the candidates to rank: those that its file lists, those of a run, or BM25's."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count

from bertlab.data.bm25 import Bm25
from bertlab.data.collection import Id, read_corpus, read_queries, read_run
from bertlab.data.examples import Candidate, RankExample
from bertlab.data.judgements import Mention, Query, read_judgements
from bertlab.data.reading import Reading
from bertlab.data.rows import BrokenRow
from bertlab.data.sources import Source
from bertlab.errors import UserError

log = logging.getLogger(__name__)


def read_rankings(reading: Reading, depth: int) -> Iterator[RankExample]:
    """`depth` is how many candidates a query takes from BM25 or from a run."""
    queries, beside = read_judgements(reading), reading.source.beside
    texts = (
        _by_id(read_queries(Reading(beside["queries"], needs_id=True)), beside["queries"])
        if "queries" in beside
        else {}
    )
    run = read_run(beside["run"], depth) if "run" in beside else None
    is_by_ids = run is not None or any(one.text is None for query in queries for one in query.mentions)
    corpus = _Corpus(beside.get("corpus"), queries, needs_id=is_by_ids)
    if corpus.is_given and not is_by_ids and all(query.is_ordered for query in queries):
        log.warning(
            "%s lists each query's candidates, so it takes none from data.corpus.", reading.source.description
        )
    is_empty = True
    for number, query in enumerate(queries):
        query.id = number if query.id is None else query.id
        try:
            if query.text is None:
                query.text = _text_of(query.id, texts, "query", "data.queries")
            example = _example(query, corpus, run, depth)
        except BrokenRow as problem:
            reading.report(getattr(problem, "where", query.where), problem)
        else:
            is_empty = False
            yield example
    if is_empty:
        raise UserError(f"No query of {reading.source.description} is whole. Leave out data.skip_broken.")


class _BrokenMention(BrokenRow):
    """In another row than the query's first."""

    def __init__(self, problem: str, mention: Mention) -> None:
        super().__init__(problem)
        self.where = mention.where


class _Corpus:
    """The passages of `data.corpus`, and those that only the ranking file has."""

    def __init__(self, source: Source | None, queries: Sequence[Query], *, needs_id: bool) -> None:
        self.is_given, self._queries = source is not None, queries
        self.texts = _by_id(read_corpus(Reading(source, needs_id=needs_id)), source) if source else {}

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
