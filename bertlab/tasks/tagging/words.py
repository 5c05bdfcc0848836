"""From tokens to the words that get a tag, and windows that keep those words whole."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from bertlab.data.tokenizer import is_unspaced

_WINDOW_STEP = 0.75  # Of a window's width, so that each word has an eighth of it on either side.


class Words(NamedTuple):
    firsts: np.ndarray  # [words]: the index of each one's first token
    edges: np.ndarray  # [words, 2]: where each starts and ends in the text

    def merged_into(self, given: Sequence[tuple[int, int]]) -> "Words":
        """As the data has split them: only those that begin one of the `given` words, extended to its end."""
        starts, ends = np.array(given).reshape(-1, 2).T
        first_holder = np.searchsorted(ends, self.edges[:, 0], "right")
        last_holder = np.searchsorted(starts, self.edges[:, 1]) - 1
        kept = np.flatnonzero(np.diff(first_holder, prepend=-1))
        # A token may span several given words, such as the digits of a number in Chinese data.
        lasts = np.maximum.reduceat(last_holder, kept) if len(kept) else kept
        return Words(self.firsts[kept], np.stack([starts[first_holder[kept]], ends[lasts]], 1))


def split_into_words(
    text: str, tokens: Encoding, given: Sequence[tuple[int, int]] | None, unknown: int | None
) -> tuple[list[int], Words]:
    """The token ids, and the words: the tokenizer's, cut again at punctuation and in unspaced scripts."""
    pieces = list(zip(tokens.offsets, tokens.word_ids, tokens.ids, strict=True))
    if given and unknown is not None:
        pieces += [(edge, None, unknown) for edge in _without_tokens(text, given, tokens.offsets)]
        pieces.sort(key=lambda piece: piece[0][0])
    given_starts = {start for start, _ in given or ()}
    firsts: list[int] = []
    edges: list[list[int]] = []
    word_before = None
    for index, ((start, end), word, _) in enumerate(pieces):
        covered = text[start:end]  # Byte-level tokens include the space before them, or are only spaces.
        start, end = end - len(covered.lstrip()), start + len(covered.rstrip())
        if start >= end:
            continue
        # Tokens overlap where they are the bytes of one character.
        if edges and (
            start < edges[-1][1]
            or not (
                word != word_before
                or start in given_starts
                or any(map(_stands_alone, text[start - 1 : start + 1]))
            )
        ):
            edges[-1][1] = max(edges[-1][1], end)
        else:
            firsts.append(index)
            edges.append([start, end])
        word_before = word
    return [piece[2] for piece in pieces], Words(np.array(firsts, int), np.array(edges, int).reshape(-1, 2))


def windows_at_word_edges(firsts: Sequence[int], length: int, width: int) -> list[int]:
    """The starts of overlapping windows that cover `length` tokens. Only an overlong word is cut."""
    starts, step = [0], max(1, int(_WINDOW_STEP * width))
    while starts[-1] + width < length:
        before = bisect_right(firsts, starts[-1] + step)
        edge = firsts[before - 1] if before else 0
        starts.append(edge if edge > starts[-1] else starts[-1] + step)
    return starts


def _without_tokens(
    text: str, given: Sequence[tuple[int, int]], offsets: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Words that the tokenizer drops, such as a zero-width space. They have tags all the same."""
    starts = [start for start, _ in offsets]
    return [
        (start, end)
        for start, end in given
        if text[start:end].strip() and not ((n := bisect_left(starts, end)) and offsets[n - 1][1] > start)
    ]


@lru_cache(maxsize=16384)
def _stands_alone(character: str) -> bool:
    return character.isspace() or is_unspaced(character) or unicodedata.category(character).startswith("P")
