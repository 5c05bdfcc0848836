"""What the training layer asks of a task family."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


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

    def scored(self, rows: Any, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """Predictions and metrics, from `per_row` of every row of a split, in order."""
