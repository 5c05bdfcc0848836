"""Who is still there: locks that die with their holder, and the signal that stops a sweep's workers."""

import fcntl
import socket
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

from bertlab.errors import UserError
from bertlab.training.runtime.process import handled_by

POLL_SECONDS = 0.1


class Dropped(Exception):
    """The sweep was stopped while a worker was waiting."""


@contextmanager
def locked(path: Path) -> Iterator[IO[str]]:
    """Wait for the lock. A child that inherits the yielded file holds it too, until the child ends."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError as error:
            raise UserError(
                f"Cannot lock {path} ({error.strerror}), which a sweep needs. Choose another out=."
            ) from None
        yield file


def is_locked(path: Path) -> bool:
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


@dataclass
class StopSignal:
    """A file that a sweep holds while it wants its jobs to run.

    No launcher passes signals on, but all workers see the sweep's folder.
    """

    file: Path
    host: str = field(default_factory=socket.gethostname)
    signals: list[int] = field(default_factory=list)  # Those that this process has received.

    @classmethod
    @contextmanager
    def held(cls, folder: Path) -> Iterator[Self]:
        stop = cls(folder / f"{uuid.uuid4().hex}.stop")
        try:
            with locked(stop.file), stop.noting_signals(drop=True):
                yield stop
        finally:
            stop.file.unlink(missing_ok=True)

    @property
    def is_requested(self) -> bool:
        # Some cluster file systems keep locks to one machine, so elsewhere only the file can tell.
        is_held = is_locked(self.file) if self.host == socket.gethostname() else self.file.exists()
        return bool(self.signals) or not is_held

    def noting_signals(self, *, drop: bool = False) -> AbstractContextManager[None]:
        """Without `drop`, a signal stops only the worker that receives it."""

        def note(number: int, _frame: object) -> None:
            self.signals.append(number)
            if drop:
                self.file.unlink(missing_ok=True)

        return handled_by(note)
