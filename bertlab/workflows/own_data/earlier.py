"""What a run that training starts from already knows: its classes, and where their texts lie."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bertlab.config.settings import TrainSettings
from bertlab.interop.load import with_converted_weights
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.io.stored import StoredModel
from bertlab.runs.scores import first_few
from bertlab.tasks.abstention import Familiar
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.sequence.base import LabelledTask, SequenceTask

_MOST_STAND_INS = 200  # For one group.


def starting_model(settings: TrainSettings) -> StoredModel | None:
    location = with_converted_weights(settings.model).pretrained
    return StoredModel.open(location) if location else None


@dataclass(frozen=True)
class Earlier:
    labels: Sequence[str]  # Those that should stay: none if the user lists the task's.
    familiar: Familiar | None  # None if it has none, or if this network's states would be others.

    @classmethod
    def of(cls, task: SequenceTask, settings: TrainSettings) -> Self | None:
        """None unless bertlab trained the starting model on a task of this family."""
        stored, model = starting_model(settings), settings.model
        if not (stored and stored.recipe and stored.recipe.task["_target_"] == task.as_node()["_target_"]):
            return None
        has_its_states = model.packed and architecture_of(stored.config) and not model.sizes
        labels = stored.labels if isinstance(task, LabelledTask) and not task.labels else []
        return cls(labels, Calibration.of(stored).familiar if has_its_states else None)

    def passed_on(self, task: SequenceTask) -> SequenceTask:
        """A class can stay without rows only if made-up ones can stand in for them."""
        return task.but(earlier_labels=self.labels) if self.labels and self.familiar else task

    def stand_ins(self, task: SequenceTask, targets: np.ndarray) -> dict[str, np.ndarray]:
        """By group, unless train has half as many rows of each class as there were."""
        if (familiar := self.familiar) is None:
            return {}
        rng, present = (
            np.random.default_rng(0),
            {name: int(rows.sum()) for name, rows in task.groups(targets).items()},
        )
        sizes = {name: min(size, _MOST_STAND_INS) for name, size in familiar.sizes.items()}
        if not task.head.labels:  # Scores do not tell whether the earlier texts are among these.
            return {name: familiar.draw(name, size, rng) for name, size in sizes.items()}
        names = {old: name for old in sizes if (name := task.head.find_label(old))}
        if all(2 * present[name] >= sizes[old] for old, name in names.items()):
            return {}
        missing = {old: count for old, name in names.items() if (count := sizes[old] - present[name]) > 0}
        return {names[old]: familiar.draw(old, count, rng) for old, count in missing.items()}

    def warnings(self, task: SequenceTask) -> list[str]:
        lost = [name for name in self.labels if task.head.find_label(name) is None]
        if not lost:
            return []
        return [
            f"This model lacks the starting model's {first_few(lost, 5)}, of which train has no rows. To "
            "keep them, add their rows. To drop them without this warning, list task.labels."
        ]
