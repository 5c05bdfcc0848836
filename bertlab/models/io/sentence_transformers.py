"""What sentence-transformers stores beside a model's weights, on how to read its outputs."""

import logging
from typing import Literal, NamedTuple

from bertlab.models.io.stored import StoredModel
from bertlab.models.pooling import pooling_of

log = logging.getLogger(__name__)

_SETTINGS = "config_sentence_transformers.json"
# Newer versions name the mode, and older ones have a switch for each.
_POOLINGS: dict[str, Literal["first", "mean"]] = {
    "cls": "first",
    "pooling_mode_cls_token": "first",
    "mean": "mean",
    "pooling_mode_mean_tokens": "mean",
}


class SentenceRecipe(NamedTuple):
    pooling: Literal["first", "mean"]
    normalize: bool
    max_length: int | None
    lower_case: bool


def sentence_recipe(stored: StoredModel) -> SentenceRecipe | None:
    """None for a model that has none, and with a warning for one that bertlab cannot follow."""
    read = stored.repository.read_json
    modules = [] if stored.recipe and not pooling_of(stored.config) else read("modules.json", [])
    if not modules:
        return None
    kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
    steps = kinds
    modes: list[str] = []
    if kinds[:2] == ["Transformer", "Pooling"]:
        pooling = read(f"{modules[1].get('path')}/config.json", {})
        fast_paths = [key for key, is_on in pooling.items() if key.startswith("pooling_mode_") and is_on]
        modes = [str(pooling["pooling_mode"])] if "pooling_mode" in pooling else fast_paths
        steps = [*modes, *kinds[2:]]
    if len(modes) != 1 or modes[0] not in _POOLINGS or kinds[2:] not in ([], ["Normalize"]):
        log.warning(
            "%s makes its vectors by %s, which bertlab cannot. These are not the model's own vectors.",
            stored.location, ", ".join(steps),
        )  # fmt: skip
        return None
    settings = read(_SETTINGS, {})
    if prompt := (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        log.warning("%s expects %r before each text, and bertlab adds nothing.", stored.location, prompt)
    inputs = read("sentence_bert_config.json", {})
    return SentenceRecipe(
        _POOLINGS[modes[0]],
        "Normalize" in kinds,
        inputs.get("max_seq_length"),
        bool(inputs.get("do_lower_case")),
    )


def scores_by_sigmoid(stored: StoredModel) -> bool:
    """Whether a cross-encoder names a sigmoid. A model that names nothing may as well be a regression."""
    if stored.recipe:
        return False
    config = stored.config
    function = (
        stored.repository.read_json(_SETTINGS, {}).get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    name = str(function or "Identity").rpartition(".")[2]
    if name not in ("Identity", "Sigmoid"):
        log.warning("%s passes its scores through %s. bertlab gives them raw.", stored.location, function)
    return name == "Sigmoid"
