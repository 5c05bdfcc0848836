"""What the starting encoder, before any update, makes of a run's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from bertlab.data.features import collate
from bertlab.data.holdout import Split
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.heads import output_layer
from bertlab.models.mean_layer import has_mean_layer
from bertlab.models.network import Output
from bertlab.tasks.sequence.base import SequenceTask
from bertlab.tasks.sequence.linear import Problem, Texts, compared
from bertlab.tasks.splits import Splits
from bertlab.training.evaluation import Runner
from bertlab.training.runtime.precision import Precision
from bertlab.training.setup import TrainingSetup

MOST_ROWS = 20_000  # For a linear model. More would cost minutes, and fine-tuning is far ahead by then.


class Vectors(NamedTuple):
    head_inputs: np.ndarray  # [rows, hidden]: what the model's output layer reads.
    means: np.ndarray  # [rows, hidden]: of the last layer's states.


@dataclass
class Frozen:
    """It remembers each split's vectors, so ask for them before the network trains."""

    setup: TrainingSetup
    precision: Precision
    _known: dict[str, Vectors] = field(default_factory=dict)

    @property
    def task(self) -> SequenceTask:
        return cast(SequenceTask, self.setup.criterion.task)

    @cached_property
    def train(self) -> Split:
        return cast(Split, self.setup.train).thinned(MOST_ROWS)

    def problem(self, split: Split) -> Problem:
        targets = np.array(list(split.rows.targets))
        return Problem(targets, self.task.output_count, self.task.row_weights(targets))

    def vectors(self, split: Split) -> Vectors:
        if split.digest not in self._known:
            self._known[split.digest] = self._run(split.rows.lengths, split.rows.collate)
        return self._known[split.digest]

    def sentence_features(self, split: Split) -> np.ndarray:
        """As a sentence encoder is used without training: each text of a pair by itself."""
        if not self.task.has_pairs:
            return self.vectors(split).means
        encoder = InputEncoder(self.setup.tokenizer, self.setup.max_length)

        def means(texts: Sequence[str]) -> np.ndarray:
            tokens = (ids[: encoder.room(pair=False)] for ids in encoder.tokenize_starts(texts))
            rows = [{**encoder.join(ids)._asdict(), "target": 0} for ids in tokens]
            lengths = np.array([len(row["input_ids"]) for row in rows])
            return self._run(lengths, lambda some: collate([rows[n] for n in some])).means

        return compared([means(side) for side in zip(*self.texts(split), strict=True)])

    def texts(self, split: Split) -> Texts:
        return self._splits.texts(split)

    def head_inputs_of(self, states: np.ndarray) -> np.ndarray:
        """For states of the first token that no text has made. It needs the packed path."""
        network: Any = self.setup.network.to(self.precision.device).eval()
        given = torch.from_numpy(states).to(network.model.device, network.model.dtype)
        with torch.no_grad():
            _, inputs = self._reading_head(
                lambda: network.architecture.heads["sequence"](network.model, given)
            )
        return inputs.float().cpu().numpy()

    @cached_property
    def _splits(self) -> Splits:
        return Splits(self.task, self.setup.settings.data)

    def _run(self, lengths: np.ndarray, batch_of: Callable[[np.ndarray], Any]) -> Vectors:
        network, settings = self.setup.network.to(self.precision.device).eval(), self.setup.settings
        is_mean = has_mean_layer(
            network.model.config
        )  # Its head reads the mean, which spares the last layer.
        last = [] if is_mean else [network.model.config.num_hidden_layers - 1]

        def forward(batch: Any) -> Output:
            output, inputs = self._reading_head(lambda: network(batch, last))
            means = inputs = inputs[: len(batch.lengths)].float()  # Without the filler.
            if not is_mean:
                means = torch.stack(
                    [one.float().mean(0) for one in output.states[0].split(list(batch.lengths))]
                )
            return Output(torch.cat([inputs, torch.nn.functional.normalize(means)], 1), [])

        size = (
            settings.micro_batch_size if isinstance(settings.micro_batch_size, int) else settings.batch_size
        )
        runner = Runner(forward, self.precision.exact, size, "micro_batch_size", torch.no_grad)
        both = np.stack(runner.outputs(lengths, batch_of, self.task.per_row))
        return Vectors(*np.split(both, [output_layer(network.model).in_features], 1))

    def _reading_head(self, call: Callable[[], Any]) -> tuple[Any, torch.Tensor]:
        """The result of `call`, and what the output layer read in it."""
        read: list[torch.Tensor] = []
        layer = output_layer(self.setup.network.model)
        with layer.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0])):
            return call(), read[0]
