"""Scoring a trained model on the splits of a task."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bertlab.errors import UserError
from bertlab.interop.opening import open_model
from bertlab.models.loading import build_network, has_trained_pair_head, longest_input, trained_model
from bertlab.models.network import Network
from bertlab.models.stored import StoredModel
from bertlab.runs.folder import RunFolder
from bertlab.settings import DataSettings, EvalSettings
from bertlab.tasks import MaskedLM, TextTask
from bertlab.tasks.building import create_task, stored_input_encoder, task_node, task_of
from bertlab.tasks.corpus_splits import CorpusSplit, open_split
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.precision import Precision
from bertlab.training.world import World
from bertlab.workflows.recording import NamedSplit, recording


class _Examination(NamedTuple):
    """A model and what to score it on, with the task and data settings that follow from both."""

    task: TextTask | MaskedLM
    network: Network
    splits: Sequence[NamedSplit]
    data: DataSettings


def evaluate(settings: EvalSettings, world: World) -> RunFolder:
    stored = open_model(settings.checkpoint)
    chosen = create_task(settings.task) if settings.task else task_of(stored)
    name = Path(settings.checkpoint).name if Path(settings.checkpoint).exists() else settings.checkpoint
    label = stored.recipe.model if stored.recipe else name
    with recording(settings, world, "eval", chosen.name, label) as record:
        precision = Precision.choose(settings.precision, world.device)
        task, network, splits, data = (
            _on_examples(chosen, stored, settings)
            if isinstance(chosen, TextTask)
            else _on_shards(chosen, stored, settings)
        )
        network.to(world.device, precision.weights)
        record.begin(settings.but(task=task_node(task), data=data), precision)

        micro_batch_size = settings.micro_batch_size or -(-settings.batch_size // world.size)
        evaluator = Evaluator(task, world, precision, micro_batch_size, settings.progress_bar)
        seconds = 0.0
        for split in splits:
            started = time.perf_counter()
            outputs = evaluator.outputs(network, split.rows, split.name)
            seconds += time.perf_counter() - started
            record.add_split(split)
            record.add_scores(split.name, evaluator.score_outputs(split.rows, outputs, split.name))
        examples = sum(split.example_count for split in splits)
        tokens = sum(int(split.rows.lengths.sum()) for split in splits)
        record.conclude(settings.split, task.objective, examples, tokens, seconds)
    return record.run


def _on_examples(task: TextTask, stored: StoredModel, settings: EvalSettings) -> _Examination:
    splits = Splits(task.for_model(stored, settings.checkpoint_labels), settings.data)
    task = splits.fit_task(settings.split)
    tokenizer = stored.tokenizer()
    model = trained_model(stored, task.head, settings.checkpoint_labels)
    network = build_network(model, tokenizer, task.head_kind, stored.decomposition)
    encoder = stored_input_encoder(task, stored, tokenizer, settings.data.max_length)
    scored = [splits.load(name, encoder) for name in splits.with_companions(settings.split)]
    return _Examination(task, network, scored, splits.anchored().but(max_length=encoder.max_length))


def _on_shards(task: MaskedLM, stored: StoredModel, settings: EvalSettings) -> _Examination:
    if settings.checkpoint_labels:
        raise UserError(f"checkpoint_labels names classes, and task={task.name} has none.")
    tokenizer, split = stored.tokenizer(), settings.split
    corpus = open_split(task, settings.data, split, tokenizer, longest_input(stored.config))
    task = task.fitted({split: corpus}, has_trained_pair_head(stored))
    network = build_network(trained_model(stored, task.head), tokenizer, task.head.kind)
    scored = CorpusSplit.of(split, task.scored_rows(corpus, settings.data.limit), corpus)
    return _Examination(task, network, [scored], settings.data)
