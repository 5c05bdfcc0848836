"""The passages of a cache that are worth a question's time, by a BM25 index that is kept beside it."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from bertlab.data.bm25 import Bm25
from bertlab.errors import UserError
from bertlab.inference.cache.store import PassageCache
from bertlab.runs import atomic

log = logging.getLogger(__name__)

_PREFIX = "bm25-1-"  # With the version of its format.
_IDS = "ids.npy"


class Shortlist:
    """The index follows from the passages alone, and is built again when they have changed."""

    def __init__(self, cache: PassageCache) -> None:
        self._cache = cache
        self._opened: tuple[Path, Bm25, np.ndarray] | None = None

    def ids(self, question: str, count: int) -> list[str | int]:
        if self._cache.is_empty:
            return []
        _, index, ids = self.prepare()
        return [json.loads(ids[number]) for number in index.best(question, count)]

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
