"""The packed batch: the real tokens of all inputs end to end, and index arrays whose shapes repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

if TYPE_CHECKING:
    import torch
    from torch import Tensor

T = TypeVar("T")

_BUCKETS_PER_DOUBLING = 16
_ALIGNMENT = 2  # In elements. Compiled kernels expect each tensor to start at a multiple of 16 bytes.


def bucket(count: int, finest: int = 16) -> int:
    """`count`, rounded up to a multiple of `finest` or, if that is coarser, by a sixteenth at most."""
    step = max(finest, 2 ** int(count).bit_length() // (2 * _BUCKETS_PER_DOUBLING))
    return max(1, -(-int(count) // step)) * step


def filled(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), filler, values.dtype)])


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The copy joins a GPU's queue. From memory that is not pinned, it would wait for that to drain."""
    import torch

    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _Place(NamedTuple):
    start: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Bundle(Generic[T]):
    """Nested frozen dataclasses and tuples, with all their arrays in one buffer.

    Work that is recorded for one bundle can be replayed for any other with an equal `layout`.
    """

    buffer: Tensor  # int64
    layout: Any  # The contents, with the place of each array instead of its values.

    @classmethod
    def of(cls, contents: T) -> Self:
        import torch

        parts: list[np.ndarray] = []

        def place(array: np.ndarray) -> _Place:
            start = sum(map(len, parts))
            parts.extend([array.ravel(), np.zeros(-array.size % _ALIGNMENT, np.int64)])
            return _Place(start, array.shape)

        layout = _replaced(contents, np.ndarray, place)
        return cls(torch.from_numpy(np.concatenate(parts, dtype=np.int64)), layout)

    def to(self, device: torch.device) -> Self:
        return replace(self, buffer=to_device(self.buffer, device))

    def contents(self) -> T:
        """With a view of the buffer for each array."""

        def view(place: _Place) -> Tensor:
            return self.buffer.narrow(0, place.start, prod(place.shape)).view(place.shape)

        return _replaced(self.layout, _Place, view)


def _replaced(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, tuple):
        return tuple(_replaced(branch, kind, change) for branch in tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return type(tree)(*(_replaced(branch, kind, change) for branch in vars(tree).values()))
    return tree


# Works out on the host all that one network needs to know of a batch. Equal planners make equal plans.
Planner = Callable[["PackedBatch"], Bundle[Any]]


def _host() -> torch.device:
    import torch

    return torch.device("cpu")


@dataclass(frozen=True)
class PackedBatch:
    """Its arrays stay on the host, so that nothing about it is ever read back from a device."""

    host_tokens: np.ndarray  # [2, tokens]: the input ids and type ids
    segment_lengths: np.ndarray  # [sequences, 2]
    predicted: np.ndarray | None = None  # For a masked LM: the ascending indices of the tokens to predict
    device: torch.device = field(default_factory=_host)
    plans: Mapping[Planner, Bundle[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Pack rows that have the fields of `Tokens`."""
        input_ids, type_ids, segment_lengths = (
            np.concatenate([row[field] for row in rows], dtype=np.int64)
            for field in ("input_ids", "type_ids", "segment_lengths")
        )
        return cls(np.stack([input_ids, type_ids]), segment_lengths.reshape(-1, 2))

    @cached_property
    def input_ids(self) -> Tensor:
        return to_device(self.host_tokens[0], self.device)

    @cached_property
    def type_ids(self) -> Tensor:
        return to_device(self.host_tokens[1], self.device)

    @cached_property
    def position_ids(self) -> Tensor:
        """From 0 in each sequence."""
        return to_device(positions_in(self.lengths), self.device)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.segment_lengths.sum(1)

    @property
    def token_count(self) -> int:
        return self.host_tokens.shape[1]

    def planned(self, planners: Iterable[Planner]) -> Self:
        return replace(self, plans={planner: planner(self) for planner in set(planners)})

    def plan(self, planner: Planner) -> Bundle[Any]:
        """The one that the loader made, or else a new one."""
        return self.plans.get(planner) or planner(self).to(self.device)

    def to(self, device: torch.device) -> Self:
        return replace(self, device=device, plans={key: plan.to(device) for key, plan in self.plans.items()})


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of one forward pass."""

    inputs: PackedBatch
    targets: Tensor  # [rows, ...], or [tokens]
    sequences_per_row: np.ndarray  # [rows]; more than 1 for the options of a question

    def __len__(self) -> int:
        return len(self.sequences_per_row)

    @property
    def token_count(self) -> int:
        return self.inputs.token_count

    def planned(self, planners: Iterable[Planner]) -> Self:
        return replace(self, inputs=self.inputs.planned(planners))

    def to(self, device: torch.device) -> Self:
        return replace(self, inputs=self.inputs.to(device), targets=to_device(self.targets, device))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths are laid end to end."""
    return np.cumsum(lengths) - lengths


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Each item's place within its own run."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def counts_per_run(indices: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How many of the ascending `indices` fall into each run."""
    return np.diff(np.searchsorted(indices, np.cumsum(lengths)), prepend=0)


def pad(packed: Tensor, lengths: np.ndarray, value: float, width: int = 0) -> Tensor:
    """[sum of lengths, ...] to [runs, the longest or `width`, ...]."""
    width = max(width, int(lengths.max()))
    padded = packed.new_full((len(lengths) * width, *packed.shape[1:]), value)
    return padded.index_copy_(0, _real_slots(lengths, width, packed.device), packed).unflatten(0, (-1, width))


def unpad(padded: Tensor, lengths: np.ndarray) -> Tensor:
    """The inverse of `pad`."""
    return padded.flatten(0, 1).index_select(0, _real_slots(lengths, padded.shape[1], padded.device))


def _real_slots(lengths: np.ndarray, width: int, device: torch.device) -> Tensor:
    return to_device(np.flatnonzero(np.arange(width) < lengths[:, None]), device)
