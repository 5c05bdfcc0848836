"""`distill.sep_layers=auto`: the most separated layers that keep a share of the teacher's score."""

import logging
import shutil
import time
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from bertlab.config.schema import validate
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import LoggerSettings, TrainSettings
from bertlab.distill.teacher import Train
from bertlab.errors import UserError
from bertlab.inference.cache.indexer import passages_cached
from bertlab.interop.load import open_model, with_converted_weights
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.load import build_network, trained_model
from bertlab.reports.recording import Recording
from bertlab.reports.separation import write_separation
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.tasks import TextTask
from bertlab.tasks.registry import create_task
from bertlab.tasks.setup import stored_input_encoder
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World

log = logging.getLogger(__name__)

USUAL_KEEP = 0.98
_TIMED_EXAMPLES, _TIMED_ROUNDS = 256, 3


def search_sep_layers(settings: TrainSettings, record: Recording, precision: Precision, train: Train) -> None:
    """Each candidate is a run of its own within this one, which ends as a copy of the chosen one."""
    distill, world = settings.distill, record.world
    if distill.alpha == 0 and distill.beta == 0:
        raise UserError("distill.sep_layers=auto compares with a teacher, and distill.alpha and beta are 0.")
    depth = StartingPoint.of(with_converted_weights(settings.model)).config.num_hidden_layers
    if depth < 2:
        raise UserError("distill.sep_layers=auto needs a model with two layers or more.")
    keep = distill.keep or USUAL_KEEP
    record.begin(settings, precision)
    world.exchange(None)
    runs: dict[int, RunFolder] = {}

    def retained(k: int) -> float:
        return runs[k].read_results()["distillation"]["retained"] or 0.0

    def keeps(k: int) -> bool:
        runs[k] = run = record.run.candidate(k)
        log.info("Trying distill.sep_layers=%d.", k)
        own = {"out": str(run.path), "resume": str(run.path) if world.on_first(run.exists) else None}
        candidate = settings.but(
            distill=distill.but(sep_layers=k, keep=None), logger=LoggerSettings(name="csv")
        )
        train(candidate.but(**own, overwrite=False, callbacks=deepcopy(settings.callbacks)), world)
        world.exchange(None)  # The first process has now written the results.
        log.info("distill.sep_layers=%d keeps %.1f%% of the teacher's score.", k, 100 * retained(k))
        return retained(k) >= keep

    chosen = largest_that_keeps(depth - 1, keeps)
    warnings = []
    if chosen is None:
        chosen = max(runs, key=retained)
        warnings.append(
            f"No distill.sep_layers keeps {keep:.1%} of the teacher's score. The model is the best that was "
            f"tried, with {retained(chosen):.1%}. Try distill.unlabelled=FILE, or more distill.epochs."
        )
    results = runs[chosen].read_results()
    record.steps = lambda: results["steps"]
    if not world.is_first:
        return
    speedups = _speedups(
        settings.task["_target_"], runs, results["distillation"]["teacher"]["name"], precision
    )
    candidates = [_described(k, runs[k], speedups[k]) for k in sorted(runs)]
    search = {"keep": keep, "chosen": chosen, "candidates": candidates}
    write_separation(search, f"{results['task']} with {results['model']}", record.run.path)
    _adopt(runs[chosen], record.run, settings)
    record.results |= results | {"warnings": results["warnings"] + warnings}
    record.results["distillation"]["search"] = search


def largest_that_keeps(most: int, keeps: Callable[[int], bool]) -> int | None:
    """By bisection from the usual three quarters, which assumes that the score falls as k grows."""
    passed, failed, k = 0, most + 1, max(1, 3 * (most + 1) // 4)
    while failed - passed > 1:
        passed, failed = (k, failed) if keeps(k) else (passed, k)
        k = (passed + failed + 1) // 2
    return passed or None


def _described(k: int, run: RunFolder, speedup: float) -> dict[str, Any]:
    figures = run.read_results()["distillation"]
    own = {"sep_layers": k, "objective": figures["student"]["objective"], "retained": figures["retained"]}
    return own | {"speedup": speedup, "flop_speedup": figures["flop_speedup"]}


def _speedups(
    family: str, runs: dict[int, RunFolder], teacher: str, precision: Precision
) -> dict[int, float]:
    """Of each candidate from a real cache, on the same held-out examples. Each round times all in turn."""
    first = next(iter(runs.values()))
    settings = validate(TrainSettings, first.read_config())
    task = create_task(settings.task | {"_target_": family})  # Not whatever that file names.
    assert isinstance(task, TextTask)
    splits = Splits(task, settings.data, settings.distill.unlabelled)
    world = World(precision.device)
    size = world.pass_size(settings.batch_size, settings.micro_batch_size)
    evaluator, timed = Evaluator(task, world, precision, size), {}
    with ExitStack() as stack:
        for k, location in {0: teacher, **{k: str(run.path) for k, run in runs.items()}}.items():
            stored = open_model(location)
            tokenizer = stored.tokenizer()
            network = build_network(
                trained_model(stored, task.head), tokenizer, task.head_kind, stored.decomposition
            )
            network.to(precision.device, precision.weights)
            encoder = stored_input_encoder(task, stored, tokenizer, settings.data.max_length)
            rows = splits.load(splits.validation_name, encoder, quietly=True).sample(_TIMED_EXAMPLES)
            if isinstance(network, DecomposedNetwork):
                stack.enter_context(passages_cached(network, rows, size, precision, first.path))
            timed[k] = network, rows
        seconds = dict.fromkeys(timed, float("inf"))
        for k in [*timed] * _TIMED_ROUNDS:
            started = time.perf_counter()
            evaluator.outputs(*timed[k])
            seconds[k] = min(seconds[k], time.perf_counter() - started)
    return {k: seconds[0] / seconds[k] for k in runs}


def _adopt(chosen: RunFolder, run: RunFolder, settings: TrainSettings) -> None:
    for path in (chosen.model, chosen.predictions, chosen.metrics_file):
        with atomic.atomic_path(run.path / path.name) as aside:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, aside)
    config = chosen.read_config() | without_secrets({"logger": settings.logger.model_dump(mode="json")})
    config["distill"] |= {"sep_layers": "auto", "keep": settings.distill.keep}
    run.write_config(config, "train")
