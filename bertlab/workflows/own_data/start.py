"""Where fine-tuning begins: the encoder that suits the rows, under a head that already fits them.

A random head spends a small run's few updates undoing itself, and damages the encoder on the way
(Kumar et al., 2022).
"""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from bertlab.config.settings import TrainSettings
from bertlab.data.features import Features
from bertlab.models.heads import output_layer, why_head_differs
from bertlab.models.network import Network
from bertlab.runs import logs
from bertlab.tasks.abstention import Familiar
from bertlab.tasks.base import TextTask
from bertlab.tasks.sequence.linear import Linear, Problem, Texts, is_clearly_lower
from bertlab.training.evaluation import Evaluator
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import World
from bertlab.workflows.own_data.earlier import Earlier, starting_model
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
    if problem.has_classes and np.mean(own.argmax(1) != problem.targets) < _ERRORS_WORTH_A_RIVAL:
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
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    words = re.findall(r"\w+", " ".join(text for example in texts for text in example).lower())
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= _LEAST_STOP_WORD_SHARE * len(words)


@dataclass(frozen=True)
class Start:
    frozen: Frozen
    earlier: Earlier | None
    stand_ins: Mapping[str, np.ndarray]  # By group: made-up states, for the earlier rows that train lacks.
    keeps_head: bool

    @classmethod
    def of(cls, frozen: Frozen, earlier: Earlier | None) -> Self:
        task, settings = frozen.task, frozen.setup.settings
        stand_ins = earlier.stand_ins(task, frozen.problem(frozen.train).targets) if earlier else {}
        start, stored = cls(frozen, earlier, stand_ins, keeps_head=False), starting_model(settings)
        # Another's score has another scale, and a head does not fit fewer layers than it was trained on.
        if (
            start.lacks_classes
            or settings.model.sizes
            or not (stored and (task.head.labels or stored.recipe))
        ):
            return start
        return replace(start, keeps_head=why_head_differs(stored, task.head) is None)

    @property
    def lacks_classes(self) -> bool:
        """Whether training on these rows alone would make the model forget some."""
        return bool(self.stand_ins and self.frozen.task.head.labels)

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
        for name, states in self.stand_ins.items() if self.lacks_classes else ():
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

    def familiar(self, states: np.ndarray, is_taken: np.ndarray | bool = True) -> Familiar | None:
        """From a trained network's states for train, or for these of its rows."""
        train, groups = self.frozen.train, self.frozen.task.groups(self.problem.targets)
        # Copies of one text would have its vector as their mean.
        is_taken = is_taken & np.isin(np.arange(len(states)), np.unique(train.texts, return_index=True)[1])
        return Familiar.of(
            {
                name: np.vstack([states[rows & is_taken], *self.stand_ins.get(name, ())])
                for name, rows in groups.items()
            }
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
