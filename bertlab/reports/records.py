"""Find run folders, and read what a comparison needs from them."""

import csv
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import flatten
from bertlab.config.settings import TrainSettings, model_label
from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder

Setting = str | int | float | bool | None

# For results from before a task stated its own.
_EARLIER_HEADLINE_METRICS = (
    *("accuracy", "f1", "macro_f1", "matthews", "pearson", "spearman"),
    *("exact_match", "perplexity", "wer", "map", "mrr", "ndcg_at_10"),
)


class RankingMetric(NamedTuple):
    """The metric by which runs are ranked. `positive` is the class that a binary F1 scores."""

    split: str
    name: str
    maximize: bool
    positive: str | None = None

    @property
    def key(self) -> str:
        return f"{self.split}/{self.name}"


class Fold(NamedTuple):
    """A run's place in a cross-validation."""

    number: int
    of: int
    digest: str = ""  # Shared by all folds that were cut from the same examples in the same way.


@dataclass(frozen=True)
class RunRecord:
    name: str
    folder: RunFolder
    settings: dict[str, Setting]
    status: str = "unfinished"
    objective: RankingMetric | None = None
    # Scores under SPLIT/METRIC, speed and memory under plain names. Only finite numbers are kept.
    measures: dict[str, float] = field(default_factory=dict)
    headline_metrics: Sequence[str] = ()
    examples: dict[str, int] = field(default_factory=dict)
    data_hashes: dict[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    fold: Fold | None = None  # It then stands for `data.fold`, which is not among the settings.
    teacher: "RunRecord | None" = None  # As this run scored it, and with this run's folder.

    @property
    def task(self) -> str:
        return str(self.settings["task.name"])

    @property
    def model(self) -> str:
        get = self.settings.get
        if get("command") == "compress":  # Its `model` is only an encoder to try.
            return f"{get('checkpoint')}, compressed"
        name = model_label(
            get("model.name"), get("model.base"), get("model.pretrained") or get("model.config")
        )
        return str(name or get("checkpoint") or "unnamed model")

    @property
    def is_benchmark(self) -> bool:
        return self.settings["command"] == "benchmark"

    @property
    def score(self) -> float | None:
        """The objective's value, once the run has finished: a partial one is not ranked."""
        return self.measures.get(self.objective.key) if self.objective and self.status == "finished" else None

    def scored_on(self, split: str) -> tuple[int, str]:
        """What tells one set of examples from another: its size and its hash. Folds count as one set."""
        if self.fold:
            return 0, self.fold.digest
        return self.examples.get(split, 0), self.data_hashes.get(split, "")

    @property
    def draw(self) -> tuple[Setting, Setting, Fold | None]:
        """All that chance decides of it."""
        return self.settings.get("seed"), self.settings.get("data.seed"), self.fold

    @property
    def model_location(self) -> str:
        is_own = self.settings["command"] == "compress"  # Its checkpoint is the original.
        return str(self.folder.path if is_own else self.settings.get("checkpoint") or self.folder.path)

    def file_name(self, split: str) -> str | None:
        """Of the split's own file, if it has just one."""
        given = self.settings.get(f"data.{split}")
        return Path(given).name if isinstance(given, str) and not given.startswith("[") else None

    def read_predictions(self, split: str) -> list[dict[str, Any]]:
        """Only the first keeps each class's probability, to name the classes. All would not fit in memory."""
        with self.folder.predictions_file(split).open("rb") as file:
            return [json.loads(line) | ({"scores": None} if index else {}) for index, line in enumerate(file)]

    def curve_names(self) -> list[str]:
        try:
            with self.folder.metrics_file.open(encoding="utf-8", errors="replace", newline="") as file:
                return next(csv.reader(file), [])
        except (OSError, csv.Error):
            return []

    def read_curve(self, key: str) -> list[tuple[float, float]]:
        """One column of metrics.csv by step. A killed run can leave the file absent or cut short."""
        try:
            with self.folder.metrics_file.open(encoding="utf-8", errors="replace", newline="") as file:
                points = [(_number(row.get("step")), _number(row.get(key))) for row in csv.DictReader(file)]
        except (OSError, csv.Error):
            return []
        return [(step, value) for step, value in points if step is not None and value is not None]


def find_runs(folders: Sequence[Path]) -> tuple[list[RunRecord], dict[str, str]]:
    """The runs in or under `folders`, and by name the reason for each one that could not be read."""
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder. Set runs= to a run, a sweep or a folder of them.")
    roots = [Path(os.path.normpath(folder.absolute())) for folder in folders]
    parents = [root.parent if _looks_like_run(root) else root for root in roots]
    base = os.path.commonpath(parents) if parents else ""
    runs, skipped = [], {}
    seen: set[Path] = set()
    pending = roots[::-1]
    while pending:
        path = pending.pop()
        if (real := path.resolve()) in seen:  # Links and overlapping folders must not count a run twice.
            continue
        seen.add(real)
        name = path.relative_to(base).as_posix()
        try:
            if _looks_like_run(path):
                runs.append(_read_run(name, RunFolder(path)))
                continue
        except (UserError, OSError) as error:
            skipped[name] = " ".join(str(error).replace(f"{path}{os.sep}", "").split())
        try:  # A stray config.yaml or results.json must not hide the runs below it.
            pending += sorted(_subfolders(path), reverse=True)
        except OSError as error:
            skipped[name] = f"Cannot list it: {error.strerror}."
    if not runs:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in skipped.items())
        places = ", ".join(map(str, folders))
        raise UserError(f"Found no runs in {places}. Set runs= to the out= of a run or a sweep.{reasons}")
    return runs, skipped


def with_evaluations(runs: Sequence[RunRecord]) -> list[RunRecord]:
    """Each evaluation of a run gives way to that run, which has the settings, and adds its test scores.

    On another dev set than the run's own, it stands beside the run, with those settings.
    """
    merged = {run.folder.path.resolve(): run for run in runs}
    tests: dict[Path, RunRecord] = {}
    for evaluation in runs:
        if not (trained := evaluated_run(evaluation)):
            continue
        own, path = evaluation.folder.path.resolve(), trained.folder.path.resolve()
        del merged[own]
        split = evaluation.objective.split if evaluation.objective and evaluation.score is not None else None
        if split == "dev" and evaluation.scored_on(split) != trained.scored_on(split) and not trained.fold:
            settings = trained.settings | {"data.dev": evaluation.settings.get("data.dev")}
            merged[own] = replace(evaluation, folder=trained.folder, settings=settings)
            continue
        trained = merged.setdefault(path, trained)
        if split == "test":
            if (other := tests.setdefault(path, evaluation)).scored_on(split) != evaluation.scored_on(split):
                raise UserError(
                    f"{other.name} and {evaluation.name} scored {trained.name} on different test data. List "
                    "only the evaluations on one of them."
                )
            merged[path] = replace(
                trained,
                measures=trained.measures | {k: v for k, v in evaluation.measures.items() if "/" in k},
                examples=trained.examples | evaluation.examples,
                data_hashes=trained.data_hashes | evaluation.data_hashes,
                settings=trained.settings | {"data.test": evaluation.settings.get("data.test")},
            )
    return list(merged.values())


def evaluated_run(evaluation: RunRecord) -> RunRecord | None:
    """The run whose final model an evaluation scored on that run's task, if it is still there."""
    path = Path(evaluation.model_location)
    folder = RunFolder(path.parent if path.name == "model" else path)
    with suppress(UserError, OSError):
        if evaluation.settings["command"] == "eval" and folder.exists():
            run = _read_run(folder.path.name, folder)
            return run if run.task == evaluation.task and run.settings["command"] != "eval" else None
    return None


def _looks_like_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.exists() or folder.results_file.is_file()


def _subfolders(path: Path) -> Iterator[Path]:
    # Teachers are a sweep's inputs, not its results; hidden folders hold tools' own config files.
    for child in path.iterdir():
        if child.name != "teachers" and not child.name.startswith(".") and child.is_dir():
            yield child


def _read_run(name: str, folder: RunFolder) -> RunRecord:
    config, bookkeeping = folder.read_config(), ("logger", *keys_with(TrainSettings, Role.FOLDER))
    flat = flatten({key: value for key, value in config.items() if key not in bookkeeping})
    settings = {key: _as_setting(value) for key, value in flat.items()}
    if "task.name" not in settings:
        raise UserError(f"{folder.config_file} names no task, so this is not a bertlab run.")
    settings["command"] = folder.command() or "train"
    if not folder.results_file.is_file():
        return _as_fold(RunRecord(name, folder, settings), {})
    results = folder.read_results()
    try:
        if benchmark := results.get("benchmark"):
            results = _ranked_by_speed(results, benchmark["mode"])
        objective = _objective(results)
        notes = [results.get("error"), *(results.get("warnings") or [])]
        hashes = (results.get("environment") or {}).get("data") or {}
        run = RunRecord(
            name,
            folder,
            settings,
            status=str(results["status"]),
            objective=objective,
            measures=_measures(results, objective),
            headline_metrics=tuple(results.get("headline_metrics", _EARLIER_HEADLINE_METRICS)),
            examples={split: int(count) for split, count in (results.get("examples") or {}).items()},
            data_hashes={split: str(digest) for split, digest in hashes.items()},
            notes=tuple(str(note) for note in notes if note),
        )
        run = _as_fold(run, (results.get("inputs") or {}).get("dev") or {})
        if objective and (teacher := (results.get("distillation") or {}).get("teacher")):
            run = replace(run, teacher=_teacher_of(run, teacher, objective.split))
        return run
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder.results_file} is not laid out as a run's results ({error!r}).") from error


def _teacher_of(student: RunRecord, teacher: Mapping[str, Any], split: str) -> RunRecord:
    location = str(teacher.get("name"))
    measures = _measures({"metrics": {split: teacher.get("metrics") or {}}}, None)
    measures |= {"parameters": count} if (count := _number(teacher.get("parameters"))) else {}
    settings = student.settings | {"checkpoint": location}
    return replace(student, name=location, settings=settings, measures=measures)


def _as_fold(run: RunRecord, dev: Mapping[str, Any]) -> RunRecord:
    """Folds are ranked on dev even if a holdout chose the weights, since only dev has each example once."""
    settings = dict(run.settings)
    number, count = settings.pop("data.fold", None), settings.get("data.folds")
    is_scored_elsewhere = run.is_benchmark or (run.score is not None and "folds_as" not in dev)
    if not (isinstance(number, int) and isinstance(count, int)) or is_scored_elsewhere:
        return run
    objective = run.objective._replace(split="dev") if run.objective else None
    fold = Fold(number, count, str(dev.get("folds_as", "")))
    return replace(run, settings=settings, objective=objective, fold=fold)


def by_fold(runs: Sequence[RunRecord]) -> list[list[RunRecord]]:
    """The runs of each fold, in the folds' order. Runs without folds are all one."""
    numbers = [run.fold.number if run.fold else 0 for run in runs]
    return [
        [run for run, own in zip(runs, numbers, strict=True) if own == number]
        for number in sorted(set(numbers))
    ]


def _as_setting(value: Any) -> Setting:
    """Lists, dates and infinities become text, which can be hashed and written as JSON."""
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)


def _ranked_by_speed(results: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """The score after a few steps says nothing, and nor does which examples it is of."""
    throughput = dict(results["throughput"])
    return {
        **results,
        "objective": throughput.pop("examples_per_second"),
        "objective_metric": {"split": mode, "name": "examples_per_second", "maximize": True},
        "throughput": throughput,
        "examples": {},
        "environment": {},
    }


def _objective(results: Mapping[str, Any]) -> RankingMetric | None:
    if not (metric := results.get("objective_metric")):
        return None
    positive = None if metric.get("positive") is None else str(metric["positive"])
    return RankingMetric(str(metric["split"]), str(metric["name"]), bool(metric["maximize"]), positive)


def _measures(results: Mapping[str, Any], objective: RankingMetric | None) -> dict[str, float]:
    distillation, benchmark = results.get("distillation") or {}, results.get("benchmark") or {}
    scored = {f"baselines/{name}/": own for name, own in (results.get("baselines") or {}).items()}
    values = {
        **{
            f"{prefix}{split}/{name}": value
            for prefix, own in {"": results.get("metrics") or {}, **scored}.items()
            for split, metrics in own.items()
            for name, value in metrics.items()
        },
        **{
            f"probe/{task}/{probe['metric']}": probe["scores"][-1]["score"]
            for task, probe in (results.get("probes") or {}).items()
            if probe["scores"]
        },
        **(results.get("throughput") or {}),
        **{f"step_seconds_{name}": value for name, value in (benchmark.get("step_seconds") or {}).items()},
        "utilisation": benchmark.get("utilisation"),
        "peak_memory_mb": results.get("peak_memory_mb"),
        "flop_speedup": distillation.get("flop_speedup"),
        "speedup": distillation.get("speedup"),
        "retained": distillation.get("retained"),
        "teacher_objective": (distillation.get("teacher") or {}).get("objective"),
    }
    if objective and results.get("objective") is not None:
        values[objective.key] = results["objective"]
    return {key: number for key, value in values.items() if (number := _number(value)) is not None}


def _number(value: Any) -> float | None:
    try:
        return number if math.isfinite(number := float(value)) else None
    except (TypeError, ValueError):
        return None


def differing_settings(runs: Sequence[RunRecord]) -> dict[str, str]:
    """The config keys that differ, the seed aside, by the label to show them under.

    A group chosen by name shows as `model` for `model.name`, without the keys that only repeat that choice.
    """
    # An evaluation has no learning rate, which does not make it a run with a different one.
    keys_of_command: dict[Setting, set[str]] = defaultdict(set)
    for run in runs:
        keys_of_command[run.settings["command"]].update(run.settings)

    # Equal content makes a path no setting, and other training data brings other classes along.
    idle = ["seed"]
    for split in ("train", "dev", "test"):
        digests = {run.data_hashes.get(split) for run in runs}
        idle += [f"data.{split}"] * (len(digests) == 1 and None not in digests)
    if len({run.data_hashes.get("train") or run.model_location for run in runs}) > 1:
        idle.append("task.labels")

    labels = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        concerned = [run.settings for run in runs if key in keys_of_command[run.settings["command"]]]
        if key in idle or len({settings.get(key) for settings in concerned}) == 1:
            continue
        group = key.partition(".")[0]
        name = f"{group}.name"
        if key == name:
            labels[group] = key
        elif not all(_follows_from_model(settings, key) for settings in concerned):
            labels[key] = key
    return labels


def _follows_from_model(settings: dict[str, Setting], key: str) -> bool:
    is_usual_start = key == "model.pretrained" and settings.get(key) == settings.get("model.base")
    return is_usual_start or key in ("model.base", "model.default_lr")
