"""Timing the steps of the real loops, and the yardsticks to hold them against."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from bertlab.data.batching import Update
from bertlab.models.network import Network
from bertlab.training.precision import Precision


class Step(NamedTuple):
    """One process's part in one update, or in one pass of an evaluation."""

    seconds: float
    waiting: float  # The part of `seconds` before its data was there.
    examples: int
    tokens: int
    flops: float  # Of the forward pass.


class Stopwatch(pl.Callback):
    """A step lasts from the end of the one before. The stopwatch's own work is left out."""

    def __init__(
        self, network: Network, device: torch.device, warmup: int, when_warm: Callable[[], Any] = lambda: None
    ) -> None:
        self._network, self._device, self._warmup, self._when_warm = network, device, warmup, when_warm
        self._steps: list[Step] = []
        self._started = self._arrived = 0.0

    @property
    def steps(self) -> list[Step]:
        return self._steps[self._warmup :]

    def start(self) -> None:
        if len(self._steps) == self._warmup:
            self._when_warm()
        self._started = now(self._device)

    def data_arrived(self) -> None:
        self._arrived = now(self._device)

    def step_ended(self, batches: Sequence[Any]) -> None:
        seconds, waiting = now(self._device) - self._started, self._arrived - self._started
        tokens = sum(batch.token_count for batch in batches)
        flops = sum(self._network.forward_flops(batch.inputs) for batch in batches)
        self._steps.append(Step(seconds, waiting, sum(map(len, batches)), tokens, flops))
        self.start()

    def on_train_start(self, *_: Any) -> None:
        self.start()

    def on_train_batch_start(self, *_: Any) -> None:
        self.data_arrived()

    def on_train_batch_end(
        self, _trainer: Any, _learner: Any, _outputs: Any, update: Update, *_: Any
    ) -> None:
        self.step_ended(update.batches)


def now(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def matrix_product_rate(precision: Precision) -> float:
    """The most FLOPs a second that a large product reaches here, in this number format."""
    device = precision.device
    size = 1024 if device.type == "cpu" else 8192
    dtype = precision.products
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    best = float("inf")
    for _ in range(10):
        started = now(device)
        left @ right.T
        best = min(best, now(device) - started)
    return 2 * size**3 / best


def counted_flops(network: Network, inputs: Any) -> int:
    """What PyTorch counts in a forward pass. It cannot see into fused attention, so that is switched off."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with ExitStack() as stack:
        stack.callback(network.train, network.training)
        for context in (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        counter = stack.enter_context(FlopCounterMode(display=False))
        network.eval()(inputs)
    return counter.get_total_flops()
