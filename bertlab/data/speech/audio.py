"""Sound files. The libraries that read them are an extra."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.data.rows import BrokenRow
from bertlab.errors import UserError

SUFFIXES = (".flac", ".wav", ".ogg", ".mp3")


def extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(
            f"Speech needs {name}. Install bertlab with its extra: pip install '.[speech]'"
        ) from error


def duration(path: Path) -> float:
    """In seconds, from the file's header."""
    soundfile = extra("soundfile")
    if not path.is_file():
        raise BrokenRow(f"{path} does not exist")
    try:
        with soundfile.SoundFile(path) as sound:
            seconds = sound.frames / sound.samplerate
    except (soundfile.SoundFileError, TypeError) as error:
        raise BrokenRow(f"{path} is not a sound file that can be read ({error})") from error
    if not seconds:
        raise BrokenRow(f"{path} holds no sound")
    return seconds


def read_audio(path: Path, rate: int, speed: float = 1.0) -> np.ndarray:
    """Mono samples in [-1, 1]. A `speed` above 1 makes the sound shorter and higher."""
    soundfile = extra("soundfile")
    try:
        channels, own_rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, ValueError) as error:
        raise BrokenRow(f"{path} is damaged ({error})") from error
    if not np.isfinite(channels).all():
        raise BrokenRow(f"{path} has samples that are not numbers")
    samples = channels.mean(1)
    return samples if own_rate * speed == rate else extra("soxr").resample(samples, own_rate * speed, rate)


def write_audio(path: Path, samples: np.ndarray, rate: int) -> None:
    extra("soundfile").write(path, samples, rate)
