"""The passage cache's SQLite file: its tables, its formats, and how several processes share it.

SQLite gives what a cache needs: a killed writer loses only its last transaction, and readers load only the
rows that they ask for. Any number of processes read, while one at a time writes.
"""

import logging
import os
import secrets
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from json import loads
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from bertlab.errors import UserError
from bertlab.runs import atomic

log = logging.getLogger(__name__)

CACHE_FORMAT = 3
FILE_NAME = "passages.sqlite"
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")

StateType = Literal["fp32", "fp16", "int8", "compressed"]

# A text is known by its digest, and a window by that of its tokens.
_TABLES = (
    "about (settings TEXT NOT NULL)",
    "passages (id TEXT UNIQUE NOT NULL, digest BLOB NOT NULL, text TEXT NOT NULL)",
    "sources (name TEXT PRIMARY KEY, absolute BLOB NOT NULL, relative BLOB NOT NULL)",
    "segments (digest BLOB UNIQUE NOT NULL, states BLOB NOT NULL)",
    "windows (passage BLOB, segment BLOB, PRIMARY KEY (passage, segment)) WITHOUT ROWID",
    "compression (id INTEGER PRIMARY KEY, weights BLOB NOT NULL, checksum INTEGER)",
    "vectors (retriever TEXT, passage BLOB, vector BLOB, checksum INTEGER, UNIQUE (retriever, passage))",
)
# Each with the format that brought it.
_LATER_COLUMNS = {
    ("passages", "checksum"): ("INTEGER", 2),
    ("segments", "checksum"): ("INTEGER", 2),
    ("passages", "source"): ("TEXT", 3),
    ("passages", "details"): ("TEXT", 3),
}
_INDICES = ("passages_by_text ON passages (digest)", "passages_by_source ON passages (source)")


class RetrieverRecord(BaseModel):
    """The model whose vectors a cache holds."""

    location: str
    relative: str | None  # To the cache, so that a project can move with both.
    key: str  # Of its rows in the table `vectors`.
    probe: list[list[float]]
    is_quantised: bool


class About(BaseModel):
    format: int
    model: str | None  # The fingerprint of the one whose states it holds.
    checkpoint: str
    dtype: StateType
    retriever: RetrieverRecord | None = None
    is_tidy: bool = False  # Whether it holds all that belongs to its passages, and nothing else.


class Database:
    def __init__(self, folder: Path) -> None:
        self.folder, self.file = folder, folder / FILE_NAME
        self._lock = threading.RLock()  # A server's threads share the connection.
        self._writer = FileLock(folder / ".lock")
        self._inode: int | None = None
        self.refresh()

    @staticmethod
    def create(folder: Path, *, has_large_rows: bool) -> None:
        """An empty cache without states, unless there is one."""
        file = folder / FILE_NAME
        if file.exists():
            return
        folder.mkdir(parents=True, exist_ok=True)
        about = About(format=CACHE_FORMAT, model=None, checkpoint="", dtype="fp32", is_tidy=True)
        with FileLock(folder / ".lock"), _explaining_faults(file):
            if not file.exists():
                with atomic.atomic_path(file) as aside, closing(sqlite3.connect(aside)) as new, new:
                    # Large pages are faster to read, but a row's last one is partly empty.
                    new.execute(f"PRAGMA page_size = {16384 if has_large_rows else 4096}")
                    _complete_schema(new)
                    new.execute("INSERT INTO about VALUES (?)", [about.model_dump_json()])

    def refresh(self) -> None:
        """Catch up with writers, which may have put another file in this one's place."""
        with self._lock, _explaining_faults(self.file):
            if not self.file.is_file():
                raise UserError(f"{self.folder} is not a passage cache. Make one with `bertlab index`.")
            if (inode := self.file.stat().st_ino) != self._inode:
                _refuse_foreign_journal(self.file)
                self._connection = sqlite3.connect(
                    self.file, timeout=600, check_same_thread=False, isolation_level=None
                )
                self._connection.executescript("PRAGMA secure_delete = ON; PRAGMA trusted_schema = OFF")
                self._inode, self._version = inode, None
            if (version := self.query("PRAGMA data_version")) != self._version:
                self.about, self._version = self._read_about(), version

    def query(self, statement: str, *parameters: Any) -> list[Any]:
        with self._lock, _explaining_faults(self.file):
            # A connection to a replaced file would take the new one's journal for a crash's, and delete it.
            with suppress(FileNotFoundError):
                if not self._connection.in_transaction and self.file.stat().st_ino != self._inode:
                    self.refresh()
            return self._connection.execute(statement, parameters).fetchall()

    def columns(self, table: str, *names: str) -> str:
        """For a SELECT. An earlier format is read as it is, since its folder may be read-only."""
        formats = (_LATER_COLUMNS.get((table, name), ("", 1))[1] for name in names)
        return ", ".join(
            name if since <= self.about.format else "NULL" for name, since in zip(names, formats, strict=True)
        )

    @property
    def revision(self) -> str:
        """Changes with the passages. The first release marks no changes, but its new rows show."""
        return f"{self.query('PRAGMA user_version')[0][0]}-{self.last_row}"

    @property
    def last_row(self) -> int:
        return self.query("SELECT CAST(coalesce(max(rowid), 0) AS INTEGER) FROM passages")[0][0]

    def damage(self, detail: str = "") -> UserError:
        return UserError(
            f"The passage cache {self.folder} is damaged{detail}. Index the passages into a new folder."
        )

    # Writing.

    @contextmanager
    def writing(self, *, waits: bool = True) -> Iterator[None]:
        """Raises `filelock.Timeout` if another writer is at work and this one does not wait."""
        with ExitStack() as stack:
            try:
                stack.enter_context(self._writer.acquire(timeout=0))
            except Timeout:
                if not waits:
                    raise
                log.info("Waiting for another command that writes to %s.", self.folder)
                stack.enter_context(self._writer)
            self.refresh()
            yield

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._lock, _explaining_faults(self.file):
            try:
                with self._connection:
                    self._connection.execute("BEGIN IMMEDIATE")
                    yield
            except BaseException:
                self._version = None  # `about` may be ahead of the file.
                raise

    def migrate(self) -> None:
        """From any release's format. The indexer then finds which states belong to which passage."""
        if self.about.format < CACHE_FORMAT:
            with self.transaction():
                _complete_schema(self._connection)
                self.set_about(format=CACHE_FORMAT, is_tidy=False)

    def set_about(self, **changes: Any) -> None:
        self.about = self.about.model_copy(update=changes)
        self.query("UPDATE about SET settings = ?", self.about.model_dump_json())

    def mark_change(self) -> None:
        """Not by a count, which a cache that is built anew in the same place would repeat."""
        self.query(f"PRAGMA user_version = {secrets.randbits(31):d}")

    def compact(self, *, is_tidy: bool) -> None:
        """Deleting zeroes a row, but not the copies that it left when it moved between pages.

        Readers go on with the old file meanwhile, which VACUUM in place would keep from them.
        """
        with atomic.atomic_path(self.file) as aside:
            aside.touch(0o600)
            self.query("VACUUM INTO ?", os.fspath(aside.absolute()))
            # In the copy, so that no write follows while readers are still changing over to it.
            about = self.about.model_copy(update={"is_tidy": is_tidy})
            with _explaining_faults(self.file), closing(sqlite3.connect(aside)) as copy, copy:
                copy.execute("UPDATE about SET settings = ?", [about.model_dump_json()])
            shutil.copymode(self.file, aside)
            self._connection.close()
            self._inode = None
        self.refresh()

    def _read_about(self) -> About:
        try:
            ((settings,),) = self.query("SELECT settings FROM about")
            if (number := loads(settings)["format"]) not in range(1, CACHE_FORMAT + 1):
                raise UserError(
                    f"{self.folder} has cache format {number}, and this version reads up to {CACHE_FORMAT}."
                )
            return About.model_validate_json(settings)
        except (ValueError, TypeError, KeyError):
            raise self.damage() from None


def _complete_schema(connection: sqlite3.Connection) -> None:
    for table in _TABLES:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {table}")
    for (table, column), (kind, _) in _LATER_COLUMNS.items():
        if column not in (one[1] for one in connection.execute(f"PRAGMA table_info({table})").fetchall()):
            connection.execute(f"ALTER TABLE {table} ADD COLUMN {column} {kind}")
    for index in _INDICES:
        connection.execute(f"CREATE INDEX IF NOT EXISTS {index}")


def _refuse_foreign_journal(file: Path) -> None:
    """One that ends like this names a super-journal: any file, which SQLite would delete. Ours never do."""
    path = Path(f"{file.resolve()}-journal")
    with suppress(OSError), path.open("rb") as journal:
        journal.seek(-len(_JOURNAL_MAGIC), os.SEEK_END)
        if journal.read() == _JOURNAL_MAGIC:
            raise UserError(f"{path} was not written by bertlab, and refers to another file. Delete it.")


@contextmanager
def _explaining_faults(file: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # The latter, from a damaged schema.
        raise UserError(f"Cannot use the passage cache {file}: {error}.") from error
