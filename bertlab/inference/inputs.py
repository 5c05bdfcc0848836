"""What the Python API takes as many inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

from bertlab.errors import UserError


def each_input(inputs: Iterable[Any]) -> Iterable[Any]:
    """A lone text or dict counts as a list of one."""
    if hasattr(inputs, "columns"):  # Iterating over a DataFrame gives its column names.
        raise UserError("A table is no list of inputs. Give one of its columns, or zip two.")
    return [inputs] if isinstance(inputs, str | Mapping) else inputs
