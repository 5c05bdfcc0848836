"""Every combination of the swept values, each as one job."""

import logging
import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, product
from pathlib import PurePosixPath
from typing import Any, Self

from bertlab.compose.overrides import Override
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import DistillSettings
from bertlab.errors import UserError, counted
from bertlab.sweep.folder import SweepFolder, digest, job_settings
from bertlab.sweep.job import Failure, Job, Outcome, check_data
from bertlab.sweep.supervision import StopSignal
from bertlab.sweep.template import Template, label

log = logging.getLogger(__name__)

_LONGEST_NAME = 80


@dataclass(frozen=True)
class Grid:
    folder: SweepFolder
    jobs: list[Job]
    pending: list[Job]

    @classmethod
    def plan(
        cls,
        template: Template,
        swept: Sequence[Override],
        out: str | None,
        overwrite: bool,
        subdir: str | None,
    ) -> Self:
        """Check every job's settings before anything is written or started. `subdir` names the jobs."""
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

        def name_of(index: int, number: int) -> str:
            if not subdir:
                name = f"{number} {label(points[index])}".strip()
                return re.sub(r"[^\w.=-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
            job = template.request_at(points[index])
            return PurePosixPath(
                str(job.interpolated(subdir, without_secrets(configs[index]), number))
            ).as_posix()

        _check_names([name_of(index, index) for index in range(len(points))])
        folder = SweepFolder.at(out, "sweep")
        with folder.state("grid", configs) as state:
            names = _job_names(state, settings, name_of)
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
        failures = [
            Failure.of(job.folder, job.name) for job in self.jobs if job.folder.status() != "finished"
        ]
        finished = len(self.jobs) - len(failures)
        return Outcome(f"{finished} of {len(self.jobs)} jobs finished.", finished, failures, bool(failures))


def _job_names(
    state: dict[str, Any], settings: Sequence[dict[str, Any]], name_of: Callable[[int, int], str]
) -> list[str]:
    """A name belongs to its settings, so a repeat can add values and never mistakes a job."""

    def key_of(one: Mapping[str, Any]) -> str:
        return digest({key: value for key, value in one.items() if value is not None})

    jobs = state.setdefault("jobs", {})
    names = {key_of(job_settings(stored)): name for name, stored in jobs.items()}
    earlier = [*jobs, *state.get("digests", {}).values()]
    taken = {name.partition("_")[0] for name in earlier}
    first = 0 if all(map(str.isdigit, taken)) else len(earlier)  # The user's own names show no number.
    numbers = (number for number in count(first) if str(number) not in taken)
    for index, one in enumerate(settings):
        if key_of(one) not in names:
            names[key_of(one)] = name = name_of(index, next(numbers))
            earlier.append(name)
            jobs[name] = one
    _check_names(earlier)
    return [names[key_of(one)] for one in settings]


def _check_names(names: Sequence[str]) -> None:
    paths = Counter(map(PurePosixPath, names))
    for path, uses in paths.items():
        if (
            not path.parts
            or path.is_absolute()
            or path.parts[0] == "logs"
            or any(part[0] == "." for part in path.parts)
        ):
            raise UserError(
                f"hydra.sweep.subdir gives {path}, which cannot be a job's folder within the sweep's."
            )
        if uses > 1 or paths.keys() & set(path.parents):
            raise UserError(
                f"Different jobs would share {path}. Add ${{hydra.job.num}} to hydra.sweep.subdir."
            )
