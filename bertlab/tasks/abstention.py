"""When a model should not answer: on a text unlike those that trained it, or below a wanted precision."""

import base64
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import PositiveInt, model_validator

from bertlab.config.schema import Settings
from bertlab.runs.scores import wilson_interval

_MOST_AXES = 9
_ROWS_PER_AXIS = 3  # With as many axes as rows, the rows' own vectors could be worked out again.
_STANDARD_ERRORS = 1.0  # With none, a wanted precision would be missed on every second sample.


class Familiar(Settings):
    """Where the training texts lie in a model's last state, without the vector of any one of them.

    Each group of rows, such as a class, is kept as its mean and its main axes of variation. A text's
    familiarity is the cosine between its state and the nearest group's span of those.
    """

    sizes: dict[str, PositiveInt]  # Each group's name, and its number of rows.
    width: PositiveInt
    vectors: str  # [groups, mean and axes, width] in 16 bits and base64. An axis is one deviation long.
    thresholds: list[
        float
    ] = []  # For 0, 1, ... 99 percent of real texts: the familiarity that they fall below.

    @classmethod
    def of(cls, groups: Mapping[str, np.ndarray]) -> Self | None:
        """From the [rows, width] states of each group. A lone row would be its own mean, and is left out."""
        groups = {name: states for name, states in groups.items() if len(states) > 1}
        if not groups:
            return None
        width = next(iter(groups.values())).shape[1]
        vectors = np.zeros((len(groups), 1 + _MOST_AXES, width), "<f2")
        for own, states in zip(vectors, groups.values(), strict=True):
            own[0] = mean = states.mean(0)
            _, lengths, axes = np.linalg.svd(states - mean, full_matrices=False)
            count = min(_MOST_AXES, len(states) // _ROWS_PER_AXIS, width // 4)
            own[1 : 1 + count] = axes[:count] * lengths[:count, None] / len(states) ** 0.5
        sizes = {name: len(states) for name, states in groups.items()}
        return cls(sizes=sizes, width=width, vectors=base64.b64encode(vectors.tobytes()).decode())

    def familiarity(self, states: np.ndarray) -> np.ndarray:
        """[rows], from 0 to 1, of [rows, width]."""
        along = (states @ self._bases.T).reshape(len(states), len(self.sizes), -1)
        return np.sqrt(np.square(along).sum(2).max(1) / np.square(states).sum(1))

    def calibrated(self, held_out: np.ndarray, earlier: "Familiar | None") -> Self:
        """By the familiarity of held-out rows, and by the starting model's thresholds for its own rows."""
        ranks = np.arange(100) * (len(held_out) + 1) // 100  # As in conformal prediction.
        thresholds = np.append(0, np.sort(held_out))[ranks]
        if earlier and earlier.thresholds:
            weights = [len(held_out) * (ranks > 0), np.full(100, sum(earlier.sizes.values()))]
            thresholds = np.average([thresholds, earlier.thresholds], 0, weights)
        return self.but(thresholds=thresholds.round(5).tolist())

    def threshold(self, coverage: float) -> float:
        """The familiarity that this share of real texts reaches."""
        return (
            self.thresholds[min(99, int(100 * (1 - coverage) + 1e-9))] if len(self.thresholds) == 100 else 0.0
        )

    def draw(self, name: str, count: int, rng: np.random.Generator) -> np.ndarray:
        """[count, width]: made-up states of a group."""
        mean, *axes = self._vectors[list(self.sizes).index(name)]
        return mean + rng.standard_normal((count, len(axes)), np.float32) @ np.array(axes)

    @cached_property
    def _vectors(self) -> np.ndarray:
        values = np.frombuffer(base64.b64decode(self.vectors), "<f2")
        return values.astype(np.float32).reshape(len(self.sizes), -1, self.width)

    @cached_property
    def _bases(self) -> np.ndarray:
        """[groups x (mean and axes), width]: orthonormal within a group, and zero for an unused axis."""
        _, lengths, bases = np.linalg.svd(self._vectors, full_matrices=False)
        return (bases * (lengths > 1e-4 * lengths[:, :1])[..., None]).reshape(-1, self.width)

    @model_validator(mode="after")
    def _has_its_shape(self) -> Self:
        if not self._vectors.size:  # A wrong length raises a ValueError of its own.
            raise ValueError("has no vectors")
        return self


def precision_steps(confidence: np.ndarray, is_correct: np.ndarray) -> list[tuple[float, float]]:
    """Pairs of a precision and the least confidence at which held-out rows vouch for it, both rising."""
    order = np.argsort(confidence)
    ascending, right = confidence[order], is_correct[order][::-1].cumsum()[::-1]
    vouched, _ = wilson_interval(right, np.arange(len(order), 0, -1), _STANDARD_ERRORS)
    steps: list[tuple[float, float]] = []
    for first in np.unique(ascending, return_index=True)[1]:  # No threshold parts equal confidences.
        precision = int(1000 * vouched[first]) / 1000
        if not steps or precision > steps[-1][0]:
            steps.append((precision, float(ascending[first]) if steps else 0.0))
    return steps


def least_confidence(steps: Sequence[tuple[float, float]], precision: float) -> float:
    """Without steps, a confidence is taken at its word. Above 1 if no confidence gives that precision."""
    return next((least for reached, least in steps if reached >= precision), 2.0) if steps else precision
