"""Optimizers that size each tensor's step by a norm over the whole tensor."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from bertlab.training.sharding import whole


class _Layerwise(torch.optim.Optimizer):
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

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class Lamb(_Layerwise):
    """You et al., 2020: Adam's direction, at the length of the tensor's weights.

    As in NVIDIA's BERT recipe, tensors without weight decay (biases, norms) take plain Adam steps.
    """

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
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
        size, length = whole(parameter.norm()), whole(direction.norm())
        return direction * torch.where((size > 0) & (length > 0), size / length, 1.0)


class NovoGrad(_Layerwise):
    """Ginsburg et al., 2019: momentum on gradients that are divided by their tensor's recent norm."""

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        state, (beta1, beta2) = self.state[parameter], group["betas"]
        square = whole(parameter.grad.norm()).square()
        if not state:
            state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(square))
        recent = state["exp_avg_sq"]
        recent.copy_(torch.where(recent == 0, square, recent.lerp(square, 1 - beta2)))
        update = (parameter.grad / (recent.sqrt() + group["eps"])).add_(
            parameter, alpha=group["weight_decay"]
        )
        return state["exp_avg"].mul_(beta1).add_(update)
