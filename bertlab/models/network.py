"""A transformers model with a task head that takes packed batches, and the plain way to run one."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import PackedBatch, Planner, pad, to_device, unpad
from bertlab.errors import UserError
from bertlab.models.architectures.base import (
    OWN_HEAD,
    PER_TOKEN,
    HeadKind,
    MaskedLogits,
    encoder_prefix,
    own_head,
    usual_layer_flops,
)
from bertlab.models.pooling import from_padded


class Output(NamedTuple):
    logits: Any  # [sequences, outputs], [tokens, outputs] for `PER_TOKEN`, or `MaskedLogits`; at least 32-bit
    states: list[Tensor]  # [tokens, hidden] for each layer that was asked for


def layer_stack(model: Any) -> nn.ModuleList:
    """The encoder's layers, lowest first."""
    for module in model.base_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers:
            return module
    raise UserError(
        f"{model.config.model_type} has no single stack of layers, which freeze_layers, optim.layer_decay "
        "and strategy=fsdp need. Leave those settings out."
    )


class Network(nn.Module):
    """What tasks and the training layer need from either path."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.reads_types = reads_types
        self.appends_state = False  # Whether a sequence's logits are followed by its first token's state.
        self.train(model.training)

    @cached_property
    def layers(self) -> nn.ModuleList:
        return layer_stack(self.model)

    @property
    def planners(self) -> list[Planner]:
        """What the loader should work out for each batch."""
        return []

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        """The logits, and the outputs of the layers numbered in `keep_states`."""
        raise NotImplementedError

    def updated_rows(self, batch: PackedBatch, layer: int) -> np.ndarray | None:
        """The tokens whose states that layer changes; None for all."""
        return None

    def enable_gradient_checkpointing(self) -> None:
        raise NotImplementedError

    def enable_compilation(self) -> None:
        """Layer by layer, so that they share one compiled graph for any number of tokens."""
        for layer in self.layers:
            layer.compile(dynamic=True)

    def parameters_by_depth(self) -> list[list[nn.Parameter]]:
        """The embeddings' parameters, then each layer's, then those above the last layer."""
        layer_of = {
            parameter: n for n, layer in enumerate(self.layers, 1) for parameter in layer.parameters()
        }
        levels: list[list[nn.Parameter]] = [[] for _ in range(len(self.layers) + 2)]
        for name, parameter in self.model.named_parameters():
            levels[layer_of.get(parameter, 0 if "embed" in name else -1)].append(parameter)
        return levels

    def freeze(self, layer_count: int) -> None:
        """Stop training the embeddings and the lowest `layer_count` layers."""
        if layer_count > len(self.layers):
            raise UserError(f"freeze_layers={layer_count}, but the model has {len(self.layers)} layers.")
        for level in self.parameters_by_depth()[: layer_count + 1]:
            for parameter in level:
                parameter.requires_grad_(False)

    def fingerprint(self) -> str:
        """A hash of the weights."""
        digest = hashlib.sha256()
        for name, weight in sorted(self.model.state_dict().items()):
            digest.update(name.encode())
            digest.update(weight.float().cpu().contiguous().numpy())
        return digest.hexdigest()

    def flops(self, segment_lengths: np.ndarray) -> float:
        """As papers count a forward pass: the matrix products of whole layers, a multiply-add being 2."""
        lengths = segment_lengths.sum(1)
        return self.model.config.num_hidden_layers * usual_layer_flops(self.model.config, lengths, lengths)

    def forward_flops(self, batch: Any) -> float:
        """What is really computed for one batch: with the head, and without what a shortcut spares."""
        return self.flops(batch.segment_lengths) + self._head_flops(batch)

    def _head_flops(self, batch: PackedBatch) -> float:
        rows = batch.token_count if self.head in PER_TOKEN else len(batch.lengths)
        on_first_tokens, on_others = self._head_sizes
        others = rows if batch.predicted is None else len(batch.predicted)
        return 2.0 * (rows * on_first_tokens + others * on_others)

    @cached_property
    def _head_sizes(self) -> tuple[int, int]:
        """How many weights of the head's matrices read only first tokens, and how many do not."""
        on_first_tokens = on_others = 0
        for name, module in self.model.named_modules():
            if isinstance(module, nn.Linear) and ("pooler" in name or "seq_relationship" in name):
                on_first_tokens += module.weight.numel()
            elif isinstance(module, nn.Linear) and not name.startswith(encoder_prefix(self.model)):
                on_others += module.weight.numel()
        return on_first_tokens, on_others


class PlainNetwork(Network):
    """Any encoder, through its own forward, padded to the longest input of the batch."""

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        lengths = batch.lengths
        inputs = {
            "input_ids": pad(batch.input_ids, lengths, self.model.config.pad_token_id or 0),
            "attention_mask": pad(torch.ones_like(batch.input_ids), lengths, 0),
        }
        if self.reads_types:
            inputs["token_type_ids"] = pad(batch.type_ids, lengths, 0)
        if hasattr(self.model.base_model, OWN_HEAD):
            output = self.model.base_model(**inputs, output_hidden_states=bool(keep_states))
            rows = unpad(output[0], lengths) if self.head in PER_TOKEN else output[0][:, 0]
            states = [unpad(output.hidden_states[number + 1], lengths) for number in keep_states]
            return Output(widened(own_head(self.model, rows)), states)
        if self.head == "choice":  # Each option passes as a question of its own, so their number may vary.
            inputs = {name: values[:, None] for name, values in inputs.items()}
        output = self.model(**inputs, output_hidden_states=bool(keep_states) or self.appends_state)
        states = [unpad(output.hidden_states[number + 1], lengths) for number in keep_states]
        if self.head == "embedding":
            return Output(from_padded(self.model, output[0], inputs["attention_mask"]), states)
        return Output(self._logits(output, batch), states)

    def _logits(self, output: Any, batch: PackedBatch) -> Tensor | MaskedLogits:
        if self.head == "tokens":
            return widened(unpad(output.logits, batch.lengths))
        if self.head == "span":
            return widened(unpad(torch.stack([output.start_logits, output.end_logits], -1), batch.lengths))
        if self.appends_state:
            return widened(torch.cat([output.logits, output.hidden_states[-1][:, 0]], 1))
        if batch.predicted is None:
            return widened(output.logits)
        tokens = unpad(output[0], batch.lengths)[to_device(batch.predicted, output[0].device)]
        return MaskedLogits(widened(tokens), widened(output[1]) if self.head == "masked_pairs" else None)

    def enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.model.config.model_type} does not support gradient_checkpointing=true.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
