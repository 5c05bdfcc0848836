"""Trying candidates within a time budget. What is known so far is on disk, so a search can go on."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from bertlab.config.schema import Settings, validate
from bertlab.config.settings import CompressSettings
from bertlab.distill.search import Ladder, Trial, climb, separations
from bertlab.errors import RunError, UserError, first_line
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder, read_json
from bertlab.workflows.compress.candidates import INT8, ORIGINAL, Candidates
from bertlab.workflows.compress.judge import Judge, can_vouch
from bertlab.workflows.compress.speed import Stopwatch
from bertlab.workflows.compress.students import Source, Student, Students

log = logging.getLogger(__name__)

_SHARE_OF_TIME = 0.6  # Of what is left, for the next student. The first has the most to learn.
_PASSES_TO_REPORT = 3  # In passes of the original over the rows that choose.


class Slot(NamedTuple):
    """A student's part of the budget, in seconds."""

    start: float
    length: int


class State(Settings):
    """compression.json. It has no path, so that the folder can move."""

    format: Literal[1] = 1
    inputs: list[str]  # Hashes of the original's weights and of the data.
    dev_size: int
    seconds: float = 0.0
    trials: dict[str, Trial] = {}
    slots: dict[str, Slot] = {}

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        file = run.compression_file
        return validate(cls, read_json(file), prefix=f"{file}: ") if file.is_file() else None


@dataclass
class Search:
    """A resumed search takes all its steps again, and finds what came of the earlier ones in its `state`."""

    settings: CompressSettings
    run: RunFolder
    students: Students
    candidates: Candidates
    judge: Judge
    stopwatch: Stopwatch
    state: State
    started: float  # When the budget's clock stood at 0.
    trials: dict[str, Trial] = field(default_factory=dict)
    _trained: list[Source] = field(default_factory=list)  # The students that keep the score.

    def fastest(self) -> Trial:
        """Of those that keep the score, as the original does."""
        self.save()
        self._trial(ORIGINAL, self.candidates.in_float)
        self._trial(INT8, self.candidates.in_int8)
        if can_vouch(self.state.dev_size, self.settings.keep):
            students, gains = self.students, self.students.gains
            climb(
                separations(students.separable_layers, lambda k: self._attempt(students.separated(k))),
                Ladder(gains, self._attempt_smaller, students.first_place if gains else 0),
            )
        return self._best

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def save(self) -> None:
        self.state = self.state.but(seconds=self.seconds)
        atomic.write_json(self.run.compression_file, self.state.model_dump(mode="json"))

    @property
    def _best(self) -> Trial:
        return max((one for one in self.trials.values() if one.keeps), key=lambda one: one.speedup or 0)

    def _attempt_smaller(self, gain: float) -> bool | None:
        uncut = max(self.trials[name].speedup or 0 for name in (ORIGINAL, INT8))
        if gain * uncut < (self._best.speedup or 0):  # It could not win, so on to a smaller one.
            return True
        labeller = str(self.candidates.export_of(INT8)) if self.trials[INT8].keeps else None
        student = self.students.smaller(gain, self._trained, labeller)
        if (keeps := self._attempt(student)) is None and self.students.encoder:
            self.students = replace(self.students, tries_encoder=False)  # The fault may be that one's alone.
            return self._attempt_smaller(gain)
        return keeps

    def _attempt(self, student: Student, *, may_go_on: bool = True) -> bool | None:
        """None if it failed, or if there is no time for it."""
        if student.name not in self.state.slots:
            if (length := self._seconds_for_a_student()) is None:
                return None
            self.state = self.state.but(slots=self.state.slots | {student.name: Slot(self.seconds, length)})
            self.save()
        trial, run = self._trial(student.name, lambda: self._train(student)), self.run.candidate(student.name)
        if trial.keeps and student.as_source:
            self._trained.append(replace(student.as_source, location=str(run.path)))
        is_near = not trial.keeps and trial.interval and trial.interval[1] >= self.settings.keep
        if is_near and may_go_on and run.read_results()["steps"] < self.candidates.shared["max_steps"]:
            # More training is likelier to help than a larger student, which would get less of it.
            return self._attempt(self.students.longer(student, str(run.path)), may_go_on=False)
        return None if trial.verdict == "failed" else trial.keeps

    def _seconds_for_a_student(self) -> int | None:
        """Of training. None if there is no time for a student that would be worth its judging."""
        judging = self.trials[INT8].seconds or 0
        reporting = _PASSES_TO_REPORT * self.state.dev_size / self.stopwatch.reference_rate
        left = self.settings.budget_seconds - self.seconds - judging - reporting
        if left < judging:
            return None
        has_time_for_two = (1 - _SHARE_OF_TIME) * left > 2 * judging
        return math.ceil(left * (_SHARE_OF_TIME if has_time_for_two else 1))

    def _train(self, student: Student) -> str:
        slots = self.state.slots
        # Another seed gives it other rows first than the student that it may be cut from.
        seed, (start, length) = self.settings.seed + list(slots).index(student.name), slots[student.name]
        command = self.candidates.student(
            student.name, student.keys | {"time_budget": f"{length}s", "seed": seed}
        )
        trained = self.run.candidate(student.name).read_results()["seconds"]
        self.started -= max(0, start + trained - self.seconds)  # A kill leaves no note of the time.
        return command

    def _trial(self, name: str, make: Callable[[], str]) -> Trial:
        if name not in self.state.trials:
            log.info("Trying %s.", name)
            started = time.monotonic()
            try:
                command = make()
                trial = self._judged(name).but(command=command)
                log.info(
                    "%s: %s, with %.1f%% at %.1fx.",
                    name,
                    trial.verdict,
                    100 * (trial.kept or 0),
                    trial.speedup,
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

    def _judged(self, name: str) -> Trial:
        export = self.candidates.export_of(name)
        speedup, _ = self.stopwatch.speedup(export)
        if name == ORIGINAL:
            return Trial(name=name, verdict="keeps", kept=1.0, speedup=speedup)
        kept = self.judge.kept(self.judge.scores(export))
        verdict = kept.verdict(self.settings.keep)
        if name == INT8 and verdict == "too few rows":  # Its gate has found its outputs near the original's.
            verdict = "keeps"
        return Trial(name=name, verdict=verdict, kept=kept.share, interval=kept.interval, speedup=speedup)
