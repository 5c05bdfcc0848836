"""The optimizer and its parameter groups."""

from collections import defaultdict

import torch
from torch import nn

from bertlab.models.network import Network
from bertlab.settings import OptimSettings
from bertlab.training.lamb import Lamb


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
    options = [
        {"params": members, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), members in groups.items()
    ]
    if settings.name == "lamb":
        return Lamb(options, settings.betas, settings.eps)
    return torch.optim.AdamW(options, betas=settings.betas, eps=settings.eps, fused=True)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]
