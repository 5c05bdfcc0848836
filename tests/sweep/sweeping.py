"""Ways to run a sweep of the stand-in's jobs, and to read what it left."""

import sys
from contextlib import ExitStack
from pathlib import Path

import optuna
from filelock import FileLock

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.sweep import direction, template
from bertlab.sweep.folder import SweepFolder
from bertlab.sweep.study import open_storage
from tests.running import start, wait_for
from tests.sweep import stand_in
from tests.tiny import read_lines

PASSWORD = "open-sesame-42"
TIMEOUT = stand_in.PATIENCE


class Sweeps(ExitStack):
    def __init__(self, monkeypatch, capsys):
        super().__init__()
        self._monkeypatch, self._capsys = monkeypatch, capsys
        monkeypatch.setattr(template, "PROGRAM", (sys.executable, stand_in.__file__))
        monkeypatch.setattr(direction, "is_maximized", lambda task: True)

    def minimize(self):
        self._monkeypatch.setenv("STAND_IN_MINIMIZES", "1")
        self._monkeypatch.setattr(direction, "is_maximized", lambda task: False)

    def run(self, *arguments, status=0, command="train", out="sweep"):
        """In this process. Returns all that it printed."""
        self._capsys.readouterr()
        ended = main([command, "-m", *arguments, f"out={out}"])
        output = "".join(self._capsys.readouterr())
        assert ended == status, output
        assert "Traceback" not in output or status == 1
        return output

    def start(self, *arguments, until, out="sweep"):
        """In another process. Returns it once the job `until` is training."""
        process = start(stand_in.__file__, "train", "-m", *arguments, f"out={out}")
        self.callback(process.kill)
        wait_for(RunFolder(Path(out, until)).metrics_file, process, TIMEOUT)
        return process


def jobs(out="sweep"):
    return {file.parent.name: RunFolder(file.parent) for file in sorted(Path(out).glob("*/config.yaml"))}


def statuses(out="sweep"):
    return [job.status() for job in jobs(out).values()]


def load_study():
    return optuna.load_study(study_name=None, storage=open_storage(Path("sweep/study.journal")))


def starts(field="job"):
    return [line[field] for line in read_lines(Path("starts.jsonl"))]


def wait_for_end(job, out="sweep"):
    """The job of a killed sweep takes a moment to save its state."""
    with FileLock(SweepFolder(Path(out)).process_lock(job), timeout=TIMEOUT):
        pass


def release():
    """Let the jobs that wait go on."""
    Path("go").touch()
