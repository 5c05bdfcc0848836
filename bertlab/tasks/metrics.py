"""Precision, recall and F1 from counts: of classes, and of sets of labels or entities."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

MOST_CLASSES_IN_A_MATRIX = 100


class Tally:
    """How often each class was predicted, true, and both.

    The arithmetic is torchmetrics', in 32 bits. Scores that tie there must tie here, since a resumed run
    compares its validations with stored ones.
    """

    def __init__(self, predicted: Sequence[int], true: Sequence[int], names: Sequence[str]) -> None:
        self._names, self._pairs = names, Counter(zip(true, predicted, strict=True))
        guesses, truths = torch.tensor(predicted), torch.tensor(true)
        self._predicted, self._true, self._right = (
            classes.bincount(minlength=len(names)).float()
            for classes in (guesses, truths, truths[guesses == truths])
        )
        self._f1 = _ratio(2 * self._right, self._predicted + self._true)

    def metrics(self) -> dict[str, float]:
        occurring = (self._predicted + self._true).count_nonzero()
        return {
            "accuracy": float(self._right.sum() / self._true.sum()),
            "f1": float(self._f1[-1]),
            "macro_f1": float((self._f1 / occurring).sum()),
            "matthews": self._matthews(),
        }

    def by_class(self) -> dict[str, dict[str, Any]]:
        names = self._names
        precision, recall = (_ratio(self._right, whole).tolist() for whole in (self._predicted, self._true))
        columns = zip(names, precision, recall, self._f1.tolist(), self._true.long().tolist(), strict=True)
        classes: dict[str, dict[str, Any]] = {
            name: dict(zip(("precision", "recall", "f1", "examples"), values, strict=True), mistaken_for={})
            for name, *values in columns
        }
        for (true, predicted), count in self._pairs.most_common():
            if true != predicted:
                classes[names[true]]["mistaken_for"][names[predicted]] = count
        if len(names) <= MOST_CLASSES_IN_A_MATRIX:
            for true, name in enumerate(names):
                classes[name]["predicted_as"] = [self._pairs[true, column] for column in range(len(names))]
        return classes

    def never_predicted(self) -> dict[str, int]:
        """The classes that have examples and no prediction, with their sizes, the largest first."""
        missed = torch.where(self._predicted == 0, self._true, 0).long().tolist()
        return dict(
            Counter({name: n for name, n in zip(self._names, missed, strict=True) if n}).most_common()
        )

    def _matthews(self) -> float:
        predicted, true, total = self._predicted, self._true, self._true.sum()
        if min(predicted.count_nonzero(), true.count_nonzero()) < 2:
            return 0.0  # By GLUE's convention.
        covariance = self._right.sum() * total - (true * predicted).sum()
        variances = (total**2 - predicted.square().sum()) * (total**2 - true.square().sum())
        return float(_ratio(covariance, variances.sqrt()))


def _ratio(part: Tensor, whole: Tensor) -> Tensor:
    return torch.where(whole > 0, part / whole, 0.0)


class SetTally:
    """For each class, how many answers were given, true, and both. An undefined ratio counts as 0."""

    def __init__(self, names: Sequence[str], class_of: Callable[[Any], str] = str) -> None:
        self._names, self._class_of = names, class_of
        self._predicted: Counter[str] = Counter()
        self._true: Counter[str] = Counter()
        self._right: Counter[str] = Counter()

    def add(self, predicted: Collection[Hashable], true: Collection[Hashable]) -> None:
        self._predicted.update(map(self._class_of, predicted))
        self._true.update(map(self._class_of, true))
        self._right.update(map(self._class_of, set(predicted) & set(true)))

    def micro(self) -> dict[str, float]:
        return _scores(self._right.total(), self._predicted.total(), self._true.total())

    def macro_f1(self) -> float:
        return fmean(scores["f1"] for scores in self.by_class().values())

    def by_class(self) -> dict[str, dict[str, Any]]:
        return {
            name: _scores(self._right[name], self._predicted[name], self._true[name])
            | {"examples": self._true[name]}
            for name in self._names
        }

    def warnings(self, split: str) -> list[str]:
        missed = [name for name in self._names if self._true[name] and not self._predicted[name]]
        if not missed:
            return []
        listed = ", ".join(map(repr, missed[:10])) + (f" and {len(missed) - 10:,} more" * (len(missed) > 10))
        return [f"The model never predicts {listed} on {split}. Try more updates, or more such examples."]


def _scores(right: int, predicted: int, true: int) -> dict[str, float]:
    parts = {"precision": (right, predicted), "recall": (right, true), "f1": (2 * right, predicted + true)}
    return {name: part / whole if whole else 0.0 for name, (part, whole) in parts.items()}
