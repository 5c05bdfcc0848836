"""Timing a few steps of the real training or evaluation loop."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from math import ceil
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from bertlab.config.roles import Role, keys_with
from bertlab.config.settings import BenchmarkSettings, DataSettings
from bertlab.data.features import chunked
from bertlab.data.sampler import Rows
from bertlab.errors import UserError
from bertlab.inference.cache.indexer import passages_cached
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.reports.recording import Recording, finished_run, recording
from bertlab.runs import atomic
from bertlab.runs.folder import PROFILES, RunFolder
from bertlab.tasks.base import Task
from bertlab.tasks.registry import create_task
from bertlab.training.loop import Training
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import TrainingSetup
from bertlab.training.stopwatch import Step, Stopwatch, counted_flops, matrix_product_rate
from bertlab.workflows.train import set_up

log = logging.getLogger(__name__)

WARM = "The warm-up is over."

_LISTED_FUNCTIONS = 100
_MOST_SYNTHETIC_EXAMPLES = 4096
_PASSES_IN_TRAINING = 3  # The backward pass has two products for each one of the forward pass.


def benchmark(settings: BenchmarkSettings, world: World) -> RunFolder:
    if run := finished_run(settings):
        return run
    task = create_task(settings.task)
    with (
        recording(settings, world, "benchmark", task.name, settings.model.label) as record,
        ExitStack() as stack,
    ):
        precision = Precision.choose(settings.precision, world.device)
        short = _shortened(settings.without_recipe())
        if settings.synthetic:
            short = stack.enter_context(_with_synthetic_data(task, short))
        setup = set_up(task, short, world, precision)
        training = Training(setup, record.run, world, precision)
        stack.enter_context(world.signals.deferred())
        record.begin(
            settings.but(precision=precision.key) if settings.precision == "auto" else settings, precision
        )
        log.info("Timing %d steps after %d, in %s", settings.steps, settings.warmup_steps, record.run.path)
        _measure(setup, training, settings, record, precision)
    return record.run


def _measure(
    setup: TrainingSetup,
    training: Training,
    settings: BenchmarkSettings,
    record: Recording,
    precision: Precision,
) -> None:
    world, network, dev = record.world, setup.network, setup.scored[0]
    record.steps = lambda: training.learner.progress.step
    record.results["environment"] |= asdict(training.fast_paths)
    with ExitStack() as stack:

        def when_warm() -> None:
            log.info(WARM)
            if settings.profile and world.is_first:
                stack.enter_context(_profiled(settings.profile, record.run))

        if settings.mode == "train":
            stopwatch = Stopwatch(network, world.device, settings.warmup_steps, when_warm)
            training.make_updates(record.loggers, stopwatch)
            steps, warmup = stopwatch.steps, stopwatch.warmup_steps
            beyond_usual = sum(one.seconds for one in warmup) - len(warmup) * median(
                one.seconds for one in steps
            )
            startup = {
                "startup_seconds": max(0.0, beyond_usual),
                "cuda_graphs": stopwatch.graphs,
                "recording_seconds": stopwatch.recording_seconds,
            }
        else:
            steps, startup = _time_evaluation(setup, training, settings, when_warm), {}
    peak = record.peak_memory_mb()  # Before the yardsticks add their own.
    passes = _PASSES_IN_TRAINING if settings.mode == "train" else 1
    passes -= passes > 1 and setup.lora is not None  # Frozen matrices get no gradient.
    rate = sum(world.exchange(matrix_product_rate(precision)))
    totals, figures = _summarised(world.exchange(steps), passes, rate)

    for split in (setup.train, dev):
        rows: Any = split.sample(settings.scored_examples)
        record.add_split(split)
        record.results["examples"][split.name] = getattr(rows, "example_count", len(rows))
        scores = training.evaluator.score(network, rows, split.name)
        scores.warnings.clear()  # Nobody expects a few steps to have taught it anything.
        record.add_scores(split.name, scores)
    record.conclude(dev.name, setup.criterion.task, totals.examples, totals.tokens, totals.seconds)
    record.results["peak_memory_mb"] = peak
    inputs = rows.collate(np.arange(min(len(rows), training.micro_batch_size))).to(world.device).inputs
    figures["counted_flops_ratio"] = counted_flops(network, inputs, precision) / network.forward_flops(inputs)

    if settings.mode == "eval" and isinstance(network, DecomposedNetwork):
        with passages_cached(
            network, _timed_rows(setup, settings), training.micro_batch_size, precision, record.run.path
        ):
            totals, cached = _summarised(world.exchange(_time_evaluation(setup, training, settings)), 1, rate)
        figures["cached"] = cached | {"examples_per_second": totals.examples / totals.seconds}
    record.results["benchmark"] = (
        {"mode": settings.mode, "matrix_product_flops_per_second": rate} | figures | startup
    )
    if precision.is_stand_in_for(settings.precision):
        record.results["warnings"].append(
            f"This device lacks precision={settings.precision}, so {precision.key} was timed."
        )
    if settings.profile:
        record.results["warnings"].append("The profiler was on, so the steps were slower than they are.")


def _shortened(settings: BenchmarkSettings) -> BenchmarkSettings:
    """A run of just these steps. So is a teacher's, whose weights do not change what a step costs."""
    distill = settings.distill
    if settings.mode == "eval" and distill.requested and not distill.teacher:
        distill = distill.but(alpha=0.0, beta=0.0, gamma=1.0, unlabelled=None)
    if distill.sep_layers == "auto":
        raise UserError("A benchmark times one model. Give distill.sep_layers a number, or sweep it with -m.")
    schedule = settings.schedule
    return settings.but(
        max_steps=settings.warmup_steps + settings.steps,
        time_budget=None,
        schedule=schedule.but(warmup=settings.warmup_steps) if isinstance(schedule.warmup, int) else schedule,
        distill=distill.but(epochs=None),
    )


@contextmanager
def _with_synthetic_data(task: Task, settings: BenchmarkSettings) -> Iterator[BenchmarkSettings]:
    data = settings.data
    if given := [key for key in keys_with(DataSettings, Role.DATA | Role.READING) if getattr(data, key)]:
        raise UserError(f"synthetic=true makes its own data. Leave out data.{given[0]}.")
    whole_batches = max(2, min(settings.steps, _MOST_SYNTHETIC_EXAMPLES // settings.batch_size))
    with TemporaryDirectory() as folder:
        file = str(
            task.synthetic_file(
                settings.model, settings.data.max_length, whole_batches * settings.batch_size, Path(folder)
            )
        )
        yield settings.but(data=data.but(train=file, dev=file))


def _timed_rows(setup: TrainingSetup, settings: BenchmarkSettings) -> Rows:
    return setup.scored[0].sample(settings.steps * settings.batch_size)


def _time_evaluation(
    setup: TrainingSetup,
    training: Training,
    settings: BenchmarkSettings,
    when_warm: Callable[[], None] = lambda: None,
) -> list[Step]:
    """The warm-up is a run of its own, because an evaluation takes its longest inputs first."""
    network, precision = setup.network, training.learner.number_format
    evaluator, rows = replace(training.evaluator, precision=precision), _timed_rows(setup, settings)
    stopwatch = Stopwatch(network, training.world.device, 0, when_warm)
    passes_per_batch = ceil(ceil(settings.batch_size / training.world.size) / training.micro_batch_size)
    with training.fast_paths.applied([network], precision):
        if settings.warmup_steps:
            evaluator.outputs(network, setup.scored[0].sample(settings.warmup_steps * settings.batch_size))
        stopwatch.start()
        while len(stopwatch.steps) < settings.steps * passes_per_batch:  # A small split is scored again.
            evaluator.outputs(network, rows, "benchmark", stopwatch)
    return [Step(*np.sum(passes, axis=0)) for passes in chunked(stopwatch.steps, passes_per_batch)]


def _summarised(processes: Sequence[Sequence[Step]], passes: int, rate: float) -> tuple[Step, dict[str, Any]]:
    """The sums over all steps and processes, and the figures that follow from them."""
    seconds, waiting, examples, tokens, flops = np.moveaxis(np.array(processes), 2, 0)  # [processes, steps]
    latencies = seconds.max(0)
    totals = Step(latencies.sum(), waiting.mean(0).sum(), int(examples.sum()), int(tokens.sum()), flops.sum())
    percentiles = {f"p{share}": np.percentile(latencies, share) for share in (50, 90, 95, 99)}
    return totals, {
        "steps": len(latencies),
        "step_seconds": {"mean": latencies.mean(), **percentiles},
        "data_wait_share": totals.waiting / totals.seconds,
        "flops_per_example": totals.flops / totals.examples,
        "utilisation": passes * totals.flops / totals.seconds / rate,
    }


@contextmanager
def _profiled(kind: str, run: RunFolder) -> Iterator[None]:
    with atomic.atomic_path(run.path / PROFILES[kind]) as aside:
        if kind == "torch":
            from torch.profiler import profile

            with profile(record_shapes=True) as trace:
                yield
            trace.export_chrome_trace(str(aside))
        else:
            import cProfile
            import pstats

            with cProfile.Profile() as calls:
                yield
            with aside.open("w", encoding="utf-8") as file:
                pstats.Stats(calls, stream=file).sort_stats("cumulative").print_stats(_LISTED_FUNCTIONS)
