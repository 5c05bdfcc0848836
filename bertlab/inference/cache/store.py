"""What a passage cache holds: texts with their sources, lower-layer states, and a retriever's vectors."""

import hashlib
import json
import logging
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bertlab.data.features import chunked
from bertlab.errors import UserError, counted
from bertlab.inference.cache.compression import Compression
from bertlab.inference.cache.database import FILE_NAME, About, Database, StateType
from bertlab.models.decomposed.layout import Segment

__all__ = ["FILE_NAME", "Passage", "PassageCache"]

log = logging.getLogger(__name__)

Id = str | int
Words = Callable[[Segment], np.ndarray]  # Its tokens' word vectors, [length, hidden].

_PAGE = 256  # Passages read at a time.


class Passage(NamedTuple):
    id: Id  # The parts of a long row share it.
    text: str
    source: str | None = None
    details: str | None = None  # A JSON object: its heading, and the other columns of its row.


class PassageCache:
    """States are found by a hash of their tokens, so a passage hits whatever file or id it comes from."""

    def __init__(self, folder: Path, model: str | None = None, words: Words | None = None) -> None:
        """A model with separated layers gives its fingerprint and its `words`. Any other uses only texts."""
        self.folder, self.model, self._words = folder.absolute(), model, words
        self.database = Database(self.folder)
        self._compression: tuple[About, Compression] | None = None
        self.hits = self.misses = 0
        self.damaged: set[Segment] = set()  # Found by `read`, and waiting for `repair`.
        self.refresh()

    def refresh(self) -> None:
        self.database.refresh()
        if self.model is not None and (about := self.database.about).model not in (None, self.model):
            raise UserError(
                f"The cache {self.folder} was written by another model ({about.checkpoint}), so its states "
                "would give wrong answers. Use that model, or index the passages into a new folder."
            )

    def __len__(self) -> int:
        return self.database.query("SELECT count(DISTINCT digest) FROM passages")[0][0]

    def __contains__(self, text: str) -> bool:
        return bool(self.database.query("SELECT 1 FROM passages WHERE digest = ? LIMIT 1", text_digest(text)))

    @property
    def dtype(self) -> StateType:
        return self.database.about.dtype

    @property
    def size_in_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    # Passages. A row's key is its id in JSON or, for a further part, [id, part].

    def passages(self, ids: Iterable[Id]) -> Iterator[Passage]:
        for passage_id in ids:
            if not (keys := self.keys_of(passage_id)):
                raise UserError(f"The cache {self.folder} has no passage with the id {passage_id!r}.")
            yield from filter(None, map(self.at_key, keys))

    def keys_of(self, passage_id: Id) -> list[str]:
        key = key_of(passage_id)
        statement = "SELECT id FROM passages WHERE id = ? OR id BETWEEN ? AND ?"
        return [own for (own,) in self.database.query(statement, key, f"[{key}, ", f"[{key},!")]

    def at_key(self, key: str) -> Passage | None:
        return next(iter(self._passages_where("id = ?", key).values()), None)

    def at_rows(self, rows: Iterable[int]) -> Iterator[tuple[int, Passage]]:
        """Without those that have been deleted."""
        for page in chunked(rows, _PAGE):
            found = self._passages_where(f"rowid IN ({', '.join('?' * len(page))})", *page)
            yield from ((row, found[row]) for row in page if row in found)

    def by_row(self) -> Iterator[tuple[int, Passage]]:
        """Each text once, in the order of indexing: under its first id that has a source, if any has."""
        # No row's checksum shows that a damaged index has hidden it.
        if self.database.query("PRAGMA integrity_check(passages)") != [("ok",)]:
            raise self.database.damage()
        firsts = f"""
            SELECT coalesce(min(rowid) FILTER (WHERE {self.database.columns("passages", "source")} NOTNULL),
                min(rowid))
            FROM passages GROUP BY digest ORDER BY 1
        """
        return self.at_rows(row for (row,) in self.database.query(firsts))

    def put(self, key: str, passage: Passage) -> None:
        """A row that is replaced keeps its place in the order."""
        _, text, source, details = passage
        self.database.query(
            "INSERT INTO passages (id, digest, text, source, details, checksum) VALUES (?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET (digest, text, source, details, checksum) = "
            "(excluded.digest, excluded.text, excluded.source, excluded.details, excluded.checksum)",
            *(key, text_digest(text), text, source, details, _checksum(key, text, source, details)),
        )

    def _passages_where(self, condition: str, *values: Any) -> dict[int, Passage]:
        columns = self.database.columns("passages", "id", "text", "source", "details", "digest", "checksum")
        rows = self.database.query(f"SELECT rowid, {columns} FROM passages WHERE {condition}", *values)
        found = {}
        for row, key, text, source, details, digest, checksum in rows:
            are_texts = all(isinstance(one, str) for one in (key, text, source or "", details or ""))
            if not (
                are_texts and digest == text_digest(text) and _fits(checksum, key, text, source, details)
            ):
                raise self.database.damage(f" at the passage with the id {key}")
            own = json.loads(key)
            found[row] = Passage(own[0] if isinstance(own, list) else own, text, source, details)
        return found

    # States.

    def read(self, segments: Sequence[Segment]) -> dict[Segment, np.ndarray]:
        """Damaged states count as absent, so the model computes them."""
        try:
            self.refresh()
        except UserError:  # It is being built anew, and the model can do without.
            return {}
        found, columns = {}, self.database.columns("segments", "states", "checksum")
        for segment in segments:
            digest = _digest(segment)
            for stored, checksum in self.database.query(
                f"SELECT {columns} FROM segments WHERE digest = ?", digest
            ):
                if isinstance(stored, bytes) and _fits(checksum, digest, stored):
                    found[segment] = self._states_from(stored, segment)
                else:
                    self.damaged.add(segment)
        self.hits += len(found)
        self.misses += len(segments) - len(found)
        return found

    def has_states(self, segment: Segment) -> bool:
        return bool(self.database.query("SELECT 1 FROM segments WHERE digest = ?", _digest(segment)))

    def has_windows(self, text: str) -> bool:
        return bool(self.database.query("SELECT 1 FROM windows WHERE passage = ?", text_digest(text)))

    def put_states(self, states: Mapping[Segment, np.ndarray]) -> None:
        for segment, values in states.items():
            digest, stored = _digest(segment), self._stored_form(segment, values)
            row = digest, stored, _checksum(digest, stored)
            self.database.query("REPLACE INTO segments (digest, states, checksum) VALUES (?, ?, ?)", *row)

    def put_windows(self, text: str, segments: Iterable[Segment]) -> None:
        """States stay for as long as a passage has them among its windows."""
        for segment in segments:
            self.database.query("REPLACE INTO windows VALUES (?, ?)", text_digest(text), _digest(segment))

    def put_compression(self, compression: Compression) -> None:
        weights = compression.to_bytes()
        self.database.query("REPLACE INTO compression VALUES (1, ?, ?)", weights, _checksum(weights))

    def repair(self, states: Mapping[Segment, np.ndarray]) -> None:
        """Store these in place of the damaged ones."""
        log.warning("Recomputed %s in the cache %s.", counted(len(states), "damaged window"), self.folder)
        # It may be read-only or busy, and the answers are right all the same.
        with suppress(UserError, OSError), self.database.writing(waits=False), self.database.transaction():
            self.put_states({one: values for one, values in states.items() if self.has_states(one)})
        self.damaged.difference_update(states)

    def _stored_form(self, segment: Segment, states: np.ndarray) -> bytes:
        if self.dtype == "compressed" and self._words:
            return self._fitted().encode(states, self._words(segment))
        return _serialised(states, self.dtype)

    def _states_from(self, stored: bytes, segment: Segment) -> np.ndarray:
        if self.dtype == "compressed" and self._words:
            return self._fitted().decode(stored, self._words(segment))
        return _restored(stored, self.dtype, segment.array.shape[1])

    def _fitted(self) -> Compression:
        if self._compression is None or self._compression[0] is not self.database.about:
            match self.database.query("SELECT weights, checksum FROM compression"):
                case [(bytes(weights), checksum)] if _checksum(weights) == checksum:
                    self._compression = self.database.about, Compression.from_bytes(weights)
                case _:
                    raise self.database.damage()
        return self._compression[1]

    # Vectors.

    def vector(self, retriever: str, text: str) -> np.ndarray | None:
        """In fp16. None if it is absent or damaged."""
        digest = text_digest(text)
        statement = "SELECT vector, checksum FROM vectors WHERE retriever = ? AND passage = ?"
        match self.database.query(statement, retriever, digest):
            case [(bytes(stored), checksum)] if _checksum(digest, stored) == checksum:
                return np.frombuffer(stored, "<f2")
        return None

    def put_vector(self, retriever: str, text: str, vector: np.ndarray) -> None:
        digest, stored = text_digest(text), vector.astype("<f2").tobytes()
        row = retriever, digest, stored, _checksum(digest, stored)
        self.database.query("REPLACE INTO vectors VALUES (?, ?, ?, ?)", *row)

    def delete_unused(self) -> None:
        """The sources, states and vectors that belong to no passage."""
        record, is_gone = self.database.about.retriever, "passage NOT IN (SELECT digest FROM passages)"
        query = self.database.query
        query("DELETE FROM sources WHERE NOT EXISTS (SELECT 1 FROM passages WHERE source = name)")
        query(f"DELETE FROM vectors WHERE retriever IS NOT ? OR {is_gone}", record and record.key)
        query(f"DELETE FROM windows WHERE {is_gone}")
        unused = "SELECT digest FROM segments EXCEPT SELECT segment FROM windows"  # It reads no states.
        query(f"DELETE FROM segments WHERE digest IN ({unused})")


def key_of(passage_id: Id, part: int = 0) -> str:
    return json.dumps([passage_id, part] if part else passage_id)


def text_digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _digest(segment: Segment) -> bytes:
    return hashlib.sha256(segment.tokens).digest()


def _checksum(*parts: str | bytes | None) -> int:
    checksum = 0
    for part in filter(None, parts):
        checksum = zlib.crc32(part.encode() if isinstance(part, str) else part, checksum)
    return checksum


def _fits(checksum: Any, *parts: str | bytes | None) -> bool:
    """A row from format 1 has none."""
    return checksum is None or checksum == _checksum(*parts)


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
