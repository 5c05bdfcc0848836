"""Settings of the whole process: its memory, and signals that stop a run where its state is whole."""

import ctypes
import gc
import os
import platform
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType

from bertlab.errors import STOP_SIGNALS, Interrupted

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_USUAL_COLLECTION = gc.get_threshold()
# Supervisors and terminals deliver one request twice in quick succession. A person takes longer.
_INSISTENCE_SECONDS = 2.0


def tune_before_imports() -> None:
    # The libraries make a million objects that live for good, which the collector would search many times.
    gc.set_threshold(100_000)


def tune_for_work() -> None:
    """Call after the imports."""
    if gc.get_threshold() != _USUAL_COLLECTION:
        gc.freeze()
        gc.set_threshold(*_USUAL_COLLECTION)
    # glibc hands large blocks back to the system, and each step would fault them in again.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class Signals:
    """Raises `Interrupted` at once, or only notes the signal while inside `deferred()`."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._deferring = False

    def handled(self) -> AbstractContextManager[None]:
        return handled_by(self._handle)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        previous, self._deferring = self._deferring, True
        try:
            yield
        finally:
            self._deferring = previous

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
            if not self._deferring:
                raise Interrupted(number)
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _INSISTENCE_SECONDS:
            os._exit(128 + number)  # As safe as any kill: the last checkpoint stays whole.


def leave_signals_to_parent(_worker: int) -> None:
    """A scheduler signals every process of a job. Loader workers must live until the checkpoint is saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
