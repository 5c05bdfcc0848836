"""A corpus's set phrases: mined by pointwise mutual information, and found in tokenized rows."""

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertlab.data.corpus import ragged
from bertlab.data.corpus.vocabulary import Vocabulary, plain_tokenizer
from bertlab.data.formats.text import TextFile
from bertlab.errors import UserError

LONGEST_NGRAM = 5  # Words.

# A word, or else the empty string for punctuation or a line end, which no n-gram crosses.
_WORD_OR_BREAK = re.compile(r"(\w+(?:[-'’]\w+)*)|[^\w\s]|\n")
DEFAULT_LIMIT = 32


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


class NgramMatches(NamedTuple):
    """Ordered by row, then start, then length."""

    ids: np.ndarray  # [matches]: places in the list.
    counts: np.ndarray  # [rows]
    spans: np.ndarray  # [matches, 2]: start and stop (exclusive) among the packed tokens.


def read_ngrams(path: Path) -> list[str]:
    """One n-gram per line. Its id is its line number, counted from 0."""
    ngrams = [" ".join(line.split()) for _, line in TextFile(path).lines()]
    while not ngrams[-1]:
        ngrams.pop()
    if "" in ngrams:
        raise UserError(
            f"{path}, line {ngrams.index('') + 1}: blank, but every line is an n-gram. Remove it."
        )
    return ngrams


class NgramMatcher:
    """A trie over token ids, which all positions of a batch descend together."""

    def __init__(self, ngrams: Sequence[str], tokenizer: Any, limit: int = DEFAULT_LIMIT) -> None:
        """`limit` is the most matches that a row keeps, from the left."""
        plain = plain_tokenizer(tokenizer.backend_tokenizer.to_str())
        # BPE spells a word differently after a space. An unknown token would match any other unknown word.
        spellings = [
            (number, encoding.ids)
            for space in (" ", "")
            for number, encoding in enumerate(
                plain.encode_batch_fast([space + ngram for ngram in ngrams], add_special_tokens=False)
            )
            if encoding.ids and tokenizer.unk_token_id not in encoding.ids
        ]
        self.ngrams, self.limit, self._spellings = list(ngrams), limit, spellings
        self._vocabulary = vocabulary = Vocabulary.of(tokenizer)
        children: dict[int, int] = {}  # By edge: parent * vocabulary size + token. The root is node 0.
        ends: dict[int, int] = {}
        for number, tokens in spellings:
            node = 0
            for token in tokens:
                node = children.setdefault(node * vocabulary.size + token, len(children) + 1)
            ends.setdefault(node, number)
        # The last edge is above all others, so that a search always lands on one.
        self._edges, self._children = np.array(
            [*sorted(children.items()), (np.iinfo(np.int64).max, 0)]
        ).T.copy()
        self._ngram_at = np.array([ends.get(node, -1) for node in range(len(children) + 1)])

    def to_json(self) -> str:
        return json.dumps({"ngrams": self.ngrams, "spellings": self._spellings, "limit": self.limit})

    @property
    def unmatchable(self) -> list[str]:
        """The n-grams that the vocabulary cannot spell, or spells like an earlier one."""
        reachable = set(self._ngram_at.tolist())
        return [ngram for number, ngram in enumerate(self.ngrams) if number not in reachable]

    def match(
        self, token_ids: np.ndarray, lengths: np.ndarray, excluded_positions: np.ndarray | None = None
    ) -> NgramMatches:
        """The whole-word matches in packed rows, none of which covers an excluded position."""
        ids, lengths = np.array(token_ids, dtype=np.int64), np.asarray(lengths, dtype=np.int64)
        if excluded_positions is not None:
            # Hidden before anything reads them, these tokens cannot even show through a word boundary.
            ids[excluded_positions] = self._vocabulary.mask_id
        rows, row_stops = ragged.owners(lengths), np.cumsum(lengths)
        is_boundary = np.append(self._vocabulary.word_starts(ids), True)
        is_boundary[row_stops] = True

        starts = stops = np.flatnonzero(is_boundary[:-1])
        nodes = np.zeros_like(starts)
        found = [np.empty((3, 0), dtype=np.int64)]
        while len(starts):
            edges = nodes * self._vocabulary.size + ids[stops]
            places = np.searchsorted(self._edges, edges)
            known = self._edges[places] == edges
            starts, stops, nodes = starts[known], stops[known] + 1, self._children[places[known]]
            numbers = self._ngram_at[nodes]
            found.append(np.stack([starts, stops, numbers])[:, (numbers >= 0) & is_boundary[stops]])
            goes_on = stops < row_stops[rows[starts]]
            starts, stops, nodes = starts[goes_on], stops[goes_on], nodes[goes_on]

        matches = np.concatenate(found, axis=1)
        matches = matches[:, np.argsort(matches[0], kind="stable")]
        counts = np.bincount(rows[matches[0]], minlength=len(lengths))
        matches = matches[:, ragged.ranges(0, counts) < self.limit]
        return NgramMatches(matches[2], np.minimum(counts, self.limit), matches[:2].T.copy())
