"""What follows from the user's own data: the encoder, the head, the length, and how it is scored."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertlab.config.settings import LoraSettings, TrainSettings
from bertlab.data.holdout import FEW_ROWS, Split
from bertlab.errors import UserError, counted
from bertlab.interop.load import open_model
from bertlab.models.mean_layer import has_mean_layer
from bertlab.reports.recording import Recording
from bertlab.runs.folder import RunFolder
from bertlab.runs.scores import first_few
from bertlab.tasks.abstention import Familiar
from bertlab.tasks.base import Task
from bertlab.tasks.registry import create_task
from bertlab.tasks.sequence.base import SequenceTask
from bertlab.training.criterion import Scores
from bertlab.training.evaluation import Evaluator
from bertlab.training.loop import Training
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import TrainingSetup
from bertlab.workflows.own_data.baselines import beats_chance, below_baselines, score_baselines
from bertlab.workflows.own_data.earlier import Earlier
from bertlab.workflows.own_data.folds import Folds, OutOfFold, cross_validate, origin_of
from bertlab.workflows.own_data.frozen import MOST_ROWS
from bertlab.workflows.own_data.start import (
    Start,
    frozen_encoders,
    outputs_and_states,
    set_head,
)

log = logging.getLogger(__name__)

# The updates that a run should have at least, and the epochs that it may take for them.
_FROM_A_FITTED_HEAD, _FROM_A_RANDOM_HEAD = (40, 10), (300, 30)
_USUAL_EPOCHS, _EPOCHS_FOR_MANY_ROWS = 4, 3
# For few rows: tokens through a layer in training, without the folds. With them, two minutes on two cores.
_TOKEN_LAYERS = 330_000
_FAMILIAR_ROWS = 4000  # For a student, which pays a pass over them.


def with_length(setup: TrainingSetup) -> TrainingSetup:
    """For epochs=auto."""
    settings, rows = setup.settings, len(setup.rows)
    if settings.epochs != "auto":
        return setup
    updates, most = _FROM_A_FITTED_HEAD if settings.fit_head else _FROM_A_RANDOM_HEAD
    usual = _USUAL_EPOCHS if rows <= MOST_ROWS else _EPOCHS_FOR_MANY_ROWS
    epochs: float = max(usual, min(most, math.ceil(updates / math.ceil(rows / settings.batch_size))))
    if settings.fit_head and rows <= FEW_ROWS:
        model = setup.network.model
        work = setup.train.rows.lengths.sum() * (
            model.config.num_hidden_layers - has_mean_layer(model.config)
        )
        epochs = max(1, min(epochs, round(float(_TOKEN_LAYERS / work), 1)))
        if settings.freeze_layers is None and settings.model.pretrained:
            settings = settings.but(freeze_layers=0)  # So few words would move, for a quarter of the time.
    if settings.validate_every is None and not settings.patience and len(setup.scored[0].rows) > 2 * rows:
        settings = settings.but(validate_every=len(setup.scored[0].rows) // settings.batch_size + 1)
    return replace(setup, settings=settings.but(epochs=epochs))


@dataclass(frozen=True)
class Recipe:
    """For `fit_head=true`. Choosing one fits the head and the baselines, and trains the folds."""

    setup: TrainingSetup
    start: Start
    baselines: dict[str, Any]
    out_of_fold: OutOfFold | None

    @classmethod
    def choose(
        cls,
        task: Task,
        settings: TrainSettings,
        seen: np.ndarray,
        run: RunFolder,
        world: World,
        precision: Precision,
    ) -> Self:
        if not isinstance(task, SequenceTask):
            raise UserError(f"fit_head=true is for classes, labels or scores, and task={task.name} has none.")
        earlier = Earlier.of(task, settings)
        frozen, baseline = frozen_encoders(
            earlier.passed_on(task) if earlier else task, settings, seen, world, precision
        )
        start, setup = Start.of(frozen, earlier), with_length(frozen.setup)
        may_choose = settings.epochs == "auto" and not (settings.max_steps or settings.time_budget)
        if start.lacks_classes and settings.freeze_layers is None:
            log.info(
                "Made-up vectors stand in for the earlier rows of %s.", first_few(list(start.stand_ins), 5)
            )
            setup = _without_fine_tuning(setup, may_choose)  # They hold for these very layers.
        folds = Folds.of(frozen.train, setup)
        # A resumed run's config names the chosen encoder, which for pairs is not that of the baseline.
        known = world.on_first(
            lambda: settings.resume and run.status() and run.read_results().get("baselines")
        )
        baselines = known or world.on_first(lambda: score_baselines(baseline, folds))
        found = None
        if folds is not None:
            setup = replace(setup, settings=setup.settings.but(select="last"))
            found = OutOfFold.read(run) if settings.resume else None
        if folds is not None and (found is None or found.origin != origin_of(setup)):
            found, untuned = cross_validate(start, setup, folds, run, world, precision)
            if may_choose and not start.lacks_classes and not _is_better(found.outputs, untuned, setup):
                log.info("Fine-tuning made the folds no better, so the layers stay as they are.")
                setup = _without_fine_tuning(setup, may_choose)
                found, _ = cross_validate(start, setup, folds, run, world, precision)
        set_head(setup.network, world.on_first(start.head))
        return cls(setup.with_weights_to_train(), start, baselines, found)

    def __str__(self) -> str:
        settings, model = self.setup.settings, self.setup.network.model
        head = "its own head" if self.start.keeps_head else "a head fitted on its frozen vectors"
        length = (
            f"{settings.max_steps:,} updates"
            if settings.max_steps
            else f"{settings.epochs:g} epoch{'s' * (settings.epochs != 1)}"
        )
        tuning = f"{settings.time_budget or length} at lr={settings.lr:g}"
        if settings.freeze_layers == model.config.num_hidden_layers:
            tuning = "no update of its layers"
        folds = f"; dev is scored in {settings.data.out_of_fold} folds" if self.out_of_fold else ""
        rows = counted(self.setup.train.example_count, "row")
        name = Path(settings.model.label).name
        return f"{name}, {head}, then {tuning}, on {'all ' * bool(folds)}{rows}{folds}"

    def begin(self, training: Training, record: Recording) -> None:
        log.info("Recipe: %s.", self)
        record.results |= {"recipe": str(self), "baselines": self.baselines}
        if (found := self.out_of_fold) is not None:
            record.world.on_first(lambda: found.write(record.run))
            record.results["out_of_fold"] = self.setup.settings.data.out_of_fold
            training.evaluator = found.evaluator(training.evaluator, self.setup.scored[0].rows)
            training.settings = training.settings.but(validate_every=2**62)  # Only at the end.

    def familiar(self, evaluator: Evaluator) -> tuple[Familiar | None, np.ndarray | None]:
        """Of the trained network, with the familiarity of each row of the selecting split."""
        network = self.setup.network
        _, states = outputs_and_states(evaluator, network, self.start.frozen.train.rows)
        if (familiar := self.start.familiar(states)) is None:
            return None, None
        if self.out_of_fold:
            held_out = self.out_of_fold.familiarity
        else:
            held_out = familiar.familiarity(
                outputs_and_states(evaluator, network, self.setup.scored[0].rows)[1]
            )
        return familiar.calibrated(
            held_out, self.start.earlier.familiar if self.start.earlier else None
        ), held_out

    def conclude(self, scores: Scores, results: dict[str, Any]) -> None:
        if self.start.earlier:
            results["warnings"] += self.start.earlier.warnings(self.start.frozen.task)
        results["learned"] = beats_chance(scores.predictions)
        if results["learned"] is False:
            results["warnings"].insert(
                0,
                f"This run did not learn, or too few {self.setup.scored[0].name} rows show it: shuffled "
                "labels fit its predictions as well. Check the text and label columns, and add rows.",
            )
        elif self.start.lacks_classes and self.setup.settings.data.dev is None:
            results["warnings"].append(
                f"Train has few or no rows of {first_few(list(self.start.stand_ins), 5)}, so a part of it "
                "cannot show how well these are kept. Score the model on a file with all classes."
            )
        elif not self.start.lacks_classes:  # Else the baselines have fewer classes to confuse.
            results["warnings"][:0] = below_baselines(results)


def familiar_to_student(
    setup: TrainingSetup, evaluator: Evaluator
) -> tuple[Familiar | None, np.ndarray | None]:
    """As `Recipe.familiar`, if its teacher abstains on strange texts. Its own answers stand in for labels."""
    task, teacher, train = create_task(setup.settings.task), setup.settings.distill.teacher, setup.train
    is_taught_to = teacher and "familiar" in open_model(teacher).calibration
    if not (is_taught_to and isinstance(task, SequenceTask) and isinstance(train, Split)):
        return None, None
    # Copies of one text would have its vector as their mean.
    is_first = np.isin(np.arange(train.example_count), np.unique(train.texts, return_index=True)[1])
    logits, states = outputs_and_states(
        evaluator, setup.network, train.subset(is_first, "train").sample(_FAMILIAR_ROWS)
    )
    by_class = {name: logits.argmax(1) == number for number, name in enumerate(task.head.labels)}
    groups = by_class or task.groups(logits[:, 0])
    if (familiar := Familiar.of({name: states[rows] for name, rows in groups.items()})) is None:
        return None, None
    held_out = familiar.familiarity(outputs_and_states(evaluator, setup.network, setup.scored[0].rows)[1])
    return familiar.calibrated(held_out, None), held_out


def _is_better(outputs: np.ndarray, others: np.ndarray, setup: TrainingSetup) -> bool:
    task, dev = setup.criterion.task, setup.scored[0]
    own, theirs = (
        task.scored(dev.rows, list(one), dev.name).metrics[task.objective.name] for one in (outputs, others)
    )
    if own is None or theirs is None:
        return theirs is None
    return own > theirs if task.objective.maximize else own < theirs


def _without_fine_tuning(setup: TrainingSetup, may_shorten: bool) -> TrainingSetup:
    settings = setup.settings.but(
        freeze_layers=setup.network.model.config.num_hidden_layers, lora=LoraSettings()
    )
    return replace(setup, settings=settings.but(max_steps=1) if may_shorten else settings)
