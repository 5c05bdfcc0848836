"""The passages that a question is put to, and the first stage that picks candidates among them."""

import json
import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from bertlab.data.bm25 import Bm25
from bertlab.errors import UserError
from bertlab.inference.cache.store import Passage, PassageCache
from bertlab.runs import atomic

log = logging.getLogger(__name__)

_PREFIX = "bm25-1-"  # With the version of its format.
_IDS = "ids.npy"


class PassageList:
    """Passages that are not in a cache. Those without an id are numbered."""

    def __init__(self, passages: Iterable[tuple[str | int | None, str]]) -> None:
        self._passages = passages

    def __iter__(self) -> Iterator[Passage]:
        return (Passage(n if own is None else own, text) for n, (own, text) in enumerate(self._passages))

    def best(self, question: str, count: int) -> list[Passage]:
        passages, index = self._indexed
        return [passages[number] for number in index.best(question, count)] if index else []

    @cached_property
    def _indexed(self) -> tuple[list[Passage], Bm25 | None]:
        passages = list(self)
        return passages, Bm25.of(text for _, text in passages) if passages else None


class CachedPassages:
    """Their BM25 index is kept beside the cache, and is built again when they have changed."""

    def __init__(self, cache: PassageCache) -> None:
        self._cache = cache
        self._opened: tuple[Path, Bm25, np.ndarray] | None = None

    def __iter__(self) -> Iterator[Passage]:
        return self._cache.passages()

    def best(self, question: str, count: int) -> list[Passage]:
        if self._cache.is_empty:
            return []
        _, index, ids = self.prepare()
        return list(self._cache.passages(json.loads(ids[number]) for number in index.best(question, count)))

    def prepare(self) -> tuple[Path, Bm25, np.ndarray]:
        folder = self._cache.folder / f"{_PREFIX}{self._cache.revision}"
        if self._opened is None or self._opened[0] != folder:
            try:
                if not folder.is_dir():
                    self._build(folder)
                self._opened = folder, Bm25.load(folder), np.load(folder / _IDS, mmap_mode="r")
            except (OSError, ValueError, TypeError, EOFError) as error:
                raise UserError(
                    f"Cannot use the BM25 index {folder}: {error}. Delete it, and it is built again by the "
                    "next command that may write there."
                ) from error
        return self._opened

    def _build(self, folder: Path) -> None:
        ids: list[bytes] = []

        def texts() -> Iterator[str]:
            for passage in self._cache.passages():
                ids.append(json.dumps(passage.id).encode())
                yield passage.text

        with FileLock(folder.with_name(".lock")):
            if folder.is_dir():  # Another process has built it while this one waited.
                return
            log.info("Building the BM25 index of %s.", self._cache.folder)
            outdated = list(folder.parent.glob(f"{_PREFIX}*"))
            with atomic.atomic_path(folder) as aside:
                Bm25.of(texts()).save(aside)
                np.save(aside / _IDS, np.array(ids))
            for old in outdated:
                atomic.remove(old)
