"""The sweep's own Hydra config, and its launcher."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hydra.core.utils import JobStatus
from omegaconf import DictConfig, OmegaConf, open_dict

from bertlab import resources
from bertlab.compose import hints
from bertlab.compose.application import CONFIG_ERRORS, Application
from bertlab.compose.overrides import escaped, in_quotes, quoted
from bertlab.compose.request import Request
from bertlab.config.schema import flatten
from bertlab.config.secrets import without_secrets
from bertlab.runs.logs import configure_logging
from bertlab.sweep.settings import without_credentials
from bertlab.sweep.supervision import POLL_SECONDS, Stopped, StopSignal

if TYPE_CHECKING:
    from bertlab.sweep.grid import Grid
    from bertlab.sweep.search import Search


class Launcher:
    """Hands numbered tasks to Hydra's launcher: the jobs of a grid, or the workers of a search.

    A task's config has only its number, so no setting or credential reaches a launcher's logs.
    """

    def __init__(self, request: Request, config: Mapping[str, Any]) -> None:
        """The launcher's keys may refer to `config`, the first job's."""
        self._request, self._config = request, without_secrets(config)
        self._application = Application(request.command, "sweep", folders=tuple(request.search_path))
        self._settings = request.with_hydra_node(self._config).hydra.launcher

    @property
    def is_serial(self) -> bool:
        return self._settings._target_.endswith(".BasicLauncher")

    @property
    def is_slurm(self) -> bool:
        return self._settings._target_.endswith(".SlurmLauncher")

    @property
    def processes_per_task(self) -> int:
        with self._request.for_hydra([]):
            return (self._settings.get("nodes") or 1) * (self._settings.get("tasks_per_node") or 1)

    def search_config(self) -> dict[str, Any]:
        """The search's option, then what the user's configs have under `search`, then the command's keys."""
        typed = [one for one in self._request.overrides if one.top == "search"]
        with self._request.for_hydra([]):
            try:
                config = self._application.compose(
                    [str(one).lstrip("+") if one.key == "search" else str(one) for one in typed]
                )
            except CONFIG_ERRORS as error:
                raise hints.hydras_refusal(error, typed, self._application) from None
            for key, value in flatten(self._request.outline.get("search") or {}, "search.").items():
                if key not in self._request.given:
                    OmegaConf.update(config, key, value, force_add=True)
            return self._application.resolve(config)["search"]

    def launch(self, sweep: "Grid | Search", stop: StopSignal) -> list[str]:
        """Run all tasks, and return what went wrong outside the jobs themselves."""
        variables = self._request.hydra_setting("job.env_set") or {}
        config = self._application.compose(
            [
                f"hydra.sweep.dir={quoted(str(sweep.folder.path))}",
                f"hydra.job.name={quoted(self._request.with_hydra_node(self._config).hydra.job.name)}",
                *(f"++hydra.job.env_set.{name}={in_quotes(text)}" for name, text in variables.items()),
            ]
        )
        with open_dict(config):
            config.hydra.launcher = self._settings
            config.merge_with(escaped(self._config))
        try:
            numbers = [[f"number={number}"] for number in range(sweep.tasks)]
            returns = self._application.launch(config, _Task(sweep, stop), numbers)
            errors = [one._return_value for one in returns if one.status == JobStatus.FAILED]
        except Exception as error:
            errors = [error]
            # A launcher gives up at the first task that it loses, but the other jobs go on.
            while sweep.folder.has_running_jobs() and not stop.is_requested:
                time.sleep(POLL_SECONDS)
        return [without_credentials(f"{type(error).__name__}: {error}") for error in errors]


def make_importable() -> None:
    """Jobs and launchers start new interpreters, which would not find a checkout that is not installed."""
    root = resources.CONF.parent
    if (root / "bertlab").is_dir():
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))


@dataclass(frozen=True)
class _Task:
    """What the launcher calls: in the sweep's process, in another, or on another machine."""

    sweep: "Grid | Search"  # Launchers pickle it, some of them to disk.
    stop: StopSignal

    def __call__(self, config: DictConfig) -> None:
        configure_logging()
        with self.stop.noting_signals(), suppress(Stopped):
            self.sweep.work(config.number, self.stop)
