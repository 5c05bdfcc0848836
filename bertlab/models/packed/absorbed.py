"""Attention for a few queries among many tokens, none of which gets a key or a value of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertlab.models.packed.attention import Attention
from bertlab.models.packed.kernels import dropout


@dataclass(frozen=True)
class AbsorbedAttention(Attention):
    """The keys' matrix is applied to each query, and the values' to its weighted mean of the states.

    The keys' bias adds the same to each of a query's scores, which the softmax ignores. It takes one sequence
    at a time, without padding or copies, which suits a CPU.
    """

    lengths: tuple[int, ...]
    query_counts: tuple[int, ...]

    @torch.compiler.disable  # Its sequences differ from batch to batch.
    def context(self, states: Tensor, projections: Sequence[Any], size: int, rate: float) -> Tensor:
        """As `PackedLayer.context`."""
        query, key, value = projections
        queries = query(self.query_rows(states)).unflatten(1, (-1, size)) * size**-0.5
        heads = queries.shape[1]
        probes = torch.einsum("qhs,hsd->qhd", queries, key.weight.view(heads, size, -1))
        means, totals = [], []
        *sequences, _ = states.split([*self.lengths, len(states) - sum(self.lengths)])  # The rest is filler.
        for own, tokens in zip(probes.split(self.query_counts), sequences, strict=True):
            weights = dropout((own.flatten(0, 1) @ tokens.T).softmax(1), rate)  # [queries x heads, tokens]
            means.append(weights @ tokens)
            totals.append(weights.sum(1))  # 1, but for dropout.
        values = value.weight.view(heads, size, -1)
        context = torch.einsum("qhd,hsd->qhs", torch.cat(means).view_as(probes), values)
        biases = torch.cat(totals).view(-1, heads, 1) * value.bias.view(heads, size)
        # Every weight must have a gradient, or DDP would wait for it.
        return (context + biases).flatten(1) + 0 * key.bias


def absorbing_saves(lengths: np.ndarray, query_counts: np.ndarray, hidden: int, heads: int) -> float:
    """In operations. It spares the tokens' keys and values, but each head's scores read whole states."""
    spared, pairs = hidden * (lengths - query_counts).sum(), (lengths * query_counts).sum()
    return 4.0 * hidden * float(spared - (heads - 1) * pairs)
