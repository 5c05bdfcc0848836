"""Shards as the rows that a loop trains on and scores. `bertlab prepare` has already split them."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bertlab import resources
from bertlab.data.batch import Batch, PackedBatch
from bertlab.data.corpus.dataset import Corpus
from bertlab.data.corpus.masking import Masking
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

    def collate(self, indices: Sequence[int] | np.ndarray) -> Batch:
        stream = self.stream
        rows = stream.corpus.load(self.numbers[indices], stream.masking, self.seed, self.epoch)
        inputs = PackedBatch(rows.tokens, rows.segment_lengths, rows.positions)
        targets = np.append(rows.targets, rows.next_sentence) if stream.with_pairs else rows.targets
        return Batch(inputs, torch.from_numpy(targets), np.ones(len(indices), dtype=np.int64))


@dataclass(frozen=True)
class CorpusSplit:
    name: str
    rows: Any
    digest: str

    @classmethod
    def of(cls, name: str, rows: CorpusRows | CorpusStream, corpus: Corpus) -> "CorpusSplit":
        part = f"the first {len(rows):,} of " if len(rows) < len(corpus) else ""
        log.info(
            "%s: %s%s in %s", name, part, counted(len(corpus), "row"), counted(len(corpus.files), "file")
        )
        return cls(name, rows, corpus.digest)

    @property
    def example_count(self) -> int:
        return len(self.rows)

    def describe(self) -> dict[str, Any]:
        return {}

    def sample(self, count: int) -> CorpusRows:
        stream = self.rows.stream if isinstance(self.rows, CorpusRows) else self.rows
        # A shard's rows are shuffled already, and neighbours are far cheaper to read.
        return CorpusRows(stream, np.arange(min(len(stream), count)), seed=0, epoch=0)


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
