"""With the frozen join, what the live text is told of the cached one: how often its words occur there.

A reranker's lowest layers count the words that are equal or alike, much as BM25 does. So words are compared
by their own vectors, in several bands of likeness as in K-NRM (Xiong et al., 2017), and no state is read.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

NO_WORD = -1  # In place of the id of padding or of a special token, which match nothing.

# A word counts for a band from that cosine on, and fully from a `_RAMP` higher. The last takes equal words.
_BANDS, _RAMP = (0.1, 0.25, 0.4, 0.6, 0.84), 0.15
_EARLY = 16  # The position at which a word counts half as early. A title comes first.
_OF_A_WORD = 3 * len(_BANDS) + 1
OVERLAP_FEATURES = 2 * _OF_A_WORD + len(_BANDS) + 1


def centre_of(words: Tensor) -> Tensor:
    """What all word vectors share, which would make any two look alike. A sample of them tells it."""
    return words[:: 1 + len(words) // 1024].mean(0)


def overlap(live: Tensor, cached: Tensor, words: Tensor, centre: Tensor) -> Tensor:
    """From each text's ids, [pairs, width], and the word table, to [pairs, the live width, features].

    For each band, a word gets how near its best match is, how many there are, and how many early ones. It
    also gets whether it is part of a shared bigram. A special token gets the means of those, the mean best
    match of the cached text's words, and their number.
    """
    is_live, is_cached = ((ids != NO_WORD).float() for ids in (live, cached))
    vectors = embedding(torch.cat([live, cached], 1).clamp(min=0), words).float() - centre.float()
    scales = torch.cat([is_live, is_cached], 1) / vectors.norm(dim=2).clamp(min=1e-6)
    width = live.shape[1]
    # [pairs, live width, cached width], as are the next two. It is 0 where either is no word.
    cosines = vectors[:, :width] @ vectors[:, width:].mT * scales[:, :width, None] * scales[:, None, width:]
    same = (live[:, :, None] == cached[:, None]) * is_live[..., None]
    in_bigram = same * torch.maximum(pad(same, (1, 0, 1, 0))[:, :-1, :-1], pad(same, (0, 1, 0, 1))[:, 1:, 1:])

    early = 1 / (1 + torch.arange(cached.shape[1], device=cached.device) / _EARLY)
    weights = torch.stack([torch.ones_like(early), early], 1)
    counts = torch.cat([one @ weights for one in _by_band(cosines)], 2).log1p() / 2
    best, their_best = (torch.stack(_by_band(cosines.amax(axis)), 2) for axis in (2, 1))
    of_words = torch.cat([best, counts, in_bigram.amax(2, keepdim=True)], 2)

    live_count, cached_count = (one.sum(1, keepdim=True) for one in (is_live, is_cached))
    means = of_words.sum(1) / live_count.clamp(min=1), their_best.sum(1) / cached_count.clamp(min=1)
    of_specials = torch.cat([*means, cached_count.log1p() / 4], 1)[:, None] * (1 - is_live[..., None])
    return torch.cat([of_words, of_specials], 2)


def _by_band(cosines: Tensor) -> list[Tensor]:
    steps = cosines / _RAMP
    return [(steps - start / _RAMP).clamp(0, 1) for start in _BANDS]
