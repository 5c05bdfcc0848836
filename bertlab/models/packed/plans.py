"""All that a forward pass needs to know of a batch, worked out on the host and in shapes that repeat.

The tokens are filled up to a bucket by one more sequence, maybe empty, and so is each list of rows. No real
token attends to the filler and no loss reads it, so its gradient is exactly zero.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from bertlab.data.batch import Bundle, PackedBatch, bucket, filled, positions_in, starts_of
from bertlab.models.architectures.base import PER_TOKEN, HeadKind
from bertlab.models.packed.attention import Attention, AttentionPlanner, Indices

_FIRST_TOKENS_STEP, _PREDICTED_STEP = 8, 64


@dataclass(frozen=True)
class TokenIds:
    ids: Indices
    types: Indices
    positions: Indices

    @classmethod
    def of(cls, tokens: np.ndarray, positions: np.ndarray) -> Self:
        return cls(*(filled(row, bucket(len(positions))) for row in (*tokens, positions)))


@dataclass(frozen=True)
class Plan:
    tokens: TokenIds
    attention: Attention
    last_attention: Attention | None  # With queries for only those rows that the head reads; None for all.
    # For a masked LM with a next-sentence head: where each head's rows are among those.
    predicted: Indices | None = None
    firsts: Indices | None = None
    averaged: Indices | None = None  # For a head that reads means: [2, sequences], their starts and lengths.
    below: Any = None  # What a subclass of the network needs for its lower layers.


@dataclass(frozen=True)
class PackedPlanner:
    """It holds no weights, so the loader's workers can run it."""

    head: HeadKind
    plan_attention: AttentionPlanner
    _: KW_ONLY
    averages: bool = False  # Whether the head reads each input's mean.

    def __call__(self, batch: PackedBatch) -> Bundle[Plan]:
        return Bundle.of(self.plan(batch))

    def plan(self, batch: PackedBatch) -> Plan:
        return self.upper(batch, TokenIds.of(batch.host_tokens, positions_in(batch.lengths)))

    def upper(self, batch: PackedBatch, tokens: TokenIds) -> Plan:
        """For the layers in which each input is one sequence."""
        attention, read = self.attention(batch.lengths), rows_read(self.head, batch)
        if self.averages:
            return Plan(tokens, attention, None, averaged=spans_of(batch.lengths))
        if read is None:
            return Plan(tokens, attention, None)
        step = _FIRST_TOKENS_STEP if batch.predicted is None else _PREDICTED_STEP
        last_attention = self.attention(batch.lengths, repeating_last(read, step))
        if self.head != "masked_pairs" or batch.predicted is None:
            return Plan(tokens, attention, last_attention)
        predicted = repeating_last(np.searchsorted(read, batch.predicted), _PREDICTED_STEP)
        firsts = repeating_last(np.searchsorted(read, starts_of(batch.lengths)))
        return Plan(tokens, attention, last_attention, predicted, firsts)

    def attention(self, lengths: np.ndarray, rows: np.ndarray | None = None) -> Attention:
        count = int(lengths.sum())
        return self.plan_attention(np.append(lengths, bucket(count) - count), rows)


def rows_read(head: HeadKind, batch: PackedBatch) -> np.ndarray | None:
    """The ascending indices of the tokens that the head reads; None for all."""
    if head in PER_TOKEN:
        return None
    if batch.predicted is None:
        return starts_of(batch.lengths)
    return batch.predicted if head == "masked" else np.union1d(starts_of(batch.lengths), batch.predicted)


def spans_of(lengths: np.ndarray) -> np.ndarray:
    """As `Plan.averaged`."""
    count = bucket(len(lengths), _FIRST_TOKENS_STEP)
    return np.stack([filled(starts_of(lengths), count), filled(lengths, count, 1)])


def repeating_last(rows: np.ndarray, step: int = _FIRST_TOKENS_STEP) -> np.ndarray:
    return filled(rows, bucket(len(rows), step), rows[-1] if len(rows) else 0)
