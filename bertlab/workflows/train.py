"""From settings to a trained model, its predictions and its results."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bertlab.config.secrets import without_secrets
from bertlab.config.settings import TrainSettings
from bertlab.data.holdout import NO_HASHES
from bertlab.distill.agreement import Agreement
from bertlab.distill.augment import with_augmentation
from bertlab.distill.separation import search_sep_layers
from bertlab.distill.student import set_up_student
from bertlab.distill.timing import measured_speedup
from bertlab.errors import UserError
from bertlab.models.io.repository import write_checksums
from bertlab.reports.model_card import write_training_card
from bertlab.reports.recording import Recording, finished_run, recording
from bertlab.runs.folder import RunFolder
from bertlab.tasks import TextTask
from bertlab.tasks.base import Task
from bertlab.tasks.registry import create_task
from bertlab.tasks.sequence.base import SequenceTask
from bertlab.training.criterion import Scores
from bertlab.training.evaluation import Evaluator
from bertlab.training.loop import Training
from bertlab.training.runtime import sharding
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import TrainingSetup
from bertlab.workflows.extension import Extension
from bertlab.workflows.history import History, Origin, refuse_changed_data, seen_by
from bertlab.workflows.own_data.recipe import Recipe, familiar_to_student, with_length
from bertlab.workflows.probes import Probes

log = logging.getLogger(__name__)


def train(settings: TrainSettings, world: World, command: str = "train") -> RunFolder:
    if extension := world.on_first(lambda: Extension.of(settings)):
        settings = extension.claiming(settings)
    elif run := finished_run(settings):
        world.on_first(lambda: refuse_changed_data(run, "start a new run with another out=FOLDER"))
        return run
    task = create_task(settings.task)
    if command != task.command:
        raise UserError(f"task={task.name} is trained by `bertlab {task.command}`.")
    with recording(settings, world, command, task.name, settings.model.label) as record:
        record.is_branch = bool(extension and extension.is_branch)
        precision = Precision.choose(_requested_precision(settings, record.run, world), world.device)
        is_own_family = settings.fit_head and task.foreign_source()  # Its head or its targets may be others.
        if settings.distill.requested or is_own_family:
            settings = settings.without_recipe()
        settings = settings.but(precision=precision.key).with_selection()
        if settings.distill.sep_layers == "auto" and isinstance(task, TextTask):
            search_sep_layers(settings, record, precision, train)
        else:
            _train_and_score(*_set_up_apart(task, settings, record, precision), record, precision, extension)
    return record.run


def _requested_precision(settings: TrainSettings, run: RunFolder, world: World) -> str:
    """A run goes on in the precision that it had, wherever the device has that."""
    if not (settings.resume and run.last_checkpoint.is_file()):
        return settings.precision
    # Older runs' configs have the request instead of its outcome. On a CPU, theirs made 32 bits of fp16.
    recorded = world.on_first(lambda: run.status() and run.read_results()["environment"].get("precision"))
    is_emulated = world.device.type == "cpu" and settings.precision in ("16", "fp16", "16-mixed")
    return recorded or ("32" if is_emulated else settings.precision)


def set_up(
    task: Task, settings: TrainSettings, world: World, precision: Precision, seen: np.ndarray = NO_HASHES
) -> TrainingSetup:
    """From a new head, or from a teacher's."""
    if settings.distill.requested:
        setup = set_up_student(task, settings, seen, world, precision, train)
        return with_augmentation(setup).with_weights_to_train()
    setup = task.set_up(settings.but(model=settings.model.settled()), seen)
    return with_length(setup).with_weights_to_train()


def _set_up_apart(
    task: Task, settings: TrainSettings, record: Recording, precision: Precision
) -> tuple[TrainingSetup, Recipe | None, History]:
    """With nothing held out of train that has trained the starting model or the teacher."""
    earlier = History.read(record.run) if settings.resume else None  # Those two may be gone by now.
    sources = () if earlier else dict.fromkeys([settings.model.pretrained, settings.distill.teacher])
    origins = [origin for source in sources if (origin := Origin.of(source))]
    seen, world = earlier.inherited if earlier else seen_by(origins), record.world
    recipe = Recipe.choose(task, settings, seen, record.run, world, precision) if settings.fit_head else None
    setup = recipe.setup if recipe else set_up(task, settings, world, precision, seen)
    record.results["model"] = setup.settings.model.label
    if settings.distill.requested and not (settings.data.train or settings.task.get("source")):  # No labels.
        return setup, recipe, History(seen)
    for origin in origins if settings.data.overlap == "avoid" else ():
        origin.check_held_out(setup.scored, task.name, " To go on all the same, add data.overlap=allow.")
    return setup, recipe, History.after(setup.train, settings.data, seen)


def _train_and_score(
    setup: TrainingSetup,
    recipe: Recipe | None,
    history: History,
    record: Recording,
    precision: Precision,
    extension: Extension | None,
) -> None:
    world, selecting, task = record.world, setup.scored[0], setup.criterion.task
    training = (extension.training if extension else Training)(setup, record.run, world, precision)
    learner, settings = training.learner, training.setup.settings
    if learner.progress.step:
        world.on_first(lambda: _check_example_count(record.run, setup.train.example_count))
    if settings.micro_batch_size == "auto":  # Saved as a number: another would change dropout on resume.
        settings = settings.but(micro_batch_size=training.micro_batch_size)
    record.results["environment"] |= asdict(training.fast_paths)
    record.steps = lambda: learner.progress.step
    for split in (setup.train, *setup.also_read, *setup.scored):
        record.add_split(split)

    def write_card(folder: Path, step: int, scores: Mapping[str, Any]) -> None:
        if world.is_first and folder.is_dir():
            write_training_card(
                folder, without_secrets(settings.model_dump(mode="json")), record.results, step, scores
            )

    def write_snapshot(folder: Path, weights: Mapping[str, Tensor]) -> None:
        setup.write_model(folder, weights)
        write_card(folder, learner.progress.step, {})

    with world.signals.deferred():
        record.begin(settings, precision)
        world.on_first(lambda: history.write(record.run))
        if recipe:
            recipe.begin(training, record)
        devices = f"{world.size} x {world.device.type}"
        log.info(
            "Training %s for %s at lr=%g on %s, in %s",
            settings.model.label,
            learner.horizon,
            learner.settings.lr,
            devices,
            record.run.path,
        )
        probes = Probes(training.store, record.loggers, write_snapshot, train)
        validation = training.fit(record.loggers, write_snapshot, probes)
        record.results |= probes.finish()

        progress = learner.progress
        candidates = {"best": progress.best(task.objective), "last": progress.validations[-1]}
        step = candidates[settings.select]["step"]
        weights = training.store.weights_at(step)
        world.on_first(lambda: setup.write_model(record.run.model, weights))
        world.on_first(lambda: setup.write_adapter(record.run.adapter, weights))
        if step != progress.step:
            sharding.load_weights(
                setup.network, {f"model.{name}": weight for name, weight in weights.items()}
            )
        scores = validation.scores_by_step.get(step) or training.evaluator.score(
            setup.network, selecting.rows, selecting.name
        )
        _calibrate_and_score(setup, recipe, training.evaluator, scores, record)
        write_card(record.run.model, step, record.results["metrics"])
        for past in progress.validations:  # A snapshot is written before its step is scored.
            write_card(record.run.snapshot(past["step"]), past["step"], {selecting.name: past["metrics"]})
    record.conclude(selecting.name, task, progress.examples, progress.tokens, progress.seconds)
    if recipe and world.is_first:
        recipe.conclude(scores, record.results)
    further, warnings = setup.review(record.results["objective"])
    if world.is_first and (teacher := further.get("distillation", {}).get("teacher")):
        further["distillation"]["speedup"] = measured_speedup(
            settings, record.run.path, teacher["name"], precision
        )
    record.results["warnings"] += [*training.store.warnings, *warnings]
    record.results |= {
        "selection": {"select": settings.select, **candidates},
        "skipped_updates": progress.skipped_updates,
        **further,
    }


def _check_example_count(run: RunFolder, count: int) -> None:
    """Unchanged files give other examples where an earlier release misread them."""
    before = run.read_results().get("examples", {}).get("train", count) if run.status() else count
    if before != count:
        raise UserError(
            f"{run.path} began with {before:,} training examples, and its files now read as {count:,}. "
            "Start a new run, or finish this one with the release that began it."
        )


def _calibrate_and_score(
    setup: TrainingSetup, recipe: Recipe | None, evaluator: Evaluator, scores: Scores, record: Recording
) -> None:
    """What the selecting split calibrates goes with the model, and holds for the other splits."""
    selecting, *others = setup.scored
    task: Any = evaluator.task
    familiar, familiarity = recipe.familiar(evaluator) if recipe else familiar_to_student(setup, evaluator)
    if isinstance(task.task if isinstance(task, Agreement) else task, SequenceTask) and record.world.is_first:
        task.calibrate_abstention(scores, familiar, familiarity)
    record.add_scores(selecting.name, scores)
    if scores.calibration is not None:  # Only on the first process, which alone scores.
        scores.calibration.write(record.run.model)
        write_checksums(record.run.model)
        evaluator = replace(evaluator, task=task.calibrated(scores.calibration))
    setup.network.appends_state = familiar is not None
    for split in others:
        record.add_scores(split.name, evaluator.score(setup.network, split.rows, split.name))
