"""A model as a transformers folder."""

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from bertlab.models.architectures.registry import architecture_of
from bertlab.models.io.repository import write_checksums
from bertlab.models.io.stored import JOIN_FORMATS, Recipe, Variant, variant_of, weights_file
from bertlab.models.pooling import pooling_of, write_sentence_files
from bertlab.runs import atomic


def save_model(
    folder: Path, model: Any, weights: Mapping[str, Tensor], tokenizer: Any, recipe: Recipe
) -> None:
    """Write a transformers folder with `model`'s architecture and the given weights."""
    dtype = next(weight.dtype for weight in weights.values() if weight.is_floating_point())
    weights = {name: weight for name, weight in weights.items() if name not in model.all_tied_weights_keys}
    with atomic.atomic_path(folder) as aside:
        _write_description(aside, model, tokenizer, recipe, dtype)
        write_weights(aside, weights, variant_of(model.config, recipe))
        write_checksums(aside)


def model_files(model: Any, tokenizer: Any, recipe: Recipe) -> dict[str, str]:
    """By name, the text of the files that make 32-bit weights a transformers folder."""
    with TemporaryDirectory() as folder, atomic.writing_to(Path(folder)):
        _write_description(Path(folder), model, tokenizer, recipe, "float32")
        return {file.name: file.read_text(encoding="utf-8") for file in sorted(Path(folder).glob("*.json"))}


def write_weights(folder: Path, weights: Mapping[str, Tensor], variant: Variant | None) -> None:
    """Into a folder that has its config.json."""
    from safetensors.torch import save_file

    file = folder / weights_file(variant)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, file, {"format": "pt"})
    file.chmod((folder / "config.json").stat().st_mode)  # safetensors writes it private.


def _write_description(folder: Path, model: Any, tokenizer: Any, recipe: Recipe, dtype: Any) -> None:
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype
    values = json.loads(config.to_json_string()) | {"bertlab": recipe.model_dump(mode="json")}
    if recipe.decomposition:
        values["bertlab"]["format"] = JOIN_FORMATS[recipe.decomposition.join]
    if variant := variant_of(config, recipe):
        values["model_type"] = f"bertlab-{variant}"
    if architecture := architecture_of(config):
        values |= architecture.keys_for_other_runtimes()
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if config.problem_type == "regression":
        # sentence-transformers' CrossEncoder would add a sigmoid, and read as much as the tokenizer allows.
        activation = "activation.Sigmoid" if recipe.task.get("sigmoid") else "linear.Identity"
        values["sentence_transformers"] = {"activation_fn": f"torch.nn.modules.{activation}"}
        values.pop("sbert_ce_default_activation_function", None)
        file = folder / "tokenizer_config.json"
        atomic.write_json(file, json.loads(file.read_bytes()) | {"model_max_length": recipe.max_length})
    if pooling_of(config):
        write_sentence_files(folder, config, recipe.max_length)
    atomic.write_json(folder / "config.json", values)
