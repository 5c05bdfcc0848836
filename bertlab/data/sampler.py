"""Which rows form each update, and how an update is shared among processes and forward passes.

All of it is a pure function of the seed and of how many rows came before, so a run can continue anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

import numpy as np

from bertlab.data.batch import Planner

if TYPE_CHECKING:
    import torch

# Rows are sorted by length only among this many neighbours, so that files are still read in order.
_SORTING_WINDOW = 4096


class Rows(Protocol):
    """Rows that can be put into batches: a split to score, or the rows of one update."""

    def __len__(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """The cost of each row, such as its token count."""

    def collate(self, indices: Sequence[int] | np.ndarray) -> Any:
        """A batch with `len()`, `token_count` and `to(device)`."""


class TrainingRows(Protocol):
    def __len__(self) -> int: ...

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Rows:
        """The rows at [start, stop) in an epoch's order, which has every row once."""


class Drawable(TrainingRows, Protocol):
    def take(self, indices: np.ndarray, seed: int, epoch: int) -> Rows:
        """These rows, as they are in that epoch."""


@lru_cache(maxsize=2)
def epoch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Pass(NamedTuple):
    """One forward pass. A filler only keeps its process in step with the others, and counts for nothing."""

    indices: np.ndarray
    batch: Any
    is_filler: bool


@dataclass(frozen=True)
class Update:
    """One process's share of an optimizer update."""

    passes: list[Pass]

    @property
    def batches(self) -> list[Any]:
        return [one.batch for one in self.passes if not one.is_filler]

    def to(self, device: torch.device) -> Self:
        return type(self)([one._replace(batch=one.batch.to(device)) for one in self.passes])


@dataclass(frozen=True)
class MicroBatcher:
    """Deals rows to processes. All make the same number of passes, as sharded weights require."""

    rank: int
    processes: int
    micro_batch_size: int

    def deal(self, indices: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        """This process's passes over `indices`, longest rows first within each window. Some may be empty."""
        passes = []
        for window in np.array_split(indices, ceil(len(indices) / _SORTING_WINDOW)):
            own = window[np.argsort(-lengths[window], kind="stable")][self.rank :: self.processes]
            passes += np.array_split(own, ceil(ceil(len(window) / self.processes) / self.micro_batch_size))
        return passes


def load_pass(rows: Rows, indices: np.ndarray, planners: Sequence[Planner] = ()) -> Pass:
    is_filler = len(indices) == 0
    batch = rows.collate([0] if is_filler else indices)
    return Pass(indices, batch.planned(planners) if planners else batch, is_filler)


class RowRange(NamedTuple):
    """Where the rows of an update lie in an epoch's order."""

    epoch: int
    start: int
    stop: int


@dataclass(frozen=True)
class Batching:
    """Cuts epoch after epoch into updates, from `first_row` on. Each epoch's last update may be short."""

    rows: TrainingRows
    seed: int
    batch_size: int
    batch_tokens: int | None = None  # If given, an update has as many rows as fit, and at least one.
    first_row: int = 0

    def __iter__(self) -> Iterator[RowRange]:
        seen = self.first_row
        while True:
            epoch, start = divmod(seen, len(self.rows))
            stop = min(start + self._size(epoch, start), len(self.rows))
            yield RowRange(epoch, start, stop)
            seen += stop - start

    @property
    def updates_per_epoch(self) -> int:
        """Under a token budget, an estimate from the first updates."""
        sizes = [stop - start for _, start, stop in islice(replace(self, first_row=0), 8)]
        return ceil(len(self.rows) / (np.median(sizes) if self.batch_tokens else self.batch_size))

    def _size(self, epoch: int, start: int) -> int:
        if self.batch_tokens is None:
            return self.batch_size
        ahead = self.batch_size
        while True:
            totals = np.cumsum(self.rows.draw(self.seed, epoch, start, start + ahead).lengths)
            if totals[-1] > self.batch_tokens or len(totals) < ahead:
                return max(1, int(np.searchsorted(totals, self.batch_tokens, side="right")))
            ahead *= 4


@dataclass(frozen=True)
class Updates:
    """Loads this process's share of an update. Any loader worker can load any update."""

    rows: TrainingRows
    seed: int
    micro_batcher: MicroBatcher
    planners: Sequence[Planner] = ()

    def __getitem__(self, row_range: RowRange) -> Update:
        rows = self.rows.draw(self.seed, *row_range)
        passes = self.micro_batcher.deal(np.arange(len(rows)), rows.lengths)
        return Update([load_pass(rows, own, self.planners) for own in passes])
