"""What is fitted on held-out rows after the weights: a temperature, or a threshold for each label.

Temperature scaling is from Guo et al. (2017). Training with class weights adds up to log(weight) to each
class's logit. How much of that a model really took on depends on how well it fits, so the share to take off
again is fitted beside the temperature.
"""

import base64
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import PositiveFloat

from bertlab.config.schema import Settings, validate
from bertlab.data.features import Features
from bertlab.errors import UserError
from bertlab.models.io.stored import CALIBRATION_FILE, StoredModel
from bertlab.runs import atomic
from bertlab.tasks.abstention import Familiar

FILE_NAME, FORMAT = CALIBRATION_FILE, 2

_FOLDS = 5
_CHANCE_OVERLAP = 0.05  # Short texts such as "Thanks!" stand in every split.
_MOST_ROWS = 5000  # More would hardly move two numbers.
_CELLS_AT_A_TIME = 2**15  # So that no table of all rows by all classes is made.
_MOST_STEPS, _TOLERANCE = 100, 1e-7
USUAL_THRESHOLD = 0.5
_CANDIDATES = np.arange(1, 100) / 100
# A label with this many true examples stands halfway between its own best threshold and the shared one.
_EXAMPLES_FOR_HALF_TRUST = 20


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(0)
    return shifted - np.log(np.exp(shifted).sum(0))


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits.astype(np.float64)))


class Calibration(Settings):
    """The default changes nothing, and stands for a model that has none."""

    format: int = FORMAT
    temperature: PositiveFloat = 1.0
    class_weights: dict[str, PositiveFloat] = {}  # Those of training, which bias a classifier's logits.
    weight_share: float = 0.0  # How much of each log(weight) is taken off after the temperature.
    thresholds: dict[str, float] = {}  # On the probability of each label.
    fitted_on: str = ""  # A checksum of each row's tokens: 32 bits, in base64.
    precision_steps: list[tuple[float, float]] = []  # Each precision, with the least confidence that has it.
    familiar: Familiar | None = None

    @classmethod
    def of(cls, stored: StoredModel) -> Self:
        where = f"{stored.location}/{FILE_NAME}"
        return validate(cls, migrate_calibration(stored.calibration, where), prefix=f"{where}: ")

    def write(self, folder: Path) -> None:
        atomic.write_json(folder / FILE_NAME, self.model_dump(mode="json", exclude_none=True))

    def renamed(self, find: Callable[[str], str | None]) -> Self:
        """With each class under the name that `find` has for it, if any."""
        tables = {"class_weights": self.class_weights, "thresholds": self.thresholds}
        return self.but(
            **{key: {find(name) or name: table[name] for name in table} for key, table in tables.items()}
        )

    def log_weights(self, names: Sequence[str]) -> np.ndarray:
        weights = self.class_weights
        return np.log([weights.get(name, 1.0) for name in names]) if weights else np.zeros(len(names))

    def confidence(self, logits: np.ndarray, log_weights: np.ndarray) -> float:
        """The calibrated probability of the class with the highest logit."""
        corrected = logits.astype(np.float64) / self.temperature - self.weight_share * log_weights
        return float(np.exp(log_softmax(corrected)[logits.argmax()]))

    def marked_as_fitted_on(self, rows: Features) -> Self:
        return self.but(fitted_on=base64.b64encode(np.unique(_checksums(rows)).tobytes()).decode())

    def has_seen(self, rows: Features) -> bool:
        """Whether a score on these rows would flatter it."""
        known = np.frombuffer(base64.b64decode(self.fitted_on), "<u4")
        return len(known) > 0 and bool(np.isin(_checksums(rows), known).mean() > _CHANCE_OVERLAP)


def migrate_calibration(values: dict[str, Any], where: str) -> dict[str, Any]:
    """Format 1 has no `precision_steps` and nothing `familiar`."""
    if values.get("format", FORMAT) not in (1, FORMAT):
        raise UserError(f"{where} has format {values['format']}, not {FORMAT}. Upgrade bertlab.")
    return values | {"format": FORMAT}


def cross_fitted(
    fit: Callable[[np.ndarray], Calibration], count: int
) -> Iterable[tuple[np.ndarray, Calibration]]:
    """The indices of each part of `count` rows, with what `fit` makes of the indices of all the others."""
    folds = np.random.default_rng(0).permutation(count) % _FOLDS
    return [(np.flatnonzero(folds == n), fit(np.flatnonzero(folds != n))) for n in range(min(_FOLDS, count))]


def _checksums(rows: Features) -> np.ndarray:
    return np.array([zlib.crc32(one.rows[0]["input_ids"].tobytes()) for one in rows.examples()], "<u4")


class _Loss(NamedTuple):
    value: float
    gradient: np.ndarray  # [2]
    hessian: np.ndarray  # [2, 2]


@dataclass(frozen=True)
class TemperatureFit:
    """The outputs on a split, of which any part can be fitted."""

    logits: Sequence[np.ndarray]
    targets: Sequence[int | None]  # None for an unlabelled row.
    names: Sequence[str]
    class_weights: Mapping[str, float]  # Those of training.

    @cached_property
    def log_weights(self) -> np.ndarray:
        return Calibration(class_weights=dict(self.class_weights)).log_weights(self.names)

    def on(self, indices: np.ndarray) -> Calibration:
        """Newton's method. The log loss is convex in `point`, which is (1 / temperature, weight share)."""
        rows = [n for n in indices if self.targets[n] is not None and np.isfinite(self.logits[n]).all()]
        rows = rows[:: 1 + len(rows) // (_MOST_ROWS + 1)]
        point = np.ones(2)
        loss = self._loss(point, rows)
        for _ in range(_MOST_STEPS):
            step = np.linalg.solve(loss.hessian, loss.gradient)
            while abs(step).max() > _TOLERANCE:
                if step[0] < point[0] and (better := self._loss(point - step, rows)).value < loss.value:
                    break
                step /= 2
            else:
                break
            point, loss = point - step, better
        return Calibration(
            temperature=1 / point[0],
            class_weights=dict(self.class_weights),
            weight_share=point[1] if self.class_weights else 0,
        )

    def _loss(self, point: np.ndarray, rows: Sequence[int]) -> _Loss:
        # A weak pull towards (1, 1). Without it, a few rows that are all right would make a model certain.
        sharpness, share = point
        value = sharpness - np.log(sharpness) + (share - 1) ** 2 / 2
        gradient, hessian = np.array([1 - 1 / sharpness, share - 1]), np.diag([sharpness**-2, 1])
        size = max(1, _CELLS_AT_A_TIME // len(self.names))
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            logits = np.array([self.logits[n] for n in some], np.float64).T
            terms = np.stack(np.broadcast_arrays(logits, -self.log_weights[:, None]))  # [2, classes, rows]
            true = np.array([self.targets[n] for n in some]), np.arange(len(some))
            log_probabilities = log_softmax(np.tensordot(point, terms, 1))
            probabilities = np.exp(log_probabilities)
            terms -= (terms * probabilities).sum(1, keepdims=True)  # Now apart from their expected values.
            value -= log_probabilities[true].sum()
            gradient -= terms[:, *true].sum(1)
            hessian += (terms * probabilities).reshape(2, -1) @ terms.reshape(2, -1).T
        return _Loss(value, gradient, hessian)


def fit_thresholds(
    probabilities: np.ndarray, truth: np.ndarray, metric: Literal["macro_f1", "micro_f1"]
) -> np.ndarray:
    """[labels], from [examples, labels] of each. Micro F1 is best served by one threshold for all."""
    right, predicted = _counts_above(probabilities, truth), _counts_above(probabilities, np.ones_like(truth))
    true = truth.sum(0)
    if metric == "micro_f1":
        return np.full(len(true), _best(2 * right.sum(1) / np.maximum(predicted.sum(1) + true.sum(), 1)))
    f1 = 2 * right / np.maximum(predicted + true, 1)  # [candidates, labels]
    shared, own = _best(f1.mean(1)), np.array([_best(column) for column in f1.T])
    trust = true / (true + _EXAMPLES_FOR_HALF_TRUST)
    return trust * own + (1 - trust) * shared


def _counts_above(probabilities: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """[candidates, labels]: how many of the counted examples reach each threshold."""
    ascending = (np.sort(column[kept]) for column, kept in zip(probabilities.T, counted.T, strict=True))
    return np.stack([len(column) - np.searchsorted(column, _CANDIDATES) for column in ascending], 1)


def _best(scores: np.ndarray) -> float:
    """Among equals, the middle one leaves the widest margin."""
    best = np.flatnonzero(scores == scores.max())
    return float(_CANDIDATES[best[len(best) // 2]])
