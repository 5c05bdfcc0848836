"""`distill.sep_layers=auto`: the most separated layers that keep a share of the teacher's score."""

import logging
import shutil
from copy import deepcopy
from pathlib import Path
from typing import Any

from bertlab.config.migration import migrate_config
from bertlab.config.schema import validate
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import LoggerSettings, TrainSettings
from bertlab.distill.search import USUAL_KEEP, Trial, climb, outcome, separations
from bertlab.distill.teacher import Train
from bertlab.distill.timing import measured_speedup
from bertlab.errors import UserError
from bertlab.interop.load import with_converted_weights
from bertlab.models.io.initialise import StartingPoint
from bertlab.reports.frontier import write_plot, write_table
from bertlab.reports.recording import Recording
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)


def search_sep_layers(settings: TrainSettings, record: Recording, precision: Precision, train: Train) -> None:
    """Each candidate is a run of its own within this one, which ends as a copy of the chosen one."""
    distill, world = settings.distill, record.world
    distill.check_weights()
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
        runs[k] = run = record.run.candidate(_name(k))
        log.info("Trying distill.sep_layers=%d.", k)
        own = {"out": str(run.path), "resume": str(run.path) if world.on_first(run.exists) else None}
        candidate = settings.but(
            distill=distill.but(sep_layers=k, keep=None, losses=deepcopy(distill.losses)),
            logger=LoggerSettings(name="csv"),
        )
        train(candidate.but(**own, overwrite=False, callbacks=deepcopy(settings.callbacks)), world)
        world.exchange(None)  # The first process has now written the results.
        log.info("distill.sep_layers=%d keeps %.1f%% of the teacher's score.", k, 100 * retained(k))
        return retained(k) >= keep

    climb(separations(depth, keeps))
    chosen = max((k for k in runs if retained(k) >= keep), default=None)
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
    candidates = [_described(k, runs[k], settings.task["_target_"], precision) for k in sorted(runs)]
    trials = {
        one["sep_layers"]: Trial(
            name=_name(one["sep_layers"]),
            verdict="keeps" if (one["retained"] or 0) >= keep else "falls short",
            kept=one["retained"],
            speedup=one["speedup"],
        )
        for one in candidates
    }
    metric = results["objective_metric"]
    compression = outcome(
        list(trials.values()),
        trials[chosen],
        keep,
        metric=metric["name"],
        examples=results["examples"][metric["split"]],
        reference="the teacher, with the cache",
    )
    write_table(candidates, record.run.path / "sep_layers.csv")
    write_plot(compression, f"{results['task']} with {results['model']}", record.run.path / "sep_layers.png")
    _adopt(runs[chosen], record.run, settings)
    record.results |= results | {"compression": compression, "warnings": results["warnings"] + warnings}
    record.results["distillation"]["search"] = {"keep": keep, "chosen": chosen, "candidates": candidates}


def _name(k: int) -> str:
    return f"sep_layers-{k}"


def _described(k: int, run: RunFolder, family: str, precision: Precision) -> dict[str, Any]:
    figures = run.read_results()["distillation"]
    if "speedup" not in figures:  # An earlier release finished this candidate.
        config = migrate_config(run.read_config())
        config["task"]["_target_"] = family  # Not whatever that file names.
        settings = validate(TrainSettings, config)
        figures["speedup"] = measured_speedup(settings, run.path, figures["teacher"]["name"], precision)
    own = {"sep_layers": k, "objective": figures["student"]["objective"]}
    return own | {key: figures[key] for key in ("retained", "speedup", "flop_speedup")}


def _adopt(chosen: RunFolder, run: RunFolder, settings: TrainSettings) -> None:
    for path in filter(
        Path.exists, (chosen.model, chosen.predictions, chosen.metrics_file, chosen.history_file)
    ):
        with atomic.atomic_path(run.path / path.name) as aside:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, aside)
    config = chosen.read_config() | without_secrets({"logger": settings.logger.model_dump(mode="json")})
    config["distill"] |= {"sep_layers": "auto", "keep": settings.distill.keep}
    run.write_config(config, "train")
