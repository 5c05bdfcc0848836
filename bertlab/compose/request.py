"""One command line, and the config that Hydra composes from it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError, safe_load

from bertlab import resources
from bertlab.compose.overrides import Assignment, Override, escaped, quoted, read_override
from bertlab.config.schema import Settings, flatten
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError, did_you_mean
from bertlab.runs.trust import OBJECT, TARGET

_RUN_GLUE_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_seq_length": "max_length",
    "model_name_or_path": "pretrained",
    "output_dir": "out",
    "per_device_train_batch_size": "batch_size",
    "train_file": "train",
    "validation_file": "dev",
}
CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, ValueError)


@contextmanager
def own_hydra(folder: Path) -> Iterator[None]:
    """Hydra's state is global, and the program that calls bertlab may be a Hydra application itself."""
    state: dict[Any, Any] = Singleton._instances
    # With no such program, bertlab's version base must stay, or a launcher would change the directory.
    kinds = (GlobalHydra, JobRuntime, VersionBase) if GlobalHydra.instance().is_initialized() else ()
    theirs = {kind: state.pop(kind) for kind in kinds if kind in state}
    try:
        with warnings.catch_warnings(action="ignore"), initialize_config_dir(str(folder), "bertlab", "1.3"):
            yield
    finally:
        state.update(theirs)


def own_part_of(override: Override) -> str | None:
    """The group, optim or logger, that this override replaces with a user's own part."""
    group, _, key = override.key.partition(".")
    return group if group in ("optim", "logger") and key in (TARGET, OBJECT) else None


@dataclass(frozen=True)
class Request:
    command: str
    schema: type[Settings]
    arguments: tuple[str, ...] = ()
    config_dirs: tuple[Path, ...] = ()  # The user's own groups.
    config_path: Path | None = None  # Where the root config is, if not in bertlab's own folder.
    config_name: str | None = None
    multirun: bool = False
    keywords: Mapping[str, Any] = field(default_factory=dict)  # Values from Python, by dotted keys.

    @cached_property
    def overrides(self) -> list[Override]:
        read = [read_override(argument, self.schema, multirun=self.multirun) for argument in self.arguments]
        read += [Assignment.of(key, value, self.schema) for key, value in self.keywords.items()]
        # The keys of a user's own part are its arguments, which no config of bertlab's can list.
        opened = tuple(f"{group}." for one in read if (group := own_part_of(one)))
        return [
            replace(one, prefix="++") if one.key.startswith(opened) and not one.prefix else one
            for one in read
        ]

    @cached_property
    def given(self) -> dict[str, Override]:
        return {override.key: override for override in self.overrides}

    def value(self, key: str) -> Any:
        """What the command gives for `key`, or None."""
        return self.given[key].value if key in self.given else None

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The options of each config group that this command has."""
        groups: dict[str, list[str]] = {}
        for root in (*self.search_path, resources.CONF):
            for file in sorted(root.glob("*/*.yaml")):
                if file.parent.name in (*self.schema.model_fields, "search"):
                    groups.setdefault(file.parent.name, []).append(file.stem)
        return groups

    def followed_by(self, *overrides: Override | str) -> "Request":
        return replace(self, arguments=(*self.arguments, *map(str, overrides)))

    def with_bundled_root(self) -> "Request":
        """Without --config-path and --config-name, which may name a stored config."""
        return replace(self, config_path=None, config_name=None)

    @property
    def flags(self) -> list[str]:
        """The options that make another process find the same configs."""
        flags = [f"--config-dir={path}" for path in self.config_dirs]
        flags += [f"--config-path={self.config_path}"] if self.config_path else []
        return flags + ([f"--config-name={self.config_name}"] if self.config_name else [])

    def compose(self, overrides: Sequence[Override] | None = None) -> dict[str, Any]:
        """The resolved config for all overrides, or for those that are passed."""
        overrides = self.overrides if overrides is None else overrides
        for override in overrides:
            self._check_name(override)
        is_own_logger = "logger" in map(own_part_of, overrides) and "logger" not in self.given
        typed = [str(one) for one in overrides if not isinstance(one, Assignment)]
        try:
            config = self._compose_with_hydra(["~logger", *typed] if is_own_logger else typed)
            for one in overrides:
                if isinstance(one, Assignment):
                    if not one.prefix:
                        self.check_key(one.key, cast(dict, OmegaConf.to_container(config)))
                    OmegaConf.update(config, one.key, escaped(one.value), force_add=True)
            values: Any = OmegaConf.to_container(config, resolve=True)
        except CONFIG_ERRORS as error:
            raise self._explained(error, overrides) from None
        # A user's own option need not repeat the keys of all optimizers.
        if TARGET in values.get("optim", {}):
            values["optim"] = safe_load((resources.CONF / "optim/adamw.yaml").read_bytes()) | values["optim"]
        for override in overrides:
            if override.key == "experiment" and override.prefix != "~":
                values["experiment"] = override.value
        # A task also brings training settings, which other commands have no use for.
        return {key: value for key, value in values.items() if key not in self._foreign_keys}

    def _compose_with_hydra(self, overrides: Iterable[str]) -> DictConfig:
        path = ",".join(quoted(f"file://{folder}") for folder in (*self.config_dirs, resources.CONF))
        name = self.config_name or (self.command if self.config_path is None else "config")
        with own_hydra(self.config_path or resources.CONF):
            return compose(name, [f"hydra.searchpath=[{path}]", *overrides])

    def check_key(self, key: str, config: Mapping[str, Any]) -> None:
        keys = [name for name in flatten(config) if name.partition(".")[0] in self.schema.model_fields]
        if any(name == key or name.startswith(f"{key}.") for name in keys):
            return
        # People often give a key without its group, as in max_length=64.
        ending = key.rpartition(".")[2]
        same_ending = [
            name for name in keys if name.rpartition(".")[2] == _RUN_GLUE_NAMES.get(ending, ending)
        ]
        hint = (
            f"Did you mean {' or '.join(same_ending)}?"
            if same_ending
            else did_you_mean(key, {*keys, *self.groups})
        )
        raise UserError(f"bertlab {self.command} has no key {key}. {hint}")

    @property
    def search_path(self) -> list[Path]:
        """The user's own folders of configs."""
        for folder in (folders := [*filter(None, [self.config_path]), *self.config_dirs]):
            if not folder.is_dir():
                raise UserError(f"{folder} is not a folder of configs.")
        return folders

    @cached_property
    def _foreign_keys(self) -> set[str]:
        return {*TrainSettings.model_fields, "search", "command"} - set(self.schema.model_fields)

    def _check_name(self, override: Override) -> None:
        key, top = override.key, override.top
        if top in ("hydra", "search"):
            raise UserError(f"{key} is a setting of sweeps. Add -m.")
        if key in self.groups and override.prefix != "~" and override.value is not None:
            if (option := str(override.value)) not in self.groups[key]:
                hint = did_you_mean(option, self.groups[key])
                other = f" For a Hub id or a folder, use model.pretrained={option}." if key == "model" else ""
                raise UserError(f"There is no {key} {option}. {hint}{other}")
        elif top not in self.schema.model_fields:
            self.check_key(key, self.compose([]))

    def _explained(self, error: Exception, overrides: Sequence[Override]) -> UserError:
        choices = [override for override in overrides if override.key in self.groups]
        if len(choices) < len(overrides):
            config = self.compose(choices)
            for override in overrides:
                if not override.prefix.startswith("+") and override not in choices:
                    self.check_key(override.key, config)
        return UserError(str(error).strip().partition("\n\nConfig search path")[0])
