"""SQuAD's official scores, for each question and for a split."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from bertlab.data.tokenizer import UNSPACED, is_unspaced

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CHARACTER_OR_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")
_METRICS = ("exact_match", "f1")


class Grade(NamedTuple):
    scores: dict[str, float]  # Of the answer given at the task's threshold.
    span_scores: dict[str, float]  # Of the best span, whatever the threshold.
    has_answer: bool
    null_odds: float | None  # None under the rules of 1.1, where every question has an answer.


def normalise(text: str) -> list[str]:
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _normalise_unspaced(text: str) -> list[str]:
    """Each character counts as a word, as in the scores of CMRC and MLQA."""
    kept = "".join(character for character in text if not unicodedata.category(character).startswith("P"))
    return normalise(" ".join(_CHARACTER_OR_WORD.findall(kept)))


def grade_answer(
    span: str, gold: Sequence[str], null_odds: float | None, threshold: float, context: str | None = None
) -> Grade:
    """The `context` tells the script, so that a Chinese name in an English text is scored as in SQuAD."""
    words = _normalise_unspaced if is_unspaced(context or " ".join(gold)) else normalise
    answer, truths = words(span), [words(text) for text in gold]
    if null_odds is not None:
        truths = [truth for truth in truths if truth] or [[]]
    span_scores = {
        "exact_match": float(answer in truths),
        "f1": max(_f1(answer, truth, empty_matches=null_odds is not None) for truth in truths),
    }
    abstains = null_odds is not None and null_odds > threshold
    scores = dict.fromkeys(_METRICS, float(truths == [[]])) if abstains else span_scores
    return Grade(scores, span_scores, bool(gold), null_odds)


def summarise(grades: Sequence[Grade]) -> dict[str, float]:
    parts = {"": grades}
    may_abstain = grades[0].null_odds is not None
    if may_abstain:
        parts["has_answer_"] = [one for one in grades if one.has_answer]
        parts["no_answer_"] = [one for one in grades if not one.has_answer]
    metrics = {
        prefix + name: fmean(one.scores[name] for one in part)
        for prefix, part in parts.items()
        for name in _METRICS
        if part
    }
    for name in _METRICS if may_abstain else ():
        metrics[f"best_{name}"], metrics[f"best_{name}_threshold"] = _best_threshold(grades, name)
    return metrics


def _f1(answer: list[str], truth: list[str], *, empty_matches: bool) -> float:
    if not answer and not truth:
        return float(empty_matches)
    return 2 * (Counter(answer) & Counter(truth)).total() / (len(answer) + len(truth))


def _best_threshold(grades: Sequence[Grade], name: str) -> tuple[float, float]:
    """Begin by answering nothing, then answer the questions from the surest on, and keep the peak."""
    ordered = sorted(grades, key=lambda one: one.null_odds or 0.0)
    total = best = float(sum(not one.has_answer for one in grades))
    # The official script reports 0 if answering nothing is best, though 0 would not give that score.
    threshold = min(0.0, (ordered[0].null_odds or 0.0) - 1)
    for one in ordered:
        total += one.span_scores[name] - (not one.has_answer)
        if total > best:
            best, threshold = total, one.null_odds or 0.0
    return best / len(grades), threshold
