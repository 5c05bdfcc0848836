"""Every combination of the swept values, each as one job."""

import logging
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from typing import Any, Self

from bertlab.compose.overrides import Override
from bertlab.config.settings import DistillSettings
from bertlab.errors import UserError, counted
from bertlab.sweep.folder import SweepFolder, digest, job_settings
from bertlab.sweep.job import Failure, Job, Outcome, check_data
from bertlab.sweep.supervision import StopSignal
from bertlab.sweep.template import Point, Template, label

log = logging.getLogger(__name__)

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Grid:
    folder: SweepFolder
    jobs: list[Job]
    pending: list[Job]

    @classmethod
    def plan(cls, template: Template, swept: Sequence[Override], out: str | None, overwrite: bool) -> Self:
        """Check every job's settings before anything is written or started."""
        points = list(product(*(one.choices(template.request.groups) for one in swept)))
        if not points:
            raise UserError(f"{' '.join(map(str, swept))} leaves no job to run.")
        configs = [template.config_at(point) for point in points]
        settings = [job_settings(config) for config in configs]
        for index, one in enumerate(settings):
            if settings.index(one) != index:
                raise UserError(f"Two jobs would have the same settings: {label(points[index])}.")
            if distill := configs[index].get("distill"):
                try:
                    DistillSettings.model_validate(distill).check_weights()
                except UserError as error:
                    raise UserError(f"In the job {label(points[index])}: {error}") from None

        folder = SweepFolder.at(out, "sweep")
        with folder.state("grid", configs) as state:
            names = _job_names(state, settings, points)
        if others := len(state["jobs"]) + len(state.get("digests", ())) - len(names):
            log.warning("%s also keeps %s with other settings.", out, counted(others, "job"))
        jobs = [
            template.job(folder, name, point, config, group=folder.path.name)
            for name, point, config in zip(names, points, configs, strict=True)
        ]
        if overwrite:
            if folder.has_running_jobs():
                raise UserError(f"Another sweep is running in {folder.path}. Stop it or wait for it.")
            for job in jobs:
                job.folder.clear()
        check_data([job.folder for job in jobs], "add overwrite=true, or choose another out=FOLDER")
        pending = [job for job in jobs if job.folder.status() != "finished"]
        finished = len(jobs) - len(pending)
        log.info("%s in %s, %d already finished", counted(len(jobs), "job"), folder.path, finished)
        return cls(folder, jobs, pending)

    @property
    def tasks(self) -> int:
        return len(self.pending)

    def work(self, number: int, stop: StopSignal) -> None:
        job = self.pending[number]
        if int(os.environ.get("SLURM_PROCID", 0)):  # A further process of the job; the first keeps the books.
            if not stop.is_requested:
                subprocess.run(job.command(), check=False)
            return
        with self.folder.claim(job.name, stop):
            job.run(stop)

    def outcome(self) -> Outcome:
        failures = [Failure.of(job.folder) for job in self.jobs if job.folder.status() != "finished"]
        finished = len(self.jobs) - len(failures)
        return Outcome(f"{finished} of {len(self.jobs)} jobs finished.", finished, failures, bool(failures))


def _job_names(
    state: dict[str, Any], settings: Sequence[dict[str, Any]], points: Sequence[Point]
) -> list[str]:
    """A name belongs to its settings, so a repeat can add values and never mistakes a job."""

    def key_of(one: Mapping[str, Any]) -> str:
        return digest({key: value for key, value in one.items() if value is not None})

    jobs = state.setdefault("jobs", {})
    names = {key_of(job_settings(stored)): name for name, stored in jobs.items()}
    taken = {name.partition("_")[0] for name in (*jobs, *state.get("digests", {}).values())}
    numbers = (number for number in map(str, count()) if number not in taken)
    for one, point in zip(settings, points, strict=True):
        if key_of(one) not in names:
            stem = re.sub(r"[^\w.=-]+", "_", f"{next(numbers)} {label(point)}".strip(), flags=re.ASCII)
            names[key_of(one)] = name = stem[:_LONGEST_NAME]
            jobs[name] = one
    return [names[key_of(one)] for one in settings]
