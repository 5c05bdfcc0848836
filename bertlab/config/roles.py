"""What a config key is for. Each field of the settings says so once, in its annotation."""

from enum import Flag, auto
from functools import cache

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


@cache
def keys_with(schema: type[BaseModel], roles: Role) -> tuple[str, ...]:
    """The keys and groups that have any of `roles`."""
    keys = []
    for name, field in schema.model_fields.items():
        if any(isinstance(mark, Role) and mark & roles for mark in field.metadata):
            keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [f"{name}.{key}" for key in keys_with(field.annotation, roles)]
    return tuple(keys)
