"""The passage cache: the lower-layer states of each passage, in an SQLite file.

SQLite gives what a cache needs: a killed writer loses only its last transaction, readers load only
the rows that they ask for, and several processes can use it at once.
"""

import hashlib
import json
import logging
import os
import sqlite3
import threading
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
from filelock import FileLock

from bertlab.errors import UserError, counted
from bertlab.inference.cache.compression import Compression
from bertlab.models.decomposed.layout import Segment
from bertlab.runs import atomic

log = logging.getLogger(__name__)

CACHE_FORMAT = 2
FILE_NAME = "passages.sqlite"

StateType = Literal["fp32", "fp16", "int8", "compressed"]
Words = Callable[[Segment], np.ndarray]  # Its tokens' word vectors, [length, hidden].

_SCHEMA = """
CREATE TABLE about (settings TEXT NOT NULL);
CREATE TABLE passages (id TEXT UNIQUE NOT NULL, digest BLOB NOT NULL, text TEXT NOT NULL, checksum INTEGER);
CREATE INDEX passages_by_text ON passages (digest);
CREATE TABLE segments (digest BLOB UNIQUE NOT NULL, states BLOB NOT NULL, checksum INTEGER);
CREATE TABLE compression (id INTEGER PRIMARY KEY, weights BLOB NOT NULL, checksum INTEGER);
"""
# Which files have each text. Caches of earlier releases gain this table when they are next written to.
_ORIGINS = "CREATE TABLE IF NOT EXISTS origins (digest BLOB, file BLOB, PRIMARY KEY (digest, file))"
_PAGE = 256  # Passages read at a time.


class Passage(NamedTuple):
    id: str | int
    text: str


class Entry(NamedTuple):
    """A passage on its way into a cache."""

    id: str | int | None
    text: str
    file: Path | None = None  # Without an id, it stays only for as long as a file has it.


class PassageCache:
    """States are found by a hash of their tokens, so a passage hits whatever file or id it comes from."""

    def __init__(self, folder: Path, model: str, words: Words) -> None:
        """`model` is the fingerprint of the model that will use the cache, and `words` are its own."""
        self.folder, self._words = folder, words
        self._compression: Compression | None = None
        self._lock = threading.RLock()  # A server's threads share the connection.
        self.hits = self.misses = 0
        self.damaged: set[Segment] = set()  # Found by `read`, and waiting for `repair`.
        if not (folder / FILE_NAME).is_file():
            raise UserError(f"{folder} is not a passage cache. Make one with `bertlab index`.")
        with _explaining_faults(folder):
            self._database = sqlite3.connect(folder / FILE_NAME, timeout=600, check_same_thread=False)
        about = self._about()
        if about["model"] != model:
            raise UserError(
                f"The cache {folder} was written by another model ({about['checkpoint']}), so its states "
                "would give wrong answers. Use that model, or index the passages into a new folder."
            )
        self.dtype: StateType = about["dtype"]
        self._has_checksums = about["has_checksums"]
        self._checksum_column = "checksum" if self._has_checksums else "NULL"

    @classmethod
    def create_or_open(
        cls, folder: Path, model: str, words: Words, checkpoint: str, dtype: StateType | None
    ) -> Self:
        if dtype not in (None, *get_args(StateType)):
            raise UserError(f"dtype={dtype} should be fp32, fp16, int8 or compressed.")
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not (folder / FILE_NAME).exists():
                about = {
                    "format": CACHE_FORMAT,
                    "model": model,
                    "checkpoint": checkpoint,
                    "dtype": dtype or "fp32",
                }
                with (
                    _explaining_faults(folder),
                    atomic.atomic_path(folder / FILE_NAME) as aside,
                    closing(sqlite3.connect(aside)) as new,
                    new,
                ):
                    # Large pages are faster to read, but a passage's last one is partly empty.
                    new.execute(f"PRAGMA page_size = {4096 if dtype == 'compressed' else 16384}")
                    new.executescript(_SCHEMA)
                    new.execute("INSERT INTO about VALUES (?)", [json.dumps(about)])
        cache = cls(folder, model, words)
        if dtype not in (None, cache.dtype):
            raise UserError(
                f"The cache {folder} holds {cache.dtype} states. Leave out dtype, or use a new folder."
            )
        return cache

    def __len__(self) -> int:
        return self._query("SELECT count(DISTINCT digest) FROM passages")[0][0]

    @property
    def is_empty(self) -> bool:
        return not self._query("SELECT 1 FROM passages LIMIT 1")

    @property
    def size_in_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    @property
    def revision(self) -> str:
        """Changes with the passages. The first release counts no changes, but its new rows show."""
        ((changes,),) = self._query("PRAGMA user_version")
        return f"{changes}-{self._query('SELECT max(rowid) FROM passages')[0][0]}"

    @property
    def needs_compression(self) -> bool:
        return self.dtype == "compressed" and not self._query("SELECT 1 FROM compression")

    def set_compression(self, compression: Compression) -> None:
        """Once for a cache. If several writers arrive together, the first one's holds."""
        weights = compression.to_bytes()
        with self._lock, _explaining_faults(self.folder), self._database:
            row = {"id": 1, "weights": weights} | self._checksum(b"", weights)
            self._insert("compression", row, replace=False)

    def __contains__(self, text: str) -> bool:
        return bool(self._query("SELECT 1 FROM passages WHERE digest = ?", text_digest(text)))

    def passages(self, ids: Iterable[str | int]) -> Iterator[Passage]:
        for passage_id in ids:
            if not (found := self._passages_where("id", json.dumps(passage_id))):
                raise UserError(f"The cache {self.folder} has no passage with the id {passage_id!r}.")
            yield from found

    def at_rows(self, rows: Iterable[int]) -> list[Passage]:
        return [passage for row in rows for passage in self._passages_where("rowid", row)]

    def by_row(self) -> Iterator[tuple[int, Passage]]:
        """Each text once, in the order of indexing and under its first id."""
        # No row's checksum shows that a damaged index has hidden it.
        if self._query("PRAGMA integrity_check(passages)") != [("ok",)]:
            raise self._damage()
        last = 0
        page = f"""
            SELECT rowid, id, digest, text, {self._checksum_column} FROM passages AS own
            WHERE rowid > ?
                AND NOT EXISTS (SELECT 1 FROM passages WHERE digest = own.digest AND rowid < own.rowid)
            ORDER BY rowid LIMIT ?
        """
        while rows := self._query(page, last, _PAGE):
            last = rows[-1][0]
            yield from ((number, self._checked_passage(*row)) for number, *row in rows)

    def add(self, entries: Iterable[Entry], states: Mapping[Segment, np.ndarray]) -> None:
        """One transaction, so a passage is never listed without its states.

        A known id gets the new text. A new text without an id gets the next free number.
        """
        with self._lock, _explaining_faults(self.folder), self._database:
            for segment, values in states.items():
                digest, stored = _digest(segment), self._stored_form(segment, values)
                row = {"digest": digest, "states": stored} | self._checksum(digest, stored)
                self._insert("segments", row, replace=segment in self.damaged)
            self._query(_ORIGINS)
            is_changed = False
            for passage_id, text, file in entries:
                origin = self._origin(file) if file and passage_id is None else b""  # Empty: for good.
                self._query("INSERT OR IGNORE INTO origins VALUES (?, ?)", text_digest(text), origin)
                if passage_id is not None or text not in self:
                    key = json.dumps(self._free_number() if passage_id is None else passage_id)
                    passage = {"id": key, "digest": text_digest(text), "text": text}
                    self._insert(
                        "passages", passage | self._checksum(key.encode(), text.encode()), replace=True
                    )
                    is_changed = True
            if is_changed:
                self._count_change()

    def retain(self, file: Path, digests: Container[bytes]) -> int:
        """Remove the texts that only `file` had and that it no longer has. Returns their number."""
        origin, removed = self._origin(file), 0
        with self._lock, _explaining_faults(self.folder), self._database:
            for (digest,) in self._query("SELECT digest FROM origins WHERE file = ?", origin):
                if digest not in digests:
                    self._query("DELETE FROM origins WHERE digest = ? AND file = ?", digest, origin)
                    if not self._query("SELECT 1 FROM origins WHERE digest = ?", digest):
                        self._query("DELETE FROM passages WHERE digest = ?", digest)
                        removed += 1
            if removed:
                self._count_change()
        return removed

    def read(self, segments: Sequence[Segment]) -> dict[Segment, np.ndarray]:
        """Damaged states count as absent, so the model computes them."""
        found = {}
        statement = f"SELECT states, {self._checksum_column} FROM segments WHERE digest = ?"
        for segment in segments:
            digest = _digest(segment)
            for stored, checksum in self._query(statement, digest):
                if isinstance(stored, bytes) and self._checksum(digest, stored).get("checksum") == checksum:
                    found[segment] = self._states_from(stored, segment)
                else:
                    self.damaged.add(segment)
        self.hits += len(found)
        self.misses += len(segments) - len(found)
        return found

    def repair(self, states: Mapping[Segment, np.ndarray]) -> None:
        """Store these in place of the damaged ones."""
        log.warning("Recomputed %s in the cache %s.", counted(len(states), "damaged window"), self.folder)
        try:
            self.add([], states)
        except UserError as error:  # It may be read-only, and the answers are right all the same.
            log.warning("%s", error)
        self.damaged.difference_update(states)

    def _passages_where(self, column: str, value: Any) -> list[Passage]:
        statement = f"SELECT id, digest, text, {self._checksum_column} FROM passages WHERE {column} = ?"
        return [self._checked_passage(*row) for row in self._query(statement, value)]

    def _origin(self, file: Path) -> bytes:
        """Relative, so that a project can move together with its cache."""
        return os.fsencode(os.path.relpath(file.absolute(), self.folder.absolute()))

    def _count_change(self) -> None:
        self._query(f"PRAGMA user_version = {self._query('PRAGMA user_version')[0][0] + 1:d}")

    def _stored_form(self, segment: Segment, states: np.ndarray) -> bytes:
        if self.dtype == "compressed":
            return self._fitted().encode(states, self._words(segment))
        return _serialised(states, self.dtype)

    def _states_from(self, stored: bytes, segment: Segment) -> np.ndarray:
        if self.dtype == "compressed":
            return self._fitted().decode(stored, self._words(segment))
        return _restored(stored, self.dtype, segment.array.shape[1])

    def _fitted(self) -> Compression:
        if self._compression is None:
            match self._query("SELECT weights, checksum FROM compression"):
                case [(bytes(weights), checksum)] if self._checksum(b"", weights)["checksum"] == checksum:
                    self._compression = Compression.from_bytes(weights)
                case _:
                    raise self._damage()
        return self._compression

    def _about(self) -> dict[str, Any]:
        try:
            ((settings,),) = self._query("SELECT settings FROM about")
            about = migrate_cache(json.loads(settings), self.folder)
            if about["dtype"] in get_args(StateType) and {"model", "checkpoint"} <= about.keys():
                return about
        except (ValueError, TypeError, KeyError):
            pass
        raise self._damage()

    def _damage(self, detail: str = "") -> UserError:
        return UserError(
            f"The passage cache {self.folder} is damaged{detail}. Index the passages into a new folder."
        )

    def _insert(self, table: str, row: Mapping[str, Any], *, replace: bool) -> None:
        """A row that is replaced keeps its place in the order."""
        changes = ", ".join(f"{column} = excluded.{column}" for column in row)
        self._database.execute(
            f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))}) "
            f"ON CONFLICT ({next(iter(row))}) DO {f'UPDATE SET {changes}' if replace else 'NOTHING'}",
            list(row.values()),
        )

    def _checksum(self, key: bytes, content: bytes) -> dict[str, Any]:
        """The last column of a row, in a format that has it."""
        return {"checksum": zlib.crc32(content, zlib.crc32(key))} if self._has_checksums else {}

    def _checked_passage(self, key: Any, digest: Any, text: Any, checksum: Any) -> Passage:
        is_whole = isinstance(key, str) and isinstance(text, str) and digest == text_digest(text)
        if not is_whole or self._checksum(key.encode(), text.encode()).get("checksum") != checksum:
            raise self._damage(f" at the passage with the id {key}")
        return Passage(json.loads(key), text)

    def _free_number(self) -> int:
        numbers = count(self._query("SELECT coalesce(max(rowid), 0) FROM passages")[0][0])
        return next(
            one for one in numbers if not self._query("SELECT 1 FROM passages WHERE id = ?", str(one))
        )

    def _query(self, statement: str, *parameters: Any) -> list[Any]:
        with self._lock, _explaining_faults(self.folder):
            return self._database.execute(statement, parameters).fetchall()


def migrate_cache(about: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The `about` of any release. Format 1 has no checksums, and stays so: its folder may be read-only."""
    if about["format"] not in (1, CACHE_FORMAT):
        raise UserError(
            f"{folder} has cache format {about['format']}, and this version reads up to {CACHE_FORMAT}."
        )
    return about | {"has_checksums": about["format"] > 1}


@contextmanager
def _explaining_faults(folder: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # The latter, from a damaged schema.
        raise UserError(f"Cannot use the passage cache {folder / FILE_NAME}: {error}.") from error


def _digest(segment: Segment) -> bytes:
    return hashlib.sha256(segment.tokens).digest()


def text_digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _serialised(values: np.ndarray, dtype: StateType) -> bytes:
    if dtype != "int8":
        return values.astype("<f4" if dtype == "fp32" else "<f2").tobytes()
    # A scale for each channel: BERT has a few channels that are many times larger than the rest.
    scales = (np.maximum(np.abs(values).max(0), 1e-12) / 127).astype("<f4")
    return scales.tobytes() + np.rint(values / scales).astype(np.int8).tobytes()


def _restored(stored: bytes, dtype: StateType, length: int) -> np.ndarray:
    if dtype != "int8":
        return np.frombuffer(stored, "<f4" if dtype == "fp32" else "<f2").reshape(length, -1).copy()
    scales = np.frombuffer(stored, "<f4", len(stored) // (length + 4))
    return np.frombuffer(stored, np.int8, offset=scales.nbytes).reshape(length, -1) * scales
