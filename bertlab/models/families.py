"""What differs between the architectures that run on packed batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from bertlab.models.layers import PackedBertLayer, PackedDistilBertLayer, PackedLayer

HeadKind = Literal["sequence", "choice", "span"]
# From a transformers model and the rows that its head reads, [rows, hidden], to logits.
HeadCall = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class Family:
    layer: type[PackedLayer]
    heads: Mapping[HeadKind, HeadCall]
    positions_follow_padding_id: bool = False

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1 if self.positions_follow_padding_id else 0


def _pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.base_model.pooler(first[:, None])))


def _span(model: Any, states: Tensor) -> Tensor:
    return model.qa_outputs(states)


def _roberta_sequence(model: Any, first: Tensor) -> Tensor:
    return model.classifier(first[:, None])


def _distilbert_pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pre_classifier(first).relu()))


def _distilbert_span(model: Any, states: Tensor) -> Tensor:
    return model.qa_outputs(model.dropout(states))


_BERT = Family(PackedBertLayer, {"sequence": _pooled, "choice": _pooled, "span": _span})
_ROBERTA = Family(
    PackedBertLayer,
    {"sequence": _roberta_sequence, "choice": _pooled, "span": _span},
    positions_follow_padding_id=True,
)
_DISTILBERT = Family(
    PackedDistilBertLayer,
    {"sequence": _distilbert_pooled, "choice": _distilbert_pooled, "span": _distilbert_span},
)
_FAMILIES = {
    "bert": _BERT,
    "ernie": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
}


def family_of(config: Any) -> Family | None:
    """None for an architecture that the packed loop would not reproduce."""
    is_plain_encoder = not getattr(config, "is_decoder", False) and not getattr(
        config, "chunk_size_feed_forward", 0
    )
    return _FAMILIES.get(config.model_type) if is_plain_encoder else None
