"""Scoring a trained model on the splits of a task."""

import logging
import time
from pathlib import Path

import numpy as np

from bertlab.config.settings import EvalSettings
from bertlab.data.holdout import NO_HASHES, Split, with_overlap
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel
from bertlab.interop.load import open_checkpoint
from bertlab.models.io.stored import StoredModel
from bertlab.reports.recording import recording
from bertlab.runs.folder import RunFolder
from bertlab.tasks.base import Task
from bertlab.tasks.registry import create_task, task_of
from bertlab.tasks.setup import Evaluation
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.history import History, Origin
from bertlab.workflows.own_data.folds import OutOfFold

log = logging.getLogger(__name__)


def evaluate(settings: EvalSettings, world: World) -> RunFolder:
    stored = open_checkpoint(settings.checkpoint)
    chosen = create_task(settings.task) if settings.task else task_of(stored, settings.checkpoint)
    if settings.checkpoint_labels and not chosen.names_outputs:
        raise UserError(f"checkpoint_labels names classes, and task={chosen.name} has none.")
    name = Path(settings.checkpoint).name if Path(settings.checkpoint).exists() else settings.checkpoint
    label = stored.recipe.model if stored.recipe else name
    with recording(settings, world, "eval", chosen.name, label) as record:
        requested = "32" if isinstance(stored, ExportedModel) else settings.precision  # A graph has its own.
        precision = Precision.choose(requested, world.device)
        (task, network, splits, data), history, replayed = _set_up(chosen, stored, settings)
        network.to(world.device, precision.weights)
        record.begin(settings.but(task=task.as_node(), data=data), precision)
        world.on_first(lambda: history.write(record.run))  # So that its split can be drawn again.

        size = world.pass_size(settings.batch_size, settings.micro_batch_size)
        evaluator = Evaluator(task, world, precision, size, settings.progress_bar, settings.data.workers)
        seconds = 0.0
        for split in splits:
            started = time.perf_counter()
            outputs = evaluator.outputs(network, split.rows, split.name)
            seconds += time.perf_counter() - started
            record.add_split(split)
            scores = evaluator.score_outputs(
                split.rows, list(replayed.outputs) if replayed else outputs, split.name
            )
            if replayed and world.is_first:
                task.mark_abstentions(scores.predictions, task.calibration, replayed.familiarity)
            record.add_scores(split.name, scores)
        examples = sum(split.example_count for split in splits)
        tokens = sum(int(split.rows.lengths.sum()) for split in splits)
        record.conclude(settings.split, task, examples, tokens, seconds)
    return record.run


def _set_up(
    task: Task, stored: StoredModel, settings: EvalSettings
) -> tuple[Evaluation, History, OutOfFold | None]:
    """A run's held-out part is drawn as the run drew it. If the data has changed, it is what is new."""
    origin, data = Origin.of(settings.checkpoint), settings.data
    history = (origin and origin.history) or History()

    def draw(seen: np.ndarray) -> Evaluation:
        return task.set_up_evaluation(stored, data, settings.split, settings.checkpoint_labels, seen)

    seen = history.inherited
    evaluation = draw(seen)
    if not isinstance(first := evaluation.splits[0], Split) or first.name == "train":
        return evaluation, History(seen), None
    is_as_trained = origin and first.held_out_as and _is_as_trained(origin.run, stored, evaluation)
    folds = OutOfFold.read(origin.run) if origin and is_as_trained else None
    if folds and (replayed := folds.of_rows(first)):
        log.info("These rows all trained the model, so each has the answer of a model of the other folds.")
        return evaluation, History(seen), replayed
    if first.held_out_as and np.isin(first.texts, history.texts).any():
        evaluation = draw(seen := history.seen)
    if origin:
        origin.check_held_out(evaluation.splits, task.name)
    groups = history.groups if data.group else NO_HASHES
    splits = [
        with_overlap(split, history.seen, groups) for split in evaluation.splits if isinstance(split, Split)
    ]
    return evaluation._replace(splits=splits), History(seen), None


def _is_as_trained(run: RunFolder, stored: StoredModel, evaluation: Evaluation) -> bool:
    """Whether this is the run's last model, on inputs like those of its folds."""
    if not evaluation.data.out_of_fold or Path(stored.location).resolve() != run.model.resolve():
        return False
    config, task = run.read_config(), evaluation.task.as_node()
    has_its_inputs = all(task.get(key) == config["task"].get(key) for key in ("columns", "windows"))
    return has_its_inputs and evaluation.data.max_length == config["data"]["max_length"]
