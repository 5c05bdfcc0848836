"""What training minimises."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from bertlab.models.network import Network, Output
from bertlab.training.objective import Objective, Scores, Trainable

__all__ = ["Criterion", "KnownLoss", "Objective", "Scores", "Trainable"]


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
