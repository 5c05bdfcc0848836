"""Jasper (Li et al., 2019): blocks of 1-D convolutions with dense residuals, under a CTC head.

States are packed, [frames, channels]. They are padded with zeros only inside a convolution, which is the
masking that the paper asks for, and keeps padding out of the batch norms' statistics too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from bertlab.data.batch import pad, unpad
from bertlab.data.speech.utterances import Frames
from bertlab.models.jasper.config import Block, Blueprint
from bertlab.models.network import Network, Output
from bertlab.models.packed.kernels import Dropout


class JasperConfig(PreTrainedConfig):
    """Its one entry, `blueprint`, has the values of a `Blueprint`."""

    model_type = "jasper"


class NormedConvolution(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
        self.norm = nn.BatchNorm1d(outputs, eps=1e-3, momentum=0.1)

    def forward(self, frames: Frames) -> Frames:
        values, lengths, width = frames
        (stride,) = self.conv.stride
        if self.conv.kernel_size == (1,) and stride == 1:
            return frames._replace(values=self.norm(nn.functional.linear(values, self.conv.weight[..., 0])))
        convolved = self.conv(pad(values, lengths, 0, width).mT).mT  # [utterances, frames, channels]
        lengths = -(-lengths // stride)
        return Frames(self.norm(unpad(convolved, lengths)), lengths, -(-width // stride))


class JasperBlock(nn.Module):
    def __init__(self, block: Block, earlier: Sequence[int]) -> None:
        """`earlier` has the channels of the outputs that `forward` gets."""
        super().__init__()
        self.is_dense = block.residual and block.residual_dense
        self.steps = nn.ModuleList(
            NormedConvolution(inputs, block.filters, block.kernel, block.stride, block.dilation)
            for inputs in [earlier[-1], *[block.filters] * (block.repeat - 1)]
        )
        sources = earlier if self.is_dense else earlier[-1:] if block.residual else []
        self.shortcuts = nn.ModuleList(NormedConvolution(inputs, block.filters) for inputs in sources)
        self.dropout = Dropout(block.dropout)

    def forward(self, *earlier: Frames) -> Frames:
        frames = earlier[-1]
        for number, step in enumerate(self.steps, 1):
            frames = step(frames)
            values = frames.values
            if number == len(self.steps):
                for shortcut, source in zip(reversed(self.shortcuts), reversed(earlier), strict=False):
                    values = values + shortcut(source).values
            frames = frames._replace(values=self.dropout(values.relu()))
        return frames


class JasperForCTC(PreTrainedModel):
    """The weights, in a form that transformers can load. `JasperNetwork` runs them."""

    config_class = JasperConfig

    def __init__(self, config: JasperConfig) -> None:
        super().__init__(config)
        blueprint = Blueprint.model_validate(config.blueprint)
        self.blocks, channels = nn.ModuleList(), [blueprint.input.features]
        for block in blueprint.jasper:
            self.blocks.append(built := JasperBlock(block, channels))
            channels = [*channels, block.filters] if built.is_dense else [block.filters]
        self.decoder = nn.Conv1d(channels[-1], len(blueprint.labels) + 1, 1)  # The blank comes last.
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        from transformers import initialization

        super()._init_weights(module)
        if isinstance(module, nn.Conv1d):
            initialization.xavier_uniform_(module.weight)


class JasperNetwork(Network):
    def __init__(self, model: JasperForCTC) -> None:
        super().__init__(model, "frames", reads_types=False)
        self._recompute = False

    @property
    def layers(self) -> nn.ModuleList:
        return self.model.blocks

    def forward(self, batch: Any, keep_states: Sequence[int] = ()) -> Output:
        decoder = self.model.decoder
        outputs = [batch._replace(values=batch.values.to(decoder.weight.dtype))]
        for block in self.layers:
            frames = self._call(block, outputs)
            outputs = [*outputs, frames] if block.is_dense else [frames]
        logits = nn.functional.linear(frames.values, decoder.weight[..., 0], decoder.bias)
        return Output(frames._replace(values=logits.to(torch.promote_types(logits.dtype, torch.float32))), [])

    def enable_gradient_checkpointing(self) -> None:
        self._recompute = True

    def forward_flops(self, batch: Frames) -> float:
        lengths, flops = batch.lengths, 0.0
        for module in self.model.modules():
            if isinstance(module, nn.Conv1d):
                lengths = -(-lengths // module.stride[0])
                flops += 2.0 * lengths.sum() * module.weight.numel()
        return flops

    def _call(self, block: nn.Module, earlier: Sequence[Frames]) -> Frames:
        if not (self._recompute and self.training):
            return block(*earlier)
        return checkpoint(
            block, *earlier, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_kept(block))
        )


@contextmanager
def _statistics_kept(block: nn.Module) -> Iterator[None]:
    """A batch that is computed again must not count twice in the running statistics."""
    before = [(buffer, buffer.clone()) for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, values in before:
            buffer.data.copy_(values)
