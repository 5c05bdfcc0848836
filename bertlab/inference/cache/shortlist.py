"""The passages that a question is put to, and the first stage that picks candidates among them."""

import json
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from bertlab.data.bm25 import Bm25
from bertlab.inference.cache.store import Passage, PassageCache
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of

log = logging.getLogger(__name__)

_FORMAT = 2  # Of the index. Since it is derived, one of another format is simply built again.
_ROWS, _CHECKSUMS = "rows.npy", "checksums.json"


class PassageList:
    """Passages that are not in a cache. Those without an id are numbered."""

    def __init__(self, passages: Iterable[tuple[str | int | None, str]]) -> None:
        self._passages = passages

    def __iter__(self) -> Iterator[Passage]:
        return (Passage(n if own is None else own, text) for n, (own, text) in enumerate(self._passages))

    def best(self, question: str, count: int) -> list[Passage]:
        passages, index = self._indexed
        return [passages[number] for number in _matches(index, question, count)] if index else []

    @cached_property
    def _indexed(self) -> tuple[list[Passage], Bm25 | None]:
        passages = list(self)
        return passages, Bm25.of(text for _, text in passages) if passages else None


class _Index(NamedTuple):
    bm25: Bm25
    rows: np.ndarray  # [passages]: where the cache has each


class CachedPassages:
    """Their BM25 index is kept beside the cache, and is built again when it is outdated or damaged."""

    def __init__(self, cache: PassageCache) -> None:
        self._cache = cache
        self._opened: tuple[Path, _Index] | None = None

    def __iter__(self) -> Iterator[Passage]:
        return (passage for _, passage in self._cache.by_row())

    def best(self, question: str, count: int) -> list[Passage]:
        if self._cache.is_empty:
            return []
        bm25, rows = self.prepare()
        return self._cache.at_rows(rows[_matches(bm25, question, count)].tolist())

    def prepare(self) -> _Index:
        folder = self._cache.folder / f"bm25-{_FORMAT}-{self._cache.revision}"
        if self._opened is None or self._opened[0] != folder:
            self._opened = folder, _load(folder) or self._build(folder)
        return self._opened[1]

    def _build(self, folder: Path) -> _Index:
        rows: list[int] = []

        def texts() -> Iterator[str]:
            for row, passage in self._cache.by_row():
                rows.append(row)
                yield passage.text

        log.info("Building the BM25 index of %s.", self._cache.folder)
        index = _Index(Bm25.of(texts()), np.array(rows, np.int64))
        try:
            _save(index, folder)
        except OSError as error:  # The cache may be read-only, and the answers are right all the same.
            log.info("It cannot be stored there (%s), so the next command builds it again.", error.strerror)
        return index


def _matches(index: Bm25, question: str, count: int) -> list[int]:
    """A passage that shares no word with the question is no candidate, since any other would do as well."""
    scores = index.scores(question)
    return [number for number in index.best(question, count) if scores[number] > 0]


def _save(index: _Index, folder: Path) -> None:
    with FileLock(folder.with_name(".lock")):
        outdated = set(folder.parent.glob("bm25-*")) - {folder}
        with atomic.atomic_path(folder) as aside:
            index.bm25.save(aside)
            np.save(aside / _ROWS, index.rows)
            atomic.write_json(aside / _CHECKSUMS, _checksums(aside))
        for old in outdated:
            atomic.remove(old)


def _load(folder: Path) -> _Index | None:
    """None unless it is there and whole."""
    try:
        if json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder):
            return _Index(Bm25.load(folder), np.load(folder / _ROWS, mmap_mode="r"))
    except (OSError, ValueError):
        pass
    return None


def _checksums(folder: Path) -> dict[str, int]:
    return {file.name: checksum_of(file) for file in folder.iterdir() if file.name != _CHECKSUMS}
