"""The splits of a speech run: found, checked against the model, and held out of train where need be."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bertlab.config.schema import paths_of
from bertlab.config.settings import DataSettings
from bertlab.data.columns import Columns
from bertlab.data.holdout import Split, text_hash
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow
from bertlab.data.sources import Source
from bertlab.data.speech.audio import read_audio
from bertlab.data.speech.clips import Clip, is_librispeech, read_clips
from bertlab.data.speech.transcripts import spelled
from bertlab.data.speech.utterances import SPEEDS, Utterance, Utterances
from bertlab.errors import UserError
from bertlab.models.jasper.config import Blueprint
from bertlab.tasks.splits import USUAL_SPLITS, SplitLoader, given_files

if TYPE_CHECKING:
    from bertlab.tasks.speech.task import Speech

_ANY_CASE = "[Ll]ibri[Ss]peech"


class SpeechSplits(SplitLoader):
    def __init__(self, task: "Speech", blueprint: Blueprint, data: DataSettings, seen: np.ndarray) -> None:
        if data.max_length or data.text_pair:
            key = "max_length" if data.max_length else "text_pair"
            raise UserError(f"data.{key} does not apply to speech. task.max_duration limits a clip.")
        if data.group:
            raise UserError("data.group does not apply to speech. Give other speakers as data.dev.")
        if isinstance(data.text, list) or isinstance(data.label, list):
            raise UserError("For speech, data.text and data.label each name one column.")
        super().__init__(data, seen)
        self.task, self.blueprint = task, blueprint
        self.longest_frames = blueprint.input.frames_in(task.longest)
        self._read_once = cache(self._read)  # Each part of train needs all of it.

    def for_training(self, batch_size: int) -> Split:
        split = self.load("train")
        bucket = 1 if self.task.pad_to_max else batch_size
        return replace(split, rows=replace(split.rows, bucket=bucket, augmented=self.task.augment))

    def load(self, name: str) -> Split:
        split = self._load(name, self._read_once, by_passage=False)
        self._log(split)
        return split

    def _lacks_dev_files(self) -> bool:
        return not (self.data.dev or self._in_corpus("dev"))

    def _reads_data_root(self) -> bool:
        return bool(self._in_corpus("train") or self._in_corpus("dev"))

    def _describe(self, rows: Utterances) -> list[str]:
        return [f"{rows.example_count:,} clips", f"{rows.describe()['hours']:.2f} hours"]

    def _read(self, name: str, limit: int | None) -> Split:
        data = self.data
        source = Source((), name, data.encoding, split=name).laid_out(data.columns, data.sheet)
        reader = self._reader(
            name, source, Columns(text=data.text, label=data.label, id=data.id), needs_id=True
        )
        accept = partial(self._checked, reader=reader, for_training=name == "train")
        root = Path(data.dir) if data.dir else None
        members = list(islice(filter(None, read_clips(self._locate(name), reader, root, accept)), limit))
        if not members:
            raise UserError(
                f"No {name} clip is left: {dict(reader.notes)}. See task.min_duration and max_duration."
            )
        described = [  # Reading every sound through would take as long as an epoch.
            repr((clip.path.name, clip.path.stat().st_size, clip.span, seconds, clip.text))
            for clip, seconds, _ in members
        ]
        digest = hashlib.sha256("".join(described).encode())
        width = self.longest_frames if self.task.pad_to_max else 0
        rows = Utterances(members, self.blueprint.input, self.blueprint.alphabet, width)
        return Split(
            name, rows, digest.hexdigest(), np.array([text_hash(one) for one in described]), +reader.notes
        )

    def _checked(self, clip: Clip, reader: SplitReader, for_training: bool) -> Utterance | None:
        """None for a clip outside the duration limits, which hold for training only."""
        task, seconds = self.task, clip.duration()
        if for_training and not task.min_duration <= seconds <= task.longest:
            reader.notes[
                "dropped_as_too_short" if seconds < task.min_duration else "dropped_as_too_long"
            ] += 1
            return None
        if self.data.skip_broken:  # Damage behind the header would show only when it is too late to skip it.
            read_audio(clip.path, self.blueprint.input.sample_rate, span=clip.span)
        if clip.text is not None:
            clip = clip._replace(text=self._spelled(clip.text, reader.notes))
        if reader.labelled and not clip.text:
            raise BrokenRow("its transcript has no words")
        if not for_training:
            return Utterance(clip, seconds)
        speeds = tuple(self._usable_speeds(clip.text or "", seconds))
        if 1.0 not in speeds:
            raise BrokenRow(f"its {len(clip.text or '')} letters are too long for {seconds:.2f} s of sound")
        return Utterance(clip, seconds, speeds)

    def _spelled(self, text: str, notes: Counter[str]) -> str:
        letters, lost = spelled(text, self.blueprint.alphabet)
        if lost > len(letters):
            raise BrokenRow("most of its transcript is not in the alphabet (model.config's [labels])")
        notes["letters_not_in_the_alphabet"] += lost
        return letters

    def _usable_speeds(self, text: str, seconds: float) -> Iterator[float]:
        needed = len(text) + sum(first == second for first, second in pairwise(text))  # A blank parts twins.
        for speed in SPEEDS if self.task.speed_perturbation else [1.0]:
            # One frame is spared for the resampler's rounding.
            frames = self.blueprint.output_frames(self.blueprint.input.frames_in(seconds / speed) - 1)
            if needed <= frames and seconds / speed <= self.task.longest:
                yield speed

    def _locate(self, name: str) -> Sequence[str]:
        if given := given_files(name, self.data):
            return list(map(str, paths_of(given)))
        if found := self._in_corpus(name):
            return found
        if not self.task.folders:
            advice = f"Give data.{name}=MANIFEST" if name in USUAL_SPLITS else "Use train, dev or test"
            raise UserError(f"task={self.task.name} has no {name} data. {advice}.")
        other_way = f", or data.{name}=FOLDER_OR_MANIFEST" if name in USUAL_SPLITS else ""
        raise UserError(
            f"Found no {self.task.folders.get(name, name)} folder in {self._root}, or in LibriSpeech "
            f"there. Give data.dir=FOLDER{other_way}."
        )

    def _in_corpus(self, name: str) -> list[str]:
        """Any other name, such as dev-other, is that of a folder."""
        pattern = self.task.folders.get(name, name)
        places = ["", f"{_ANY_CASE}/", f"*/{_ANY_CASE}/"] if self.task.folders else []
        found = (sorted(filter(is_librispeech, self._root.glob(place + pattern))) for place in places)
        return list(map(str, next(filter(None, found), [])))
