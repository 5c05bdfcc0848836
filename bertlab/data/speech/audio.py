"""Sound files. The libraries that read them are an extra."""

from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.data.rows import BrokenRow
from bertlab.errors import UserError

# libsndfile cannot read the last ones. They are listed to be refused by name, not passed over.
SUFFIXES = (
    ".flac",
    ".wav",
    ".ogg",
    ".opus",
    ".mp3",
    ".aiff",
    ".aif",
    ".sph",
    ".m4a",
    ".aac",
    ".wma",
    ".webm",
)


def extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UserError(f"Speech needs {name}. Install the extra: pip install 'bertlab[speech]'") from error


def duration(path: Path) -> float:
    """In seconds, from the file's header."""
    soundfile = extra("soundfile")
    if not path.is_file():
        raise BrokenRow(f"{path} does not exist")
    try:
        with soundfile.SoundFile(path) as sound:
            seconds = sound.frames / sound.samplerate
    except (soundfile.SoundFileError, TypeError) as error:
        raise BrokenRow(f"{path} is not a sound file that can be read; save it as WAV or FLAC") from error
    if not seconds:
        raise BrokenRow(f"{path} holds no sound")
    return seconds


def read_audio(
    path: Path, rate: int, speed: float = 1.0, span: tuple[float, float] | None = None
) -> np.ndarray:
    """Mono samples. A `speed` above 1 makes the sound shorter and higher. `span` is in seconds."""
    soundfile = extra("soundfile")
    try:
        with soundfile.SoundFile(path) as sound:
            own_rate = sound.samplerate
            start, stop = (round(min(one * own_rate, sound.frames)) for one in span or (0, np.inf))
            sound.seek(start)
            channels = sound.read(stop - start, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, ValueError) as error:
        raise BrokenRow(f"{path} is damaged ({error})") from error
    if not np.isfinite(channels).all():
        raise BrokenRow(f"{path} has samples that are not numbers")
    samples = channels.mean(1)
    return samples if own_rate * speed == rate else extra("soxr").resample(samples, own_rate * speed, rate)


def write_audio(path: Path, samples: np.ndarray, rate: int) -> None:
    extra("soundfile").write(path, samples, rate)
