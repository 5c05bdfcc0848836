"""Where everything lies in a sweep's folder, and `sweep.json`, which says what its jobs are."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from bertlab.errors import UserError
from bertlab.runs import atomic
from bertlab.runs.folder import SWEEP_FILE, RunFolder, folder_at, read_json
from bertlab.sweep.liveness import POLL_SECONDS, Dropped, StopSignal, is_locked, locked

log = logging.getLogger(__name__)

STATE_FORMAT = 1


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @classmethod
    def at(cls, out: str | None, name: str) -> Self:
        run = RunFolder(folder_at(out)) if out else RunFolder.new(name)
        if run.exists():
            raise UserError(f"{run.path} holds a single run. Give the sweep another out=FOLDER.")
        folder = cls(run.path)
        for path in (folder.locks, folder.logs):
            path.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def locks(self) -> Path:
        return self.path / ".locks"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def study_file(self) -> Path:
        return self.path / "study.journal"

    @contextmanager
    def claim(self, job: str, stop: StopSignal) -> Iterator[IO[str]]:
        """The right to run a job, once no other process has it."""
        if self.is_claimed(job):
            log.info("[%s] Waiting for another process, which is running this job.", job)
        while self.is_claimed(job):
            if stop.is_requested:
                raise Dropped
            time.sleep(POLL_SECONDS)
        with locked(self.locks / f"{job}.job") as claim:
            yield claim

    def is_claimed(self, job: str) -> bool:
        return is_locked(self.locks / f"{job}.job")

    def has_running_jobs(self) -> bool:
        return any(map(is_locked, self.locks.glob("*.job")))

    @contextmanager
    def state(self, kind: str) -> Iterator[dict[str, Any]]:
        """The content of `sweep.json`, to read and change with no other sweep in between."""
        file = self.path / SWEEP_FILE
        with locked(self.locks / "state"):
            state = _read_state(file) if file.exists() else {"format": STATE_FORMAT, "kind": kind}
            if state["kind"] != kind:
                raise UserError(f"{self.path} holds a {state['kind']}. Give this {kind} another out=FOLDER.")
            yield state
            atomic.write_json(file, state)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _read_state(file: Path) -> dict[str, Any]:
    state = read_json(file)
    if not isinstance(state, dict) or (found := state.get("format")) is None:
        raise UserError(f"{file} is not the state of a bertlab sweep. Choose another out=FOLDER.")
    if found != STATE_FORMAT:
        raise UserError(f"{file} has format {found}, and this version reads {STATE_FORMAT}. Upgrade bertlab.")
    return state
