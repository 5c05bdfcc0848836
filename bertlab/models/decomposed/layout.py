"""How a decomposed model's inputs are laid out. An export needs this too, so it imports no PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import model_serializer

from bertlab.config.schema import Settings
from bertlab.data.tokenizer import Side


class Decomposition(Settings):
    """The input layout of a decomposed model. It is saved with the weights, which depend on it."""

    sep_layers: int
    cached: Side
    first_budget: int  # Text tokens, special tokens aside.
    second_budget: int
    second_position: int  # The position id at which the second segment starts.
    join: Literal["plain", "match", "frozen"] = "plain"

    @property
    def live(self) -> Side:
        """The text that is not cached."""
        return "second" if self.cached == "first" else "first"

    def start_of(self, side: Side) -> int:
        return self.second_position if side == "second" else 0

    @property
    def has_matching(self) -> bool:
        """Whether the texts are compared where they meet."""
        return self.join != "plain"

    @model_serializer(mode="wrap")
    def _as_in_format_1(self, dump: Any) -> Any:
        """A passage cache knows its model by this text, which at first had no `join`."""
        return {key: value for key, value in dump(self).items() if (key, value) != ("join", "plain")}


class Segment(NamedTuple):
    """All that a segment's lower-layer states depend on, in a form that can be hashed."""

    side: Side
    tokens: bytes  # int64, [2, length]: input ids, then type ids

    @property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.tokens, dtype=np.int64).reshape(2, -1)


class SegmentStore(Protocol):
    def read(self, segments: Sequence[Segment]) -> Mapping[Segment, np.ndarray]:
        """The states, [length, hidden], of those segments that are stored."""
