"""Finding a corpus's set phrases by pointwise mutual information."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import count

import numpy as np

LONGEST_NGRAM = 5  # Words.

# A word, or else the empty string for punctuation or a line end, which no n-gram crosses.
_WORD_OR_BREAK = re.compile(r"(\w+(?:[-'’]\w+)*)|[^\w\s]|\n")


def mine_ngrams(
    documents: Iterable[str], *, min_count: int, min_pmi: float, normalize: Callable[[str], str] = str
) -> list[str]:
    """Runs of words in which each pair of neighbours is frequent and has a high PMI, most frequent first."""
    numbers: defaultdict[str, int] = defaultdict(count(1).__next__, {"": 0})
    stream = array("i")
    for document in documents:
        lines = "".join(f"{normalize(line)}\n" for line in document.split("\n"))
        stream.extend(map(numbers.__getitem__, _WORD_OR_BREAK.findall(lines)))
    words, ids = list(numbers), np.array(stream, dtype=np.int64)

    word_counts = np.bincount(ids, minlength=1).astype(np.float64)
    neighbours = ids[:-1] * len(words) + ids[1:]
    pairs, pair_counts = np.unique(neighbours, return_counts=True)
    left, right = np.divmod(pairs, len(words))
    ratios = word_counts[1:].sum() * pair_counts / (word_counts[left] * word_counts[right])
    is_link = (left > 0) & (right > 0) & (pair_counts >= min_count) & (ratios >= np.exp(min_pmi))

    linked = np.isin(neighbours, pairs[is_link])
    runs = np.flatnonzero(np.diff(linked, prepend=False, append=False)).reshape(-1, 2)  # First and last word.
    counts = Counter(
        " ".join(words[number] for number in stream[first : last + 1])
        for first, last in runs
        if last - first < LONGEST_NGRAM
    )
    return sorted((ngram for ngram in counts if counts[ngram] >= min_count), key=lambda it: (-counts[it], it))
