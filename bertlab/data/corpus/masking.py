"""Which tokens a model has to predict, and what it sees in their place."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bertlab.data.corpus import ragged
from bertlab.data.corpus.chance import Draw, below, hashed, uniform
from bertlab.data.corpus.vocabulary import Vocabulary

Unit = Literal["token", "word", "span"]

LONGEST_ROW = 1 << 16  # A sort key has 16 bits for a place in a row.
_MASKED_SHARE, _REPLACED_SHARE = 0.8, 0.1  # The rest of the predicted tokens stay as they are.
_SPAN_GOES_ON = 0.6  # Where the data marks no spans, they are 2.5 words long on average.


@dataclass(frozen=True)
class Masking:
    mode: Literal["stored", "token", "word", "span"]
    rate: float = 0.15  # The share of a row's text tokens that fresh masks predict.
    negatives: bool = False  # Give half of the pairs another row's second text.


def draw_masks(
    ids: np.ndarray,
    lengths: np.ndarray,
    row_keys: np.ndarray,
    vocabulary: Vocabulary,
    unit: Unit,
    rate: float,
    *,
    span_starts: np.ndarray | None = None,
    limit: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The ascending positions to predict in the packed rows `ids`, and the ids to show there.

    A row's draws depend on its key alone. It gets at least one prediction and at most `limit`.
    """
    token_keys = hashed(np.repeat(row_keys, lengths), ragged.ranges(0, lengths))
    is_text = (ids != vocabulary.cls_id) & (ids != vocabulary.sep_id)
    if unit == "token":
        starts = np.ones(len(ids), dtype=bool)
    elif unit == "word":
        starts = vocabulary.word_starts(ids)
    elif span_starts is None:
        starts = vocabulary.word_starts(ids) & (uniform(token_keys, Draw.SPAN) >= _SPAN_GOES_ON)
    else:
        starts = span_starts.copy()
    starts[1:] |= ~is_text[:-1]  # No unit reaches across a separator.

    text = np.flatnonzero(is_text)
    text_rows = ragged.owners(lengths)[text]
    # Rounding at random keeps the rate exact for short rows too.
    shares = rate * np.bincount(text_rows, minlength=len(lengths))
    quotas = np.maximum(1, np.floor(shares + uniform(row_keys, Draw.QUOTA)))
    firsts = np.flatnonzero(starts[text])
    sizes = np.diff(firsts, append=len(text))
    chosen = _choose_units(text_rows[firsts], sizes, token_keys[text[firsts]], quotas)
    picks = np.flatnonzero(np.repeat(chosen, sizes))
    if limit is not None:
        picks = picks[ragged.ranges(0, np.bincount(text_rows[picks])) < limit]
    positions = text[picks]
    return positions, _disguise(ids[positions], token_keys[positions], vocabulary)


def _choose_units(rows: np.ndarray, sizes: np.ndarray, keys: np.ndarray, quotas: np.ndarray) -> np.ndarray:
    """Take each row's units in random order, as long as that brings it nearer to its quota of tokens."""
    counts = np.bincount(rows, minlength=len(quotas))
    row_firsts = ragged.offsets(counts)[rows]
    # One sort of (row, random bits, place in the row) shuffles all rows, several times faster than argsort.
    random_bits = (hashed(keys, Draw.UNIT_ORDER) >> 40).astype(np.int64)
    sort_keys = rows << 40 | random_bits << 16 | ragged.ranges(0, counts)
    order = row_firsts + np.sort(sort_keys) % LONGEST_ROW
    taken = ragged.offsets(sizes[order])
    taken -= taken[row_firsts]
    chosen = np.empty(len(order), dtype=bool)
    chosen[order] = (taken == 0) | (taken + sizes[order] / 2 < quotas[rows] + 0.25)
    return chosen


def _disguise(ids: np.ndarray, keys: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    treatment = uniform(keys, Draw.TREATMENT)
    random_ids = vocabulary.ordinary_ids[below(len(vocabulary.ordinary_ids), keys, Draw.REPLACEMENT)]
    unmasked = np.where(treatment < _MASKED_SHARE + _REPLACED_SHARE, random_ids, ids)
    return np.where(treatment < _MASKED_SHARE, vocabulary.mask_id, unmasked)
