"""The types and ranges of the `search.*` keys. Defaults and meanings are in `conf/sweep.yaml`.

The storage's URL may hold a password. It travels in the environment, and is shown only without it.
"""

import re
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveInt

from bertlab.config.schema import Settings

STORAGE_VARIABLE = "BERTLAB_STORAGE"

_LOGIN = re.compile(r"(?<=://)\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


class SearchSettings(Settings):
    space: dict[str, Any]
    start: dict[str, Any]
    trials: PositiveInt
    random_trials: PositiveInt
    prune: bool
    seed: NonNegativeInt
    workers: PositiveInt
    storage: str | None
    name: str | None
    grace: Annotated[float, Field(ge=1)]


def without_credentials(text: str) -> str:
    """Drop the login and the query, which can hold a password too, from every URL in `text`."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
