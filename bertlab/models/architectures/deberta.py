"""DeBERTa-v3 (He et al., 2021), whose attention also pairs each query and key with their distance.

transformers projects the vectors of all 512 distances in every layer, and multiplies every token with them
all. Here only those take part that a batch, and then a group of its sequences, can have.
"""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import to_device
from bertlab.models.architectures.base import Architecture, HeadCall, HeadKind, PackedLayer
from bertlab.models.architectures.bert import BERT_HEADS
from bertlab.models.architectures.grid import GridAttention
from bertlab.models.packed.attention import Attention, GroupedAttention, ScoreBias
from bertlab.models.packed.kernels import project


def _pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pooler(first[:, None])))


def _masked(model: Any, states: Tensor) -> Tensor:
    return model.cls(states) if model.legacy else model.lm_predictions(states, model.get_input_embeddings())


_HEADS: Mapping[HeadKind, HeadCall] = {
    **BERT_HEADS,
    "sequence": _pooled,
    "choice": _pooled,
    "masked": _masked,
}


class DebertaLayer(PackedLayer):
    attention: Any
    intermediate: nn.Module
    output: nn.Module

    def __init__(self, original: Any, base_model: Any) -> None:
        super().__init__(original, base_model)
        self._distance_vectors = base_model.encoder.get_rel_embedding  # [2 x buckets, hidden], for all layers

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        assert isinstance(attend, GroupedAttention | GridAttention)
        heads = self.attention.self
        projections = heads.query_proj, heads.key_proj, heads.value_proj
        bias = (
            self._graph_bias(attend)
            if isinstance(attend, GridAttention)
            else self._score_bias(attend.longest)
        )
        context = self.context(states, attend, projections, heads.attention_head_size, heads.dropout.p, bias)
        attended = self.attention.output(context, attend.query_rows(states))
        return self.output(self.intermediate(attended), attended)

    def _score_bias(self, longest: int) -> ScoreBias:
        heads = self.attention.self
        size, rows_for = (
            heads.attention_head_size,
            partial(_table_rows, heads.position_buckets, heads.max_relative_positions),
        )
        scale = (3 * size) ** -0.5  # A score is the sum of three products.
        reached = rows_for(longest)
        first, last = int(reached[-1]), int(reached[0])
        vectors = heads.pos_dropout(self._distance_vectors()[first : last + 1])
        projected = project(vectors, heads.query_proj, heads.key_proj) * scale
        as_queries, as_keys = projected.unflatten(1, (2, -1, size)).permute(1, 2, 3, 0)  # [heads, size, rows]

        def bias(queries: Tensor, keys: Tensor, distances: Tensor) -> Tensor:
            width = max(queries.shape[2], keys.shape[2])
            rows = rows_for(width)
            own = slice(rows[-1] - first, rows[0] - first + 1)
            chosen = to_device(rows - rows[-1], distances.device)[distances + width - 1][:, None]
            chosen = chosen.expand(*queries.shape[:3], -1)  # [sequences, heads, queries, keys]
            # One product for each head, where `@` would copy the distances' vectors for every sequence.
            by_query = torch.einsum("shqd,hdr->shqr", queries, as_keys[..., own])
            by_key = torch.einsum("shkd,hdr->shkr", keys, as_queries[..., own])
            return by_query.gather(3, chosen) + by_key.gather(3, chosen.mT).mT

        return ScoreBias(bias, scale)

    def freeze(self) -> None:
        """The distances' projections become constants."""
        heads = self.attention.self
        size, vectors = heads.attention_head_size, self._distance_vectors()
        projected = project(vectors, heads.query_proj, heads.key_proj).detach() * (3 * size) ** -0.5
        self.as_queries, self.as_keys = projected.unflatten(1, (2, -1, size)).permute(1, 2, 3, 0).contiguous()
        # Beyond twice the farthest distance, all share the table's ends.
        farthest = heads.max_relative_positions
        self.table_rows = torch.from_numpy(_table_rows(heads.position_buckets, farthest, 2 * farthest + 1))

    def _graph_bias(self, grid: GridAttention) -> ScoreBias:
        heads = self.attention.self
        buckets, middle = heads.position_buckets, len(self.table_rows) // 2
        reach = torch.sym_min(grid.mask.shape[1], buckets)  # No bucket lies farther out than its distances.
        reached = torch.arange(buckets - reach, buckets + reach)

        def bias(queries: Tensor, keys: Tensor, distances: Tensor) -> Tensor:
            chosen = self.table_rows[distances.clamp(-middle, middle) + middle] - (buckets - reach)
            chosen = chosen[:, None].expand(-1, queries.shape[1], -1, -1)  # [batch, heads, queries, keys]
            by_query = queries @ self.as_keys.index_select(2, reached)
            by_key = keys @ self.as_queries.index_select(2, reached)
            return by_query.gather(3, chosen) + by_key.gather(3, chosen.mT).mT

        return ScoreBias(bias, (3 * heads.attention_head_size) ** -0.5)


@cache
def _table_rows(buckets: int, farthest: int, width: int) -> np.ndarray:
    """The row of the distances' table for a key from `width - 1` before its query to as many after it."""
    behind = torch.arange(width - 1, -width, -1, device="cpu")
    return (_bucketed(behind, buckets, farthest) + buckets).clamp(0, 2 * buckets - 1).numpy()


def _bucketed(behind: Tensor, buckets: int, farthest: int) -> Tensor:
    """`behind` is each query's position less its key's. Far ones share a bucket."""
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    return make_log_bucket_position(behind, buckets, farthest).long()


class Deberta(Architecture):
    model_types = ("deberta-v2",)  # The third version has the second's class.
    has_absolute_positions = False
    has_relative_positions = has_score_bias = True

    @classmethod
    def of(cls, config: Any) -> Self | None:
        is_third_version = (
            config.relative_attention
            and not config.position_biased_input
            and sorted(config.pos_att_type or []) == ["c2p", "p2c"]
            and getattr(config, "share_att_key", False)
            and getattr(config, "position_buckets", 0) > 0
            and not getattr(config, "conv_kernel_size", 0)
        )
        return cls(config, DebertaLayer, _HEADS) if is_third_version else None

    def complete_sizes(self) -> None:
        self.config.pooler_hidden_size = self.config.hidden_size

    def layer_flops(self, number: int, keys: np.ndarray, queries: np.ndarray) -> float:
        """With two more products for each pair. The distances' projections belong to no single input."""
        pairs = float((keys.astype(float) * queries).sum())
        return super().layer_flops(number, keys, queries) + 4 * self.config.hidden_size * pairs
