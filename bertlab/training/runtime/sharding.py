"""FSDP: weights and optimizer state split over the processes, and whole again in every file."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bertlab.errors import UserError
from bertlab.models.network import Network
from bertlab.training.runtime.world import World


def shard(network: Network, criterion: nn.Module, world: World) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if world.size == 1:
        raise UserError("strategy=fsdp splits the model over several processes. Give devices=2 or more.")
    if isinstance(network, FSDPModule):
        return
    mesh = init_device_mesh(world.device.type, (world.size,))
    for module in (*network.layers, network, criterion):
        if any(True for _ in module.parameters()):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)


def whole(tensor: Tensor) -> Tensor:
    """Every process must call this, in the same order."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def whole_state(state: Any) -> Any:
    """A state dict with every tensor whole and on the host."""
    if isinstance(state, Mapping):
        return {key: whole_state(value) for key, value in state.items()}
    return whole(state).cpu() if isinstance(state, Tensor) else state


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], unchanged: Container[str] = ()) -> None:
    current = module.state_dict()
    given = {name: _like(current.get(name), weight) for name, weight in weights.items()}
    module.load_state_dict({name: weight for name, weight in current.items() if name in unchanged} | given)


def load_optimizer(optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    per_parameter = {
        # Cloned, or the optimizer would go on working inside the mapped checkpoint file.
        index: {name: _like(parameters[index], value.clone()) for name, value in values.items()}
        for index, values in state["state"].items()
    }
    optimizer.load_state_dict({**state, "state": per_parameter})


def _like(sharded: Any, tensor: Tensor) -> Tensor:
    if not hasattr(sharded, "placements") or sharded.shape != tensor.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, sharded.device_mesh, sharded.placements, src_data_rank=None)
