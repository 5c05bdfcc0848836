"""A student's measured speed-up over its teacher."""

import time
from contextlib import ExitStack
from pathlib import Path

from bertlab.config.settings import TrainSettings
from bertlab.inference.cache.indexer import passages_cached
from bertlab.interop.load import open_model
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.io.load import build_network, trained_model
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import create_task
from bertlab.tasks.setup import stored_input_encoder
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World

_MOST_EXAMPLES, _ROUNDS = 256, 3
_MOST_FLOPS = {"cpu": 1e11, "mps": 1e12, "cuda": 2e13}  # Of the teacher in one round: a second or so.


def measured_speedup(settings: TrainSettings, run: Path, teacher: str, precision: Precision) -> float:
    """Of the run's saved model, from a real cache if it is decomposed. `settings` are as the run stores them.

    Both read the same held-out examples. They take turns, so that a busy moment slows neither alone.
    """
    task, world = create_task(settings.task), World(precision.device)
    assert isinstance(task, TextTask)
    splits = Splits(task, settings.data, settings.distill.unlabelled)
    size = world.pass_size(settings.batch_size, settings.micro_batch_size)
    evaluator, timed, count = Evaluator(task, world, precision, size), [], 0
    with ExitStack() as stack:
        for stored in map(open_model, (teacher, str(run))):
            tokenizer, model = stored.tokenizer(), trained_model(stored, task.head)
            network = build_network(model, tokenizer, task.head_kind, stored.decomposition)
            network.to(precision.device, precision.weights)
            encoder = stored_input_encoder(task, stored, tokenizer, settings.data.max_length)
            split = splits.load(splits.validation_name, encoder, quietly=True)
            if not count:
                most = split.sample(_MOST_EXAMPLES)
                share = min(1, _MOST_FLOPS[precision.device.type] / network.flops(most.segment_lengths))
                count = max(1, round(share * most.example_count))
            rows = split.sample(count)
            if isinstance(network, DecomposedNetwork):
                stack.enter_context(passages_cached(network, rows, size, precision, run))
            timed.append((network, rows))
        seconds = [float("inf")] * 2
        for turn in [0, 1] * _ROUNDS:
            started = time.perf_counter()
            evaluator.outputs(*timed[turn])
            seconds[turn] = min(seconds[turn], time.perf_counter() - started)
    return seconds[0] / seconds[1]
