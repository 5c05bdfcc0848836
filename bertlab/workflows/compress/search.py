"""Trying candidates within a time budget. What is known so far is on disk, so a search can go on."""

import logging
import math
import shlex
import shutil
import time
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from bertlab.config.schema import Settings, as_list, put, validate
from bertlab.config.settings import CompressSettings, TrainSettings
from bertlab.distill.search import Ladder, Trial, climb, separations
from bertlab.errors import RunError, UserError, first_line
from bertlab.inference.export import export
from bertlab.inference.gate import Gate
from bertlab.interop.load import open_model
from bertlab.interop.onnx.manifest import Manifest
from bertlab.reports.frontier import describe_interval
from bertlab.reports.model_card import write_export_card
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder, read_json
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.sequence.base import LabelledTask
from bertlab.tasks.setup import stored_input_encoder
from bertlab.training.runtime.world import World
from bertlab.workflows.compress.judge import Judge, can_vouch
from bertlab.workflows.compress.speed import Stopwatch
from bertlab.workflows.compress.students import Source, Student, Students
from bertlab.workflows.train import train

log = logging.getLogger(__name__)

ORIGINAL, INT8 = "original", "int8"
STATE_FORMAT = 1
_SHARE_OF_TIME = 0.6  # Of what is left, for the next student. The first has the most to learn.
_PASSES_TO_REPORT = 3  # In passes of the original over the rows that choose.


class State(Settings):
    """compression.json."""

    format: int = STATE_FORMAT
    data: list[str]  # Digests.
    dev_size: int
    seconds: float = 0.0
    trials: dict[str, Trial] = {}
    keys: dict[str, dict[str, Any]] = {}  # Of each student that has begun.

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        file = run.compression_file
        return validate(cls, read_json(file), prefix=f"{file}: ") if file.is_file() else None


@dataclass
class Search:
    """A resumed search takes all its steps again, and finds what came of the earlier ones in its `state`."""

    settings: CompressSettings
    run: RunFolder
    world: World
    students: Students
    judge: Judge
    stopwatch: Stopwatch
    shared: Mapping[str, Any]  # The config that the students' keys change.
    state: State
    started: float  # When the budget's clock stood at 0.
    trials: dict[str, Trial] = field(default_factory=dict)
    _trained: list[Source] = field(default_factory=list)  # The students that keep the score.

    def fastest(self) -> Trial:
        """Of those that keep the score, as the original does."""
        self.save()
        self._shared_folder.write_config(self.shared, "train")
        self._trial(ORIGINAL, self._export_original)
        self._trial(INT8, self._quantise_original)
        if can_vouch(self.state.dev_size, self.settings.keep):
            gains = self.students.gains
            climb(
                separations(
                    self.students.separable_layers, lambda k: self._attempt(self.students.separated(k))
                ),
                Ladder(gains, self._attempt_smaller, self.students.first_place if gains else 0),
            )
        return self._best

    def export_of(self, name: str) -> Path:
        return self.run.candidate(name).export

    def save(self) -> None:
        self.state = self.state.but(seconds=time.monotonic() - self.started)
        atomic.write_json(self.run.compression_file, self.state.model_dump(mode="json"))

    @property
    def _best(self) -> Trial:
        return max((one for one in self.trials.values() if one.keeps), key=lambda one: one.speedup or 0)

    @property
    def _shared_folder(self) -> RunFolder:
        return self.run.candidate("shared")

    def _attempt_smaller(self, gain: float) -> bool | None:
        fastest_per_flop = max(self.trials[name].speedup or 0 for name in (ORIGINAL, INT8))
        if gain * fastest_per_flop < (self._best.speedup or 0):  # It could not win, so on to a smaller one.
            return True
        labeller = str(self.export_of(INT8)) if self.trials[INT8].keeps else None
        return self._attempt(self.students.smaller(gain, self._trained, labeller))

    def _attempt(self, student: Student, *, may_go_on: bool = True) -> bool | None:
        if student.name not in self.state.keys:
            if (seconds := self._seconds_for_a_student()) is None:
                return None
            # Another seed gives it other rows first than the student that it may be cut from.
            own = {"time_budget": f"{seconds}s", "seed": self.settings.seed + len(self.state.keys)}
            self.state = self.state.but(keys=self.state.keys | {student.name: student.keys | own})
            self.save()
        trial, run = (
            self._trial(student.name, lambda: self._train(student.name)),
            self.run.candidate(student.name),
        )
        if trial.keeps and student.as_source:
            self._trained.append(replace(student.as_source, location=str(run.path)))
        is_near = (
            trial.verdict == "falls short" and trial.interval and trial.interval[1] >= self.settings.keep
        )
        if is_near and may_go_on and run.read_results()["steps"] < self.shared["max_steps"]:
            # More training is likelier to help than a larger student, which would get less of it.
            return self._attempt(self.students.longer(student, str(run.path)), may_go_on=False)
        return None if trial.verdict == "failed" else trial.keeps

    def _seconds_for_a_student(self) -> int | None:
        """Of training. None if there is no time for a student that would be worth its judging."""
        judging = self.trials[INT8].seconds or 0
        reporting = _PASSES_TO_REPORT * self.state.dev_size / self.stopwatch.reference_rate
        left = self.settings.budget_seconds - (time.monotonic() - self.started) - judging - reporting
        if left < judging:
            return None
        has_time_for_two = (1 - _SHARE_OF_TIME) * left > 2 * judging
        return math.ceil(left * (_SHARE_OF_TIME if has_time_for_two else 1))

    def _trial(self, name: str, make: Callable[[], str]) -> Trial:
        """`make` writes the candidate's export, and returns the commands that would."""
        if name not in self.state.trials:
            log.info("Trying %s.", name)
            started = time.monotonic()
            try:
                trial = self._judged(name, make())
                interval = f" ({describe_interval(trial.interval)})" if trial.interval else ""
                log.info(
                    "%s keeps %.1f%%%s at %.1fx: %s.",
                    name,
                    100 * (trial.kept or 0),
                    interval,
                    trial.speedup,
                    trial.verdict,
                )
            except (UserError, RunError) as error:
                if name == ORIGINAL:
                    raise
                trial = Trial(name=name, verdict="failed", error=first_line(error))
                log.warning("%s failed: %s", name, error)
            trial = trial.but(seconds=round(time.monotonic() - started, 1))
            self.state = self.state.but(trials=self.state.trials | {name: trial})
            self.save()
        self.trials[name] = self.state.trials[name]
        return self.trials[name]

    def _judged(self, name: str, command: str) -> Trial:
        speedup, _ = self.stopwatch.speedup(self.export_of(name))
        if name == ORIGINAL:
            return Trial(name=name, verdict="keeps", kept=1.0, speedup=speedup, command=command)
        kept = self.judge.kept(self.judge.scores(self.export_of(name)))
        verdict = kept.verdict(self.settings.keep)
        if name == INT8 and verdict == "too few rows":  # Its gate has found its outputs near the original's.
            verdict = "keeps"
        return Trial(
            name=name,
            verdict=verdict,
            kept=kept.share,
            interval=kept.interval,
            speedup=speedup,
            command=command,
        )

    def _export_original(self) -> str:
        location = self.students.original.location
        _export(location, self.export_of(ORIGINAL))
        return _command("export", {"checkpoint": location, "out": self.export_of(ORIGINAL)})

    def _quantise_original(self) -> str:
        original, keep = self.students.original, self.settings.keep
        self._quantise(original.location, self.export_of(ORIGINAL), self.export_of(INT8), keep)
        files = original.splits().files
        keys = {"checkpoint": original.location, "int8": True, "keep": keep, "data.train": files("train")}
        return _command("export", keys | {"data.dev": files("dev"), "out": self.export_of(INT8)})

    def _train(self, name: str) -> str:
        run, keys, config = self.run.candidate(name), self.state.keys[name], deepcopy(dict(self.shared))
        for key, value in keys.items():
            put(config, key, value)
        place = (
            {"out": None, "resume": str(run.path)} if run.request_file.exists() else {"out": str(run.path)}
        )
        train(validate(TrainSettings, config | place), self.world)
        atomic.remove(run.checkpoints)  # Three times the model's size, and its run is finished.
        _export(str(run.path), run.export)
        keep = round((1 + self.settings.keep) / 2, 4)  # int8 may cost half of what may be lost.
        exporting: dict[str, Any] = {"checkpoint": run.path}
        try:
            self._quantise(str(run.path), run.export, run.export, keep)
            exporting |= {"int8": True, "keep": keep}
        except RunError:
            log.info("%s does not bear int8, so it stays in float.", name)
        training = _command("train", keys | {"out": run.path}, "--config-path", str(self._shared_folder.path))
        return f"{training} && {_command('export', exporting | {'out': run.export})}"

    def _quantise(self, location: str, in_float: Path, folder: Path, keep: float) -> None:
        original, stored = self.students.original, open_model(location)
        task = original.task.for_model(stored)
        if isinstance(task, LabelledTask):  # The gate reads a graph's outputs in their own order.
            task = task.but(labels=[name.removeprefix("LABEL_") for name in stored.labels])
        task = task.calibrated(Calibration.of(stored))
        data = original.data.but(dev_size=self.state.dev_size)
        gate = Gate(data, keep, original.history.seen, unlabelled=original.unlabelled)
        length = None if stored.recipe else data.max_length
        texts = gate.read(task, stored_input_encoder(task, stored, stored.tokenizer(), length))
        with atomic.atomic_path(folder) as aside:
            shutil.copytree(in_float, aside)
            about = gate.quantise(aside, Manifest.read(aside), texts).write(aside)
            write_export_card(aside, about, Path(stored.location))


def _export(location: str, folder: Path) -> None:
    stored = open_model(location)
    with atomic.atomic_path(folder) as aside:
        aside.mkdir()
        write_export_card(aside, export(stored, location, aside), Path(stored.location))


def _command(name: str, keys: Mapping[str, Any], *flags: str) -> str:
    """As a shell and then Hydra read it."""

    def typed(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(repr(str(one)) for one in value)}]" if value[1:] else typed(value[0])
        return str(value).lower() if isinstance(value, bool) else str(value)

    given = (f"{key}={typed(value)}" for key, value in keys.items() if as_list(value))
    return shlex.join(["bertlab", name, *flags, *given])
