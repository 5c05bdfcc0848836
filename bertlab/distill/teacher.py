"""A teacher: trained once and shared, loaded, checked against its student, and scored."""

import glob
import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import isfunction
from itertools import product
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from torch import nn

from bertlab.config.migration import migrate_config
from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import differences, flatten, is_within, put
from bertlab.config.settings import DistillSettings, LoggerSettings, ModelSettings, TrainSettings
from bertlab.data.features import Features
from bertlab.data.holdout import Split
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.agreement import AGREEMENT
from bertlab.distill.logits import Memo
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel
from bertlab.interop.load import open_checkpoint, open_model, with_converted_weights
from bertlab.models.io.load import build_network, longest_input, trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Network
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder, read_json
from bertlab.runs.trust import OBJECT, TARGET
from bertlab.tasks.base import TextTask
from bertlab.tasks.registry import create_task
from bertlab.tasks.setup import input_encoder
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.world import World
from bertlab.training.setup import NamedSplit

log = logging.getLogger(__name__)

Train = Callable[[TrainSettings, World], RunFolder]

# The keys that do not decide a teacher's weights. The content of its files stands for those of the data.
_IGNORED = (*keys_with(TrainSettings, NOT_LEARNT | Role.READING | Role.DATA), "distill")
_UNHASHED_IF_NULL = ("data.group", "data.folds", "data.fold", "lora")  # As in the names of stored teachers.
_MOST_ERROR = 0.3  # Of an export's outputs, squared and relative. Its gate allows 0.2, on other rows.


def shared_teacher(
    student: TrainSettings, splits: Splits, rows: NamedSplit, folder: Path, world: World, train: Train
) -> str:
    """The finished run of this student's teacher, trained now unless another run has done or is doing it."""
    if isfunction(getattr(student.optim.own_part.get(OBJECT), "value", None)):
        raise UserError(
            "A shared teacher is known by its settings, and a function as optim hides its own. Give a "
            "class or a functools.partial, or distill.teacher=RUN."
        )
    settings, run = _find_teacher(student, splits, rows, folder, world)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{run.path.name.rpartition('_')[2]}.lock")
    if not world.on_first(lambda: _try_lock(lock)):
        log.info("Waiting for another run, which is training the teacher in %s", run.path)
        while not world.on_first(lambda: _try_lock(lock)):
            world.stop_if_signalled()
            time.sleep(0.5)
    try:
        if world.on_first(run.status) == "finished":
            log.info("Reusing the teacher in %s", run.path)
        else:
            log.info("No distill.teacher is given, so one is fine-tuned first.")
            is_begun = world.on_first(run.exists)
            if is_begun:  # Resuming rewrites config.yaml, which is the first release's only record of it.
                world.on_first(lambda: atomic.write_json(run.request_file, _requested_config(run)))
            train(settings.but(out=str(run.path), resume=str(run.path) if is_begun else None), world)
            world.exchange(None)  # The first process has now written the results.
    finally:
        lock.release()
    return str(run.path)


def _find_teacher(
    student: TrainSettings, splits: Splits, rows: NamedSplit, folder: Path, world: World
) -> tuple[TrainSettings, RunFolder]:
    """The settings and the folder of a stored teacher that serves this student, or else of a new one."""
    own = _teacher_settings(student)
    new = own.but(task=splits.task.without_layout().as_node())
    stem = folder / f"{new.task['name']}_{Path(new.model.label).name}"
    files = [splits.digests(), _weights_stamp(new)]
    inputs = [*files, *splits.task.foreign_source()]
    # The first release left the code of a user's own task out of the checksum, and kept the student's layout.
    accepted = [inputs, files] if student.resume else [inputs]
    stored = world.on_first(lambda: dict(_teachers_of(stem, new.task[TARGET], accepted)))
    # Mixed precision stands in for 32 bits, so a teacher that was trained in those will do.
    precisions = [own.precision, "32-true"] if own.precision.endswith("-mixed") else [own.precision]
    for precision, settings, run in product(precisions, [own, new], stored):
        wanted = settings.but(precision=precision)
        # Most data divides alike under either `data.overlap`, so the rows decide wherever they are known.
        trained_on = world.on_first(partial(_train_digest, run))
        ignored = (*_IGNORED, *(["data.overlap"] if trained_on else []))
        has_settings = not differences(stored[run], wanted.model_dump(mode="json"), ignored)
        if has_settings and trained_on in (None, rows.digest):
            return wanted, run
    return new, RunFolder(Path(f"{stem}_{_checksum(new.model_dump(mode='json'), inputs)}"))


def _teachers_of(
    stem: Path, family: str, accepted: Sequence[Any]
) -> Iterator[tuple[RunFolder, dict[str, Any]]]:
    """The stored teachers that began with any of the `accepted` inputs, with their configs as of today."""
    for file in sorted(stem.parent.glob(f"{glob.escape(stem.name)}_*/config.yaml")):
        config = _requested_config(run := RunFolder(file.parent))
        has_inputs = any(run.path.name.endswith(_checksum(config, inputs)) for inputs in accepted)
        if has_inputs and config["task"][TARGET] == family:  # No other code is imported.
            yield run, migrate_config(config) | {"task": create_task(config["task"]).as_node()}


def _train_digest(run: RunFolder) -> str | None:
    return run.read_results()["environment"]["data"].get("train") if run.status() == "finished" else None


def _requested_config(run: RunFolder) -> dict[str, Any]:
    return read_json(run.request_file) if run.request_file.is_file() else run.read_config()


def _checksum(config: Mapping[str, Any], inputs: Sequence[Any]) -> str:
    """The end of a teacher's name, and its only record of the data, weights and code that it began with.

    It is checked with the teacher's own config, so a key that is added later does not disturb it.
    """
    learnt: dict[str, Any] = {}
    for key, value in flatten(config).items():
        if not is_within(key, (*_IGNORED, "task", *(_UNHASHED_IF_NULL if value is None else ()))):
            put(learnt, key, value)
    described = json.dumps([learnt | {"task": config["task"]}, *inputs], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Teacher:
    location: str
    stored: StoredModel
    network: Network
    encoder: InputEncoder  # Of ordinary inputs, whatever the student's layout.
    task: TextTask

    @classmethod
    def load(cls, location: str, task: TextTask, max_length: int | None) -> Self:
        stored = open_model(location)
        if stored.decomposition is not None:
            raise UserError(f"The teacher {location} is itself decomposed. Give one with full attention.")
        tokenizer = stored.tokenizer()
        if (limit := longest_input(stored.config)) and max_length and max_length > limit:
            raise UserError(f"The teacher takes at most {limit} tokens. Use data.max_length={limit}.")
        network = build_network(trained_model(stored, task.head), tokenizer, task.head_kind)
        return cls(location, stored, network, input_encoder(task, tokenizer, stored.config, max_length), task)

    @cached_property
    def fingerprint(self) -> str:
        return self.network.fingerprint()

    def assess(self, splits: Splits, evaluator: Evaluator) -> dict[str, Any]:
        """Its score and cost, on the split that will select the student."""
        split = splits.load(splits.validation_name, self.encoder, quietly=True)
        objective = self.task.objective.name
        metrics: Mapping[str, float | None]
        if splits.is_labelled(split.name):
            metrics = (
                self._recorded_metrics(split, self.encoder.max_length)
                or evaluator.score(self.network, split.rows, split.name).metrics
            )
        else:
            metrics, objective = {AGREEMENT: 1.0}, AGREEMENT
        return {
            "name": self.location,
            "objective": metrics[objective],
            "metrics": metrics,
            "parameters": self.network.model.num_parameters(),
            "flops_per_example": self.network.flops(split.rows.segment_lengths) / split.rows.example_count,
        }

    def predictions(self, splits: Splits, name: str, evaluator: Evaluator) -> list[Any]:
        """Only the first process gets them."""
        rows = splits.load(name, self.encoder, quietly=True).rows
        return [line["prediction"] for line in evaluator.score(self.network, rows, name).predictions]

    def exported(self, location: str, sample: Features, evaluator: Evaluator) -> tuple[nn.Module, str]:
        """Its export as a network, and the hash of that. Nothing but their outputs links the two."""
        if not isinstance(stored := open_checkpoint(location), ExportedModel):
            raise UserError(
                f"distill.labeller should be an export of the teacher, and {location} is no export."
            )
        network = stored.network(self.task.head, None)
        if stored.tokenizer().backend_tokenizer.get_vocab() == self.stored.tokenizer().get_vocab():
            both: Any = Memo(network, self.task), self.network
            own, exact = (np.concatenate(evaluator.outputs(one, sample), axis=None) for one in both)
            if (
                own.shape == exact.shape
                and np.square(own - exact).sum() <= _MOST_ERROR * np.square(exact).sum()
            ):
                return network, stored.manifest.hash
        raise UserError(
            f"distill.labeller={location} answers unlike the teacher {self.location}. Export that."
        )

    def descends_from(self, model: ModelSettings) -> bool:
        """Whether its weights grew out of those that the user chose. A preset is no such choice."""
        origins = (model.name, self.location, self.stored.recipe and self.stored.recipe.model)
        return model.pretrained is None or model.label in origins

    def _recorded_metrics(self, split: Split, max_length: int) -> dict[str, Any] | None:
        """The teacher's own results, if they are of these very inputs."""
        run, recipe = RunFolder(Path(self.location)), self.stored.recipe
        if recipe is None or run.status() != "finished":
            return None
        results = run.read_results()
        recorded = results["environment"]["data"].get(split.name), results["examples"].get(split.name)
        same_examples = recorded == (split.digest, split.rows.example_count)
        tasks = self.task, self.task.without_layout()
        same_task = recipe.max_length == max_length and any(
            not differences(recipe.task, task.as_node()) for task in tasks
        )
        return results["metrics"][split.name] if same_examples and same_task else None


def _teacher_settings(student: TrainSettings) -> TrainSettings:
    """The student's run without distillation, and with the pretrained model at its full size."""
    model = student.model
    # A narrower student cannot start from its preset's weights, but its teacher can.
    if model.sizes and (origin := model.pretrained or (None if model.config else model.base)):
        model = model.but(pretrained=origin, **dict.fromkeys(model.sizes))
    own_keys = {key: getattr(student, key) for key in TrainSettings.model_fields}
    return TrainSettings.model_construct(**own_keys).but(
        model=model,
        distill=DistillSettings.model_validate(dict.fromkeys(DistillSettings.model_fields)),
        data=student.data.but(test=None, made_up=None),
        checkpoints=student.checkpoints.but(snapshot_every=None),
        logger=LoggerSettings(name="csv"),
        overwrite=False,
        callbacks={},  # They belong to the student's run, and may have state.
        trainer={key: value for key, value in student.trainer.items() if key != "callbacks"},
    )


def _weights_stamp(settings: TrainSettings) -> list[Any]:
    """Tells a local starting model from one that has since been trained anew in the same folder."""
    start = Path(with_converted_weights(settings.model).pretrained or "")
    files = (
        sorted([*start.glob("*.safetensors"), *start.glob("model/*.safetensors")])
        if settings.model.pretrained
        else []
    )
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _try_lock(lock: FileLock) -> bool:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return False
    return True
