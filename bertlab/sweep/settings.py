"""The types and ranges of the `search.*` keys. Defaults and meanings are in `conf/sweep.yaml`."""

from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from bertlab.config.roles import Role
from bertlab.config.schema import Settings


class SearchSettings(Settings):
    space: dict[str, Any]
    start: dict[str, Any]
    trials: PositiveInt
    random_trials: PositiveInt
    prune: bool
    seed: NonNegativeInt
    workers: PositiveInt
    storage: Annotated[str | None, Role.SECRET]
    name: str | None
    grace: Annotated[float, Field(ge=1)]
