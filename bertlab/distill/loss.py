"""Learning from a teacher: its logits, and the states of its upper layers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import Batch, PackedBatch, counts_per_run, to_device
from bertlab.distill.own_loss import WeightedLoss
from bertlab.distill.rows import StudentBatch
from bertlab.errors import UserError
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.decomposed.matching import MATCHING_MODULE
from bertlab.models.network import Network, Output
from bertlab.training.criterion import Criterion, Trainable

_LAYER_NUMBER = re.compile(r"(?<=\.layer\.)\d+|(?<=\blayers\.)\d+")


class TeachableTask(Trainable, Protocol):
    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Any, temperature: float) -> Tensor: ...


class LossWeights(NamedTuple):
    alpha: float  # The teacher's logits.
    beta: float  # The teacher's states.
    gamma: float  # The labels.
    temperature: float


def teacher_layer(student_layer: int, student_depth: int, teacher_depth: int) -> int:
    """The teacher's layer at the same share of its depth. The last always maps to the last."""
    return -(-(student_layer + 1) * teacher_depth // student_depth) - 1


class Distillation(Criterion):
    """gamma x labels + alpha x T^2 KL on the logits + beta x MSE on the states from `first_layer` up.

    The user's `own` terms are added to those.
    """

    task: TeachableTask

    def __init__(
        self,
        task: TeachableTask,
        weights: LossWeights,
        student: Network,
        teacher: Network | None,
        first_layer: int,
        own: Mapping[str, WeightedLoss] = {},
    ) -> None:
        super().__init__(task)
        self.weights = weights
        # Inside a list the teacher is no submodule, so train(), DDP, the optimizer and checkpoints miss it.
        self._teacher = [] if teacher is None else [teacher.eval().requires_grad_(False)]
        self._updated_rows = student.updated_rows
        self._stand_in: list[nn.Module] = []
        self._weights = {"logit": weights.alpha, "state": weights.beta}
        self._weights |= {name: one.weight for name, one in own.items()}
        self._teacher_layers: Sequence[int] = ()  # Those whose states are kept.
        self.projections = nn.ModuleList()
        self._own = {name: one.loss for name, one in own.items()}
        self.own_losses = nn.ModuleList(self._own.values())  # A ModuleDict refuses names such as `keys`.
        if teacher is not None and (weights.beta or own):
            self._read_states(student.model.config, teacher.model.config, first_layer)

    def _read_states(self, own: Any, taught: Any, first_layer: int) -> None:
        architecture = architecture_of(taught)
        self._normalises_states = bool(architecture and architecture.has_growing_states)
        depths, sizes = (
            (own.num_hidden_layers, taught.num_hidden_layers),
            (own.hidden_size, taught.hidden_size),
        )
        self.keep_states = range(first_layer, depths[0])
        self._counterparts = [teacher_layer(layer, *depths) for layer in self.keep_states]
        self._teacher_layers = range(depths[1]) if self._own else self._counterparts
        if self.weights.beta:
            self.projections.extend(
                nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes) for _ in self.keep_states
            )
        for loss in self._own.values():
            loss.setup(own, taught)

    def take_logits_from(self, stand_in: nn.Module) -> None:
        """In place of the teacher, whose states no term may read."""
        self._stand_in = [stand_in]

    @property
    def networks(self) -> Sequence[Network]:
        return self._teacher if self.keep_states or (self.weights.alpha and not self._stand_in) else ()

    def weight(self, term: str) -> float:
        return self._weights.get(term, self.weights.gamma * super().weight(term))

    def counts(self, batch: Any) -> Mapping[str, int]:
        labelled = _labelled_part(batch)
        own = super().counts(labelled) if labelled else dict.fromkeys(super().counts(batch), 0)
        if taken := own.keys() & self._own.keys():
            raise UserError(f"distill.losses.{min(taken)} is named like a term of the task's own loss.")
        further = {name: loss.count(batch) for name, loss in self._own.items()}
        return {**own, "logit": len(batch), "state": batch.token_count, **further}

    def forward(self, output: Output, batch: Any) -> Mapping[str, Tensor]:
        terms = self._label_terms(output, batch)
        alpha, beta, _, temperature = self.weights
        with torch.no_grad():
            if self._stand_in:
                taught = self._stand_in[0](batch.inputs)
            elif self.networks:
                taught = self._teacher[0](batch.inputs, self._teacher_layers)
        if alpha:
            terms["logit"] = self.task.imitation_loss(output.logits, taught.logits, batch, temperature)
        if beta:
            targets = [taught.states[self._teacher_layers.index(layer)] for layer in self._counterparts]
            layers = zip(self.keep_states, self.projections, output.states, targets, strict=True)
            errors = [
                self._state_error(project(own), target, batch.inputs, layer)
                for layer, project, own, target in layers
            ]
            terms["state"] = torch.stack(errors).mean()
        for name, loss in self._own.items():
            if not isinstance(total := loss(output, taught, batch), Tensor) or total.ndim:
                raise UserError(
                    f"distill.losses.{name} should return its sum over the batch, as a 0-d tensor."
                )
            terms[name] = total.to(output.logits.dtype)
        return terms

    def _state_error(self, own: Tensor, target: Tensor, inputs: PackedBatch, layer: int) -> Tensor:
        """Summed over the tokens. In each input, those that the layer updates stand for all."""
        own, target = self._comparable(own), self._comparable(target)
        if (rows := self._updated_rows(inputs, layer)) is None:
            return nn.functional.mse_loss(own, target) * inputs.token_count
        counts = counts_per_run(rows, inputs.lengths)
        shares = to_device((inputs.lengths / counts).repeat(counts).astype(np.float32), own.device)
        return ((own - target)[to_device(rows, own.device)].square().mean(1) * shares).sum()

    def _comparable(self, states: Tensor) -> Tensor:
        """The error of states that grow a hundredfold with depth would drown the other terms."""
        if self._normalises_states:
            return nn.functional.rms_norm(states.float(), states.shape[1:])
        return states.float()

    def labelled_part(self, logits: Tensor, batch: Any) -> tuple[Tensor, Batch] | None:
        if (labelled := _labelled_part(batch)) is None:
            return None
        is_per_token = len(logits) == batch.token_count
        return logits[: labelled.token_count if is_per_token else len(labelled.inputs.lengths)], labelled

    def _label_terms(self, output: Output, batch: Any) -> dict[str, Tensor]:
        if (part := self.labelled_part(output.logits, batch)) is None:  # Every pass must have every term.
            return {term: 0 * total for term, total in super().forward(output, batch).items()}
        return dict(super().forward(output._replace(logits=part[0]), part[1]))


def _labelled_part(batch: Batch) -> Batch | None:
    return batch.labelled if isinstance(batch, StudentBatch) else batch


def can_start_from(student: Any, teacher: Any) -> bool:
    """Whether two transformers models differ in nothing but, perhaps, their depth."""
    taught = teacher.state_dict()
    own = student.state_dict()
    return student.config.num_attention_heads == teacher.config.num_attention_heads and all(
        source in taught and taught[source].shape == own[name].shape
        for name, source in _sources(student, teacher).items()
    )


def start_from(student: Any, teacher: Any, part: Literal["teacher", "upper"], sep_layers: int) -> None:
    """Copy all of the teacher's weights, or those of the layers that stay joined."""
    taught = teacher.state_dict()
    copied = {
        name: taught[source]
        for name, source in _sources(student, teacher).items()
        if part == "teacher" or ((layer := _LAYER_NUMBER.search(name)) and int(layer[0]) >= sep_layers)
    }
    student.load_state_dict(copied, strict=False)
    is_copy = part == "teacher" and student.config.num_hidden_layers == teacher.config.num_hidden_layers
    student.name_or_path = teacher.name_or_path if is_copy else ""  # Where an adapter's base is stored.


def _sources(student: Any, teacher: Any) -> dict[str, str]:
    """For each of the student's weights, the name of its counterpart in the teacher."""
    depths = student.config.num_hidden_layers, teacher.config.num_hidden_layers
    return {
        name: _LAYER_NUMBER.sub(lambda layer: str(teacher_layer(int(layer[0]), *depths)), name)
        for name in student.state_dict()
        if f".{MATCHING_MODULE}." not in name
    }
