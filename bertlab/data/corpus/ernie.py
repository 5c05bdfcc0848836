"""ERNIE 1.0's pretraining files. Their gzip text has no random access, so each becomes a cached shard."""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bertlab.data.corpus import ragged, shards
from bertlab.data.formats.text import TextFile
from bertlab.data.rows import as_number
from bertlab.errors import UserError
from bertlab.resources import cache_root

_CONVERSION = 1  # Part of a cached shard's name. Raise it when the same file would give another shard.


class _Sample(NamedTuple):
    line: int
    ids: np.ndarray
    second_length: int
    span_starts: np.ndarray
    is_random: int


def read_file_list(path: Path) -> Iterator[tuple[Path, float]]:
    """Each data file, and the probability that an epoch masks it by span rather than by token."""
    for number, line in TextFile(path).lines():
        if not line.strip():
            continue
        *names, last = line.strip().rsplit(maxsplit=1)
        probability = as_number(last)
        if not names or probability is None or probability < 0:
            raise UserError(
                f"{path}, line {number}: an ERNIE file list has PATH<TAB>MASK_WORD_PROB on each line. "
                "If this is raw text, make shards of it with `bertlab prepare`."
            )
        # ERNIE's lists lie in data/ and name their files from the folder above, where it was started.
        places = [folder / names[0] for folder in (path.parent, Path.cwd(), path.absolute().parent.parent)]
        found = next((place for place in places if place.is_file()), None)
        if found is None:
            raise UserError(f"{path}, line {number}: no file {names[0]}, here or beside the list.")
        yield found, probability


def converted(path: Path) -> Path:
    """The shard with this file's rows."""
    text = TextFile(path, "utf-8")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    shard = cache_root() / "ernie" / f"{digest}-{shards.FORMAT}.{_CONVERSION}.hdf5"
    if not shard.exists():
        attributes: dict[str, str] = {}
        shards.write_shard(shard, _blocks(text, attributes), attributes)
    return shard


def _blocks(text: TextFile, attributes: dict[str, str]) -> Iterator[shards.Columns]:
    samples = (_parse(line, number, text.path) for number, line in text.lines() if line.strip())
    width = 0
    while block := list(islice(samples, shards.CHUNK_ROWS)):
        lines, ids, seconds, span_starts, is_random = zip(*block, strict=True)
        lengths = np.array([len(row) for row in ids])
        if lengths.max() > width:
            width, attributes["longest_at"] = int(lengths.max()), f"line {lines[lengths.argmax()]}"
        segment_lengths = np.stack([lengths - seconds, seconds], axis=1)
        yield shards.text_columns(np.concatenate(ids), segment_lengths, width) | {
            "span_starts": ragged.padded(np.concatenate(span_starts), lengths, width, np.int8),
            "next_sentence_labels": np.array(is_random, dtype=np.int8),
        }


def _parse(line: str, number: int, path: Path) -> _Sample:
    def malformed(problem: str) -> UserError:
        return UserError(f"{path}, line {number}: {problem}. Fix or remove the line.")

    *fields, label = line.strip().split(";")
    if len(fields) != 4:
        raise malformed(f"ERNIE's data has 5 fields joined by ';', and this has {len(fields) + 1}")
    try:
        ids, types, positions, spans = np.array([field.split() for field in fields], dtype=np.int32)
    except (ValueError, OverflowError):
        raise malformed("the first four fields must be equally long lists of integers") from None
    if label.strip() not in ("0", "1"):
        raise malformed(f"the label is {label!r}, not 0 or 1")
    places, second_length = np.arange(len(ids)), np.count_nonzero(types)
    if not 0 < second_length < len(ids) or (types != (places >= len(ids) - second_length)).any():
        raise malformed("the sentence ids must be zeros followed by ones")
    if (positions != places).any():
        raise malformed("the position ids must count up from 0")
    if (np.abs(spans) > 1).any():
        raise malformed("a segmentation label is not -1, 0 or 1")
    # ERNIE's 1 means that the second text follows, the reverse of the shards' meaning.
    return _Sample(number, ids, int(second_length), spans != 1, 1 - int(label))
