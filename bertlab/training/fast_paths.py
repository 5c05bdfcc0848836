"""Flash attention and CUDA graphs: where they are on, and the check before a run relies on them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError, first_line
from bertlab.models.architectures.base import OWN_HEAD
from bertlab.models.network import Network
from bertlab.models.packed.network import PackedNetwork
from bertlab.training.module import Learner
from bertlab.training.parts import has_own_callbacks
from bertlab.training.runtime import sharding
from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

# On an H100, recording the graphs took as long as they saved in 50 updates.
FEWEST_UPDATES_FOR_GRAPHS = 100
# A fast path may stray from the exact gradient three times as far as the plain path does in the same
# precision, plus a little. One number may be near exact by chance, so the loss has a fixed tolerance.
_GRADIENT_SLACK, _GRADIENT_TOLERANCE, _LOSS_TOLERANCE = 3.0, 1e-3, 0.02
_ROUNDING_OF_16_BIT_WEIGHTS = 0.03
_LOSS_SCALE = 256.0  # Keeps fp16 gradients from vanishing.


@dataclass(frozen=True)
class FastPaths:
    flash_attention: bool = False
    cuda_graphs: bool = False

    @classmethod
    def choose(
        cls,
        settings: TrainSettings,
        networks: Sequence[Network],
        precision: Precision,
        processes: int,
        updates: float,
    ) -> Self:
        """Unless the settings say, each is on where it has passed on a card. The first network is trained."""
        obstacle = _flash_obstacle(networks[0], precision)
        if settings.flash_attention and obstacle:
            raise UserError(f"flash_attention=true needs {obstacle}.")
        if (obstacle_to_graphs := obstacle or _graph_obstacle(settings)) and settings.cuda_graphs:
            raise UserError(f"cuda_graphs=true needs {obstacle_to_graphs}.")
        is_proven = (
            all(map(_is_proven, networks))
            and precision.weights == torch.float32
            and settings.strategy != "fsdp"
            and not settings.lora.rank
        )
        graphs = settings.cuda_graphs
        if graphs is None:
            # A callback may freeze weights or hook a module, and a recorded graph would notice neither.
            is_usual = processes == 1 and not has_own_callbacks(settings)
            pays = updates >= FEWEST_UPDATES_FOR_GRAPHS
            graphs = is_proven and is_usual and pays and not obstacle_to_graphs
        flash = is_proven and not obstacle if settings.flash_attention is None else settings.flash_attention
        return cls(flash or graphs, graphs)

    def as_before(self, settings: TrainSettings, earlier: Sequence[str]) -> Self:
        """For a resumed run. A default turns nothing on that was off, as dropout would draw other masks."""
        kept = {
            name: is_on and (name in earlier or bool(getattr(settings, name)))
            for name, is_on in asdict(self).items()
        }
        return type(self)(kept["flash_attention"] or kept["cuda_graphs"], kept["cuda_graphs"])

    @contextmanager
    def applied(self, networks: Sequence[Network], precision: Precision) -> Iterator[None]:
        """A graph holds the addresses of the weights, so it lasts only while those stay where they are."""
        packed = [one for one in networks if isinstance(one, PackedNetwork)]
        before = [(one.uses_flash_attention, one.replayer) for one in packed]
        failures: list[str] = []
        for network in packed:
            network.uses_flash_attention = self.flash_attention and network.suits_flash_attention
            network.replayer = None
            if self.cuda_graphs and network.uses_flash_attention:
                network.enable_cuda_graphs(precision.products, failures)
        try:
            yield
        finally:
            for network, state in zip(packed, before, strict=True):
                network.uses_flash_attention, network.replayer = state

    def checked(self, learner: Learner, load_batch: Callable[[], Any]) -> Self:
        """Those that give the plain path's loss and gradient on one batch. Every process must call this."""
        if not self.flash_attention:
            return self
        batch, precision = load_batch(), learner.number_format
        with _without_dropout(learner):
            exact = _run(learner, batch, PLAIN, precision.exact)
            rounding = exact.distance(_run(learner, batch, PLAIN, precision))
            if precision.weights.itemsize == 2:  # There is no exact result to measure it by.
                rounding = _ROUNDING_OF_16_BIT_WEIGHTS

            def fault_of(paths: FastPaths) -> str | None:
                try:
                    fault = exact.mismatch(_run(learner, batch, paths, precision), rounding)
                except RuntimeError as error:
                    fault = f"it fails with: {first_line(error)}"
                return next(filter(None, learner.world.exchange(fault)), None)

            if fault := fault_of(replace(self, cuda_graphs=False)):
                log.warning("This run takes the plain path instead of flash attention, as %s.", fault)
                return type(self)()
            if self.cuda_graphs and (fault := fault_of(self)):
                log.warning("This run takes the plain path instead of a CUDA graph, as %s.", fault)
                return replace(self, cuda_graphs=False)
        return self


PLAIN = FastPaths()


def _flash_obstacle(network: Network, precision: Precision) -> str | None:
    if not precision.suits_flash_attention:
        return "an NVIDIA GPU of the Ampere generation or later, and precision=bf16 or 16"
    if not (isinstance(network, PackedNetwork) and network.suits_flash_attention):
        return (
            "an encoder on the packed path without a score bias, and with a head size that is a multiple of "
            "8, up to 256"
        )
    return None


def _graph_obstacle(settings: TrainSettings) -> str | None:
    if settings.flash_attention is False:
        return "flash attention. Leave out flash_attention=false"
    if settings.strategy == "fsdp":
        return "weights that stay in place. Leave out strategy=fsdp"
    if settings.gradient_checkpointing:
        return "a single forward pass. Leave out gradient_checkpointing=true"
    return None


def _is_proven(network: Network) -> bool:
    has_usual_head = network.head != "embedding" and not getattr(network.model.config, OWN_HEAD, None)
    return isinstance(network, PackedNetwork) and network.architecture.is_proven_on_gpu and has_usual_head


class _Result(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]

    def distance(self, other: Self) -> float:
        """Of the other's gradient, as a share of this one's norm."""
        errors = (one - other.gradients.get(name, 0) for name, one in self.gradients.items())
        return _norm(errors) / (_norm(iter(self.gradients.values())) or 1.0)

    def mismatch(self, other: Self, rounding: float) -> str | None:
        """Written so that NaN is a mismatch too."""
        if not abs(other.loss - self.loss) <= _LOSS_TOLERANCE * max(abs(self.loss), 1.0):
            return f"its loss on a test batch is {other.loss:.4g} instead of {self.loss:.4g}"
        if not (distance := self.distance(other)) <= _GRADIENT_SLACK * rounding + _GRADIENT_TOLERANCE < 1:
            return f"its gradient on a test batch is off by {distance:.1%} (rounding: {rounding:.1%})"
        return None


def _norm(tensors: Iterator[Tensor]) -> float:
    """One at a time, so that the check needs no third copy of the gradient."""
    return float(torch.stack([sharding.whole(one.norm(dtype=torch.float32)) for one in tensors]).norm())


def _run(learner: Learner, batch: Any, paths: FastPaths, precision: Precision) -> _Result:
    network, criterion = learner.network, learner.criterion
    counts = criterion.counts(batch)
    with paths.applied([network, *criterion.networks], precision), precision.kernels():
        # A graph is recorded when a shape comes again. Other tokens show one that has kept its inputs.
        other = replace(batch, inputs=replace(batch.inputs, host_tokens=batch.inputs.host_tokens // 2))
        for one in [other, other, batch, batch] if paths.cuda_graphs else [batch]:
            learner.zero_grad()
            with precision.autocast():
                totals = criterion(network(one.inputs, criterion.keep_states), one)
            terms = [
                criterion.weight(term) * total / max(counts.get(term, 1), 1) for term, total in totals.items()
            ]
            loss = torch.stack(terms).sum()
            (loss * _LOSS_SCALE).backward()
        if learner.replayer and learner.replayer.failures:
            raise RuntimeError(learner.replayer.failures[0])
    named = learner.named_parameters()
    return _Result(loss.item(), {name: one.grad for name, one in named if one.grad is not None})


@contextmanager
def _without_dropout(learner: Learner) -> Iterator[None]:
    """Each kernel draws its own masks."""
    learner.eval()
    try:
        yield
    finally:
        learner.train().zero_grad()
