"""The scores and warnings that several families take from their prediction lines."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np

from bertlab.runs.metrics import CORRELATIONS, Answers, Counts, Line
from bertlab.runs.scores import first_few
from bertlab.training.objective import Scores

_MOST_CLASSES_IN_A_MATRIX = 100
_MOST_NAMED = 10  # Classes in one warning.


def defined(value: SupportsFloat) -> float | None:
    return number if math.isfinite(number := float(value)) else None


def score_classes(lines: list[dict[str, Any]], names: Sequence[str], split: str, advice: str = "") -> Scores:
    """Where each example has one class. `advice` is a further remedy for a class that is never predicted.

    The arithmetic is torch's, in 32 bits. Scores that tied in an earlier release must tie now, since a
    resumed run compares its validations with stored ones.
    """
    import torch

    labelled = [line for line in lines if "label" in line]
    if not labelled:
        return Scores(lines)
    answers = Answers(labelled, names)
    counts = Counts(*(torch.from_numpy(one).float() for one in answers.counts()))
    metrics = {
        "accuracy": counts.pooled().recall(),
        "f1": counts.f1()[len(set(names)) - 1],
        "macro_f1": counts.macro_f1(),
        "matthews": counts.matthews(),
    }
    scores = _scores(lines, metrics, counts, answers.classes, names, split, advice)
    pairs = Counter((line["label"], line["prediction"]) for line in labelled)
    for name, own in scores.classes.items():
        own["mistaken_for"] = {}
        if len(scores.classes) <= _MOST_CLASSES_IN_A_MATRIX:
            own["predicted_as"] = [pairs[name, predicted] for predicted in scores.classes]
    for (true, predicted), count in pairs.most_common():
        if true != predicted:
            scores.classes[true]["mistaken_for"][predicted] = count
    return scores


def score_sets(lines: list[dict[str, Any]], names: Sequence[str], split: str) -> Scores:
    """Where each example has any number of labels or entities. The metrics are micro averages."""
    answers = Answers([line for line in lines if "label" in line], names)
    counts = answers.counts()
    pooled = counts.pooled()
    metrics = {"f1": pooled.f1(), "precision": pooled.precision(), "recall": pooled.recall()}
    return _scores(lines, metrics, counts, answers.classes, names or answers.classes, split)


def correlations(names: Iterable[str], predicted: Any, true: Any) -> dict[str, float | None]:
    """Those of `names` that are correlations. Each is None unless both sides are finite and vary."""
    x, y = both = np.stack([predicted, true]).astype(float)
    is_defined, ones = np.isfinite(both).all() and np.ptp(both, axis=1).all(), np.ones((1, len(x)))
    return {
        name: float(CORRELATIONS[name](x, y, ones)[0]) if is_defined else None
        for name in names
        if name in CORRELATIONS
    }


def collapse_warnings(lines: Sequence[Line], split: str) -> list[str]:
    """A model that always gives one answer has learnt nothing, though its accuracy may look decent."""
    answers, truths = ({line.get(key) for line in lines} for key in ("prediction", "label"))
    if len(answers) > 1 or len(lines) < 2 or (len(truths) == 1 and None not in truths):
        return []
    return [
        f"Collapsed: the model predicts one class, {answers.pop()!r}, for all {len(lines)} {split} "
        "examples. Try more updates, another lr or another seed."
    ]


def _scores(
    lines: list[dict[str, Any]],
    metrics: Mapping[str, Any],
    counts: Counts,
    names: Sequence[str],
    known: Sequence[str],  # The model's own, among the names.
    split: str,
    advice: str = "",
) -> Scores:
    scores = Scores(lines, {name: float(value) for name, value in metrics.items()})
    unpredicted: Counter[str] = Counter()
    table = np.stack([counts.precision(), counts.recall(), counts.f1(), counts.true, counts.predicted], 1)
    for name, (precision, recall, f1, true, predicted) in zip(names, table.tolist(), strict=True):
        scores.classes[name] = {"precision": precision, "recall": recall, "f1": f1, "examples": int(true)}
        if true and not predicted and name in known:
            unpredicted[name] = int(true)
    if unpredicted:
        named = first_few([f"{name!r} ({size:,})" for name, size in unpredicted.most_common()], _MOST_NAMED)
        scores.warnings.append(
            f"Never predicted, despite their {split} examples: {named}. "
            f"Try {advice}more epochs, or more examples of these classes."
        )
    return scores
