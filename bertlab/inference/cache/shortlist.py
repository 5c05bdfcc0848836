"""The passages that a question is put to, and the first stage that picks candidates among them."""

import json
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from filelock import Timeout

from bertlab.data.bm25 import Bm25
from bertlab.data.vectors import VectorIndex, fused
from bertlab.inference.cache.retrievers import Retrievers
from bertlab.inference.cache.store import FILE_NAME, Passage, PassageCache
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of
from bertlab.tasks.ranking.retriever import Retriever

log = logging.getLogger(__name__)

T = TypeVar("T")

# With their formats. Since an index is derived, one of another format is simply built again.
_KEYWORDS, _VECTORS = "bm25-2", "vectors-1"
# Any release's, and what a killed writer leaves. The folder may be shared with other things.
_INDEX = r"(bm25|vectors)-\d-\d+-\d+"
_DERIVED = re.compile(rf"{_INDEX}|\.({_INDEX}|{re.escape(FILE_NAME)})\.\w+\.partial.*")
_ROWS, _CHECKSUMS = "rows.npy", "checksums.json"
_QUICKLY_BUILT = 10_000  # Passages.


class _FirstStage(NamedTuple):
    bm25: Bm25
    vectors: tuple[Retriever, VectorIndex] | None

    def best(self, question: str, count: int) -> list[int]:
        scores = self.bm25.scores(question)
        if self.vectors:
            retriever, index = self.vectors
            return fused(scores, index, retriever.query_vector(question), count)
        # A passage that shares no word with the question is no candidate, since any other would do as well.
        return [number for number in self.bm25.best(question, count) if scores[number] > 0]


class PassageList:
    """Passages that are not in a cache. Those without an id are numbered."""

    def __init__(self, passages: Iterable[tuple[Any, ...]], retriever: Retriever | None = None) -> None:
        self._passages, self._retriever = passages, retriever

    def __iter__(self) -> Iterator[Passage]:
        return (Passage(n if own is None else own, *rest) for n, (own, *rest) in enumerate(self._passages))

    def best(self, question: str, count: int) -> list[Passage]:
        passages, stage = self._indexed
        return [passages[number] for number in stage.best(question, count)] if stage else []

    @cached_property
    def _indexed(self) -> tuple[list[Passage], _FirstStage | None]:
        if not (passages := list(self)):
            return [], None
        texts, retriever = [one.text for one in passages], self._retriever
        vectors = (retriever, VectorIndex.of(retriever.corpus_vectors(texts))) if retriever else None
        return passages, _FirstStage(Bm25.of(texts), vectors)


class _Opened(NamedTuple):
    revision: str
    stage: _FirstStage
    rows: np.ndarray  # [passages]: where the cache has each


class CachedPassages:
    """Their indices are kept beside the cache, and are built again when they are outdated or damaged."""

    def __init__(self, cache: PassageCache, retrievers: Retrievers) -> None:
        self._cache, self._database, self._retrievers = cache, cache.database, retrievers
        self._opened: _Opened | None = None
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Passage]:
        return (passage for _, passage in self._cache.by_row())

    def best(self, question: str, count: int) -> list[Passage]:
        if (opened := self.prepare()) is None:
            return []
        rows = opened.rows[opened.stage.best(question, count)].tolist()
        return [passage for _, passage in self._cache.at_rows(rows)]

    def prepare(self) -> _Opened | None:
        """While a writer is at work, the last indices will do: the texts come from the cache as it is."""
        with self._lock, ExitStack() as stack:
            self._cache.refresh()
            if self._opened is None or self._opened.revision != self._database.revision:
                try:
                    stack.enter_context(self._database.writing(waits=False))
                except Timeout:
                    self._opened = self._opened or self._open(stores=False)
                except OSError:  # It is read-only here, so only its own state shows a writer.
                    if self._opened is None or self._database.about.is_tidy:
                        self._opened = self._open(stores=False)
                else:
                    self._opened = self._open(stores=True)
            return self._opened

    def _open(self, *, stores: bool) -> _Opened | None:
        if not self._database.last_row:
            return None
        revision, record, folder = self._database.revision, self._database.about.retriever, self._cache.folder
        retriever = self._retrievers.for_reading(record, folder)
        if stores:
            with suppress(OSError):
                remove_outdated_indices(self._cache)
        keywords = folder / f"{_KEYWORDS}-{revision}"
        bm25, rows = _kept(keywords, _load_keywords, self._keywords, _save_keywords if stores else None)
        if not (retriever and record):
            return _Opened(revision, _FirstStage(bm25, None), rows)
        vectors = _kept(
            folder / f"{_VECTORS}-{revision}",
            VectorIndex.load,
            lambda: self._vectors(rows, retriever, record.key),
            VectorIndex.save if stores else None,
        )
        return _Opened(revision, _FirstStage(bm25, (retriever, vectors)), rows)

    def _keywords(self) -> tuple[Bm25, np.ndarray]:
        rows: list[int] = []

        def texts() -> Iterator[str]:
            for row, passage in self._cache.by_row():
                rows.append(row)
                yield passage.text

        if self._database.last_row > _QUICKLY_BUILT:
            log.info("Building the search index of %s.", self._cache.folder)
        return Bm25.of(texts()), np.array(rows, np.int64)

    def _vectors(self, rows: np.ndarray, retriever: Retriever, key: str) -> VectorIndex:
        """What is damaged, or was left by a writer that stopped early, is computed."""
        vectors, lacking = np.zeros((len(rows), retriever.probe.shape[1]), np.float16), {}
        for row, passage in self._cache.at_rows(map(int, rows)):
            if (vector := self._cache.vector(key, passage.text)) is None:
                lacking[rows.searchsorted(row)] = passage.text
            else:
                vectors[rows.searchsorted(row)] = vector
        if lacking:
            vectors[list(lacking)] = retriever.corpus_vectors(list(lacking.values()))
        return VectorIndex.of(vectors)


def remove_outdated_indices(cache: PassageCache) -> None:
    """They have the words and vectors of passages that may be gone. For the one writer."""
    current = {f"{kind}-{cache.database.revision}" for kind in (_KEYWORDS, _VECTORS)}
    for path in list(cache.folder.iterdir()):
        if _DERIVED.fullmatch(path.name) and path.name not in current:
            atomic.remove(path)


def _kept(
    folder: Path, load: Callable[[Path], T], build: Callable[[], T], save: Callable[[T, Path], None] | None
) -> T:
    with suppress(OSError, ValueError):
        if json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder):
            return load(folder)
    index = build()
    if save:
        try:
            with atomic.atomic_path(folder) as aside:
                aside.mkdir()
                save(index, aside)
                atomic.write_json(aside / _CHECKSUMS, _checksums(aside))
        except OSError as error:  # The answers are right all the same.
            log.info("Cannot store %s (%s), so the next command builds it again.", folder, error.strerror)
    return index


def _load_keywords(folder: Path) -> tuple[Bm25, np.ndarray]:
    return Bm25.load(folder), np.load(folder / _ROWS, mmap_mode="r")


def _save_keywords(index: tuple[Bm25, np.ndarray], folder: Path) -> None:
    index[0].save(folder)
    np.save(folder / _ROWS, index[1])


def _checksums(folder: Path) -> dict[str, int]:
    return {file.name: checksum_of(file) for file in folder.iterdir() if file.name != _CHECKSUMS}
