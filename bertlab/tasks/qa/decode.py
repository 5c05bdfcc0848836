"""From start and end logits in several windows to the best stretches of the original context."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bertlab.data.features import Encoded, Row
from bertlab.tasks.calibration import log_softmax


class ScoredSpan(NamedTuple):
    text: str
    start: int | None  # In characters of the context; None for "no answer".
    start_logit: float
    end_logit: float

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass(frozen=True)
class BestSpans:
    spans: list[ScoredSpan]  # Best first, each text once. An empty context has only an empty one.
    null: ScoredSpan | None  # "No answer", where the task allows it.

    @property
    def best(self) -> ScoredSpan:
        return self.spans[0]

    @property
    def null_odds(self) -> float | None:
        return None if self.null is None else self.null.score - self.best.score

    def probability(self, candidate: ScoredSpan) -> float:
        return self._probabilities()[candidate]

    def n_best(self) -> list[dict[str, Any]]:
        return [
            {
                "text": one.text,
                "probability": probability,
                "start_logit": one.start_logit,
                "end_logit": one.end_logit,
            }
            for one, probability in self._probabilities().items()
        ]

    def _probabilities(self) -> dict[ScoredSpan, float]:
        candidates = sorted(
            dict.fromkeys([*self.spans, *filter(None, [self.null])]), key=lambda one: -one.score
        )
        probabilities = np.exp(log_softmax(np.array([one.score for one in candidates])))
        return dict(zip(candidates, probabilities.tolist(), strict=True))


def best_spans(
    example: Encoded, outputs: Sequence[np.ndarray], n_best: int, max_length: int, unanswerable: bool
) -> BestSpans:
    """`outputs` has [tokens, 2] logits for each window of the example."""
    context = example.record["context"]
    pooled = [
        candidate
        for row, logits in zip(example.rows, outputs, strict=True)
        for candidate in islice(_window_candidates(context, row, logits, n_best, max_length), n_best)
    ]
    by_text: dict[str, ScoredSpan] = {}
    for candidate in sorted(pooled, key=lambda one: -one.score):
        by_text.setdefault(candidate.text, candidate)
    # A window without the answer rightly prefers "no answer", so only the least sure one has a say.
    null = ScoredSpan("", None, *min((logits[0].tolist() for logits in outputs), key=sum))
    return BestSpans(list(by_text.values())[:n_best] or [null], null if unanswerable else None)


def _window_candidates(
    context: str, row: Row, logits: np.ndarray, n_best: int, max_length: int
) -> Iterator[ScoredSpan]:
    """The window's distinct spans, best first."""
    offsets = np.reshape(row["offsets"], (-1, 2))
    start_logits, end_logits = logits[row["segment_lengths"][0] :][: len(offsets)].T.astype(np.float64)
    allowed = np.flatnonzero(row["may_start"])
    starts = allowed[np.argsort(-start_logits[allowed], kind="stable")[:n_best], None]  # [n, 1]
    ends = np.argsort(-end_logits, kind="stable")[None, :n_best]  # [1, n]
    starts, ends = np.broadcast_arrays(starts, ends)
    valid = (starts <= ends) & (ends - starts < max_length)
    # If no pair fits, single tokens do.
    starts, ends = (starts[valid], ends[valid]) if valid.any() else (allowed, allowed)
    seen = {""}
    for pair in np.argsort(-(start_logits[starts] + end_logits[ends]), kind="stable"):
        first, last = starts[pair], ends[pair]
        start, text = _excerpt(context, int(offsets[first, 0]), int(offsets[last, 1]))
        if text not in seen:
            seen.add(text)
            yield ScoredSpan(text, start, float(start_logits[first]), float(end_logits[last]))


def _excerpt(context: str, start: int, end: int) -> tuple[int, str]:
    # An uncased tokenizer drops a separate accent from the offsets; a byte-level one includes spaces.
    while end < len(context) and unicodedata.combining(context[end]):
        end += 1
    text = context[start:end].lstrip()
    return end - len(text), text.rstrip()
