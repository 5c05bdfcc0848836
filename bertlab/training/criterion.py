"""What the training layer asks of a task family."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from bertlab.models.network import Network, Output


class Objective(NamedTuple):
    """The metric that selects a checkpoint and that sweeps optimise."""

    name: str
    maximize: bool = True
    positive: str | None = None  # For F1, the class that it is about.
    beside: Sequence[str] = ()  # Other metrics that a comparison shows. Sub-scores would crowd its table.


@dataclass
class Scores:
    """All that comes of running a model over one split."""

    predictions: list[dict[str, Any]]
    metrics: dict[str, float | None] = field(default_factory=dict)  # None where one is undefined.
    files: dict[str, str] = field(default_factory=dict)  # A benchmark's official files, by name.
    classes: dict[str, Any] = field(default_factory=dict)  # Each one's scores and confusions.
    warnings: list[str] = field(default_factory=list)
    calibration: Any = None  # Fitted on this split. That of the selecting split is stored with the model.


class Trainable(Protocol):
    """The part of `bertlab.tasks.base.Task` that a loop and an evaluator use."""

    @property
    def objective(self) -> Objective: ...

    def counts(self, batch: Any) -> Mapping[str, int]:
        """For each loss term, how many items its sum covers."""

    def losses(self, logits: Any, batch: Any) -> Mapping[str, Tensor]:
        """Each loss term as a sum, never a mean: only the whole update knows the divisor.

        A term whose name ends in `accuracy` is only logged.
        """

    def derived(self, means: Mapping[str, float]) -> Mapping[str, float]:
        """Further values from those of the curve or the throughput, such as a perplexity from its loss."""

    def per_row(self, logits: Any, batch: Any) -> Sequence[np.ndarray]:
        """Each row's own logits, on the host."""

    def score(self, rows: Any, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """Predictions and metrics, from `per_row` of every row of a split, in order."""


class KnownLoss(NamedTuple):
    """One pass's share of a loss that was worked out over the whole update."""

    value: Tensor
    gradient: Tensor  # By the pass's logits.

    def __call__(self, logits: Tensor) -> Tensor:
        product = (logits * self.gradient).sum()
        return product - product.detach() + self.value


class Criterion(nn.Module):
    """What training minimises: the weighted sum of each term over its count. This one is the task's own."""

    keep_states: Sequence[int] = ()  # The layers whose outputs `forward` reads.

    def __init__(self, task: Trainable) -> None:
        super().__init__()
        self.task = task
        self.known: KnownLoss | None = None  # For the next pass.

    @property
    def networks(self) -> Sequence[Network]:
        """Those that it runs by itself, such as a teacher."""
        return ()

    def weight(self, term: str) -> float:
        return 0.0 if term.endswith("accuracy") else 1.0

    def counts(self, batch: Any) -> Mapping[str, int]:
        return self.task.counts(batch)

    def labelled_part(self, logits: Any, batch: Any) -> tuple[Any, Any] | None:
        return logits, batch

    def forward(self, output: Output, batch: Any) -> Mapping[str, Tensor]:
        if self.known is not None:
            return {"label": self.known(output.logits)}
        return self.task.losses(output.logits, batch)
