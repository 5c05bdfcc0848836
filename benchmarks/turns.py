"""Contestants that warm up and compile side by side, and are then timed one at a time.

Run as a script, this is `bertlab benchmark` as such a contestant.
"""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

_READY = "ready for its turn"


def wait_for_turn() -> None:
    import torch

    torch.cuda.empty_cache()  # The others need the room.
    print(_READY, flush=True)
    sys.stdin.readline()


class Contestant:
    def __init__(self, arguments: Sequence[str], log: Path) -> None:
        self._log = log
        with log.open("wb") as sink:
            self._process = subprocess.Popen(
                [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=sink, stderr=sink
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def is_warming_up(self) -> bool:
        return self._process.poll() is None and _READY not in self.output

    def take_turn(self, seconds: float) -> bool:
        """Whether it ended well within that time."""
        try:
            self._process.communicate(b"\n", timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            self.stop()
        return self._process.returncode == 0

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def in_turns(
    entries: Mapping[str, Sequence[str]],
    ready_by: float,
    done_by: float,
    others: Sequence[subprocess.Popen] = (),
) -> Iterator[tuple[str, bool, str]]:
    """Each name, whether it succeeded, and its output. No timing begins before `others` have ended."""
    with tempfile.TemporaryDirectory() as logs:
        field = {name: Contestant(one, Path(logs, str(n))) for n, (name, one) in enumerate(entries.items())}
        try:
            while time.monotonic() < ready_by and (
                any(one.is_warming_up for one in field.values()) or any(one.poll() is None for one in others)
            ):
                time.sleep(0.5)
            for other in others:
                other.terminate()
            for late in (one for one in field.values() if one.is_warming_up):
                late.stop()
            for name, contestant in field.items():
                yield name, contestant.take_turn(done_by - time.monotonic()), contestant.output
        finally:
            for contestant in field.values():
                contestant.stop()


def _waiting_when_warm(record: logging.LogRecord) -> bool:
    from bertlab.workflows.benchmark import WARM

    if record.msg == WARM:
        wait_for_turn()
    return True


if __name__ == "__main__":
    from bertlab.entry import run

    logging.getLogger("bertlab.workflows.benchmark").addFilter(_waiting_when_warm)
    run("benchmark")
