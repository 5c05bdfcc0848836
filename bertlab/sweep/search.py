"""A Bayesian search: its study, the workers that share it, and its winner."""

import logging
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import optuna
from optuna.storages import BaseStorage
from optuna.study import StudyDirection
from optuna.trial import TrialState

from bertlab.compose.from_run import run_of
from bertlab.compose.overrides import Override
from bertlab.config.schema import differences, is_within
from bertlab.errors import RunError, UserError
from bertlab.runs.folder import RunFolder
from bertlab.runs.scores import format_score
from bertlab.sweep import direction
from bertlab.sweep.folder import SWEEP_FORMAT, SweepFolder, digest, job_settings, migrate_sweep
from bertlab.sweep.job import Failure, Outcome, check_data
from bertlab.sweep.settings import STORAGE_VARIABLE, SearchSettings, without_credentials
from bertlab.sweep.space import Space
from bertlab.sweep.study import SharedStudy, open_storage
from bertlab.sweep.supervision import StopSignal
from bertlab.sweep.template import PLACEMENT, Template
from bertlab.sweep.worker import Worker

log = logging.getLogger(__name__)

_HOLDOUT = Override("", "data.holdout", "0.1")


@dataclass(frozen=True)
class Search:
    folder: SweepFolder
    template: Template
    space: Space
    settings: SearchSettings  # Without its storage: a launcher may write this object to disk.
    name: str

    @classmethod
    def plan(cls, template: Template, space: Space, out: str | None, settings: SearchSettings) -> Self:
        """Check the space, and create the study or join it."""
        if not template.trains:
            raise UserError(
                f"bertlab {template.request.command} trains nothing to tune. Sweep a grid instead."
            )
        template = _with_holdout(template, space)
        config, *_ = (template.config_at(point) for point in space.probes())
        task = config["task"]
        # Each trial keeps a run's examples out of its holdout. Another teacher has no record of them.
        if (
            (teacher := config["distill"]["teacher"])
            and config["data"]["train"] is None
            and not run_of(teacher)
        ):
            log.warning("If the teacher was trained on this task's train split, it has seen the holdout.")

        os.environ[STORAGE_VARIABLE] = settings.storage or ""  # Every launcher passes the environment on.
        folder = SweepFolder.at(out, "search")
        check_data(map(RunFolder, folder.path.glob("trial_*")), "choose another out=FOLDER")
        location = without_credentials(settings.storage or folder.study_file.name)
        with folder.state("search") as state:
            storage = open_storage(folder.study_file)
            name, template, stored = _find_study(storage, settings.name, task["name"], template, space)
            wanted = _study_settings(template, space)
            mine = wanted | {"search.name": settings.name, "search.storage": location}
            _check_same(state.setdefault("settings", mine), mine, str(folder.path), "out=FOLDER")
            state["defaults"] = template.defaults
            name = name or f"{task['name']}_{digest(wanted)}"
            if stored is not None:
                _check_same(stored, wanted, name, "search.name")
            elif any(folder.path.glob("trial_*")):
                raise UserError(
                    f"The storage has lost the study of {folder.path}. Choose another out=FOLDER."
                )
            else:
                _create_study(storage, name, task, template.defaults, wanted)
        log.info("Searching %s in %s: study %s in %s", ", ".join(space.sweeps), folder.path, name, location)
        return cls(folder, template, space, settings.but(storage=None), name)

    @property
    def tasks(self) -> int:
        return 0 if self._open().is_over else self.settings.workers

    def work(self, number: int, stop: StopSignal) -> None:
        # Workers that share a server need not share a folder.
        group = self.name if os.environ.get(STORAGE_VARIABLE) else self.folder.path.name
        Worker(self._open(), self.space, self.settings, self.template, self.folder, group, stop).work()

    def outcome(self) -> Outcome:
        shared = self._open()
        finished, pruned = (len(shared.trials(state)) for state in (TrialState.COMPLETE, TrialState.PRUNED))
        failures = [Failure(*trial.user_attrs["error"]) for trial in shared.failed]
        lines = [f"\nTrials: {finished} finished, {pruned} pruned, {len(failures)} failed."]
        if finished:
            best = shared.study.best_trial
            point, metric = self.space.point(best.params), shared.study.user_attrs["metric"]
            request = self.template.request_at(point)
            command = ["bertlab", request.command, *request.flags, *request.arguments]
            lines += [
                f"Best: {shared.job_name(best)}, with {metric} {format_score(metric, best.value)}",
                *(f"  {one}" for one in point),
                f"Repeat it with:\n  {shlex.join(command)}",
            ]
        return Outcome("\n".join(lines), finished, failures, has_work_left=not shared.is_over)

    def _open(self) -> SharedStudy:
        try:
            study = optuna.load_study(study_name=self.name, storage=open_storage(self.folder.study_file))
        except KeyError:
            raise RunError(f"The storage has lost the study {self.name}.") from None
        return SharedStudy(study, self.settings.trials)


def _with_holdout(template: Template, space: Space) -> Template:
    if template.request.command == "pretrain":  # Its dev shards are already a share cut from the corpus.
        return template
    if template.config_at(next(space.probes()))["data"]["holdout"] is not None:
        return template
    if _HOLDOUT.key in template.request.given:
        raise UserError("A search is scored on data.holdout, so give it a share such as 0.1.")
    return template.with_fixed(_HOLDOUT)


def _study_settings(template: Template, space: Space) -> dict[str, Any]:
    """The settings that all trials share, and the ranges of the others."""
    fixed = job_settings(template.config_at(next(space.probes())))
    ranges = {key: str(one.text).replace(" ", "") for key, one in space.sweeps.items()}
    return {key: value for key, value in fixed.items() if not is_within(key, PLACEMENT)} | ranges


def _find_study(
    storage: BaseStorage, name: str | None, task: str, template: Template, space: Space
) -> tuple[str | None, Template, dict[str, Any] | None]:
    """The study to join, by `name` or else by its settings: its name, its template and what it stores."""
    pattern = re.escape(name) if name else re.escape(task) + "_[0-9a-f]{16}"
    for study in optuna.get_all_study_summaries(storage, include_best_trial=False):
        if re.fullmatch(pattern, study.study_name) and "settings" in study.user_attrs:
            stored = migrate_sweep(study.user_attrs)
            joined = replace(template, defaults={**stored["defaults"], **template.defaults})
            if name or not _changes(stored["settings"], _study_settings(joined, space)):
                return study.study_name, joined, stored["settings"]
    return name, template, None


def _create_study(
    storage: BaseStorage,
    name: str,
    task: Mapping[str, Any],
    defaults: Mapping[str, str],
    settings: Mapping[str, Any],
) -> None:
    goal = StudyDirection.MAXIMIZE if direction.is_maximized(task) else StudyDirection.MINIMIZE
    study = optuna.create_study(study_name=name, storage=storage, direction=goal, load_if_exists=True)
    study.set_user_attr("format", SWEEP_FORMAT)
    study.set_user_attr("defaults", defaults)
    study.set_user_attr("settings", settings)  # Last, as other workers take it for the sign of a whole study.


def _changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    # Format 1 kept `trainer.*`, which may differ between workers unless the search varies it.
    ignored = [key for key in stored if key.startswith("trainer.") and key not in wanted]
    return [*differences(job_settings(stored), job_settings(wanted), ignored).values()]


def _check_same(stored: Mapping[str, Any], wanted: Mapping[str, Any], holder: str, way_out: str) -> None:
    if changes := "".join(_changes(stored, wanted)[:8]):
        raise UserError(f"{holder} holds a search with other settings:{changes}\nChoose another {way_out}.")
