"""A teacher: trained once and shared, loaded, checked against its student, and scored."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import isfunction
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from bertlab.config.roles import NOT_LEARNT, Role, keys_with, without_added
from bertlab.config.schema import flatten, is_within, put
from bertlab.config.settings import DistillSettings, LoggerSettings, ModelSettings, TrainSettings
from bertlab.data.holdout import Split
from bertlab.distill.agreement import AGREEMENT
from bertlab.errors import UserError
from bertlab.interop.load import open_model, with_converted_weights
from bertlab.models.io.load import build_network, longest_input, trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Network
from bertlab.runs.folder import RunFolder
from bertlab.runs.trust import OBJECT
from bertlab.tasks.base import TextTask, input_encoder
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.world import World
from bertlab.training.setup import NamedSplit

log = logging.getLogger(__name__)

Train = Callable[[TrainSettings, World], RunFolder]


def shared_teacher(student: TrainSettings, splits: Splits, folder: Path, world: World, train: Train) -> str:
    """The finished run of this student's teacher, trained now unless another run has done or is doing it."""
    if isfunction(getattr(student.optim.own_part.get(OBJECT), "value", None)):
        raise UserError(
            "A shared teacher is known by its settings, and a function as optim hides its own. Give a "
            "class or a functools.partial, or distill.teacher=RUN."
        )
    settings = _teacher_settings(student)
    code = splits.task.foreign_source()
    # Format 1 named a teacher after its student's layout too, and not after the code of a user's own task.
    key, run = _named(settings, splits, folder, code=[])
    if (code and not student.resume) or not world.on_first(run.exists):
        settings = settings.but(task=splits.task.without_layout().as_node())
        key, run = _named(settings, splits, folder, code)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{key}.lock")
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
            train(settings.but(out=str(run.path), resume=str(run.path) if is_begun else None), world)
            world.exchange(None)  # The first process has now written the results.
    finally:
        lock.release()
    return str(run.path)


def _named(settings: TrainSettings, splits: Splits, folder: Path, code: list[str]) -> tuple[str, RunFolder]:
    idle = keys_with(TrainSettings, NOT_LEARNT | Role.READING | Role.DATA)
    learnt: dict[str, Any] = {}
    for key, value in without_added(TrainSettings, flatten(settings.model_dump(mode="json"))).items():
        if not is_within(key, (*idle, "distill", "task")):
            put(learnt, key, value)
    described = [
        learnt | {"task": settings.task},
        splits.digests(),
        _weights_stamp(settings),
        *code,
    ]
    key = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:12]
    return key, RunFolder(folder / f"{settings.task['name']}_{Path(settings.model.label).name}_{key}")


@dataclass(frozen=True)
class Teacher:
    location: str
    stored: StoredModel
    network: Network
    tokenizer: Any
    task: TextTask

    @classmethod
    def load(cls, location: str, task: TextTask, student_tokenizer: Any, max_length: int | None) -> Self:
        stored = open_model(location)
        if stored.decomposition is not None:
            raise UserError(f"The teacher {location} is itself decomposed. Give one with full attention.")
        if other := task.head.other_task_of(stored):
            log.warning("The teacher was tuned on %s, and this task is %s.", other, task.name)
        tokenizer = stored.tokenizer()
        if tokenizer.get_vocab() != student_tokenizer.get_vocab():
            raise UserError(
                f"The teacher {location} has another vocabulary ({len(tokenizer):,} tokens) than the student "
                f"({len(student_tokenizer):,}), and both read the same token ids. "
                "Choose a model with its tokenizer."
            )
        if (limit := longest_input(stored.config)) and max_length and max_length > limit:
            raise UserError(f"The teacher takes at most {limit} tokens. Use data.max_length={limit}.")
        network = build_network(trained_model(stored, task.head), tokenizer, task.head_kind)
        return cls(location, stored, network, tokenizer, task)

    def assess(self, splits: Splits, settings: TrainSettings, evaluator: Evaluator) -> dict[str, Any]:
        """Its score and cost with ordinary inputs, on the split that will select the student."""
        encoder = input_encoder(self.task, self.tokenizer, self.stored.config, settings.data.max_length)
        split, objective = (
            splits.load(splits.validation_name, encoder, quietly=True),
            self.task.objective.name,
        )
        metrics: Mapping[str, float | None]
        if splits.is_labelled(split.name):
            metrics = (
                self._recorded_metrics(split, encoder.max_length)
                or evaluator.score(self.network, split.rows, split.name).metrics
            )
        else:
            metrics, objective = {AGREEMENT: 1.0}, AGREEMENT
        return {
            "name": self.location,
            "objective": metrics[objective],
            "metrics": metrics,
            "flops_per_example": self.network.flops(split.rows.segment_lengths) / split.rows.example_count,
        }

    def predictions(self, split: NamedSplit, evaluator: Evaluator) -> list[Any]:
        """Only the first process gets them."""
        return [
            line["prediction"] for line in evaluator.score(self.network, split.rows, split.name).predictions
        ]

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
        same_task = recipe.max_length == max_length and recipe.task in [one.as_node() for one in tasks]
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
        data=student.data.but(test=None),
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
