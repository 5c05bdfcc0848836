"""The sweep's own Hydra config, and its launcher."""

import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from bertlab import resources
from bertlab.compose.overrides import Override, quoted
from bertlab.compose.request import CONFIG_ERRORS, Request, own_hydra
from bertlab.errors import UserError, did_you_mean, first_line
from bertlab.runs.logs import configure_logging
from bertlab.sweep.settings import without_credentials
from bertlab.sweep.supervision import POLL_SECONDS, Stopped, StopSignal
from hydra_plugins.bertlab_sweeper import BertlabSweeper

if TYPE_CHECKING:
    from bertlab.sweep.grid import Grid
    from bertlab.sweep.search import Search

_LAUNCHER_KEYS = ("hydra/launcher", "hydra.launcher.", "hydra.job.env_set.", "hydra.job.name")
_EXTRAS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}


class Launcher:
    def __init__(self, request: Request, overrides: Sequence[Override]) -> None:
        with own_hydra(resources.CONF):
            # Kept apart from the global instance, which composing a job's config needs for itself.
            self._hydra: Any = GlobalHydra.instance().hydra
        Plugins.instance().register(BertlabSweeper)  # Hydra's scan misses an editable install.
        folders = ",".join(quoted(f"file://{folder}") for folder in request.search_path)
        self._search_path = f"hydra.searchpath=[{folders}]"
        self._overrides = overrides
        for override in overrides:
            if not override.key.startswith(_LAUNCHER_KEYS):
                raise UserError(f"{override.key} has no effect on a sweep. Use out=, or hydra/launcher=.")
        self._config = self._compose(overrides, "hydra.launcher")

    @property
    def is_serial(self) -> bool:
        return self._config["_target_"].endswith(".BasicLauncher")

    @property
    def is_slurm(self) -> bool:
        return self._config["_target_"].endswith(".SlurmLauncher")

    @property
    def processes_per_task(self) -> int:
        return (self._config.get("nodes") or 1) * (self._config.get("tasks_per_node") or 1)

    def search_config(self, overrides: Iterable[Override]) -> dict[str, Any]:
        return self._compose(overrides, "search")

    def launch(self, sweep: "Grid | Search", stop: StopSignal) -> list[str]:
        """Run all tasks, and return what went wrong outside the jobs themselves."""
        own = [f"hydra.sweep.dir={quoted(str(sweep.folder.path))}", f"hydra.sweeper.tasks={sweep.tasks}"]
        overrides = [self._search_path, *map(str, self._overrides), *own]
        try:
            returns = self._hydra.multirun("sweep", _Task(sweep, stop), overrides)
            errors = [one._return_value for one in returns if one.status == JobStatus.FAILED]
        except Exception as error:
            errors = [error]
            # A launcher gives up at the first task that it loses, but the other jobs go on.
            while sweep.folder.has_running_jobs() and not stop.is_requested:
                time.sleep(POLL_SECONDS)
        return [without_credentials(f"{type(error).__name__}: {error}") for error in errors]

    def _compose(self, overrides: Iterable[Override], node: str) -> Any:
        overrides = list(overrides)
        try:
            config = self._hydra.compose_config(
                "sweep", [self._search_path, *map(str, overrides)], run_mode=RunMode.RUN
            )
            # A launcher's keys can refer to what is known only once its task runs.
            return OmegaConf.to_container(OmegaConf.select(config, node), resolve=node == "search")
        except CONFIG_ERRORS as error:
            raise self._explained(error, overrides) from None

    def _explained(self, error: Exception, overrides: Sequence[Override]) -> UserError:
        for override in overrides:
            if override.key not in ("hydra/launcher", "search"):
                continue
            option, options = str(override.value), self._hydra.config_loader.get_group_options(override.key)
            if option in _EXTRAS and option not in options:
                return UserError(f"{override} needs a package: pip install hydra-{_EXTRAS[option]}-launcher")
            if option not in options:
                return UserError(f"There is no {override.key} {option}. {did_you_mean(option, options)}")
        return UserError(first_line(error))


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
