"""Running out of memory, choosing a micro-batch size that does not, and measuring the peak."""

import gc
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from bertlab.errors import OutOfMemory

log = logging.getLogger(__name__)

# The backward pass and the allocator need room beyond what the forward pass keeps.
_ACTIVATION_MARGIN = 1.5


@contextmanager
def explaining_out_of_memory(micro_batch_size: int, key: str = "micro_batch_size") -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        if micro_batch_size > 1:
            advice = f"Try {key}={micro_batch_size // 2}, which gives the same result."
        else:
            advice = "Try a lower data.max_length or, to train, gradient_checkpointing=true or strategy=fsdp."
        raise OutOfMemory(f"Out of memory with {micro_batch_size} examples in a pass. {advice}") from error


def find_micro_batch_size(module: nn.Module, loss_of_longest: Callable[[int], Tensor], most: int) -> int:
    """The most rows, up to `most`, that fit when they are the longest of the data.

    A system that runs out of main memory kills the process instead of raising an error, so the size is
    first estimated from what one row keeps for the backward pass, and only then tried.
    """
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    gradient_bytes = sum(parameter.nbytes for parameter in trained)
    per_row = _kept_bytes(module, lambda: loss_of_longest(1)) * _ACTIVATION_MARGIN
    spare = _free_bytes(trained[0].device) - 3 * gradient_bytes  # Gradients and Adam's two moments.
    size = max(1, min(most, int(spare / per_row)))
    while size > 1:
        try:
            with explaining_out_of_memory(size):
                _try_update(trained, lambda: loss_of_longest(size))  # noqa: B023
            break
        except OutOfMemory:
            size //= 2
        finally:
            module.zero_grad()
        gc.collect()
    return size


def peak_memory_mb(device: torch.device) -> float | None:
    """The most that tensors took on a GPU, or else that this process kept in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # Linux's getrusage would count the process that started this one.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 2**10
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


def _is_out_of_memory(error: BaseException) -> bool:
    by_type = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return by_type or any(
        text in str(error) for text in ("DefaultCPUAllocator", "out of memory", "bad_alloc")
    )


def _try_update(trained: list[nn.Parameter], loss: Callable[[], Tensor]) -> None:
    moments = [torch.empty_like(parameter) for parameter in trained * 2]
    for parameter in trained:  # From the second pass of an update on, the gradients exist already.
        parameter.grad = torch.zeros_like(parameter)
    loss().backward()
    del moments


def _kept_bytes(module: nn.Module, forward: Callable[[], Tensor]) -> int:
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(size for address, size in kept.items() if address not in weights)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # A container's limit, where there is one.
        free = min(
            free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss
        )
    return free
