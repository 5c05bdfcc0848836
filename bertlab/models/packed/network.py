"""The tuned path: no padding in any linear layer, and a last layer that computes only what is read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from bertlab.data.batch import PackedBatch, Planner, counts_per_run
from bertlab.models.architectures.base import PER_TOKEN, Architecture, HeadKind, MaskedLogits
from bertlab.models.network import Network, Output, widened
from bertlab.models.packed import attention
from bertlab.models.packed.attention import Attention
from bertlab.models.packed.cuda_graphs import Replayer
from bertlab.models.packed.kernels import use_fast_kernels
from bertlab.models.packed.plans import PackedPlanner, Plan, TokenIds, rows_read
from bertlab.models.pooling import mean

_FLASH_HEAD_SIZES = range(8, 257, 8)


class PackedNetwork(Network):
    def __init__(self, model: Any, head: HeadKind, reads_types: bool, architecture: Architecture) -> None:
        super().__init__(model, head, reads_types)
        self.architecture = architecture
        self.replayer: Replayer | None = None
        self._recompute = self.uses_flash_attention = False
        self._compiled: Callable[[nn.Module, Tensor, Attention], Tensor] | None = None
        use_fast_kernels(model)
        for number, layer in enumerate(self.layers):
            self.layers[number] = architecture.layer(layer, model.base_model)

    @property
    def planner(self) -> PackedPlanner:
        return PackedPlanner(**self._planning)

    @property
    def planners(self) -> list[Planner]:
        return [self.planner]

    @property
    def suits_flash_attention(self) -> bool:
        size = self.model.config.hidden_size // self.model.config.num_attention_heads
        return size in _FLASH_HEAD_SIZES and not self.architecture.has_score_bias

    def enable_gradient_checkpointing(self) -> None:
        self._recompute = True

    def enable_compilation(self) -> None:
        """One graph serves all whole layers, for any number of tokens."""
        self._compiled = torch.compile(_through)

    def enable_cuda_graphs(self, products: torch.dtype, failures: list[str]) -> None:
        """Call once the weights are on their device and any are frozen. It needs flash attention."""
        self.replayer = Replayer(self, self.compute, products, failures)

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        plan, kept = batch.plan(self.planner), tuple(keep_states)
        outputs = self.replayer(plan, kept) if self.replayer else self.compute(plan.contents(), kept)
        return self._without_filler(outputs, batch)

    def compute(self, plan: Plan, keep_states: Sequence[int]) -> list[Tensor]:
        """The logits of each head, then the kept states, all with their filler. It reads no value."""
        return self._finish(self._embed(plan.tokens), 0, plan, keep_states)

    def flops(self, segment_lengths: np.ndarray) -> float:
        lengths = segment_lengths.sum(1)
        return self._flops_from(0, lengths, lengths)

    def forward_flops(self, batch: PackedBatch) -> float:
        read = None if self._averages else rows_read(self.head, batch)
        last_queries = None if read is None else counts_per_run(read, batch.lengths)
        return self._flops_from(0, batch.lengths, last_queries) + self._head_flops(batch)

    @property
    def _averages(self) -> bool:
        return self.head in self.architecture.averaging_heads

    @property
    def _planning(self) -> dict[str, Any]:
        """The fields that all planners have."""
        grouping = (
            attention.CPU_GROUPING if self.model.device.type == "cpu" else attention.ACCELERATOR_GROUPING
        )
        return {
            "head": self.head,
            "plan_attention": self.architecture.attention_planner(
                None if self.uses_flash_attention else grouping
            ),
            "averages": self._averages,
        }

    def _flops_from(
        self, first_layer: int, lengths: np.ndarray, last_queries: np.ndarray | None = None
    ) -> float:
        if last_queries is None:
            last_queries = lengths if self.head in PER_TOKEN or self._averages else np.ones_like(lengths)
        *whole, last = range(first_layer, len(self.layers))
        return self._layer_flops(whole, lengths, lengths) + self._layer_flops([last], lengths, last_queries)

    def _layer_flops(self, numbers: Sequence[int], keys: np.ndarray, queries: np.ndarray) -> float:
        return sum(self.architecture.layer_flops(number, keys, queries) for number in numbers)

    def _embed(self, tokens: TokenIds) -> Tensor:
        types = tokens.types[None] if self.reads_types else None
        states = self.architecture.embed(self.model, tokens.ids[None], tokens.positions[None], types).squeeze(
            0
        )
        # A CPU converts between formats by a pass of its own. Its norms still sum in 32 bits.
        is_mixed = states.is_cpu and torch.is_autocast_enabled("cpu")
        return states.to(torch.get_autocast_dtype("cpu")) if is_mixed else states

    def _finish(
        self, states: Tensor, first_layer: int, plan: Plan, keep_states: Sequence[int]
    ) -> list[Tensor]:
        """Run the layers from `first_layer` up, and the head."""
        last, kept = len(self.layers) - 1, {}
        for number in range(first_layer, last):
            states = self._call(self.layers[number], states, plan.attention)
            if number in keep_states:
                kept[number] = states
        trimmed = plan.last_attention
        attend = plan.attention if trimmed is None or last in keep_states else trimmed
        kept[last] = states = self.architecture.final_norm(
            self.model, self._call(self.layers[last], states, attend)
        )
        if trimmed is not None and attend is not trimmed:
            states = trimmed.query_rows(states)
        return [*self._logits(states, plan), *(kept[number] for number in keep_states)]

    def _logits(self, states: Tensor, plan: Plan) -> list[Tensor]:
        if plan.averaged is not None:
            states = _means(states, *plan.averaged)
        if plan.firsts is None:
            logits = self.architecture.heads[self.head](self.model, states)
            return [torch.cat([logits, states], 1) if self.appends_state else logits]
        parts: dict[HeadKind, Any] = {"masked": plan.predicted, "masked_pairs": plan.firsts}
        return [
            self.architecture.heads[kind](self.model, states.index_select(0, rows))
            for kind, rows in parts.items()
        ]

    def _without_filler(self, outputs: Sequence[Tensor], batch: PackedBatch) -> Output:
        logits: Tensor | MaskedLogits
        sequences, (first, *rest) = len(batch.lengths), outputs
        if batch.predicted is None:
            logits = widened(first[: batch.token_count if self.head in PER_TOKEN else sequences])
        else:
            pairs = widened(rest.pop(0)[:sequences]) if self.head == "masked_pairs" else None
            logits = MaskedLogits(widened(first[: len(batch.predicted)]), pairs)
        return Output(logits, [states[: batch.token_count] for states in rest])

    def _call(self, layer: nn.Module, states: Tensor, attend: Attention) -> Tensor:
        call: Any = _through
        if self._compiled is not None and attend.rows is None:  # A trimmed layer has little left to gain.
            call = self._compiled
            for tensor, axis in [(states, 0), *attend.varying_axes()]:
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        if self._recompute and self.training:
            return checkpoint(call, layer, states, attend, use_reentrant=False)
        return call(layer, states, attend)


def _means(states: Tensor, starts: Tensor, lengths: Tensor) -> Tensor:
    """[tokens, hidden] to [sequences, hidden]."""
    places = torch.arange(len(states), device=states.device) - starts[:, None]  # [sequences, tokens]
    return mean(states, (places >= 0) & (places < lengths[:, None]))


def _through(layer: nn.Module, states: Tensor, attend: Attention) -> Tensor:
    return layer(states, attend)
