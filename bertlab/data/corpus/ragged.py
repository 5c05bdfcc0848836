"""Index arithmetic for rows of different lengths that lie end to end in one array."""

import numpy as np


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each row starts."""
    return np.cumsum(lengths) - lengths


def owners(lengths: np.ndarray) -> np.ndarray:
    """The row of each element."""
    return np.repeat(np.arange(len(lengths)), lengths)


def ranges(starts: np.ndarray | int, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each row, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - offsets(lengths), lengths)


def filled(lengths: np.ndarray, width: int) -> np.ndarray:
    """[rows, width]: True where a padded row holds an element."""
    return np.arange(width) < lengths[:, None]


def padded(values: np.ndarray, lengths: np.ndarray, width: int, dtype: type) -> np.ndarray:
    """[rows, width], with zeros on the right."""
    table: np.ndarray = np.zeros((len(lengths), width), dtype=dtype)
    table[filled(lengths, width)] = values
    return table
