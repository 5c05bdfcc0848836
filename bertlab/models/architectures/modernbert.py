"""ModernBERT (Warner et al., 2024): rotary positions, and layers that are either global or local."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import positions_in
from bertlab.errors import UserError
from bertlab.models.architectures.base import (
    Architecture,
    HeadCall,
    HeadKind,
    PackedLayer,
)
from bertlab.models.architectures.grid import GridAttention
from bertlab.models.packed.attention import (
    Attention,
    AttentionPlanner,
    Grouping,
    Indices,
    plan_local_attention,
)

_LOCAL = "sliding_attention"  # transformers' name for that type of layer.


def _classified(model: Any, rows: Tensor) -> Tensor:
    return model.classifier(model.drop(model.head(rows)))


_HEADS: Mapping[HeadKind, HeadCall] = {
    "sequence": _classified,
    "choice": _classified,
    "span": _classified,
    "tokens": _classified,
    "masked": lambda model, states: model.decoder(model.head(states)),
}


@dataclass(frozen=True)
class RotaryAttention(Attention):
    """The plans for both types of layer. Positions count from 0 in each sequence that attention sees."""

    positions: Indices
    whole: Attention
    local: Attention

    def varying_axes(self) -> list[tuple[Tensor, int]]:
        return [(self.positions, 0), *self.whole.varying_axes(), *self.local.varying_axes()]


@dataclass(frozen=True)
class _RotaryPlanner(AttentionPlanner):
    window: int

    def __call__(self, lengths: np.ndarray, rows: np.ndarray | None) -> RotaryAttention:
        local = plan_local_attention(lengths, self.heads, self.grouping, self.window)
        return RotaryAttention(rows, None, positions_in(lengths), super().__call__(lengths, rows), local)


class ModernBertLayer(PackedLayer):
    attn_norm: nn.Module
    attn: Any
    mlp_norm: nn.Module
    mlp: nn.Module

    def __init__(self, original: Any, base_model: Any) -> None:
        super().__init__(original, base_model)
        self._is_local = original.attention_type == _LOCAL
        self._rotation_base = original.config.rope_parameters[original.attention_type]["rope_theta"]

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        assert isinstance(attend, RotaryAttention)
        heads = self.attn
        parts = heads.Wqkv(self.attn_norm(states)).unflatten(1, (3, -1, heads.head_dim))
        parts = _rotated(parts, attend.positions, self._rotation_base)
        rate = heads.attention_dropout if self.training else 0.0
        if self._is_local:
            context = attend.query_rows(attend.local(parts, None, rate))
        elif attend.rows is None:
            context = attend.whole(parts, None, rate)
        else:
            context = attend.whole(attend.query_rows(parts[:, 0]), parts[:, 1:], rate)
        attended = attend.query_rows(states) + heads.out_drop(heads.Wo(context))
        return attended + self.mlp(self.mlp_norm(attended))


def _rotated(parts: Tensor, positions: Tensor, base: float) -> Tensor:
    """[tokens, 3, heads, size], with the queries and keys turned in 32 bits or more, and the values by 0."""
    size, device = parts.shape[-1], parts.device
    # Made here, because transformers' buffer of them would follow the weights into 16 bits.
    frequencies = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)
    is_turned = torch.arange(3, device=device)[:, None, None] < 2
    angles = positions[:, None, None, None] * (frequencies * is_turned)  # [tokens, 3, 1, size / 2]
    cos, sin = angles.cos(), angles.sin()
    turned = torch.addcmul(
        parts * torch.cat([cos, cos], 3), parts.roll(size // 2, 3), torch.cat([-sin, sin], 3)
    )
    return turned.to(parts.dtype)


class ModernBert(Architecture):
    model_types = ("modernbert",)
    has_absolute_positions = False
    has_relative_positions = has_growing_states = True

    @classmethod
    def of(cls, config: Any) -> Self | None:
        if any(config.rope_parameters[kind]["rope_type"] != "default" for kind in config.layer_types):
            return None  # Scaled rotations may depend on the longest input of a batch.
        averaging: tuple[HeadKind, ...] = (
            ("sequence", "choice") if config.classifier_pooling == "mean" else ()
        )
        return cls(
            config,
            ModernBertLayer,
            _HEADS,
            lambda model, states: model.base_model.final_norm(states),
            averaging,
        )

    def complete_sizes(self) -> None:
        if self.config.hidden_size // self.config.num_attention_heads % 2:
            raise UserError("Rotary positions need model.hidden_size / model.num_attention_heads to be even.")

    def keys_for_other_runtimes(self) -> dict[str, Any]:
        """text-embeddings-inference knows only the names from before transformers 5."""
        names = {"full_attention": "global_rope_theta", _LOCAL: "local_rope_theta"}
        return {names[kind]: one["rope_theta"] for kind, one in self.config.rope_parameters.items()}

    def attention_planner(self, grouping: Grouping | None) -> AttentionPlanner:
        return _RotaryPlanner(self.config.num_attention_heads, grouping, self.config.sliding_window)

    def layer_flops(self, number: int, keys: np.ndarray, queries: np.ndarray) -> float:
        """One matrix makes a query for every token, wanted or not, and the feed-forward part has a gate."""
        config, keys = self.config, keys.astype(float)
        hidden, pairs = config.hidden_size, keys * queries
        if config.layer_types[number] == _LOCAL:
            reach = np.minimum(config.sliding_window, keys)
            pairs = keys * (2 * reach + 1) - reach * (reach + 1)
        per_query = hidden + 3 * config.intermediate_size
        return float(2 * hidden * (3 * hidden * keys + per_query * queries + 2 * pairs).sum())

    def graph_attention(self, grid: GridAttention) -> Attention:
        local = replace(grid, rows=None, window=self.config.sliding_window)
        return RotaryAttention(grid.rows, None, grid.pack(grid.positions), grid, local)
