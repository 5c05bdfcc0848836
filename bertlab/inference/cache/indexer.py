"""Filling a passage cache with the lower layers of a decomposed model."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bertlab.data.batch import PackedBatch
from bertlab.data.features import chunked
from bertlab.data.sampler import Rows
from bertlab.errors import UserError, counted
from bertlab.inference.cache.compression import (
    ENOUGH_TOKENS_PER_CHANNEL,
    FEWEST_TOKENS_PER_CHANNEL,
    Compression,
)
from bertlab.inference.cache.store import FILE_NAME, Entry, PassageCache, StateType, text_digest, words_of
from bertlab.models.decomposed.network import DecomposedNetwork, Segment, segments_of
from bertlab.training.evaluation import Runner
from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

_Chunk = list[Entry]  # For one transaction.


@dataclass(frozen=True)
class Indexer:
    network: DecomposedNetwork
    runner: Runner
    checkpoint: str  # A new cache names it, for the message that refuses another model.

    @cached_property
    def fingerprint(self) -> str:
        """What a cache must share with this model: a hash of its weights and layout."""
        described = self.network.layout.model_dump_json() + self.network.fingerprint()
        return hashlib.sha256(described.encode()).hexdigest()

    def open(self, folder: Path) -> PassageCache:
        return PassageCache(folder, self.fingerprint, self.network.word_vectors)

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
            folder, self.fingerprint, self.network.word_vectors, self.checkpoint, dtype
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

    def states(self, segments: Iterable[Segment]) -> dict[Segment, Tensor]:
        """What a cache holds: each segment's states after the separated layers, [length, hidden]."""
        states: dict[Segment, Tensor] = {}
        for some in chunked(dict.fromkeys(segments), self.runner.batch_size):
            with self.runner.computing():
                states.update(zip(some, self.network.encode(some), strict=True))
        return states

    def cached_segments(self, batch: PackedBatch) -> list[Segment]:
        return [one for one in segments_of(batch) if one.side == self.network.layout.cached]

    def _fit_compression(
        self, chunks: Iterator[_Chunk], segments_for: Callable[[Sequence[str]], list[Segment]]
    ) -> tuple[Compression, Iterator[_Chunk]]:
        """To the first chunks. Returns all of them again."""
        width, tokens, taken = self.network.model.config.hidden_size, 0, []
        sample: dict[Segment, Tensor] = {}
        while tokens < ENOUGH_TOKENS_PER_CHANNEL * width and (chunk := next(chunks, None)):
            taken.append(chunk)
            sample |= self.states(segments_for([one.text for one in chunk]))
            tokens = sum(map(len, sample.values()))
        if tokens < (fewest := FEWEST_TOKENS_PER_CHANNEL * width):
            raise UserError(
                f"dtype=compressed is fitted to the first passages, and needs {fewest:,} tokens of them. "
                f"These have {tokens:,}. Index more at once, or use dtype=int8."
            )
        states = torch.cat([values.float().cpu() for values in sample.values()])
        words = torch.cat([words_of(segment, self.network.word_vectors) for segment in sample])
        return Compression.fit(states, words), chain(taken, chunks)


@contextmanager
def passages_cached(
    network: DecomposedNetwork, rows: Rows, batch_size: int, precision: Precision, parent: Path
) -> Iterator[None]:
    """The network reads the cached side of these rows from a temporary cache under `parent`."""
    runner = Runner(network.eval(), precision, batch_size, "micro_batch_size", torch.no_grad)
    indexer = Indexer(network, runner, "")
    with TemporaryDirectory(dir=parent, prefix=".") as folder:
        cache = PassageCache.create_or_open(Path(folder), "", network.word_vectors, "", None)
        for indices in chunked(range(len(rows)), batch_size):
            cache.add([], indexer.states(indexer.cached_segments(rows.collate(indices).inputs)))
        network.store = cache
        yield
