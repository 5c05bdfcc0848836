"""`bertlab.train`, `bertlab.evaluate` and `bertlab.compress`: the commands, called from Python."""

import hashlib
import json
import os
import re
import signal
from collections.abc import Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bertlab.commands import compress as compressing
from bertlab.compose.application import RECIPES
from bertlab.compose.hydra_settings import is_sweep
from bertlab.compose.request import Request
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import Supplied, as_list, validate
from bertlab.config.settings import TrainSettings
from bertlab.errors import Interrupted, UserError
from bertlab.runs import atomic, logs
from bertlab.runs.folder import OUTPUTS, RunFolder
from bertlab.runs.trust import OBJECT, TARGET

_PLAIN = (str, int, float, os.PathLike, type(None))
_PARTS = ("callbacks.", "distill.losses.", "optim", "logger", "trainer.")  # What may be given as an object.


@dataclass(frozen=True)
class Run:
    """A finished run. It can be given wherever a path can."""

    path: Path

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def results(self) -> dict[str, Any]:
        """The content of its results.json."""
        return RunFolder(self.path).read_results()

    @property
    def metrics(self) -> dict[str, dict[str, float | None]]:
        """By split, then by name."""
        return self.results["metrics"]

    def load(self, **options: Any) -> Any:
        """The model that it trained, scored or chose, as from `bertlab.load`."""
        from bertlab.inference.predictor import load

        run = RunFolder(self.path)
        return load(run.read_config()["checkpoint"] if run.command() == "eval" else self.path, **options)


def train(*overrides: str, **keys: Any) -> Run:
    """Fine-tune or distil, with the keys of `bertlab train` as typed there or as keywords.

    A string for a group picks its option, and a dict sets keys inside it. A split may be a DataFrame, a
    `datasets.Dataset` or a list of dicts. `callbacks`, `logger` and `trainer` take Lightning's objects, and
    `optim` a function from parameter groups to an optimizer. `config_dir` is the command's `--config-dir`.
    """
    return _run("train", overrides, keys)


def evaluate(*overrides: str, **keys: Any) -> Run:
    """Score a model, with the keys of `bertlab eval` in any form that `train` takes."""
    return _run("eval", overrides, keys)


def compress(*overrides: str, **keys: Any) -> Run:
    """Find the fastest model that keeps the score, with the keys of `bertlab compress`."""
    return _run("compress", overrides, keys)


def _run(name: str, overrides: tuple[str, ...], keys: dict[str, Any]) -> Run:
    command = import_module(f"bertlab.commands.{name}").COMMAND
    folders = tuple(Path(folder).absolute() for folder in as_list(keys.pop("config_dir", None)))
    request = Request(name, command.schema, config_dirs=folders)
    objects: dict[str, Supplied] = {}
    options, values = _options_and_values(keys, request.groups)
    keywords = dict(pair for key, value in values.items() for pair in _dotted(key, value, objects))
    with logs.shown_for_a_call():
        request = replace(request, arguments=(*map(str, overrides), *options), keywords=keywords)
        if is_sweep(request):
            raise UserError("A call makes one run, and hydra.mode asks for a sweep. Add 'hydra.mode=RUN'.")
        config = command.config(request)
        settings = validate(command.schema, _with_objects(config, objects))
        with _torch_state_restored():
            from bertlab.training.runtime.world import launch
            from bertlab.workflows import evaluate as evaluating
            from bertlab.workflows import train as training

            workflows = {
                "train": training.train,
                "eval": evaluating.evaluate,
                "compress": compressing.workflow,
            }
            workflow: Any = workflows[name]
            try:
                with launch(settings, starts_processes=False) as world:
                    return Run(workflow(settings, world).path)
            except Interrupted as interruption:  # The run is saved. What follows is the program's own affair.
                if interruption.signal_number != signal.SIGINT:
                    signal.raise_signal(interruption.signal_number)
                raise KeyboardInterrupt from None


def _options_and_values(
    keys: Mapping[str, Any], groups: Mapping[str, list[str]]
) -> tuple[list[str], dict[str, Any]]:
    """The keywords that pick a group's option, as `GROUP=OPTION`, and those that set keys."""
    options, values = [], {}
    for key, value in keys.items():
        if key == "logger" and not value:  # As Lightning's Trainer takes it.
            options.append("logger=none")
        elif key in groups and isinstance(value, str):
            options.append(f"{key}={value}")
        elif key in RECIPES and isinstance(value, list | tuple):
            options.append(f"{key}=[{','.join(value)}]")
        elif key == "callbacks" and not isinstance(value, Mapping | str):
            values[key] = {f"{type(one).__name__}_{number}": one for number, one in enumerate(as_list(value))}
        elif isinstance(value, Mapping) and value.get("name") in groups.get(key, ()):
            options.append(f"{key}={value['name']}")
            values[key] = {name: one for name, one in value.items() if name != "name"}
        elif value is not None or key not in groups:
            values[key] = value
    return options, values


def _dotted(key: str, value: Any, objects: dict[str, Supplied]) -> Iterator[tuple[str, Any]]:
    """Each key within `value`, as plain data. Tables become files, and objects names in `objects`."""
    places = count()

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
            return value.tolist()
        if isinstance(value, Mapping):
            return {str(name): plain(one) for name, one in value.items()}
        if isinstance(value, MutableSequence | tuple) and key != "logger":  # Loggers stand in as one object.
            return [plain(one) for one in value]
        if isinstance(value, _PLAIN):
            return os.fspath(value) if isinstance(value, os.PathLike) else value
        if not key.startswith(_PARTS) or key.endswith(TARGET):
            raise UserError(f"{key} cannot be a {type(value).__name__}.")
        supplied = Supplied.of(value, f"{key}[{next(places)}]")
        objects[supplied] = supplied
        return {OBJECT: str(supplied)}

    is_path = all(isinstance(one, _PLAIN) for one in as_list(value))
    if key in keys_with(TrainSettings, Role.DATA) and not is_path:
        value = _as_file(key, value)
    if not isinstance(value, Mapping):
        value = plain(value)
    # A mapping of labels goes whole if one has a space or a dot, which would not do in a key.
    if not isinstance(value, Mapping) or (
        key.startswith("task.") and re.search(r"\W", "".join(map(str, value)))
    ):
        yield key, plain(value)
        return
    for name, inner in value.items():
        yield from _dotted(f"{key}.{name}", inner, objects)


def _with_objects(node: Any, objects: Mapping[str, Supplied]) -> Any:
    if isinstance(node, list):
        return [_with_objects(one, objects) for one in node]
    if not isinstance(node, Mapping):
        return node
    return {k: objects.get(v, v) if k == OBJECT else _with_objects(v, objects) for k, v in node.items()}


def _as_file(key: str, table: Any) -> Path:
    """Named after its content, so that the run can be resumed, repeated and evaluated like any other."""
    tables = (OUTPUTS / "tables").absolute()
    tables.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=tables) as folder:
        file = Path(folder, "table.jsonl")
        if hasattr(table, "features") and hasattr(table, "with_format"):  # Parquet keeps its class names.
            table.with_format(None).to_parquet(file := file.with_suffix(".parquet"))
        elif hasattr(table, "iloc") and hasattr(table, "columns"):
            for name in table.columns[table.columns.duplicated()]:
                raise UserError(f"{key} has several columns that are named {name}. Rename or drop them.")
            table.to_json(file, orient="records", lines=True, double_precision=15, date_format="iso")
        elif isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
            atomic.write_lines(file, (json.dumps(dict(row), default=_as_json) for row in table))
        else:
            raise UserError(f"{key} should be a path, a DataFrame, a datasets.Dataset or a list of dicts.")
        with file.open("rb") as content:
            digest = hashlib.file_digest(content, "sha256").hexdigest()[:16]
        with atomic.atomic_path(kept := tables / f"{digest}{file.suffix}") as aside:
            file.rename(aside)
    return kept


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextmanager
def _torch_state_restored() -> Iterator[None]:
    """Training seeds PyTorch's generators, and Lightning's Trainer may set these two flags."""
    import torch

    benchmark, mode = torch.backends.cudnn.benchmark, torch.get_deterministic_debug_mode()
    with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            torch.backends.cudnn.benchmark = benchmark
            if torch.get_deterministic_debug_mode() != mode:
                torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
