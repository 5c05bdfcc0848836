"""BM25, the first stage: which passages share a query's words."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np

from bertlab.data.tokenizer import UNSPACED

# A word of two letters or more, or one character of a script without spaces.
_TERM = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]{{2,}}")


class Bm25:
    """Lucene's variant with k1=1.5 and b=0.75, over English stems and without English stop words."""

    def __init__(self, index: Any) -> None:
        self._index = index

    @classmethod
    def of(cls, passages: Iterable[str]) -> Self:
        import bm25s

        vocabulary = {"": 0}  # The only term of a passage that has none, and never one of a query.
        numbered = [
            [vocabulary.setdefault(term, len(vocabulary)) for term in _terms(text)] or [0]
            for text in passages
        ]
        index = bm25s.BM25()
        index.index((numbered, vocabulary), show_progress=False)
        return cls(index)

    @classmethod
    def load(cls, folder: Path) -> Self:
        import bm25s

        return cls(bm25s.BM25.load(folder, mmap=True, show_progress=False))

    def save(self, folder: Path) -> None:
        self._index.save(folder, show_progress=False)

    def scores(self, query: str) -> np.ndarray:
        """[passages]"""
        return self._index.get_scores_from_ids(self._index.get_tokens_ids(_terms(query)))

    def best(self, query: str, count: int) -> list[int]:
        """The numbers of the best passages, in order. Of equal ones, the earlier comes first."""
        scores = self.scores(query)
        lowest = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
        contenders = np.flatnonzero(scores >= lowest)
        return contenders[np.argsort(-scores[contenders], kind="stable")[:count]].tolist()


def _terms(text: str) -> list[str]:
    from bm25s.stopwords import STOPWORDS_EN
    from Stemmer import Stemmer

    words = [word for word in _TERM.findall(text.casefold()) if word not in STOPWORDS_EN]
    return Stemmer("english", 0).stemWords(words)  # One for each call, as it is not safe across threads.
