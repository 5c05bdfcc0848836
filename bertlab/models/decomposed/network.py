"""DeFormer: the two texts of an input pass the lower layers apart, and meet in the upper ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertlab.data.batch import (
    Bundle,
    PackedBatch,
    Planner,
    bucket,
    filled,
    positions_in,
    starts_of,
    to_device,
)
from bertlab.models.architectures.base import Architecture, HeadKind
from bertlab.models.decomposed.layout import Decomposition, Segment, SegmentStore
from bertlab.models.decomposed.matching import Pairs, compare, matching_of, set_matching
from bertlab.models.network import Output
from bertlab.models.packed.attention import Attention, Indices
from bertlab.models.packed.network import PackedNetwork
from bertlab.models.packed.plans import PackedPlanner, Plan, TokenIds


def segments_of(batch: PackedBatch) -> list[Segment]:
    """Both segments of every input, in order."""
    pieces = np.split(batch.host_tokens, np.cumsum(batch.segment_lengths)[:-1], axis=1)
    return [Segment("second" if n % 2 else "first", piece.tobytes()) for n, piece in enumerate(pieces)]


@dataclass(frozen=True)
class _Separation:
    """A plan's tokens are those of the distinct segments that are not stored."""

    attention: Attention
    sources: Indices  # [joined tokens]: each one's row among those tokens, followed by the stored ones.
    pairs: Pairs | None


@dataclass(frozen=True)
class DecomposedPlanner(PackedPlanner):
    layout: Decomposition
    special_ids: tuple[int, ...]

    def plan(self, batch: PackedBatch, stored: Sequence[Segment] = ()) -> Plan:
        segments, sizes = segments_of(batch), batch.segment_lengths.ravel()
        is_stored = set(stored).__contains__
        live = [segment for segment in dict.fromkeys(segments) if not is_stored(segment)]
        tokens, attention = self.lower(live)
        starts = [*starts_of(_lengths(live)), *len(tokens.ids) + starts_of(_lengths(stored))]
        start_of = dict(zip([*live, *stored], starts, strict=True))
        sources = np.repeat([start_of[segment] for segment in segments], sizes) + positions_in(sizes)
        pairs = None
        if self.layout.has_matching:
            # A CUDA graph needs one width for all batches, and on a GPU the padding costs next to nothing.
            is_flash = self.plan_attention.grouping is None
            widths = (self.layout.first_budget, self.layout.second_budget) if is_flash else (1, 1)
            pairs = Pairs.plan(batch, self.special_ids, widths)
        below = _Separation(attention, filled(sources, bucket(len(sources))), pairs)
        return replace(self.upper(batch, tokens), below=below)

    def lower(self, segments: Sequence[Segment]) -> tuple[TokenIds, Attention]:
        lengths = _lengths(segments)
        firsts = [self.layout.start_of(side) for side, _ in segments]
        tokens = np.concatenate([segment.array for segment in segments], axis=1)
        return TokenIds.of(tokens, np.repeat(firsts, lengths) + positions_in(lengths)), self.attention(
            lengths
        )


def _lengths(segments: Sequence[Segment]) -> np.ndarray:
    return np.array([segment.array.shape[1] for segment in segments], dtype=np.int64)


class DecomposedNetwork(PackedNetwork):
    def __init__(
        self,
        model: Any,
        head: HeadKind,
        reads_types: bool,
        architecture: Architecture,
        layout: Decomposition,
        special_ids: Sequence[int],
    ) -> None:
        super().__init__(model, head, reads_types, architecture)
        self.layout, self.special_ids = layout, tuple(special_ids)
        self.store: SegmentStore | None = None
        set_matching(model, layout.join)

    @property
    def planner(self) -> DecomposedPlanner:
        return DecomposedPlanner(**self._planning, layout=self.layout, special_ids=self.special_ids)

    @property
    def planners(self) -> list[Planner]:
        """With a store, a plan depends on what is found there."""
        return super().planners if self.store is None else []

    @property
    def word_vectors(self) -> Tensor:
        """[vocabulary, hidden]"""
        return self.model.get_input_embeddings().weight.detach()

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        if self.store is None:
            return super().forward(batch, keep_states)
        wanted = (one for one in segments_of(batch) if one.side == self.layout.cached and one.tokens)
        stored = self.store.read(list(dict.fromkeys(wanted)))
        plan = Bundle.of(self.planner.plan(batch, list(stored))).to(batch.device).contents()
        states = [to_device(values, batch.device) for values in stored.values()]
        return self._without_filler(self.compute(plan, keep_states, states), batch)

    def compute(self, plan: Plan, keep_states: Sequence[int], stored: Sequence[Tensor] = ()) -> list[Tensor]:
        states = self._separated(plan.tokens, plan.below.attention)
        states = torch.cat([states, *stored]).to(states.dtype) if stored else states
        states = states.index_select(0, plan.below.sources)
        if (pairs := plan.below.pairs) is not None:
            features = self._compared(states, pairs).flatten(0, 1).index_select(0, pairs.slots)
            states = matching_of(self.model)(states, features)
        return self._finish(states, self.layout.sep_layers, plan, keep_states)

    def encode(self, segments: Sequence[Segment]) -> Sequence[Tensor]:
        """Each segment's states after the separated layers."""
        lengths = _lengths(segments)
        states = self._separated(*Bundle.of(self.planner.lower(segments)).to(self.model.device).contents())
        return states[: lengths.sum()].split(lengths.tolist())

    def _compared(self, states: Tensor, pairs: Pairs) -> Tensor:
        """[pairs, both widths, features]"""
        first, second = (
            states.index_select(0, rows.flatten()).unflatten(0, rows.shape) for rows in pairs.rows
        )
        return compare(first, second, *pairs.ids)

    def _separated(self, tokens: TokenIds, attention: Attention) -> Tensor:
        states = self._embed(tokens)
        for number in range(self.layout.sep_layers):
            states = self._call(self.layers[number], states, attention)
        return states

    def flops(self, segment_lengths: np.ndarray, cached: bool = False) -> float:
        """With `cached`, the cached side's lower layers cost nothing."""
        lengths = segment_lengths.sum(1)
        upper = self._flops_from(self.layout.sep_layers, lengths, lengths)
        return self._lower_flops(segment_lengths, cached) + upper

    def forward_flops(self, batch: PackedBatch) -> float:
        """With a store, as if it had every segment of the cached side."""
        stored_side = self.layout.cached if self.store is not None else None
        live = np.array([one.array.shape[1] for one in set(segments_of(batch)) if one.side != stored_side])
        lower = self._layer_flops(range(self.layout.sep_layers), live, live)
        return lower + self._upper_flops(batch) + self._head_flops(batch)

    def _live_lengths(self, segment_lengths: np.ndarray) -> np.ndarray:
        return segment_lengths[:, int(self.layout.live == "second")]

    def _lower_flops(self, segment_lengths: np.ndarray, cached: bool) -> float:
        lengths = self._live_lengths(segment_lengths) if cached else segment_lengths
        return self._layer_flops(range(self.layout.sep_layers), lengths, lengths)

    def _upper_flops(self, batch: PackedBatch) -> float:
        return self._flops_from(self.layout.sep_layers, batch.lengths)
