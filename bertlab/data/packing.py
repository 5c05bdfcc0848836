"""The packed batch: the real tokens of all inputs end to end, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class PackedBatch:
    input_ids: Tensor  # [tokens]
    type_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens], from 0 in each sequence
    # These stay on the host, so that planning a forward pass never waits for the device.
    segment_lengths: np.ndarray  # [sequences, 2]
    host_tokens: np.ndarray  # [2, tokens]: the input ids and type ids
    predicted: np.ndarray | None = None  # For a masked LM: the ascending indices of the tokens to predict

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]]) -> Self:
        """Pack rows that have the fields of `Tokens`."""
        input_ids, type_ids, segment_lengths = (
            np.concatenate([row[field] for row in rows], dtype=np.int64)
            for field in ("input_ids", "type_ids", "segment_lengths")
        )
        return cls.from_arrays(np.stack([input_ids, type_ids]), segment_lengths.reshape(-1, 2))

    @classmethod
    def from_arrays(cls, tokens: np.ndarray, segment_lengths: np.ndarray, first_positions: Any = 0) -> Self:
        lengths = segment_lengths.sum(1)
        positions = np.arange(tokens.shape[1]) - np.repeat(starts_of(lengths) - first_positions, lengths)
        input_ids, type_ids = torch.from_numpy(tokens)
        return cls(input_ids, type_ids, torch.from_numpy(positions), segment_lengths, tokens)

    @property
    def lengths(self) -> np.ndarray:
        return self.segment_lengths.sum(1)

    @property
    def token_count(self) -> int:
        return len(self.input_ids)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            input_ids=to_device(self.input_ids, device),
            type_ids=to_device(self.type_ids, device),
            position_ids=to_device(self.position_ids, device),
        )


@dataclass(frozen=True)
class Batch:
    """The inputs and targets of one forward pass."""

    inputs: PackedBatch
    targets: Tensor  # [rows, ...]
    sequences_per_row: np.ndarray  # [rows]; more than 1 for the options of a question

    def __len__(self) -> int:
        return len(self.sequences_per_row)

    @property
    def token_count(self) -> int:
        return self.inputs.token_count

    def to(self, device: torch.device) -> Self:
        return replace(self, inputs=self.inputs.to(device), targets=to_device(self.targets, device))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths are laid end to end."""
    return np.cumsum(lengths) - lengths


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


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """The copy joins a GPU's queue. From memory that is not pinned, it would wait for that to drain."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _real_slots(lengths: np.ndarray, width: int, device: torch.device) -> Tensor:
    return to_device(np.flatnonzero(np.arange(width) < lengths[:, None]), device)
