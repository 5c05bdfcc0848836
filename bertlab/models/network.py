"""A transformers model with a task head, run on packed batches by one of two paths."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertlab.data.packing import PackedBatch, counts_per_run, pad, starts_of, to_device, unpad
from bertlab.errors import UserError
from bertlab.models.attention import Attention, FlashAttention, GroupedAttention
from bertlab.models.dropout import use_fast_dropout
from bertlab.models.families import Family, HeadKind, MaskedLogits


class Output(NamedTuple):
    logits: Any  # [sequences, outputs], [tokens, 2] from a span head, or `MaskedLogits`; at least 32-bit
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
        self.train(model.training)

    @property
    def layers(self) -> nn.ModuleList:
        return layer_stack(self.model)

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        """The logits, and the outputs of the layers numbered in `keep_states`."""
        raise NotImplementedError

    def enable_gradient_checkpointing(self) -> None:
        raise NotImplementedError

    def enable_flash_attention(self) -> None:
        raise UserError("flash_attention=true is for encoders on the packed path. Leave it out.")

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
        """The layers' matrix products in one forward pass over these inputs, a multiply-add counting 2."""
        lengths = segment_lengths.sum(1)
        return self.model.config.num_hidden_layers * self._layer_flops(lengths, lengths)

    def forward_flops(self, batch: Any) -> float:
        """As `flops`, for one batch and with the head."""
        return self.flops(batch.segment_lengths) + self._head_flops(batch)

    def _head_flops(self, batch: PackedBatch) -> float:
        rows = batch.token_count if self.head == "span" else len(batch.lengths)
        flops = 0.0
        for name, module in self.model.named_modules():
            reads_first_tokens = "pooler" in name or "seq_relationship" in name
            is_in_encoder = name.startswith(f"{self.model.base_model_prefix}.")
            if isinstance(module, nn.Linear) and (reads_first_tokens or not is_in_encoder):
                count = rows if reads_first_tokens or batch.predicted is None else len(batch.predicted)
                flops += 2.0 * count * module.weight.numel()
        return flops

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
        self._attention_kind: type[Attention] = GroupedAttention
        use_fast_dropout(model)
        layers = self.layers
        for number, layer in enumerate(layers):
            layers[number] = family.layer(layer)

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        return self._finish(self._embed(batch), 0, batch, keep_states)

    def enable_gradient_checkpointing(self) -> None:
        self._recompute = True

    def enable_flash_attention(self) -> None:
        head_size = self.model.config.hidden_size // self.model.config.num_attention_heads
        if head_size % 8 or head_size > 256:
            raise UserError(
                f"flash_attention=true needs a head size that is a multiple of 8, up to 256, not {head_size}."
            )
        self._attention_kind = FlashAttention

    def flops(self, segment_lengths: np.ndarray) -> float:
        return self._flops_from(0, segment_lengths.sum(1))

    def forward_flops(self, batch: PackedBatch) -> float:
        read = self._rows_read(batch)
        last_queries = None if read is None else counts_per_run(read, batch.lengths)
        return self._flops_from(0, batch.lengths, last_queries) + self._head_flops(batch)

    def _flops_from(
        self, first_layer: int, lengths: np.ndarray, last_queries: np.ndarray | None = None
    ) -> float:
        if last_queries is None:
            last_queries = lengths if self.head == "span" else np.ones_like(lengths)
        full_layers = len(self.layers) - first_layer - 1
        return full_layers * self._layer_flops(lengths, lengths) + self._layer_flops(lengths, last_queries)

    def _embed(self, batch: PackedBatch) -> Tensor:
        positions = batch.position_ids + self.family.first_position(self.model.config)
        types = {"token_type_ids": batch.type_ids[None]} if self.reads_types else {}
        embed = self.model.base_model.embeddings
        return embed(input_ids=batch.input_ids[None], position_ids=positions[None], **types).squeeze(0)

    def _finish(
        self, states: Tensor, first_layer: int, batch: PackedBatch, keep_states: Sequence[int]
    ) -> Output:
        """Run the layers from `first_layer` up, and the head."""
        layers, lengths, device = self.layers, batch.lengths, states.device
        last, read = len(layers) - 1, self._rows_read(batch)
        trim_last = read is not None and last not in keep_states
        attend = self._attention(lengths, device)
        kept = {}
        for number in range(first_layer, last):
            states = self._call(layers[number], states, attend)
            if number in keep_states:
                kept[number] = states
        attend = self._attention(lengths, device, read) if trim_last else attend
        kept[last] = states = self.family.final_norm(self.model, self._call(layers[last], states, attend))
        if read is not None and not trim_last:
            states = states.index_select(0, to_device(read, device))
        return Output(self._logits(states, read, batch), [kept[number] for number in keep_states])

    def _rows_read(self, batch: PackedBatch) -> np.ndarray | None:
        """The ascending indices of the tokens that the head reads; None for all."""
        if self.head == "span":
            return None
        firsts = starts_of(batch.lengths)
        if batch.predicted is None:
            return firsts
        return (
            batch.predicted
            if self.head == "masked" and len(batch.predicted)
            else np.union1d(firsts, batch.predicted)
        )

    def _logits(self, states: Tensor, read: Any, batch: PackedBatch) -> Tensor | MaskedLogits:
        def apply(kind: HeadKind, tokens: np.ndarray | None = None) -> Tensor:
            rows = states
            if tokens is not None:
                rows = states.index_select(0, to_device(np.searchsorted(read, tokens), states.device))
            return _widened(self.family.heads[kind](self.model, rows))

        if batch.predicted is None:
            return apply(self.head)
        pairs = apply(self.head, starts_of(batch.lengths)) if self.head == "masked_pairs" else None
        return MaskedLogits(apply("masked", batch.predicted), pairs)

    def _attention(
        self, lengths: np.ndarray, device: torch.device, queries: np.ndarray | None = None
    ) -> Attention:
        return self._attention_kind(lengths, self.model.config.num_attention_heads, device, queries)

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
        states = [unpad(output.hidden_states[number + 1], lengths) for number in keep_states]
        return Output(self._logits(output, batch), states)

    def _logits(self, output: Any, batch: PackedBatch) -> Tensor | MaskedLogits:
        if self.head == "span":
            return _widened(unpad(torch.stack([output.start_logits, output.end_logits], -1), batch.lengths))
        if batch.predicted is None:
            return _widened(output.logits)
        tokens = unpad(output[0], batch.lengths)[to_device(batch.predicted, output[0].device)]
        return MaskedLogits(_widened(tokens), _widened(output[1]) if self.head == "masked_pairs" else None)

    def enable_gradient_checkpointing(self) -> None:
        if not self.model.supports_gradient_checkpointing:
            raise UserError(f"{self.model.config.model_type} does not support gradient_checkpointing=true.")
        self.model.gradient_checkpointing_enable({"use_reentrant": False})


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
