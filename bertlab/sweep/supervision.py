"""How a sweep stops its workers, and how a job notices that its worker has died.

Whoever runs holds a file lock, which the system releases however its holder ends.
"""

import atexit
import os
import signal
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread
from typing import Self

from filelock import FileLock, Timeout

from bertlab.training.runtime.process import handled_by

POLL_SECONDS = 0.1
WORKER_VARIABLE = "BERTLAB_WORKER"  # In a job: its worker's process id, a colon, and the lock to hold.


class Stopped(Exception):
    """The sweep was stopped before a worker had finished its job."""


def is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


def follow_worker() -> None:
    """If this process is a job, it saves and stops once its worker is gone, and holds a lock until then."""
    worker, _, path = os.environ.pop(WORKER_VARIABLE, "").partition(":")  # Not for its DDP peers.

    def stop_when_orphaned() -> None:
        while os.getppid() == int(worker):
            time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    if worker:
        Thread(target=stop_when_orphaned, daemon=True).start()
        lock = FileLock(path)
        lock.acquire()
        atexit.register(lock.release)


@dataclass
class StopSignal:
    """Jobs may run while a sweep's file exists, and the sweep holds the lock beside it.

    No launcher passes signals on, but all workers see the sweep's folder.
    """

    file: Path
    host: str = field(default_factory=socket.gethostname)
    signals: list[int] = field(default_factory=list)  # Those that this process has received.

    @classmethod
    @contextmanager
    def held(cls, folder: Path) -> Iterator[Self]:
        stop = cls(folder / f"{uuid.uuid4().hex}.running")
        stop.file.touch()
        try:
            with FileLock(stop._lock), stop.noting_signals(for_all=True):
                yield stop
        finally:
            stop.file.unlink(missing_ok=True)
            stop._lock.unlink(missing_ok=True)

    @property
    def is_requested(self) -> bool:
        if self.signals or not self.file.exists():
            return True
        # Some cluster file systems keep locks to one machine, so elsewhere only the file can tell.
        return self.host == socket.gethostname() and not is_locked(self._lock)

    def noting_signals(self, *, for_all: bool = False) -> AbstractContextManager[None]:
        """Without `for_all`, a signal stops only the worker that receives it."""

        def note(number: int, _frame: object) -> None:
            self.signals.append(number)
            if for_all:
                self.file.unlink(missing_ok=True)

        return handled_by(note)

    @property
    def _lock(self) -> Path:
        return self.file.with_suffix(".lock")
