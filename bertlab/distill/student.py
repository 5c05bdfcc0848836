"""Setting up a distillation: the student's start, what it learns from, and the comparison."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from bertlab.config.settings import DistillSettings, TrainSettings
from bertlab.data.holdout import Split
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.agreement import AGREEMENT, Agreement
from bertlab.distill.defaults import in_layout_of, resolve, with_queries, without_states
from bertlab.distill.logits import Memo, Translator
from bertlab.distill.loss import Distillation, LossWeights, can_start_from, start_from
from bertlab.distill.own_loss import WeightedLoss, own_losses
from bertlab.distill.pruning import PrunedStart
from bertlab.distill.rows import StudentRows
from bertlab.distill.teacher import Teacher, Train, shared_teacher
from bertlab.errors import UserError
from bertlab.interop.load import open_model, with_converted_weights
from bertlab.models.decomposed.memory import keep_separated_layers
from bertlab.models.decomposed.network import DecomposedNetwork, Decomposition
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Network
from bertlab.resources import cache_root
from bertlab.runs.folder import OUTPUTS
from bertlab.tasks.base import Task, TextTask
from bertlab.tasks.ranking.sampler import CandidateLists, Lists
from bertlab.tasks.setup import input_encoder, training_length, training_setup
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import NamedSplit, TrainingSetup

log = logging.getLogger(__name__)

_POOR_SHARE = 0.9  # Of the teacher's score.
_MOST_STATE_BYTES = 2**32  # Of the passages that a run keeps in memory.
_ROWS_TO_CHECK = 16  # Of a labeller against its teacher.


def set_up_student(
    task: Task, settings: TrainSettings, seen: np.ndarray, world: World, precision: Precision, train: Train
) -> TrainingSetup:
    """`train` makes the teacher's run, if one is needed."""
    if not isinstance(task, TextTask):
        raise UserError(f"distill.* applies to text tasks with labels, and task={task.name} is none.")
    given = settings.distill
    if not settings.resume:  # An earlier release only warned of an idle temperature.
        given.check_weights()
    if given.teacher and given.epochs and (settings.max_steps or settings.time_budget):
        raise UserError("distill.epochs replaces max_steps and time_budget. Give only one of them.")
    settings = settings.but(data=with_queries(settings, task))
    if settings.data.made_up and not given.needs_teacher:
        raise UserError("Made-up queries need a teacher to label them, and distill.alpha and beta are 0.")
    splits = Splits(task.starting_from(settings.model), settings.data, given.unlabelled, seen)
    teacher = open_model(given.teacher) if given.teacher else None
    if given.labeller and teacher is None:
        raise UserError("distill.labeller is an export of distill.teacher. Give that too.")
    if not splits.has_labels:
        splits.task = _as_taught(splits.task, teacher)
    start = StartingPoint.of(with_converted_weights(settings.model))
    splits.task = task = in_layout_of(start, splits.fit_task("train"), is_new=not settings.resume)
    if teacher and not settings.resume and (other := task.head.other_task_of(teacher)):
        raise UserError(
            f"The teacher was tuned on task={other}, and this is task={task.name}, so its outputs may mean "
            f"something else. If they mean the same, add task.name={other}."
        )
    length = training_length(settings, splits, start, teacher)
    encoder = input_encoder(task, start.tokenizer, start.config, length)
    settings = settings.but(task=task.as_node(), data=settings.data.but(max_length=encoder.max_length))
    translates = teacher is not None and teacher.tokenizer().get_vocab() != start.tokenizer.get_vocab()
    student = Student.plan(without_states(settings, translates), task, start, encoder)
    student.translates = translates
    if given.start == "pruned":
        start = PrunedStart.measured_on(splits.load("train", encoder, quietly=True).rows, start)
    setup = training_setup(settings, splits, start, student.layout, teacher)

    further = splits.further(
        input_encoder(task, start.tokenizer, start.config, encoder.max_length, student.layout)
    )
    criterion = student.prepare(setup, splits, world, precision, train)
    return replace(
        setup,
        settings=setup.settings.but(distill=student.settings),
        criterion=criterion,
        also_read=further,
        training_rows=student.rows(criterion, splits, [setup.train, *further], world, precision),
        inputs={**setup.inputs, **student.inputs},
        review=partial(student.review, setup.network, setup.scored[0]),
    )


@dataclass
class Student:
    """`plan` checks all that it can before `prepare` spends time on a teacher."""

    run_settings: TrainSettings
    settings: DistillSettings  # With the defaults filled in.
    weights: LossWeights
    layout: Decomposition | None
    task: TextTask
    own_losses: dict[str, WeightedLoss]
    inputs: dict[str, str] = field(default_factory=dict)
    teacher: Teacher | None = None
    teacher_results: dict[str, Any] | None = None
    translates: bool = False  # Whether the teacher has another vocabulary.
    memo: Memo | None = None

    @classmethod
    def plan(
        cls, settings: TrainSettings, task: TextTask, start: StartingPoint, encoder: InputEncoder
    ) -> Self:
        resolved, weights, layout = resolve(settings, task, start, encoder)
        torch.manual_seed(settings.seed)  # A loss may make parameters.
        return cls(settings, resolved, weights, layout, task, own_losses(resolved.losses or {}))

    def prepare(
        self, setup: TrainingSetup, splits: Splits, world: World, precision: Precision, train: Train
    ) -> Distillation:
        """Find or train the teacher, give the student its starting weights, and return the loss."""
        settings, teacher, student = self.settings, None, setup.network
        task: Any = setup.criterion.task
        location = settings.teacher
        if location is None and (settings.needs_teacher or settings.start in ("teacher", "upper")):
            folder = Path(settings.teachers_dir or OUTPUTS / "teachers").expanduser().absolute()
            settings = settings.but(teachers_dir=str(folder))
            resolved = self.run_settings.but(precision=precision.name)
            location = shared_teacher(resolved, splits, setup.train, folder, world, train)
        if location is not None:
            max_length = self.run_settings.data.max_length
            self.teacher = teacher = Teacher.load(location, self.task, max_length)
            teacher.network.to(world.device, precision.weights)
            self.inputs["teacher"] = teacher.fingerprint
            evaluator = _evaluator(self.task, self.run_settings, world, precision.exact)
            unlabelled = [split for split in setup.scored if not splits.is_labelled(split.name)]
            if unlabelled:
                task = Agreement(
                    self.task,
                    {one.name: teacher.predictions(splits, one.name, evaluator) for one in unlabelled},
                )
            self.teacher_results = teacher.assess(splits, evaluator)
        self.settings = settings.but(start=self._start(student, teacher))
        if isinstance(student, DecomposedNetwork):
            self._settle_separated_layers(student, world)
        shown = self.settings.model_dump(exclude_none=True, exclude={"teachers_dir"}) | {
            "teacher": location or "none"
        }
        log.info("Distillation: %s", ", ".join(f"{key}={value}" for key, value in shown.items()))
        # The projections must not depend on whether a teacher was trained.
        torch.manual_seed(self.run_settings.seed)
        return Distillation(
            task,
            self.weights,
            student,
            teacher.network if teacher else None,
            self._sep_layers,
            self.own_losses,
        )

    def rows(
        self, criterion: Distillation, splits: Splits, read: Sequence[Any], world: World, precision: Precision
    ) -> StudentRows:
        """From train and any unlabelled split. It also settles where the teacher's logits come from."""
        reads_labels, is_taught = splits.has_labels and self.weights.gamma > 0, self.settings.needs_teacher
        parts: list[Any] = [
            self.task.training_rows(
                one.rows, reads_labels=reads_labels and one is read[0], is_taught=is_taught
            )
            for one in read
        ]
        if self.teacher is not None and self.weights.alpha and not criterion.keep_states:
            if self._is_frozen:  # The teacher costs ten times what this student does.
                parts = [one.fixed() if isinstance(one, CandidateLists) else one for one in parts]
            settings = self.run_settings.but(distill=self.settings).with_students_schedule()
            evaluator = _evaluator(self.task, settings, world, precision)
            stand_in = self._stand_in(self.teacher, splits, read, parts, evaluator, settings)
            if stand_in is not self.teacher.network:
                criterion.take_logits_from(stand_in)
        return StudentRows(parts, splits.has_labels)

    def _stand_in(
        self,
        teacher: Teacher,
        splits: Splits,
        read: Sequence[Split],
        parts: Sequence[Any],
        evaluator: Evaluator,
        settings: TrainSettings,
    ) -> nn.Module:
        """What gives the teacher's logits at the least cost, where nothing else is wanted of it."""
        taught = [one.rows for one in read]
        if self.translates:
            train = splits.load("train", teacher.encoder, quietly=True)
            taught = [one.rows for one in (train, *splits.further(teacher.encoder))]
        network: nn.Module = teacher.network
        source = f"{teacher.fingerprint} {evaluator.precision.name}"
        if location := self.settings.labeller:
            sample = taught[0].take(np.arange(min(len(taught[0]), _ROWS_TO_CHECK)), 0, 0)
            network, self.inputs["labeller"] = teacher.exported(location, sample, evaluator)
            source += self.inputs["labeller"]
        source += "".join(f" {one.digest}" for one in read)
        steps, is_whole = settings.max_steps, parts[0] is read[0].rows
        passes = steps * settings.batch_size / sum(map(len, parts)) if steps else float(settings.epochs)
        if settings.time_budget:  # Nobody knows which rows it will reach, and no two such runs are equal.
            network = self.memo = Memo(network, self.task, _logits_file(source))
        elif location:  # An export's answers do not depend on their batch.
            network = Memo(network, self.task)
        elif passes > 1 and (is_whole or (isinstance(parts[0], Lists) and not self.translates)):
            labelled = taught if is_whole else parts
            log.info("The teacher labels %s rows, once for all epochs.", f"{sum(map(len, labelled)):,}")
            # They are most of what a frozen student costs, so other seeds and rates reuse them.
            batching = evaluator.micro_batch_size, evaluator.world.size, [one.lengths.sum() for one in parts]
            file = _logits_file(f"{source} {batching}") if self._is_frozen else None
            network = memo = Memo(network, self.task, file)
            for rows in labelled:
                memo.fill(rows, evaluator)
            memo.save()
        pairs = zip((one.rows for one in read), taught, strict=True)
        return Translator(network, self.task, pairs) if self.translates else network

    def _settle_separated_layers(self, student: DecomposedNetwork, world: World) -> None:
        """A frozen student that is a copy of its teacher keeps them, and then reads each passage once."""
        given, settings, teacher = self.settings, self.run_settings, self.teacher
        if given.train_separated is None and self._is_frozen:
            has_its_depth = teacher is not None and len(teacher.network.layers) == len(student.layers)
            is_copy = given.start == "teacher" and has_its_depth
            self.settings = given.but(train_separated=not (is_copy and given.needs_teacher))
        if self.settings.train_separated is False:
            # On a GPU they cost little. Sharded layers must run alike in all processes.
            remembers = world.device.type == "cpu" and settings.strategy != "fsdp"
            keep_separated_layers(student, _MOST_STATE_BYTES // world.size if remembers else 0)
            if given.needs_teacher and settings.model.dropout is None:  # It would only blur its answers.
                for module in student.modules():
                    if isinstance(module, nn.Dropout):
                        module.p = 0.0

    @property
    def _is_frozen(self) -> bool:
        return self.settings.join == "frozen"

    @property
    def _sep_layers(self) -> int:
        return self.layout.sep_layers if self.layout else 0

    def review(
        self, student: Network, split: NamedSplit, objective: float | None
    ) -> tuple[dict[str, Any], list[str]]:
        if self.memo is not None:
            self.memo.save()
        comparison = self._compare(student, split, objective)
        warnings = []
        if self.layout and (retained := comparison["retained"]) is not None and retained < _POOR_SHARE:
            warnings.append(
                f"The student keeps only {retained:.0%} of its teacher's score. Try fewer "
                "distill.sep_layers, more distill.epochs, or further inputs with distill.unlabelled=FILE."
            )
        return {"distillation": comparison}, warnings

    def _compare(self, student: Network, split: NamedSplit, objective: float | None) -> dict[str, Any]:
        """Teacher and student side by side, on the split that selected the student."""
        lengths, count = split.rows.segment_lengths, split.rows.example_count
        own = {"objective": objective, "flops_per_example": student.flops(lengths) / count}
        if isinstance(student, DecomposedNetwork):
            own["cached_flops_per_example"] = student.flops(lengths, cached=True) / count
        teacher, retained, speedup = self.teacher_results, None, None
        if teacher is not None:
            speedup = teacher["flops_per_example"] / own.get(
                "cached_flops_per_example", own["flops_per_example"]
            )
            if objective and teacher["objective"]:
                is_loss = not self.task.objective.maximize and AGREEMENT not in teacher["metrics"]
                retained = (objective / teacher["objective"]) ** (-1 if is_loss else 1)
        comparison = {"teacher": teacher, "student": own, "retained": retained, "flop_speedup": speedup}
        return {"sep_layers": self.settings.sep_layers, **comparison}

    def _start(self, student: Network, teacher: Teacher | None) -> str:
        start = self.settings.start
        if start == "pruned":
            return start
        if teacher is None or start == "pretrained":
            return "pretrained"
        if start is None and not teacher.descends_from(self.run_settings.model):
            return "pretrained"
        if self.translates or not can_start_from(student.model, teacher.network.model):
            if start is None:
                return "pretrained"
            raise UserError(
                f"distill.start={start} copies the teacher's weights, which do not fit this student. "
                "Choose the teacher's model, or use distill.start=pretrained."
            )
        start_from(student.model, teacher.network.model, start or "teacher", self._sep_layers)
        return start or "teacher"


def _as_taught(task: TextTask, teacher: StoredModel | None) -> TextTask:
    """The task, with what would follow from labelled data taken from the teacher instead."""
    if teacher is None:
        raise UserError(
            "These inputs have no labels to train a teacher on. Give distill.teacher=RUN, or data.train=FILE."
        )
    known = teacher.recipe.task if teacher.recipe else {}
    unset = [key for key, value in task if value is None and key != "source"]
    return task.but(**{key: known[key] for key in unset if key in known}).for_model(teacher)


def _logits_file(source: str) -> Path:
    return cache_root() / "teacher-logits" / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}.npz"


def _evaluator(task: Any, settings: TrainSettings, world: World, precision: Precision) -> Evaluator:
    size = world.pass_size(settings.batch_size, settings.micro_batch_size)
    return Evaluator(task, world, precision, size, settings.progress_bar)
