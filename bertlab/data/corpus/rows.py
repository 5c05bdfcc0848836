"""Documents to sentences, and sentences to rows. Every token lands in exactly one row's own text."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from random import Random
from typing import NamedTuple

import numpy as np
import sentencex
from tokenizers import Tokenizer

from bertlab.data.corpus.settings import CorpusSettings

_BATCH = 4096  # Sentences. The tokenizer's results take a hundred times the memory of their ids.
_LONGEST_LINE = 50_000  # Characters. The splitter's time grows faster than its input.
# Start and stop of the first text, start and stop of the second, and whether the second is random.
_Row = tuple[int, int, int, int, bool]


class Text(NamedTuple):
    """Documents end to end. Each array of bounds starts with 0 and ends with the number of tokens."""

    ids: np.ndarray
    sentence_bounds: np.ndarray
    document_bounds: np.ndarray


def tokenize(documents: Sequence[str], tokenizer: Tokenizer, language: str) -> Text:
    counts: list[int] = []

    def sentences() -> Iterator[str]:
        for document in documents:
            found = split_sentences(document, language)
            counts.append(len(found))
            # BPE spells a word differently after a space, and within a row every sentence follows one.
            yield from (f" {sentence}" for sentence in found)

    ids, bounds, stream = array("i"), array("q", [0]), sentences()
    while batch := list(islice(stream, _BATCH)):
        for encoding in tokenizer.encode_batch_fast(batch, add_special_tokens=False):
            ids.fromlist(encoding.ids)
            bounds.append(len(ids))
    sentence_bounds = np.array(bounds)
    # Equal bounds are sentences and documents of which the tokenizer kept nothing, such as control codes.
    return Text(
        np.array(ids), np.unique(sentence_bounds), np.unique(sentence_bounds[np.cumsum([0, *counts])])
    )


def split_sentences(document: str, language: str) -> list[str]:
    """A line end ends a sentence too: headings and list items have no full stop."""
    sentences: list[str] = []
    for line in _lines(document):
        pieces = sentencex.segment(language, line)
        if "".join(pieces) != line:  # No text may depend on the splitter's good behaviour.
            pieces = [line]
        sentences += filter(None, map(str.strip, pieces))
    return sentences


def _lines(document: str) -> Iterator[str]:
    for line in document.split("\n"):
        start = 0
        while len(line) - start > _LONGEST_LINE:
            limit = start + _LONGEST_LINE
            stop = line.rfind(". ", start, limit) + 1 or line.rfind(" ", start, limit) + 1 or limit
            yield line[start:stop]
            start = stop
        yield line[start:]


class RowCutter:
    """Fills rows with whole sentences of one document. What does not fit opens the next row."""

    def __init__(self, text: Text, word_starts: np.ndarray, settings: CorpusSettings) -> None:
        self._settings = settings
        self._room = settings.max_length - (3 if settings.next_sentence else 2)
        longest = self._room // 2 if settings.next_sentence else self._room  # Then any two make a pair.
        bounds = _cut_long_sentences(text.sentence_bounds, word_starts, longest)
        self._bounds: list[int] = bounds.tolist()  # Sentences to tokens.
        self._documents: list[int] = np.searchsorted(bounds, text.document_bounds).tolist()  # To sentences.

    def cut(self, random: Random) -> tuple[np.ndarray, np.ndarray]:
        """Shuffled rows: their spans of tokens, [rows, 2 texts, start and stop], and their labels."""
        rows = list(self._pairs(random) if self._settings.next_sentence else self._singles(random))
        random.shuffle(rows)
        table = np.array(rows, dtype=np.int64).reshape(-1, 5)
        spans = np.array(self._bounds)[table[:, :4]].reshape(-1, 2, 2)
        # Only borrowed text can overflow, and that has its own row elsewhere.
        spans[:, 1, 1] -= np.maximum(0, np.diff(spans).sum(axis=(1, 2)) - self._room)
        return spans, table[:, 4]

    def _singles(self, random: Random) -> Iterator[_Row]:
        for start, end in pairwise(self._documents):
            while start < end:
                stop = self._fill(start, end, self._target(random))
                yield start, stop, 0, 0, False
                start = stop

    def _pairs(self, random: Random) -> Iterator[_Row]:
        for document, (start, end) in enumerate(pairwise(self._documents)):
            while start < end:
                target = self._target(random)
                stop = min(end, max(start + 2, self._fill(start, end, target)))
                middle = random.randrange(start + 1, max(stop, start + 2))
                if middle < stop and random.random() < 0.5:
                    yield start, middle, middle, stop, False
                    start = stop
                else:
                    yield start, middle, *self._borrow(document, start, middle, target, random), True
                    start = middle

    def _borrow(self, document: int, start: int, stop: int, target: int, random: Random) -> tuple[int, int]:
        """Sentences from elsewhere to go after the sentences [start, stop)."""
        count, used = len(self._documents) - 1, self._bounds[stop] - self._bounds[start]
        other = (document + random.randrange(1, max(count, 2))) % count
        for _ in range(10):
            first = random.randrange(self._documents[other], self._documents[other + 1])
            fits = self._bounds[first + 1] - self._bounds[first] <= self._room - used
            if fits and (other != document or first != stop):
                break
        else:
            first = self._documents[other]  # Never the true continuation. It is cut if it is too long.
        return first, self._fill(first, self._documents[other + 1], target - used)

    def _target(self, random: Random) -> int:
        return random.randint(2, self._room) if random.random() < self._settings.short_share else self._room

    def _fill(self, start: int, end: int, tokens: int) -> int:
        """Where a run of sentences from `start` stops, if it is to fit in `tokens`. It has at least one."""
        return max(start + 1, bisect_right(self._bounds, self._bounds[start] + tokens, start, end + 1) - 1)


def _cut_long_sentences(bounds: np.ndarray, word_starts: np.ndarray, longest: int) -> np.ndarray:
    """More bounds, between words where possible, so that no sentence is longer than `longest`."""
    cuts = []
    for sentence in np.flatnonzero(np.diff(bounds) > longest):
        start, stop = bounds[sentence : sentence + 2]
        while stop - start > longest:
            start += longest - word_starts[start + longest : start : -1].argmax()
            cuts.append(start)
    return np.union1d(bounds, np.array(cuts, dtype=np.int64))
