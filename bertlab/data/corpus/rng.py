"""Random numbers without state: each is a hash of what it is for, so the order of drawing is irrelevant."""

from enum import IntEnum, auto

import numpy as np


class Draw(IntEnum):
    """Keeps the draws for different purposes independent. Renumbering changes every order and mask."""

    BLOCK_ORDER = auto()
    ROW_ORDER = auto()
    ROW = auto()
    FILE_MODE = auto()
    SPAN = auto()
    QUOTA = auto()
    UNIT_ORDER = auto()
    TREATMENT = auto()
    REPLACEMENT = auto()
    NEGATIVE = auto()
    PARTNER = auto()


def hashed(*parts: int | np.ndarray) -> np.ndarray:
    """A uint64 for each element of the broadcast parts, mixed by SplitMix64's finalizer."""
    state = np.zeros(1, dtype=np.uint64)
    for part in parts:
        word = part.astype(np.uint64, copy=False) if isinstance(part, np.ndarray) else int(part) % 2**64
        state = state + word + 0x9E3779B97F4A7C15
        state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
        state = (state ^ (state >> 27)) * 0x94D049BB133111EB
        state ^= state >> 31
    return state


def uniform(*parts: int | np.ndarray) -> np.ndarray:
    """Floats in [0, 1)."""
    return (hashed(*parts) >> 11) * 2.0**-53


def below(limit: int | np.ndarray, *parts: int | np.ndarray) -> np.ndarray:
    """Integers in [0, limit)."""
    return (uniform(*parts) * limit).astype(np.int64)


def shuffled(numbers: np.ndarray, *parts: int) -> np.ndarray:
    # The hash is one-to-one in its last part, so distinct numbers never tie.
    return numbers[np.argsort(hashed(*parts, numbers))]
