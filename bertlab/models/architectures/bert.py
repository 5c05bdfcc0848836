"""BERT (Devlin et al., 2019), and those with its layers: ERNIE, RoBERTa, XLM-R and the pre-norm BERT."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor, nn

from bertlab.models.architectures.base import Architecture, HeadCall, HeadKind, PackedLayer
from bertlab.models.packed.attention import Attention


def _pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.base_model.pooler(first[:, None])))


BERT_HEADS: Mapping[HeadKind, HeadCall] = {
    "sequence": _pooled,
    "choice": _pooled,
    "span": lambda model, states: model.qa_outputs(states),
    "tokens": lambda model, states: model.classifier(model.dropout(states)),
    "masked": lambda model, states: model.cls.predictions(states),
    "masked_pairs": lambda model, first: model.cls.seq_relationship(model.base_model.pooler(first[:, None])),
}
ROBERTA_HEADS: Mapping[HeadKind, HeadCall] = {
    **BERT_HEADS,
    "sequence": lambda model, first: model.classifier(first[:, None]),
    "masked": lambda model, states: model.lm_head(states),
}


class BertLayer(PackedLayer):
    attention: Any
    intermediate: nn.Module
    output: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        attended = self.attention.output(self.attend(states, attend), attend.query_rows(states))
        return self.output(self.intermediate(attended), attended)

    def attend(self, states: Tensor, attend: Attention) -> Tensor:
        heads = self.attention.self
        projections = heads.query, heads.key, heads.value
        return self.context(states, attend, projections, heads.attention_head_size, heads.dropout.p)


class PreNormLayer(BertLayer):
    ln: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        context = self.attend(self.attention.ln(states), attend)
        attended = self.attention.output(context, attend.query_rows(states))
        return self.output(self.intermediate(self.ln(attended)), attended)


class Bert(Architecture):
    model_types = ("bert", "ernie")
    is_proven_on_gpu = True

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config, BertLayer, BERT_HEADS)


class PreNormBert(Architecture):
    model_types = ("megatron-bert",)

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(
            config, PreNormLayer, BERT_HEADS, lambda model, states: model.base_model.encoder.ln(states)
        )


class Roberta(Architecture):
    model_types = ("roberta", "xlm-roberta")
    is_proven_on_gpu = True  # Its layers are BERT's.

    @classmethod
    def of(cls, config: Any) -> Self:
        return cls(config, BertLayer, ROBERTA_HEADS)

    @property
    def first_position(self) -> int:
        return self.config.pad_token_id + 1
