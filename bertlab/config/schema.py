"""The ground of all settings: base class and common types, validation, and nested dicts by dotted keys."""

import os
from collections.abc import Collection, Iterable, Mapping, MutableSequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from bertlab.errors import UserError


def _absolute(location: str) -> str:
    """Make a local path absolute, so that a saved config holds anywhere. Hub ids stay as they are."""
    if location == "???":
        raise ValueError("this recipe needs a value here")
    location = os.path.expanduser(location)  # noqa: PTH111 (it may be a Hub id)
    path = Path(location)
    is_glob = any(wildcard in location for wildcard in "*?")
    return str(path.absolute()) if path.exists() or is_glob else location


Location = Annotated[str, Field(min_length=1), AfterValidator(_absolute)]
Files = Location | Annotated[list[Location], Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(gt=0, lt=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]
CountOrShare = Annotated[PositiveInt, Field(strict=True)] | Annotated[float, Field(gt=0, le=1)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_for_number(cls, value: Any, about: ValidationInfo) -> Any:
        """Pydantic would take true for 1."""
        kind = cls.model_fields[str(about.field_name)].annotation
        if isinstance(value, bool) and not {bool, Any} & {kind, *get_args(kind)}:
            raise ValueError("is not a switch, so it cannot be true or false")
        return value


class Supplied(str):
    """Stands in a config for an object that Python has handed over. Only this name of it is stored."""

    value: Any

    @classmethod
    def of(cls, value: Any, place: str) -> Self:
        maker = value.func if isinstance(value, partial) else value
        name = getattr(maker, "__qualname__", type(maker).__qualname__)
        supplied = cls(f"{name}{value.keywords if isinstance(value, partial) else ''} at {place}")
        supplied.value = value
        return supplied


class PartSettings(Settings):
    """A group that the user's own part may replace. Its further keys are then that part's arguments."""

    model_config = ConfigDict(extra="allow")

    @property
    def own_part(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.own_part and not {"_target_", "_object_"} & self.own_part.keys():
            raise ValueError(f"has no key {min(self.own_part)}, unless _target_ names a class that takes it")
        return self


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(schema: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    """Build `schema`, or report all bad keys together."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            key, value = _follow(values, problem["loc"])
            if problem["type"] == "missing":
                key = f"{key}.{problem['loc'][-1]}".lstrip(".")
            subject = prefix + key if isinstance(value, Mapping) else f"{prefix}{key}={value}"
            if value is None and problem["type"].endswith("_type"):
                problems[prefix + key] = ["needs a value; --help has examples"]
                continue
            reason = "no such key" if problem["type"] == "extra_forbidden" else problem["msg"]
            problems.setdefault(subject, []).append(
                reason.removeprefix("Value error, ").removeprefix("Input ")
            )
        lines = [f"{subject}: {', or '.join(reasons)}".lstrip(": ") for subject, reasons in problems.items()]
        raise UserError("\n".join(lines)) from None


def _follow(values: Any, location: tuple[int | str, ...]) -> tuple[str, Any]:
    """The config key within a pydantic location, which also names the members of union types."""
    parts = []
    for part in location:
        if not isinstance(values, Mapping) or part not in values:
            break
        parts.append(str(part))
        values = values[part]
    return ".".join(parts), values


def as_list(given: Any) -> list[Any]:
    """For a key that takes one value, several or none."""
    if isinstance(given, MutableSequence | tuple):
        return list(given)
    return [] if given is None else [given]


def paths_of(files: str | list[str]) -> list[Path]:
    return [Path(name).expanduser() for name in as_list(files)]


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *path, last = key.split(".")
    for part in path:
        if not isinstance(config.get(part), dict):
            config[part] = {}
        config = config[part]
    config[last] = value


def merge(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with the values of `overlay`, at any depth."""
    merged = deepcopy(dict(base))
    for key, value in overlay.items():
        are_nodes = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = merge(base[key], value) if are_nodes else deepcopy(value)
    return merged


def is_within(key: str, groups: Iterable[str]) -> bool:
    return any(key == group or key.startswith(f"{group}.") for group in groups)


def differences(
    old: Mapping[str, Any], new: Mapping[str, Any], ignored: Collection[str] = ()
) -> dict[str, str]:
    """The dotted keys whose values differ, each with a line for a message. A missing key is null."""
    old, new = flatten(old), flatten(new)
    keys = (key for key in old | new if old.get(key) != new.get(key) and not is_within(key, ignored))
    return {key: f"\n  {key}: {old.get(key)} -> {new.get(key)}" for key in keys}
