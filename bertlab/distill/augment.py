"""`distill.augment`: altered copies of the rows, for a student that would otherwise learn them by heart.

Only the teacher can say what such a text means, so it has no label. Its length stays, and with that all else
that a task keeps for each token.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bertlab.data.batch import starts_of
from bertlab.data.sampler import Rows, TrainingRows
from bertlab.distill.logits import OneOff
from bertlab.errors import UserError
from bertlab.interop.load import open_model
from bertlab.training.setup import TrainingSetup

_POOL_ROWS = 5000
_LONGEST_SPAN, _REPLACED = 0.5, 0.1  # Shares of a sequence.


def with_augmentation(setup: TrainingSetup) -> TrainingSetup:
    distill = setup.settings.distill
    if not distill.augment:
        return setup
    if not distill.needs_teacher:
        raise UserError("distill.augment needs a teacher, and distill.alpha and beta are 0.")
    if distill.teacher and open_model(distill.teacher).tokenizer().get_vocab() != setup.tokenizer.get_vocab():
        raise UserError("distill.augment alters tokens, so it needs a teacher with the student's vocabulary.")
    rows, specials = setup.train.rows, np.array(setup.tokenizer.all_special_ids)
    sample = np.random.default_rng(0).permutation(len(rows))[:_POOL_ROWS]
    ids = rows.collate(sample).inputs.host_tokens[0]
    altered = _Augmented(setup.rows, distill.augment, ids[~np.isin(ids, specials)], specials)
    return replace(setup, training_rows=altered)


@dataclass(frozen=True)
class _Augmented:
    """From the second epoch on, a `share` of the updates has altered rows."""

    rows: TrainingRows
    share: float
    pool: np.ndarray  # The tokens of real texts, end to end.
    specials: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Rows:
        drawn = self.rows.draw(seed, epoch, start, stop)
        is_altered = epoch > 0 and np.random.default_rng([seed, epoch, start]).random() < self.share
        return _Altered(drawn, self, (seed, epoch)) if is_altered and len(self.pool) else drawn

    def altered(self, ids: np.ndarray, entropy: Sequence[int]) -> np.ndarray:
        """With a span of another text in place of one of its own, and a few single tokens changed."""
        rng = np.random.default_rng([*entropy, zlib.crc32(ids.tobytes())])  # Whatever batch it is in.
        ids, places = ids.copy(), np.flatnonzero(~np.isin(ids, self.specials))
        length = rng.integers(1 + int(_LONGEST_SPAN * len(places)))
        span = places[rng.integers(1 + len(places) - length) :][:length]
        ids[span] = self.pool.take(rng.integers(len(self.pool)) + np.arange(length), mode="wrap")
        singles = places[rng.random(len(places)) < _REPLACED]
        ids[singles] = rng.choice(self.pool, len(singles))
        return ids


@dataclass(frozen=True)
class _Altered:
    rows: Rows
    source: _Augmented
    entropy: Sequence[int]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        return self.rows.lengths

    def collate(self, indices: Sequence[int] | np.ndarray) -> Any:
        batch = self.rows.collate(indices)
        ids, types = batch.inputs.host_tokens
        sequences = np.split(ids, starts_of(batch.inputs.lengths)[1:])
        altered = np.concatenate([self.source.altered(one, self.entropy) for one in sequences])
        inputs = OneOff(np.stack([altered, types]), batch.inputs.segment_lengths)
        return replace(batch, inputs=inputs, labelled=None)
