"""The faster ways to run a network, each of which needs certain hardware and settings."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.models.network import Network
from bertlab.models.packed.network import PackedNetwork
from bertlab.training.runtime.precision import Precision


@dataclass(frozen=True)
class FastPaths:
    flash_attention: bool
    cuda_graphs: bool
    compile: bool

    @classmethod
    def choose(cls, settings: TrainSettings, network: Network, precision: Precision) -> Self:
        """A switch that cannot work here is refused. CUDA graphs bring flash attention with them."""
        obstacle = _flash_obstacle(network, precision)
        if settings.flash_attention and obstacle:
            raise UserError(f"flash_attention=true needs {obstacle}.")
        if settings.cuda_graphs and (obstacle := obstacle or _graph_obstacle(settings)):
            raise UserError(f"cuda_graphs=true needs {obstacle}.")
        graphs = bool(settings.cuda_graphs)
        return cls(graphs or bool(settings.flash_attention), graphs, settings.compile)

    def enable_kernels(self, networks: Sequence[Network]) -> None:
        for network in networks:
            if self.flash_attention:
                network.enable_flash_attention()
            if self.compile:
                network.enable_compilation()

    @contextmanager
    def replaying(self, networks: Sequence[Network], precision: Precision) -> Iterator[None]:
        """A graph holds the addresses of the weights, so it lasts only while those stay where they are."""
        replayed = [one for one in networks if isinstance(one, PackedNetwork) and one.uses_flash_attention]
        for network in replayed if self.cuda_graphs else []:
            network.enable_cuda_graphs(precision.products)
        try:
            yield
        finally:
            for network in replayed:
                network.replayer = None


def _flash_obstacle(network: Network, precision: Precision) -> str | None:
    if not precision.suits_flash_attention:
        return "an NVIDIA GPU of the Ampere generation or later, and precision=bf16 or 16"
    if not network.suits_flash_attention:
        return "an encoder on the packed path, with a head size that is a multiple of 8, up to 256"
    return None


def _graph_obstacle(settings: TrainSettings) -> str | None:
    if settings.flash_attention is False:
        return "flash attention. Leave out flash_attention=false"
    if settings.strategy == "fsdp":
        return "weights that stay in place. Leave out strategy=fsdp"
    if settings.gradient_checkpointing:
        return "a single forward pass. Leave out gradient_checkpointing=true"
    return None
