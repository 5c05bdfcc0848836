"""One worker of a search: it asks for a trial, watches its job, and tells the result."""

import csv
import logging
import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse

import optuna
from optuna.exceptions import StorageInternalError, UpdateFinishedTrialError
from optuna.pruners import MedianPruner
from optuna.samplers import BaseSampler, PartialFixedSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from bertlab.errors import RunError, UserError
from bertlab.runs.folder import RunFolder
from bertlab.sweep.folder import SweepFolder, digest
from bertlab.sweep.job import Failure, Job
from bertlab.sweep.settings import SearchSettings
from bertlab.sweep.space import Space
from bertlab.sweep.study import SharedStudy, beat, silence_of
from bertlab.sweep.supervision import Stopped, StopSignal
from bertlab.sweep.template import Template, label

log = logging.getLogger(__name__)

_FAILURES_TO_GIVE_UP = 3
_BEATS_PER_GRACE = 4
_IDLE_SECONDS = 0.5


@dataclass(frozen=True)
class Worker:
    shared: SharedStudy
    space: Space
    settings: SearchSettings
    template: Template
    folder: SweepFolder
    group: str
    stop: StopSignal

    def work(self) -> None:
        """Until the study is over, since the trial of a worker that dies last still needs another."""
        self.shared.study.pruner = MedianPruner(n_startup_trials=self.settings.random_trials)
        failed_before = len(self.shared.failed)
        while not self.stop.is_requested and not self.shared.is_over:
            for orphan in filterfalse(self._is_alive, self.shared.trials(TrialState.RUNNING)):
                self.shared.retry(orphan)
            failures = len(self.shared.failed) - failed_before
            if failures >= _FAILURES_TO_GIVE_UP and not self.shared.trials(TrialState.COMPLETE):
                raise RunError(f"{failures} trials failed and none finished, so the search stops.")
            if (trial := self.shared.ask()) is None:
                time.sleep(_IDLE_SECONDS)
                continue
            try:
                self._run(trial)
            except Stopped:
                self.shared.retry(trial)
            except UpdateFinishedTrialError:
                name = self.shared.job_name(trial)
                log.warning("[%s] This worker fell silent, and the trial was queued again.", name)

    @property
    def _place(self) -> str:
        return f"{socket.gethostname()}:{self.folder.path.resolve()}"

    def _is_alive(self, trial: FrozenTrial) -> bool:
        if trial.user_attrs.get("place") == self._place:
            return self.folder.is_claimed(self.shared.job_name(trial))
        return silence_of(trial) < self.settings.grace

    def _sampler(self, index: int) -> BaseSampler:
        # A seed for each trial: with one for all, every worker and restart would repeat the same draws.
        seed = int(digest([self.settings.seed, index])[:8], 16)
        sampler = TPESampler(n_startup_trials=self.settings.random_trials, seed=seed, constant_liar=True)
        return PartialFixedSampler(self.space.start, sampler) if index == 0 else sampler

    def _run(self, trial: optuna.Trial) -> None:
        study, name = self.shared.study, self.shared.job_name(trial)
        with self.folder.claim(name, self.stop):
            trial.set_user_attr("place", self._place)
            study.sampler = self._sampler(self.shared.index(trial))
            self.space.suggest(trial)
            point = self.space.point(trial.params)
            log.info("[%s] %s", name, label(point))
            if twin := self._finished_twin(trial):
                log.info(
                    "[%s] The same settings as %s, whose score it takes.", name, self.shared.job_name(twin)
                )
                study.tell(trial, twin.value)
                return
            try:
                job = self.template.job(self.folder, name, point, self.template.config_at(point), self.group)
            except UserError as error:  # Each value is allowed, but not this combination.
                self._fail(trial, Failure(name, str(error), is_mistake=True))
                return
            watch = self._watcher(trial, job)
            job.run(self.stop, watch)
            watch()  # The last validation may have come after the last look.
            self._tell(trial, job.folder)

    def _finished_twin(self, trial: optuna.Trial) -> FrozenTrial | None:
        finished = self.shared.trials(TrialState.COMPLETE)
        return next((other for other in finished if other.params == trial.params), None)

    def _watcher(self, trial: optuna.Trial, job: Job) -> Callable[[], bool]:
        """Reports signs of life and new validations, and says whether the job should be pruned."""
        reported, last_beat = 0, -math.inf

        def watch() -> bool:
            with suppress(StorageInternalError):  # An SQL server is away. The next look catches up.
                return look()
            return False

        def look() -> bool:
            nonlocal reported, last_beat
            if time.monotonic() - last_beat > self.settings.grace / _BEATS_PER_GRACE:
                beat(trial)
                last_beat = time.monotonic()
            # By validation and not by step, which means something else at another batch size.
            news = _validations(job.folder)[reported:]
            for score in news:
                trial.report(score, reported)
                reported += 1
            return bool(news) and self.settings.prune and trial.should_prune()

        return watch

    def _tell(self, trial: optuna.Trial, run: RunFolder) -> None:
        status = run.status()
        if status == "finished" and (objective := run.read_results().get("objective")) is not None:
            metric = run.read_results()["objective_metric"]
            self.shared.study.set_user_attr("metric", f"{metric['split']}/{metric['name']}")
            self.shared.study.tell(trial, objective)
        elif status == "finished":
            self._fail(trial, Failure(run.path.name, "Its objective is undefined.", is_mistake=False))
        elif status == "pruned":
            log.info("[%s] Pruned: it is behind the median of the finished trials.", run.path.name)
            self.shared.study.tell(trial, state=TrialState.PRUNED)
        elif self.stop.is_requested:
            raise Stopped
        else:
            self._fail(trial, Failure.of(run))

    def _fail(self, trial: optuna.Trial, failure: Failure) -> None:
        trial.set_user_attr("error", list(failure))
        self.shared.study.tell(trial, state=TrialState.FAIL)


def _validations(run: RunFolder) -> list[float]:
    with suppress(FileNotFoundError), run.metrics_file.open(newline="", encoding="utf-8") as file:
        return [float(row["objective"]) for row in csv.DictReader(file) if row.get("objective")]
    return []
