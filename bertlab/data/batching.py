"""Which rows form each update, and how an update is shared among processes and forward passes.

All of it is a pure function of the seed and the step, so a run can continue from any step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch


class Rows(Protocol):
    """A split as the training layer sees it."""

    def __len__(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """The cost of each row, such as its token count."""

    def collate(self, indices: Sequence[int] | np.ndarray) -> Any:
        """A batch with `len()`, `token_count` and `to(device)`."""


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
class Sharing:
    """Deals rows to processes. All make the same number of passes, as sharded weights require."""

    rank: int
    processes: int
    micro_batch_size: int

    def deal(self, indices: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
        """This process's passes over `indices`, longest rows first. Some may be empty."""
        own = indices[np.argsort(-lengths[indices], kind="stable")][self.rank :: self.processes]
        passes = ceil(ceil(len(indices) / self.processes) / self.micro_batch_size)
        return np.array_split(own, passes)


def load_pass(rows: Rows, indices: np.ndarray) -> Pass:
    is_filler = len(indices) == 0
    return Pass(indices, rows.collate([0] if is_filler else indices), is_filler)


@dataclass
class Updates:
    """The updates of a training run, indexed by step. Each epoch visits every row once."""

    rows: Rows
    batch_size: int
    seed: int
    sharing: Sharing
    _lengths: np.ndarray = field(init=False, repr=False)
    _order: tuple[int, np.ndarray] | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self._lengths = self.rows.lengths

    @property
    def per_epoch(self) -> int:
        return ceil(len(self.rows) / self.batch_size)

    def indices(self, step: int) -> np.ndarray:
        """The rows of an update, over all processes."""
        epoch, position = divmod(step, self.per_epoch)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.rows))
        return self._order[1][position * self.batch_size : (position + 1) * self.batch_size]

    def __getitem__(self, step: int) -> Update:
        return Update(
            [load_pass(self.rows, own) for own in self.sharing.deal(self.indices(step), self._lengths)]
        )
