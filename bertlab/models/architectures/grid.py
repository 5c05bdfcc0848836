"""Attention for an exported graph, which gets padded inputs and has no host to plan for it.

The linear layers still see only real tokens. The indices that lay them out as one padded grid for the two
attention products, and back, are worked out from the attention mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from bertlab.models.packed.attention import Attention, ScoreBias

_MASKED = -1e30  # Finite, so that no row of scores can become NaN.


@dataclass(frozen=True)
class GridAttention(Attention):
    """Padding may stand between an input's two texts."""

    mask: Tensor  # [batch, length]
    slots: Tensor  # [tokens]: each one's place in the flattened grid
    sources: Tensor  # [batch, length]: the token in each slot. Padding repeats a real one.
    # Unless the `rows` are all tokens or each input's first: the columns that they are in, and their grid.
    chosen: "tuple[Tensor, GridAttention] | None" = None

    @classmethod
    def of(cls, mask: Tensor) -> Self:
        sources = (mask.flatten().cumsum(0) - 1).clamp(min=0).view_as(mask)
        slots = mask.flatten().nonzero()[:, 0]
        torch._check(slots.shape[0] > 1)  # Or the exporter could not tell whether that axis broadcasts.
        return cls(None, None, mask, slots, sources)

    def for_first_tokens(self) -> Self:
        return replace(self, rows=self.sources[:, 0])

    def for_columns(self, columns: Tensor) -> Self:
        own = GridAttention.of(self.mask.index_select(1, columns))
        return replace(self, rows=own.pack(self.sources.index_select(1, columns)), chosen=(columns, own))

    def pack(self, grid: Tensor) -> Tensor:
        """[batch, length, ...] to [tokens, ...]."""
        return grid.flatten(0, 1).index_select(0, self.slots)

    def spread(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`."""
        return packed.index_select(0, self.sources.flatten()).unflatten(0, self.sources.shape)

    @property
    def positions(self) -> Tensor:
        """[batch, length], from 0. Padding takes no position."""
        return self.mask.cumsum(1) - 1

    def __call__(
        self, query: Tensor, key_value: Tensor | None, rate: float, bias: ScoreBias | None = None
    ) -> Tensor:
        queries, keys, values = query.unbind(1) if key_value is None else (query, *key_value.unbind(1))
        return self._attend(queries, keys, values, bias)

    def context(
        self, states: Tensor, projections: Sequence[Any], size: int, bias: ScoreBias | None
    ) -> Tensor:
        """As `PackedLayer.context`."""
        queries = projections[0](self.query_rows(states)).unflatten(1, (-1, size))
        if self.rows is not None and self.chosen is None and bias is None:
            return self._attend_to_states(queries, self.spread(states), *projections[1:])
        keys, values = (one(states).unflatten(1, (-1, size)) for one in projections[1:])
        return self._attend(queries, keys, values, bias)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: ScoreBias | None) -> Tensor:
        """From [rows or tokens, heads, size] to [rows, hidden]."""
        scale = (bias and bias.scale) or queries.shape[2] ** -0.5
        positions = self.positions
        own: GridAttention | None = None  # The queries' grid, unless they are first tokens.
        if self.rows is None:
            own, own_positions = self, positions
        elif self.chosen:
            own, own_positions = self.chosen[1], positions.index_select(1, self.chosen[0])
        else:
            own_positions = positions[:, :1]
        queries = own.spread(queries) if own else queries[:, None]
        queries, keys, values = (
            one.transpose(1, 2) for one in (queries, self.spread(keys), self.spread(values))
        )
        distances = positions[:, None] - own_positions[:, :, None]  # [batch, queries, keys]
        is_key = self.mask[:, None] == 1
        if self.window is not None:
            is_key = is_key & (distances.abs() <= self.window)
        added = torch.where(is_key, 0.0, _MASKED)[:, None]
        if bias is not None:
            added = added + bias.of(queries, keys, distances)
        context = ((queries @ keys.mT * scale + added).softmax(3) @ values).transpose(1, 2).flatten(2)
        return own.pack(context) if own else context[:, 0]

    def _attend_to_states(self, queries: Tensor, states: Tensor, key: Any, value: Any) -> Tensor:
        """For one query an input, [batch, heads, size], no token needs a key or a value of its own.

        The keys' matrix is applied to the query, and the values' to the weighted mean of the states. The
        keys' bias adds the same to each score, which the softmax ignores.
        """
        _, heads, size = queries.shape
        probes = (queries.transpose(0, 1) @ key.weight.view(heads, size, -1)).transpose(0, 1)
        scores = probes @ states.mT * size**-0.5 + torch.where(self.mask[:, None] == 1, 0.0, _MASKED)
        means = (scores.softmax(2) @ states).transpose(0, 1)  # [heads, batch, hidden]
        return (means @ value.weight.view(heads, size, -1).mT).transpose(0, 1).flatten(1) + value.bias
