"""The optimizer and its learning-rate schedule."""

import math
from collections import defaultdict

import torch
from torch import nn

from bertlab.errors import UserError
from bertlab.models.network import Network
from bertlab.settings import OptimSettings, ScheduleSettings


def build_optimizer(network: Network, criterion: nn.Module, settings: OptimSettings) -> torch.optim.Optimizer:
    """Each group has an `lr_scale`, by which `set_learning_rate` multiplies the schedule's rate."""
    scales: dict[nn.Parameter, float] = {}
    if settings.layer_decay is not None:
        for depth, level in enumerate(reversed(network.parameters_by_depth())):
            scales |= dict.fromkeys(level, settings.layer_decay**depth)
    groups = defaultdict(list)
    for parameter in (*network.parameters(), *criterion.parameters()):
        if parameter.requires_grad:
            is_bias_or_norm = parameter.ndim < 2
            groups[scales.get(parameter, 1.0), 0.0 if is_bias_or_norm else settings.weight_decay].append(
                parameter
            )
    return torch.optim.AdamW(
        [
            {"params": members, "lr_scale": scale, "weight_decay": decay}
            for (scale, decay), members in groups.items()
        ],
        betas=settings.betas,
        eps=settings.eps,
        fused=True,
    )


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


class Schedule:
    """The learning rate as a function of the number of updates made. It has no state to save."""

    def __init__(self, settings: ScheduleSettings, peak: float, total_steps: int) -> None:
        self._shape, self._peak, self._total = settings.name, peak, total_steps
        warmup = settings.warmup
        self._warmup = warmup if isinstance(warmup, int) else int(warmup * total_steps)
        if isinstance(warmup, int) and warmup > total_steps:
            raise UserError(f"schedule.warmup={warmup} updates is longer than the run's {total_steps}.")

    def __call__(self, step: int) -> float:
        if step < self._warmup:
            return self._peak * step / self._warmup
        remaining = (self._total - step) / (self._total - self._warmup)
        factors = {"linear": remaining, "cosine": (1 - math.cos(math.pi * remaining)) / 2, "constant": 1.0}
        return self._peak * factors[self._shape]
