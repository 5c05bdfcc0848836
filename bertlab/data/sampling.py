"""Seeded ways to set part of a split aside. Each returns a mask over the examples."""

import numpy as np


def stratified(classes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` examples, from each class in proportion to its size.

    A class's last example is chosen only when no other is left, so a rare class stays in the rest.
    """
    order = rng.permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    _, starts, sizes = np.unique(classes[order], return_index=True, return_counts=True)
    rank, size = np.arange(len(order)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    # Spreading every class evenly over [0, 1] makes any prefix proportional.
    position = np.where(rank == size - 1, 2.0, (rank + 0.5) / size)
    chosen = np.zeros(len(classes), dtype=bool)
    chosen[order[np.argsort(position, kind="stable")[:count]]] = True
    return chosen


def grouped(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose whole groups until they hold `count` examples, so that no passage is on both sides."""
    names, sizes = np.unique(groups, return_counts=True)
    if len(names) == 1:
        return stratified(groups, count, rng)
    order = rng.permutation(len(names))
    taken = min(int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1, len(names) - 1)
    return np.isin(groups, names[order[:taken]])
