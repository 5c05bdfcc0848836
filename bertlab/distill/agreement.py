"""Scoring a student where there are no labels: by how far it agrees with its teacher."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from bertlab.data.features import Features
from bertlab.tasks.base import TextTask
from bertlab.tasks.calibration import Calibration
from bertlab.training.criterion import Objective, Scores

AGREEMENT = "agreement"


@dataclass
class Agreement:
    """A task whose unlabelled splits are scored against a teacher's predictions."""

    task: TextTask
    taught: dict[str, list[Any]] = field(default_factory=dict)  # The teacher's predictions, by split.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.task, name)

    @property
    def objective(self) -> Objective:
        return Objective(AGREEMENT)

    def calibrated(self, calibration: Calibration) -> Self:
        return replace(self, task=self.task.calibrated(calibration))

    def scored(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        scores = self.task.scored(rows, outputs, split)
        if (taught := self.taught.get(split)) is None or len(taught) != len(scores.predictions):
            return scores
        own = [line["prediction"] for line in scores.predictions]
        for line, answer in zip(scores.predictions, taught, strict=True):
            line["teacher"] = answer
        scores.metrics[AGREEMENT] = self.task.agreement(own, taught)
        return scores
