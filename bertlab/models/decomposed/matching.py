"""What each of two separated texts learns of the other where they meet.

A fine-tuned encoder finds the words that two texts share in a low layer, and upper layers do not learn that
anew from little data. So they are told. All of it is worked out when the texts meet, from token ids and
states, so a passage's stored states still do not depend on the question.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from bertlab.data.batch import PackedBatch, bucket, filled, positions_in, starts_of
from bertlab.errors import UserError
from bertlab.models.decomposed.overlap import NO_WORD, OVERLAP_FEATURES
from bertlab.models.packed.attention import Indices

MATCHING_MODULE = "matching"  # Its name under the transformers base model.

_FEATURES = {"match": 10, "frozen": OVERLAP_FEATURES}  # By the join. See `compare` and `overlap`.
_GAIN = 20.0  # Amounts to a higher learning rate: the vectors start at 0, and have few updates to grow in.
_MOST_SPECIAL_TOKENS = 4  # In one segment.


@dataclass(frozen=True)
class Pairs:
    """A batch's two sides as padded grids."""

    rows: tuple[Indices, Indices]  # [sequences, width]: the packed token in each slot
    ids: tuple[Indices, Indices]  # [sequences, width]
    slots: Indices  # [tokens]: each one's slot, in the two grids side by side

    @classmethod
    def plan(cls, batch: PackedBatch, special_ids: Sequence[int], fewest_words: tuple[int, int]) -> Self:
        lengths, count = batch.segment_lengths, bucket(len(batch.lengths), 8)
        widths = [
            bucket(max(longest, words + _MOST_SPECIAL_TOKENS), 8)
            for longest, words in zip(lengths.max(0), fewest_words, strict=True)
        ]
        firsts = np.arange(len(lengths))[:, None] * sum(widths) + starts_of(np.array(widths))
        slots = np.repeat(firsts.ravel(), lengths.ravel()) + positions_in(lengths.ravel())
        rows, ids = np.zeros(count * sum(widths), np.int64), np.full(count * sum(widths), NO_WORD)
        rows[slots] = np.arange(len(slots))
        ids[slots] = np.where(np.isin(batch.host_tokens[0], special_ids), NO_WORD, batch.host_tokens[0])
        rows_of, ids_of = (np.split(grid.reshape(count, -1), widths[:1], axis=1) for grid in (rows, ids))
        return cls(tuple(rows_of), tuple(ids_of), filled(slots, bucket(len(slots))))


class Matching(nn.Module):
    def __init__(self, join: str, hidden_size: int) -> None:
        super().__init__()
        self.join = join
        self.vectors = nn.Parameter(torch.zeros(_FEATURES[join], hidden_size))

    def forward(self, states: Tensor, features: Tensor) -> Tensor:
        return states + (_GAIN * features.to(states.dtype)) @ self.vectors


def compare(first: Tensor, second: Tensor, first_ids: Tensor, second_ids: Tensor) -> Tensor:
    """From each text's [pairs, width, hidden] and [pairs, width] to [pairs, both widths, 10].

    A word gets three numbers: whether the other text has it, whether the other text has a bigram that it is
    part of, and its greatest cosine with a word there. A special token gets seven others: the means of those
    three over each text, and the cosine of the texts' mean states. The cosines carry gradients, so the lower
    layers learn states that are worth comparing.
    """
    texts = first, second
    is_word = [
        (ids != NO_WORD).to(first.dtype)[..., None] for ids in (first_ids, second_ids)
    ]  # [pairs, width, 1]
    counts = [one.sum(1, keepdim=True) for one in is_word]
    averaging = [one.mT / count.clamp(min=1) for one, count in zip(is_word, counts, strict=True)]
    means = [weights @ text for weights, text in zip(averaging, texts, strict=True)]  # [pairs, 1, hidden]
    # All states share a large part, which would make any two look alike.
    centre = (counts[0] * means[0] + counts[1] * means[1]) / (counts[0] + counts[1]).clamp(min=1)

    are_words = is_word[0] * is_word[1].mT  # [pairs, first width, second width], as are the next three
    same = (first_ids[:, :, None] == second_ids[:, None]) * are_words
    in_bigram = same * torch.maximum(pad(same, (1, 0, 1, 0))[:, :-1, :-1], pad(same, (0, 1, 0, 1))[:, 1:, 1:])
    cosines = (_unit(first - centre) @ _unit(second - centre).mT) * are_words
    of_words = [torch.stack([one.amax(axis) for one in (same, in_bigram, cosines)], 2) for axis in (2, 1)]

    summaries = [weights @ own for weights, own in zip(averaging, of_words, strict=True)]
    summaries.append((_unit(means[0]) * _unit(means[1])).sum(2, keepdim=True))
    of_specials = torch.cat(summaries, 2) * (1 - torch.cat(is_word, 1))
    return torch.cat([torch.cat(of_words, 1), of_specials], 2)


def _unit(vectors: Tensor) -> Tensor:
    return normalize(vectors, dim=-1, eps=1e-4)  # The usual eps is 0 in fp16.


def matching_of(model: Any) -> Matching:
    return getattr(model.base_model, MATCHING_MODULE)


def set_matching(model: Any, join: str) -> None:
    """Give the model the one that this join needs. A new one changes nothing until it is trained."""
    if hasattr(model.base_model, MATCHING_MODULE) and matching_of(model).join != join:
        delattr(model.base_model, MATCHING_MODULE)
    if join in _FEATURES and not hasattr(model.base_model, MATCHING_MODULE):
        matching = Matching(join, model.config.hidden_size).to(model.device, model.dtype)
        model.base_model.add_module(MATCHING_MODULE, matching.train(model.training))


def load_matching(model: Any, join: str, weights: Mapping[str, Tensor]) -> None:
    set_matching(model, join)
    try:
        matching_of(model).load_state_dict(weights)
    except RuntimeError as error:
        raise UserError(f"The weights of the model's join do not load: {error}") from error
