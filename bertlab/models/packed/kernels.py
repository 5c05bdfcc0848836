"""Linear layers and dropout that reach the fastest of each device's kernels."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_IMAGES = 16  # With fewer, and one thread, PyTorch would not hand a 1x1 convolution to oneDNN.
_FEWEST_ROWS = 64  # Below this, reordering the weights for a convolution costs more than it gains.
_TENSOR_CORE_WIDTH, _NARROWEST_VOCABULARY = 64, 1024

# MKL, which PyTorch's 32-bit products use, runs at half of oneDNN's rate on AMD's processors with AVX-512.
# With AVX2 alone they are level, except that oneDNN takes over three times as long for a weight's gradient.
PREFERS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)
_LEVELS = 2**16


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


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def project(rows: Tensor, *layers: nn.Module) -> Tensor:
    """The outputs of several layers side by side: as a rule, one product. A wrapped layer runs by itself."""
    plain = [layer for layer in layers if type(layer) is Linear and layer.bias is not None]
    # Joining the weights copies them, which for a few rows costs more than joining the outputs.
    if len(plain) < len(layers) or (rows.is_cpu and _is_only_predicting() and len(rows) < rows.shape[1]):
        return torch.cat([layer(rows) for layer in layers], 1)
    return linear(rows, torch.cat([one.weight for one in plain]), torch.cat([one.bias for one in plain]))


def use_fast_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear  # In place, so that tied weights stay tied.


def _suits_onednn(rows: Tensor) -> bool:
    is_float32 = rows.is_cpu and rows.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (PREFERS_ONEDNN and is_float32 and rows.ndim == 2 and rows.numel()):
        return False
    return len(rows) < _FEWEST_ROWS or len(rows) % _IMAGES == 0  # Each shape costs it a new kernel.


def _is_only_predicting() -> bool:
    """Neither autograd nor the compiler is to see a tensor in oneDNN's layout."""
    return not (torch.is_grad_enabled() or torch.compiler.is_compiling())


def dropout(values: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training mode. On a CPU the rate is rounded to a multiple of 2**-16."""
    if rate == 0 or values.device.type != "cpu":
        return nn.functional.dropout(values, rate)
    threshold = min(round(rate * _LEVELS), _LEVELS - 1)
    return (values * _draw_mask(values, threshold)).mul_(_LEVELS / (_LEVELS - threshold))


@torch.compiler.disable
def _draw_mask(values: Tensor, threshold: int) -> Tensor:
    # PyTorch spends a whole draw of a slow generator on each element, where 16 bits will do.
    # The seed comes from PyTorch, so `manual_seed` and gradient checkpointing still govern the mask.
    generator, count = np.random.SFC64(int(torch.randint(2**62, ()))), values.numel()
    draws = generator.random_raw(-(-count // 4)).view(np.uint16)[:count]
    # Products with uint8 are vectorised and those with bool are not.
    return torch.from_numpy((draws >= threshold).view(np.uint8)).view(values.shape)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training else input


def use_fast_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout:
                setattr(parent, name, Dropout(child.p).train(child.training))
