"""Attention on packed tokens that never crosses a sequence boundary.

By default, sequences of similar length form a group. Each group is laid out as a small padded grid for
the two attention products alone, and the result is packed again before the next linear layer.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bertlab.data.packing import counts_per_run, starts_of, to_device
from bertlab.models.dropout import dropout


class Grouping(NamedTuple):
    """When to begin another group, in query-key pairs per head."""

    max_padding: int  # About what the calls for one more group cost.
    max_size: int  # On a CPU, what keeps a group's scores in the cache.


CPU_GROUPING = Grouping(max_padding=3_000, max_size=40_000)
ACCELERATOR_GROUPING = Grouping(max_padding=2_000_000, max_size=2**40)


class _Move(torch.autograd.Function):
    """`index_select` for indices that read each row at most once where it matters.

    The gradient is then a second gather, which is faster than a scatter-add, and deterministic.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, source: Tensor, inverse: Tensor, unread: Tensor | None) -> Tensor:
        ctx.inverse, ctx.unread = inverse, unread
        return rows.index_select(0, source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        moved = gradient.index_select(0, ctx.inverse)
        return (moved if ctx.unread is None else moved.index_fill_(0, ctx.unread, 0)), None, None, None


class _Grids:
    """Converts between [tokens, hidden] and one [sequences, heads, longest, head size] grid per group."""

    def __init__(
        self, lengths: np.ndarray, groups: list[np.ndarray], heads: int, device: torch.device
    ) -> None:
        self._heads = heads
        self._shapes = [(len(group), heads, int(lengths[group].max(initial=1))) for group in groups]
        starts = starts_of(lengths)
        sources, is_real = [], []
        for group, shape in zip(groups, self._shapes, strict=True):
            positions = np.arange(shape[-1])
            real = positions < lengths[group, None, None]  # [sequences, 1, longest]
            # Padding repeats a real token. It is masked as a key, and discarded as a query.
            tokens = np.where(real, starts[group, None, None] + positions, 0)
            sources.append((tokens * heads + np.arange(heads)[:, None]).ravel())
            is_real.append(np.broadcast_to(real, shape).ravel())
        source, real = np.concatenate(sources), np.concatenate(is_real)
        slots = np.empty(real.sum(), dtype=np.int64)
        slots[source[real]] = np.flatnonzero(real)
        self._sizes = [len(indices) for indices in sources]
        self._source, self._slots = to_device(source, device), to_device(slots, device)
        self._padding = to_device(np.flatnonzero(~real), device)

    def spread(self, packed: Tensor) -> list[Tensor]:
        per_head = packed.reshape(len(self._slots), -1)
        slots = _Move.apply(per_head, self._source, self._slots, None).split(self._sizes)
        return [grid.view(*shape, -1) for grid, shape in zip(slots, self._shapes, strict=True)]

    def pack(self, grids: list[Tensor]) -> Tensor:
        slots = torch.cat([grid.flatten(0, 2) for grid in grids])
        per_head = _Move.apply(slots, self._slots, self._source, self._padding)
        return per_head.view(len(per_head) // self._heads, -1)


class Attention:
    """The attention call for one batch, planned once and used by every layer.

    `queries` are the ascending indices of the only tokens that need an output; by default, all do.
    """

    def __init__(
        self, lengths: np.ndarray, heads: int, device: torch.device, queries: np.ndarray | None = None
    ) -> None:
        self._query_rows = None if queries is None else to_device(queries, device)
        self._plan(lengths, lengths if queries is None else counts_per_run(queries, lengths), heads, device)

    def query_rows(self, states: Tensor) -> Tensor:
        """The rows of `states` that the layer computes an output for."""
        return states if self._query_rows is None else states.index_select(0, self._query_rows)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_rate: float) -> Tensor:
        """[queries, hidden], [tokens, hidden], [tokens, hidden] to [queries, hidden]."""
        raise NotImplementedError

    def _plan(self, lengths: np.ndarray, query_counts: np.ndarray, heads: int, device: torch.device) -> None:
        raise NotImplementedError


class FlashAttention(Attention):
    """One call of the variable-length flash kernel, with no padding at all. It needs a GPU and 16 bits."""

    def _plan(self, lengths: np.ndarray, query_counts: np.ndarray, heads: int, device: torch.device) -> None:
        self._heads, self._longest = heads, (int(query_counts.max()), int(lengths.max()))
        self._boundaries = [
            to_device(np.cumsum([0, *counts], dtype=np.int32), device) for counts in (query_counts, lengths)
        ]

    @torch.compiler.disable  # The longest lengths would become constants of the graph.
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_rate: float) -> Tensor:
        per_head = (packed.unflatten(1, (self._heads, -1)) for packed in (query, key, value))
        # PyTorch's public `varlen_attn` wraps this operator, but fixes its dropout at 0.
        context, *_ = torch.ops.aten._flash_attention_forward(
            *per_head,
            *self._boundaries,
            *self._longest,
            dropout_rate,
            is_causal=False,
            return_debug_mask=False,
        )
        return context.flatten(1)


class GroupedAttention(Attention):
    def _plan(self, lengths: np.ndarray, query_counts: np.ndarray, heads: int, device: torch.device) -> None:
        on_cpu = device.type == "cpu"
        groups = group_by_length(lengths, query_counts, CPU_GROUPING if on_cpu else ACCELERATOR_GROUPING)
        self._keys = _Grids(lengths, groups, heads, device)
        self._queries = self._keys if query_counts is lengths else _Grids(query_counts, groups, heads, device)
        self._masks = [_key_mask(lengths[group], device) for group in groups]

    @torch.compiler.disable  # Its groups differ from batch to batch.
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout_rate: float) -> Tensor:
        # PyTorch's fused CPU kernel has no dropout, and its fallback draws the slow kind.
        attend = _attend_stepwise if dropout_rate and query.device.type == "cpu" else _attend_fused
        groups = zip(
            self._queries.spread(query), self._keys.spread(key), self._keys.spread(value), self._masks,
            strict=True,
        )  # fmt: skip
        return self._queries.pack([attend(*group, dropout_rate) for group in groups])


def group_by_length(lengths: np.ndarray, query_counts: np.ndarray, limits: Grouping) -> list[np.ndarray]:
    """Partition the sequences into runs of similar length, longest first."""
    sizes = (lengths * query_counts.clip(1)).tolist()
    groups: list[list[int]] = []
    largest = padding = 0
    for sequence in np.argsort(-lengths, kind="stable").tolist():
        padding += largest - sizes[sequence]
        if not groups or padding > limits.max_padding or (len(groups[-1]) + 1) * largest > limits.max_size:
            groups.append([])
            largest, padding = sizes[sequence], 0
        groups[-1].append(sequence)
    return [np.array(group) for group in groups]


def _key_mask(lengths: np.ndarray, device: torch.device) -> Tensor | None:
    """[sequences, 1, 1, longest], to add to the scores; None for a group without padding."""
    real = np.arange(lengths.max()) < lengths[:, None, None, None]
    return None if real.all() else to_device(np.where(real, 0, -np.inf).astype(np.float32), device)


def _attend_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    mask = None if mask is None else mask.to(query.dtype)
    return scaled_dot_product_attention(query, key, value, mask, dropout_p=rate)


def _attend_stepwise(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rate: float) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT  # [sequences, heads, queries, keys]
    if mask is not None:
        scores += mask
    return dropout(scores.softmax(-1), rate) @ value
