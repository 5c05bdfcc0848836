"""Measured speed: a student's over its teacher, and the latencies of the models in a comparison."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import gettempdir
from typing import NamedTuple

from bertlab.config.migration import migrate_config
from bertlab.config.schema import validate
from bertlab.config.settings import DataSettings, TrainSettings
from bertlab.errors import UserError
from bertlab.inference.cache.indexer import passages_cached
from bertlab.interop.load import open_model
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.io.load import build_network, trained_model
from bertlab.reports.records import RunRecord
from bertlab.runs.trust import TARGET, check_stored_task
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import create_task
from bertlab.tasks.setup import stored_input_encoder
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World

_MOST_EXAMPLES, _ROUNDS = 256, 3
_MOST_FLOPS = {"cpu": 1e11, "mps": 1e12, "cuda": 2e13}  # Of the first model in one round: a second or so.


class _Round(NamedTuple):
    examples: int
    seconds: Callable[[], float]


def measured_speedup(settings: TrainSettings, run: Path, teacher: str, precision: Precision) -> float:
    """Of the run's saved model. `settings` are as the run stores them.

    Both read the same held-out examples. They take turns, so that a busy moment slows neither alone.
    """
    task = create_task(settings.task)
    assert isinstance(task, TextTask)
    splits = Splits(task, settings.data, settings.distill.unlabelled)
    size, split = (
        World(precision.device).pass_size(settings.batch_size, settings.micro_batch_size),
        splits.validation_name,
    )
    with (
        _loaded(teacher, splits, split, None, size, precision, run) as taught,
        _loaded(str(run), splits, split, taught.examples, size, precision, run) as own,
    ):
        turns = [(taught.seconds(), own.seconds()) for _ in range(_ROUNDS)]
    teachers, students = zip(*turns, strict=True)
    return min(teachers) / min(students)


def measured_latencies(runs: Sequence[RunRecord], batch_size: int, precision: Precision) -> list[float]:
    """Milliseconds for each example, of runs that share a task. One model is in memory at a time."""
    latencies, count = [], None
    for run in runs:
        config = migrate_config(run.folder.read_config())
        check_stored_task(config["task"].get(TARGET), run.folder.path)
        if not isinstance(task := create_task(config["task"]), TextTask):
            raise UserError(f"figure=latency times text tasks with labels, and task={run.task} is none.")
        data = validate(DataSettings, config["data"], prefix="data.")
        splits = Splits(task, data, config.get("distill", {}).get("unlabelled"))
        split, scratch = config.get("split", splits.validation_name), Path(gettempdir())
        with _loaded(run.model_location, splits, split, count, batch_size, precision, scratch) as own:
            count = own.examples
            latencies.append(1000 * min(own.seconds() for _ in range(_ROUNDS)) / count)
    return latencies


@contextmanager
def _loaded(
    model: str, splits: Splits, name: str, count: int | None, size: int, precision: Precision, scratch: Path
) -> Iterator[_Round]:
    """Ready to run on `count` examples of the split `name`, from a real cache if it is decomposed."""
    stored = open_model(model)
    task = splits.task.for_model(stored)
    tokenizer = stored.tokenizer()
    network = build_network(trained_model(stored, task.head), tokenizer, task.head_kind, stored.decomposition)
    network.to(precision.device, precision.weights)
    encoder = stored_input_encoder(task, stored, tokenizer, splits.data.max_length)
    split = splits.load(name, encoder, quietly=True)
    if count is None:
        most = split.sample(_MOST_EXAMPLES)
        share = min(1, _MOST_FLOPS[precision.device.type] / network.flops(most.segment_lengths))
        count = max(1, round(share * most.example_count))
    rows, evaluator = split.sample(count), Evaluator(task, World(precision.device), precision, size)

    def seconds() -> float:
        started = time.perf_counter()
        evaluator.outputs(network, rows)
        return time.perf_counter() - started

    with ExitStack() as stack:
        if isinstance(network, DecomposedNetwork):
            stack.enter_context(passages_cached(network, rows, size, precision, scratch))
        yield _Round(rows.example_count, seconds)
