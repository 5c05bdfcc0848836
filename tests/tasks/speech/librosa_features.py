"""Writes librosa_features.npz. It is stored because librosa's first import compiles for half a minute."""

from pathlib import Path

import librosa
import numpy as np
from scipy.signal import lfilter

STFT = {"n_fft": 512, "hop_length": 160, "win_length": 320, "window": np.hanning(320), "pad_mode": "reflect"}


def features(samples):
    power = librosa.feature.melspectrogram(y=lfilter([1, -0.97], 1, samples), sr=16000, n_mels=64, **STFT)
    logs = np.log(power + 1e-20).T[: -(-len(samples) // 160)]
    return ((logs - logs.mean(0)) / (logs.std(0, ddof=1) + 1e-5)).astype(np.float32)


if __name__ == "__main__":
    noise = np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32)
    expected = {f"of_{count}": features(noise[:count]) for count in (16000, 5555)}
    np.savez(Path(__file__).with_suffix(".npz"), samples=noise, **expected)
