"""The life of a run folder: claimed, begun, and closed with a status however the run ends."""

import logging
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten, paths_of
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import CompressSettings, RunSettings, TrainSettings
from bertlab.data.holdout import overlap_warnings
from bertlab.data.tokenizer import unknown_token_warnings
from bertlab.errors import Interrupted, RunError, UserError
from bertlab.models.io.repository import last_used_commit
from bertlab.reports.classes import are_exclusive, draw_confusion_matrix, is_by_class
from bertlab.reports.summary import summarise
from bertlab.runs import atomic, logs
from bertlab.runs.environment import describe_environment
from bertlab.runs.folder import RunFolder, folder_at, read_json
from bertlab.runs.scores import most_confident_mistakes, precision_by_coverage, precision_when_answering
from bertlab.training.criterion import Scores, Trainable
from bertlab.training.loggers import Loggers, checked_loggers
from bertlab.training.runtime.memory import peak_memory_mb
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.process import tune_for_work
from bertlab.training.runtime.world import World, launch
from bertlab.training.setup import NamedSplit

log = logging.getLogger(__name__)

SettingsT = TypeVar("SettingsT", bound=RunSettings)


def run_and_report(workflow: Callable[[SettingsT, World], RunFolder], settings: SettingsT) -> None:
    with launch(settings) as world:
        tune_for_work()
        if not world.is_first:
            logs.silence()
        run = workflow(settings, world)
        if world.is_first:
            print(summarise(run.read_results(), run.path))


def finished_run(settings: TrainSettings | CompressSettings) -> RunFolder | None:
    """The run that `resume` names, if it has nothing left to do."""
    if settings.resume and (run := RunFolder(Path(settings.resume))).status() == "finished":
        log.info("%s has already finished.", run.path)
        return run
    return None


@dataclass
class Recording:
    """Every process calls these methods, and only the first writes."""

    run: RunFolder
    world: World
    results: dict[str, Any]
    requested: RunSettings
    own_loggers: Sequence[Any] = ()
    loggers: Loggers = field(default_factory=Loggers)
    has_begun: bool = False
    is_branch: bool = False  # Until it has begun, its folder may lack the checkpoint to go on from.
    steps: Callable[[], int] = lambda: 0

    def begin(self, settings: RunSettings, precision: Precision) -> None:
        """Call once the settings, model and data have proved good. Only now is an old run replaced."""
        self.has_begun = True
        device = self.world.device
        self.results["environment"] |= {
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "processes": self.world.size,
            "threads": torch.get_num_threads(),
            "precision": precision.name,
        }
        if not self.world.is_first:
            return
        if getattr(settings, "resume", None):
            atomic.remove_leftovers(self.run.path)
            atomic.remove(self.run.results_file)
        else:
            self.run.clear(keep=[self.run.config_file, self.run.log_file])
            atomic.write_json(self.run.request_file, _saved_config(self.requested))
        self.results["environment"]["hub_commits"] = self._hub_commits(settings)
        config = _saved_config(settings)
        self.run.write_config(config, self.results["command"])
        self.loggers = Loggers.open(
            self.run, settings.logger, config, self.results["command"], self.own_loggers
        )

    def _hub_commits(self, settings: RunSettings) -> dict[str, str]:
        """The weights in a checkpoint grew from the commits of their day, wherever a branch points now."""
        file = self.run.commits_file
        if self.run.last_checkpoint.is_file():
            return read_json(file) if file.is_file() else {}
        config = flatten(settings.model_dump(mode="json"))
        keys = list(keys_with(type(settings), Role.MODEL))
        if not (config.get("model.pretrained") or config.get("model.config")):
            keys.append("model.base")
        names = filter(None, map(config.get, keys))
        commits = {name: commit for name in names if (commit := last_used_commit(name))}
        if commits:
            atomic.write_json(file, commits)
        return commits

    def add_split(self, split: NamedSplit) -> None:
        self.results["examples"][split.name] = split.example_count
        self.results["inputs"][split.name] = inputs = split.describe()
        data = self.requested.data  # What a benchmark's own splits share is part of the benchmark.
        is_own = data.train or getattr(data, split.name, None)
        shared = overlap_warnings(inputs, split.name, split.example_count) if is_own else []
        for warning in (*unknown_token_warnings(inputs, split.name), *shared):
            log.warning("%s", warning)  # Now, and not only after hours of training.
            self.results["warnings"].append(warning)
        self.results["environment"]["data"][split.name] = split.digest

    def add_scores(self, split: str, scores: Scores) -> None:
        self.results["metrics"][split] = scores.metrics
        if not self.world.is_first:
            return
        self.results["warnings"] += scores.warnings
        self.run.write_predictions(split, scores.predictions)
        for name, text in scores.files.items():
            atomic.write_text(self.run.predictions / Path(name).name, text)
        if coverage := precision_by_coverage(scores.predictions):
            self.results.setdefault("coverage", {})[split] = coverage
            self.results.setdefault("mistakes", {})[split] = most_confident_mistakes(scores.predictions)
        if answered := precision_when_answering(scores.predictions):
            self.results.setdefault("answered", {})[split] = answered
        if scores.classes:
            self.results["classes"][split] = scores.classes
            if is_by_class(scores.metrics) and are_exclusive(scores.classes):
                picture = self.run.predictions / f"{split}_confusion.png"
                draw_confusion_matrix(scores.classes, f"{self.results['task']}, {split}", picture)

    def conclude(self, split: str, task: Trainable, examples: int, tokens: int, seconds: float) -> None:
        rates = {"examples_per_second": examples / seconds, "tokens_per_second": tokens / seconds}
        name, maximize, positive, beside = task.objective
        self.results |= {
            "objective": self.results["metrics"][split].get(name),
            "objective_metric": {"split": split, "name": name, "maximize": maximize, "positive": positive},
            "headline_metrics": list(dict.fromkeys([name, *beside])),
            "throughput": {**rates, **task.derived(rates)},
            "seconds": seconds,
            "peak_memory_mb": self.peak_memory_mb(),
        }

    def peak_memory_mb(self) -> float | None:
        """Of the largest process, so far."""
        return max(self.world.exchange(peak_memory_mb(self.world.device) or 0)) or None

    def close(self, status: str, error: BaseException | None = None) -> None:
        self.results |= {"status": status, "steps": self.steps()} | ({"error": str(error)} if error else {})
        try:
            self.run.write_results(self.results)
        finally:
            self.loggers.close(self.results)


@contextmanager
def recording(
    settings: RunSettings, world: World, command: str, task: str, model: str
) -> Iterator[Recording]:
    own_loggers = checked_loggers(settings.logger)
    results: dict[str, Any] = {
        "status": None,
        "command": command,
        "task": task,
        "model": model,
        "steps": 0,
        "objective": None,
        "metrics": {},
        "examples": {},
        "inputs": {},
        "classes": {},
        "warnings": [],
        "throughput": {},
        "peak_memory_mb": None,
        "environment": {"data": {}},
    }
    with ExitStack() as stack:
        name = f"{task}_{Path(model).name}" + ("" if command.endswith("train") else f"_{command}")
        run, is_new = world.on_first(lambda: _claim(settings, command, name, stack))
        record = Recording(run, world, results, settings, own_loggers)
        if not world.is_first:
            yield record
            return
        record.results["environment"] |= describe_environment()
        try:
            with logs.logging_to(run.log_file):
                try:
                    yield record
                except Exception:
                    log.debug("The run failed.", exc_info=True)
                    raise
        except BaseException as error:
            with suppress(OSError):  # On a full disk, the first error is the one to show.
                _close_early(record, error, is_new, stack)
            raise
        record.close("finished")
        for file in run.best_checkpoints():  # `model/` holds the selected weights now.
            file.unlink()


def _close_early(record: Recording, error: BaseException, is_new: bool, stack: ExitStack) -> None:
    run, command = record.run, record.results["command"]
    if (isinstance(error, UserError) or record.is_branch) and not record.has_begun:
        if is_new:  # A mistyped path should leave no folder behind.
            run.clear()
            stack.close()
            run.remove_if_empty()
        return
    if not (is_new or record.has_begun):
        return  # The folder still holds an earlier run, with that run's status.
    resume = f"bertlab {command} {shlex.quote(f'resume={run.path}')}"
    if isinstance(error, Interrupted):
        record.close("interrupted")
        if command != "eval":
            unit = "candidate" if command == "compress" else "step"
            log.info("Interrupted after %s %d. Continue with:\n  %s", unit, record.steps(), resume)
    else:
        if (isinstance(error, RunError) or atomic.is_out_of_space(error)) and run.last_checkpoint.is_file():
            log.info("The last good checkpoint is kept. Once the cause is gone, continue with:\n  %s", resume)
        record.close("failed", error)


def _claim(settings: RunSettings, command: str, name: str, stack: ExitStack) -> tuple[RunFolder, bool]:
    """Lock the run's folder, and say whether it is free of any earlier run."""
    resume = getattr(settings, "resume", None)
    chosen = resume or settings.out
    run = RunFolder(folder_at(chosen)) if chosen else RunFolder.new(name)
    run.path.mkdir(parents=True, exist_ok=True)
    stack.enter_context(run.locked())
    is_new = not run.contents()
    if not (is_new or resume):
        _check_expendable(run, settings)
    if not (is_new or resume or settings.overwrite):
        if run.status() == "finished":
            raise UserError(f"{run.path} holds a finished run. Choose another out=, or add overwrite=true.")
        if run.last_checkpoint.is_file() or run.compression_file.is_file():
            raise UserError(
                f"{run.path} holds an unfinished run. Continue it with resume={run.path}, "
                "or add overwrite=true."
            )
    if is_new:  # From here on, even a killed run can be resumed.
        run.write_config(_saved_config(settings), command)
    return run, is_new


def _check_expendable(run: RunFolder, settings: RunSettings) -> None:
    """Not even `overwrite` may delete what is no run's or what the new run reads, or a model for a score."""
    config = flatten(settings.model_dump(mode="json"))
    for key in keys_with(type(settings), Role.MODEL | Role.DATA):
        for path in (one.resolve() for one in paths_of(config.get(key) or [])):
            if path == run.path.resolve() or any(
                path.is_relative_to(one.resolve()) for one in run.contents()
            ):
                raise UserError(f"out={run.path} would replace {key}={path}. Choose another out=FOLDER.")
    if run.command() is None:
        raise UserError(f"{run.path} already holds {run.contents()[0].name}. Choose another out=FOLDER.")
    makes_its_like = type(settings) is TrainSettings or (
        type(settings) is CompressSettings and run.command() == "compress"
    )
    if not makes_its_like and (run.model.exists() or run.checkpoints.exists()):
        raise UserError(f"{run.path} holds a trained model. Choose another out=FOLDER.")


def _saved_config(settings: RunSettings) -> dict[str, Any]:
    """Without what ties it to this folder, so that it repeats the run elsewhere."""
    config = without_secrets(settings.model_dump(mode="json"))
    return (
        config
        | {"out": None, "overwrite": False, "trust_code": False}
        | ({"resume": None} if "resume" in config else {})
    )
