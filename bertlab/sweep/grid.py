"""Every combination of the swept values, each as one job."""

import logging
import os
import re
import subprocess
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from bertlab.compose.overrides import Override
from bertlab.errors import UserError, counted
from bertlab.sweep.folder import SweepFolder, digest
from bertlab.sweep.job import Job
from bertlab.sweep.liveness import StopSignal
from bertlab.sweep.outcome import Failure, Outcome
from bertlab.sweep.template import Template, identity, label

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
        keys = [digest([template.request.command, identity(config)]) for config in configs]
        for index, key in enumerate(keys):
            if keys.index(key) != index:
                raise UserError(f"Two jobs would have the same settings: {label(points[index])}.")

        folder = SweepFolder.at(out, "sweep")
        with folder.state("grid") as state:
            # A folder belongs to its settings, so a repeat can add values and never mistakes a job.
            names = state.setdefault("jobs", {})
            keys = [
                _known_as(key, template, config, names) for key, config in zip(keys, configs, strict=True)
            ]
            for key, point in zip(keys, points, strict=True):
                stem = re.sub(r"[^\w.=-]+", "_", f"{len(names)} {label(point)}".strip(), flags=re.ASCII)
                names.setdefault(key, stem[:_LONGEST_NAME])
        if others := len(names) - len(keys):
            log.warning("%s also keeps %s with other settings.", out, counted(others, "job"))
        jobs = [
            template.job(folder, names[key], point, config, group=folder.path.name)
            for key, point, config in zip(keys, points, configs, strict=True)
        ]
        if overwrite:
            if folder.has_running_jobs():
                raise UserError(f"Another sweep is running in {folder.path}. Stop it or wait for it.")
            for job in jobs:
                job.folder.clear()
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
        with self.folder.claim(job.name, stop) as claim:
            job.run(claim, stop)

    def outcome(self) -> Outcome:
        failures = [Failure.of(job.folder) for job in self.jobs if job.folder.status() != "finished"]
        finished = len(self.jobs) - len(failures)
        return Outcome(f"{finished} of {len(self.jobs)} jobs finished.", finished, failures, bool(failures))


def _known_as(key: str, template: Template, config: Mapping[str, Any], known: Container[str]) -> str:
    """A job that was begun in the default W&B project stays that job once WANDB_PROJECT names another."""
    earlier = digest([template.request.command, identity(config) | {"logger.project": "bertlab"}])
    is_from_variable = config["logger"]["project"] == os.environ.get("WANDB_PROJECT", "bertlab")
    return earlier if is_from_variable and key not in known and earlier in known else key
