"""Where everything lies in a sweep's folder, and `sweep.json`, which says what its jobs are.

That file has the sweep's `kind`; a grid's `jobs`, as their settings by their names, or a search's
`settings`; and under `defaults`, those that the sweep began with and that have changed since.
"""

import hashlib
import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from bertlab.config.migration import migrate_config
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten, is_within
from bertlab.config.secrets import without_secrets
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.runs import atomic
from bertlab.runs.folder import SWEEP_FILE, RunFolder, folder_at, read_json
from bertlab.sweep.supervision import POLL_SECONDS, Stopped, StopSignal, is_locked

log = logging.getLogger(__name__)

SWEEP_FORMAT = 2
_OF_THE_FOLDER = keys_with(TrainSettings, Role.FOLDER)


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

    def log_file(self, job: str) -> Path:
        return self.logs / f"{_flat(job)}.log"

    def process_lock(self, job: str) -> Path:
        """A job's own process holds it, also while it saves its checkpoint after its worker's death."""
        return self.locks / f"{_flat(job)}.process"

    @contextmanager
    def claim(self, job: str, stop: StopSignal) -> Iterator[None]:
        """The right to run a job, once no other process has it."""
        if self.is_claimed(job):
            log.info("[%s] Waiting for another process, which is running this job.", job)
        while self.is_claimed(job):
            if stop.is_requested:
                raise Stopped
            time.sleep(POLL_SECONDS)
        with FileLock(self.locks / f"{_flat(job)}.job"):
            yield

    def is_claimed(self, job: str) -> bool:
        return is_locked(self.locks / f"{_flat(job)}.job") or is_locked(self.process_lock(job))

    def has_running_jobs(self) -> bool:
        return any(self.is_claimed(file.stem) for file in self.locks.glob("*.job"))

    def read_state(self, configs: Sequence[Mapping[str, Any]] = ()) -> dict[str, Any]:
        """The content of `sweep.json`, or nothing. `configs` are those of a grid's jobs."""
        if not (file := self.path / SWEEP_FILE).is_file():
            return {}
        if not isinstance(state := read_json(file), dict) or "format" not in state:
            raise UserError(f"{file} is not the state of a bertlab sweep. Choose another out=FOLDER.")
        return migrate_sweep(state, file, configs)

    @contextmanager
    def state(self, kind: str, configs: Sequence[Mapping[str, Any]] = ()) -> Iterator[dict[str, Any]]:
        """The same, to change with no other sweep in between."""
        with FileLock(self.locks / "state"):
            state = self.read_state(configs) or {"format": SWEEP_FORMAT, "kind": kind}
            if state["kind"] != kind:
                raise UserError(f"{self.path} holds a {state['kind']}. Give this {kind} another out=FOLDER.")
            yield state
            atomic.write_json(self.path / SWEEP_FILE, state)


def _flat(job: str) -> str:
    """`hydra.sweep.subdir` may put a job in a folder within a folder."""
    return job.replace("/", "%2F")


def job_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """What tells one job from another, by dotted keys, whichever release wrote `config`."""
    # An experiment's keys stand in the config. A folder's path becomes absolute once a job has made it.
    ignored = (*_OF_THE_FOLDER, "logger", "experiment", "distill.teachers_dir")
    return {
        key: value
        for key, value in flatten(without_secrets(migrate_config(config))).items()
        if not is_within(key, ignored)
    }


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def migrate_sweep(
    state: Mapping[str, Any], file: Path | None = None, configs: Sequence[Mapping[str, Any]] = ()
) -> dict[str, Any]:
    """Today's form of the content of `file`, or of the user attributes of a study.

    Format 1 knew a grid's job only by a digest of its settings, and the job's own config has since been
    filled in from the data. So it waits under `digests` until one of `configs` proves to have that digest.
    """
    state = dict(state)
    if (found := state.get("format", 1)) not in (1, SWEEP_FORMAT):
        raise UserError(
            f"{file or 'The study'} has format {found}, and this version reads up to format {SWEEP_FORMAT}. "
            "Upgrade bertlab."
        )
    runs = map(RunFolder, file.parent.iterdir() if file and (found == 1 or state.get("digests")) else ())
    begun = {run.path.name: run for run in runs if run.exists()}
    stored = {name: flatten(run.read_config()) for name, run in begun.items()}
    if found == 1:
        defaults = {"select": "best", "data.overlap": "allow", "distill.sep_layers": "null"}
        defaults |= {"epochs": "3", "fit_head": "false", "data.out_of_fold": "null"}
        if any(one.get("precision") == "32" for one in (state.get("settings", {}), *stored.values())):
            defaults["precision"] = "32"
        is_first = any("distill.alpha" in one and "distill.join" not in one for one in stored.values())
        defaults["distill.join"] = "plain" if is_first else "auto"
        digests = {key: name for key, name in state.pop("jobs", {}).items() if name in begun}
        state |= {"format": SWEEP_FORMAT, "defaults": defaults, "digests": digests}
    for key, name in [*state.get("digests", {}).items()]:
        if name in begun and (settings := _with_digest(key, configs, stored[name], begun[name].command())):
            state.setdefault("jobs", {})[name] = job_settings(settings)
            del state["digests"][key]
    return state


def _with_digest(
    key: str, configs: Sequence[Mapping[str, Any]], stored: Mapping[str, Any], command: str | None
) -> dict[str, Any] | None:
    """The one of `configs` that format 1 knew by `key`, without the keys that the job's release lacked."""
    for config in map(flatten, configs):
        own = {name: value for name, value in config.items() if name in stored or name.startswith("task.")}
        spelt = own | {
            "logger.project": stored.get("logger.project"),  # Its default has come to follow $WANDB_PROJECT.
            "flash_attention": bool(own["flash_attention"]) if "flash_attention" in own else None,
            "distill.join": None if own.get("distill.join") == "plain" else own.get("distill.join"),
        }
        hashed = {
            name: value for name, value in spelt.items() if value is not None and name not in _OF_THE_FOLDER
        }
        if digest([command, hashed]) == key:
            return own
    return None
