"""What all jobs of a sweep share, and the job for one point of its space."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bertlab.compose.overrides import Override, quoted
from bertlab.compose.request import Request
from bertlab.config.migration import CHANGED_DEFAULTS
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten, is_within, validate
from bertlab.config.secrets import masked, without_secrets
from bertlab.config.settings import TrainSettings
from bertlab.runs.trust import named_code
from bertlab.sweep.folder import SweepFolder
from bertlab.sweep.job import Job

Point = tuple[Override, ...]  # One value for each swept key.
Configure = Callable[[Request], dict[str, Any]]

PROGRAM = (sys.executable, "-m", "bertlab")
# These may differ when a job is resumed, and between the workers of one search.
PLACEMENT = keys_with(TrainSettings, Role.PLACEMENT | Role.REPORTING)


@dataclass(frozen=True)
class Template:
    request: Request  # Of a single run, with the overrides that no job varies.
    configure: Configure
    program: tuple[str, ...]
    defaults: Mapping[str, str]  # What the sweep began with, for keys whose default has changed since.

    @property
    def trains(self) -> bool:
        return "resume" in self.request.schema.model_fields

    def with_fixed(self, *overrides: Override) -> "Template":
        return replace(self, request=self.request.followed_by(*overrides))

    def request_at(self, point: Point) -> Request:
        request = self.request.followed_by(*point)
        config = flatten(self.configure(request)) if self.defaults else {}
        kept = (
            key
            for key in self.defaults
            if config.get(key, ...) == CHANGED_DEFAULTS.get(key) and key not in request.given
        )
        return request.followed_by(*(f"{key}={self.defaults[key]}" for key in kept))

    def config_at(self, point: Point) -> dict[str, Any]:
        """The checked config of that job, as its run folder will hold it."""
        return validate(self.request.schema, self.configure(self.request_at(point))).model_dump(mode="json")

    def job(self, folder: SweepFolder, name: str, point: Point, config: Mapping[str, Any], group: str) -> Job:
        logger = _shared_logger(config["logger"], folder.path, group, label(point) or name)
        added = tuple(Override("++", f"logger.{key}", quoted(value)) for key, value in logger.items())
        request = self.request_at((*point, *added))
        # A resumed run brings its own settings, among them the size that `auto` once chose.
        moved = [
            str(one)
            for one in request.overrides
            if is_within(one.key, (*PLACEMENT, "trust_code", "callbacks")) and one.text != "auto"
        ]
        # Code that a stored config names is imported only if the command names it too.
        named = named_code(
            {group: config.get(group) or {} for group in ("task", "callbacks", "optim", "logger", "distill")}
        )
        moved += [
            f"++{key}={name}"
            for key, name in named
            if key.removeprefix("distill.").count(".") < 3 and not name.startswith("bertlab.")
        ]
        return Job(
            folder,
            name,
            program=(*self.program, request.command, *request.flags),
            arguments=request.arguments,
            resume_arguments=tuple(moved) if self.trains else None,
            config=without_secrets({**config, "logger": config["logger"] | logger}),
        )


def label(point: Point) -> str:
    return " ".join(masked(f"{one.key}={_short(one.value)}") for one in point)


def _short(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "/".join(masked(str(value)).split("/")[-2:])  # Enough of a path to tell two runs apart.


def _shared_logger(logger: Mapping[str, Any], folder: Path, group: str, name: str) -> dict[str, str]:
    """The logger keys that put a sweep's runs side by side. What the user has set stays."""
    if logger["name"] != "wandb" or "_target_" in logger:
        return {}
    prefix = logger["run_name"] or os.environ.get("WANDB_NAME")
    return {
        "group": logger["group"] or os.environ.get("WANDB_RUN_GROUP") or group,
        "run_name": f"{prefix} {name}" if prefix else name,
        "dir": logger["dir"] or os.environ.get("WANDB_DIR") or str(folder),
    }
