"""The share of the original's score that an export keeps, on rows that trained neither."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from bertlab.data.holdout import Split
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.agreement import AGREEMENT
from bertlab.distill.search import Verdict
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel
from bertlab.runs.metrics import Answers, answers_in, scorer
from bertlab.tasks.base import TextTask
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.setup import stored_input_encoder
from bertlab.training.evaluation import Evaluator
from bertlab.training.objective import Scores
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.compress.original import Original

Lines = Sequence[Mapping[str, Any]]

MARGIN = 0.03  # The rows must rule out that a student keeps this much less than is asked: 95% for 98%.
_RESAMPLES, _STANDARD_ERRORS = 200, 1.96
_UNSEEN_ERRORS = 3  # The rule of three: a fault that n rows never show may still have a rate of 3 in n.
_ROWS_PER_CALL = 1024  # An export makes its own batches of these.
# Rows, each with the share of the time budget that one pass of the original over them may take.
_ROWS_AND_TIME = (2000, 0.03), (200, 0.1)


class Kept(NamedTuple):
    metric: str
    share: float
    interval: tuple[float, float]  # 95%

    def verdict(self, keep: float) -> Verdict:
        if self.share < keep:
            return "falls short"
        return "keeps" if self.interval[0] >= keep - MARGIN else "too few rows"


def rows_to_choose_on(original: Original, affordable: float) -> int:
    """The original gets through `affordable` examples in the whole time budget."""
    if (there := original.dev.example_count // (1 if original.has_test_labels else 2)) < 1:
        raise UserError("One dev example is too few to choose on some and report on others. Give more rows.")
    return max(1, min(there, max(min(most, int(share * affordable)) for most, share in _ROWS_AND_TIME)))


def can_vouch(examples: int, keep: float) -> bool:
    """Whether a student that never differed from the original would pass on so many."""
    return 1 - _UNSEEN_ERRORS / examples >= keep - MARGIN


@dataclass(frozen=True)
class Judge:
    """For one set of rows: those of a split from `start` to `stop`, in the order of `data.dev_size`."""

    original: Original
    exported: Path  # The original, in float.
    split: str
    start: int
    stop: int

    def with_other_rows(self) -> Self:
        """For the report. No candidate's run has read them."""
        count = self.stop - self.start
        split, start = ("test", 0) if self.original.has_test_labels else ("dev", self.stop)
        return type(self)(self.original, self.exported, split, start, start + 2 * count)

    def rows(self, task: TextTask, encoder: InputEncoder) -> Split:
        whole = self.original.splits(task).load(self.split, encoder, quietly=True)
        return whole.drawn(self.start, self.stop, by_passage=task.splits_by_passage)

    def scores(self, export: Path) -> Scores:
        stored, cpu = ExportedModel.open(str(export)), torch.device("cpu")
        task, tokenizer = (
            self.original.task.for_model(stored).calibrated(Calibration.of(stored)),
            stored.tokenizer(),
        )
        length = (
            None
            if stored.decomposition
            else min(self.original.encoder.max_length, stored.manifest.input_length)
        )
        rows = self.rows(task, stored_input_encoder(task, stored, tokenizer, length)).rows
        evaluator = Evaluator(task, World(cpu), Precision.choose("32", cpu), _ROWS_PER_CALL)
        return evaluator.score(stored.network(task.head, tokenizer), rows, self.split)

    @cached_property
    def reference(self) -> Scores:
        return self.scores(self.exported)

    def kept(self, scores: Scores) -> Kept:
        return share_kept(self.original.task, scores, self.reference)


def share_kept(task: TextTask, own: Scores, original: Scores) -> Kept:
    """Of the task's score or, without one, the agreement. Both models are scored on each resample."""
    count, (name, maximize, positive, _) = len(own.predictions), task.objective
    draws = np.random.default_rng(0).integers(count, size=(1 + _RESAMPLES, count))
    draws[0] = np.arange(count)
    weights = np.stack([np.bincount(draw, minlength=count) for draw in draws]).astype(float)
    has_score = maximize and (original.metrics.get(name) or 0) > 0
    scorers = [scorer(_called(one.predictions), name, positive) for one in (own, original) if has_score]
    if scorers and all(scorers):
        ours, theirs = (score(weights) for score in filter(None, scorers))
        # To first order. The ratio itself would explode where a resample's score comes near 0.
        shares, telling = ours[0] / theirs[0] * (1 - theirs / theirs[0]) + ours / theirs[0], count * theirs[0]
    else:
        answers, taught = ([line["prediction"] for line in one.predictions] for one in (own, original))
        name, (shares, telling) = AGREEMENT, _agreement(task, answers, taught, draws, weights)
    reach = math.hypot(_STANDARD_ERRORS * shares[1:].std(), _UNSEEN_ERRORS / telling if telling else 1)
    share, most = float(shares[0]), 1.0 if name == AGREEMENT else math.inf
    return Kept(name, share, (max(0.0, share - reach), min(most, share + reach)))


def _agreement(
    task: TextTask, own: Sequence[Any], taught: Sequence[Any], draws: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, int]:
    """On each resample, and how many rows can show a fault.

    Where nearly all rows have one answer, as with spam, a student that never gives another would agree on
    nearly all. So names are scored by F1, and the rarer answers decide how much the rows can tell.
    """
    if not task.names_outputs:
        found = [task.agreement([own[n] for n in draw], [taught[n] for n in draw]) or 0.0 for draw in draws]
        return np.nan_to_num(found), len(own)
    lines = [{"prediction": ours, "label": theirs} for ours, theirs in zip(own, taught, strict=True)]
    counts = Answers(lines).counts(weights)
    others = len(own) - max(Counter(frozenset(answers_in(one)) for one in taught).values())
    return counts.pooled().f1() if isinstance(own[0], list) else counts.macro_f1(), min(len(own), 2 * others)


def _called(lines: Lines) -> Lines:
    """A scorer reads the classes' names from the first line, whose scores wait in a function."""
    return [{key: one() if callable(one) else one for key, one in lines[0].items()}, *lines[1:]]
