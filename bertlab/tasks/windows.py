"""Sliding windows over a text that is too long for one input. They depend on its length alone.

To classify a whole text, its windows are sequences of one row, and their logits are averaged. They share a
pass, and the loss is that of the whole text: a window that says nothing is not made to guess the class.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bertlab.data.batch import Batch, pad, to_device
from bertlab.data.tokenizer import InputEncoder, Side, Tokens

if TYPE_CHECKING:
    from torch import Tensor

MOST_TOKENS = 2**15  # Of one text, about fifty pages. Without a limit, one stray cell could exhaust memory.


def window_starts(length: int, width: int, stride: int) -> range:
    """The starts of windows that together cover every token. An empty context has one empty window."""
    step = min(stride, width)
    return range(0, max(length - width, 0) + step, step)


def owning_window(length: int, width: int, starts: Sequence[int]) -> np.ndarray:
    """For each token, the window in which it has the most context on its poorer side."""
    owners, best = np.zeros(length, dtype=np.int64), np.full(length, -1.0)
    for number, start in enumerate(starts):
        size = min(width, length - start)
        window, before = slice(start, start + size), np.arange(size)
        context = np.minimum(before, size - 1 - before) + 0.01 * size
        owners[window][context > best[window]] = number
        best[window] = np.maximum(best[window], context)
    return owners


def windows_over(tokens: list[int], width: int) -> list[list[int]]:
    """Each window repeats the last quarter of the one before."""
    tokens = tokens[:MOST_TOKENS]
    return [tokens[start : start + width] for start in window_starts(len(tokens), width, width - width // 4)]


def windowed(
    first: list[int], second: list[int] | None, encoder: InputEncoder, cached: Side
) -> tuple[Tokens, bool]:
    """The inputs for a text or a pair, and whether any token is in none of them.

    Of a pair, the longer text is cut into windows, or with separated layers the cached one. The other
    stands in each window, cut as it would be without windows.
    """
    if second is None:
        inputs = [encoder.join(part) for part in windows_over(first, encoder.room(pair=False))]
        return end_to_end(inputs), len(first) > MOST_TOKENS
    # An empty text keeps no token, and still has one window.
    first_width, second_width = (max(1, kept) for kept in encoder.fit(len(first), len(second)))
    if cached == "first" if encoder.budgets else len(first) > len(second):
        inputs = [encoder.join(part, second[:second_width]) for part in windows_over(first, first_width)]
        return end_to_end(inputs), len(first) > MOST_TOKENS or len(second) > second_width
    inputs = [encoder.join(first[:first_width], part) for part in windows_over(second, second_width)]
    return end_to_end(inputs), len(second) > MOST_TOKENS or len(first) > first_width


def mean_over_windows(logits: Tensor, batch: Batch) -> Tensor:
    """[windows, outputs] to [rows, outputs]."""
    if len(logits) == len(batch):
        return logits
    counts = batch.sequences_per_row
    return pad(logits, counts, 0).sum(1) / to_device(counts, logits.device)[:, None]


def end_to_end(inputs: Sequence[Tokens]) -> Tokens:
    """Several inputs as the sequences of one row."""
    return Tokens(*([value for part in field for value in part] for field in zip(*inputs, strict=True)))
