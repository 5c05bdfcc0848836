"""Training with separated layers that stay as they are, so that each passage passes them only once."""

from collections.abc import Sequence

import numpy as np
import torch

from bertlab.models.decomposed.layout import Segment
from bertlab.models.decomposed.network import DecomposedNetwork


def keep_separated_layers(network: DecomposedNetwork, most_bytes: int) -> None:
    """Stop training them, and remember up to `most_bytes` of the cached text's states."""
    network.freeze(network.layout.sep_layers)
    for parameter in _shared_with_joint_layers(network):
        parameter.requires_grad_(False)
    if most_bytes:
        network.store = _Memory(network, most_bytes)


def _shared_with_joint_layers(network: DecomposedNetwork) -> list[torch.nn.Parameter]:
    """The weights in training that the states still depend on, such as a table of relative positions."""
    (states,) = network.encode([Segment("first", np.zeros((2, 1), np.int64).tobytes())])
    if not states.requires_grad:
        return []
    trained = [one for one in network.parameters() if one.requires_grad]
    gradients = torch.autograd.grad(states.sum(), trained, allow_unused=True)
    return [one for one, gradient in zip(trained, gradients, strict=True) if gradient is not None]


class _Memory:
    """A `SegmentStore` that works out what it lacks."""

    def __init__(self, network: DecomposedNetwork, most_bytes: int) -> None:
        self._network, self._room = network, most_bytes
        self._known: dict[Segment, np.ndarray] = {}

    def read(self, segments: Sequence[Segment]) -> dict[Segment, np.ndarray]:
        return {one: self._known[one] if one in self._known else self._encode(one) for one in segments}

    def _encode(self, segment: Segment) -> np.ndarray:
        """Alone and exactly, so that the states are the same whenever they are first needed."""
        network, was_training = self._network, self._network.training
        network.eval()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            states = network.encode([segment])[0].float().numpy().copy()
        network.train(was_training)
        if states.nbytes <= self._room:
            self._known[segment], self._room = states, self._room - states.nbytes
        return states
