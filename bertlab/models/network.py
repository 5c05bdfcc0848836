"""A transformers model with a task head, run on packed batches by one of two paths."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertlab.data.packing import PackedBatch, pad, starts_of, to_device, unpad
from bertlab.errors import UserError
from bertlab.models.attention import Attention
from bertlab.models.dropout import use_fast_dropout
from bertlab.models.families import Family, HeadKind


class Output(NamedTuple):
    logits: Tensor  # [sequences, outputs], or [tokens, 2] from a span head; at least 32-bit
    states: list[Tensor]  # [tokens, hidden] for each layer that was asked for


class Network(nn.Module):
    """What tasks and the training layer need from either path."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.reads_types = reads_types
        self.train(model.training)

    @property
    def layers(self) -> nn.ModuleList:
        """The encoder's layers, lowest first."""
        depth = self.model.config.num_hidden_layers
        stacks = [module for module in self.model.base_model.modules() if isinstance(module, nn.ModuleList)]
        for stack in stacks:
            if len(stack) == depth:
                return stack
        raise UserError(
            f"{self.model.config.model_type} has no single stack of layers, which freeze_layers, "
            "optim.layer_decay and strategy=fsdp need. Leave those settings out."
        )

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        """The logits, and the outputs of the layers numbered in `keep_states`."""
        raise NotImplementedError

    def enable_gradient_checkpointing(self) -> None:
        raise NotImplementedError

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
        """The layers' matrix products in one forward pass over these inputs, a multiply-add counting 2."""
        lengths = segment_lengths.sum(1)
        return self.model.config.num_hidden_layers * self._layer_flops(lengths, lengths)

    def _layer_flops(self, keys: np.ndarray, queries: np.ndarray) -> float:
        config = self.model.config
        hidden = config.hidden_size
        inner = getattr(config, "intermediate_size", None) or getattr(config, "hidden_dim", 4 * hidden)
        per_query = 4 * hidden * (hidden + inner + keys.astype(float))
        return float((4 * hidden**2 * keys + per_query * queries).sum())


class PackedNetwork(Network):
    """The tuned path: no padding in any linear layer, and a last layer that computes only what is read."""

    def __init__(self, model: Any, head: HeadKind, reads_types: bool, family: Family) -> None:
        super().__init__(model, head, reads_types)
        self.family = family
        self._recompute = False
        use_fast_dropout(model)
        layers = self.layers
        for number, layer in enumerate(layers):
            layers[number] = family.layer(layer)

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        return self._finish(self._embed(batch), 0, batch.lengths, keep_states)

    def enable_gradient_checkpointing(self) -> None:
        self._recompute = True

    def flops(self, segment_lengths: np.ndarray) -> float:
        return self._flops_from(0, segment_lengths.sum(1))

    def _flops_from(self, first_layer: int, lengths: np.ndarray) -> float:
        last_queries = lengths if self.head == "span" else np.ones_like(lengths)
        full_layers = len(self.layers) - first_layer - 1
        return full_layers * self._layer_flops(lengths, lengths) + self._layer_flops(lengths, last_queries)

    def _embed(self, batch: PackedBatch) -> Tensor:
        positions = batch.position_ids + self.family.first_position(self.model.config)
        types = {"token_type_ids": batch.type_ids[None]} if self.reads_types else {}
        embed = self.model.base_model.embeddings
        return embed(input_ids=batch.input_ids[None], position_ids=positions[None], **types).squeeze(0)

    def _finish(
        self, states: Tensor, first_layer: int, lengths: np.ndarray, keep_states: Sequence[int]
    ) -> Output:
        """Run the layers from `first_layer` up, and the head."""
        layers = self.layers
        last = len(layers) - 1
        reads_first_tokens = self.head != "span"
        trim_last = reads_first_tokens and last not in keep_states
        attend = self._attention(lengths, states.device)
        kept = {}
        for number in range(first_layer, last + 1):
            if number == last and trim_last:
                attend = self._attention(lengths, states.device, first_only=True)
            states = self._call(layers[number], states, attend)
            if number in keep_states:
                kept[number] = states
        if reads_first_tokens and not trim_last:
            states = states.index_select(0, to_device(starts_of(lengths), states.device))
        logits = self.family.heads[self.head](self.model, states)
        return Output(_widened(logits), [kept[number] for number in keep_states])

    def _attention(self, lengths: np.ndarray, device: torch.device, first_only: bool = False) -> Attention:
        return Attention(lengths, self.model.config.num_attention_heads, device, first_only=first_only)

    def _call(self, layer: nn.Module, states: Tensor, attend: Attention) -> Tensor:
        if self._recompute and self.training:
            return checkpoint(layer, states, attend, use_reentrant=False)
        return layer(states, attend)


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
        if self.head == "choice":  # Each option passes as a question of its own, so their number may vary.
            inputs = {name: values[:, None] for name, values in inputs.items()}
        output = self.model(**inputs, output_hidden_states=bool(keep_states))
        if self.head == "span":
            logits = unpad(torch.stack([output.start_logits, output.end_logits], -1), lengths)
        else:
            logits = output.logits
        return Output(_widened(logits), [unpad(output.hidden_states[n + 1], lengths) for n in keep_states])

    def enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.model.config.model_type} does not support gradient_checkpointing=true.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
