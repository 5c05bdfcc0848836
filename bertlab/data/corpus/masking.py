"""Which tokens a model has to predict, and what it sees in their place."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bertlab.data.corpus import ragged
from bertlab.data.corpus.rng import Draw, below, hashed, uniform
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
    limit: int = LONGEST_ROW,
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
    firsts = np.flatnonzero(starts[text])
    sizes = np.diff(firsts, append=len(text))
    rows = text_rows[firsts]
    ahead = _tokens_ahead(rows, sizes, token_keys[text[firsts]])

    # The unit that crosses a row's quota is taken by chance, which keeps the expected rate exact.
    quotas = rate * np.bincount(text_rows, minlength=len(lengths))
    fits = (ahead + sizes * uniform(row_keys, Draw.QUOTA)[rows] < quotas[rows]) & (ahead + sizes <= limit)
    chosen = np.repeat(fits | (ahead == 0), sizes)
    positions = text[chosen & (ragged.ranges(0, sizes) < limit)]
    return positions, _corrupt(ids[positions], token_keys[positions], vocabulary)


def _tokens_ahead(rows: np.ndarray, sizes: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Shuffle each row's units, and count for each unit the tokens of those that then come before it."""
    counts = np.bincount(rows)
    row_firsts = ragged.offsets(counts)[rows]
    # One sort of (row, random bits, place in the row) shuffles all rows, and needs no argsort.
    random_bits = (hashed(keys, Draw.UNIT_ORDER) >> 40).astype(np.int64)
    order = row_firsts + np.sort(rows << 40 | random_bits << 16 | ragged.ranges(0, counts)) % LONGEST_ROW
    totals = ragged.offsets(sizes[order])
    ahead = np.empty_like(totals)
    ahead[order] = totals - totals[row_firsts]
    return ahead


def _corrupt(ids: np.ndarray, keys: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    treatment = uniform(keys, Draw.TREATMENT)
    random_ids = vocabulary.ordinary_ids[below(len(vocabulary.ordinary_ids), keys, Draw.REPLACEMENT)]
    unmasked = np.where(treatment < _MASKED_SHARE + _REPLACED_SHARE, random_ids, ids)
    return np.where(treatment < _MASKED_SHARE, vocabulary.mask_id, unmasked)
