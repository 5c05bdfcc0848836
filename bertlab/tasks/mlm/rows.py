"""Shards as the rows that a loop trains on and scores. `bertlab prepare` has already split them."""

import hashlib
import logging
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bertlab import resources
from bertlab.data.batch import Batch, PackedBatch
from bertlab.data.corpus import ragged
from bertlab.data.corpus.dataset import Corpus, MaskedRows
from bertlab.data.corpus.masking import Masking
from bertlab.data.corpus.mix import Mix, interleave
from bertlab.data.sampler import Rows
from bertlab.errors import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CorpusStream:
    """A corpus, or its first `limit` rows, in the order and with the masks of any epoch."""

    corpus: Corpus
    masking: Masking
    with_pairs: bool
    limit: int | None

    def __len__(self) -> int:
        return min(len(self.corpus), self.limit or len(self.corpus))

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> "CorpusRows":
        return CorpusRows(self, self.corpus.epoch_rows(seed, epoch, start, stop, len(self)), seed, epoch)

    def sample(self, count: int) -> "CorpusRows":
        # A shard's rows are shuffled already, and neighbours are far cheaper to read.
        return CorpusRows(self, np.arange(min(len(self), count)), seed=0, epoch=0)


@dataclass(frozen=True)
class CorpusRows:
    stream: CorpusStream
    numbers: np.ndarray
    seed: int
    epoch: int

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def lengths(self) -> np.ndarray:
        corpus, masking = self.stream.corpus, self.stream.masking
        return corpus.lengths(self.numbers, masking, self.seed, self.epoch)

    def load(self, indices: Sequence[int] | np.ndarray) -> MaskedRows:
        return self.stream.corpus.load(self.numbers[indices], self.stream.masking, self.seed, self.epoch)

    def collate(self, indices: Sequence[int] | np.ndarray) -> Batch:
        return _batch(self.load(indices), self.stream.with_pairs)

    def sample(self, count: int) -> "CorpusRows":
        return self.stream.sample(count)


@dataclass(frozen=True)
class MixedStream:
    """Several corpora by their shares. Each goes through its own epochs, at its own pace.

    The mix's epoch is only a length: as many rows as the corpora have together.
    """

    streams: Sequence[CorpusStream]
    shares: Sequence[float]

    def __len__(self) -> int:
        return sum(map(len, self.streams))

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> "MixedRows":
        before = epoch * len(self)
        turns = list(interleave(self.shares, before + start, before + min(stop, len(self))))
        parts = []
        for stream, (places, given) in zip(self.streams, turns, strict=True):
            end = given + len(places)
            while given < end:
                own_epoch, first = divmod(given, len(stream))
                parts.append(stream.draw(seed, own_epoch, first, first + end - given))
                given += len(parts[-1])
        return MixedRows(parts, np.argsort(np.concatenate([places for places, _ in turns])))

    def sample(self, count: int) -> "MixedRows":
        return self.draw(0, 0, 0, count)


@dataclass(frozen=True)
class MixedRows:
    parts: Sequence[CorpusRows]
    order: np.ndarray  # Each row's number, counted through all the parts.
    names: Sequence[str] = ()  # Of the parts, if each is a corpus to score.

    @classmethod
    def of(cls, parts: Mapping[str, CorpusRows]) -> "MixedRows":
        return cls(list(parts.values()), np.arange(sum(map(len, parts.values()))), list(parts))

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([part.lengths for part in self.parts])[self.order]

    @cached_property
    def owners(self) -> np.ndarray:
        """The part of each row."""
        return ragged.owners(self._sizes)[self.order]

    def collate(self, indices: Sequence[int] | np.ndarray) -> Batch:
        owners = self.owners[indices]
        within = self.order[indices] - ragged.offsets(self._sizes)[owners]
        loaded = [self.parts[owner].load(within[owners == owner]) for owner in np.unique(owners)]
        rows = MaskedRows.gathered(loaded, np.argsort(np.argsort(owners, kind="stable")))
        return _batch(rows, self.parts[0].stream.with_pairs)

    def sample(self, count: int) -> "MixedRows":
        each = [part.sample(-(-count // len(self.parts))) for part in self.parts]
        return replace(self, parts=each, order=np.arange(min(count, sum(map(len, each)))))

    @property
    def _sizes(self) -> np.ndarray:
        return np.array([len(part) for part in self.parts])


def _batch(rows: MaskedRows, with_pairs: bool) -> Batch:
    inputs = PackedBatch(rows.tokens, rows.segment_lengths, rows.positions)
    targets = np.append(rows.targets, rows.next_sentence) if with_pairs else rows.targets
    return Batch(inputs, torch.from_numpy(targets), np.ones(len(rows.segment_lengths), dtype=np.int64))


@dataclass(frozen=True)
class CorpusSplit:
    name: str
    rows: Any
    digest: str

    @classmethod
    def of(cls, name: str, rows: Sized, corpus: Corpus | Mix) -> "CorpusSplit":
        part = f"the first {len(rows):,} of " if len(rows) < len(corpus) else ""
        log.info(
            "%s: %s%s in %s", name, part, counted(len(corpus), "row"), counted(len(corpus.files), "file")
        )
        if isinstance(rows, MixedStream) and isinstance(corpus, Mix):
            for member, stream, share in zip(corpus.corpora, rows.streams, rows.shares, strict=True):
                passes = (
                    f"its {counted(len(stream), 'row')} are read {share * len(rows) / len(stream):.2f} times"
                )
                log.info("  %s gives %.1f%%: in an epoch, %s", member, 100 * share, passes)
        return cls(name, rows, corpus.digest)

    @property
    def example_count(self) -> int:
        return len(self.rows)

    def describe(self) -> dict[str, Any]:
        return {}

    def sample(self, count: int) -> Rows:
        return self.rows.sample(count)


def sample_shards(tokenizer: Any) -> str:
    """Of the bundled text, prepared once for each vocabulary."""
    from filelock import FileLock

    from bertlab.data.corpus.prepare import prepare
    from bertlab.data.corpus.settings import CorpusSettings

    texts = sorted((resources.SAMPLES / "corpus").glob("*.txt"))
    described = [resources.VERSION.encode(), tokenizer.backend_tokenizer.to_str().encode()]
    key = hashlib.sha256(b"".join([*described, *(text.read_bytes() for text in texts)])).hexdigest()[:16]
    out = resources.cache_root() / "sample-shards" / key
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_suffix(".lock")):
        if not (done := out.with_suffix(".done")).exists():
            log.info("Preparing the bundled sample corpus. For your own text, see `bertlab prepare --help`.")
            settings = CorpusSettings(
                input=list(map(str, texts)), out=str(out), test_share=0.1, overwrite=True
            )
            prepare(settings.but(progress_bar=False), tokenizer)
            done.touch()
    return str(out)
