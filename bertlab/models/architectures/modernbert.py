"""ModernBERT (Warner et al., 2024): rotary positions, and layers that are either global or local."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import positions_in
from bertlab.models.architectures.base import PackedLayer
from bertlab.models.packed.attention import Attention, Grouping, Indices, plan_attention, plan_local_attention

_LOCAL = "sliding_attention"  # transformers' name for that type of layer.


def has_plain_rotation(config: Any) -> bool:
    """Scaled variants may depend on the longest input of a batch."""
    return all(config.rope_parameters[kind]["rope_type"] == "default" for kind in config.layer_types)


@dataclass(frozen=True)
class RotaryAttention(Attention):
    """The plans for both types of layer. Positions count from 0 in each sequence that attention sees."""

    positions: Indices
    whole: Attention
    local: Attention

    @classmethod
    def plan(
        cls, lengths: np.ndarray, rows: np.ndarray | None, heads: int, grouping: Grouping | None, window: int
    ) -> Self:
        whole = plan_attention(lengths, rows, heads, grouping)
        local = plan_local_attention(lengths, heads, grouping, window)
        return cls(rows, None, positions_in(lengths), whole, local)

    def varying_axes(self) -> list[tuple[Tensor, int]]:
        return [(self.positions, 0), *self.whole.varying_axes(), *self.local.varying_axes()]


class PackedModernBertLayer(PackedLayer):
    attn_norm: nn.Module
    attn: Any
    mlp_norm: nn.Module
    mlp: nn.Module

    def __init__(self, original: Any) -> None:
        super().__init__(original)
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


def layer_flops(config: Any, number: int, keys: np.ndarray, queries: np.ndarray) -> float:
    """One matrix makes a query for every token, wanted or not, and the feed-forward part has a gate."""
    hidden, keys = config.hidden_size, keys.astype(float)
    pairs = keys * queries
    if config.layer_types[number] == _LOCAL:
        reach = np.minimum(config.sliding_window, keys)
        pairs = keys * (2 * reach + 1) - reach * (reach + 1)
    per_query = hidden + 3 * config.intermediate_size
    return float(2 * hidden * (3 * hidden * keys + per_query * queries + 2 * pairs).sum())


def padded_arguments(model: Any, layer: Any, states: Tensor, mask: Tensor) -> dict[str, Any]:
    """For a stock layer, on [batch, length, hidden]. Padding takes no position, even between two texts."""
    positions, is_key = mask.cumsum(1) - 1, mask[:, None, None] == 1
    if layer.attention_type == _LOCAL:
        distances = (positions[:, None, :, None] - positions[:, None, None]).abs()
        is_key = is_key & (distances <= model.config.sliding_window)
    return {
        "attention_mask": (1.0 - is_key.to(states.dtype)) * torch.finfo(states.dtype).min,
        "position_embeddings": model.base_model.rotary_emb(states, positions, layer.attention_type),
    }
