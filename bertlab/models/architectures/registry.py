"""What differs between the architectures that run on packed batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from torch import Tensor

from bertlab.models.architectures import modernbert
from bertlab.models.architectures.base import (
    PackedBertLayer,
    PackedDistilBertLayer,
    PackedLayer,
    PackedPreNormLayer,
)
from bertlab.models.pooling import pooling_of, unit_vectors

HeadKind = Literal["sequence", "choice", "span", "tokens", "embedding", "masked", "masked_pairs", "frames"]
PER_TOKEN: tuple[HeadKind, ...] = ("span", "tokens")  # These read every token.
OWN_HEAD = "own_head"  # A task's own head under the base model, and the config's flag that there is one.
# From a transformers model and the rows that its head reads, [rows, hidden], to logits.
HeadCall = Callable[[Any, Tensor], Tensor]


class MaskedLogits(NamedTuple):
    tokens: Tensor  # [predicted tokens, vocabulary]
    pairs: Tensor | None  # [sequences, 2], for next-sentence prediction


@dataclass(frozen=True)
class Family:
    layer: type[PackedLayer]
    heads: Mapping[HeadKind, HeadCall]  # Under "masked_pairs" stands only the next-sentence part.
    final_norm: HeadCall = lambda model, states: states
    positions_follow_padding_id: bool = False
    is_rotary: bool = False  # Whether positions enter in each layer's attention, and not in the embeddings.
    averaging_heads: tuple[HeadKind, ...] = ()  # They read the mean of an input's tokens, not its first.

    def embed(self, model: Any, ids: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        """[batch, length] to [batch, length, hidden]. `positions` count from 0."""
        inputs = {} if self.is_rotary else {"position_ids": positions + self.first_position(model.config)}
        inputs |= {} if types is None else {"token_type_ids": types}
        return model.base_model.embeddings(input_ids=ids, **inputs)

    def first_position(self, config: Any) -> int:
        return config.pad_token_id + 1 if self.positions_follow_padding_id else 0


def _pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.base_model.pooler(first[:, None])))


def _span(model: Any, states: Tensor) -> Tensor:
    return model.qa_outputs(states)


def _tokens(model: Any, states: Tensor) -> Tensor:
    return model.classifier(model.dropout(states))


def _roberta_sequence(model: Any, first: Tensor) -> Tensor:
    return model.classifier(first[:, None])


def _distilbert_pooled(model: Any, first: Tensor) -> Tensor:
    return model.classifier(model.dropout(model.pre_classifier(first).relu()))


def _distilbert_span(model: Any, states: Tensor) -> Tensor:
    return model.qa_outputs(model.dropout(states))


def _bert_masked(model: Any, states: Tensor) -> Tensor:
    return model.cls.predictions(states)


def _next_sentence(model: Any, first: Tensor) -> Tensor:
    return model.cls.seq_relationship(model.base_model.pooler(first[:, None]))


def _roberta_masked(model: Any, states: Tensor) -> Tensor:
    return model.lm_head(states)


def _distilbert_masked(model: Any, states: Tensor) -> Tensor:
    return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(states))))


def _modernbert_classified(model: Any, rows: Tensor) -> Tensor:
    return model.classifier(model.drop(model.head(rows)))


def _modernbert_masked(model: Any, states: Tensor) -> Tensor:
    return model.decoder(model.head(states))


_BERT = Family(
    PackedBertLayer,
    {
        "sequence": _pooled,
        "choice": _pooled,
        "span": _span,
        "tokens": _tokens,
        "masked": _bert_masked,
        "masked_pairs": _next_sentence,
    },
)
_PRE_NORM_BERT = Family(
    PackedPreNormLayer, _BERT.heads, lambda model, states: model.base_model.encoder.ln(states)
)
_ROBERTA = Family(
    PackedBertLayer,
    {
        "sequence": _roberta_sequence,
        "choice": _pooled,
        "span": _span,
        "tokens": _tokens,
        "masked": _roberta_masked,
    },
    positions_follow_padding_id=True,
)
_DISTILBERT = Family(
    PackedDistilBertLayer,
    {
        "sequence": _distilbert_pooled,
        "choice": _distilbert_pooled,
        "span": _distilbert_span,
        "tokens": _tokens,
        "masked": _distilbert_masked,
    },
)
_MODERNBERT = Family(
    modernbert.PackedModernBertLayer,
    {
        "sequence": _modernbert_classified,
        "choice": _modernbert_classified,
        "span": _modernbert_classified,
        "tokens": _modernbert_classified,
        "masked": _modernbert_masked,
    },
    lambda model, states: model.base_model.final_norm(states),
    is_rotary=True,
)
_FAMILIES = {
    "bert": _BERT,
    "ernie": _BERT,
    "megatron-bert": _PRE_NORM_BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": _DISTILBERT,
    "modernbert": _MODERNBERT,
}


def family_of(config: Any) -> Family | None:
    """None for an architecture that the packed loop would not reproduce."""
    is_plain_encoder = not getattr(config, "is_decoder", False) and not getattr(
        config, "chunk_size_feed_forward", 0
    )
    family = _FAMILIES.get(config.model_type) if is_plain_encoder else None
    if family is None or (family.is_rotary and not modernbert.has_plain_rotation(config)):
        return None
    if pooling := pooling_of(config):
        averaging: tuple[HeadKind, ...] = ("embedding",) if pooling == "mean" else ()
        return replace(family, heads={**family.heads, "embedding": unit_vectors}, averaging_heads=averaging)
    if getattr(config, OWN_HEAD, None):
        return replace(family, heads=dict.fromkeys(family.heads, own_head))
    if family is _MODERNBERT and config.classifier_pooling == "mean":
        return replace(family, averaging_heads=("sequence", "choice"))
    return family


def encoder_prefix(model: Any) -> str:
    """What the names of the encoder's modules start with."""
    return "" if model is model.base_model else f"{model.base_model_prefix}."


def own_head(model: Any, rows: Tensor) -> Tensor:
    return getattr(model.base_model, OWN_HEAD)(rows)
