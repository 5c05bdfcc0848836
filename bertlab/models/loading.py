"""From stored weights to a network, with every weight accounted for."""

import inspect
import logging
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from bertlab.errors import UserError
from bertlab.models.decomposition import DecomposedNetwork, Decomposition
from bertlab.models.families import HeadKind, family_of
from bertlab.models.network import Network, PackedNetwork, PlainNetwork
from bertlab.models.stored import HEAD_CLASSES, StoredModel, first_line, load_tokenizer
from bertlab.settings import ModelSettings

log = logging.getLogger(__name__)

_LAYER_NUMBER = re.compile(r"(?:^|\.)layers?\.(\d+)\.")


@dataclass(frozen=True)
class Head:
    """The head that a task needs."""

    kind: HeadKind
    task: str
    labels: Sequence[str] = ()  # Empty for a head that gives scores or spans.
    find_label: Callable[[str], str | None] = lambda name: name  # The task's name for a model's label.

    def order_in(self, stored_labels: Sequence[str]) -> list[int] | None:
        """For each of the task's labels, the stored output of that name; None unless they pair off."""
        found = [self.find_label(name) for name in stored_labels]
        if sorted(found, key=str) != sorted(self.labels):
            return None
        return [found.index(label) for label in self.labels]


def starting_model(settings: ModelSettings, head: Head) -> tuple[Any, Any, Decomposition | None]:
    """The transformers model to train, its tokenizer, and its layout if it is decomposed."""
    stored = StoredModel.open(settings.pretrained) if settings.pretrained else None
    source = settings.config or settings.pretrained or settings.base
    if source is None:
        raise UserError("With model.pretrained=null, give model.config=FOLDER_OR_HUB_ID.")
    architecture = stored if stored and not settings.config else StoredModel.open(source)
    tokenizer = (
        load_tokenizer(settings.tokenizer) if settings.tokenizer else (stored or architecture).tokenizer()
    )
    config = _for_head(_resized(architecture.config, settings), head)
    if len(tokenizer) > config.vocab_size:
        raise UserError(
            f"The tokenizer has {len(tokenizer)} tokens, but the model only {config.vocab_size} embeddings. "
            "Give the model.tokenizer that it was trained with."
        )
    if stored is None:
        log.info("Starting from random weights.")
        return _model_class(config, head)._from_config(config, dtype=torch.float32), tokenizer, None

    model, new_weights = _load_weights(stored, config, head, shortened=bool(settings.num_hidden_layers))
    if any(".pooler." in name for name in new_weights):
        log.info("%s has no pooler, so a new one is trained with the head.", settings.pretrained)
    if stored.head is not None:
        if reason := _why_head_differs(stored, head):
            log.info("The head of %s is reset: %s.", settings.pretrained, reason)
            _reset_head(model)
        else:
            log.info("The head of %s fits this task and is kept.", settings.pretrained)
            _reorder_outputs(model, head.order_in(stored.labels))
    return model, tokenizer, stored.decomposition


def trained_model(stored: StoredModel, head: Head, labels: Sequence[str] | None = None) -> Any:
    """A fine-tuned transformers model whose outputs are in the task's label order.

    `labels` names the stored outputs, in place of the names that were saved with them.
    """
    if stored.head != head.kind:
        found = f"a {stored.head} head" if stored.head else "no task head"
        raise UserError(
            f"{stored.location} has {found}, and task={head.task} needs a {head.kind} head. Fine-tune it "
            f"first: bertlab train task={head.task} model.pretrained={stored.location}"
        )
    config = _for_head(stored.config, head)
    order = None
    if head.kind == "sequence":
        # transformers calls unnamed outputs LABEL_0, LABEL_1: a match only for classes that are numbers.
        names = labels or stored.labels
        order = head.order_in(names) or head.order_in([name.removeprefix("LABEL_") for name in names])
        if config.num_labels != stored.config.num_labels or (head.labels and order is None):
            wanted = f"the labels {', '.join(head.labels)}" if head.labels else "one score"
            raise UserError(
                f"{stored.location} has the labels {', '.join(names)}, and task={head.task} needs {wanted}. "
                "If these are the same classes under other names, name them in order in id2label in its "
                "config.json or, to evaluate it, with checkpoint_labels=[...]."
            )
    model, new_weights = _load_weights(stored, config, head, shortened=False)
    if new_weights:
        raise UserError(f"{stored.location} lacks weights of its head: {_listed(new_weights)}.")
    _reorder_outputs(model, order)
    return model.eval()


def build_network(
    model: Any, tokenizer: Any, head: HeadKind, layout: Decomposition | None = None, packed: bool = True
) -> Network:
    reads_types = (
        "token_type_ids" in tokenizer.model_input_names
        and "token_type_ids" in inspect.signature(model.forward).parameters
        and getattr(model.config, "type_vocab_size", 2) > 1
    )
    family = family_of(model.config) if packed else None
    if family is None:
        if layout is not None:
            raise UserError(
                "Separated layers need the packed path (BERT, RoBERTa, XLM-R, ERNIE or DistilBERT, with "
                "model.packed=true). Use distill.sep_layers=0 for this model."
            )
        log.info("%s runs on the plain path: its own forward, with dynamic padding.", model.config.model_type)
        return PlainNetwork(model, head, reads_types)
    if layout is not None:
        return DecomposedNetwork(model, head, reads_types, family, layout)
    return PackedNetwork(model, head, reads_types, family)


def longest_input(config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    family = family_of(config)
    return positions - family.first_position(config) if positions and family else positions


def _resized(config: Any, settings: ModelSettings) -> Any:
    config = deepcopy(config)
    for name, size in settings.sizes.items():
        attribute = "hidden_dim" if name == "intermediate_size" and hasattr(config, "hidden_dim") else name
        if not hasattr(config, attribute):
            raise UserError(f"model.{name} is not a setting of {config.model_type} models.")
        setattr(config, attribute, size)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    if settings.sizes and config.hidden_size % config.num_attention_heads:
        raise UserError(
            f"model.hidden_size ({config.hidden_size}) must be a multiple of model.num_attention_heads "
            f"({config.num_attention_heads})."
        )
    if settings.dropout is not None:
        for name, value in config.to_dict().items():
            if "dropout" in name and not isinstance(value, bool):
                setattr(config, name, settings.dropout)
    return config


def _for_head(config: Any, head: Head) -> Any:
    config = deepcopy(config)
    scores = ["start", "end"] if head.kind == "span" else ["score"]
    config.id2label = dict(enumerate(head.labels or scores))
    config.label2id = {name: index for index, name in config.id2label.items()}
    if head.kind == "sequence":
        config.problem_type = "single_label_classification" if head.labels else "regression"
    return config


def _model_class(config: Any, head: Head) -> Any:
    import transformers

    auto_class = getattr(transformers, f"AutoModel{HEAD_CLASSES[head.kind]}")
    if type(config) not in auto_class._model_mapping:
        raise UserError(f"transformers has no {head.kind} head for {config.model_type} models.")
    return auto_class._model_mapping[type(config)]


def _load_weights(stored: StoredModel, config: Any, head: Head, *, shortened: bool) -> tuple[Any, set[str]]:
    """The model, and the names of those weights of its head that were not stored."""
    try:
        with _quiet_transformers():
            model, report = _model_class(config, head).from_pretrained(
                stored.location,
                config=config,
                variant=stored.variant,
                dtype=torch.float32,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot load the weights of {stored.location}: {first_line(error)}") from error

    def in_encoder(name: str) -> bool:
        return name.startswith(f"{model.base_model_prefix}.") and ".pooler." not in name

    def is_unused_encoder_weight(name: str) -> bool:
        if layer := _LAYER_NUMBER.search(name):
            return not (shortened and int(layer[1]) >= config.num_hidden_layers)
        return "embeddings." in name and not name.endswith("_ids")

    misshapen = {name for name, *_ in report["mismatched_keys"]}
    faults = {
        "missing": list(filter(in_encoder, report["missing_keys"])),
        "of another shape": list(filter(in_encoder, misshapen)),
        "unknown to the architecture": list(filter(is_unused_encoder_weight, report["unexpected_keys"])),
    }
    if found := [f"\n  {fault}: {_listed(names)}" for fault, names in faults.items() if names]:
        raise UserError(
            f"Encoder weights of {stored.location} do not load.{''.join(found)}\n"
            "Check the file and the model.* sizes, or train from random weights with model.pretrained=null."
        )
    return model, set(report["missing_keys"]) | misshapen


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its loading report and bar would bury bertlab's own account of the weights."""
    from transformers.utils import logging as library

    verbosity = library.get_verbosity()
    hook = library.set_tqdm_hook(lambda make, args, options: make(*args, **options | {"disable": True}))
    library.set_verbosity_error()
    try:
        yield
    finally:
        library.set_verbosity(verbosity)
        library.set_tqdm_hook(hook)


def _why_head_differs(stored: StoredModel, head: Head) -> str | None:
    if stored.head != head.kind:
        return f"it is a {stored.head} head"
    if stored.recipe and (task := stored.recipe.task["name"]) != head.task and head.kind == "sequence":
        return f"it was tuned on another task, {task}"
    if head.kind == "sequence":
        fits = head.order_in(stored.labels) is not None if head.labels else len(stored.labels) == 1
        if not fits:
            return f"its labels are {', '.join(stored.labels)}"
    return None


def _head_modules(model: Any) -> list[nn.Module]:
    return [
        module for child in model.children() if child is not model.base_model for module in child.modules()
    ]


def _reset_head(model: Any) -> None:
    for module in _head_modules(model):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=getattr(model.config, "initializer_range", 0.02))
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.LayerNorm):
            module.reset_parameters()


@torch.no_grad()
def _reorder_outputs(model: Any, order: list[int] | None) -> None:
    if order:
        last = [m for m in _head_modules(model) if isinstance(m, nn.Linear) and m.out_features == len(order)][
            -1
        ]
        for parameter in last.parameters():
            parameter.copy_(parameter[order])


def _listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")
