"""What a student trains on: labelled rows and unlabelled ones."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
import torch

from bertlab.data.batch import Batch, PackedBatch
from bertlab.data.sampler import Drawable, Rows, epoch_order

Part = TypeVar("Part", bound=Sized)


@dataclass(frozen=True)
class StudentBatch(Batch):
    labelled: Batch | None  # Its leading rows, which alone have true targets.

    def to(self, device: torch.device) -> Self:
        return replace(
            super().to(device), labelled=None if self.labelled is None else self.labelled.to(device)
        )


@dataclass(frozen=True)
class StudentRows:
    """Several parts end to end, which an epoch mixes."""

    parts: Sequence[Drawable]
    has_labels: bool  # In the first part. No other has any.

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> "_Drawn":
        drawn = epoch_order(len(self), seed, epoch)[start:stop]
        rows = np.sort(drawn)
        parts = [part.take(own, seed, epoch) for part, own in _by_part(self.parts, rows)]
        return _Drawn(
            parts, self.has_labels and any(rows[:1] < len(self.parts[0])), np.searchsorted(rows, drawn)
        )


@dataclass(frozen=True)
class _Drawn:
    parts: Sequence[Rows]
    has_labels: bool
    places: np.ndarray  # Of each row in the epoch's order, among the parts end to end.

    def __len__(self) -> int:
        return len(self.places)

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([part.lengths for part in self.parts])[self.places]

    def collate(self, indices: Sequence[int] | np.ndarray) -> StudentBatch:
        """The rows in ascending order, which puts the labelled ones first."""
        rows = np.sort(self.places[indices])
        parts = [part.collate(own) for part, own in _by_part(self.parts, rows)]
        inputs = PackedBatch(
            np.concatenate([part.inputs.host_tokens for part in parts], axis=1),
            np.concatenate([part.inputs.segment_lengths for part in parts]),
        )
        return StudentBatch(
            inputs,
            torch.cat([part.targets for part in parts]),
            np.concatenate([part.sequences_per_row for part in parts]),
            labelled=parts[0] if self.has_labels and rows[0] < len(self.parts[0]) else None,
        )


def _by_part(parts: Sequence[Part], rows: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
    """Each part that has any of these rows, with its own numbers for them."""
    for part in parts:
        if len(own := rows[(rows >= 0) & (rows < len(part))]):
            yield part, own
        rows = rows - len(part)
