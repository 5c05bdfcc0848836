"""Recordings as rows that can be drawn, bucketed by duration, and collated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bertlab.data.batch import to_device
from bertlab.data.rows import BrokenRow
from bertlab.data.sampler import epoch_order
from bertlab.data.speech.audio import read_audio
from bertlab.data.speech.clips import Clip
from bertlab.data.speech.spectrogram import Input, cut_out, log_mel
from bertlab.errors import UserError

TOKENS_PER_SECOND = 100  # What the shared loop counts as a token is 10 ms of sound.
SPEEDS = (0.9, 1.0, 1.1)

_BATCHES_SORTED_TOGETHER = 16


class Utterance(NamedTuple):
    clip: Clip  # Its text is in the model's alphabet.
    seconds: float
    speeds: tuple[float, ...] = (1.0,)  # Those that training may play it at.


class Frames(NamedTuple):
    """The frames of several utterances, end to end."""

    values: Tensor  # [frames, channels]
    lengths: np.ndarray  # [utterances]
    width: int = 0  # The frames to pad each utterance to, if that is more than the longest has.


@dataclass(frozen=True)
class SpeechBatch:
    inputs: Frames
    targets: Tensor  # [letters] of all transcripts, end to end
    target_lengths: np.ndarray
    token_count: int

    def __len__(self) -> int:
        return len(self.target_lengths)

    def to(self, device: torch.device) -> Self:
        inputs = self.inputs._replace(values=to_device(self.inputs.values, device))
        return replace(self, inputs=inputs, targets=to_device(self.targets, device))


@dataclass(frozen=True, eq=False)
class Utterances:
    members: Sequence[Utterance]
    settings: Input
    alphabet: str
    width: int = 0  # See `Frames`.
    bucket: int = 1  # This many neighbours in an epoch's order have similar durations.
    augmented: bool = False  # Whether drawn rows vary from epoch to epoch.
    seeds: Sequence[tuple[int, ...]] | None = None  # Of each member's variation, once it is drawn.

    def __len__(self) -> int:
        return len(self.members)

    @property
    def example_count(self) -> int:
        return len(self)

    @property
    def keys(self) -> np.ndarray:
        return np.zeros(len(self))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.array([round(one.seconds * TOKENS_PER_SECOND) for one in self.members])

    def describe(self) -> dict[str, float]:
        return {"hours": sum(one.seconds for one in self.members) / 3600}

    def select(self, examples: np.ndarray) -> Self:
        return replace(self, members=[self.members[index] for index in examples])

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Self:
        chosen = _bucketed_order(self, seed, epoch)[start:stop]
        seeds = [(seed, epoch, int(row)) for row in chosen] if self.augmented else None
        return replace(self.select(chosen), seeds=seeds)

    def collate(self, indices: Sequence[int] | np.ndarray) -> SpeechBatch:
        features = [self._features(index) for index in indices]
        texts = [self.members[index].clip.text or "" for index in indices]
        lengths = np.array([len(frames) for frames in features])
        return SpeechBatch(
            Frames(torch.cat(features), lengths, self.width),
            torch.tensor([self.alphabet.index(letter) for letter in "".join(texts)], dtype=torch.long),
            np.array([len(text) for text in texts]),
            round(int(lengths.sum()) * self.settings.window_stride * TOKENS_PER_SECOND),
        )

    def _features(self, index: int) -> Tensor:
        (clip, _, speeds), settings = self.members[index], self.settings
        rng = np.random.default_rng(self.seeds[index]) if self.seeds else None
        try:
            speed = rng.choice(speeds) if rng else 1.0
            samples = read_audio(clip.path, settings.sample_rate, speed, clip.span)
        except BrokenRow as problem:
            raise UserError(f"{clip.where}: {problem}. Replace it, or take it off the list.") from None
        if rng is None:
            return log_mel(samples, settings)
        dithered = samples + settings.dither * rng.standard_normal(len(samples), np.float32)
        return cut_out(log_mel(dithered, settings), settings, rng)


@lru_cache(maxsize=2)
def _bucketed_order(rows: Utterances, seed: int, epoch: int) -> np.ndarray:
    """Shuffled, sorted within pools of a few batches, and shuffled again by whole batches."""
    order = epoch_order(len(rows), seed, epoch)
    whole, rest = np.split(order, [len(order) - len(order) % rows.bucket])
    pools = np.arange(len(whole)) // (rows.bucket * _BATCHES_SORTED_TOGETHER)
    batches = whole[np.lexsort((rows.lengths[whole], pools))].reshape(-1, rows.bucket)
    return np.append(np.random.default_rng([seed, epoch, 1]).permutation(batches), rest)
