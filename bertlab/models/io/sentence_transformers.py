"""What sentence-transformers stores beside an encoder's weights: its chain of modules, and its prompts.

Whatever would change that library's output is either applied or refused. Names in the files are only
looked up in the tables here, and weights are read from safetensors, so a folder runs no code.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers.normalizers import Lowercase, Sequence
from torch import nn

from bertlab.errors import UserError
from bertlab.models.io.stored import StoredModel
from bertlab.models.pooling import (
    Dense,
    Measure,
    Mode,
    Normalize,
    Pooling,
    SentenceHead,
    Truncate,
    pooling_of,
)

_SETTINGS = "config_sentence_transformers.json"
_ENCODER_SETTINGS = [  # The first releases named the file after the architecture.
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# By their names there. Older releases have a switch for each mode, and join the vectors in this order.
_MODES: Mapping[str, tuple[Mode, str]] = {
    "cls": ("first", "pooling_mode_cls_token"),
    "max": ("max", "pooling_mode_max_tokens"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_length", "pooling_mode_mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "pooling_mode_weightedmean_tokens"),
    "lasttoken": ("last", "pooling_mode_lasttoken"),
}
_ACTIVATIONS = {
    f"{module}.{kind.__name__}": kind
    for kind in (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Mish)
    for module in (kind.__module__, "torch.nn")
}


@dataclass(frozen=True)
class SentenceRecipe:
    """How a model makes its vectors."""

    stored: StoredModel
    head: SentenceHead
    max_length: int | None
    lower_case: bool
    prompts: Mapping[str, str]  # By name. One of them is put before a text.
    default_prompt: str | None  # The name of the one for a text that asks for none.
    pools_prompt: bool
    similarity: Measure

    @property
    def network_pooling(self) -> Pooling:
        """The part of the chain that an embedding task's network runs. The task applies the rest."""
        if self.head.modes not in (("mean",), ("first",)):
            raise self.refusal(f"the pooling {'+'.join(self.head.modes)}", "task=embedding")
        return "mean" if self.head.modes == ("mean",) else "first"

    @property
    def pooling(self) -> Pooling:
        """For a task that has not seen this model, and so would drop whatever else it has."""
        layers = {type(one) for one in self.head.layers}
        beyond = {
            "a layer after its pooling": bool({Dense, nn.LayerNorm} & layers),
            "truncate_dim": Truncate in layers,
            "prompts": any(self.prompts.values()),
            f"the similarity {self.similarity}": self.similarity != "cosine",
            "do_lower_case": self.needs_lower_casing,
        }
        if found := [name for name, applies in beyond.items() if applies]:
            raise self.refusal(" and ".join(found), "distillation")
        return self.network_pooling

    @property
    def needs_lower_casing(self) -> bool:
        return self.lower_case and not _lowers_case(self.stored.tokenizer())

    def refusal(self, part: str, use: str) -> UserError:
        return UserError(
            f"{self.stored.location} has {part}, which {use} cannot apply. embed, serve and export can. To "
            "train or evaluate its bare encoder instead, add task=embedding task.pooling=mean (or first)."
        )


class _File(BaseModel):
    """An unknown key may change the vectors, so it is refused."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())


_Empty = Annotated[dict[str, Any], Field(max_length=0)] | None


class _Settings(BaseModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: Measure | None = None
    truncate_dim: PositiveInt | None = None


class _Encoder(_File):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    unpad_inputs: bool | None = None
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    modality_config: dict[Literal["text"], dict[str, Literal["forward", "last_hidden_state"]]] = {}
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    processing_kwargs: _Empty = None
    model_args: _Empty = None
    tokenizer_args: _Empty = None
    config_args: _Empty = None


class _Layer(_File):
    """It works on the pooled vector, and not on the tokens'."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_Layer):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False


class _Unusable(Exception):
    """Why a chain cannot be followed."""


FileT = TypeVar("FileT", bound=BaseModel)


def sentence_recipe(stored: StoredModel) -> SentenceRecipe | None:
    """None for a model that was not made to give vectors."""
    read = stored.repository.read_json
    modules = [] if stored.recipe and not pooling_of(stored.config) else read("modules.json", [])
    if not modules or read(_SETTINGS, {}).get("model_type") == "CrossEncoder":
        return None
    try:
        return _read_chain(stored, list(map(_kind_and_folder, modules)))
    except _Unusable as reason:
        raise UserError(
            f"bertlab cannot make the vectors of {stored.location}: {reason}. For those of its bare encoder, "
            "give pooling=mean or, in train and eval, task.pooling=mean."
        ) from None


def released_pooling(stored: StoredModel) -> Pooling:
    """What earlier releases trained on: the first token if that was the whole chain, and else the mean."""
    match stored.repository.read_json("modules.json", []):
        case [_, {"path": path}, *rest] if all(one["type"].endswith(".Normalize") for one in rest):
            config = stored.repository.read_json(f"{path}/config.json", {})
            switched_on = [mode for mode, (_, switch) in _MODES.items() if config.get(switch)]
            if config.get("pooling_mode", switched_on == ["cls"] and "cls") == "cls":
                return "first"
    return "mean"


def _read_chain(stored: StoredModel, modules: list[tuple[str, PurePosixPath]]) -> SentenceRecipe:
    kinds = [kind for kind, _ in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or modules[0][1].parts:
        raise _Unusable(
            f"its modules are {', '.join(kinds)}, not a Transformer in its own folder and Pooling"
        )
    names = (name for name in _ENCODER_SETTINGS if stored.repository.file(name))
    encoder = _read(stored, next(names, _ENCODER_SETTINGS[0]), _Encoder)
    settings = _read(stored, _SETTINGS, _Settings)
    modes, pools_prompt = _read_pooling(stored, f"{modules[1][1]}/config.json")
    head = SentenceHead(modes, stored.config.hidden_size)
    for kind, folder in modules[2:]:
        if kind != "Dropout":
            head.append(_read_layer(stored, kind, folder, head.width))
    if settings.truncate_dim and settings.truncate_dim < head.width:
        head.append(Truncate(settings.truncate_dim))
    prompts = {name: text or "" for name, text in (settings.prompts or {}).items()}
    if (default := settings.default_prompt_name) is not None and default not in prompts:
        raise _Unusable(f"{_SETTINGS} names the default prompt {default!r}, and has no such prompt")
    similarity = settings.similarity_fn_name or "cosine"
    if similarity == "dot" and head.normalizes:
        similarity = "cosine"
    return SentenceRecipe(
        stored,
        head,
        encoder.max_seq_length,
        encoder.do_lower_case,
        prompts,
        default,
        pools_prompt,
        similarity,
    )


def _kind_and_folder(module: Any) -> tuple[str, PurePosixPath]:
    match module:
        case {"type": str(name), "path": str(path)}:
            if not name.startswith("sentence_transformers."):
                raise _Unusable(f"its module {name} is code of its own")
            if (folder := PurePosixPath(path)).is_absolute() or ".." in folder.parts:
                raise _Unusable(f"modules.json points to {path}, outside the model")
            return name.rpartition(".")[2], folder
    raise _Unusable(f"modules.json has an entry without a type and a path, {module!r:.80}")


def _read_pooling(stored: StoredModel, name: str) -> tuple[list[Mode], bool]:
    """The modes, and whether they read a prompt's tokens too."""
    if not (config := stored.repository.read_json(name, {})):
        raise _Unusable(f"{name} is missing")
    switched_on = [mode for mode, (_, switch) in _MODES.items() if config.get(switch)]
    named = config.get("pooling_mode") or switched_on or "mean"
    modes = list(map(str, named if isinstance(named, list) else [named]))
    known = {"pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"}
    if unknown := (config.keys() - known - {switch for _, switch in _MODES.values()}) | {*modes} - {*_MODES}:
        raise _Unusable(f"{name} has the unknown {min(unknown)!r}")
    return [_MODES[mode][0] for mode in modes], bool(config.get("include_prompt", True))


def _read_layer(stored: StoredModel, kind: str, folder: PurePosixPath, width: int) -> nn.Module:
    """For vectors of `width` numbers, which its weights must fit."""
    if kind == "Normalize":
        _read(stored, f"{folder}/config.json", _Layer)
        return Normalize()
    if kind == "LayerNorm":
        return _with_weights(stored, folder, nn.ModuleDict({"norm": nn.LayerNorm(width)}))["norm"]
    if kind != "Dense":
        raise _Unusable(f"it has a {kind} module")
    dense = _read(stored, f"{folder}/config.json", _Dense)
    if (activation := _ACTIVATIONS.get(dense.activation_function)) is None:
        raise _Unusable(f"{folder} has the activation {dense.activation_function}")
    layer = Dense(width, dense.out_features, activation(), bias=dense.bias, residual=dense.use_residual)
    return _with_weights(stored, folder, layer)


def _with_weights(stored: StoredModel, folder: PurePosixPath, layer: Any) -> Any:
    name = f"{folder}/model.safetensors"
    if (file := stored.repository.file(name)) is None:
        raise _Unusable(f"{name} is missing (saving the model again in sentence-transformers writes it)")
    try:
        layer.load_state_dict({key: one.float() for key, one in load_file(file).items()}, assign=True)
    except (SafetensorError, RuntimeError) as error:
        raise _Unusable(f"{name} does not fit its module ({str(error).splitlines()[-1].strip()})") from None
    return layer.requires_grad_(False)


def _read(stored: StoredModel, name: str, schema: type[FileT]) -> FileT:
    try:
        return schema.model_validate(stored.repository.read_json(name, {}))
    except ValidationError as error:
        first = error.errors()[0]
        problem = "lacks {}" if first["type"] == "missing" else "has a value for {} that bertlab cannot apply"
        raise _Unusable(f"{name} {problem.format(first['loc'][0])}") from None


def add_lower_casing(tokenizer: Any) -> None:
    """As a step of the tokenizer, so that an export's tokenizer.json has it too."""
    backend = tokenizer.backend_tokenizer
    backend.normalizer = Sequence([Lowercase(), *([backend.normalizer] if backend.normalizer else [])])


def _lowers_case(tokenizer: Any) -> bool:
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is not None and "A" not in normalizer.normalize_str("A")


def scores_by_sigmoid(stored: StoredModel) -> bool:
    """Whether a cross-encoder names a sigmoid. A model that names nothing may as well be a regression."""
    if stored.recipe:
        return bool(stored.recipe.task.get("sigmoid"))
    config, settings = stored.config, stored.repository.read_json(_SETTINGS, {})
    has_prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    if has_prompt or (settings and len(stored.repository.read_json("modules.json", [])) > 1):
        extra = "a default prompt" if has_prompt else "further modules"
        raise UserError(f"{stored.location} is a cross-encoder with {extra}, which bertlab cannot apply.")
    function = (
        settings.get("activation_fn")
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    activation = _ACTIVATIONS.get(str(function or "torch.nn.Identity"))
    if activation not in (nn.Identity, nn.Sigmoid):
        raise UserError(
            f"{stored.location} passes its scores through {function}, and bertlab applies only a sigmoid. "
            "For raw scores, name torch.nn.Identity in a copy of its files."
        )
    return activation is nn.Sigmoid
