"""A passage's states in under two bits a number, by transform coding.

A token's own word vector, which the model has anyway, predicts much of its state. What it leaves is turned
onto its principal axes, and each axis gets bits according to its variance. Decoding is linear in the bits.
"""

from functools import cached_property
from typing import Self

import numpy as np
import safetensors.numpy

RATIO = 19  # To 32-bit states. With its texts and indices, a large cache is then 16 times smaller.
FEWEST_TOKENS_PER_CHANNEL, ENOUGH_TOKENS_PER_CHANNEL = 10, 100  # To fit it on.

# For a standard normal in 0 to 8 bits: the best step of a uniform quantiser, and its error (Max, 1960).
_STEPS = np.array([1, 1.596, 0.9957, 0.586, 0.3352, 0.1881, 0.1041, 0.0569, 0.0308], np.float32)
_ERRORS = np.array([1, 0.3634, 0.1188, 0.03744, 0.01154, 0.00349, 0.00104, 0.000304, 0.0000877])
# A token's first byte picks the one that scales its code.
_GAINS = 2 ** ((np.arange(256, dtype=np.float32) - 160) / 16)
_RIDGE = 0.001


class Compression:
    def __init__(
        self, prediction: np.ndarray, axes: np.ndarray, spreads: np.ndarray, bits: np.ndarray
    ) -> None:
        self._prediction = prediction  # [hidden + 1, hidden]: from a word vector to its usual state.
        self._axes = axes  # [hidden, axes]
        self._spreads, self._bits = spreads, bits  # [axes]

    @classmethod
    def fit(cls, states: np.ndarray, words: np.ndarray) -> Self:
        """From a sample, both [tokens, hidden]."""
        inputs, states = _inputs(words).astype(float), states.astype(float)
        ridge = _RIDGE * len(inputs) * np.eye(inputs.shape[1])
        ridge[-1, -1] = 0
        prediction = np.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ states)
        rest = states - inputs @ prediction
        variances, axes = np.linalg.eigh(rest.T @ rest / len(rest))
        variances = variances.clip(min=1e-12)
        # Each further bit of an axis gains less than the one before, so the best gains are the best choice.
        gains = variances[:, None] * -np.diff(_ERRORS)  # [axes, 8]
        chosen = np.argsort(-gains, axis=None)[: 8 * max(1, 4 * len(axes) // RATIO - 1)]
        bits = np.bincount(chosen // gains.shape[1], minlength=len(axes))
        kept = bits > 0
        parts = prediction, axes[:, kept], np.sqrt(variances[kept])
        prediction, axes, spreads = (np.ascontiguousarray(one, np.float32) for one in parts)
        return cls(prediction, axes, spreads, bits[kept])

    @classmethod
    def from_bytes(cls, stored: bytes) -> Self:
        return cls(**safetensors.numpy.load(stored))

    def to_bytes(self) -> bytes:
        parts = {"prediction": self._prediction, "axes": self._axes, "spreads": self._spreads}
        return safetensors.numpy.save(parts | {"bits": self._bits})

    def encode(self, states: np.ndarray, words: np.ndarray) -> bytes:
        standard = (states - _inputs(words) @ self._prediction) @ self._axes / self._spreads
        gains = np.searchsorted(_GAINS[:-1], np.sqrt(np.square(standard).mean(1)))
        levels = 2**self._bits
        steps = standard / _GAINS[gains, None] / _STEPS[self._bits]
        codes = np.floor(steps + levels / 2).clip(0, levels - 1).astype(np.uint8)  # [tokens, axes]
        axis, place = self._places
        packed = np.packbits(codes[:, axis] >> place.astype(np.uint8) & 1, axis=1)
        return np.column_stack([gains.astype(np.uint8), packed]).tobytes()

    def decode(self, stored: bytes, words: np.ndarray) -> np.ndarray:
        rows = np.frombuffer(stored, np.uint8).reshape(len(words), -1)
        signs = np.unpackbits(rows[:, 1:], axis=1) - np.float32(0.5)  # [tokens, bits]
        return np.hstack([signs * _GAINS[rows[:, :1]], _inputs(words)]) @ self._decoding

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """For each bit of a token's code: its axis, and its power of two there."""
        axis = np.repeat(np.arange(len(self._bits)), self._bits)
        return axis, np.arange(len(axis)) - (self._bits.cumsum(0) - self._bits)[axis]

    @cached_property
    def _decoding(self) -> np.ndarray:
        """[bits + hidden + 1, hidden]"""
        axis, place = self._places
        worth = 2**place * (_STEPS[self._bits] * self._spreads)[axis]
        return np.vstack([worth[:, None] * self._axes.T[axis], self._prediction], dtype=np.float32)


def _inputs(words: np.ndarray) -> np.ndarray:
    """Each vector standardised, as by a layer norm, and then a 1."""
    centred = words - words.mean(1, keepdims=True)
    standard = centred / np.sqrt(np.square(centred).mean(1, keepdims=True) + 1e-5)
    return np.hstack([standard, np.ones_like(standard[:, :1])])
