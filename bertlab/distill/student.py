"""Setting up a distillation: what the `distill` keys resolve to, the student's start, and the comparison."""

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
from bertlab.distill.logits import Memo, Translator
from bertlab.distill.loss import Distillation, LossWeights, can_start_from, start_from
from bertlab.distill.own_loss import WeightedLoss, own_losses
from bertlab.distill.pruning import PrunedStart
from bertlab.distill.rows import StudentRows
from bertlab.distill.teacher import Teacher, Train, shared_teacher
from bertlab.errors import UserError
from bertlab.interop.load import open_model, with_converted_weights
from bertlab.models.decomposed.network import DecomposedNetwork, Decomposition
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.stored import StoredModel
from bertlab.models.kinds import PER_TOKEN
from bertlab.models.network import Network
from bertlab.resources import cache_root
from bertlab.runs.folder import OUTPUTS
from bertlab.tasks.base import Task, TextTask
from bertlab.tasks.setup import decomposition_for, input_encoder, training_length, training_setup
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.training.setup import NamedSplit, TrainingSetup

log = logging.getLogger(__name__)

_PAPER_WEIGHTS = LossWeights(alpha=1.1, beta=0.5, gamma=0.7, temperature=2.0)  # DeFormer's, for SQuAD.
_DEFAULT_POSITIONS = "offset"
# With join=match. The joint layers have a new job to learn, and the teacher's states show them how. At their
# rate, the separated layers would learn the labels by heart instead.
_MATCHING_WEIGHTS = _PAPER_WEIGHTS._replace(beta=4.0)
_JOINT_LR_SCALE = 5.0
_POOR_SHARE = 0.9  # Of the teacher's score.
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
    splits = Splits(task.starting_from(settings.model), settings.data, given.unlabelled, seen)
    teacher = open_model(given.teacher) if given.teacher else None
    if given.labeller and teacher is None:
        raise UserError("distill.labeller is an export of distill.teacher. Give that too.")
    if not splits.has_labels:
        splits.task = _as_taught(splits.task, teacher)
    start = StartingPoint.of(with_converted_weights(settings.model))
    splits.task = task = _in_layout_of(start, splits.fit_task("train"), is_new=not settings.resume)
    if teacher and not settings.resume and (other := task.head.other_task_of(teacher)):
        raise UserError(
            f"The teacher was tuned on task={other}, and this is task={task.name}, so its outputs may mean "
            f"something else. If they mean the same, add task.name={other}."
        )
    length = training_length(settings, splits, start, teacher)
    encoder = input_encoder(task, start.tokenizer, start.config, length)
    settings = settings.but(task=task.as_node(), data=settings.data.but(max_length=encoder.max_length))
    translates = teacher is not None and teacher.tokenizer().get_vocab() != start.tokenizer.get_vocab()
    student = Student.plan(_without_states(settings, translates), task, start, encoder)
    student.translates = translates
    if given.start == "pruned":
        start = PrunedStart.measured_on(splits.load("train", encoder, quietly=True).rows, start)
    setup = training_setup(settings, splits, start, student.layout, teacher)

    further = []
    if settings.distill.unlabelled and splits.has_labels:
        encoder = input_encoder(task, start.tokenizer, start.config, encoder.max_length, student.layout)
        further.append(splits.load_unlabelled(settings.distill.unlabelled, encoder))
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
        given, earlier = settings.distill, start.decomposition
        if earlier is not None:  # Training goes on from its weights and layout.
            given = given.but(
                sep_layers=earlier.sep_layers if given.sep_layers in (None, "none") else given.sep_layers,
                positions=given.positions or ("offset" if earlier.second_position else "restart"),
                join=earlier.join if given.join in (None, "auto") else given.join,
                start=given.start or "pretrained",
            )
        resolved = _with_layout(given, task, start.config.num_hidden_layers)
        chosen = given.model_dump(include=set(LossWeights._fields), exclude_none=True)
        weights = (_MATCHING_WEIGHTS if resolved.join == "match" else _PAPER_WEIGHTS)._replace(**chosen)
        resolved, needs_teacher = resolved.but(**weights._asdict()), given.needs_teacher
        if not (weights.alpha and task.has_classes):
            resolved = resolved.but(temperature=given.temperature)
            if given.temperature is not None and not settings.resume:
                raise UserError(f"distill.temperature softens classes, and task={task.name} has none.")
        if earlier is not None and needs_teacher and not given.teacher:
            raise UserError(
                f"{settings.model.pretrained} is decomposed, so no teacher can be trained from it. Give "
                "distill.teacher=RUN, or distill=labels_only."
            )
        if given.keep is not None:
            raise UserError("distill.keep is the share that distill.sep_layers=auto looks for. Add that.")
        if resolved.join == "match" and needs_teacher:
            resolved = resolved.but(joint_lr_scale=given.joint_lr_scale or _JOINT_LR_SCALE)
        layout = None
        if resolved.positions:
            layout = decomposition_for(task, encoder, int(resolved.sep_layers or 0), resolved.positions)
            layout = layout.but(join=resolved.join)
        torch.manual_seed(settings.seed)  # A loss may make parameters.
        return cls(settings, resolved, weights, layout, task, own_losses(given.losses or {}))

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
        rows = (
            StudentRows(*parts, *[None] * (2 - len(parts)))
            if splits.has_labels
            else StudentRows(None, *parts)
        )
        if self.teacher is not None and self.weights.alpha and not criterion.keep_states:
            settings = self.run_settings.but(distill=self.settings).with_students_schedule()
            steps = settings.max_steps
            passes = steps * settings.batch_size / len(rows) if steps else float(settings.epochs)
            repeats = passes > 1 and parts[0] is read[0].rows  # Lists are drawn anew for each epoch.
            evaluator = _evaluator(self.task, settings, world, precision)
            stand_in = self._stand_in(self.teacher, splits, read, evaluator, settings, repeats=repeats)
            if stand_in is not self.teacher.network:
                criterion.take_logits_from(stand_in)
        return rows

    def _stand_in(
        self,
        teacher: Teacher,
        splits: Splits,
        read: Sequence[Split],
        evaluator: Evaluator,
        settings: TrainSettings,
        *,
        repeats: bool,
    ) -> nn.Module:
        """What gives the teacher's logits at the least cost, where nothing else is wanted of it."""
        taught = [one.rows for one in read]
        if self.translates:
            taught = [splits.load("train", teacher.encoder, quietly=True).rows]
            if read[1:] and (files := self.settings.unlabelled):
                taught.append(splits.load_unlabelled(files, teacher.encoder).rows)
        network: nn.Module = teacher.network
        source = f"{teacher.fingerprint} {evaluator.precision.name}"
        if location := self.settings.labeller:
            sample = taught[0].take(np.arange(min(len(taught[0]), _ROWS_TO_CHECK)), 0, 0)
            network, self.inputs["labeller"] = teacher.exported(location, sample, evaluator)
            source += self.inputs["labeller"]
        if (
            settings.time_budget
        ):  # Nobody knows which rows it will reach, and no two such runs are equal anyway.
            name = hashlib.sha256(" ".join([source, *(one.digest for one in read)]).encode()).hexdigest()[:32]
            network = self.memo = Memo(network, self.task, cache_root() / "teacher-logits" / f"{name}.npz")
        elif location:  # An export's answers do not depend on their batch.
            network = Memo(network, self.task)
        elif repeats:
            log.info("The teacher labels %s rows, once for all epochs.", f"{sum(map(len, taught)):,}")
            network = memo = Memo(network, self.task)
            for rows in taught:
                memo.fill(rows, evaluator)
        pairs = zip((one.rows for one in read), taught, strict=True)
        return Translator(network, self.task, pairs) if self.translates else network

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


def _with_layout(given: DistillSettings, task: TextTask, depth: int) -> DistillSettings:
    """With `sep_layers` decided, and `positions` and `join` too if any layer is separated."""
    usual = 3 * depth // 4 if task.has_pairs and given.sep_layers != "none" else 0
    sep_layers = given.sep_layers if isinstance(given.sep_layers, int) else usual
    if not sep_layers:
        if given.positions:
            raise UserError("distill.positions numbers separated texts, and distill.sep_layers is 0.")
        if given.join in ("match", "frozen") or given.joint_lr_scale:
            raise UserError(
                "distill.join and joint_lr_scale are for separated texts, and distill.sep_layers is 0."
            )
        return given.but(sep_layers=0, join=None)
    if not task.has_pairs:
        raise UserError(f"task={task.name} has one text, so nothing to separate. Use distill.sep_layers=0.")
    if sep_layers >= depth:
        raise UserError(
            f"distill.sep_layers={sep_layers}, but the two texts must meet in one of the model's "
            f"{depth} layers."
        )
    join = "match" if given.join == "auto" else given.join or "plain"
    if join == "frozen" and task.head_kind in PER_TOKEN:
        raise UserError(
            f"task={task.name} finds its answer among the passage's tokens, and distill.join=frozen never "
            "updates those. Use distill.join=match."
        )
    return given.but(sep_layers=sep_layers, positions=given.positions or _DEFAULT_POSITIONS, join=join)


def _without_states(settings: TrainSettings, translates: bool) -> TrainSettings:
    """States can be compared only token for token, and an export gives none."""
    given = settings.distill
    if not (translates or given.labeller):
        return settings
    if given.beta or any((given.losses or {}).values()) or given.alpha == 0:
        cause = "The teacher has another vocabulary" if translates else "distill.labeller is an export"
        raise UserError(
            f"{cause}, so only its logits can teach. Leave out distill.beta and distill.losses, and keep "
            "distill.alpha above 0."
        )
    return settings.but(distill=given.but(beta=0.0))


def _as_taught(task: TextTask, teacher: StoredModel | None) -> TextTask:
    """The task, with what would follow from labelled data taken from the teacher instead."""
    if teacher is None:
        raise UserError(
            "distill.unlabelled has no labels to train a teacher on. Give distill.teacher=RUN, or "
            "data.train=FILE."
        )
    known = teacher.recipe.task if teacher.recipe else {}
    unset = [key for key, value in task if value is None and key != "source"]
    return task.but(**{key: known[key] for key in unset if key in known}).for_model(teacher)


def _evaluator(task: Any, settings: TrainSettings, world: World, precision: Precision) -> Evaluator:
    size = world.pass_size(settings.batch_size, settings.micro_batch_size)
    return Evaluator(task, world, precision, size, settings.progress_bar)


def _in_layout_of(start: StartingPoint, task: TextTask, *, is_new: bool) -> TextTask:
    """A decomposed model that goes on with the same kind of task keeps the layout that it has learnt."""
    stored = start.stored
    if not (stored and stored.recipe and stored.decomposition and stored.head == task.head_kind):
        return task
    kept = {key: stored.recipe.task[key] for key in ("cached", "query_length")}
    for key, value in kept.items():
        if is_new and getattr(task, key) not in (value, type(task).model_fields[key].default):
            raise UserError(
                f"The decomposed model has learnt its layout, so task.{key}={getattr(task, key)} cannot "
                f"apply. Give task.{key}={value}."
            )
    return task.but(max_length=stored.recipe.max_length, **kept)
