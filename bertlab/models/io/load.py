"""From stored weights to a network, with every weight accounted for."""

import inspect
import logging
import pickle
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from bertlab.data.corpus.ngrams import NgramMatcher
from bertlab.errors import UserError, first_line
from bertlab.models.architectures.base import HeadKind, encoder_prefix
from bertlab.models.architectures.registry import architecture_of, known_architectures
from bertlab.models.decomposed.frozen import FrozenNetwork
from bertlab.models.decomposed.matching import MATCHING_MODULE, load_matching
from bertlab.models.decomposed.network import DecomposedNetwork, Decomposition
from bertlab.models.heads import (
    Head,
    attach_own_head,
    drop_idle_pooler,
    for_head,
    has_head,
    model_class,
    reorder_outputs,
)
from bertlab.models.io.stored import HEAD_CLASSES, StoredModel
from bertlab.models.network import Network, PlainNetwork
from bertlab.models.ngrams import NGRAM_MODULE, NgramNetwork, attach_ngram_encoder
from bertlab.models.packed.network import PackedNetwork

log = logging.getLogger(__name__)

_LAYER_NUMBER = re.compile(r"(?:^|\.)layers?\.(\d+)\.")


def trained_model(stored: StoredModel, head: Head, labels: Sequence[str] | None = None) -> Any:
    """A fine-tuned transformers model whose outputs are in the task's label order.

    `labels` names the stored outputs, in place of the names that were saved with them.
    """
    if head.kind in HEAD_CLASSES and stored.head != head.kind:
        found = f"a {stored.head} head" if stored.head else "no task head"
        raise UserError(
            f"{stored.location} has {found}, and task={head.task} needs a {head.kind} head. Fine-tune it "
            f"first: bertlab train task={head.task} model.pretrained={stored.location}"
        )
    config, order = for_head(stored.config, head, stored), head.output_order(stored, labels)
    model, new_weights = load_weights(stored, config, head, shortened=False)
    if head.module is not None:
        if head.labels and order != sorted(order or []):
            raise UserError(f"{stored.location} has its labels in another order: {', '.join(stored.labels)}.")
        attach_own_head(model, head, stored)
        return model.eval()
    if new_weights:
        raise UserError(f"{stored.location} lacks weights of its head: {listed(new_weights)}.")
    reorder_outputs(model, order)
    return model.eval()


def has_trained_pair_head(stored: StoredModel) -> bool:
    """Only the weights tell: Google's own BERT is declared a masked LM, and has a next-sentence head too."""
    if not has_head(stored.config, "masked_pairs"):
        return False
    _, new_weights = load_weights(stored, stored.config, Head("masked_pairs", "mlm"), shortened=False)
    return not new_weights


def build_network(
    model: Any, tokenizer: Any, head: HeadKind, layout: Decomposition | None = None, packed: bool = True
) -> Network:
    reads_types = (
        "token_type_ids" in tokenizer.model_input_names
        and "token_type_ids" in inspect.signature(model.forward).parameters
        and getattr(model.config, "type_vocab_size", 2) > 1
    )
    architecture = architecture_of(model.config) if packed else None
    if ngrams := getattr(model.config, "ngrams", None):
        if architecture is None or layout is not None:
            raise UserError("An n-gram encoder runs on the packed path only, and without separated layers.")
        matcher = NgramMatcher(ngrams, tokenizer, model.config.ngrams_per_row)
        return NgramNetwork(model, head, reads_types, architecture, matcher)
    if architecture is None:
        if layout is not None:
            raise UserError(
                f"Separated layers need the packed path ({', '.join(known_architectures())}, with "
                "model.packed=true). Use distill.sep_layers=0 for this model."
            )
        log.info("%s runs on the plain path: its own forward, with dynamic padding.", model.config.model_type)
        return PlainNetwork(model, head, reads_types)
    if layout is not None:
        if not architecture.has_absolute_positions and not layout.second_position:
            raise UserError(
                f"{model.config.model_type} has only relative positions, so distill.positions=restart would "
                "change nothing. Leave it out."
            )
        kind = FrozenNetwork if layout.join == "frozen" else DecomposedNetwork
        return kind(model, head, reads_types, architecture, layout, tokenizer.all_special_ids)
    return PackedNetwork(model, head, reads_types, architecture)


def longest_input(config: Any) -> int | None:
    positions = getattr(config, "max_position_embeddings", None)
    if not positions or positions < 0:  # XLNet, which has no limit, gives -1.
        return None
    architecture = architecture_of(config)
    return positions - (architecture.first_position if architecture else _reserved_positions(config))


def _reserved_positions(config: Any) -> int:
    """RoBERTa's relatives count from after a position that they keep for padding."""
    from transformers import MODEL_MAPPING, AutoModel

    if type(config) not in MODEL_MAPPING:
        return 0
    with torch.device("meta"), _quiet_transformers():
        embeddings = getattr(AutoModel.from_config(deepcopy(config)), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else padding + 1


def load_weights(stored: StoredModel, config: Any, head: Head, *, shortened: bool) -> tuple[Any, set[str]]:
    """The model, and the names of those weights of its head that were not stored."""
    model, report = read_weights(model_class(config, head), stored, config)
    model.name_or_path = stored.location  # With its revision, for an adapter to name.
    if getattr(stored.config, "ngrams", None):
        attach_ngram_encoder(model, stored.module_weights(NGRAM_MODULE))
    if stored.decomposition and stored.decomposition.has_matching:
        load_matching(model, stored.decomposition.join, stored.module_weights(MATCHING_MODULE))

    def in_encoder(name: str) -> bool:
        return name.startswith(encoder_prefix(model)) and "pooler" not in name.split(".")

    def is_unused_encoder_weight(name: str) -> bool:
        if layer := _LAYER_NUMBER.search(name):
            return not (shortened and int(layer[1]) >= config.num_hidden_layers)
        # DeBERTa-v3's checkpoints keep a leftover of its pretraining beside each table, as `_weight`.
        return "embeddings." in name and not name.endswith(("_ids", "._weight"))

    misshapen = {name for name, *_ in report["mismatched_keys"]}
    faults = {
        "missing": list(filter(in_encoder, report["missing_keys"])),
        "of another shape": list(filter(in_encoder, misshapen)),
        "unknown to the architecture": list(filter(is_unused_encoder_weight, report["unexpected_keys"])),
    }
    if found := [f"\n  {fault}: {listed(names)}" for fault, names in faults.items() if names]:
        raise UserError(
            f"Encoder weights of {stored.location} do not load.{''.join(found)}\n"
            "Check the file and the model.* sizes, or train from random weights with model.pretrained=null."
        )
    drop_idle_pooler(model)
    return model, set() if head.kind == "embedding" else set(report["missing_keys"]) | misshapen


def read_weights(architecture: Any, stored: StoredModel, config: Any) -> tuple[Any, dict[str, Any]]:
    """The model, and transformers' report of the weights that did not fit."""
    try:
        with _quiet_transformers():
            return architecture.from_pretrained(
                stored.repository.name,
                revision=stored.repository.revision,
                config=config,
                variant=stored.variant,
                dtype=torch.float32,
                weights_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except (OSError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(f"Cannot load the weights of {stored.location}: {first_line(error)}") from error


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


def listed(names: Iterable[str], most: int = 8) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:most]) + (f" and {len(ordered) - most} more" if len(ordered) > most else "")


def weights_beside(model: Any, stored: StoredModel) -> dict[str, Tensor]:
    """The pooler and the heads that `stored` has and `model` lacks, by their names in a model with a head."""
    own, encoder = model.state_dict().keys(), f"{model.base_model_prefix}."
    found = {}
    for architecture in dict.fromkeys(_architectures(stored.config)):
        with torch.random.fork_rng([]):  # What is not stored is drawn at random, and must not move the run.
            other, report = read_weights(architecture, stored, deepcopy(stored.config))
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        prefix = encoder if other is other.base_model else ""
        for short_name, weight in other.state_dict().items():
            name = prefix + short_name
            # The encoder's other weights are the model's own, or those of layers that were cut off.
            is_beside = not name.startswith(encoder) or ".pooler." in name
            if is_beside and name not in own and short_name not in absent:
                found[name] = weight.clone()
    return found


def pooler_of(stored: StoredModel) -> dict[str, Tensor]:
    """By their names in a bare encoder. Empty if none is stored."""
    from transformers import AutoModel

    with torch.random.fork_rng([]):
        encoder, report = read_weights(AutoModel, stored, deepcopy(stored.config))
    weights = {name: one for name, one in encoder.state_dict().items() if name.startswith("pooler.")}
    return {name: one.clone() for name, one in weights.items() if name not in report["missing_keys"]}


def _architectures(config: Any) -> Iterator[Any]:
    """Not only the declared one: Google's own BERT is declared a masked LM, and has a next-sentence head."""
    import transformers

    if has_head(config, "masked_pairs"):
        yield model_class(config, Head("masked_pairs", "mlm"))
    else:
        yield transformers.AutoModel
    for name in config.architectures or []:
        declared = getattr(transformers, name, None)
        if getattr(declared, "config_class", None) is type(config) and not name.endswith(
            ("MaskedLM", "Model")
        ):
            yield declared
