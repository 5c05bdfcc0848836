"""A paired bootstrap over examples and seeds: is one setting's lead over another more than noise?"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from bertlab.reports.records import RankingMetric, RunRecord, by_fold
from bertlab.runs.metrics import Scorer, scorer

RESAMPLES = 1000
CONFIDENCE = 0.95
_WEIGHTS_AT_ONCE = 4_000_000  # Bounds memory on large dev sets.
_SCORE_TOLERANCE = 1e-3


class Untestable(Exception):
    """The saved predictions cannot support a test. The message says why."""


@dataclass(frozen=True)
class Lead:
    """How far the best row is ahead of another, with its confidence interval. Ahead is positive."""

    size: float
    low: float
    high: float

    @property
    def beyond_noise(self) -> bool:
        return self.low > 0


@dataclass(frozen=True)
class Contender:
    """One setting's runs, ready to be scored on any resample of the examples that they share."""

    examples: list[list[tuple[Any, Any]]]  # Of each fold. Without cross-validation there is one.
    observed: float
    scorers: Sequence[Sequence[Scorer]]  # By fold, then by seed.

    @classmethod
    def load(
        cls, runs: Sequence[RunRecord], objective: RankingMetric, rival: "Contender | None" = None
    ) -> "Contender":
        folds = by_fold(runs)
        loaded = [[_load(run, objective) for run in fold] for fold in folds]
        expected = rival.examples if rival else [fold[0][0] for fold in loaded]
        if any(listed != same for fold, same in zip(loaded, expected, strict=True) for listed, _ in fold):
            raise Untestable("the runs were scored on different examples")
        observed = fmean(fmean(run.measures[objective.key] for run in fold) for fold in folds)
        return cls(expected, observed, [[score for _, score in fold] for fold in loaded])

    def resample(self, weights: Sequence[np.ndarray], generator: np.random.Generator) -> np.ndarray:
        """The mean score on each row of each fold's example weights, over seeds drawn anew for each row."""
        scores = []
        for scorers, own in zip(self.scorers, weights, strict=True):
            by_seed = np.stack([score(own) for score in scorers], axis=1)
            scores.append((by_seed * _draw(generator, *by_seed.shape)).mean(axis=1))
        return np.mean(scores, axis=0)


def leads(leader: Contender, others: Sequence[Contender], maximize: bool) -> list[Lead]:
    """All are scored on the same draws of examples, which pairs them. Their seeds are not paired."""
    counts = list(map(len, leader.examples))
    generator = np.random.default_rng(0)
    rows_at_once = max(1, _WEIGHTS_AT_ONCE // sum(counts))
    blocks = []
    for start in range(0, RESAMPLES, rows_at_once):
        weights = [_draw(generator, min(rows_at_once, RESAMPLES - start), count) for count in counts]
        blocks.append([contender.resample(weights, generator) for contender in (leader, *others)])
    scores = np.concatenate(blocks, axis=1)
    sign, tail = 1 if maximize else -1, (1 - CONFIDENCE) / 2
    return [
        Lead(sign * (leader.observed - other.observed), *np.quantile(gaps, [tail, 1 - tail]).tolist())
        for other, gaps in zip(others, sign * (scores[0] - scores[1:]), strict=True)
    ]


def _load(run: RunRecord, objective: RankingMetric) -> tuple[list[tuple[Any, Any]], Scorer]:
    try:
        predictions = run.read_predictions(objective.split)
        examples = [(row["id"], row.get("label", row.get("answers"))) for row in predictions]
        score = scorer(predictions, objective.name, objective.positive)
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise Untestable(f"{run.name} has no readable {objective.split} predictions") from error
    if score is None:
        raise Untestable(f"{objective.name} cannot be recomputed from predictions")
    # An interval around some other number than the one in the table would mislead.
    if not abs(score(np.ones((1, len(examples))))[0] - run.measures[objective.key]) <= _SCORE_TOLERANCE:
        raise Untestable(f"the predictions of {run.name} do not give its recorded {objective.name}")
    return examples, score


def _draw(generator: np.random.Generator, rows: int, count: int) -> np.ndarray:
    """For each row, how often each of `count` items comes up in `count` draws with replacement."""
    draws = generator.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
    return np.bincount(draws.ravel(), minlength=rows * count).reshape(rows, count).astype(float)
