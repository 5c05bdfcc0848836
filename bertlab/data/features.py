"""Tokenized splits, cached on disk as memory-mapped Arrow files.

An entry is a folder named after a hash of everything that shaped it. It appears by one rename and
never changes, so any number of runs can share the cache, and it can be deleted between runs. One that
fails its checksums is built again.
"""

from __future__ import annotations

import hashlib
import json
import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, get_args, get_origin

import numpy as np
from filelock import FileLock

from bertlab.data.batch import Batch, PackedBatch, starts_of
from bertlab.data.sampler import Rows, epoch_order
from bertlab.resources import cache_root
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of

if TYPE_CHECKING:
    import pyarrow as pa

log = logging.getLogger(__name__)

FEATURES_FORMAT = 1
_FILES, _CHECKSUMS = ("examples.arrow", "rows.arrow", "notes.json"), "checksums.json"

Row = Mapping[str, Any]
T = TypeVar("T")

ColumnType = Any  # A NumPy number type, `list[that]`, or any of Arrow's types.

_TOKEN_COLUMNS = {"input_ids": list[np.int32], "type_ids": list[np.int8], "segment_lengths": list[np.int32]}
_EXAMPLE_COLUMNS = {"record": str, "rows": np.int32, "truncated": np.int8, "key": np.int64, "group": np.int64}


class Encoded(NamedTuple):
    """One example, ready for a model."""

    record: dict[str, Any]  # What decoding and scoring need: the id, the gold answer. Plain JSON values.
    # One for each window: the fields of `Tokens`, a `target` or `token_targets`, and the task's own columns.
    rows: Sequence[Row]
    truncated: bool
    key: int = 0  # Its class or its passage, for splitting.
    group: int = 0  # A hash of its `data.group`, which `Splits` fills in.


class _Table:
    """Rows of an Arrow file as NumPy views, with no copy and no conversion per token."""

    def __init__(self, path: Path) -> None:
        import pyarrow as pa

        self._path = path
        reader = pa.ipc.open_file(pa.memory_map(str(path)))
        self._chunks = [reader.get_batch(index) for index in range(reader.num_record_batches)]
        self._starts = [0, *accumulate(len(chunk) for chunk in self._chunks)]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _Table, (self._path,)  # A spawned loader worker maps the file itself.

    def __getitem__(self, index: int) -> Row:
        import pyarrow as pa

        number = bisect_right(self._starts, index) - 1
        chunk, offset = self._chunks[number], int(index) - self._starts[number]
        cells = zip(chunk.schema.names, (column[offset] for column in chunk.columns), strict=True)
        return {
            name: cell.values.to_numpy() if isinstance(cell, pa.ListScalar) else cell.as_py()
            for name, cell in cells
        }

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([chunk[name].to_numpy(zero_copy_only=False) for chunk in self._chunks])

    def items_of(self, name: str, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The items of these rows' lists, a chunk at a time."""
        is_chosen = np.zeros(self._starts[-1], bool)
        is_chosen[rows] = True
        for start, chunk in zip(self._starts, self._chunks, strict=False):
            lists = chunk[name]
            yield lists.flatten().to_numpy()[
                is_chosen[start : start + len(chunk)].repeat(np.diff(lists.offsets))
            ]


@dataclass(frozen=True)
class Features:
    """A split, or a selection of its examples. Its length and indices count rows."""

    _examples: _Table
    _rows: _Table
    _example_indices: np.ndarray
    _row_indices: np.ndarray
    _row_tokens: np.ndarray
    notes: Mapping[str, int]  # What reading skipped or repaired.

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Raises OSError or ValueError for an entry that is absent or damaged."""
        checksums = folder / _CHECKSUMS  # The first release wrote none.
        if checksums.exists() and json.loads(checksums.read_bytes()) != _checksums(folder):
            raise ValueError("its checksums do not match")
        examples, rows = _Table(folder / "examples.arrow"), _Table(folder / "rows.arrow")
        notes = json.loads((folder / "notes.json").read_bytes())
        row_tokens = rows.column("tokens")
        all_examples = np.arange(len(examples.column("rows")))
        return cls(examples, rows, all_examples, np.arange(len(row_tokens)), row_tokens, notes)

    def __len__(self) -> int:
        return len(self._row_indices)

    @property
    def example_count(self) -> int:
        return len(self._example_indices)

    @property
    def lengths(self) -> np.ndarray:
        return self._row_tokens[self._row_indices]

    @property
    def segment_lengths(self) -> np.ndarray:
        """[sequences, 2] over all rows."""
        return np.concatenate([self._rows[row]["segment_lengths"] for row in self._row_indices]).reshape(
            -1, 2
        )

    @property
    def keys(self) -> np.ndarray:
        return self._examples.column("key")[self._example_indices]

    @property
    def groups(self) -> np.ndarray:
        """Only for an entry that was made with `data.group`, as older ones lack the column."""
        return self._examples.column("group")[self._example_indices]

    @property
    def targets(self) -> np.ndarray:
        return self.column("target")

    def column(self, name: str) -> np.ndarray:
        return self._rows.column(name)[self._row_indices]

    @property
    def rows_per_example(self) -> np.ndarray:
        return self._examples.column("rows")[self._example_indices]

    @property
    def are_truncated(self) -> np.ndarray:
        return self._examples.column("truncated")[self._example_indices].astype(bool)

    @property
    def truncated_share(self) -> float:
        return float(self.are_truncated.mean())

    def describe(self) -> dict[str, float]:
        return {"truncated_share": self.truncated_share}

    def histogram(self) -> np.ndarray:
        """How often each token id occurs."""
        counts = np.zeros(0, np.int64)
        for ids in self._rows.items_of("input_ids", self._row_indices):
            before, counts = counts, np.bincount(ids, minlength=len(counts))
            counts[: len(before)] += before
        return counts

    def select(self, examples: np.ndarray) -> Self:
        chosen = self._example_indices[examples]
        all_counts = self._examples.column("rows")
        counts = all_counts[chosen]
        rows = np.repeat(starts_of(all_counts)[chosen] - starts_of(counts), counts) + np.arange(counts.sum())
        return replace(self, _example_indices=chosen, _row_indices=rows)

    def draw(self, seed: int, epoch: int, start: int, stop: int) -> Rows:
        return self.take(epoch_order(len(self), seed, epoch)[start:stop], seed, epoch)

    def take(self, indices: np.ndarray, seed: int, epoch: int) -> Rows:
        return replace(self, _row_indices=self._row_indices[indices])

    def collate(self, indices: Sequence[int] | np.ndarray) -> Batch:
        return collate([self._rows[row] for row in self._row_indices[indices]])

    def examples(self) -> Iterator[Encoded]:
        rows = iter(self._row_indices)
        for index in self._example_indices:
            example = self._examples[index]
            own_rows = [self._rows[row] for row in islice(rows, example["rows"])]
            yield Encoded(json.loads(example["record"]), own_rows, bool(example["truncated"]), example["key"])


def collate(rows: Sequence[Row]) -> Batch:
    import torch

    if "token_targets" in rows[0]:
        targets = torch.from_numpy(np.concatenate([row["token_targets"] for row in rows]))
    else:
        targets = torch.from_numpy(np.array([row["target"] for row in rows]))
    return Batch(
        PackedBatch.of(rows),
        targets.float() if targets.is_floating_point() else targets.long(),
        np.array([len(row["segment_lengths"]) // 2 for row in rows]),
    )


def cached_features(
    identity: Any,
    columns: Mapping[str, ColumnType],
    encode: Callable[[], Iterable[Sequence[Encoded]]],
    notes: Mapping[str, int],
) -> Features:
    """Open the entry for `identity`, first building it from the chunks of `encode()` if need be.

    `columns` are the task's own row columns. `notes` is read once `encode()` is exhausted.
    """
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    entry = cache_root() / f"features-{FEATURES_FORMAT}" / digest[:32]
    with suppress(OSError, ValueError):
        return Features.open(entry)
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        try:
            return Features.open(entry)  # Another run may have built it while this one waited.
        except (OSError, ValueError) as error:
            if entry.exists():
                log.warning("The feature cache %s is damaged (%s), so it is built again.", entry, error)
        with atomic.atomic_path(entry) as aside:
            aside.mkdir()
            _write(aside, columns, encode())
            atomic.write_json(aside / "notes.json", dict(notes))
            atomic.write_json(aside / _CHECKSUMS, _checksums(aside))
        return Features.open(entry)


def chunked(items: Iterable[T], size: int, weight: Callable[[T], int] = lambda item: 1) -> Iterator[list[T]]:
    """A chunk ends with the item that brings it to `size`."""
    chunk, total = [], 0
    for item in items:
        chunk.append(item)
        if (total := total + weight(item)) >= size:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def _checksums(folder: Path) -> dict[str, int]:
    return {name: checksum_of(folder / name) for name in _FILES}


def _write(folder: Path, columns: Mapping[str, ColumnType], chunks: Iterable[Sequence[Encoded]]) -> None:
    import pyarrow as pa

    def arrow_type(kind: ColumnType) -> pa.DataType:
        if get_origin(kind) is list:
            return pa.list_(arrow_type(*get_args(kind)))
        return kind if isinstance(kind, pa.DataType) else pa.from_numpy_dtype(kind)

    example_schema, row_schema = (
        pa.schema({name: arrow_type(kind) for name, kind in table.items()})
        for table in (_EXAMPLE_COLUMNS, {**_TOKEN_COLUMNS, **columns, "tokens": np.int32})
    )
    with ExitStack() as stack:
        example_file = stack.enter_context(pa.ipc.new_file(str(folder / "examples.arrow"), example_schema))
        row_file = stack.enter_context(pa.ipc.new_file(str(folder / "rows.arrow"), row_schema))
        for chunk in chunks:
            rows = [{**row, "tokens": len(row["input_ids"])} for example in chunk for row in example.rows]
            examples = [
                {
                    "record": json.dumps(record),
                    "rows": len(own),
                    "truncated": int(truncated),
                    "key": key,
                    "group": group,
                }
                for record, own, truncated, key, group in chunk
            ]
            row_file.write_batch(pa.RecordBatch.from_pylist(rows, row_schema))
            example_file.write_batch(pa.RecordBatch.from_pylist(examples, example_schema))
