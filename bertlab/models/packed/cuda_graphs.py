"""A network's forward and backward pass as two CUDA graphs, recorded once for each shape of batch.

The task's loss runs between the two in the ordinary way, so it may be any code. Each pass reads 16-bit
copies of the matrices, and leaves its gradients in one flat buffer that the parameters' `grad` are views of.
"""

import gc
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from bertlab.data.batch import Bundle
from bertlab.errors import first_line

_MOST_RECORDINGS = 128
# A graph keeps its memory, beside what the passes that are not replayed need. Passes so large gain nothing.
_LARGEST_SHARE_OF_MEMORY = 0.2
_ALIGNMENT = 64  # In elements, so that every view of a flat buffer suits vectorised kernels.


@dataclass(frozen=True)
class _Kind:
    """Apart from a batch's values, all that decides which kernels a pass launches."""

    layout: Hashable
    keep_states: tuple[int, ...]
    is_training: bool
    learns: bool
    adds: bool  # To the gradients of the update's earlier passes, instead of replacing them.


class Replayer:
    """The first batch of each kind runs directly, which also warms the kernels up. The second is recorded."""

    def __init__(
        self,
        network: nn.Module,
        compute: Callable[..., list[Tensor]],
        products: torch.dtype,
        failures: list[str],
    ) -> None:
        """A failed recording joins `failures`, after which no replayer that shares them uses a graph."""
        self.recording_seconds = 0.0
        self.failures = failures
        self._weights = _Weights(_Computation(network, compute), products)
        self._network = network
        self._recordings: dict[_Kind, _Recording] = {}
        self._sightings: Counter[_Kind] = Counter()
        self._largest_pass = 0  # In bytes.
        self._pool: Any = None
        # An input that needs a gradient, or autograd would not call back.
        self._anchor = torch.zeros((), requires_grad=True)

    @property
    def recording_count(self) -> int:
        return len(self._recordings)

    @property
    def flat_gradient(self) -> Tensor:
        return self._weights.flat_gradient

    def __call__(self, plan: Bundle[Any], keep_states: tuple[int, ...]) -> Sequence[Tensor]:
        """The outputs are overwritten by the next call."""
        learns = torch.is_grad_enabled() and bool(self._weights.trained)
        adds = learns and self._weights.claim_gradients()
        kind = _Kind(plan.layout, keep_states, self._network.training, learns, adds)
        self._sightings[kind] += 1
        if self._sightings[kind] == 2 and not self.failures and self._may_record():
            try:
                self._recordings[kind] = self._record(kind, plan)
            except RuntimeError as error:
                self._give_up(error)
        if self.failures:
            self._recordings.clear()
        if kind in self._recordings:
            return _Pass.apply(self._anchor, self._recordings[kind], plan)
        before = torch.cuda.memory_allocated()
        outputs = _Pass.apply(self._anchor, _Direct(self._weights, kind), plan)
        self._largest_pass = max(self._largest_pass, torch.cuda.memory_allocated() - before)
        return outputs

    def _may_record(self) -> bool:
        if not self.flat_gradient.is_cuda or len(self._recordings) == _MOST_RECORDINGS:
            return False
        torch.cuda.empty_cache()  # What stays reserved then belongs to tensors or to graphs.
        return self._largest_pass < _LARGEST_SHARE_OF_MEMORY * torch.cuda.mem_get_info()[0]

    def _record(self, kind: _Kind, plan: Bundle[Any]) -> "_Recording":
        torch.cuda.synchronize()
        started = time.perf_counter()
        # One pool will do, because a pass ends before the next begins.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # The collector might free another graph, which would spoil this one. A capture that fails would
        # leave its own stream current.
        with _without_garbage_collection(), torch.cuda.stream(torch.cuda.current_stream()):
            recording = _Recording(_Direct(self._weights, kind), plan, self._pool)
        self.recording_seconds += time.perf_counter() - started
        return recording

    def _give_up(self, error: RuntimeError) -> None:
        self.failures.append(first_line(error) or type(error).__name__)
        if self.flat_gradient.is_cuda:  # The generator's state would still count as being captured.
            generator = torch.cuda.default_generators[self.flat_gradient.device.index]
            generator.graphsafe_set_state(generator.clone_state())


class _Computation(nn.Module):
    """`functional_call` takes nothing but a module's `forward`."""

    def __init__(self, network: nn.Module, compute: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.network, self.forward = network, compute


class _Weights:
    """Stand-ins for the parameters: copies in the products' format for linear layers, aliases for the rest.

    Autocast would cast each matrix and each gradient by a kernel of its own, in every pass.
    """

    def __init__(self, computation: _Computation, products: torch.dtype) -> None:
        self._computation, self._products = computation, products
        modules = list(computation.modules())
        in_others = {
            one for module in modules if not isinstance(module, nn.Linear) for one in module.parameters(False)
        }
        named = dict(computation.named_parameters())
        self._stand_ins: dict[str, Tensor] = {
            name: nn.Parameter(
                one.detach() if one in in_others else one.detach().to(products), one.requires_grad
            )
            for name, one in named.items()
        }
        # The copies come first, because a `_foreach` call is fast only within one format.
        names = sorted(
            (name for name in named if named[name].requires_grad), key=lambda n: named[n] in in_others
        )
        self.trained: list[Tensor] = [named[name] for name in names]
        self._leaves = [self._stand_ins[name] for name in names]
        self._copy_count = sum(
            leaf.dtype != one.dtype for leaf, one in zip(self._leaves, self.trained, strict=True)
        )
        sizes = [one.numel() + -one.numel() % _ALIGNMENT for one in self.trained]
        self.flat_gradient = next(iter(named.values())).new_zeros(sum(sizes))
        self._gradients = [
            part[: one.numel()].view_as(one)
            for one, part in zip(self.trained, self.flat_gradient.split(sizes) if sizes else [], strict=True)
        ]

    def claim_gradients(self) -> bool:
        """Make the parameters' gradients the buffer's, and say whether an earlier pass has filled it."""
        if self.trained[0].grad is self._gradients[0]:
            return True
        for parameter, gradient in zip(self.trained, self._gradients, strict=True):
            parameter.grad = gradient
        return False

    def forward(self, plan: Bundle[Any], kind: _Kind) -> list[Tensor]:
        if self._copy_count and not kind.adds:  # The optimizer may have stepped since the last pass.
            with torch.no_grad():
                torch._foreach_copy_(self._leaves[: self._copy_count], self.trained[: self._copy_count])
        device = plan.buffer.device.type
        # Autocast's cache would hand a graph a tensor that was made outside it.
        autocast = torch.autocast(
            device, self._products, torch.is_autocast_enabled(device), cache_enabled=False
        )
        with torch.set_grad_enabled(kind.learns), autocast:
            return functional_call(self._computation, self._stand_ins, (plan.contents(), kind.keep_states))

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor], kind: _Kind) -> None:
        live = [pair for pair in zip(outputs, gradients, strict=True) if pair[0].requires_grad]
        outputs, gradients = zip(*live, strict=True)
        with torch.autocast(outputs[0].device.type, enabled=False):
            found = torch.autograd.grad(outputs, self._leaves, gradients, materialize_grads=True)
        for part in (slice(self._copy_count), slice(self._copy_count, None)):
            if found[part]:
                (torch._foreach_add_ if kind.adds else torch._foreach_copy_)(
                    self._gradients[part], found[part]
                )


class _Direct:
    """One pass, launched kernel by kernel."""

    def __init__(self, weights: _Weights, kind: _Kind) -> None:
        self._weights, self.kind = weights, kind
        self._outputs: list[Tensor] = []

    def forward(self, plan: Bundle[Any]) -> list[Tensor]:
        self._outputs = self._weights.forward(plan, self.kind)
        return [output.detach() for output in self._outputs]

    def backward(self, gradients: Sequence[Tensor]) -> None:
        outputs, self._outputs = self._outputs, []
        self._weights.backward(outputs, gradients, self.kind)


class _Recording:
    """The same pass as graphs. They draw dropout from the generator's state at the time of each replay."""

    def __init__(self, direct: _Direct, plan: Bundle[Any], pool: Any) -> None:
        self._plan = replace(plan, buffer=plan.buffer.clone())
        self._forward, self._backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the device.
        with torch.cuda.graph(self._forward, pool, capture_error_mode="thread_local"):
            self._outputs = direct.forward(self._plan)
        if direct.kind.learns:
            self._gradients = [torch.empty_like(output) for output in self._outputs]
            with torch.cuda.graph(self._backward, pool, capture_error_mode="thread_local"):
                direct.backward(self._gradients)

    def forward(self, plan: Bundle[Any]) -> list[Tensor]:
        self._plan.buffer.copy_(plan.buffer)
        self._forward.replay()
        return [output.detach() for output in self._outputs]

    def backward(self, gradients: Sequence[Tensor]) -> None:
        for own, gradient in zip(self._gradients, gradients, strict=True):
            own.copy_(gradient)
        self._backward.replay()


class _Pass(torch.autograd.Function):
    """Shows autograd a whole pass as one step, which deals with its weights' gradients by itself."""

    @staticmethod
    def forward(
        ctx: Any, _anchor: Tensor, way: _Direct | _Recording, plan: Bundle[Any]
    ) -> tuple[Tensor, ...]:
        ctx.way = way
        return tuple(way.forward(plan))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ctx.way.backward(gradients)
        return None, None, None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
