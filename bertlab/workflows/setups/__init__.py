"""For each kind of input, the way from settings to a network with its data. All later steps are shared."""

from pathlib import Path
from typing import Any, Protocol

from bertlab.models.stored import StoredModel
from bertlab.settings import EvalSettings, TrainSettings
from bertlab.tasks import AnyTask, MaskedLM, Speech, TextTask
from bertlab.training.precision import Precision
from bertlab.training.world import World
from bertlab.workflows.setups import masked, speech, text
from bertlab.workflows.setups.job import Examination, Job


class Setup(Protocol):
    COMMAND: str  # The one that trains these tasks.

    def for_training(self, task: Any, settings: TrainSettings, world: World, precision: Precision) -> Job: ...

    def for_scoring(self, task: Any, stored: StoredModel, settings: EvalSettings) -> Examination: ...

    def write_synthetic(self, task: Any, settings: TrainSettings, count: int, folder: Path) -> Path:
        """A data file of `count` random examples, each as long as the settings allow."""


_SETUPS: dict[type, Setup] = {TextTask: text, MaskedLM: masked, Speech: speech}


def setup_of(task: AnyTask) -> Setup:
    return next(setup for family, setup in _SETUPS.items() if isinstance(task, family))
