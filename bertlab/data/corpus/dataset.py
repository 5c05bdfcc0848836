"""Shards as one numbered sequence of rows, ordered and masked by (seed, epoch, row) alone."""

import hashlib
import json
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from bertlab.data.corpus import ragged, shards
from bertlab.data.corpus.locations import ShardFile, Split, find_shards
from bertlab.data.corpus.masking import Masking, draw_masks
from bertlab.data.corpus.rng import Draw, below, hashed, shuffled, uniform
from bertlab.data.corpus.shards import ShardRows
from bertlab.data.corpus.validate import ShardFacts, inspect_shard
from bertlab.data.corpus.vocabulary import Vocabulary
from bertlab.errors import UserError

WINDOW_BLOCKS = 32

T = TypeVar("T")
__all__ = ["Corpus", "MaskedRows", "Masking", "Vocabulary", "open_corpus"]

_MUST_AGREE = {
    "has_pairs": "next-sentence labels",
    "has_masks": "stored masks",
    "has_spans": "marked spans",
    "ngram_digest": "n-gram list",
}


class LruCache(Generic[T]):
    """The most recently used values. A pickled copy starts empty."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, compute: Callable[..., T], *key: Hashable) -> T:
        self._values[key] = value = self._values.pop(key) if key in self._values else compute(*key)
        if len(self._values) > self._capacity:
            self._values.popitem(last=False)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, (self._capacity,)


class BlockShuffle:
    """Shuffles the blocks, then the rows within each window of blocks: a block is read once an epoch."""

    def __init__(self, block_sizes: np.ndarray) -> None:
        self._sizes = block_sizes
        self._starts = ragged.offsets(block_sizes)
        self._epochs: LruCache[tuple[np.ndarray, np.ndarray]] = LruCache(2)
        self._windows: LruCache[np.ndarray] = LruCache(2)

    def rows(self, seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
        _, bounds = self._epochs.get(self._shuffle_blocks, seed, epoch)
        parts = [np.empty(0, dtype=np.int64)]
        while start < min(stop, bounds[-1]):
            window = int(np.searchsorted(bounds, start, side="right")) - 1
            rows = self._windows.get(self._shuffle_window, seed, epoch, window)
            parts.append(rows[start - bounds[window] : stop - bounds[window]])
            start = bounds[window + 1]
        return np.concatenate(parts)

    def _shuffle_blocks(self, seed: int, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The blocks in order, and the positions in the epoch that bound the windows."""
        blocks = shuffled(np.arange(len(self._sizes)), seed, epoch, Draw.BLOCK_ORDER)
        sizes = self._sizes[blocks]
        return blocks, np.append(ragged.offsets(sizes)[::WINDOW_BLOCKS], sizes.sum())

    def _shuffle_window(self, seed: int, epoch: int, window: int) -> np.ndarray:
        blocks, _ = self._epochs.get(self._shuffle_blocks, seed, epoch)
        blocks = blocks[window * WINDOW_BLOCKS : (window + 1) * WINDOW_BLOCKS]
        return shuffled(ragged.ranges(self._starts[blocks], self._sizes[blocks]), seed, epoch, Draw.ROW_ORDER)


class MaskedRows(NamedTuple):
    """Rows end to end, without padding. All arrays are int64."""

    tokens: np.ndarray  # [2, tokens]: masked input ids, type ids.
    segment_lengths: np.ndarray  # [rows, 2]
    positions: np.ndarray  # The ascending indices of the predicted tokens.
    targets: np.ndarray  # Their original ids.
    next_sentence: np.ndarray  # [rows]: 1 if the second text is random.

    @classmethod
    def gathered(cls, parts: Sequence["MaskedRows"], order: np.ndarray) -> "MaskedRows":
        """The rows with these numbers, which count through all the parts."""
        tokens, segment_lengths, _, targets, next_sentence = (
            np.concatenate(field, axis=1 if name == "tokens" else 0)
            for name, field in zip(cls._fields, zip(*parts, strict=True), strict=True)
        )
        starts = ragged.offsets(np.array([part.tokens.shape[1] for part in parts]))
        by_token = np.full(tokens.shape[1], shards.NOT_PREDICTED)
        by_token[np.concatenate([part.positions + at for part, at in zip(parts, starts, strict=True)])] = (
            targets
        )
        lengths = segment_lengths.sum(axis=1)
        places = ragged.ranges(ragged.offsets(lengths)[order], lengths[order])
        positions = np.flatnonzero(by_token[places] != shards.NOT_PREDICTED)
        return cls(
            tokens.take(places, axis=1),
            segment_lengths[order],
            positions,
            by_token[places[positions]],
            next_sentence[order],
        )


def open_corpus(
    location: str | Sequence[str], split: Split, vocabulary: Vocabulary, max_length: int | None = None
) -> "Corpus":
    """Check and open shard folders, shard files, globs or ERNIE file lists.

    A folder without the split raises `SplitNotFound`. A row longer than `max_length` is refused.
    """
    locations = [str(location)] if isinstance(location, str | os.PathLike) else list(map(str, location))
    files = [file for name in locations for file in find_shards(name, split)]
    facts = [inspect_shard(file.path, file.source, vocabulary) for file in files]
    if not any(it.rows for it in facts):
        raise UserError(f"There are no {split} rows in {', '.join(locations)}.")
    for file, it in zip(files, facts, strict=True):
        for name, feature in _MUST_AGREE.items():
            if getattr(it, name) != getattr(facts[0], name):
                raise UserError(
                    f"{files[0].source} and {file.source} differ in their {feature}. Use one kind."
                )
        if max_length is not None and it.longest > max_length:
            raise UserError(
                f"{file.source}, {it.longest_at}: {it.longest} tokens, but the limit is {max_length}. "
                "Raise the limit if the model allows it, or make the data with shorter rows."
            )
    return Corpus(files, facts, vocabulary)


class Corpus:
    """Holds no open file and no array with an entry per row, so it can be pickled or forked at any size."""

    def __init__(
        self, files: Sequence[ShardFile], facts: Sequence[ShardFacts], vocabulary: Vocabulary
    ) -> None:
        self.files = [file.source for file in files]
        self.has_pairs = facts[0].has_pairs
        self.has_spans = facts[0].has_spans
        self.has_stored_masks = facts[0].has_masks
        self.max_length = max(it.longest for it in facts)
        contents = [(it.digest, file.span_probability) for file, it in zip(files, facts, strict=True)]
        self.digest = hashlib.sha256(repr(contents).encode()).hexdigest()
        # A model matches n-grams in what it is shown, since stored matches only fit the stored masks.
        self.ngrams: list[str] | None = None
        self.ngram_limit = 0
        if facts[0].ngram_digest:
            with shards.open_shard(files[0].path) as file:
                definition = json.loads(file["ngram_matcher"][:].tobytes())
            self.ngrams, self.ngram_limit = definition["ngrams"], definition["limit"]

        self._vocabulary, self._facts = vocabulary, list(facts)
        self._paths = [file.path.absolute() for file in files]
        self._span_probabilities = np.array([file.span_probability for file in files])
        self._file_bounds = np.cumsum([0, *(it.rows for it in facts)])
        block_starts = [
            np.arange(start, start + it.rows, it.block_rows)
            for start, it in zip(self._file_bounds, facts, strict=False)
        ]
        self._block_bounds = np.concatenate([*block_starts, [len(self)]])
        self._orders: LruCache[BlockShuffle] = LruCache(1)
        self._blocks: LruCache[ShardRows] = LruCache(2 * WINDOW_BLOCKS)  # A batch may straddle two windows.

    def __len__(self) -> int:
        return int(self._file_bounds[-1])

    def epoch_rows(
        self, seed: int, epoch: int, start: int, stop: int, among: int | None = None
    ) -> np.ndarray:
        """The rows at [start, stop) in the epoch's order of all rows, or of the first `among`.

        Like a slice, it ends where the epoch does.
        """
        return self._orders.get(self._order_of_first, among or len(self)).rows(seed, epoch, start, stop)

    def file_of(self, row: int) -> int:
        """The place in `files` of the file that holds this row."""
        return int(_interval_of(self._file_bounds, np.asarray(row)))

    def check(self, masking: Masking) -> None:
        """Refuse a masking that this data cannot serve."""
        if masking.mode == "stored" and not self.has_stored_masks:
            raise UserError(f"{self.files[0]} stores no masks. Mask by token, word or span.")
        if not masking.negatives:
            return
        if masking.mode == "stored":
            raise UserError("Generated negatives have no stored masks. Mask by token, word or span.")
        if not self.has_pairs:
            raise UserError(f"Generating negatives needs sentence pairs, and {self.files[0]} has none.")
        for file, it in zip(self.files, self._facts, strict=True):
            if it.random_pairs:
                raise UserError(
                    f"Generating negatives needs true pairs only, but {it.random_pairs:,} of the {it.rows:,} "
                    f"in {file} are negatives already. Train on them as they are."
                )

    def lengths(
        self, rows: np.ndarray, masking: Masking | None = None, seed: int = 0, epoch: int = 0
    ) -> np.ndarray:
        """Tokens per row. Generated negatives change them: for those, pass what `load` will get."""
        rows = np.asarray(rows, dtype=np.int64)
        if masking and masking.negatives:
            return self._with_negatives(rows, hashed(seed, epoch, Draw.ROW, rows)).segment_lengths.sum(axis=1)
        lengths = np.empty(len(rows), dtype=np.int64)
        for places, block, within in self._by_block(rows):
            lengths[places] = block.segment_lengths[within].sum(axis=1)
        return lengths

    def load(self, rows: np.ndarray, masking: Masking, seed: int, epoch: int) -> MaskedRows:
        self.check(masking)
        rows = np.asarray(rows, dtype=np.int64)
        row_keys = hashed(seed, epoch, Draw.ROW, rows)
        batch = self._with_negatives(rows, row_keys) if masking.negatives else self._gather(rows)
        lengths = batch.segment_lengths.sum(axis=1)
        is_token = ragged.filled(lengths, self.max_length)
        ids = batch.ids[is_token].astype(np.int64)

        if masking.mode == "stored":
            stored = batch.shown[is_token]
            positions = np.flatnonzero(stored != shards.NOT_PREDICTED)
            shown = stored[positions]
        else:
            span_starts = None
            if self._facts[0].has_spans:
                files = _interval_of(self._file_bounds, rows)
                by_token = uniform(seed, epoch, Draw.FILE_MODE, files) >= self._span_probabilities[files]
                span_starts = (batch.span_starts | by_token[:, None])[is_token]
            positions, shown = draw_masks(
                ids, lengths, row_keys, self._vocabulary, masking.mode, masking.rate, span_starts=span_starts
            )
        targets = ids[positions]
        ids[positions] = shown
        return MaskedRows(
            np.stack([ids, ragged.owners(batch.segment_lengths.ravel()) % 2]),
            batch.segment_lengths,
            positions,
            targets,
            batch.is_random,
        )

    def _order_of_first(self, count: int) -> BlockShuffle:
        return BlockShuffle(np.diff(np.unique(np.minimum(self._block_bounds, count))))

    def _with_negatives(self, rows: np.ndarray, row_keys: np.ndarray) -> ShardRows:
        """Half of the rows get the second text of another row in their block, which is in memory anyway."""
        blocks = _interval_of(self._block_bounds, rows)
        starts = self._block_bounds[blocks]
        sizes = self._block_bounds[blocks + 1] - starts
        partners = starts + (rows - starts + 1 + below(sizes - 1, row_keys, Draw.PARTNER)) % sizes
        turned = np.flatnonzero((uniform(row_keys, Draw.NEGATIVE) < 0.5) & (partners != rows))
        batch, donors = self._gather(rows), self._gather(partners[turned])

        first = batch.segment_lengths[turned, 0]
        second = np.minimum(donors.segment_lengths[:, 1], self.max_length - first)
        owners = ragged.owners(second)
        source = owners, ragged.ranges(donors.segment_lengths[:, 0], second)
        target = turned[owners], ragged.ranges(first, second)
        batch.ids[target], batch.span_starts[target] = donors.ids[source], donors.span_starts[source]
        batch.ids[turned, first + second - 1] = self._vocabulary.sep_id  # The text may have been cut.
        batch.segment_lengths[turned, 1] = second
        batch.is_random[turned] = 1
        return batch

    def _gather(self, rows: np.ndarray) -> ShardRows:
        shape = len(rows), self.max_length
        batch = ShardRows(
            ids=np.zeros(shape, dtype=np.int32),
            shown=np.zeros(shape, dtype=np.int32),
            span_starts=np.zeros(shape, dtype=bool),
            segment_lengths=np.zeros((len(rows), 2), dtype=np.int64),
            is_random=np.zeros(len(rows), dtype=np.int64),
        )
        for places, block, within in self._by_block(rows):
            width = min(self.max_length, block.ids.shape[1])
            batch.ids[places, :width] = block.ids[within, :width]
            batch.shown[places, :width] = block.shown[within, :width]
            batch.span_starts[places, :width] = block.span_starts[within, :width]
            batch.segment_lengths[places] = block.segment_lengths[within]
            batch.is_random[places] = block.is_random[within]
        return batch

    def _by_block(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, ShardRows, np.ndarray]]:
        """For each block that holds some of `rows`: their places in `rows`, the block, their places in it."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"Rows {rows.min()} to {rows.max()} are not all among the corpus's {len(self)}.")
        blocks = _interval_of(self._block_bounds, rows)
        order = np.argsort(blocks)
        numbers, firsts = np.unique(blocks[order], return_index=True)
        for number, places in zip(numbers.tolist(), np.split(order, firsts[1:]), strict=False):
            yield (
                places,
                self._blocks.get(self._read_block, number),
                rows[places] - self._block_bounds[number],
            )

    def _read_block(self, number: int) -> ShardRows:
        file_number = self.file_of(self._block_bounds[number])
        start, stop = self._block_bounds[number : number + 2] - self._file_bounds[file_number]
        with shards.open_shard(self._paths[file_number]) as file:
            return shards.decode(shards.read_columns(file, start, stop))


def _interval_of(bounds: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.searchsorted(bounds, rows, side="right") - 1
