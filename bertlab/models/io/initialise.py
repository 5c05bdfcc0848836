"""Where training starts: an architecture, a tokenizer, and stored or random weights."""

import logging
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch

from bertlab.config.settings import ModelSettings
from bertlab.data.corpus.ngrams import DEFAULT_LIMIT, read_ngrams
from bertlab.errors import UserError
from bertlab.models import mean_layer
from bertlab.models.architectures.registry import architecture_of
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.heads import (
    Head,
    attach_own_head,
    drop_idle_pooler,
    for_head,
    has_stored_outputs,
    model_class,
    reorder_outputs,
    reset_head,
    why_head_differs,
)
from bertlab.models.io.load import listed, load_weights
from bertlab.models.io.sentence_transformers import released_pooling
from bertlab.models.io.stored import HEAD_CLASSES, StoredModel, load_tokenizer
from bertlab.models.ngrams import NGRAM_MODULE, attach_ngram_encoder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartingPoint:
    settings: ModelSettings
    stored: StoredModel | None  # None for random weights.
    config: Any
    tokenizer: Any

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        stored = StoredModel.open(settings.pretrained) if settings.pretrained else None
        source = settings.config or settings.pretrained or settings.base
        if source is None:
            raise UserError(f"model={settings.name} names no text model. Give model.config=FOLDER_OR_HUB_ID.")
        architecture = stored if stored and not settings.config else StoredModel.open(source)
        tokenizer = (
            load_tokenizer(settings.tokenizer) if settings.tokenizer else (stored or architecture).tokenizer()
        )
        config = _resized(architecture.config, settings)
        if stored is not None:
            _check_heads(stored, config)
        if settings.pre_ln:
            config = _as_pre_ln(config, is_pretrained=stored is not None)
        if stored is None and settings.tokenizer:
            config.vocab_size, config.pad_token_id = len(tokenizer), tokenizer.pad_token_id
        if len(tokenizer) > config.vocab_size:
            raise UserError(
                f"The tokenizer has {len(tokenizer)} tokens, but the model only {config.vocab_size} "
                "embeddings. Give the model.tokenizer that it was trained with."
            )
        start = cls(settings, stored, config, tokenizer)
        return start.with_ngrams(read_ngrams(Path(settings.ngrams))) if settings.ngrams else start

    @property
    def decomposition(self) -> Decomposition | None:
        return self.stored.decomposition if self.stored else None

    @property
    def averages_tokens(self) -> bool:
        """Whether it was trained for the mean of its states to tell, and can take a layer that makes that."""
        if self.stored is None or self.config.model_type not in mean_layer.MODEL_TYPES:
            return False
        is_sentence_encoder = self.stored.head is None and self.stored.repository.read_json(
            "modules.json", []
        )
        is_plain = not getattr(self.config, "ngrams", None)
        return mean_layer.has_mean_layer(self.stored.config) or bool(
            is_sentence_encoder and is_plain and released_pooling(self.stored) == "mean"
        )

    def with_ngrams(self, ngrams: list[str], per_row: int = DEFAULT_LIMIT) -> Self:
        if known := getattr(self.stored.config, "ngrams", None) if self.stored else None:
            if known != ngrams:
                raise UserError(f"{self.settings.pretrained} has vectors for another list of n-grams.")
            return self
        if (architecture := architecture_of(self.config)) and architecture.has_relative_positions:
            raise UserError(
                f"{self.config.model_type} takes no n-gram encoder: its layers need positions, which n-grams "
                "lack. Leave out model.ngrams or, for a corpus that has n-grams, add task.ngrams=false."
            )
        if self.settings.ngram_layers >= self.config.num_hidden_layers:
            raise UserError(
                f"model.ngram_layers must be below the model's {self.config.num_hidden_layers} layers."
            )
        config = deepcopy(self.config)
        config.ngrams, config.ngrams_per_row = ngrams, per_row
        config.ngram_layers = self.settings.ngram_layers
        return replace(self, config=config)

    def model(self, head: Head) -> Any:
        """The transformers model to train. Its new weights come from PyTorch's generator."""
        config = for_head(self.config, head, self.stored)
        if head.kind != "sequence" and mean_layer.has_mean_layer(config):  # It makes all tokens alike.
            config.num_hidden_layers -= 1
        if self.settings.ngram_layers not in (1, getattr(config, "ngram_layers", 1)):
            raise UserError("model.ngram_layers sizes a new n-gram encoder, and this run adds none.")
        if self.stored is None:
            log.info("Starting from random weights.")
            model = model_class(config, head)._from_config(config, dtype=torch.float32)
            drop_idle_pooler(model)
            if head.module is not None:
                attach_own_head(model, head, None)
        else:
            model = self._pretrained(self.stored, config, head)
        if getattr(config, "ngrams", None) and not hasattr(model.base_model, NGRAM_MODULE):
            log.info("Adding a new encoder for %s n-grams.", f"{len(config.ngrams):,}")
            attach_ngram_encoder(model)
        return model

    def _pretrained(self, stored: StoredModel, config: Any, head: Head) -> Any:
        name = self.settings.pretrained
        model, new_weights = load_weights(
            stored,
            config,
            head,
            shortened=bool(self.settings.num_hidden_layers) or mean_layer.has_mean_layer(stored.config),
        )
        if head.module is not None:
            reason = why_head_differs(stored, head)
            log.info("The task's own head %s.", "starts random" if reason else f"is that of {name}")
            attach_own_head(model, head, None if reason else stored)
            return model
        if head.kind not in HEAD_CLASSES:
            if new_weights:
                log.info(
                    "%s lacks these weights of the head, which start random: %s.", name, listed(new_weights)
                )
            return model
        if any(".pooler." in weight for weight in new_weights):
            log.info("%s has no pooler, so a new one is trained with the head.", name)
        if stored.head is not None or has_stored_outputs(model, new_weights):
            if reason := why_head_differs(stored, head):
                log.info("The head of %s is reset: %s.", name, reason)
                reset_head(model)
            else:
                log.info("The head of %s fits this task and is kept.", name)
                reorder_outputs(model, head.order_in(stored.labels))
        return model


def _resized(config: Any, settings: ModelSettings) -> Any:
    config = deepcopy(config)
    for name, size in settings.sizes.items():
        attribute = "hidden_dim" if name == "intermediate_size" and hasattr(config, "hidden_dim") else name
        if not hasattr(config, attribute):
            raise UserError(f"model.{name} is not a setting of {config.model_type} models.")
        setattr(config, attribute, size)
    if getattr(config, "layer_types", None):
        config.layer_types = _continued(config.layer_types, config.num_hidden_layers)
    if settings.sizes and config.hidden_size % config.num_attention_heads:
        raise UserError(
            f"model.hidden_size ({config.hidden_size}) must be a multiple of model.num_attention_heads "
            f"({config.num_attention_heads})."
        )
    if settings.sizes and (architecture := architecture_of(config)):
        architecture.complete_sizes()
    if settings.dropout is not None:
        for name, value in config.to_dict().items():
            if "dropout" in name and not isinstance(value, bool):
                setattr(config, name, settings.dropout)
    return config


def _continued(pattern: list[str], length: int) -> list[str]:
    """Cut to `length`, or repeated up to it with its shortest period."""
    period = next(shift for shift in count(1) if pattern[shift:] == pattern[:-shift])
    return [pattern[number % period] for number in range(length)]


def _check_heads(stored: StoredModel, config: Any) -> None:
    """Every weight would load, since no shape shows the number of heads."""
    own, trained = (getattr(one, "num_attention_heads", None) for one in (config, stored.config))
    if trained not in (None, own) and config.hidden_size == stored.config.hidden_size:
        raise UserError(
            f"{stored.location} was trained with {trained} attention heads, and its weights do not work with "
            f"{own}. Keep them, or train from random weights with model.pretrained=null."
        )


def _as_pre_ln(config: Any, *, is_pretrained: bool) -> Any:
    """transformers has BERT with the norms moved in front under the name of Megatron."""
    from transformers import MegatronBertConfig

    if config.model_type == "megatron-bert":
        return config
    if config.model_type != "bert" or is_pretrained:
        raise UserError(
            "model.pre_ln=true makes a new architecture: it needs a BERT and model.pretrained=null."
        )
    values = {
        key: value for key, value in config.to_dict().items() if key not in ("model_type", "architectures")
    }
    return MegatronBertConfig(**values)
