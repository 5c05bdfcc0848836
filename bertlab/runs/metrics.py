"""Metrics of prediction lines, for the task that scores a split and for the bootstrap that resamples it.

A resample is a row of weights that says how often each example was drawn, and the split itself is a row of
ones. An undefined score counts as 0. Nothing here imports torch, which `bertlab compare` does without.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Line = Mapping[str, Any]
Scorer = Callable[[np.ndarray], np.ndarray]  # From [resamples, examples] weights to [resamples] scores.

_RATIOS = {"mlm_loss": ("summed_loss", "targets"), "wer": ("errors", "words")}  # Of two fields' sums.


def scorer(lines: Sequence[Line], metric: str, positive: str | None = None) -> Scorer | None:
    """None if the lines do not give that metric. `positive` is the class that a binary F1 is about."""
    first = lines[0]
    if metric in first:  # Each example has its own score, as in SQuAD and in ranking.
        (values,) = _columns(lines, float, metric)  # NaN where one is not scored.
        return _ratio_of_sums(np.nan_to_num(values), np.isfinite(values))
    if metric in _RATIOS:
        return _ratio_of_sums(*_columns(lines, float, *_RATIOS[metric]))
    if metric in CORRELATIONS:
        return partial(CORRELATIONS[metric], *_columns(lines, float, "prediction", "label"))
    if isinstance(first.get("label"), list) and metric in ("f1", "micro_f1", "macro_f1"):
        answers = Answers(lines, first.get("scores", ()))
        if metric == "macro_f1":  # Over all the labels that the model has.
            return lambda weights: answers.counts(weights).f1().mean(-1)
        return lambda weights: answers.counts(weights).pooled().f1()
    if metric in ("macro_f1", "matthews"):
        answers = Answers(lines)
        return lambda weights: getattr(answers.counts(weights), metric)()
    if metric in ("accuracy", "f1"):  # Matrix products, which are far quicker than counts of every class.
        predicted, true = _columns(lines, str, "prediction", "label")
        if metric == "accuracy":
            return _ratio_of_sums(predicted == true, np.ones(len(lines)))
        predicted, true = predicted == (positive or "1"), true == (positive or "1")
        return lambda weights: Counts(*(weights @ one for one in (predicted, true, predicted & true))).f1()
    return None


class Counts(NamedTuple):
    """How often each class was predicted, true, and both: [..., classes] each, as arrays or as tensors."""

    predicted: Any
    true: Any
    right: Any

    def pooled(self) -> "Counts":
        """Of all classes as one, for a micro average."""
        return Counts(*(one.sum(-1) for one in self))

    def precision(self) -> Any:
        return _ratio(self.right, self.predicted)

    def recall(self) -> Any:
        return _ratio(self.right, self.true)

    def f1(self) -> Any:
        return _ratio(2 * self.right, self.predicted + self.true)

    def macro_f1(self) -> Any:
        """The mean over the classes that occur."""
        occurring = (self.predicted + self.true > 0).sum(-1)
        return _ratio(self.f1(), occurring[..., None]).sum(-1)

    def matthews(self) -> Any:
        predicted, true, total = self.predicted, self.true, self.true.sum(-1)
        covariance = self.right.sum(-1) * total - (true * predicted).sum(-1)
        variances = (total**2 - (predicted**2).sum(-1)) * (total**2 - (true**2).sum(-1))
        return _ratio(covariance, variances**0.5)


class Answers:
    """The classes, labels or entities of labelled lines. Classes are numbered as given, then as they come."""

    def __init__(self, lines: Sequence[Line], classes: Sequence[str] = ()) -> None:
        self._numbers: dict[Any, int] = {name: number for number, name in enumerate(dict.fromkeys(classes))}
        found: tuple[list[tuple[int, int]], ...] = [], [], []  # As in `Counts`: each example and class.
        for example, line in enumerate(lines):
            predicted, true = answers_in(line["prediction"]), answers_in(line["label"])
            for pairs, answers in zip(found, (predicted, true, predicted & true), strict=True):
                pairs.extend((example, self._number(answer)) for answer in answers)
        self._found = [np.array(pairs, int).reshape(-1, 2).T for pairs in found]

    @property
    def classes(self) -> list[str]:
        return list(self._numbers)

    def counts(self, weights: np.ndarray | None = None) -> Counts:
        """[resamples, classes] or, without weights, [classes]."""

        def total(examples: np.ndarray, classes: np.ndarray) -> np.ndarray:
            count = partial(np.bincount, classes, minlength=len(self._numbers))
            return count() if weights is None else np.stack([count(row[examples]) for row in weights])

        return Counts(*(total(*found) for found in self._found))

    def _number(self, answer: Hashable) -> int:
        name = answer[0] if isinstance(answer, tuple) else answer
        return self._numbers.setdefault(name, len(self._numbers))


def answers_in(prediction: Any) -> set[Hashable]:
    """A list's labels or entities, or the one answer of any other prediction."""
    items = prediction if isinstance(prediction, list) else [prediction]
    return {(one["type"], one["start"], one["end"]) if isinstance(one, dict) else one for one in items}


def pearson(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    def total(values: np.ndarray) -> np.ndarray:
        return (weights * values).sum(axis=1)

    x, y = (values - (total(values) / weights.sum(axis=1))[:, None] for values in (x, y))
    return _ratio(total(x * y), np.sqrt(total(x * x) * total(y * y)))


def spearman(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return pearson(_ranks(x, weights), _ranks(y, weights), weights)


CORRELATIONS = {"pearson": pearson, "spearman": spearman}


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each example's rank within each resample. Ties, repeated draws among them, share their mean rank."""
    order = np.argsort(values)
    drawn_before = np.pad(weights[:, order].cumsum(axis=1), ((0, 0), (1, 0)))
    below, through = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (drawn_before[:, below] + drawn_before[:, through] + 1) / 2


def _columns(lines: Sequence[Line], dtype: type, *fields: str) -> np.ndarray:
    return np.array([[line[field] for line in lines] for field in fields], dtype)


def _ratio_of_sums(above: np.ndarray, below: np.ndarray) -> Scorer:
    return lambda weights: _ratio(weights @ above, weights @ below)


def _ratio(part: Any, whole: Any) -> Any:
    """0 where `whole` is. It uses only operators, which arrays and tensors have in common."""
    return part * (whole > 0) / (whole + (whole == 0))
