"""MPNet (Song et al., 2020): RoBERTa, with a learnt bias for each head and bucket of distances, as in T5."""

from functools import partial
from typing import Any, Self

from torch import Tensor, nn

from bertlab.models.architectures.base import Architecture, PackedLayer
from bertlab.models.architectures.bert import ROBERTA_HEADS
from bertlab.models.packed.attention import Attention, ScoreBias


def _position_bias(encoder: Any, distances: Tensor) -> Tensor:
    """[sequences, queries, keys] to [sequences, heads, queries, keys]. All layers share its table."""
    return encoder.relative_attention_bias(encoder.relative_position_bucket(distances)).permute(0, 3, 1, 2)


class MPNetLayer(PackedLayer):
    attention: Any
    intermediate: nn.Module
    output: nn.Module

    def __init__(self, original: Any, base_model: Any) -> None:
        super().__init__(original, base_model)
        self._position_bias = partial(_position_bias, base_model.encoder)

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        block, heads = self.attention, self.attention.attn
        bias = ScoreBias(lambda _queries, _keys, distances: self._position_bias(distances))
        projections = heads.q, heads.k, heads.v
        context = self.context(states, attend, projections, heads.attention_head_size, heads.dropout.p, bias)
        attended = block.LayerNorm(block.dropout(heads.o(context)) + attend.query_rows(states))
        return self.output(self.intermediate(attended), attended)


class MPNet(Architecture):
    model_types = ("mpnet",)
    has_relative_positions = has_score_bias = True

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config, MPNetLayer, ROBERTA_HEADS)

    @property
    def first_position(self) -> int:
        return 2  # transformers fixes its padding position at 1, whatever the config says.
