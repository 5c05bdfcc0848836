"""Attention on packed tokens that never crosses a sequence boundary.

Each kind is planned on the host from the lengths alone, as arrays that become tensors on the way to the
device. One plan serves every layer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from bertlab.data.batch import bucket, counts_per_run, filled, positions_in, starts_of
from bertlab.models.packed.kernels import dropout_mask, dropout_scale

Indices = Any  # An array while it is planned, and a tensor when it is used.

_USUAL_LONGEST = 512
# With dropout on a CPU, the scores of longer sequences are made in slices, and again for the gradient.
_MOST_KEYS_WITH_KEPT_SCORES, _RECOMPUTED_QUERIES = 1024, 256
_BLOCK = 64  # Queries that share their keys. Fewer would waste fewer scores, in less efficient products.


class Grouping(NamedTuple):
    """When to begin another group, in query-key pairs per head."""

    max_padding: int  # About what the calls for one more group cost.
    max_size: int  # On a CPU, what keeps a group's scores in the cache.
    repeats_shapes: bool = False  # oneDNN builds a kernel for each shape that it has not seen.


CPU_GROUPING = Grouping(max_padding=15_000, max_size=70_000, repeats_shapes=True)
ACCELERATOR_GROUPING = Grouping(max_padding=2_000_000, max_size=2**40)


class ScoreBias(NamedTuple):
    """What an architecture adds to its attention scores, such as a term for relative positions."""

    # From one group's queries and keys, [sequences, heads, width, size], and each key's position less each
    # query's, [sequences or 1, queries, keys], to [sequences or 1, heads, queries, keys].
    of: Callable[[Tensor, Tensor, Tensor], Tensor]
    scale: float | None = None  # Of the queries' products with the keys. By default, 1 / sqrt(size).


@dataclass(frozen=True)
class Attention:
    rows: Indices | None  # The ascending indices of the only tokens that need an output; None for all.
    window: int | None  # The greatest distance from a query to its keys; None for any.

    def query_rows(self, states: Tensor) -> Tensor:
        """The rows of `states` that the layer computes an output for."""
        return states if self.rows is None else states.index_select(0, self.rows)

    def varying_axes(self) -> list[tuple[Tensor, int]]:
        """Those that a compiled layer reads, and whose sizes differ from batch to batch."""
        return []

    def __call__(
        self, query: Tensor, key_value: Tensor | None, rate: float, bias: ScoreBias | None = None
    ) -> Tensor:
        """[rows, heads, size] and [tokens, 2, heads, size], or all as [tokens, 3, ...], to [rows, hidden].

        `rate` is that of dropout. Only `GroupedAttention` takes a `bias`.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class AttentionPlanner:
    """It holds no weights, so the loader's workers can run it."""

    heads: int
    grouping: Grouping | None  # None for flash attention.

    def __call__(self, lengths: np.ndarray, rows: np.ndarray | None) -> Attention:
        return plan_attention(lengths, rows, self.heads, self.grouping)


def plan_attention(
    lengths: np.ndarray, rows: np.ndarray | None, heads: int, grouping: Grouping | None
) -> Attention:
    """Without a `grouping`, for the flash kernel."""
    query_counts = lengths if rows is None else counts_per_run(rows, lengths)
    if grouping is None:
        return FlashAttention.plan(lengths, rows, query_counts)
    return GroupedAttention.plan(lengths, rows, query_counts, heads, grouping)


@dataclass(frozen=True)
class FlashAttention(Attention):
    """One call of the variable-length flash kernel, with no padding at all. It needs a GPU and 16 bits."""

    boundaries: Indices  # [2, sequences + 1], of the queries and of the keys
    longest: int  # A bound, since the true length would be a constant that differs from batch to batch.

    @classmethod
    def plan(cls, lengths: np.ndarray, rows: np.ndarray | None, query_counts: np.ndarray) -> Self:
        sequences = bucket(len(lengths) - 1, 8) + 1  # The last is the filler, and batch sizes are round.
        counts = np.stack([filled(query_counts, sequences), filled(lengths, sequences)])
        longest = max(_USUAL_LONGEST, 2 ** int(counts.max() - 1).bit_length())
        return cls(rows, None, np.pad(counts.cumsum(1), [(0, 0), (1, 0)]), longest)

    def varying_axes(self) -> list[tuple[Tensor, int]]:
        return [(self.boundaries, 1)]

    def __call__(
        self, query: Tensor, key_value: Tensor | None, rate: float, bias: ScoreBias | None = None
    ) -> Tensor:
        assert bias is None
        parts = query.unbind(1) if key_value is None else (query, *key_value.unbind(1))
        query_ends, key_ends = self.boundaries.int()
        window = {"window_size_left": self.window, "window_size_right": self.window}
        # PyTorch's public `varlen_attn` wraps this operator, but fixes its dropout at 0.
        context, *_ = torch.ops.aten._flash_attention_forward(
            *parts, query_ends, key_ends, self.longest, self.longest, rate, False, False, **window
        )
        return context.flatten(1)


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


@dataclass(frozen=True)
class _Grids:
    """From [tokens, parts, heads, size] to a [sequences, heads, width, size] grid per part and group.

    Its indices count vectors of one head, so that a single gather leaves every grid contiguous.
    """

    shapes: tuple[tuple[int, int, int], ...]  # Of the groups.
    parts: int
    sources: Indices  # [slots]: the vector in each slot. Padding repeats a real one.
    slots: Indices  # [vectors]: the slot of each vector
    padding: Indices  # The slots that hold no vector of their own.

    @classmethod
    def plan(cls, lengths: np.ndarray, groups: list[np.ndarray], heads: int, is_round: bool) -> Self:
        shapes = tuple(
            (len(group), heads, _width(lengths[group].max(initial=1), is_round)) for group in groups
        )
        starts, sources, is_real = starts_of(lengths), [], []
        for group, shape in zip(groups, shapes, strict=True):
            positions = np.arange(shape[-1])
            real = positions < lengths[group, None, None]  # [sequences, 1, width]
            tokens = np.where(real, starts[group, None, None] + positions, 0)
            sources.append((tokens * heads + np.arange(heads)[:, None]).ravel())
            is_real.append(np.broadcast_to(real, shape).ravel())
        source, real = np.concatenate(sources), np.concatenate(is_real)
        slots = np.empty(lengths.sum() * heads, dtype=np.int64)
        slots[source[real]] = np.flatnonzero(real)
        return cls(shapes, 1, source, slots, np.flatnonzero(~real))

    def repeated(self, parts: int) -> Self:
        """For tokens that have several parts side by side, such as a key and a value."""
        heads, part = self.shapes[0][1], np.arange(parts)[:, None]
        sources = self.sources + (self.sources // heads * (parts - 1) + part) * heads
        slots = self.slots.reshape(-1, 1, heads) + part * len(self.sources)
        return replace(
            self, parts=parts, sources=sources.ravel(), slots=slots.ravel(), padding=self.padding[:0]
        )

    def spread(self, packed: Tensor) -> list[list[Tensor]]:
        """For each part, each group's grid."""
        shapes, count = self.shapes * self.parts, len(self.shapes)
        slots = _Move.apply(packed.flatten(0, -2), self.sources, self.slots, None).split(
            list(map(prod, shapes))
        )
        grids = [grid.view(*shape, -1) for grid, shape in zip(slots, shapes, strict=True)]
        return [grids[start : start + count] for start in range(0, len(grids), count)]

    def pack(self, grids: list[Tensor]) -> Tensor:
        slots = torch.cat([grid.flatten(0, 2) for grid in grids])
        vectors = _Move.apply(slots, self.slots, self.sources, self.padding)
        return vectors.view(len(vectors) // self.shapes[0][1], -1)


@dataclass(frozen=True)
class GroupedAttention(Attention):
    """Sequences of similar length form a group, which is padded for the two attention products alone."""

    queries: _Grids
    keys_and_values: _Grids  # Unless there are `rows`, the queries too.
    is_key: tuple[Indices, ...]  # For each group, [sequences, 1, 1, width].
    query_positions: tuple[Indices, ...]  # For each group, [sequences or 1, the queries' width, 1].

    @classmethod
    def plan(
        cls,
        lengths: np.ndarray,
        rows: np.ndarray | None,
        query_counts: np.ndarray,
        heads: int,
        limits: Grouping,
    ) -> Self:
        groups = group_by_length(lengths, query_counts, limits)
        keys = _Grids.plan(lengths, groups, heads, limits.repeats_shapes)
        queries = keys if rows is None else _Grids.plan(query_counts, groups, heads, limits.repeats_shapes)
        is_key = tuple(
            np.arange(width) < lengths[group, None, None, None]
            for group, (*_, width) in zip(groups, keys.shapes, strict=True)
        )
        positions = tuple(np.arange(width)[None, :, None] for *_, width in queries.shapes)
        if rows is not None:
            # A slot without a query takes its sequence's first position.
            own = np.append(positions_in(lengths)[rows], 0)
            firsts, counts = starts_of(query_counts)[:, None, None], query_counts[:, None, None]
            positions = tuple(
                own[np.where(slots < counts[group], firsts[group] + slots, -1)]
                for group, slots in zip(groups, positions, strict=True)
            )
        return cls(rows, None, queries, keys.repeated(3 if rows is None else 2), is_key, positions)

    @property
    def longest(self) -> int:
        """The widest grid. Filler queries can make theirs wider than the keys'."""
        return max(width for *_, width in (*self.keys_and_values.shapes, *self.queries.shapes))

    @torch.compiler.disable  # Its groups differ from batch to batch.
    def __call__(
        self, query: Tensor, key_value: Tensor | None, rate: float, bias: ScoreBias | None = None
    ) -> Tensor:
        if key_value is None:
            parts = self.keys_and_values.spread(query)
        else:
            parts = self.queries.spread(query) + self.keys_and_values.spread(key_value)
        contexts = []
        for queries, keys, values, is_key, positions in zip(
            *parts, self.is_key, self.query_positions, strict=True
        ):
            mask = self._mask(is_key, query.dtype)
            if bias is not None:
                distances = torch.arange(keys.shape[2], device=keys.device) - positions
                mask = mask + bias.of(queries, keys, distances).to(mask.dtype)
            contexts.append(attend_padded(queries, keys, values, mask, rate, bias.scale if bias else None))
        return self.queries.pack(contexts)

    def _mask(self, is_key: Tensor, dtype: torch.dtype) -> Tensor:
        if self.window is None or is_key.shape[-1] <= self.window + 1:
            return is_key.to(dtype).log()
        places = torch.arange(is_key.shape[-1], device=is_key.device)
        is_near = (places[:, None] - places).abs() <= self.window
        # Padding asks all keys, or a row of it could be left with none, and its softmax with NaN.
        return (is_key * (is_near | (is_key.mT == 0))).to(dtype).log()


def group_by_length(lengths: np.ndarray, query_counts: np.ndarray, limits: Grouping) -> list[np.ndarray]:
    """Partition the sequences that are not empty into runs of similar length, longest first."""
    order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    sizes = (lengths * query_counts.clip(1))[order]
    groups = []
    while len(order):
        most = max(1, limits.max_size // sizes[0])
        count = int((np.cumsum(sizes[0] - sizes[:most]) <= limits.max_padding).cumprod().sum())
        count = 2 ** (count.bit_length() - 1) if limits.repeats_shapes else count
        groups.append(order[:count])
        order, sizes = order[count:], sizes[count:]
    return groups


def _width(longest: int, is_round: bool) -> int:
    return bucket(longest) if is_round and longest > 1 else int(longest)


def attend_padded(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float, scale: float | None = None
) -> Tensor:
    """On grids of [sequences, heads, width, size], with a `mask` to add to the scores."""
    if not (rate and query.is_cpu):
        return _attend_fused(query, key, value, mask, rate, scale)
    # PyTorch's fused CPU kernel has no dropout, and its fallback draws the slow kind.
    if key.shape[2] <= _MOST_KEYS_WITH_KEPT_SCORES:
        return _attend_stepwise(query, key, value, mask, rate, scale)
    masks = mask.expand(-1, -1, query.shape[2], -1).split(_RECOMPUTED_QUERIES, 2)
    contexts = [
        checkpoint(_attend_stepwise, queries, key, value, part, rate, scale, use_reentrant=False)
        for queries, part in zip(query.split(_RECOMPUTED_QUERIES, 2), masks, strict=True)
    ]
    return torch.cat(contexts, 2)


def _attend_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float, scale: float | None
) -> Tensor:
    return scaled_dot_product_attention(query, key, value, mask, dropout_p=rate, scale=scale)


class _StepwiseAttention(torch.autograd.Function):
    """One node for autograd. It scales the small operands, not the scores, and keeps no dropout mask."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, rate: float, scale: float | None
    ) -> Tensor:
        ctx.scale, ctx.dropout_scale = scale or query.shape[-1] ** -0.5, dropout_scale(rate)
        ctx.mask_shape = mask.shape
        scores = query @ key.mT  # [sequences, heads, queries, keys]
        torch.add(mask, scores, alpha=ctx.scale, out=scores)
        # In 16 bits, PyTorch's CPU softmax takes the last few elements of each short row one by one.
        weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32)).to(scores.dtype)
        kept = scores.copy_(dropout_mask(weights, rate)).mul_(weights)
        ctx.save_for_backward(query, key, value, weights, kept)
        return (kept @ value).mul_(ctx.dropout_scale)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights, kept = ctx.saved_tensors
        gradient = gradient * ctx.dropout_scale
        by_scores = (gradient @ value.mT).mul_(kept)
        by_scores.addcmul_(weights, by_scores.sum(-1, keepdim=True), value=-1)
        by_query, by_key = (by_scores @ key).mul_(ctx.scale), (by_scores.mT @ query).mul_(ctx.scale)
        by_mask = by_scores.sum_to_size(ctx.mask_shape) if ctx.needs_input_grad[3] else None
        return by_query, by_key, kept.mT @ gradient, by_mask, None, None


_attend_stepwise = _StepwiseAttention.apply


def plan_local_attention(
    lengths: np.ndarray, heads: int, grouping: Grouping | None, window: int
) -> Attention:
    """For all tokens: the flash kernel could not tell where a few chosen queries stand among their keys."""
    if grouping is not None and lengths.max() > _BLOCK + 2 * window:
        return BandedAttention.plan(lengths, window)
    return replace(plan_attention(lengths, None, heads, grouping), window=window)


@dataclass(frozen=True)
class BandedAttention(Attention):
    """The packed tokens are cut into blocks, wherever sequences end. Each block reads the keys around it."""

    window: int
    owners: Indices  # [window + whole blocks + window]: each token's sequence, and -1 beyond both ends

    @classmethod
    def plan(cls, lengths: np.ndarray, window: int) -> Self:
        owners = np.repeat(np.arange(len(lengths)), lengths)
        return cls(None, window, np.pad(owners, (window, -len(owners) % _BLOCK + window), constant_values=-1))

    @torch.compiler.disable  # Its number of blocks differs from batch to batch.
    def __call__(
        self, query: Tensor, key_value: Tensor | None, rate: float, bias: ScoreBias | None = None
    ) -> Tensor:
        assert bias is None
        count, window = len(query), self.window
        padded = pad(query, (0, 0, 0, 0, 0, 0, window, len(self.owners) - count - window))
        queries, keys, values = padded.unbind(1)
        own_block, reach = slice(window, window + _BLOCK), _BLOCK + 2 * window
        # Overlapping views, [blocks, heads, reach, size], so no key is copied.
        keys, values = (part.unfold(0, reach, _BLOCK).mT for part in (keys, values))
        queries = queries[window:].unfold(0, _BLOCK, _BLOCK).mT[: len(keys)]

        owners, places = self.owners.unfold(0, reach, _BLOCK), torch.arange(reach, device=query.device)
        is_near = (places[own_block, None] - places).abs() <= window
        is_key = is_near & (owners[:, None, own_block, None] == owners[:, None, None])
        context = attend_padded(queries, keys, values, is_key.to(query.dtype).log(), rate)
        return context.transpose(1, 2).flatten(0, 1)[:count].flatten(1)
