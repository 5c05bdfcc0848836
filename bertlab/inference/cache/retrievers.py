"""The retriever of a cache: which model that is, and whether another may stand in for it."""

import os
from pathlib import Path
from typing import Literal

import numpy as np

from bertlab.errors import UserError
from bertlab.inference.cache.database import RetrieverRecord
from bertlab.tasks.ranking.retriever import Retriever

Choice = str | os.PathLike[str] | Literal[False] | None  # None: the cache's own, if any. False: BM25 alone.

_LEAST_COSINE, _LEAST_COSINE_IN_INT8 = 0.9999, 0.98


class Retrievers:
    """Loads each one once, and only when it is needed."""

    def __init__(self, choice: Choice = None, device: str = "auto", batch_size: int = 32) -> None:
        self.choice, self._options = choice, (device, batch_size)
        self._last: tuple[tuple[str, str], Retriever] | None = None

    def choosing(self, choice: Choice) -> "Retrievers":
        return self if choice is None else Retrievers(choice, *self._options)

    def chosen(self) -> Retriever | None:
        return self._load(os.path.expanduser(self.choice)) if self.choice else None  # noqa: PTH111

    def for_reading(self, record: RetrieverRecord | None, folder: Path) -> Retriever | None:
        """One whose vectors go with those of the cache in `folder`."""
        if record is None and self.choice:
            raise UserError(f"The cache {folder} has no vectors. Add them: bertlab index retriever=MODEL ...")
        if record is None or self.choice is False:
            return None
        retriever = self.chosen() or self._named_by(record, folder)
        if not _agree(retriever, record):
            raise UserError(
                f"The vectors in {folder} are not those that {retriever.location} gives. Give retriever= the "
                f"model that made them ({record.location}, as it was then), or index again with this one."
            )
        return retriever

    def for_writing(
        self, record: RetrieverRecord | None, folder: Path
    ) -> tuple[Retriever | None, RetrieverRecord | None]:
        """And what the cache should say of it. Another model's vectors replace the cache's."""
        if (retriever := self.chosen()) is None:
            retriever = self.for_reading(record, folder)
            return retriever, record if retriever else None
        path = Path(retriever.location)
        place = {
            "location": str(path.absolute()) if path.exists() else retriever.location,
            "relative": os.path.relpath(path, folder) if path.exists() else None,
        }
        if record and _agree(retriever, record):
            return retriever, record.model_copy(update=place)
        own = {"key": retriever.fingerprint, "probe": retriever.probe.tolist()}
        return retriever, RetrieverRecord.model_validate(
            place | own | {"is_quantised": retriever.is_quantised}
        )

    def _named_by(self, record: RetrieverRecord, folder: Path) -> Retriever:
        moved = record.relative and folder / record.relative
        try:
            return self._load(
                os.path.normpath(moved) if moved and moved.exists() else record.location, record.key
            )
        except (UserError, ModuleNotFoundError) as error:
            raise UserError(
                f"Cannot load {record.location}, the retriever of {folder}: {str(error).rstrip('.')}. Give "
                "retriever= a copy or an export of it, or use BM25 alone with retriever=false."
            ) from error

    def _load(self, location: str, key: str = "") -> Retriever:
        if self._last is None or self._last[0] != (location, key):
            self._last = (location, key), Retriever(location, *self._options)
        return self._last[1]


def _agree(retriever: Retriever, record: RetrieverRecord) -> bool:
    """By their vectors rather than their files, so that an export can stand in for its model."""
    own, stored = retriever.probe.ravel(), np.array([value for row in record.probe for value in row])
    least = _LEAST_COSINE_IN_INT8 if retriever.is_quantised or record.is_quantised else _LEAST_COSINE
    return own.shape == stored.shape and own @ stored >= least * np.linalg.norm(own) * np.linalg.norm(stored)
