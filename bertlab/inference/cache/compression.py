"""A passage's states in under two bits a number, by transform coding.

A token's own word vector, which the model has anyway, predicts much of its state. What it leaves is turned
onto its principal axes, and each axis gets bits according to its variance. Decoding is linear in the bits.
"""

from functools import cached_property
from typing import Self

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

RATIO = 19  # To 32-bit states. With its texts and indices, a large cache is then 16 times smaller.
FEWEST_TOKENS_PER_CHANNEL, ENOUGH_TOKENS_PER_CHANNEL = 10, 100  # To fit it on.

# For a standard normal in 0 to 8 bits: the best step of a uniform quantiser, and its error (Max, 1960).
_STEPS = torch.tensor([1, 1.596, 0.9957, 0.586, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308])
_ERRORS = torch.tensor([1, 0.3634, 0.1188, 0.03744, 0.01154, 0.00349, 0.00104, 0.000304, 0.0000877])
_GAINS = 2 ** ((torch.arange(256) - 160) / 16)  # A token's first byte picks the one that scales its code.
_RIDGE = 0.001


class Compression:
    def __init__(self, prediction: Tensor, axes: Tensor, spreads: Tensor, bits: Tensor) -> None:
        self._prediction = prediction  # [hidden + 1, hidden]: from a word vector to its usual state.
        self._axes = axes  # [hidden, axes]
        self._spreads, self._bits = spreads, bits  # [axes]

    @classmethod
    def fit(cls, states: Tensor, words: Tensor) -> Self:
        """From a sample, both [tokens, hidden]."""
        inputs, states = _inputs(words).double(), states.double()
        ridge = _RIDGE * len(inputs) * torch.eye(inputs.shape[1])
        ridge[-1, -1] = 0
        prediction = torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ states)
        rest = states - inputs @ prediction
        variances, axes = torch.linalg.eigh(rest.T @ rest / len(rest))
        variances = variances.clamp(min=1e-12).float()
        # Each further bit of an axis gains less than the one before, so the best gains are the best choice.
        gains = variances[:, None] * -_ERRORS.diff()  # [axes, 8]
        chosen = gains.flatten().topk(8 * max(1, 4 * len(axes) // RATIO - 1)).indices
        bits = torch.bincount(chosen // gains.shape[1], minlength=len(axes))
        kept = bits > 0
        return cls(prediction.float(), axes[:, kept].float(), variances[kept].sqrt(), bits[kept])

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(**safetensors.torch.load(stored))

    def to_bytes(self) -> bytes:
        parts = {"prediction": self._prediction, "axes": self._axes, "spreads": self._spreads}
        return safetensors.torch.save(
            {name: one.contiguous() for name, one in parts.items()} | {"bits": self._bits}
        )

    def encode(self, states: Tensor, words: Tensor) -> bytes:
        standard = (states - _inputs(words) @ self._prediction) @ self._axes / self._spreads
        gains = torch.bucketize(standard.square().mean(1).sqrt(), _GAINS[:-1])
        levels = 2**self._bits
        steps = standard / _GAINS[gains, None] / _STEPS[self._bits]
        codes = (steps + levels / 2).floor().clamp(min=0).long().minimum(levels - 1)  # [tokens, axes]
        axis, place = self._places
        packed = np.packbits((codes[:, axis] >> place & 1).numpy(), axis=1)
        return np.column_stack([gains.numpy().astype(np.uint8), packed]).tobytes()

    def decode(self, stored: bytes, words: Tensor) -> Tensor:
        rows = np.frombuffer(stored, np.uint8).reshape(len(words), -1)
        signs = torch.from_numpy(np.unpackbits(rows[:, 1:], axis=1)) - 0.5  # [tokens, bits]
        gains = _GAINS[torch.from_numpy(rows[:, :1].astype(np.int64))]
        return torch.cat([signs * gains, _inputs(words)], 1) @ self._decoding

    @cached_property
    def _places(self) -> tuple[Tensor, Tensor]:
        """For each bit of a token's code: its axis, and its power of two there."""
        axis = torch.repeat_interleave(self._bits)
        return axis, torch.arange(len(axis)) - (self._bits.cumsum(0) - self._bits)[axis]

    @cached_property
    def _decoding(self) -> Tensor:
        """[bits + hidden + 1, hidden]"""
        axis, place = self._places
        worth = 2**place * (_STEPS[self._bits] * self._spreads)[axis]
        return torch.cat([worth[:, None] * self._axes.T[axis], self._prediction])


def _inputs(words: Tensor) -> Tensor:
    return pad(layer_norm(words, words.shape[1:]), (0, 1), value=1)
