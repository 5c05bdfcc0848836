"""Lists of recordings: LibriSpeech's folders, NVIDIA's manifests, tables, or the sound files alone."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from bertlab.data.columns import Header
from bertlab.data.formats.text import TextFile
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_number
from bertlab.data.sources.files import expand, natural_order, walk
from bertlab.data.speech.audio import SUFFIXES, duration
from bertlab.errors import UserError

T = TypeVar("T")

_AUDIO_NAMES = ("audio_filepath", "audio", "path", "file", "file_name", "wav_filename", "fname", "files")
_TEXT_NAMES = ("transcript", "text", "transcription", "sentence", "text_filepath")
_LAYOUT = Layout((*_AUDIO_NAMES, *_TEXT_NAMES), plain_columns=("audio",))
_LIBRISPEECH_SUFFIX = ".trans.txt"


class Clip(NamedTuple):
    id: str | int
    path: Path
    text: str | None
    where: str
    span: tuple[float, float] | None = None  # From and to which second, for a part of a file.

    def duration(self) -> float:
        whole = duration(self.path)
        start, stop = self.span or (0, whole)
        if start >= whole:
            raise BrokenRow(f"its offset lies after the end of {self.path}")
        return min(stop, whole) - start


def read_clips(
    locations: Sequence[str], reader: SplitReader, root: Path | None, accept: Callable[[Clip], T]
) -> Iterator[T]:
    """Every clip, through `accept`, which may find it a `BrokenRow`.

    `reader` says how, and its files are not used. A manifest's files lie beside it, or else under `root`.
    """
    for file in (file for location in locations for file in _files(location, bool(reader.labelled))):
        if file.suffix.lower() in SUFFIXES or file.name.endswith(_LIBRISPEECH_SUFFIX):
            for clip in _listed_by_name(file, reader):
                try:
                    yield accept(clip)
                except BrokenRow as problem:
                    reader.report(clip.where, problem)
        else:
            source = replace(reader.source, files=(file,), description=str(file))
            yield from _manifest(replace(reader, source=source), [file.parent, *filter(None, [root])], accept)


def is_librispeech(folder: Path) -> bool:
    return any(folder.rglob(f"*{_LIBRISPEECH_SUFFIX}"))


def _files(location: str, labelled: bool) -> list[Path]:
    files = []
    for match in expand(location):
        inside = walk(match) if match.is_dir() else []
        lists = [file for file in inside if file.name.endswith(_LIBRISPEECH_SUFFIX)]
        sounds = [] if labelled else [file for file in inside if file.suffix.lower() in SUFFIXES]
        files += (lists or sounds) if match.is_dir() else [match]
    if not files:
        wanted = f"manifest, and no folder with *{_LIBRISPEECH_SUFFIX} files" if labelled else "recording"
        raise UserError(f"{location!r} matches no {wanted} (looked in {Path(location).absolute()}).")
    return sorted(files, key=natural_order)


def _listed_by_name(file: Path, reader: SplitReader) -> Iterator[Clip]:
    if file.suffix.lower() in SUFFIXES:
        if reader.labelled:
            raise UserError(f"{file} has no transcript. Give a manifest that lists it with one.")
        yield Clip(str(file), file, None, str(file))
        return
    for number, line in reader.text_file(file).lines():
        if line.strip():
            name, *text = line.split(maxsplit=1)
            sounds = [file.parent / f"{name}{suffix}" for suffix in SUFFIXES]
            yield Clip(
                name,
                next(filter(Path.is_file, sounds), sounds[0]),
                "".join(text) or None,
                f"{file}, line {number}",
            )


def _manifest(reader: SplitReader, roots: Sequence[Path], accept: Callable[[Clip], T]) -> Iterator[T]:
    def parser_for(header: Header) -> Parser[T]:
        given = None if header.is_plain_text else reader.columns.text
        audio = header.require(_AUDIO_NAMES, given, holds="sound file", key="data.text")
        text = reader.label_column(header, _TEXT_NAMES, "transcript")
        offset, length, ids = header.find(["offset"]), header.find(["duration"]), reader.id_column(header)

        def parse(row: Row, row_id: str | int) -> T:
            if (listed := row.value(audio)) is None:
                raise BrokenRow(f"its {audio!r} is empty")
            name = _at_normal_speed(row, audio) if isinstance(listed, list) else row.text(audio).strip()
            words = _transcript(row, text, roots) if text and row.value(text) is not None else None
            span = None if row.value(offset) is None else _span(row.value(offset), row.value(length))
            clip_id = row_id if span or row.value(ids) is not None else name
            return accept(Clip(clip_id, _under(roots, name), words, row.where, span))

        return parse

    return reader.parse(_LAYOUT, parser_for)


def _span(offset: object, length: object) -> tuple[float, float]:
    start, seconds = as_number(offset), math.inf if length is None else as_number(length)
    if start is None or seconds is None or start < 0 or seconds <= 0:
        raise BrokenRow("its offset and duration should be numbers of seconds")
    return start, start + seconds


def _under(roots: Sequence[Path], name: str) -> Path:
    paths = [root / Path(name).expanduser() for root in roots]
    return next(filter(Path.is_file, paths), paths[0])


def _at_normal_speed(row: Row, column: str) -> str:
    """NVIDIA's manifests list a copy for each speed. bertlab changes the speed as it reads."""
    for copy in row.value(column):
        if (
            isinstance(copy, dict)
            and as_number(copy.get("speed", 1)) == 1
            and isinstance(copy.get("fname"), str)
        ):
            return copy["fname"]
    raise BrokenRow(f"{column!r} has no entry with an fname at speed 1")


def _transcript(row: Row, column: str, roots: Sequence[Path]) -> str:
    if column != "text_filepath":
        return row.text(column)
    if not (file := _under(roots, row.text(column))).is_file():
        raise BrokenRow(f"its transcript {file} does not exist")
    return " ".join(line for _, line in TextFile(file).lines())
