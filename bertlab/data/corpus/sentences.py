"""Documents to sentences of token ids."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import sentencex
from tokenizers import Tokenizer

_BATCH = 4096  # Sentences. The tokenizer's results take a hundred times the memory of their ids.
_LONGEST_LINE = 50_000  # Characters. The splitter's time grows faster than its input.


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
