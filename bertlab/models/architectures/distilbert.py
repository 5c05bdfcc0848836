"""DistilBERT (Sanh et al., 2019): BERT's layers under other names, without token types or a pooler."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from bertlab.models.architectures.base import Architecture, HeadCall, HeadKind, PackedLayer
from bertlab.models.packed.attention import Attention


def _pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pre_classifier(first).relu()))


def _masked(model: Any, states: Tensor) -> Tensor:
    return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(states))))


_HEADS: Mapping[HeadKind, HeadCall] = {
    "sequence": _pooled,
    "choice": _pooled,
    "span": lambda model, states: model.qa_outputs(model.dropout(states)),
    "tokens": lambda model, states: model.classifier(model.dropout(states)),
    "masked": _masked,
}


class DistilBertLayer(PackedLayer):
    attention: Any
    sa_layer_norm: nn.Module
    ffn: nn.Module
    output_layer_norm: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        heads = self.attention
        projections = heads.q_lin, heads.k_lin, heads.v_lin
        context = self.context(states, attend, projections, heads.dim // heads.n_heads, heads.dropout.p)
        attended = self.sa_layer_norm(heads.out_lin(context) + attend.query_rows(states))
        return self.output_layer_norm(self.ffn(attended) + attended)


class DistilBert(Architecture):
    model_types = ("distilbert",)

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config, DistilBertLayer, _HEADS)
