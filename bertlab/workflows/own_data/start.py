"""Where fine-tuning begins: the encoder that suits the rows, under a head that already fits them.

A random head spends a small run's few updates undoing itself, and damages the encoder on the way
(Kumar et al., 2022).
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from bertlab.config.settings import TrainSettings
from bertlab.data.features import Features
from bertlab.data.holdout import Split
from bertlab.interop.load import with_converted_weights
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.heads import output_layer, why_head_differs
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Network
from bertlab.runs import logs
from bertlab.runs.scores import first_few
from bertlab.tasks.abstention import Familiar
from bertlab.tasks.base import TextTask
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.sequence.base import LabelledTask
from bertlab.tasks.sequence.linear import Linear, Problem, Texts, is_clearly_lower
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.own_data.frozen import Frozen

log = logging.getLogger(__name__)

# MiniLM's rivals under model=auto, as in conf/model/. Each costs twice as much, so must be clearly better.
_ENGLISH_RIVAL = "e5_small", "intfloat/e5-small-v2"  # It knows tone and sentiment, where MiniLM knows topics.
_PAIR_RIVAL = "deberta_v3_xsmall", "cross-encoder/nli-deberta-v3-xsmall"  # It has learnt to compare texts.
_OTHER_RIVAL = "multilingual_minilm", "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_LEAST_STOP_WORD_SHARE = 0.2  # About half of the words of English prose are stop words.
_ERRORS_WORTH_A_RIVAL = 0.1
_TOKENS_TO_COMPARE_ON, _FEWEST_TO_COMPARE_ON = 12_000, 12

# A probe that is sure of its own rows would leave the layers no gradient to learn from.
_SOFTENING = 0.5
_MOST_STAND_INS = 200  # For one class.


def frozen_encoders(
    task: TextTask, settings: TrainSettings, seen: np.ndarray, world: World, precision: Precision
) -> tuple[Frozen, Frozen]:
    """The one to start from, and the one whose vectors are the baseline."""
    usual = Frozen(task.set_up(settings.but(model=settings.model.settled()), seen), precision)
    count = min(1000, usual.train.example_count, int(_TOKENS_TO_COMPARE_ON / usual.train.rows.lengths.mean()))
    if not settings.model.is_auto or count < _FEWEST_TO_COMPARE_ON:
        return usual, usual

    def held_out(frozen: Frozen) -> tuple[Problem, np.ndarray]:
        problem = frozen.problem(sample := frozen.train.thinned(count))
        return problem, problem.held_out(frozen.vectors(sample).head_inputs, problem.folds(5))

    problem, own = world.on_first(lambda: held_out(usual))
    if problem.has_classes and problem.errors(own).mean() < _ERRORS_WORTH_A_RIVAL:
        return usual, usual
    name, base = _PAIR_RIVAL if usual.task.has_pairs else _ENGLISH_RIVAL
    if not _is_english(usual.texts(usual.train.thinned(count))):
        name, base = _OTHER_RIVAL
    log.info("Seeing whether %s suits these rows better. To spare that, give model=minilm.", name)
    model = settings.model.but(name=name, base=base, pretrained=base)
    lr = settings.lr / 2 if settings.lr == model.default_lr else settings.lr  # For twice the depth.
    with logs.quietly():
        rival = Frozen(task.set_up(settings.but(model=model, lr=lr), seen), precision)
    _, theirs = world.on_first(lambda: held_out(rival))
    if not is_clearly_lower(problem.losses(theirs), problem.losses(own)):
        return usual, usual
    return rival, usual if (name, base) == _PAIR_RIVAL else rival


def _is_english(texts: Texts) -> bool:
    words = re.findall(r"\w+", " ".join(text for example in texts for text in example).lower())
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= _LEAST_STOP_WORD_SHARE * len(words)


def earlier_classes(task: TextTask, settings: TrainSettings) -> Familiar | None:
    """What the starting model keeps of the rows that taught it its classes, if it is of this family."""
    if not (
        isinstance(task, LabelledTask) and settings.model.packed and (stored := _starting_model(settings))
    ):
        return None
    is_same_family = stored.recipe and stored.recipe.task["_target_"] == task.as_node()["_target_"]
    if not is_same_family or architecture_of(stored.config) is None or settings.model.sizes:
        return None
    return Calibration.of(stored).familiar


def with_earlier_classes(task: TextTask, settings: TrainSettings) -> TextTask:
    """The starting model's classes stay, beside those of train."""
    stored = _starting_model(settings) if earlier_classes(task, settings) else None
    return task.but(earlier_labels=stored.labels) if stored else task


def _starting_model(settings: TrainSettings) -> StoredModel | None:
    location = with_converted_weights(settings.model).pretrained
    return StoredModel.open(location) if location else None


@dataclass(frozen=True)
class Start:
    frozen: Frozen
    # For each class that the starting model knew from many more rows than train has: made-up states.
    stand_ins: Mapping[str, np.ndarray] = field(default_factory=dict)
    keeps_head: bool = False

    @classmethod
    def of(cls, frozen: Frozen) -> Self:
        task, settings = frozen.task, frozen.setup.settings
        if stand_ins := _stand_ins(frozen):
            log.info("Made-up vectors stand in for the earlier rows of %s.", first_few(list(stand_ins), 5))
            return cls(frozen, stand_ins)
        stored = _starting_model(settings)
        if stored is None or not (task.head.labels or stored.recipe):  # Another's score has another scale.
            return cls(frozen)
        return cls(frozen, keeps_head=why_head_differs(stored, task.head) is None)

    @cached_property
    def problem(self) -> Problem:
        return self.frozen.problem(self.frozen.train)

    def head(self, is_taken: np.ndarray | None = None) -> Linear:
        """Fitted on these rows of train, by default on all."""
        layer = output_layer(self.frozen.setup.network.model)
        if self.keeps_head:
            return Linear(*(one.detach().float().cpu().numpy() for one in (layer.weight, layer.bias)))
        rows = np.arange(len(self.problem.targets)) if is_taken is None else np.flatnonzero(is_taken)
        inputs = [self.inputs[rows]]
        targets: list[Any] = [self.problem.targets[rows]]
        for name, states in self.stand_ins.items():
            inputs.append(self.frozen.head_inputs_of(states))
            targets.append(
                self.frozen.task.targets_of([name if self.problem.has_classes else [name]] * len(states))
            )
        every = np.concatenate(targets)
        problem = Problem(every, self.problem.outputs, self.frozen.task.row_weights(every))
        weight, bias = problem.probe(np.concatenate(inputs))
        return Linear(_SOFTENING * weight, _SOFTENING * bias) if problem.has_classes else Linear(weight, bias)

    @property
    def inputs(self) -> np.ndarray:
        return self.frozen.vectors(self.frozen.train).head_inputs

    def familiar(self, evaluator: Evaluator, network: Network, train: Split) -> Familiar | None:
        """Where these rows lie in the states of a trained network."""
        _, states = outputs_and_states(evaluator, network, train.rows)
        groups = self.frozen.task.groups(self.frozen.problem(train).targets)
        return Familiar.of(
            {name: np.vstack([states[rows], *self.stand_ins.get(name, ())]) for name, rows in groups.items()}
        )


def outputs_and_states(evaluator: Evaluator, network: Network, rows: Features) -> list[np.ndarray]:
    """[rows, outputs], and the first token's last state as [rows, hidden]."""
    network.appends_state = True
    both = np.stack(evaluator.outputs(network, rows))
    network.appends_state = False
    return np.split(both, [output_layer(network.model).out_features], 1)


@torch.no_grad()
def set_head(network: Network, head: Linear) -> None:
    layer = output_layer(network.model)
    layer.weight.copy_(torch.from_numpy(head.weight))
    layer.bias.copy_(torch.from_numpy(head.bias))


def _stand_ins(frozen: Frozen) -> dict[str, np.ndarray]:
    task: Any = frozen.task
    if (earlier := earlier_classes(task, frozen.setup.settings)) is None:
        return {}
    present = task.groups(frozen.problem(frozen.train).targets)
    missing = {
        old: (name, min(size, _MOST_STAND_INS) - int(present[name].sum()))
        for old, size in earlier.sizes.items()
        if (name := task.head.find_label(old))
    }
    if all(count <= present[name].sum() for name, count in missing.values()):  # Half of each will do.
        return {}
    rng = np.random.default_rng(0)
    return {name: earlier.draw(old, count, rng) for old, (name, count) in missing.items() if count > 0}
