"""DeFormer: the two texts of an input pass the lower layers apart, and meet in the upper ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from bertlab.data.packing import PackedBatch, to_device
from bertlab.data.tokenization import Side
from bertlab.models.families import Family, HeadKind
from bertlab.models.network import Output, PackedNetwork
from bertlab.settings import Settings


class Decomposition(Settings):
    """The input layout of a decomposed model. It is saved with the weights, which depend on it."""

    sep_layers: int
    cached: Side
    first_budget: int  # Text tokens, special tokens aside.
    second_budget: int
    second_position: int  # The position id at which the second segment starts.


class Segment(NamedTuple):
    """All that a segment's lower-layer states depend on, in a form that can be hashed."""

    side: Side
    tokens: bytes  # int64, [2, length]: input ids, then type ids

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.tokens, dtype=np.int64).reshape(2, -1)


class SegmentStore(Protocol):
    def read(self, segments: Sequence[Segment]) -> Mapping[Segment, Tensor]:
        """The states, [length, hidden], of those segments that are stored."""


def segments_of(batch: PackedBatch) -> list[Segment]:
    """Both segments of every input, in order."""
    pieces = np.split(batch.host_tokens, np.cumsum(batch.segment_lengths)[:-1], axis=1)
    return [Segment("second" if n % 2 else "first", piece.tobytes()) for n, piece in enumerate(pieces)]


class DecomposedNetwork(PackedNetwork):
    def __init__(
        self, model: Any, head: HeadKind, reads_types: bool, family: Family, layout: Decomposition
    ) -> None:
        super().__init__(model, head, reads_types, family)
        self.layout = layout
        self.store: SegmentStore | None = None

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        segments = [segment for segment in segments_of(batch) if segment.tokens]
        distinct = list(dict.fromkeys(segments))
        states = {}
        if self.store is not None:
            stored = self.store.read([segment for segment in distinct if segment.side == self.layout.cached])
            device, dtype = self.model.device, self.model.dtype
            states = {segment: to_device(values, device).to(dtype) for segment, values in stored.items()}
        missing = [segment for segment in distinct if segment not in states]
        states.update(zip(missing, self.encode(missing), strict=True))
        joined = torch.cat([states[segment] for segment in segments])
        return self._finish(joined, self.layout.sep_layers, batch, keep_states)

    def encode(self, segments: Sequence[Segment]) -> Sequence[Tensor]:
        """Each segment's states after the separated layers."""
        arrays = [segment.array for segment in segments]
        batch = PackedBatch.from_arrays(
            np.concatenate(arrays, axis=1),
            np.array([(array.shape[1], 0) for array in arrays]),
            np.array([self.layout.second_position if side == "second" else 0 for side, _ in segments]),
        )
        states = self._embed(batch.to(self.model.device))
        attend = self._attention(batch.lengths, states.device)
        for layer in list(self.layers)[: self.layout.sep_layers]:
            states = self._call(layer, states, attend)
        return states.split(batch.lengths.tolist())

    def flops(self, segment_lengths: np.ndarray, cached: bool = False) -> float:
        """With `cached`, the cached side's lower layers cost nothing."""
        live = segment_lengths[:, 1 if self.layout.cached == "first" else 0] if cached else segment_lengths
        separated = self.layout.sep_layers
        return separated * self._layer_flops(live, live) + self._flops_from(separated, segment_lengths.sum(1))

    def forward_flops(self, batch: PackedBatch) -> float:
        """With a store, as if it had every segment of the cached side."""
        stored_side = self.layout.cached if self.store is not None else None
        live = np.array([one.array.shape[1] for one in set(segments_of(batch)) if one.side != stored_side])
        separated = self.layout.sep_layers
        upper = self._flops_from(separated, batch.lengths) + self._head_flops(batch)
        return separated * self._layer_flops(live, live) + upper
