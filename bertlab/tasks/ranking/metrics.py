"""trec_eval's measures of one query's ranking, and its file format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

import numpy as np

from bertlab.tasks.ranking.collection import Id

METRICS = ("map", "mrr", "ndcg_at_10", "recall_at_100")


def best_first(ids: Sequence[Id], scores: np.ndarray) -> list[int]:
    """The places in trec_eval's order. It compares 32-bit scores, and gives a tie to the greater id."""
    keys = list(zip(scores.astype(np.float32).tolist(), map(_as_field, ids), strict=True))
    return sorted(range(len(ids)), key=keys.__getitem__, reverse=True)


def measures(ranked: Sequence[Id], relevant: Mapping[Id, float]) -> dict[str, float]:
    """`relevant` has the grades above 0, of passages that were never retrieved too."""
    if not relevant:
        return dict.fromkeys(METRICS, 0.0)
    gains = np.array([relevant.get(one, 0.0) for one in ranked])
    ranks = np.flatnonzero(gains) + 1
    return {
        "map": float((np.arange(1, len(ranks) + 1) / ranks).sum()) / len(relevant),
        "mrr": 1 / int(ranks[0]) if len(ranks) else 0.0,
        "ndcg_at_10": _discounted(gains[:10]) / _discounted(np.sort([*relevant.values()])[::-1][:10]),
        "recall_at_100": int((ranks <= 100).sum()) / len(relevant),
    }


def run_lines(query: Id, ranked: Sequence[Id], scores: Sequence[float]) -> Iterator[str]:
    for rank, (passage, score) in enumerate(zip(ranked, scores, strict=True), 1):
        yield f"{_as_field(query)} Q0 {_as_field(passage)} {rank} {score!r} bertlab"


def _discounted(gains: np.ndarray) -> float:
    return float((gains / np.log2(np.arange(len(gains)) + 2)).sum())


def _as_field(given: Id) -> str:
    return re.sub(r"\s", lambda space: quote(space[0]), str(given))
