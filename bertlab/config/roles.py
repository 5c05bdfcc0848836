"""What a config key is for. Each field of the settings says so once, in its annotation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel


class Role(Flag):
    """A key without any of the first four changes what is learnt."""

    PLACEMENT = auto()  # Where and how fast a run executes. It may differ on resume, and between workers.
    REPORTING = auto()  # What a run shows and keeps on its way. The same holds.
    FOLDER = auto()  # Of this very invocation, so a stored config never decides it.
    READING = auto()  # How files become examples. Their content and the task stand for it.
    DATA = auto()  # A path that is compared by content, so it may move.
    MODEL = auto()  # A path or a Hub id.
    SAMPLING = auto()  # Which examples a split has.
    TABLES = auto()  # It applies to tables only.


NOT_LEARNT = Role.PLACEMENT | Role.REPORTING | Role.FOLDER


@dataclass(frozen=True)
class Added:
    """For a key that is younger than stored sweeps and teachers: with these values, their identity stays."""

    values: tuple[Any, ...] = (None,)
    stored_as: Any = None  # Where only the values are new: the older one that they stand for.


@cache
def keys_with(schema: type[BaseModel], roles: Role) -> tuple[str, ...]:
    """The keys and groups that have any of `roles`."""
    return tuple(key for key, mark in _marks(schema) if isinstance(mark, Role) and mark & roles)


def without_added(schema: type[BaseModel], flat: Mapping[str, Any]) -> dict[str, Any]:
    older = dict(flat)
    for key, mark in _marks(schema):
        if isinstance(mark, Added) and key in flat and flat[key] in mark.values:
            older[key] = mark.stored_as
            if mark.stored_as is None:
                del older[key]
    return older


def _marks(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, field in schema.model_fields.items():
        yield from ((prefix + name, mark) for mark in field.metadata)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from _marks(kind, f"{prefix}{name}.")
