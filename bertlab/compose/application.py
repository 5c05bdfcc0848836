"""Hydra itself, on bertlab's configs. Only this module uses its internal parts, hence the pinned version.

`@hydra.main` would compose a stored run's config, make a folder before any setting is checked, and end
every error with status 1. So bertlab calls the parser and the `Hydra` object that the decorator calls.
"""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobRuntime
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode, TaskFunction
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from bertlab.config.schema import flatten
from bertlab.errors import UserError
from bertlab.resources import CONF

__all__ = ["CONFIG_ERRORS", "RECIPES", "Application", "get_args_parser"]

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError)
RECIPES = ("experiment", "debug")  # The groups whose options are overlays on the whole config.
OUTPUT = "hydra/output=bertlab"
_MIX = re.compile(r"(?<=^data\.mix)\..*")  # Within this key are paths, and no further keys.
_GLOBAL_STATE = (HydraConfig, JobRuntime, version.VersionBase)


@dataclass(frozen=True)
class Application:
    name: str
    config_name: str
    root: Path = CONF
    folders: tuple[Path | str, ...] = ()  # Searched after `root`.
    # One command asks for the same many times. It also has the time that `${now:...}` stands for.
    memory: dict[Any, Any] = field(default_factory=dict, compare=False)

    @contextmanager
    def opened(self) -> Iterator[Hydra]:
        """Hydra's state is global, and the program that calls bertlab may be a Hydra application itself.

        Lightning, too, starts its processes differently if it finds a `HydraConfig`.
        """
        state: dict[Any, Any] = Singleton._instances
        theirs = {kind: state.pop(kind) for kind in _GLOBAL_STATE if kind in state}
        try:
            version.setbase("1.3")
            path = create_config_search_path(f"file://{self.root}")
            for folder in self.folders if self.root == CONF else (*self.folders, CONF):
                place = f"file://{folder}" if isinstance(folder, Path) else folder
                path.prepend("command-line", place, anchor=SearchPathQuery(provider="schema"))
            with warnings.catch_warnings(action="ignore"):
                yield Hydra(self.name, ConfigLoaderImpl(path))
        finally:
            for kind in _GLOBAL_STATE:
                state.pop(kind, None)
            state.update(theirs)

    def compose(self, overrides: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        """Not yet resolved, and with the `hydra` node."""
        with self.opened() as hydra:
            return self.at_one_time(hydra.compose_config(self.config_name, [OUTPUT, *overrides], mode))

    def at_one_time(self, config: DictConfig) -> DictConfig:
        OmegaConf.get_cache(config)["now"] = self.memory.setdefault("now", {})
        return config

    def resolve(self, config: DictConfig) -> dict[str, Any]:
        """A composed config's own values, which may refer to Hydra's."""
        own = [str(key) for key in config if key != "hydra"]
        if "runtime.output_dir" in str(
            config.items_ex(resolve=False, keys=own)
        ):  # It would silently be None.
            raise UserError("${hydra:runtime.output_dir} is not set. Give out=FOLDER, and use ${out}.")
        with self.opened():
            if "hydra" in config:
                HydraConfig.instance().set_config(config)
            return {key: _plain(config, key) for key in own}

    def choices(self, overrides: Sequence[str]) -> dict[str, list[str]]:
        """Each group of the defaults list, with its options."""
        listed = self._defaults_list(overrides)
        choices: dict[str, list[str]] = {group: [] for group in listed.overrides.known_choices}
        for entry in listed.defaults:
            group, _, option = entry.config_path.partition("/")
            # Hydra keeps no record of a choice that is a list.
            if group in (*choices, *RECIPES) and not str(entry.parent).startswith(f"{group}/"):
                choices.setdefault(group, []).append(option)
        return choices

    def keys_of_files(self, overrides: Sequence[str]) -> dict[str, str]:
        """The keys and groups that a recipe or a file of the user's sets, each with that config's name."""
        if (question := (self, "keys", *overrides)) not in self.memory:
            self.memory[question] = dict(self._keys_of_files(overrides))
        return self.memory[question]

    def _keys_of_files(self, overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
        with self.opened() as hydra:
            sources = hydra.config_loader.get_sources()
        for entry in self._defaults_list(overrides).defaults:
            name = entry.config_path
            if not any(one.is_config(name) for one in sources):
                further = self.compose(overrides, RunMode.MULTIRUN).hydra.searchpath
                with replace(self, folders=(*self.folders, *further)).opened() as hydra:
                    sources = hydra.config_loader.get_sources()
            source = next(one for one in sources if one.is_config(name))
            is_bundled = source.provider in ("hydra", "schema") or Path(source.path) == CONF
            if not is_bundled or name.partition("/")[0] in RECIPES:
                content: Any = OmegaConf.to_container(source.load_config(name).config)
                for choice in (one for one in content.pop("defaults", []) if isinstance(one, dict)):
                    yield from ((key.split()[-1].lstrip("/"), name) for key in choice if choice[key])
                for key in flatten(content, f"{entry.package}." if entry.package else ""):
                    yield _MIX.sub("", key), name

    def _defaults_list(self, overrides: Sequence[str]) -> Any:
        if (question := (self, "defaults", *overrides)) not in self.memory:
            with self.opened() as hydra:
                listed = hydra.config_loader.compute_defaults_list(
                    self.config_name, [*overrides], RunMode.MULTIRUN
                )
            self.memory[question] = listed
        return self.memory[question]

    def launch(self, config: DictConfig, task: TaskFunction, jobs: list[list[str]]) -> Sequence[JobReturn]:
        """Have the launcher of `config` call `task` for each list of overrides."""
        with self.opened() as hydra:
            context = HydraContext(hydra.config_loader, Callbacks(config))
            return Plugins.instance().instantiate_launcher(context, task, config).launch(jobs, 0)


def _plain(config: DictConfig, key: str) -> Any:
    value = "???" if OmegaConf.is_missing(config, key) else config[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
