"""The HDF5 shard, in the schema of NVIDIA's BERT with a few additions, and a folder's manifest."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from bertlab.data.corpus import ragged
from bertlab.errors import UserError
from bertlab.runs import atomic

FORMAT = 1
CHUNK_ROWS = 512
NOT_PREDICTED = -1
MANIFEST = "manifest.json"

Columns = dict[str, np.ndarray]  # Some rows of each dataset, by its name.


class ShardRows(NamedTuple):
    """Decoded rows, padded on the right."""

    ids: np.ndarray  # [rows, width], with the stored masks undone.
    shown: np.ndarray  # [rows, width]: what the stored masks put in a token's place, or NOT_PREDICTED.
    span_starts: np.ndarray  # [rows, width]
    segment_lengths: np.ndarray  # [rows, 2]
    is_random: np.ndarray  # [rows]: 1 if the second text does not follow the first.


def text_columns(ids: np.ndarray, segment_lengths: np.ndarray, width: int) -> Columns:
    """The datasets that every shard has, from packed rows."""
    lengths = segment_lengths.sum(axis=1)
    is_token = ragged.filled(lengths, width)
    return {
        "input_ids": ragged.padded(ids, lengths, width, np.int32),
        "input_mask": is_token.astype(np.int8),
        "segment_ids": (is_token & ~ragged.filled(segment_lengths[:, 0], width)).astype(np.int8),
    }


def write_shard(
    path: Path, blocks: Iterable[Columns], attributes: Mapping[str, Any], ngrams: str | None = None
) -> None:
    """Write whole or not at all. The attributes are read after the last block."""
    with atomic.atomic_path(path) as aside, h5py.File(aside, "w", locking=False) as file:
        for block in blocks:
            for name, values in block.items():
                _append(file, name, values)
        if ngrams is not None:
            file.create_dataset("ngram_matcher", data=np.frombuffer(ngrams.encode(), np.uint8), compression=4)
        file.attrs.update({"format": FORMAT, **attributes})


def _append(file: h5py.File, name: str, values: np.ndarray) -> None:
    row_shape = values.shape[1:]
    if name not in file:
        file.create_dataset(
            name,
            shape=(0, *row_shape),
            maxshape=(None,) * values.ndim,
            chunks=(CHUNK_ROWS, *row_shape),
            dtype=values.dtype,
            compression="gzip",
            compression_opts=1,
            shuffle=True,  # Grouping the bytes by significance saves more than a higher level does.
        )
    dataset = file[name]
    start = len(dataset)
    dataset.resize((start + len(values), *map(max, dataset.shape[1:], row_shape)))
    dataset[(slice(start, None), *map(slice, row_shape))] = values


@contextmanager
def open_shard(path: Path) -> Iterator[h5py.File]:
    try:
        # Network file systems often refuse locks, and a shard never changes in place.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        if number := getattr(error, "errno", None):  # The system's fault, which says nothing of the content.
            raise UserError(f"Cannot read {path}: {os.strerror(number)}.") from None
        raise UserError(
            f"{path} is damaged or is no HDF5 shard ({error}). Copy it again, or delete it and prepare again."
        ) from None


def read_columns(file: h5py.File, start: int, stop: int) -> Columns:
    names = (
        "input_ids", "input_mask", "segment_ids", "masked_lm_positions", "masked_lm_ids",
        "next_sentence_labels", "span_starts",
    )  # fmt: skip
    return {name: file[name][start:stop] for name in names if name in file}


def decode(columns: Columns) -> ShardRows:
    ids = columns["input_ids"].astype(np.int32)
    shown = np.full_like(ids, NOT_PREDICTED)
    if "masked_lm_positions" in columns:
        is_used = columns["masked_lm_positions"] > 0
        predicted = np.nonzero(is_used)[0], columns["masked_lm_positions"][is_used]
        shown[predicted] = ids[predicted]
        ids[predicted] = columns["masked_lm_ids"][is_used]
    # The padding id says nothing: it is 0 even where 0 is RoBERTa's <s>.
    lengths = np.count_nonzero(columns["input_mask"], axis=1)
    second = np.count_nonzero(columns["segment_ids"] * columns["input_mask"], axis=1)
    return ShardRows(
        ids,
        shown,
        columns.get("span_starts", np.zeros(ids.shape, dtype=bool)).astype(bool),
        np.stack([lengths - second, second], axis=1),
        columns.get("next_sentence_labels", np.zeros(len(ids))).astype(np.int64).reshape(len(ids)),
    )


def migrate_shards(stored: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A manifest or a shard's attributes, in today's format. Other tools' shards have no version."""
    if stored.get("format", FORMAT) > FORMAT:
        raise UserError(f"{path} has shard format {stored['format']}, which needs a newer bertlab.")
    return dict(stored)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest = migrate_shards(json.loads(path.read_bytes()), path)
        if manifest["recipe"] and manifest["shards"].keys() == {"train", "test"}:
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(
        f"{path} is damaged, or is not bertlab's. Move it away; `bertlab prepare` writes a new one."
    )


def shard_name(split: str, number: int) -> str:
    return f"{split}_shard_{number}.hdf5"


def shard_names(manifest: dict[str, Any], split: str) -> list[str]:
    return [shard_name(split, number) for number in range(manifest["shards"][split])]
