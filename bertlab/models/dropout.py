"""Dropout that draws its random numbers several times faster on a CPU."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16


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
