"""What the Python API takes as inputs, and what it has to say about them."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from bertlab.data.columns import Columns, candidates, joined, plain
from bertlab.data.rows import BrokenRow
from bertlab.data.tokenizer import InputEncoder, unknown_token_warnings
from bertlab.errors import UserError, counted

log = logging.getLogger(__name__)


def each_input(inputs: Iterable[Any]) -> Iterable[Any]:
    """A lone text or dict counts as a list of one."""
    if hasattr(inputs, "columns"):  # Iterating over a DataFrame gives its column names.
        raise UserError("A table is no list of inputs. Give one of its columns, or table.to_dict('records').")
    return [inputs] if isinstance(inputs, str | Mapping) else inputs


def is_for_ranking(given: Any) -> bool:
    match given:
        case [str(), list() | tuple() | Mapping()] | {"candidates": _} | {"query": _, "passage": _}:
            return True
    return False


def with_usual_keys(given: Any, number: int, columns: Columns, text_keys: Sequence[str]) -> Any:
    """A dict may have the columns of training, which then stand for `id` and for the keys of the texts."""
    if not isinstance(given, Mapping):
        return given
    cells = {plain(name): value for name, value in given.items() if isinstance(name, str)}
    usual = {"id": cells[plain(columns.id)]} if columns.id and plain(columns.id) in cells else {}
    for key, side in zip(text_keys, ("text", "text_pair"), strict=True):
        parts = columns.parts().get(side, ())
        if key in given and key not in map(plain, parts):
            continue
        if present := {part: cells[plain(part)] for part in parts if plain(part) in cells}:
            try:
                usual[key] = joined(present, parts)
            except BrokenRow as problem:
                raise UserError(f"Input {number}: {problem}.") from None
        elif found := [name for name in map(plain, candidates(getattr(columns, side), ())) if name in cells]:
            usual[key] = cells[found[0]]
    return {**given, **usual}


def with_own_id(given: Any, prediction: dict[str, Any]) -> dict[str, Any]:
    return prediction | ({"id": given["id"]} if isinstance(given, Mapping) and "id" in given else {})


class InputWatch:
    """Says once for each loaded model that it does not see all of its input."""

    def __init__(self, encoder: InputEncoder) -> None:
        self._encoder = encoder
        self._told_of_cuts = self._told_of_unknown = False

    def note_cuts(self, count: int) -> None:
        if count and not self._told_of_cuts:
            self._told_of_cuts = True
            log.warning(
                "Cut %s to the limit of %d tokens.", counted(count, "input"), self._encoder.max_length
            )

    def note_tokens(self, inputs: Iterable[Sequence[int]]) -> None:
        if not self._told_of_unknown:
            histogram = np.bincount(np.fromiter(chain.from_iterable(inputs), np.int64))
            for warning in unknown_token_warnings(self._encoder.token_kinds.tally(histogram), "these inputs"):
                self._told_of_unknown = True
                log.warning("%s", warning)
