"""The folders that commands write. Nothing in a run's folder records its own path, so it can be moved."""

import glob
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from operator import call
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import yaml

from bertlab.errors import UserError
from bertlab.runs import atomic

RESULTS_FORMAT = 1
SPARSE_RESULTS_FORMAT = 2  # Its classes have no `predicted_as`, their rows of the confusion matrix.
OUTPUTS = Path("outputs")
SWEEP_FILE = "sweep.json"  # A folder that has it holds runs, and is none itself.
PROFILES = {"torch": "trace.json", "python": "profile.txt"}
# What other layers write into a run's folder, and so what replacing the run deletes.
_OTHER_CONTENTS = (
    "wandb",
    "tensorboard",
    "probes",
    "earlier",
    "sep_layers.csv",
    "sep_layers.png",
    *PROFILES.values(),
)
_LOCK_WAIT_SECONDS = 8  # The loader workers of a killed run outlive it by a few seconds.


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {file}: it is not valid JSON ({error}).") from error


def folder_at(out: str) -> Path:
    """As in a shell, `~name` is a plain name unless there is such a user."""
    return Path(os.path.expanduser(out)).absolute()  # noqa: PTH111


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, name: str, parent: Path = OUTPUTS) -> Self:
        """Create a folder under a name that no other run has, even one started in the same second."""
        stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"
        parent.mkdir(parents=True, exist_ok=True)
        path, attempts = parent / stem, count(2)
        while True:
            try:
                path.mkdir()
            except FileExistsError:
                path = parent / f"{stem}_{next(attempts)}"
            else:
                return cls(path.absolute())

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def results_file(self) -> Path:
        return self.path / "results.json"

    @property
    def request_file(self) -> Path:
        """The settings before the data and the model filled any in."""
        return self.path / "requested.json"

    @property
    def commits_file(self) -> Path:
        """The commit of each Hub model that the run started from."""
        return self.path / "hub_commits.json"

    @property
    def history_file(self) -> Path:
        """Hashes of the texts that its model has been trained on."""
        return self.path / "trained_on.npz"

    @property
    def out_of_fold_file(self) -> Path:
        """If its model was trained on all rows: each one's outputs from a model that was not."""
        return self.path / "out_of_fold.npz"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def log_file(self) -> Path:
        return self.path / "run.log"

    @property
    def prune_request(self) -> Path:
        """Exists while a search is stopping this run for good."""
        return self.path / ".prune"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def lightning_checkpoints(self) -> Path:
        return self.path / "lightning"

    @property
    def last_checkpoint(self) -> Path:
        return self.checkpoints / "last.ckpt"

    @property
    def predictions(self) -> Path:
        return self.path / "predictions"

    def predictions_file(self, split: str) -> Path:
        return self.predictions / f"{split}.jsonl"

    def snapshot(self, step: int) -> Path:
        return self.path / "snapshots" / f"step-{step}"

    @property
    def export(self) -> Path:
        """Of a compression, or of one of its candidates."""
        return self.path / "export"

    @property
    def compression_file(self) -> Path:
        """How far `bertlab compress` has come."""
        return self.path / "compression.json"

    @property
    def compression_outputs(self) -> list[Path]:
        """In any other run's folder, files of these names are the user's."""
        return [
            self.export,
            *(self.path / name for name in ("compression.csv", "compression.png", "report.html")),
        ]

    def candidate(self, name: str) -> "RunFolder":
        """One of the runs that `bertlab compress` or `distill.sep_layers=auto` makes."""
        return RunFolder(self.path / "candidates" / name)

    def probe(self, task: str, step: int) -> "RunFolder":
        """The fine-tuning of a snapshot."""
        return RunFolder(self.path / "probes" / f"step-{step}" / task)

    def earlier(self, step: int) -> "RunFolder":
        """This run as it finished at `step`, before it was extended."""
        return RunFolder(self.path / "earlier" / f"step-{step}")

    def stable_checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"stable-{step}.ckpt"

    def best_checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"best-{step}.ckpt"

    def best_checkpoints(self) -> list[Path]:
        return list(self.checkpoints.glob("best-*.ckpt"))

    def contents(self) -> list[Path]:
        """What is here of a run's files. The results come first, so that clearing withdraws them first."""
        outputs = [self.checkpoints, self.model, self.adapter, self.predictions, self.metrics_file]
        series = [self.snapshot(0).parent, self.candidate("any").path.parent, self.lightning_checkpoints]
        others = [self.path / name for name in _OTHER_CONTENTS]
        others.append(self.out_of_fold_file)
        if self.compression_file.exists():
            others += [*self.compression_outputs, self.compression_file]
        records = [self.request_file, self.commits_file, self.history_file, self.log_file, self.config_file]
        return [path for path in (self.results_file, *outputs, *series, *others, *records) if path.exists()]

    def clear(self, keep: Collection[Path] = ()) -> None:
        """Delete the run's files, and nothing else in the folder."""
        for path in self.contents():
            if path not in keep:
                atomic.remove(path)

    def remove_if_empty(self) -> None:
        if {path.name for path in self.path.iterdir()} <= {".lock"}:
            atomic.remove(self.path)

    def exists(self) -> bool:
        return self.config_file.is_file()

    def status(self) -> str | None:
        """finished, interrupted, failed or pruned; None while it runs, and after it was killed."""
        return self.read_results()["status"] if self.results_file.is_file() else None

    def read_config(self) -> dict[str, Any]:
        return {key: value for key, value in self._read_config_file().items() if key != "command"}

    def command(self) -> str | None:
        """The one that made this run; None for a folder that is no run's."""
        config = self._read_config_file() if self.exists() else {}
        return config.get("command") or _implied_command(config)

    def _read_config_file(self) -> dict[str, Any]:
        try:
            config = yaml.load(self.config_file.read_bytes(), yaml.CSafeLoader)
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read {self.config_file}: {error}") from error
        if not isinstance(config, dict):
            raise UserError(f"{self.config_file} holds no settings, so {self.path} is not a run folder.")
        return config

    def write_config(self, config: Mapping[str, Any], command: str | None = None) -> None:
        stored = {"command": command, **config} if command else dict(config)
        atomic.write_text(self.config_file, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))

    def read_results(self) -> dict[str, Any]:
        return migrate_results(read_json(self.results_file), self.results_file)

    def write_results(self, results: Mapping[str, Any]) -> None:
        classes = [scores for split in results.get("classes", {}).values() for scores in split.values()]
        version = RESULTS_FORMAT if all("predicted_as" in one for one in classes) else SPARSE_RESULTS_FORMAT
        atomic.write_json(self.results_file, {"format": version, **results})

    def write_predictions(self, split: str, predictions: Iterable[Mapping[str, Any]]) -> None:
        """A large value may be a function, which is called only when its line is written."""
        lines = (json.dumps(prediction, ensure_ascii=False, default=call) for prediction in predictions)
        atomic.write_lines(self.predictions_file(split), lines)

    def locked(self) -> AbstractContextManager[Any]:
        """Keep other commands out of this folder. The system releases the lock when its holder dies."""
        from filelock import FileLock, Timeout

        try:
            return FileLock(self.path / ".lock").acquire(_LOCK_WAIT_SECONDS)
        except Timeout:
            raise UserError(f"Another process is writing to {self.path}. Stop it or wait for it.") from None


def migrate_results(results: Any, file: Path) -> dict[str, Any]:
    """The content of any release's results.json, with what today's has and can be derived from it."""
    if not isinstance(results, dict) or "status" not in results:
        raise UserError(f"{file} does not hold the results of a bertlab run.")
    if results.get("format") not in (RESULTS_FORMAT, SPARSE_RESULTS_FORMAT):
        raise UserError(
            f"{file} has format {results.get('format')}, and this version reads up to format "
            f"{SPARSE_RESULTS_FORMAT}. Upgrade bertlab."
        )
    try:
        for classes in results.get("classes", {}).values():
            for name, scores in classes.items():
                if "predicted_as" in scores:  # The first release had only the confusion matrix.
                    row = Counter(dict(zip(classes, scores["predicted_as"], strict=True))).most_common()
                    scores.setdefault("mistaken_for", {other: n for other, n in row if n and other != name})
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"The classes in {file} are not laid out as bertlab writes them.") from error
    return results


def _implied_command(config: Mapping[str, Any]) -> str | None:
    """The first release did not store it. A file with `defaults` is a Hydra config of the user's."""
    if "logger" not in config or "defaults" in config:
        return None
    if "mode" in config:
        return "benchmark"
    if "lr" not in config:
        return "eval"
    return "pretrain" if (config.get("task") or {}).get("_target_") == "bertlab.tasks.MaskedLM" else "train"


@contextmanager
def new_folder(out: str) -> Iterator[Path]:
    """Yield an empty folder whose files are in `out` once the block succeeds. Refuses an occupied `out`."""
    target = Path(os.path.realpath(folder_at(out)))  # `resolve` raises RuntimeError for a loop of links.
    _refuse_if_occupied(target)
    beside = target.parent.glob(f".{glob.escape(target.name)}.{'?' * 12}.partial")
    for leftover in (*beside, *target.glob(".*.partial")):  # Of a command that was killed.
        atomic.remove(leftover)
    if not target.exists():
        with atomic.atomic_path(target) as temporary:
            temporary.mkdir()
            yield temporary
            _refuse_if_occupied(target)  # What another process has put there since would be lost.
        return
    # An existing folder may be a mount point or a shell's directory, so it is filled and not replaced.
    with TemporaryDirectory(".partial", ".", target) as inside, atomic.writing_to(target):
        yield Path(inside)
        _refuse_if_occupied(target)
        for file in Path(inside).iterdir():
            file.rename(target / file.name)


def _refuse_if_occupied(target: Path) -> None:
    if target.is_file() or any(not entry.match(".*.partial") for entry in target.glob("*")):
        raise UserError(f"{target} already exists and is not an empty folder. Choose another out=FOLDER.")
