"""LAMB (You et al., 2020): Adam's direction, with each tensor's step scaled to the size of its weights."""

from collections.abc import Iterable
from typing import Any

import torch


class Lamb(torch.optim.Optimizer):
    """As in NVIDIA's BERT recipe, tensors without weight decay (biases, norms) take plain Adam steps."""

    def __init__(self, groups: Iterable[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps, "weight_decay": 0.0})

    def step(self, closure: Any = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(self._direction(parameter, group), alpha=group["lr"])
        return loss

    def _direction(self, parameter: Any, group: dict[str, Any]) -> torch.Tensor:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        if not state:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            state.update(moments, step=torch.zeros((), dtype=torch.float64))
        step = state["step"].add_(1).item()
        mean = state["exp_avg"].lerp_(parameter.grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(parameter.grad, parameter.grad, value=1 - beta2)
        direction = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt_() + group["eps"])
        if not group["weight_decay"]:
            return direction
        direction.add_(parameter, alpha=group["weight_decay"])
        size, length = parameter.norm(), direction.norm()
        return direction * torch.where((size > 0) & (length > 0), size / length, 1.0)
