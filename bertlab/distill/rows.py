"""What a student trains on: labelled rows and unlabelled ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from bertlab.data.batch import Batch, PackedBatch
from bertlab.data.sampler import Drawable, Rows, epoch_order


@dataclass(frozen=True)
class StudentBatch(Batch):
    labelled: Batch | None  # Its leading rows, which alone have true targets.

    def to(self, device: torch.device) -> Self:
        return replace(
            super().to(device), labelled=None if self.labelled is None else self.labelled.to(device)
        )


@dataclass(frozen=True)
class StudentRows:
    """The labelled rows, then the unlabelled ones. An epoch mixes them."""

    labelled: Drawable | None
    unlabelled: Drawable | None

    def __len__(self) -> int:
        return len(self.labelled or ()) + len(self.unlabelled or ())

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> "_Drawn":
        drawn, boundary = epoch_order(len(self), seed, epoch)[start:stop], len(self.labelled or ())
        rows = np.sort(drawn)
        own = [(self.labelled, rows[rows < boundary]), (self.unlabelled, rows[rows >= boundary] - boundary)]
        labelled, unlabelled = (
            part.take(some, seed, epoch) if part and len(some) else None for part, some in own
        )
        return _Drawn(labelled, unlabelled, np.searchsorted(rows, drawn))


@dataclass(frozen=True)
class _Drawn:
    labelled: Rows | None
    unlabelled: Rows | None
    places: np.ndarray  # Of each row in the epoch's order, among the two parts end to end.

    def __len__(self) -> int:
        return len(self.places)

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([part.lengths for part in (self.labelled, self.unlabelled) if part])[
            self.places
        ]

    def collate(self, indices: Sequence[int] | np.ndarray) -> StudentBatch:
        """The rows in ascending order, which puts the labelled ones first."""
        rows, boundary = np.sort(self.places[indices]), len(self.labelled or ())
        own = [(self.labelled, rows[rows < boundary]), (self.unlabelled, rows[rows >= boundary] - boundary)]
        parts = [part.collate(chosen) for part, chosen in own if part and len(chosen)]
        inputs = PackedBatch(
            np.concatenate([part.inputs.host_tokens for part in parts], axis=1),
            np.concatenate([part.inputs.segment_lengths for part in parts]),
        )
        return StudentBatch(
            inputs,
            torch.cat([part.targets for part in parts]),
            np.concatenate([part.sequences_per_row for part in parts]),
            labelled=parts[0] if rows[0] < boundary else None,
        )
