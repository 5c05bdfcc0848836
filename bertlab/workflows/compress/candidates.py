"""Making a candidate's export, by the steps of `bertlab train` and `bertlab export`."""

import logging
import shlex
import shutil
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertlab.config.schema import put, validate
from bertlab.config.settings import CompressSettings, InputSettings, TrainSettings
from bertlab.errors import RunError
from bertlab.inference.export import export
from bertlab.inference.gate import Gate
from bertlab.interop.load import open_model
from bertlab.interop.onnx.manifest import Manifest
from bertlab.reports.model_card import write_export_card
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.sequence.base import LabelledTask
from bertlab.tasks.setup import stored_input_encoder
from bertlab.training.runtime.world import World
from bertlab.workflows.compress.original import Original
from bertlab.workflows.train import train

log = logging.getLogger(__name__)

ORIGINAL, INT8 = "original", "int8"
_DATA_OF_EXPORT = {*InputSettings.model_fields, "train", "dev", "label", "corpus", "limit"} - {"max_length"}


@dataclass(frozen=True)
class Candidates:
    """Each method that makes one returns the commands that would make it again, in the user's directory."""

    original: Original
    settings: CompressSettings
    run: RunFolder
    world: World
    shared: Mapping[str, Any]  # The config that the students' keys change.

    def export_of(self, name: str) -> Path:
        return self.run.candidate(name).export

    def model_of(self, name: str) -> str:
        return self.original.location if name in (ORIGINAL, INT8) else str(self.run.candidate(name).path)

    def in_float(self) -> str:
        self._export(ORIGINAL)
        return _command("export", {"checkpoint": self.original.location, "out": f"{ORIGINAL}-export"})

    def in_int8(self) -> str:
        original, keep = self.original, self.settings.keep
        self._quantise(INT8, self.export_of(ORIGINAL), keep)
        data = self.settings.data.model_dump(include=_DATA_OF_EXPORT, exclude_none=True)
        if "train" not in data and original.stored.recipe is None:  # `export` knows a task only from a run.
            data["train"] = original.splits().files("train")
        keys = {"checkpoint": original.location, "int8": True, "keep": keep}
        return _command(
            "export", keys | {f"data.{key}": data[key] for key in data} | {"out": f"{INT8}-export"}
        )

    def student(self, name: str, keys: Mapping[str, Any]) -> str:
        run, shared, config = (
            self.run.candidate(name),
            self.run.candidate("shared"),
            deepcopy(dict(self.shared)),
        )
        shared.write_config(self.shared, "train")
        for key, value in keys.items():
            put(config, key, value)
        config["resume" if run.request_file.exists() else "out"] = str(run.path)
        train(validate(TrainSettings, config), self.world)
        atomic.remove(run.checkpoints)  # Three times the model's size, and its run is finished.
        self._export(name)
        # int8 may cost half of what may be lost.
        gate: dict[str, Any] = {"int8": True, "keep": round((1 + self.settings.keep) / 2, 4)}
        try:
            self._quantise(name, run.export, gate["keep"])
        except RunError:
            log.info("%s does not bear int8, so it stays in float.", name)
            gate = {}
        training = _command("train", {**keys, "out": name}, "--config-path", str(shared.path))
        return f"{training} && {_command('export', {'checkpoint': name, **gate, 'out': f'{name}-export'})}"

    def _export(self, name: str) -> None:
        stored = open_model(location := self.model_of(name))
        with atomic.atomic_path(self.export_of(name)) as aside:
            aside.mkdir()
            write_export_card(aside, export(stored, location, aside), Path(stored.location))

    def _quantise(self, name: str, in_float: Path, keep: float) -> None:
        original, stored = self.original, open_model(self.model_of(name))
        task = original.task.for_model(stored)
        if isinstance(task, LabelledTask):  # The gate reads a graph's outputs in their own order.
            task = task.but(labels=[label.removeprefix("LABEL_") for label in stored.labels])
        task = task.calibrated(Calibration.of(stored))
        data = original.data.but(dev_size=self.shared["data"]["dev_size"])
        gate = Gate(data, keep, original.history.seen, unlabelled=original.unlabelled)
        length = None if stored.recipe else data.max_length
        texts = gate.read(task, stored_input_encoder(task, stored, stored.tokenizer(), length))
        with atomic.atomic_path(self.export_of(name)) as aside:
            shutil.copytree(in_float, aside)
            about = gate.quantise(aside, Manifest.read(aside), texts).write(aside)
            write_export_card(aside, about, Path(stored.location))


def _command(name: str, keys: Mapping[str, Any], *flags: str) -> str:
    """As a shell and then Hydra read it."""

    def typed(value: Any) -> str:
        if isinstance(value, list):
            return f"[{','.join(repr(str(one)) for one in value)}]"
        return str(value).lower() if isinstance(value, bool) else str(value)

    return shlex.join(["bertlab", name, *flags, *(f"{key}={typed(value)}" for key, value in keys.items())])
