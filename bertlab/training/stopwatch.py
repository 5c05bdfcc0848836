"""Timing the steps of the real loops, and the yardsticks to hold them against."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch

from bertlab.data.sampler import Update
from bertlab.models.network import Network
from bertlab.models.packed.kernels import linear
from bertlab.training.runtime.precision import Precision


class Step(NamedTuple):
    """One process's part in one update, or in one pass of an evaluation."""

    seconds: float
    waiting: float  # The part of `seconds` before its data was there.
    examples: int
    tokens: int
    flops: float  # Of the forward pass.


class Stopwatch(pl.Callback):
    """A step lasts from the end of the one before.

    A GPU notes the ends by itself. Waiting for it after each step would stop the host from running ahead,
    as it does in a real run.
    """

    def __init__(
        self, network: Network, device: torch.device, warmup: int, when_warm: Callable[[], Any] = lambda: None
    ) -> None:
        self._network, self._device, self._warmup, self._when_warm = network, device, warmup, when_warm
        self._timed: list[tuple[Any, Any, Step]] = []  # The marks of its start and its end, and the rest.
        self._mark: Any = None
        self._started = self._arrived = 0.0
        self.graphs, self.recording_seconds = 0, 0.0

    @property
    def steps(self) -> list[Step]:
        return self._all_steps()[self._warmup :]

    @property
    def warmup_steps(self) -> list[Step]:
        return self._all_steps()[: self._warmup]

    def start(self) -> None:
        if len(self._timed) == self._warmup:
            now(self._device)
            self._when_warm()
        self._mark, self._started = self._new_mark(), time.perf_counter()

    def data_arrived(self) -> None:
        self._arrived = time.perf_counter()

    def step_ended(self, batches: Sequence[Any]) -> None:
        end = self._new_mark()
        tokens = sum(batch.token_count for batch in batches)
        flops = sum(self._network.forward_flops(batch.inputs) for batch in batches)
        step = Step(0.0, self._arrived - self._started, sum(map(len, batches)), tokens, flops)
        self._timed.append((self._mark, end, step))
        if replayer := getattr(self._network, "replayer", None):
            self.graphs, self.recording_seconds = replayer.recording_count, replayer.recording_seconds
        self.start()

    def on_train_start(self, *_: Any) -> None:
        self.start()

    def on_train_batch_start(self, *_: Any) -> None:
        self.data_arrived()

    def on_train_batch_end(
        self, _trainer: Any, _learner: Any, _outputs: Any, update: Update, *_: Any
    ) -> None:
        self.step_ended(update.batches)

    def _new_mark(self) -> Any:
        if self._device.type != "cuda":
            return now(self._device)
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _all_steps(self) -> list[Step]:
        now(self._device)
        steps = []
        for start, end, step in self._timed:
            seconds = start.elapsed_time(end) / 1000 if self._device.type == "cuda" else end - start
            steps.append(step._replace(seconds=seconds, waiting=min(step.waiting, seconds)))
        return steps


def now(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def matrix_product_rate(precision: Precision) -> float:
    """The most FLOPs a second that a large product reaches here, in this number format, by either route."""
    device = precision.device
    size = 1024 if device.type == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=device, dtype=precision.products)
    best = float("inf")
    with precision.kernels():
        for product in (linear, torch.nn.functional.linear) * 10:
            started = now(device)
            product(left, right, None)
            best = min(best, now(device) - started)
    return 2 * size**3 / best


def counted_flops(network: Network, inputs: Any, precision: Precision) -> int:
    """What PyTorch counts in a forward pass. It cannot see into fused attention, so that is switched off."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    with ExitStack() as stack:
        stack.callback(network.train, network.training)
        for context in (
            torch.compiler.set_stance("force_eager"),
            precision.autocast(),
            sdpa_kernel(SDPBackend.MATH),
            torch.no_grad(),
        ):
            stack.enter_context(context)
        unknown = {
            torch.ops.aten.mkldnn_linear: lambda rows, weight, *_, **__: 2 * rows[0] * math.prod(weight)
        }
        counter = stack.enter_context(FlopCounterMode(display=False, custom_mapping=unknown))
        network.eval()(inputs)
    return counter.get_total_flops()
