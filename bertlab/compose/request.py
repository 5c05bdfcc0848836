"""One command line, and the config that Hydra composes from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from yaml import safe_load

from bertlab.compose import hints
from bertlab.compose.application import CONFIG_ERRORS, RECIPES, Application
from bertlab.compose.bundled import compose_bundled
from bertlab.compose.overrides import Assignment, Override, escaped, quoted, read_override
from bertlab.config.schema import Settings, as_list, flatten, is_within
from bertlab.config.secrets import masked
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.resources import CONF
from bertlab.runs.folder import RunFolder, folder_at
from bertlab.runs.trust import OBJECT, TARGET

_ADDITIVE = (*RECIPES, "callbacks")  # `+GROUP=OPTION` keeps their earlier options.
_MIX = "data.mix"  # It is one value. Hydra would merge it with a recipe's, whose corpora would stay in it.


def own_part_of(override: Override) -> str | None:
    """The group, optim or logger, that this override replaces with a user's own part."""
    group, _, key = override.key.partition(".")
    return group if group in ("optim", "logger") and key in (TARGET, OBJECT) else None


def run_at(resume: str) -> RunFolder:
    """`resume` names a run or one of its checkpoints."""
    path = folder_at(resume)
    return RunFolder(path.parent.parent if path.match("last.ckpt") or path.match("stable-*.ckpt") else path)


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
    memory: dict[Any, Any] = field(default_factory=dict)  # The application's. Derived requests share it.

    @cached_property
    def overrides(self) -> list[Override]:
        def read(own_keys: Iterable[str] = ()) -> list[Override]:
            return [read_override(one, self.schema, self.multirun, own_keys) for one in self.arguments]

        typed = read()
        if any("${" in argument for argument in self.arguments):  # It may refer to a key of the user's own.
            added = [one.key for one in typed if one.prefix.startswith("+")]
            resumed = [run_at(str(one.value)) for one in typed if one.key == "resume"]
            stored = [str(key) for run in resumed if run.exists() for key in run.read_config()]
            typed = read({key.partition(".")[0] for key in (*added, *stored, *self._keys_of_files(typed))})
        typed += [Assignment.of(key, value, self.schema) for key, value in self.keywords.items()]
        # The keys of a user's own part are its arguments, which no config of bertlab's can list.
        opened = tuple(f"{group}." for one in typed if (group := own_part_of(one)))
        return [
            replace(one, prefix="++") if one.key.startswith(opened) and not one.prefix else one
            for one in typed
        ]

    @cached_property
    def given(self) -> dict[str, Override]:
        return {override.key: override for override in self.overrides}

    def value(self, key: str) -> Any:
        """What the command gives for `key`, or None."""
        return self.given[key].value if key in self.given else None

    @cached_property
    def chosen(self) -> set[str]:
        """The dotted keys and the groups that the command, a recipe or a config of the user's own sets."""
        return self.given.keys() | self._keys_of_files(self.overrides).keys()

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The options of each config group that this command has, or that the user adds."""
        groups: dict[str, list[str]] = {}
        for root in (*self.search_path, CONF):
            for file in sorted(root.glob("*/*.yaml")):
                name = file.parent.name
                is_own = not (CONF / name).is_dir() and name not in self._foreign_keys
                if is_own or name in (*self.schema.model_fields, "search"):
                    groups.setdefault(name, []).append(file.stem)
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

    @cached_property
    def stored_root(self) -> RunFolder | None:
        """The run that --config-path names. Hydra never reads it."""
        if self.config_path is None or not (run := RunFolder(self.config_path)).exists():
            return None
        return run if run.command() or run.results_file.exists() or run.model.exists() else None

    @property
    def search_path(self) -> list[Path]:
        """The user's own folders of configs."""
        root = None if self.stored_root else self.config_path
        for folder in (folders := [*filter(None, [root]), *self.config_dirs]):
            if not folder.is_dir():
                raise UserError(f"{folder} is not a folder of configs.")
        return folders

    @cached_property
    def application(self) -> Application:
        if self.config_path and not self.stored_root:
            name, (root, *folders) = self.config_name or "config", self.search_path
        else:
            name = self.command if self.stored_root else self.config_name or self.command
            root, folders = CONF, self.search_path
        return Application(self.command, name, root, tuple(folders), self.memory)

    def compose(self, overrides: Sequence[Override] | None = None) -> dict[str, Any]:
        """The resolved config for all overrides, or for those that are passed."""
        overrides = self.overrides if overrides is None else overrides
        with self.for_hydra(overrides) as typed:
            needs_hydra = any(one.top == "hydra" or one.interpolates for one in overrides)
            bundled = None if needs_hydra else compose_bundled(self.application, typed)
            config = bundled or self.application.compose(typed)
            for one in overrides:
                if isinstance(one, Assignment):
                    if not one.prefix:
                        self.check_key(one.key, _unresolved(config))
                    OmegaConf.update(config, one.key, escaped(one.value), force_add=True)
            values = self.application.resolve(config)
        # A user's own option need not repeat the keys of all optimizers.
        if TARGET in values.get("optim", {}):
            values["optim"] = safe_load((CONF / "optim/adamw.yaml").read_bytes()) | values["optim"]
        has_recipes = self.config_path or self.config_name or any(one.key in RECIPES for one in overrides)
        choices = self.application.choices(self._typed(self._outlining(overrides))) if has_recipes else {}
        for group in filter(choices.get, RECIPES):
            if isinstance(keys := values.get(group), dict) and keys:
                raise UserError(
                    f"{min(keys)} would have no effect in {group}={','.join(choices[group])}. Begin that "
                    "file with the line `# @package _global_`."
                )
            values[group] = names if len(names := choices[group]) > 1 else names[0]
        # A task also brings training settings, which other commands have no use for.
        return {key: value for key, value in values.items() if key not in self._foreign_keys}

    def set_by_recipes(self, overrides: Sequence[Override]) -> dict[str, Any]:
        """By dotted keys and groups: what recipes, own groups and an own root config set."""
        usual = self.schema.model_fields.keys() - set(RECIPES)
        keys = [
            key for key, file in self._keys_of_files(overrides).items() if file.split("/")[0] not in usual
        ]
        config = self.compose(overrides) if keys else {}
        values = config | flatten(config) | {_MIX: config.get("data", {}).get("mix")}
        return {key: values[key] for key in keys if key in values}

    @cached_property
    def outline(self) -> DictConfig:
        """With only the groups and `hydra.*` applied. Other keys may exist only once a run is read."""
        with self.for_hydra(self._outlining(self.overrides)) as typed:
            return self.application.compose(typed, RunMode.MULTIRUN)

    def hydra_setting(self, key: str) -> Any:
        """`hydra.KEY` before interpolation, or None if the user has not set it."""
        if not any(is_within(one, [f"hydra.{key}"]) for one in self.chosen):
            return None
        value = _unresolved(self.outline.hydra)
        for part in key.split("."):
            value = value[part]
        return value

    def with_hydra_node(self, config: Mapping[str, Any], job_number: int | None = None) -> DictConfig:
        """A finished config, beside a `hydra` node that can refer to it."""
        unused = ["hydra", *self._foreign_keys - {"search"}]  # An experiment may also serve another command.
        whole = OmegaConf.create({**dict(self.outline.items_ex(False, unused)), **escaped(dict(config))})
        job, style = whole.hydra.job, whole.hydra.job.config.override_dirname
        typed = sorted(
            masked(argument).replace("/", "_").replace("=", style.kv_sep)
            for argument, one in zip(self.arguments, self.overrides, strict=False)
            if one.top != "hydra" and one.key not in style.exclude_keys
        )
        job.override_dirname = escaped(style.item_sep.join(typed))
        if job_number is not None:
            job.num = job.id = job_number
        return self.application.at_one_time(whole)

    def interpolated(self, text: Any, config: Mapping[str, Any], job_number: int | None = None) -> Any:
        """`text`, which may refer to a finished config and to Hydra's settings."""
        with self.for_hydra([]):
            whole = self.with_hydra_node(config, job_number)
            whole["(text)"] = text  # No key of a config can have this name.
            return self.application.resolve(whole)["(text)"]

    def check_key(self, key: str, config: Mapping[str, Any]) -> None:
        hidden = self._foreign_keys | (set() if is_within(key, ["hydra"]) else {"hydra"})
        own = {name: value for name, value in config.items() if name not in hidden}
        if not any(is_within(name, [key]) for name in flatten(own)):
            raise hints.no_such_key(self.command, self.schema, key, flatten(own), self.groups)

    @contextmanager
    def for_hydra(self, overrides: Sequence[Override]) -> Iterator[list[str]]:
        """The overrides in Hydra's form. Its errors within the block become the user's."""
        for override in overrides:
            self._check_name(override)
        try:
            yield self._typed(overrides)
        except CONFIG_ERRORS as error:
            choices = [one for one in self._outlining(overrides) if "." not in one.key]
            if others := [one for one in overrides if one not in choices and "+" not in one.prefix]:
                with self.for_hydra(choices) as typed:
                    config = _unresolved(self.application.compose(typed))
                added = {one.key: None for one in overrides if "+" in one.prefix}
                for override in others:
                    self.check_key(override.key, added | config)
            raise hints.hydras_refusal(error, overrides, self.application) from None

    def _typed(self, overrides: Sequence[Override]) -> list[str]:
        """Hydra takes `+GROUP=` only for a group that the defaults lack. Here it may be there already."""
        typed = [one for one in overrides if not isinstance(one, Assignment)]
        added = {one.key for one in typed if "+" in one.prefix and one.key in self.groups}
        listed = self.application.choices([]) if added else {}
        for group in added & listed.keys():
            options = listed[group]
            for one in (one for one in typed if one.key == group):
                kept = options if one.prefix == "+" and group in _ADDITIVE else []
                options = [*dict.fromkeys([*kept, *map(str, as_list(one.value))])]
            text = quoted(options[0]) if len(options) == 1 else f"[{','.join(map(quoted, options))}]"
            typed = [*(one for one in typed if one.key != group), Override("", group, text)]
        is_own_logger = "logger" in map(own_part_of, overrides) and "logger" not in self.given
        has_mix = any(str(one).startswith(f"{_MIX}=") for one in typed)
        return ["~logger"] * is_own_logger + [f"{_MIX}=null"] * has_mix + [str(one) for one in typed]

    def _outlining(self, overrides: Iterable[Override]) -> list[Override]:
        return [
            one
            for one in overrides
            if not isinstance(one, Assignment) and one.key != "search" and not one.is_sweep
            if one.key in self.groups or one.top == "hydra" or "/" in one.key or "@" in one.key
        ]

    def _keys_of_files(self, overrides: Iterable[Override]) -> dict[str, str]:
        outlining = self._outlining(overrides)
        has_files = any(one.top in (*RECIPES, "hydra") for one in outlining)
        if not (has_files or self.search_path or self.config_name):
            return {}
        with self.for_hydra(outlining) as typed:
            return self.application.keys_of_files(typed)

    @cached_property
    def _foreign_keys(self) -> set[str]:
        return {*TrainSettings.model_fields, "search", "command"} - set(self.schema.model_fields)

    def _check_name(self, override: Override) -> None:
        if override.top == "search":
            raise UserError(f"{override.key} is a setting of sweeps. Add -m.")
        if override.key in self.groups and override.prefix != "~" and not isinstance(override.value, dict):
            for option in map(str, as_list(override.value)):
                if option not in self.groups[override.key] and "/" not in option:
                    raise hints.no_such_option(override.key, option, self.groups[override.key])
        elif override.top in self._foreign_keys:
            self.check_key(override.key, self.compose([]))


def _unresolved(node: DictConfig) -> Any:
    return OmegaConf.to_container(node, enum_to_str=True)
