"""bertlab's own `.ckpt`, which carries the config and the tokenizer beside the weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bertlab.errors import UserError, first_line
from bertlab.interop.convert.sources import is_dense
from bertlab.interop.convert.verify import empty_model, stored_shapes, verify_tensors
from bertlab.models.decomposed.matching import set_matching
from bertlab.models.io.load import read_weights
from bertlab.models.io.stored import StoredModel
from bertlab.models.lora import digest_of, merged
from bertlab.models.pooling import pooling_of, write_sentence_files
from bertlab.runs.checkpoints import MODEL_PREFIX, migrate_checkpoint
from bertlab.runs.checksums import damage_in_checkpoint
from bertlab.runs.scores import describe_metrics

_CRITERION_PREFIX = "criterion."  # A distillation's projections, which are no part of the model.


def unpack(path: Path, state: Mapping[str, Any], folder: Path) -> tuple[StoredModel, dict[str, Tensor]]:
    """Write the config and the tokenizer into `folder`, and return the weights that go with them."""
    if damage := damage_in_checkpoint(path):
        raise UserError(f"The checkpoint {path} is damaged ({damage}). Copy it again.")
    state = migrate_checkpoint(state, path)
    files, entries, kept = state.get("model_files"), state["state_dict"], state["kept_weights"]
    if not (
        isinstance(files, dict)
        and "config.json" in files
        and all(_is_json_name(name) and isinstance(text, str) for name, text in files.items())
        and isinstance(entries, Mapping)
        and isinstance(kept, Mapping)
        and all(isinstance(name, str) and is_dense(tensor) for name, tensor in {**kept, **entries}.items())
    ):
        raise UserError(f"{path} does not describe its model. Use the model/ folder of its run.")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    stored = StoredModel.open(str(folder))
    if stored.recipe and pooling_of(stored.config):  # A checkpoint has no file from a folder within.
        write_sentence_files(folder, stored.config, stored.recipe.max_length)
    model = empty_model(stored.config)
    if stored.decomposition:
        set_matching(model, stored.decomposition.join)
    weights = {
        name.removeprefix(MODEL_PREFIX): one
        for name, one in entries.items()
        if not name.startswith(_CRITERION_PREFIX)
    }
    if state["lora"] is not None:
        weights = _merged_into_base(path, state["lora"], weights, model)
    tensors = {name: one.float() for name, one in weights.items() if name not in model.all_tied_weights_keys}
    verify_tensors(path, tensors, stored_shapes(model))
    return stored, {**kept, **tensors}


def _merged_into_base(path: Path, about: Any, weights: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    match about:
        case {"scale": float(scale), "base": str(base), "base_digest": str(digest)}:
            loaded, _ = read_weights(type(model), StoredModel.open(base), model.config)
        case _:
            raise UserError(
                f"{path} holds adapters and names no base for them. Use the model/ folder of its run."
            )
    wanted = model.state_dict().keys() - weights.keys()
    frozen = {name: weight for name, weight in loaded.state_dict().items() if name in wanted}
    if digest_of(frozen) != digest:
        raise UserError(
            f"{path} holds adapters for {base}, which has changed since. Restore it, or use the "
            "model/ folder of the run."
        )
    try:
        return merged(frozen | weights, scale)
    except (KeyError, RuntimeError) as error:
        raise UserError(f"The adapters in {path} do not fit {base}: {first_line(error)}") from error


def training_history(state: Mapping[str, Any]) -> dict[str, Any]:
    """What the checkpoint knows of its training, for the model card."""
    match state:
        case {"inputs": dict(inputs), "progress": {"step": int(step), "validations": list(validations)}}:
            facts = {"updates": step} | {f"{name} (hash)": digest for name, digest in inputs.items()}
            for last in validations[-1:]:
                facts[f"validation after {last['step']} updates"] = describe_metrics(last["metrics"])
            return facts
    return {}


def _is_json_name(name: Any) -> bool:
    return isinstance(name, str) and Path(name).name == name and name.endswith(".json")
