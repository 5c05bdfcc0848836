"""An epoch's order of rows, any part of which can be computed without the rest."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from bertlab.data.corpus import ragged
from bertlab.data.corpus.chance import Draw, shuffled

WINDOW_BLOCKS = 32

T = TypeVar("T")


class Recent(Generic[T]):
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
        return Recent, (self._capacity,)


class BlockShuffle:
    """Shuffles the blocks, then the rows within each window of blocks: a block is read once an epoch."""

    def __init__(self, block_sizes: np.ndarray) -> None:
        self._sizes = block_sizes
        self._starts = ragged.offsets(block_sizes)
        self._epochs: Recent[tuple[np.ndarray, np.ndarray]] = Recent(2)
        self._windows: Recent[np.ndarray] = Recent(2)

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
