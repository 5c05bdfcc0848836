"""What a task hands to the loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from bertlab.config.settings import TrainSettings
from bertlab.data.sampler import Rows, TrainingRows
from bertlab.errors import UserError
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.io.save import model_files, save_model
from bertlab.models.io.stored import Recipe, variant_of
from bertlab.models.lora import Lora, merged
from bertlab.models.mean_layer import freeze_mean_layer, has_mean_layer
from bertlab.models.network import Network
from bertlab.training.criterion import Criterion

log = logging.getLogger(__name__)


class NamedSplit(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> Any: ...
    @property
    def digest(self) -> str: ...
    @property
    def example_count(self) -> int: ...
    def describe(self) -> dict[str, Any]: ...
    def sample(self, count: int) -> Rows:
        """Up to `count` typical examples of the split, ready to score."""


@dataclass(frozen=True)
class TrainingSetup:
    """A network, what it minimises, and its data."""

    settings: TrainSettings  # With all that follows from the data and the model filled in.
    network: Network
    criterion: Criterion
    train: NamedSplit
    scored: Sequence[NamedSplit]  # The first selects the weights.
    max_length: int
    tokenizer: Any = None
    layout: Decomposition | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # Hashes of what it reads beside the splits.
    also_read: Sequence[NamedSplit] = ()  # For training, beside `train`.
    training_rows: TrainingRows | None = None  # If they are not just those of `train`.
    # Weights of the starting model that the network lacks. Whatever is saved has them too.
    kept_weights: Mapping[str, Tensor] = field(default_factory=dict)
    # From the final objective: further keys of the results, and further warnings.
    review: Callable[[float | None], tuple[dict[str, Any], list[str]]] = lambda objective: ({}, [])
    lora: Lora | None = None

    def with_weights_to_train(self) -> Self:
        """Freeze and adapt the network, in place. It must have its starting weights by now."""
        settings, model = self.settings, self.network.model
        if self.network.head == "sequence" and has_mean_layer(model.config):
            freeze_mean_layer(model)
        if settings.freeze_layers is not None:
            self.network.freeze(settings.freeze_layers)
        if settings.lora.rank is None:
            return self
        if self.tokenizer is None:
            raise UserError(f"lora.rank adapts text encoders, and task={settings.task['name']} has none.")
        torch.manual_seed(settings.seed)
        lora = Lora.attach(model, settings.lora)
        trained = sum(one.numel() for one in model.parameters() if one.requires_grad)
        log.info(
            "LoRA adapts %d linear layers. With the head, %s weights are trained.",
            len(lora.targets),
            f"{trained:,}",
        )
        return replace(self, lora=lora)

    @property
    def rows(self) -> TrainingRows:
        return self.training_rows or self.train.rows

    @property
    def digests(self) -> dict[str, str]:
        """Of all that it reads, which a resume must find unchanged."""
        splits = self.train, *self.also_read, self.scored[0]
        base = {"base model": self.lora.base_digest} if self.lora else {}
        return {f"{split.name} data": split.digest for split in splits} | dict(self.inputs) | base

    def model_files(self) -> dict[str, str]:
        return model_files(self.network.model, self.tokenizer, self._recipe)

    def write_model(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        weights = merged(weights, self.lora.scale) if self.lora else weights
        save_model(folder, self.network.model, {**self.kept_weights, **weights}, self.tokenizer, self._recipe)

    def write_adapter(self, folder: Path, weights: Mapping[str, Tensor]) -> None:
        """With LoRA, and only if peft would make this very model of it."""
        if self.lora is None:
            return
        if variant_of(self.network.model.config, self._recipe):
            log.info("No adapter is written for peft, because transformers cannot run this model.")
        elif self.lora.base is None:
            log.info(
                "No adapter is written for peft, because no stored model has this student's frozen weights."
            )
        else:
            self.lora.write_adapter(folder, weights, self.network.head)

    @property
    def _recipe(self) -> Recipe:
        return Recipe(
            model=self.settings.model.label,
            model_type=self.network.model.config.model_type,
            task=self.settings.task,
            max_length=self.max_length,
            decomposition=self.layout,
        )
