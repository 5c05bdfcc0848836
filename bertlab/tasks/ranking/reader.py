"""Each query with the candidates to rank: those that its file lists, those of a run, or BM25's."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

from bertlab.data.bm25 import Bm25
from bertlab.data.columns import Columns
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow
from bertlab.data.sources import Source
from bertlab.data.vectors import VectorIndex, fused
from bertlab.errors import UserError
from bertlab.tasks.ranking.collection import (
    Id,
    read_corpus,
    read_queries,
    read_run,
)
from bertlab.tasks.ranking.judgements import Mention, Query, read_judgements

if TYPE_CHECKING:
    from bertlab.tasks.ranking.retriever import Retriever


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
    absent: tuple[Candidate, ...] = ()  # Judged passages of which the corpus has no text.
    is_by_ids: bool = False  # As TREC's and BEIR's judgements are.

    @property
    def passages(self) -> tuple[Candidate, ...]:
        """Each has a row of features. An example needs one, so a blank stands in where there is none."""
        return (*self.candidates, *self.missed) or (Candidate("", ""),)


def read_rankings(reader: SplitReader, depth: int) -> Iterator[RankExample]:
    """`depth` is how many candidates a query takes from BM25 or from a run."""
    queries, beside = read_judgements(reader), reader.source.beside
    texts = dict(read_queries(SplitReader(beside["queries"], needs_id=True))) if "queries" in beside else {}
    run = None
    if "run" in beside:  # With one more, in case a query is among its own hits.
        lines = SplitReader(beside["run"], Columns(), reader.labelled, reader.skip_broken, reader.notes)
        run = read_run(lines, depth + 1)
    corpus = _Corpus(
        beside.get("corpus"), queries, reader.source.retriever, needs_id=_is_by_ids(reader, queries)
    )
    if corpus.is_given and not _reads_corpus(reader, queries):
        lists = f"{reader.source.description} lists each query's candidates"
        reader.inform("corpus", f"{lists}, so it takes none from data.corpus.")
    if reader.source.retriever and not _reads_corpus(reader, queries):
        reader.warn(
            "retriever", f"{reader.source.description} lists its candidates, so retriever= finds none."
        )
    for number, query in enumerate(queries):
        query.id = number if query.id is None else query.id
    _count_absent_passages(reader, queries, corpus)
    if run is not None:
        _count_unranked_queries(reader, queries, run)
    is_empty = True
    for query in queries:
        try:
            if query.text is None:
                query.text = _query_text(query.id, texts)
            example = _example(query, corpus, run, depth)
        except BrokenRow as problem:
            reader.report(getattr(problem, "where", query.where), problem)
        else:
            is_empty = False
            yield example
    if is_empty:
        raise UserError(f"No query of {reader.source.description} is whole. Leave out data.skip_broken.")


def unread_keys(reader: SplitReader) -> set[str]:
    """Which of `data.corpus` and `data.queries` a split has no use for."""
    queries = read_judgements(reader.aside())
    is_read = {
        "corpus": _reads_corpus(reader, queries),
        "queries": any(query.text is None for query in queries),
    }
    return {key for key in is_read if not is_read[key]}


def _reads_corpus(reader: SplitReader, queries: Sequence[Query]) -> bool:
    return _is_by_ids(reader, queries) or not all(query.is_ordered for query in queries)


def _is_by_ids(reader: SplitReader, queries: Sequence[Query]) -> bool:
    return "run" in reader.source.beside or any(query.is_by_ids for query in queries)


def _count_absent_passages(reader: SplitReader, queries: Sequence[Query], corpus: "_Corpus") -> None:
    """BEIR's sets lack a few judged passages. Most, or ids in another form, would be a slip."""
    judged = [one for query in queries for one in query.mentions if one.text is None]
    if not (absent := [one for one in judged if not corpus.text_of(one.id)]):
        return

    def bare(own: Id | None) -> str:
        """Without what a spreadsheet adds to a number, or drops."""
        return re.sub(r"[\s,.](?=\d{3}\b)", "", str(own).casefold()).lstrip("0")

    strays = {bare(one.id): one for one in absent if one.id not in corpus.texts}
    for own in corpus.texts if strays else ():
        if stray := strays.get(bare(own)):
            raise UserError(
                f"{stray.where}: data.corpus spells the id {stray.id!r} as {own!r}. Spell them alike."
            )
    message = (
        f"{absent[0].where}: data.corpus has no text for the passage {absent[0].id!r}. It lacks "
        f"{len(absent):,} of the {len(judged):,} judged passages"
    )
    lost, relevant = (sum(one.grade != 0 for one in some) for some in (absent, judged))
    if 2 * lost > relevant and not reader.skip_broken:
        raise UserError(f"{message}. Check that the files belong together.")
    reader.notes["absent_passages"] += len(absent)
    reader.warn("absent passages", f"{message}, and the relevant ones count as missed.")


def _count_unranked_queries(reader: SplitReader, queries: Sequence[Query], run: Container[Id | None]) -> None:
    """A first stage may find nothing for a few."""
    if unranked := [query for query in queries if query.id not in run]:
        message = (
            f"{unranked[0].where}: data.run has no line for the query {unranked[0].id!r}. It lacks "
            f"{len(unranked):,} of the {len(queries):,} queries"
        )
        if 2 * len(unranked) > len(queries) and not reader.skip_broken:
            raise UserError(f"{message}. Check that the files belong together.")
        reader.notes["queries_not_in_the_run"] += len(unranked)
        reader.warn("unranked queries", f"{message}, which score 0.")


class _BrokenMention(BrokenRow):
    """In another row than the query's first."""

    def __init__(self, problem: str, mention: Mention) -> None:
        super().__init__(problem)
        self.where = mention.where


class _Corpus:
    """The passages of `data.corpus`, and those that only the ranking file has."""

    def __init__(
        self, source: Source | None, queries: Sequence[Query], retriever: str | None, *, needs_id: bool
    ) -> None:
        self.is_given, self._queries, self._retriever = source is not None, queries, retriever
        self.texts: dict[Any, str] = {}
        passages = read_corpus(SplitReader(source, needs_id=needs_id)) if source else ()
        for number, (own, text) in enumerate(passages):
            if self.texts.setdefault(number if own is None else own, text) != text:
                raise UserError("Only some files of data.corpus have ids. Give ids to all passages.")

    def id_of(self, mention: Mention) -> Id:
        """A text is known by its content, since a file's own ids may count anew for each query."""
        if mention.text is not None:
            return self._ids_by_text[mention.text]
        assert mention.id is not None
        return mention.id

    def text_of(self, passage_id: Id | None) -> str:
        """Empty if there is none."""
        if not self.texts:
            raise UserError("The data names each passage by its id. Give their texts with data.corpus=FILE.")
        return self.texts.get(passage_id, "")

    def best(self, query: str, count: int) -> list[Id]:
        ids, index = self._index
        if self._retriever is None:
            return [ids[number] for number in index.best(query, count)]
        retriever, vectors = self._vectors
        return [
            ids[number]
            for number in fused(index.scores(query), vectors, retriever.query_vector(query), count)
        ]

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
    def _vectors(self) -> tuple["Retriever", VectorIndex]:
        from bertlab.tasks.ranking.retriever import Retriever  # It builds on the tasks that read with this.

        retriever = Retriever(str(self._retriever))
        return retriever, retriever.index_of([self.texts[own] for own in self._index[0]])

    @cached_property
    def _numbers(self) -> dict[Id, int]:
        return {passage_id: number for number, passage_id in enumerate(self._index[0])}


def _example(query: Query, corpus: _Corpus, run: dict[Id, list[Id]] | None, depth: int) -> RankExample:
    assert query.id is not None and query.text is not None
    query_text, has_own = query.text, query.is_ordered and run is None
    texts: dict[Id, str] = {}
    grades: dict[Id, float | None] = {}
    for place, mention in enumerate(query.mentions):
        passage_id = (place if mention.id is None else mention.id) if has_own else corpus.id_of(mention)
        text = corpus.text_of(passage_id) if mention.text is None else mention.text
        if (
            texts.setdefault(passage_id, text) != text
            or grades.setdefault(passage_id, mention.grade) != mention.grade
        ):
            raise _BrokenMention(
                "its query has this passage already, with another label or text (if the id is the "
                "query's, say so with data.id=NAME)",
                mention,
            )

    def is_itself(passage_id: Id) -> bool:
        """In some BEIR sets each query is also a passage. Elsewhere, query 7 and passage 7 are strangers."""
        if passage_id != query.id:
            return False
        has_its_text = corpus.texts.get(passage_id, query_text).endswith(query_text)
        return has_its_text or (isinstance(passage_id, str) and not grades.get(passage_id))

    if has_own:
        ranked = list(texts)
    elif run is None and not corpus.is_given and query.has_negatives:
        # The file's order would give the labels away.
        ranked = corpus.in_bm25_order(query.text, texts)
    else:
        found = corpus.best(query.text, depth + 1) if run is None else run.get(query.id, [])
        ranked = [one for one in found if not is_itself(one)][:depth]

    def candidate(passage_id: Id) -> Candidate:
        if (text := texts.get(passage_id, corpus.texts.get(passage_id))) is None:
            raise BrokenRow(f"data.run ranks the passage {passage_id!r} for it, which data.corpus lacks")
        return Candidate(passage_id, text, grades.get(passage_id) or 0.0)

    is_by_ids = query.is_by_ids
    absent = [one for one in texts if is_by_ids and not texts[one]]
    ranked = [one for one in ranked if one not in absent]
    listed = {*ranked, *absent}
    missed = [one for one, grade in grades.items() if grade and one not in listed]
    return RankExample(
        query.id,
        query.text,
        tuple(map(candidate, ranked)),
        tuple(map(candidate, missed)),
        is_labelled=any(grade is not None for grade in grades.values()),
        absent=tuple(map(candidate, absent)),
        is_by_ids=is_by_ids,
    )


def _query_text(given: Id | None, texts: Mapping[Any, str]) -> str:
    if not texts:
        raise UserError("The data names each query by its id. Give their texts with data.queries=FILE.")
    if given not in texts:
        raise BrokenRow(f"data.queries has no query with the id {given!r}")
    if not texts[given]:
        raise BrokenRow(f"the query {given!r} is empty in data.queries")
    return texts[given]
