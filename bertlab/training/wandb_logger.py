"""One W&B run for each run folder, also across resumes. No failure of W&B's ends training."""

import csv
import hashlib
import json
import logging
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import WandbLogger

from bertlab.config.schema import as_list, flatten
from bertlab.config.secrets import masked, without_secrets
from bertlab.config.settings import LoggerSettings, model_label
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.runs.parameters import count_parameters
from bertlab.runs.scores import spelled

log = logging.getLogger(__name__)

# The longest that an outage holds a run up, at its start and at its end. W&B's own variables override them.
_WAIT_SECONDS = {"init_timeout": 30, "finish_timeout": 60}
_COMPRESSION_KEYS = ("chosen", "kept", "speedup")


class RunWandbLogger(WandbLogger):
    def __init__(self, run: RunFolder, settings: LoggerSettings, config: Mapping[str, Any], job: str) -> None:
        self._folder, self._sends_texts = run, bool(settings.texts)
        # W&B lets an argument win over its own variables, so bertlab's defaults have to give way here.
        variable = os.environ.get
        folder = Path(settings.dir or variable("WANDB_DIR") or run.path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        self._shared: dict[str, Any] = {  # With its teacher's run.
            "dir": folder,
            "project": settings.project or None,
            "entity": settings.entity,
            "group": settings.group or variable("WANDB_RUN_GROUP"),
            "tags": as_list(settings.tags) or None,
        }
        options = self._shared | {
            "id": _run_id(run),
            "name": settings.run_name or variable("WANDB_NAME") or run.path.name,
            "job_type": variable("WANDB_JOB_TYPE") or job,
            "notes": settings.notes,
            "config": logged_config(config),
        }
        self._run: Any = None
        mode = "offline"
        with self._surviving("read its settings"):
            mode = _wandb_mode()
        for attempt in dict.fromkeys([mode, "offline"]):
            with self._surviving(f"start {attempt}"):
                self._run, self._mode = _start_wandb(attempt, options), attempt
                break
        super().__init__(save_dir=folder, experiment=self._run)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if self._run is not None:
            with self._surviving("log"):
                super().log_metrics({**metrics} if step is None else {"step": step, **metrics})

    def close(self, results: Mapping[str, Any]) -> None:
        if (run := self._run) is None:
            return
        summary = _summary(results, count_parameters(self._folder.path))
        if results["status"] == "interrupted" and self._folder.prune_request.exists():
            summary["status"] = "pruned"
        with self._surviving("finish"):
            if tables := _tables(results, self._sends_texts) | _plots(self._folder):
                run.log({"step": results["steps"], **tables})
            run.summary.update(summary)
            run.finish(exit_code=0 if summary["status"] in ("finished", "pruned") else 1)
        if self._run is not None and (teacher := results.get("distillation", {}).get("teacher")):
            with self._surviving("log the teacher"):
                self._log_teacher(teacher, results["objective_metric"]["split"])

    def _log_teacher(self, teacher: Mapping[str, Any], split: str) -> None:
        """Once for each group, as a copy of its folder: it may have been trained for another group."""
        folder, place = RunFolder(Path(teacher["name"])), ("entity", "project", "group")
        config = folder.read_config() if folder.exists() else {"model.name": teacher["name"]}
        own = config.get("logger", {})
        if own.get("name") == "wandb" and all(own.get(key) == self._shared[key] for key in place):
            return
        identity = [*map(self._shared.get, place), teacher["name"], teacher["metrics"]]
        run_id = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
        try:  # Of a sweep's jobs, which share this folder, the first to finish does it.
            (self._shared["dir"] / "wandb" / f"teacher-{run_id}").touch(exist_ok=False)
        except FileExistsError:
            return
        options = {"id": run_id, "name": f"teacher {folder.path.name}", "job_type": "teacher"}
        config = logged_config(without_secrets(config | {"logger": {}}))
        run = _start_wandb(self._mode, self._shared | options | {"config": config})
        for row in () if run.resumed else _curve(folder):
            run.log(row)
        scored = {
            "status": "finished",
            "objective": teacher["objective"],
            "metrics": {split: teacher["metrics"]},
        }
        yardstick = {"retained": 1.0, "speedup": 1.0, "flop_speedup": 1.0}
        run.summary.update(_summary(scored, teacher.get("parameters")) | yardstick)
        run.finish()

    @contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("W&B failed to %s (%s). metrics.csv has all the numbers.", action, error)
            self._run = None
            _abandon_wandb()


def logged_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted keys, without those that do not apply."""
    flat = flatten(config)
    if name := flat.get("model.name"):  # A preset's name would stand for whatever weights replaced its own.
        origin = flat.get("model.pretrained") or flat.get("model.config")
        if (label := model_label(name, flat.get("model.base"), origin)) != name:
            flat |= {"model.name": label, "model.base": None}
    return {key: value for key, value in flat.items() if value is not None}


def _summary(results: Mapping[str, Any], parameters: int | None) -> dict[str, Any]:
    def scores(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}{split}/{name}": one for split, own in metrics.items() for name, one in own.items()}

    summary = {key: results.get(key) for key in ("status", "steps", "objective", "peak_memory_mb")}
    summary |= scores(results.get("metrics", {})) | results.get("throughput", {}) | {"parameters": parameters}
    for name, metrics in results.get("baselines", {}).items():
        summary |= scores(metrics, f"baselines/{name}/")
    if teacher := (distillation := results.get("distillation", {})).get("teacher"):
        summary |= {f"teacher_{key}": teacher.get(key) for key in ("objective", "parameters")}
        summary |= {key: distillation.get(key) for key in ("retained", "speedup", "flop_speedup")}
    summary |= {f"compression/{key}": results.get("compression", {}).get(key) for key in _COMPRESSION_KEYS}
    return {key: value for key, value in summary.items() if value is not None}


def _curve(run: RunFolder) -> Iterator[dict[str, float]]:
    """The numbers in each row of its metrics.csv, where a callback may have put text too."""
    with suppress(OSError), run.metrics_file.open(encoding="utf-8", errors="replace", newline="") as file:
        for row in csv.DictReader(file):
            numbers = {}
            for name, text in row.items():
                with suppress(TypeError, ValueError):
                    numbers[name] = int(text) if name == "step" else float(text)
            yield numbers


def _tables(results: Mapping[str, Any], with_texts: bool) -> dict[str, Any]:
    """For each split: the scores by class and by confidence, and perhaps the most confident mistakes."""
    import wandb

    records = {"compression/candidates": results.get("compression", {}).get("candidates")}
    for split, classes in results.get("classes", {}).items():
        records[f"{split}/classes"] = [
            {"class": name, **{key: scores[key] for key in ("examples", "precision", "recall", "f1")}}
            for name, scores in classes.items()
        ]
    for split, coverage in results.get("coverage", {}).items():
        records[f"{split}/coverage"] = coverage
    for split, mistakes in results.get("mistakes", {}).items() if with_texts else ():
        records[f"{split}/mistakes"] = [  # W&B wants one type in a column, and ids may have several.
            {key: value if key == "confidence" else spelled(value) for key, value in line.items()}
            for line in mistakes
        ]
    return {
        name: wandb.Table(list(rows[0]), [[row.get(key) for key in rows[0]] for row in rows])
        for name, rows in records.items()
        if rows
    }


def _plots(run: RunFolder) -> dict[str, Any]:
    import wandb

    file = next(
        filter(Path.is_file, (run.path / name for name in ("compression.png", "sep_layers.png"))), None
    )
    return {"compression/plot": wandb.Image(str(file))} if file else {}


def _run_id(run: RunFolder) -> str:
    file, given = run.path / "wandb" / "run-id", os.environ.get("WANDB_RUN_ID")
    if not file.is_file():
        atomic.write_text(file, given or secrets.token_hex(6))
    kept = file.read_text(encoding="utf-8").strip()
    if given and given != kept:
        log.warning("This run continues its W&B run %s, in place of WANDB_RUN_ID=%s.", kept, given)
    return kept


def _start_wandb(mode: str, options: Mapping[str, Any]) -> Any:
    import wandb

    chosen: Any = {
        key: float(os.environ.get(f"WANDB_{key.upper()}", wait)) for key, wait in _WAIT_SECONDS.items()
    }
    if any(masked(argument) != argument for argument in sys.argv):
        chosen["x_disable_meta"] = True  # That record has the command line.
    quiet = wandb.Settings(silent=True, console="off", finish_timeout_raises=True, **chosen)
    # Offline too, `resume` is recorded, so that a sync adds each part to the one before.
    run = wandb.init(mode=mode, resume="allow", reinit="create_new", settings=quiet, **options)  # type: ignore[arg-type]
    # W&B's own step counter drops rows that go back, as those after a resume from a checkpoint do.
    run.define_metric("*", step_metric="step")
    if mode == "online":
        log.info("W&B run: %s", run.url)
    return run


def _abandon_wandb() -> None:
    """W&B's helper process retries for days. It would keep the run's id in use and block Python's exit."""
    import psutil

    with suppress(Exception, SystemExit):  # W&B passes the helper's exit status on.
        import wandb

        if wandb.run is not None:  # The calling program's own run needs that process.
            return
        for child in psutil.Process().children():
            if child.name() == "wandb-core":
                child.kill()
        wandb.teardown()


def _wandb_mode() -> str:
    """W&B's own setting, as `wandb offline` or WANDB_MODE leave it, but offline without a login."""
    import wandb

    mode = wandb.setup().settings.mode
    if mode != "online" or wandb.login(prompt=False, verify=False):
        return mode
    if os.environ.get("WANDB_MODE"):
        log.warning("W&B has no login, so this run is kept offline. Run `wandb login`.")
    return "offline"
