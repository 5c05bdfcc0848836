"""A Bayesian search: its study, the workers that share it, and its winner."""

import logging
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import optuna
from optuna.study import StudyDirection
from optuna.trial import TrialState

from bertlab.compose.overrides import Override
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten
from bertlab.errors import RunError, UserError
from bertlab.runs.scores import format_score
from bertlab.sweep import direction
from bertlab.sweep.credentials import STORAGE_VARIABLE, without_credentials
from bertlab.sweep.folder import SweepFolder, digest
from bertlab.sweep.liveness import StopSignal
from bertlab.sweep.outcome import Failure, Outcome
from bertlab.sweep.settings import SearchSettings
from bertlab.sweep.space import Space
from bertlab.sweep.study import SharedStudy, open_storage
from bertlab.sweep.template import Template, identity, is_placement
from bertlab.sweep.worker import Worker

log = logging.getLogger(__name__)

_HOLDOUT = Override("", "data.holdout", "0.1")


@dataclass(frozen=True)
class Search:
    folder: SweepFolder
    template: Template
    space: Space
    settings: SearchSettings  # Without its secrets: a launcher may write this object to disk.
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
        if flatten(config).get("distill.teacher"):
            log.warning("If the teacher was trained on all of train, it has seen the held-out examples.")
        described = {key: value for key, value in identity(config).items() if not is_placement(key)}
        described |= {key: str(one.text).replace(" ", "") for key, one in space.sweeps.items()}
        name = settings.name or f"{config['task']['name']}_{digest(described)}"

        os.environ[STORAGE_VARIABLE] = settings.storage or ""  # Every launcher passes the environment on.
        folder = SweepFolder.at(out, "search")
        public = settings.but(**dict.fromkeys(keys_with(SearchSettings, Role.SECRET)))
        search = cls(folder, template, space, public, name)
        storage = without_credentials(settings.storage or folder.study_file.name)
        with folder.state("search") as state:
            mine = described | {"search.name": settings.name, "search.storage": storage}
            _check_same(state.setdefault("settings", mine), mine, str(folder.path), "out=FOLDER")
            study = search._create_or_join(config["task"])
            _check_same(study.user_attrs.get("settings", described), described, name, "search.name")
            study.set_user_attr("settings", described)
        log.info("Searching %s in %s: study %s in %s", ", ".join(space.sweeps), folder.path, name, storage)
        return search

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
            best, request = shared.study.best_trial, self.template.request
            point, metric = self.space.point(best.params), shared.study.user_attrs["metric"]
            command = ["bertlab", request.command, *request.flags, *request.arguments, *map(str, point)]
            lines += [
                f"Best: {shared.job_name(best)}, with {metric} {format_score(metric, best.value)}",
                *(f"  {one}" for one in point),
                f"Repeat it with:\n  {shlex.join(command)}",
            ]
        return Outcome("\n".join(lines), finished, failures, has_work_left=not shared.is_over)

    def _storage(self) -> optuna.storages.BaseStorage:
        return open_storage(os.environ.get(STORAGE_VARIABLE) or None, self.folder.study_file)

    def _open(self) -> SharedStudy:
        try:
            study = optuna.load_study(study_name=self.name, storage=self._storage())
        except KeyError:
            raise RunError(f"The storage has lost the study {self.name}.") from None
        return SharedStudy(study, self.settings.trials)

    def _create_or_join(self, task: Mapping[str, Any]) -> optuna.Study:
        storage = self._storage()
        if self.name in optuna.get_all_study_names(storage):
            return optuna.load_study(study_name=self.name, storage=storage)
        if any(self.folder.path.glob("trial_*")):
            raise UserError(
                f"The storage has lost the study of {self.folder.path}. Choose another out=FOLDER."
            )
        goal = StudyDirection.MAXIMIZE if direction.is_maximized(task) else StudyDirection.MINIMIZE
        return optuna.create_study(study_name=self.name, storage=storage, direction=goal, load_if_exists=True)


def _with_holdout(template: Template, space: Space) -> Template:
    if template.request.command == "pretrain":  # Its dev shards are already a share cut from the corpus.
        return template
    if template.config_at(next(space.probes()))["data"]["holdout"] is not None:
        return template
    if _HOLDOUT.key in template.request.given:
        raise UserError("A search is scored on data.holdout, so give it a share such as 0.1.")
    return template.with_fixed(_HOLDOUT)


def _check_same(before: Mapping[str, Any], now: Mapping[str, Any], holder: str, way_out: str) -> None:
    keys = [key for key in {**before, **now} if before.get(key) != now.get(key)]
    if keys:
        changes = "".join(f"\n  {key}: {before.get(key)} -> {now.get(key)}" for key in keys[:8])
        raise UserError(f"{holder} holds a search with other settings:{changes}\nChoose another {way_out}.")
