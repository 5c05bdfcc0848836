"""Log-mel features and their augmentation. The settings are the `[input]` table of NVIDIA's model files."""

import math
from functools import cache
from typing import Literal, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from bertlab.config.schema import Settings

_PRE_EMPHASIS = 0.97


class FeatureConfig(Settings):
    """What decides the features. A trained model needs it unchanged."""

    sample_rate: PositiveInt = 16000
    window_size: PositiveFloat = 0.02  # Seconds, as is the stride.
    window_stride: PositiveFloat = 0.01
    window: Literal["hann"] = "hann"
    n_fft: PositiveInt = 512
    features: PositiveInt = 64
    feat_type: Literal["logfbank"] = "logfbank"
    frame_splicing: Literal[1] = 1
    normalize: Literal["per_feature", "all_features"] = "per_feature"

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if (samples := round(self.window_size * self.sample_rate)) > self.n_fft:
            raise ValueError(f"a window has {samples} samples, so n_fft must be at least that")
        return self

    @property
    def hop(self) -> int:
        return round(self.window_stride * self.sample_rate)

    def frames_in(self, seconds: float) -> int:
        return math.ceil(max(round(seconds * self.sample_rate), self.n_fft) / self.hop)


class Input(FeatureConfig):
    """The features, and how training varies them. In the names, x is frequency and y is time."""

    dither: NonNegativeFloat = 0
    max_duration: PositiveFloat = 16.7
    speed_perturbation: bool = False
    cutout_x_regions: NonNegativeInt = 0
    cutout_x_width: NonNegativeInt = 10
    cutout_y_regions: NonNegativeInt = 0
    cutout_y_width: NonNegativeInt = 10
    cutout_rect_regions: NonNegativeInt = 0
    cutout_rect_freq: NonNegativeInt = 20
    cutout_rect_time: NonNegativeInt = 5


def log_mel(samples: np.ndarray, config: FeatureConfig) -> Tensor:
    """[frames, bands] of one utterance alone, so that nothing in its batch can change them."""
    sound = torch.from_numpy(np.pad(samples, (0, max(0, config.n_fft - len(samples))))).float()
    sound = torch.cat([sound[:1], sound[1:] - _PRE_EMPHASIS * sound[:-1]])
    window = torch.hann_window(round(config.window_size * config.sample_rate), periodic=False)
    spectrum = torch.stft(sound, config.n_fft, config.hop, len(window), window, return_complex=True)
    power = (spectrum.real.square() + spectrum.imag.square()).T[: math.ceil(len(sound) / config.hop)]
    features = (power @ _mel_filters(config.sample_rate, config.n_fft, config.features) + 1e-20).log()
    deviation, mean = torch.std_mean(features, 0 if config.normalize == "per_feature" else None)
    return (features - mean) / (deviation + 1e-5)


def cut_out(features: Tensor, settings: Input, rng: np.random.Generator) -> Tensor:
    """SpecAugment, in place: zeros over stripes of bands, stripes of time, and rectangles."""
    frames, bands = features.shape

    def stretch(size: int, width: int) -> slice:
        start = int(rng.integers(max(size - width, 0) + 1))
        return slice(start, start + width)

    for _ in range(settings.cutout_x_regions):
        features[:, stretch(bands, settings.cutout_x_width)] = 0
    for _ in range(settings.cutout_y_regions):
        features[stretch(frames, settings.cutout_y_width)] = 0
    for _ in range(settings.cutout_rect_regions):
        features[stretch(frames, settings.cutout_rect_time), stretch(bands, settings.cutout_rect_freq)] = 0
    return features


@cache
def _mel_filters(rate: int, n_fft: int, bands: int) -> Tensor:
    from transformers.audio_utils import mel_filter_bank

    filters = mel_filter_bank(n_fft // 2 + 1, bands, 0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    return torch.from_numpy(filters).float()
