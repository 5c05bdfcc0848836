"""What a student trains on: labelled rows, unlabelled ones, and perhaps its teacher's logits for each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bertlab.data.batch import Batch, PackedBatch, to_device
from bertlab.data.sampler import Drawable, Rows, epoch_order


@dataclass(frozen=True)
class StudentBatch(Batch):
    labelled: Batch | None  # Its leading rows, which alone have true targets.
    teacher_logits: Tensor | None

    def to(self, device: torch.device) -> Self:
        return replace(
            super().to(device),
            labelled=None if self.labelled is None else self.labelled.to(device),
            teacher_logits=None if self.teacher_logits is None else to_device(self.teacher_logits, device),
        )


@dataclass(frozen=True)
class StudentRows:
    """The labelled rows, then the unlabelled ones. An epoch mixes them."""

    labelled: Drawable | None
    unlabelled: Drawable | None
    teacher_logits: Sequence[np.ndarray] | None = None  # For each row, its part of a batch's logits.

    def __len__(self) -> int:
        return len(self.labelled or ()) + len(self.unlabelled or ())

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> "_Drawn":
        drawn, boundary = epoch_order(len(self), seed, epoch)[start:stop], len(self.labelled or ())
        rows = np.sort(drawn)
        own = [(self.labelled, rows[rows < boundary]), (self.unlabelled, rows[rows >= boundary] - boundary)]
        labelled, unlabelled = (
            part.take(some, seed, epoch) if part and len(some) else None for part, some in own
        )
        known = None if self.teacher_logits is None else [self.teacher_logits[row] for row in rows]
        return _Drawn(labelled, unlabelled, known, np.searchsorted(rows, drawn))


@dataclass(frozen=True)
class _Drawn:
    labelled: Rows | None
    unlabelled: Rows | None
    teacher_logits: Sequence[np.ndarray] | None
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
        known = self.teacher_logits
        return StudentBatch(
            inputs,
            torch.cat([part.targets for part in parts]),
            np.concatenate([part.sequences_per_row for part in parts]),
            labelled=parts[0] if rows[0] < boundary else None,
            teacher_logits=None
            if known is None
            else torch.from_numpy(np.concatenate([known[n] for n in rows])),
        )
