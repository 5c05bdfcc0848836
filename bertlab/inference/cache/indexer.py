"""Writing to a passage cache: encode what is new, and then take out what is gone."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, get_args

import numpy as np
from tqdm import tqdm

from bertlab.data.features import chunked
from bertlab.data.sampler import Rows
from bertlab.errors import UserError, counted
from bertlab.inference.cache.changes import Changes
from bertlab.inference.cache.compression import (
    ENOUGH_TOKENS_PER_CHANNEL,
    FEWEST_TOKENS_PER_CHANNEL,
    Compression,
)
from bertlab.inference.cache.database import CACHE_FORMAT, FILE_NAME, Database, RetrieverRecord, StateType
from bertlab.inference.cache.inputs import Inputs
from bertlab.inference.cache.retrievers import Retrievers
from bertlab.inference.cache.shortlist import CachedPassages, remove_outdated_indices
from bertlab.inference.cache.store import Id, Passage, PassageCache
from bertlab.inference.runners import RowRunner
from bertlab.models.decomposed.layout import Segment
from bertlab.tasks.ranking.retriever import Retriever

if TYPE_CHECKING:
    from bertlab.models.decomposed.network import DecomposedNetwork
    from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

_ROWS_WITHOUT_STATES = 512  # In one transaction.


@dataclass(frozen=True)
class LowerLayers:
    """Those that a decomposed model runs on a passage alone."""

    runner: RowRunner
    checkpoint: str  # A cache names it, for the message that refuses another model.
    windows_of: Callable[[Sequence[str]], list[list[Segment]]]

    def states(self, segments: Iterable[Segment]) -> Mapping[Segment, np.ndarray]:
        distinct = list(dict.fromkeys(segments))
        return self.runner.states(distinct) if distinct else {}

    def fit_compression(self, texts: Iterable[str]) -> Compression:
        """To the first of them."""
        width, tokens, chunks = 1, 0, chunked(texts, self.runner.batch_size)
        sample: dict[Segment, np.ndarray] = {}
        while tokens < ENOUGH_TOKENS_PER_CHANNEL * width and (chunk := next(chunks, None)):
            sample |= self.states(chain.from_iterable(self.windows_of(chunk)))
            width, tokens = next(iter(sample.values())).shape[1], sum(map(len, sample.values()))
        if tokens < (fewest := FEWEST_TOKENS_PER_CHANNEL * width):
            raise UserError(
                f"dtype=compressed is fitted to the first passages, and needs {fewest:,} tokens of them. "
                f"These have {tokens:,}. Index more at once, or use dtype=int8."
            )
        states, words = np.vstack(list(sample.values())), np.vstack(list(map(self.runner.words, sample)))
        return Compression.fit(states, words)


@dataclass(frozen=True)
class Indexer:
    layers: LowerLayers | None = None  # None for any other model, and for none.
    retrievers: Retrievers = field(default_factory=Retrievers)

    @property
    def fingerprint(self) -> str | None:
        return self.layers.runner.cache_model if self.layers else None

    def open(self, folder: Path) -> PassageCache:
        return PassageCache(folder, self.fingerprint, self.layers.runner.words if self.layers else None)

    def retriever_for(self, folder: Path) -> Retriever | None:
        record = Database(folder).about.retriever if (folder / FILE_NAME).is_file() else None
        return self.retrievers.for_writing(record, folder)[0]

    def repair(self, cache: PassageCache) -> None:
        if self.layers and (damaged := list(cache.damaged)):
            cache.repair(self.layers.states(damaged))

    def index(
        self,
        inputs: Inputs,
        folder: Path,
        dtype: StateType | None = None,
        remove: Sequence[Id] = (),
        *,
        prepares: bool = False,
    ) -> tuple[PassageCache, int, int]:
        """The cache in `folder`, made if need be, and how many texts it has gained and lost.

        `prepares` builds the first stage's indices now, for a cache that is served or will be read-only.
        """
        if dtype not in (None, *get_args(StateType)):
            raise UserError(f"dtype={dtype} should be fp32, fp16, int8 or compressed.")
        if dtype and not self.layers:
            raise UserError("dtype is that of the states, which only a model with separated layers stores.")
        texts, compression = (text for one in inputs.entries for text in one.texts), None
        if not (folder / FILE_NAME).exists() and not remove:
            self.retrievers.chosen()  # These two may refuse, which should leave no cache.
            if self.layers and dtype == "compressed":
                compression = self.layers.fit_compression(texts)
            Database.create(folder, has_large_rows=bool(self.layers) and not compression)
        cache = self.open(folder)
        with cache.database.writing():
            cache.refresh()
            self._check_states(cache, dtype, adds=bool(inputs.entries))
            was_stopped = cache.database.about.format == CACHE_FORMAT and not cache.database.about.is_tidy
            cache.database.migrate()
            try:
                changes = Changes(cache, inputs, remove)
            except UserError:
                if was_stopped:  # Perhaps it had deleted the rows that `remove` names, but not their traces.
                    remove_outdated_indices(cache)
                    cache.database.compact(is_tidy=False)
                raise
            dtype = dtype or cache.dtype
            lacks_code = dtype == "compressed" and not cache.database.query("SELECT 1 FROM compression")
            if self.layers and (cache.database.about.model is None or lacks_code):
                if lacks_code and compression is None:
                    known = (passage.text for _, passage in cache.by_row())
                    compression = self.layers.fit_compression(chain(texts, known))
                self._begin_states(cache, self.layers, dtype, compression)
            gained, lost = self._apply(cache, changes)
            if prepares:
                CachedPassages(cache, self.retrievers).prepare()
        return cache, gained, lost

    def _check_states(self, cache: PassageCache, dtype: StateType | None, *, adds: bool) -> None:
        about, query = cache.database.about, cache.database.query
        if about.model is None:
            return
        if dtype not in (None, about.dtype):
            raise UserError(
                f"The cache {cache.folder} holds {about.dtype} states. Leave out dtype, or use a new folder."
            )
        unlinked = "SELECT 1 FROM passages WHERE digest NOT IN (SELECT passage FROM windows) LIMIT 1"
        if not self.layers and (adds or about.format < 3 or query(unlinked)):
            raise UserError(
                f"The cache {cache.folder} holds the states of another model ({about.checkpoint}). Give that "
                "as checkpoint=, or index the passages into a new folder."
            )

    @staticmethod
    def _begin_states(
        cache: PassageCache, layers: LowerLayers, dtype: StateType, compression: Compression | None
    ) -> None:
        database = cache.database
        with database.transaction():
            if compression:
                cache.put_compression(compression)
            is_tidy = database.about.is_tidy and not database.last_row
            database.set_about(model=cache.model, checkpoint=layers.checkpoint, dtype=dtype, is_tidy=is_tidy)

    def _apply(self, cache: PassageCache, changes: Changes) -> tuple[int, int]:
        """New rows are stored batch by batch. No row is replaced or deleted until all is encoded."""
        database, before, size = cache.database, cache.database.about, len(cache)
        retriever, record = self.retrievers.for_writing(before.retriever, cache.folder)
        key, earlier_key = (one.key if one else None for one in (record, before.retriever))
        revisits = not before.is_tidy or key != earlier_key
        sweeps = revisits or bool(changes.changed or changes.deleted)
        with database.transaction():
            changes.record_sources()
            database.set_about(is_tidy=not (changes or sweeps))

        gained = len(
            {one.text for one in (changes.added | changes.changed).values() if one.text not in cache}
        )
        rows: list[tuple[str | None, Passage]] = [*changes.added.items()]
        rows += [(None, passage) for passage in changes.changed.values()]
        if revisits and (self.layers or retriever):
            leaving = changes.deleted | changes.changed.keys()
            staying = [
                row for row, own in database.query("SELECT rowid, id FROM passages") if own not in leaving
            ]
            rows += [(None, passage) for _, passage in cache.at_rows(staying)]
        batch_size = self.layers.runner.batch_size if self.layers else _ROWS_WITHOUT_STATES
        for chunk in chunked(tqdm(rows, "index", unit=" passages", leave=False, disable=None), batch_size):
            self._store(cache, chunk, retriever, record)

        with database.transaction():
            for own, passage in changes.changed.items():
                cache.put(own, passage)
            for own in changes.deleted:
                database.query("DELETE FROM passages WHERE id = ?", own)
            database.set_about(retriever=record)
            if sweeps:
                cache.delete_unused()
                database.mark_change()
        remove_outdated_indices(cache)
        if sweeps:
            database.compact(is_tidy=True)
        else:
            database.set_about(is_tidy=True)
        return gained, size + gained - len(cache)

    def _store(
        self,
        cache: PassageCache,
        rows: Sequence[tuple[str | None, Passage]],
        retriever: Retriever | None,
        record: RetrieverRecord | None,
    ) -> None:
        """One transaction, so a passage is never listed without its states. Rows without a key wait."""
        texts = list(dict.fromkeys(passage.text for _, passage in rows))
        windows: dict[str, list[Segment]] = {}
        states: Mapping[Segment, np.ndarray] = {}
        vectors: dict[str, np.ndarray] = {}
        if self.layers and (new := [text for text in texts if not cache.has_windows(text)]):
            windows = dict(zip(new, self.layers.windows_of(new), strict=True))
            states = self.layers.states(
                one for own in windows.values() for one in own if not cache.has_states(one)
            )
        if retriever and record and (new := [one for one in texts if cache.vector(record.key, one) is None]):
            vectors = dict(zip(new, retriever.passage_vectors(new), strict=True))
        with cache.database.transaction():
            cache.put_states(states)
            for text, segments in windows.items():
                cache.put_windows(text, segments)
            for text, vector in vectors.items():
                cache.put_vector(record.key if record else "", text, vector)
            for key, passage in rows:
                if key is not None:
                    cache.put(key, passage)
            cache.database.mark_change()


def report(cache: PassageCache, gained: int, lost: int) -> None:
    about = cache.database.about
    change = f"Added {counted(gained, 'passage')}" + (f" and removed {lost:,}" if lost else "")
    log.info(
        "%s. The cache holds %s%s%s: %.1f MB.",
        f"Removed {counted(lost, 'passage')}" if lost and not gained else change, f"{len(cache):,}",
        f" in {about.dtype}" if about.model else "", ", with vectors" if about.retriever else "",
        cache.size_in_bytes / 1e6,
    )  # fmt: skip


@contextmanager
def passages_cached(
    network: DecomposedNetwork, rows: Rows, batch_size: int, precision: Precision, parent: Path
) -> Iterator[None]:
    """The network reads the cached side of these rows from a temporary cache under `parent`."""
    import torch

    from bertlab.inference.network_runner import NetworkRunner
    from bertlab.models.decomposed.network import segments_of

    runner = NetworkRunner(
        network.eval(), precision, batch_size, "micro_batch_size", torch.no_grad, module=network
    )
    with TemporaryDirectory(dir=parent, prefix=".") as folder:
        Database.create(Path(folder), has_large_rows=True)
        cache = PassageCache(Path(folder))
        for indices in chunked(range(len(rows)), batch_size):
            segments = dict.fromkeys(segments_of(rows.collate(indices).inputs))
            with cache.database.transaction():
                cache.put_states(
                    runner.states([one for one in segments if one.side == network.layout.cached])
                )
        network.store = cache
        yield
        network.store = None
