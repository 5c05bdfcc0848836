"""The optimizer and its parameter groups."""

import inspect
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bertlab.config.settings import OptimSettings
from bertlab.errors import UserError
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.network import Network
from bertlab.runs.trust import TARGET
from bertlab.training.parts import build
from bertlab.training.runtime.sharding import whole

_USUAL_MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-6}  # As in conf/optim/adamw.yaml.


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


def build_optimizer(
    network: Network, criterion: nn.Module, settings: OptimSettings, joint_scale: float | None = None
) -> torch.optim.Optimizer:
    """Each group has an `lr_scale`, by which `set_learning_rate` multiplies the schedule's rate."""
    scales: dict[nn.Parameter, float] = {}
    if settings.layer_decay is not None:
        for depth, level in enumerate(reversed(network.parameters_by_depth())):
            scales |= dict.fromkeys(level, settings.layer_decay**depth)
    if joint_scale is not None and isinstance(network, DecomposedNetwork):
        for level in network.parameters_by_depth()[network.layout.sep_layers + 1 :]:
            scales |= {parameter: scales.get(parameter, 1.0) * joint_scale for parameter in level}
    groups = defaultdict(list)
    for parameter in (*network.parameters(), *criterion.parameters()):
        if parameter.requires_grad:
            decays = parameter.ndim >= 2 or settings.name == "novograd"  # Else it is a bias or a norm.
            groups[scales.get(parameter, 1.0), settings.weight_decay if decays else 0.0].append(parameter)
    options = [
        {"params": members, "lr": 0.0, "lr_scale": scale, "weight_decay": decay}
        for (scale, decay), members in groups.items()
    ]
    if settings.own_part:
        return _own_optimizer(options, settings)
    if settings.name == "adamw":
        return torch.optim.AdamW(options, betas=settings.betas, eps=settings.eps, fused=True)
    return {"lamb": Lamb, "novograd": NovoGrad}[settings.name](options, settings.betas, settings.eps)


def _own_optimizer(groups: list[dict[str, Any]], settings: OptimSettings) -> torch.optim.Optimizer:
    """`optim.betas` and `optim.eps` go to a class that is named, if it takes them."""
    make = build(settings.own_part | {"_partial_": True}, "optim")
    if not callable(make):
        raise UserError(
            "optim should be a class or a function that makes an optimizer from parameter groups."
        )
    for key in {"lr", "weight_decay"} & getattr(make, "keywords", {}).keys():
        raise UserError(f"bertlab sets the optimizer's {key} itself. Use the keys lr and optim.weight_decay.")
    known = inspect.signature(getattr(make, "func", make)).parameters
    given: dict[str, Any] = {"lr": 1.0} if "lr" in known else {}  # The schedule replaces it.
    for key, usual in _USUAL_MOMENTS.items():
        if TARGET in settings.own_part and key in known and type(known[key].default) is type(usual):
            given[key] = getattr(settings, key)
        elif getattr(settings, key) != usual:
            raise UserError(f"This optimizer is not given optim.{key}. Leave that out.")
    try:
        optimizer = make(groups, **given)
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot make the optimizer: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"optim should make a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def prepare_step(
    optimizer: torch.optim.Optimizer, gradients: list[Tensor], norm: Tensor, limit: float | None
) -> bool:
    """Clip the gradients to `limit`, and say whether to call `step`: not unless their norm is finite.

    A fused optimizer does both by itself, on the device. For others the host waits.
    """
    # Never NaN, which would reach the rows of a `TableGradient` that must stay zero.
    excess = ((norm + 1e-6) / limit).clamp(min=1).nan_to_num(1.0) if limit else None
    is_fused = optimizer.defaults.get("fused") and norm.device.type != "mps"  # Apple's kernel may do neither.
    divides = is_fused and norm.dtype == torch.float32
    if excess is not None and not divides:
        torch._foreach_div_(gradients, excess)
    if is_fused:
        vars(optimizer).update(found_inf=(~norm.isfinite()).float(), grad_scale=excess if divides else None)
    return is_fused or bool(norm.isfinite())


class TableGradient:
    """The dense gradient of a word table, at the cost of only those rows that an update reads.

    The table may be half of the weights, and autograd would fill a new gradient of its size in every pass.
    Here sparse gradients are added into one buffer, which stays zero elsewhere.
    """

    def __init__(self, table: nn.Embedding, is_shared: bool) -> None:
        """`is_shared`: whether the user's own code may write to any row of the gradient."""
        table.sparse = True
        self.weight, self._is_shared = table.weight, is_shared
        self._buffer = torch.zeros_like(table.weight)
        self._is_read = torch.zeros(len(table.weight), dtype=torch.bool)
        table.weight.register_hook(self._note_rows)

    def reset(self) -> None:
        """In place of `zero_grad`."""
        if self._is_shared:
            self._buffer.zero_()
        else:
            self._buffer.index_fill_(0, self._is_read.nonzero()[:, 0], 0)
        self._is_read.fill_(False)
        self.weight.grad = self._buffer if self.weight.requires_grad else None  # A callback may freeze it.

    def read_rows(self) -> Tensor:
        """[rows that were read, hidden]: all that counts toward the gradient's norm."""
        assert self.weight.grad is not None
        if self._is_shared:
            self._is_read |= self.weight.grad.any(1)
        return self.weight.grad.index_select(0, self._is_read.nonzero()[:, 0])

    def _note_rows(self, gradient: Tensor) -> Tensor:
        gradient = gradient.coalesce() if gradient.is_sparse else gradient
        self._is_read[gradient.indices()[0] if gradient.is_sparse else slice(None)] = True
        return gradient
