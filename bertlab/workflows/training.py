"""From a network and its splits, to a trained model, its predictions and its results."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from bertlab.models.network import Network
from bertlab.models.stored import Recipe, model_files, save_model
from bertlab.reports.model_card import write_training_card
from bertlab.settings import TrainSettings
from bertlab.training import sharding
from bertlab.training.loop import Problem, Training
from bertlab.training.precision import Precision
from bertlab.training.task import Criterion
from bertlab.workflows.recording import NamedSplit, Recording

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trainee:
    network: Network
    criterion: Criterion
    tokenizer: Any
    recipe: Recipe
    inputs: Mapping[str, str] = field(default_factory=dict)  # Hashes of what it reads beside the splits.

    def write_model(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        save_model(folder, self.network.model, weights, self.tokenizer, self.recipe)


def train_and_score(
    trainee: Trainee,
    settings: TrainSettings,
    record: Recording,
    precision: Precision,
    train: NamedSplit,
    scored: Sequence[NamedSplit],
) -> None:
    """The first of `scored` is the split that selects the weights."""
    world, selecting = record.world, scored[0]
    inputs = {f"{split.name} data": split.digest for split in (train, selecting)} | dict(trainee.inputs)

    def write_card(folder: Path, step: int, scores: Mapping[str, Any]) -> None:
        if world.is_first and folder.is_dir():
            write_training_card(folder, settings.model_dump(mode="json"), record.results, step, scores)

    def write_snapshot(folder: Path, weights: Mapping[str, Tensor]) -> None:
        trainee.write_model(folder, weights)
        write_card(folder, record.steps(), {})

    problem = Problem(
        trainee.network,
        trainee.criterion,
        train.rows,
        selecting.name,
        selecting.rows,
        inputs,
        write_snapshot,
        model_files(trainee.network.model, trainee.tokenizer, trainee.recipe),
    )
    training = Training(problem, settings, record.run, world, precision)
    learner = training.learner
    if settings.micro_batch_size == "auto":  # Saved as a number: another would change dropout on resume.
        settings = settings.but(micro_batch_size=training.micro_batch_size)
    record.steps = lambda: learner.progress.step
    for split in (train, *scored):
        record.add_split(split)

    with world.signals.deferred():
        record.begin(settings, precision)
        devices = f"{world.size} x {world.device.type}"
        log.info(
            "Training %s for %s on %s, in %s", settings.model.label, learner.horizon, devices, record.run.path
        )
        validation = training.fit(record.tracker)

        progress, objective = learner.progress, problem.criterion.task.objective
        candidates = {"best": progress.best(objective), "last": progress.validations[-1]}
        step = candidates[settings.select]["step"]
        weights = training.store.weights_at(step)
        world.on_first(lambda: trainee.write_model(record.run.model, weights))
        if step != progress.step:
            sharding.load_weights(
                problem.network, {f"model.{name}": weight for name, weight in weights.items()}
            )
        for split in scored:
            known = validation.scores_by_step.get(step) if split is selecting else None
            record.add_scores(
                split.name, known or training.evaluator.score(problem.network, split.rows, split.name)
            )
        write_card(record.run.model, step, record.results["metrics"])
        for past in progress.validations:  # A snapshot is written before its step is scored.
            write_card(record.run.snapshot(past["step"]), past["step"], {selecting.name: past["metrics"]})
    record.results |= {
        "selection": {"select": settings.select, **candidates},
        "skipped_updates": progress.skipped_updates,
    }
    record.conclude(selecting.name, objective, progress.examples, progress.tokens, progress.seconds)
