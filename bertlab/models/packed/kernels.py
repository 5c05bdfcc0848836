"""Linear layers and dropout that reach the fastest of each device's kernels."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_IMAGES = 16  # With fewer, and one thread, PyTorch would not hand a 1x1 convolution to oneDNN.
_FEWEST_ROWS = 64  # Below this, reordering the weights for a convolution costs more than it gains.
_TENSOR_CORE_WIDTH, _NARROWEST_VOCABULARY = 64, 1024
_DROPOUT_LEVELS = 2**16

# MKL, which PyTorch's 32-bit products use, runs at half of oneDNN's rate on AMD's processors with AVX-512.
# With AVX2 alone they are level, except that oneDNN takes over three times as long for a weight's gradient.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def use_fast_kernels(model: nn.Module) -> None:
    """In place, so that names stay and tied weights stay tied."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear
        elif type(module) is nn.Dropout:
            module.__class__ = Dropout


class Linear(nn.Linear):
    _cast: tuple[Any, Tensor, Tensor | None] | None = None  # What it was made from, a weight and a bias.

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, *self.operands())

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias. Autocast casts them anew in each pass, and prediction only once."""
        device = self.weight.device
        if device.type == "meta" or not torch.is_autocast_enabled(device.type):
            return self.weight, self.bias
        dtype = torch.get_autocast_dtype(device.type)
        if self.training or not _is_only_predicting() or self.weight.dtype == dtype:
            return self.weight, self.bias
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # A graph would outlive it.
            return self.weight, self.bias
        origin = [dtype, *((one.data_ptr(), one.is_inference() or one._version) for one in self.parameters())]
        if self._cast is None or self._cast[0] != origin:
            self._cast = origin, self.weight.to(dtype), None if self.bias is None else self.bias.to(dtype)
        return self._cast[1:]

    def train(self, mode: bool = True) -> Self:
        if mode:  # A fused optimizer changes weights without counting up their version.
            self._cast = None
        return super().train(mode)


def project(rows: Tensor, *layers: nn.Module) -> Tensor:
    """The outputs of several layers side by side: as a rule, one product. A wrapped layer runs by itself."""
    plain: list[Any] = [one.operands() for one in layers if type(one) is Linear and one.bias is not None]
    # Joining the weights copies them, which for a few rows costs more than joining the outputs.
    if len(plain) < len(layers) or (rows.is_cpu and _is_only_predicting() and len(rows) < rows.shape[1]):
        return torch.cat([layer(rows) for layer in layers], 1)
    weights, biases = zip(*plain, strict=True)
    return linear(rows, torch.cat(weights), torch.cat(biases))


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs = len(weight)
    if _suits_onednn(rows) and _is_only_predicting():  # This way, oneDNN reads the weights where they lie.
        return functional.linear(rows.to_mkldnn(), weight, bias).to_dense()
    if _suits_onednn(rows) and len(rows) >= _FEWEST_ROWS:  # As a 1x1 convolution, autograd's way to oneDNN.
        images = rows.reshape(_IMAGES, -1, 1, rows.shape[1]).permute(0, 3, 1, 2)
        return (
            functional.conv2d(images, weight[..., None, None], bias).permute(0, 2, 3, 1).reshape(-1, outputs)
        )
    if rows.is_cuda and outputs > _NARROWEST_VOCABULARY and (missing := -outputs % _TENSOR_CORE_WIDTH):
        bias = None if bias is None else functional.pad(bias, (0, missing))
        return functional.linear(rows, functional.pad(weight, (0, 0, 0, missing)), bias)[..., :outputs]
    return functional.linear(rows, weight, bias)


def _suits_onednn(rows: Tensor) -> bool:
    is_float32 = rows.is_cpu and rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (PREFERS_ONEDNN and is_float32 and rows.ndim == 2 and rows.numel()):
        return False
    return len(rows) < _FEWEST_ROWS or len(rows) % _IMAGES == 0  # Each shape costs it a new kernel.


def _is_only_predicting() -> bool:
    """Neither autograd nor the compiler is to see a kept copy, or a tensor in oneDNN's layout."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def dropout(values: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training mode, with several times faster random numbers on a CPU."""
    if rate == 0 or values.device.type != "cpu":
        return functional.dropout(values, rate)
    return (values * dropout_mask(values, rate)).mul_(dropout_scale(rate))


@torch.compiler.disable
def dropout_mask(values: Tensor, rate: float) -> Tensor:
    """1 for each element that is kept, as uint8: products with that are vectorised, and with bool not."""
    # PyTorch spends a whole draw of a slow generator on each element, where 16 bits will do.
    # The seed comes from PyTorch, so `manual_seed` and gradient checkpointing still govern the mask.
    generator, count = np.random.SFC64(int(torch.randint(2**62, ()))), values.numel()
    draws = generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
    return torch.from_numpy((draws >= _dropped_levels(rate)).view(np.uint8)).view(values.shape)


def dropout_scale(rate: float) -> float:
    return _DROPOUT_LEVELS / (_DROPOUT_LEVELS - _dropped_levels(rate))


def _dropped_levels(rate: float) -> int:
    return min(round(rate * _DROPOUT_LEVELS), _DROPOUT_LEVELS - 1)
