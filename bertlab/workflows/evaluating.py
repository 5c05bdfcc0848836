"""Scoring a trained model on the splits of a task."""

import time
from pathlib import Path

from bertlab.models.loading import build_network, trained_model
from bertlab.models.stored import StoredModel
from bertlab.runs.folder import RunFolder
from bertlab.settings import EvalSettings
from bertlab.tasks.building import create_task, stored_input_encoder, task_node, task_of
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.precision import Precision
from bertlab.training.world import World
from bertlab.workflows.recording import recording


def evaluate(settings: EvalSettings, world: World) -> RunFolder:
    stored = StoredModel.open(settings.checkpoint)
    task = create_task(settings.task) if settings.task else task_of(stored)
    name = Path(settings.checkpoint).name if Path(settings.checkpoint).exists() else settings.checkpoint
    with recording(
        settings, world, "eval", task.name, stored.recipe.model if stored.recipe else name
    ) as record:
        precision = Precision.choose(settings.precision, world.device)
        splits = Splits(task.for_model(stored, settings.checkpoint_labels), settings.data)
        task = splits.fit_task(settings.split)
        tokenizer = stored.tokenizer()
        model = trained_model(stored, task.head, settings.checkpoint_labels)
        network = build_network(model, tokenizer, task.head_kind, stored.decomposition)
        network.to(world.device, precision.weights)
        encoder = stored_input_encoder(task, stored, tokenizer, settings.data.max_length)
        scored = [splits.load(name, encoder) for name in splits.with_companions(settings.split)]
        data = splits.anchored().but(max_length=encoder.max_length)
        record.begin(settings.but(task=task_node(task), data=data), precision)

        micro_batch_size = settings.micro_batch_size or -(-settings.batch_size // world.size)
        evaluator = Evaluator(task, world, precision, micro_batch_size, settings.progress_bar)
        seconds = 0.0
        for split in scored:
            started = time.perf_counter()
            outputs = evaluator.outputs(network, split.rows, split.name)
            seconds += time.perf_counter() - started
            record.add_split(split)
            record.add_scores(split.name, evaluator.score_outputs(split.rows, outputs, split.name))
        examples = sum(split.rows.example_count for split in scored)
        tokens = sum(int(split.rows.lengths.sum()) for split in scored)
        record.conclude(settings.split, task.objective, examples, tokens, seconds)
    return record.run
