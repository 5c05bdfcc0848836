"""Scores as they are shown, and what predictions say about trusting a model."""

import heapq
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertlab.runs.metrics import Line

BASELINES = {"tfidf": "TF-IDF", "probe": "frozen encoder"}

_MISTAKES = 20
_EXCERPT_LENGTH = 1000  # Characters.
_THRESHOLDS = (*(step / 20 for step in range(20)), 0.96, 0.97, 0.98, 0.99, 0.995, 0.999)


def is_percentage(metric: str) -> bool:
    return not metric.endswith(("loss", "perplexity", "threshold", "per_second"))


def format_score(metric: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    if metric.endswith("per_second"):
        return f"{value:,.2f}"
    return f"{100 * value:.2f}" if is_percentage(metric) else f"{value:.4f}"


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {format_score(name, value)}" for name, value in metrics.items())


def first_few(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(text: str) -> str:
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: _EXCERPT_LENGTH - 1]}…"


def most_confident_mistakes(predictions: Sequence[Line]) -> list[dict[str, Any]]:
    wrong = (line for line in predictions if is_judged(line) and not is_correct(line))
    return [
        {key: line[key] for key in ("id", "confidence", "label", "prediction") if key in line}
        | {key: excerpt(line[key]) for key in ("text", "text_pair") if key in line}
        for line in heapq.nlargest(_MISTAKES, wrong, lambda line: line["confidence"])
    ]


def precision_by_coverage(predictions: Sequence[Line]) -> list[dict[str, float]]:
    """For each threshold that any line reaches: the share of lines that do, and the share of those right."""
    lines = list(filter(is_judged, predictions))
    confidence = np.array([line["confidence"] for line in lines], float)
    is_right = np.array([is_correct(line) for line in lines], bool)
    return [
        {
            "threshold": threshold,
            **_kept(is_kept, is_right),
            "mean_confidence": float(confidence[is_kept].mean()),
        }
        for threshold in _THRESHOLDS
        if (is_kept := confidence >= threshold).any()
    ]


def precision_when_answering(predictions: Sequence[Line]) -> dict[str, float] | None:
    """Of the lines that do not abstain. None if none does."""
    if not any(line.get("abstain") for line in predictions):
        return None
    lines = list(filter(is_judged, predictions)) or predictions
    is_right = np.array([is_correct(line) for line in lines]) if is_judged(lines[0]) else None
    return _kept(np.array([not line["abstain"] for line in lines]), is_right)


def _kept(is_kept: np.ndarray, is_right: np.ndarray | None) -> dict[str, float]:
    figures = {"examples": (count := int(is_kept.sum())), "coverage": float(is_kept.mean())}
    if is_right is None or not count:
        return figures
    low, high = wilson_interval(right := int(is_right[is_kept].sum()), count)
    return figures | {"precision": right / count, "low": float(low), "high": float(high)}


def wilson_interval(right: Any, count: Any, deviations: float = 1.96) -> tuple[Any, Any]:
    """Around the share `right / count`, by default at 95%. It holds for few rows and near 1 too."""
    square = deviations**2
    middle, spread = right + square / 2, deviations * np.sqrt(right * (count - right) / count + square / 4)
    return (middle - spread) / (count + square), np.minimum((middle + spread) / (count + square), 1.0)


def spelled(answer: Any) -> str:
    """A label or a prediction for one cell of a table: a class, a list of labels, or a list of entities."""
    if isinstance(answer, list):
        return ", ".join(map(spelled, answer)) or "(none)"
    if isinstance(answer, Mapping) and {"text", "type"} <= answer.keys():
        return f"{answer['text']} ({answer['type']})"
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)


def is_judged(line: Line) -> bool:
    has_truth = "label" in line or isinstance(line.get("correct"), bool)
    return has_truth and line.get("confidence") is not None and math.isfinite(line["confidence"])


def is_correct(line: Line) -> bool:
    verdict = line.get("correct")
    return verdict if isinstance(verdict, bool) else bool(line["prediction"] == line["label"])
