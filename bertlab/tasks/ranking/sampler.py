"""What a ranker trains on: short lists of one query's candidates, drawn anew for each epoch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bertlab.data.batch import Batch, starts_of
from bertlab.data.features import Features
from bertlab.data.sampler import Rows, epoch_order

_NO_LEADER = -1


class CandidateLists:
    """Each passage that is graded above another leads one list, whose others are graded below it.

    A query without such a passage has one list, if `keeps_ungraded`. Its earlier candidates are drawn more
    often there, since a first stage puts first those that are worth telling apart.

    With `has_queries`, each query is a row of its own, which is graded NaN and goes before its lists.
    """

    def __init__(
        self,
        pairs: Features,
        size: int,
        *,
        reads_grades: bool,
        keeps_ungraded: bool,
        has_queries: bool = False,
    ) -> None:
        self._pairs, self._size, self._has_queries = pairs, size, has_queries
        self._tokens, self._is_candidate = pairs.lengths, pairs.column("is_candidate").astype(bool)
        self._grades = pairs.targets if reads_grades else np.zeros(len(pairs))
        self._counts = pairs.rows_per_example
        self._starts = starts_of(self._counts)
        lowest, highest = (one.reduceat(self._grades, self._starts) for one in (np.fmin, np.fmax))
        if has_queries:  # The other queries' passages are negatives enough.
            lowest = np.zeros_like(lowest)
        leaders = np.flatnonzero(self._grades > lowest.repeat(self._counts))
        has_candidates = np.logical_or.reduceat(self._is_candidate, self._starts)  # A run may lack a query.
        ungraded = np.flatnonzero((lowest == highest) & has_candidates & keeps_ungraded)
        self._queries = np.concatenate([np.searchsorted(self._starts, leaders, "right") - 1, ungraded])
        self._leaders = np.concatenate([leaders, np.full(len(ungraded), _NO_LEADER)])
        self.unused_queries = len(self._counts) - len(np.unique(self._queries))

    def __len__(self) -> int:
        return len(self._queries)

    def fixed(self) -> "Lists":
        """The same lists for every epoch and seed, so that a teacher need score them only once."""
        lists = [self._members(index, None) for index in range(len(self))]
        return self._lists(np.arange(len(self)), lists)

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Rows:
        return self.take(epoch_order(len(self), seed, epoch)[start:stop], seed, epoch)

    def take(self, indices: np.ndarray, seed: int, epoch: int) -> Rows:
        lists = [self._members(index, np.random.default_rng([seed, epoch, index])) for index in indices]
        return self._lists(indices, lists)

    def _lists(self, indices: np.ndarray, lists: list[np.ndarray]) -> "Lists":
        if self._has_queries:
            lists = list(map(np.append, self._starts[self._queries[indices]], lists))
        return Lists(self._pairs, lists, np.array([self._tokens[members].sum() for members in lists]))

    def _members(self, index: int, rng: np.random.Generator | None) -> np.ndarray:
        """Without an `rng`, they are spread over the first stage's ranks."""
        query, leader = self._queries[index], self._leaders[index]
        rows = self._starts[query] + np.arange(self._counts[query])
        if leader == _NO_LEADER:
            rows = rows[self._is_candidate[rows]]
            if rng is None:
                return rows[spread_ranks(len(rows), self._size)]
            odds = 1 / np.arange(1, len(rows) + 1)
            return rng.choice(rows, min(self._size, len(rows)), replace=False, p=odds / odds.sum())
        below = rows[self._grades[rows] < self._grades[leader]]
        if rng is None:
            return np.append(leader, below[spread_ranks(len(below), self._size - 1)])
        return np.append(leader, rng.choice(below, min(self._size - 1, len(below)), replace=False))


def spread_ranks(count: int, size: int) -> np.ndarray:
    """Up to `size` of `count` places, from 0: the first few, and then with growing gaps."""
    order = np.arange(min(size, count))
    ranks = np.floor(np.geomspace(1, count, len(order) + 1)[:-1] + 0.5).astype(int) - 1
    return np.minimum(np.maximum.accumulate(ranks - order), count - len(order)) + order


@dataclass(frozen=True)
class Lists:
    pairs: Features
    members: Sequence[np.ndarray]
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.members)

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Rows:
        return self.take(epoch_order(len(self), seed, epoch)[start:stop], seed, epoch)

    def take(self, indices: np.ndarray, seed: int, epoch: int) -> Rows:
        return Lists(self.pairs, [self.members[index] for index in indices], self.lengths[indices])

    def collate(self, indices: Sequence[int] | np.ndarray) -> Batch:
        chosen = [self.members[index] for index in indices]
        sizes = np.array(list(map(len, chosen)))
        return replace(self.pairs.collate(np.concatenate(chosen)), sequences_per_row=sizes)
