"""LoRA (Hu et al., 2021): the encoder stays frozen, and each chosen matrix gains a product of low rank.

peft makes and runs the adapted layers. All else here works on weights by name, so that it needs no model in
one piece, and serves a sharded model and a checkpoint alike.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from bertlab.config.settings import LoraSettings
from bertlab.errors import UserError
from bertlab.models.architectures.base import OWN_HEAD, HeadKind, encoder_prefix
from bertlab.models.decomposed.matching import MATCHING_MODULE
from bertlab.models.io.load import listed
from bertlab.models.io.repository import last_used_commit
from bertlab.models.ngrams import NGRAM_MODULE
from bertlab.runs import atomic

_USUAL_ALPHA = 16.0  # One for all ranks, so that one lr suits them too.
_TRAINED_IN_BASE = ("pooler", OWN_HEAD, MATCHING_MODULE, NGRAM_MODULE)  # Any of them may be new.
_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"  # [rank, inputs] and [outputs, rank]
_PEFT_TASKS: Mapping[HeadKind, str] = {
    "sequence": "SEQ_CLS",
    "tokens": "TOKEN_CLS",
    "span": "QUESTION_ANS",
    "embedding": "FEATURE_EXTRACTION",
}


@dataclass(frozen=True)
class Lora:
    """What was done to a model. The names are those of its modules and weights."""

    rank: int
    alpha: float
    targets: Sequence[str]
    whole_modules: Sequence[str]  # Trained in full.
    frozen: frozenset[str]
    base: str | None  # The stored model that has the frozen weights, if one has them all.
    base_digest: str

    @classmethod
    def attach(cls, model: Any, settings: LoraSettings) -> Self:
        """What is frozen already gets no adapter. New weights come from PyTorch's generator."""
        import peft

        assert settings.rank is not None
        rank, alpha = settings.rank, settings.alpha or _USUAL_ALPHA
        whole = dict(_whole_modules(model))
        trained = {one for module in whole.values() for one in module.parameters() if one.requires_grad}
        targets = _chosen(_adaptable(model, trained), settings.targets)
        peft.inject_adapter_in_model(_peft_config(r=rank, lora_alpha=alpha, target_modules=targets), model)
        for parameter in trained:
            parameter.requires_grad_(True)
        named = model.named_parameters(remove_duplicate=False)
        frozen = {name: weight for name, weight in named if not weight.requires_grad}
        base = _pinned(model.name_or_path) if model.name_or_path else None
        return cls(rank, alpha, targets, list(whole), frozenset(frozen), base, digest_of(frozen))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def write_adapter(self, folder: Path, weights: Mapping[str, Tensor], head: HeadKind) -> None:
        """The folder that `PeftModel.from_pretrained` reads."""
        import peft
        from safetensors.torch import save_file

        assert self.base is not None
        name, _, revision = (self.base, "", "") if Path(self.base).exists() else self.base.partition("@")
        config = _peft_config(
            task_type=_PEFT_TASKS.get(head),
            base_model_name_or_path=name,
            revision=revision or None,
            inference_mode=True,
            r=self.rank,
            lora_alpha=self.alpha,
            target_modules=list(self.targets),
            modules_to_save=list(self.whole_modules),
        )
        in_whole_modules = tuple(f"{module}." for module in self.whole_modules)
        own = {
            f"base_model.model.{name.replace('.default.', '.')}": weight.contiguous().clone()
            for name, weight in weights.items()
            if name.endswith((_DOWN, _UP)) or name.startswith(in_whole_modules)
        }
        with atomic.atomic_path(folder) as aside:
            config.save_pretrained(str(aside))
            file = aside / peft.utils.SAFETENSORS_WEIGHTS_NAME
            save_file(own, file, {"format": "pt"})
            file.chmod((aside / peft.utils.CONFIG_NAME).stat().st_mode)  # safetensors writes it private.


def merged(weights: Mapping[str, Tensor], scale: float) -> dict[str, Tensor]:
    """The weights of an ordinary model, in 32 bits or more: in 16, a small change would be rounded away."""
    result = {
        _stock_name(name): weight.float() if weight.dtype in (torch.float16, torch.bfloat16) else weight
        for name, weight in weights.items()
    }
    for module in [name.removesuffix(_DOWN) for name in result if name.endswith(_DOWN)]:
        up, down = result.pop(module + _UP), result.pop(module + _DOWN)
        result[f"{module}.weight"] = torch.addmm(
            result[f"{module}.weight"].to(up.dtype), up, down, alpha=scale
        )
    return result


def digest_of(weights: Mapping[str, Tensor]) -> str:
    """The same with and without peft's wrappers."""
    digest = hashlib.sha256()
    for name in sorted(weights, key=_stock_name):
        digest.update(_stock_name(name).encode())
        digest.update(weights[name].detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def _peft_config(**fields: Any) -> Any:
    """peft annotates alpha as an integer, and takes any number."""
    import peft

    return peft.LoraConfig(**fields)


def _stock_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _pinned(location: str) -> str:
    commit = last_used_commit(location)
    return f"{location.partition('@')[0]}@{commit}" if commit else location


def _whole_modules(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The head, but for a masked LM's output layer that is tied to the frozen embeddings."""
    embeddings = model.get_input_embeddings().weight

    def untied(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if any(one is embeddings for one in module.parameters()):
            for part, child in module.named_children():
                yield from untied(f"{name}.{part}", child)
        elif list(module.parameters()):
            yield name, module

    for name, child in model.named_children():
        if model.base_model not in (model, child):
            yield from untied(name, child)
    for name, child in model.base_model.named_children():
        if name in _TRAINED_IN_BASE:
            yield encoder_prefix(model) + name, child


def _adaptable(model: Any, trained: set[nn.Parameter]) -> list[str]:
    return [
        name
        for name, module in model.base_model.named_modules(prefix=encoder_prefix(model).rstrip("."))
        if isinstance(module, nn.Linear)
        and module.weight.requires_grad
        and module.weight not in trained
        and "embed" not in name
    ]


def _chosen(names: list[str], wanted: str | list[str] | None) -> list[str]:
    """As in peft, a target is the end of a module's name. Unlike there, each must match something."""
    if not names:
        raise UserError("lora.rank finds no linear layer to adapt. If freeze_layers is given, lower it.")
    if wanted is None:
        return names
    endings = [f".{target}" for target in ([wanted] if isinstance(wanted, str) else wanted)]
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in names):
            known = {re.sub(r".*\.\d+\.", "", name) for name in names}
            raise UserError(
                f"lora.targets has {ending[1:]}, but no linear layer that can be adapted has a name that "
                f"ends so. This model's names end in: {listed(known, most=20)}."
            )
    return [name for name in names if f".{name}".endswith(tuple(endings))]
