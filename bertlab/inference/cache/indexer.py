"""Filling a passage cache with the lower layers of a decomposed model."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from bertlab.data.features import chunked
from bertlab.data.sampler import Rows
from bertlab.errors import UserError, counted
from bertlab.inference.cache.compression import (
    ENOUGH_TOKENS_PER_CHANNEL,
    FEWEST_TOKENS_PER_CHANNEL,
    Compression,
)
from bertlab.inference.cache.store import FILE_NAME, Entry, PassageCache, StateType, text_digest
from bertlab.inference.runners import RowRunner
from bertlab.models.decomposed.layout import Segment

if TYPE_CHECKING:
    from bertlab.models.decomposed.network import DecomposedNetwork
    from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

_Chunk = list[Entry]  # For one transaction.


@dataclass(frozen=True)
class Indexer:
    runner: RowRunner
    checkpoint: str  # A new cache names it, for the message that refuses another model.

    @property
    def fingerprint(self) -> str:
        return self.runner.cache_model

    def open(self, folder: Path) -> PassageCache:
        return PassageCache(folder, self.fingerprint, self.runner.words)

    def index(
        self,
        entries: Iterable[Entry],
        segments_for: Callable[[Sequence[str]], list[Segment]],
        folder: Path,
        dtype: StateType | None,
    ) -> tuple[PassageCache, int]:
        """The cache in `folder`, made if need be, and how many of the texts were new to it."""
        chunks, compression = chunked(entries, self.runner.batch_size), None
        if dtype == "compressed" and not (folder / FILE_NAME).exists():  # So that a refusal leaves no cache.
            compression, chunks = self._fit_compression(chunks, segments_for)
        cache = PassageCache.create_or_open(
            folder, self.fingerprint, self.runner.words, self.checkpoint, dtype
        )
        if cache.needs_compression:
            if compression is None:  # Its first writer was stopped early.
                compression, chunks = self._fit_compression(chunks, segments_for)
            cache.set_compression(compression)
        added, by_file = 0, defaultdict(set)
        for chunk in chunks:
            new = [text for text in dict.fromkeys(one.text for one in chunk) if text not in cache]
            cache.add(chunk, self.states(segments_for(new)))
            added += len(new)
            for one in chunk:
                if one.file:
                    by_file[one.file].add(text_digest(one.text))
        for file, digests in by_file.items():
            if removed := cache.retain(file, digests):
                log.info("Removed %s that %s no longer has.", counted(removed, "passage"), file)
        return cache, added

    def repair(self, cache: PassageCache) -> None:
        if damaged := list(cache.damaged):
            cache.repair(self.states(damaged))

    def states(self, segments: Iterable[Segment]) -> Mapping[Segment, np.ndarray]:
        distinct = list(dict.fromkeys(segments))
        return self.runner.states(distinct) if distinct else {}

    def _fit_compression(
        self, chunks: Iterator[_Chunk], segments_for: Callable[[Sequence[str]], list[Segment]]
    ) -> tuple[Compression, Iterator[_Chunk]]:
        """To the first chunks. Returns all of them again."""
        width, tokens, taken = 1, 0, []
        sample: dict[Segment, np.ndarray] = {}
        while tokens < ENOUGH_TOKENS_PER_CHANNEL * width and (chunk := next(chunks, None)):
            taken.append(chunk)
            sample |= self.states(segments_for([one.text for one in chunk]))
            width, tokens = next(iter(sample.values())).shape[1], sum(map(len, sample.values()))
        if tokens < (fewest := FEWEST_TOKENS_PER_CHANNEL * width):
            raise UserError(
                f"dtype=compressed is fitted to the first passages, and needs {fewest:,} tokens of them. "
                f"These have {tokens:,}. Index more at once, or use dtype=int8."
            )
        states, words = np.vstack(list(sample.values())), np.vstack(list(map(self.runner.words, sample)))
        return Compression.fit(states, words), chain(taken, chunks)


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
        cache = PassageCache.create_or_open(Path(folder), "", runner.words, "", None)
        for indices in chunked(range(len(rows)), batch_size):
            segments = dict.fromkeys(segments_of(rows.collate(indices).inputs))
            cache.add([], runner.states([one for one in segments if one.side == network.layout.cached]))
        network.store = cache
        yield
