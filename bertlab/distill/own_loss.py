"""A user's own terms of a student's loss: `distill.losses.NAME`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from bertlab.config.schema import Settings, validate
from bertlab.data.batch import Batch
from bertlab.errors import UserError
from bertlab.models.network import Output
from bertlab.training.parts import build

_BUILT_IN = ("label", "logit", "state")


class DistillationLoss(nn.Module):
    """Subclass this. Its parameters are trained and resumed with the student, and stay out of `model/`."""

    def setup(self, student: Any, teacher: Any) -> None:
        """Gets the two transformers configs, to make any parameters that depend on their sizes."""

    def count(self, batch: Batch) -> int:
        """How many items `forward` sums over. For tokens, return `batch.token_count`."""
        return len(batch)

    def forward(self, student: Output, teacher: Output, batch: Batch) -> Tensor:
        """A sum over the batch, never a mean: only the whole update knows the divisor.

        `states` has one [tokens, hidden] for each layer, lowest first, without a student's separated layers.
        The sequences lie end to end, with no padding, and `batch.inputs.lengths` has their lengths.
        """
        raise NotImplementedError


class WeightedLoss(NamedTuple):
    loss: DistillationLoss
    weight: float


class _Weight(Settings):
    weight: NonNegativeFloat = 1.0


def own_losses(nodes: Mapping[str, Mapping[str, Any] | None]) -> dict[str, WeightedLoss]:
    return {name: _own_loss(name, dict(node)) for name, node in nodes.items() if node}


def _own_loss(name: str, node: dict[str, Any]) -> WeightedLoss:
    key = f"distill.losses.{name}"
    if name in _BUILT_IN or not name.isidentifier():
        raise UserError(f"{key}: name it with letters, digits and _, and not {', '.join(_BUILT_IN)}.")
    weight = validate(_Weight, {"weight": node.pop("weight", 1.0)}, f"{key}.").weight
    if not isinstance(loss := build(node, key), DistillationLoss):
        raise UserError(
            f"{key} should be a bertlab.distill.DistillationLoss, or name one under {key}._target_."
        )
    return WeightedLoss(loss, weight)
