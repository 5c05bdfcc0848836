"""Scoring a trained model on the splits of a task."""

import time
from pathlib import Path

from bertlab.config.settings import EvalSettings
from bertlab.errors import UserError
from bertlab.interop.load import open_model
from bertlab.reports.recording import recording
from bertlab.runs.folder import RunFolder
from bertlab.tasks.registry import create_task, task_of
from bertlab.tasks.splits import leak_warnings
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World


def evaluate(settings: EvalSettings, world: World) -> RunFolder:
    stored = open_model(settings.checkpoint)
    chosen = create_task(settings.task) if settings.task else task_of(stored, settings.checkpoint)
    if settings.checkpoint_labels and not chosen.names_outputs:
        raise UserError(f"checkpoint_labels names classes, and task={chosen.name} has none.")
    name = Path(settings.checkpoint).name if Path(settings.checkpoint).exists() else settings.checkpoint
    label = stored.recipe.model if stored.recipe else name
    with recording(settings, world, "eval", chosen.name, label) as record:
        precision = Precision.choose(settings.precision, world.device)
        task, network, splits, data = chosen.set_up_evaluation(
            stored, settings.data, settings.split, settings.checkpoint_labels
        )
        network.to(world.device, precision.weights)
        record.begin(settings.but(task=task.as_node(), data=data), precision)

        size = world.pass_size(settings.batch_size, settings.micro_batch_size)
        evaluator = Evaluator(task, world, precision, size, settings.progress_bar, settings.data.workers)
        seconds = 0.0
        for split in splits:
            started = time.perf_counter()
            outputs = evaluator.outputs(network, split.rows, split.name)
            seconds += time.perf_counter() - started
            record.add_split(split)
            record.results["warnings"] += leak_warnings(split, stored, "model")
            record.add_scores(split.name, evaluator.score_outputs(split.rows, outputs, split.name))
        examples = sum(split.example_count for split in splits)
        tokens = sum(int(split.rows.lengths.sum()) for split in splits)
        record.conclude(settings.split, task, examples, tokens, seconds)
    return record.run
