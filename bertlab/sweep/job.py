"""One job: a run in a process of its own, with its own memory, W&B run and DDP launch."""

import json
import logging
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from bertlab.compose.overrides import quoted
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.sweep.folder import SweepFolder
from bertlab.sweep.settings import STORAGE_VARIABLE
from bertlab.sweep.supervision import POLL_SECONDS, WORKER_VARIABLE, StopSignal

log = logging.getLogger(__name__)

_WITHHELD = (STORAGE_VARIABLE, "WANDB_RUN_ID")  # A password, and an id that would merge all jobs into one.


class Failure(NamedTuple):
    job: str
    cause: str
    is_mistake: bool  # In the command or its input.

    @classmethod
    def of(cls, run: RunFolder, name: str | None = None) -> Self:
        results = run.read_results() if run.status() else {"status": "unfinished"}
        return cls(
            name or run.path.name, results.get("error") or results["status"], results.get("exit_status") == 2
        )


class Outcome(NamedTuple):
    """How the jobs of a sweep have ended."""

    summary: str
    finished: int
    failures: list[Failure]
    has_work_left: bool


@dataclass(frozen=True)
class Job:
    sweep: SweepFolder
    name: str
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    resume_arguments: tuple[str, ...] | None  # None where the command cannot resume.
    config: Mapping[str, Any]

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.sweep.path / self.name)

    @property
    def log_file(self) -> Path:
        return self.sweep.log_file(self.name)

    def command(self) -> list[str]:
        location = quoted(str(self.folder.path))
        if self.resume_arguments is not None and self.folder.exists():
            return [*self.program, *self.resume_arguments, f"resume={location}"]
        return [*self.program, *self.arguments, f"out={location}"]

    def run(self, stop: StopSignal, should_prune: Callable[[], bool] = lambda: False) -> None:
        """Start or continue the claimed job. Unless the sweep stops, results.json then says how it ended."""
        run = self.folder
        if stop.is_requested or run.status() in ("finished", "pruned"):
            return
        if run.exists() and should_prune():
            self._prune()
            return
        log.info("[%s] %s", self.name, "Continuing" if run.exists() else "Starting")
        for stale in (run.results_file, run.prune_request):
            atomic.remove(stale)
        # A file, not a pipe: a job that outlives the sweep must still be able to print and save.
        with self.log_file.open("ab") as sink, self.log_file.open("rb") as source:
            output = _Output(source, self.name)
            with _process(self.command(), sink, self.sweep.process_lock(self.name)) as process:
                self._supervise(process, output, stop, should_prune)
            output.relay()
        status = run.status()
        if run.prune_request.exists() and status != "finished":
            self._prune()
        elif status in (None, "failed") and not stop.is_requested:
            cause = (status and run.read_results().get("error")) or output.cause(process.returncode)
            self._record("failed", error=cause, exit_status=process.returncode)
        atomic.remove(run.prune_request)

    def _supervise(
        self, process: subprocess.Popen, output: "_Output", stop: StopSignal, should_prune: Callable[[], bool]
    ) -> None:
        is_stopping, forwarded = False, 0
        while process.poll() is None:
            if len(stop.signals) > forwarded:  # Each of them, because a second Ctrl-C means "at once".
                process.send_signal(stop.signals[forwarded])
                is_stopping, forwarded = True, forwarded + 1
            elif not is_stopping and stop.is_requested:
                process.terminate()
                is_stopping = True
            elif should_prune() and not is_stopping:
                self.folder.prune_request.touch()
                process.terminate()
                is_stopping = True
            output.relay()
            output.is_muted = is_stopping  # The job's advice on how to resume it is not the sweep's.
            time.sleep(POLL_SECONDS)

    def _prune(self) -> None:
        self._record("pruned")
        for unneeded in (self.folder.checkpoints, self.folder.prune_request):
            atomic.remove(unneeded)

    def _record(self, status: str, **details: Any) -> None:
        """A job that was refused or killed has left no results, and perhaps no folder."""
        run = self.folder
        if not run.exists():
            run.write_config(self.config)
        known = run.read_results() if run.status() else {"steps": 0, "objective": None, "metrics": {}}
        run.write_results(known | {"status": status, **details})


def check_data(runs: Iterable[RunFolder], remedy: str) -> None:
    """Finished jobs count only while their data is as it was. Those that had the same are checked once."""
    hashes = {
        run: run.read_results().get("environment", {}).get("data")
        for run in runs
        if run.status() == "finished"
    }
    for run in {json.dumps(own): run for run, own in hashes.items() if own}.values():
        from bertlab.workflows.history import refuse_changed_data

        refuse_changed_data(run, remedy)


class _Output:
    """Repeats a job's output under its name, and remembers the end of it."""

    def __init__(self, source: IO[bytes], name: str) -> None:
        source.seek(0, os.SEEK_END)
        self._source, self._name, self._unfinished = source, name, b""
        self._tail: deque[str] = deque(maxlen=20)
        self.is_muted = False

    def relay(self) -> None:
        *lines, self._unfinished = (self._unfinished + self._source.read()).split(b"\n")
        for line in filter(str.strip, (line.decode(errors="replace") for line in lines)):
            self._tail.append(line)
            if not self.is_muted:
                log.info("[%s] %s", self._name, line)

    def cause(self, status: int) -> str:
        if status < 0:
            hint = ", which often means that the machine ran out of memory" * (status == -signal.SIGKILL)
            return f"Killed by {signal.Signals(-status).name}{hint}."
        lines = list(self._tail) or [f"It ended with status {status} and no results."]
        first = max((at for at, line in enumerate(lines) if line.startswith("Error: ")), default=-1)
        return "\n".join(lines[first:]).removeprefix("Error: ")


@contextmanager
def _process(command: Sequence[str], sink: IO[bytes], lock: Path) -> Iterator[subprocess.Popen]:
    environment = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sink,
        stderr=sink,
        env=environment | {WORKER_VARIABLE: f"{os.getpid()}:{lock}"},
        start_new_session=True,  # Ctrl-C reaches it once, through the sweep.
    )
    try:
        yield process
    finally:
        process.terminate()
        if process.wait() != 0:  # Its DDP peers would wait for it, and hold their devices.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
