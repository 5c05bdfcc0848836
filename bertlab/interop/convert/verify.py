"""A checkpoint's tensors against those that its architecture has."""

from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bertlab.errors import UserError
from bertlab.models.heads import drop_idle_pooler
from bertlab.models.io.load import listed
from bertlab.models.jasper.model import JasperForCTC
from bertlab.models.ngrams import attach_ngram_encoder


def empty_model(config: Any) -> Any:
    """The model that a config describes, with shapes but no values."""
    import transformers

    name = str((config.architectures or [None])[0])
    architecture = JasperForCTC if name == JasperForCTC.__name__ else getattr(transformers, name, None)
    if not (isinstance(architecture, type) and issubclass(architecture, transformers.PreTrainedModel)):
        raise UserError(f"transformers has no model class {name!r:.100}.")
    with torch.device("meta"):
        model = architecture(config)
        drop_idle_pooler(model)
        if getattr(config, "ngrams", None):
            attach_ngram_encoder(model)
    return model


def stored_shapes(model: Any) -> dict[str, tuple[int, ...]]:
    """Of the tensors that a file holds: a tied one is stored only once."""
    tied = model.all_tied_weights_keys
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name not in tied}


def verify_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    shapes: Mapping[str, tuple[int, ...]],
    unknown: Collection[str] = (),
    original_name: Callable[[str], str] = str,
) -> None:
    """Refuse all but a perfect match. `unknown` and `original_name` are those of `Weights`."""
    known = tensors.keys() & shapes.keys()
    misshapen = {name for name in known if tensors[name].shape != shapes[name]}
    faults = {
        "missing": [original_name(name) for name in shapes.keys() - known],
        "unknown": [*unknown, *(original_name(name) for name in tensors.keys() - known)],
        "of another shape": [
            f"{original_name(name)} ({list(tensors[name].shape)} for {list(shapes[name])})"
            for name in misshapen
        ],
        "not finite": [
            original_name(name) for name in known - misshapen if not tensors[name].isfinite().all()
        ],
    }
    if found := [f"\n  {fault}: {named(names)}" for fault, names in faults.items() if names]:
        advice = " To leave tensors out: bertlab convert ignore=[PATTERN,...]" if faults["unknown"] else ""
        raise UserError(
            f"The tensors of {path} do not fit its architecture.{''.join(found)}\n"
            f"Check that the checkpoint is whole and that the config is its own.{advice}"
        )


def named(names: Iterable[str]) -> str:
    """Names from a file, made fit for a terminal."""
    shown = (name if name.isprintable() and len(name) < 200 else f"{name!r:.200}" for name in names)
    return listed(shown, most=20)
