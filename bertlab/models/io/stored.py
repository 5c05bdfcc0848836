"""A model as it is stored: in a run, in a transformers folder or on the Hub."""

import json
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, Self

from torch import Tensor

from bertlab.config.schema import Settings, validate
from bertlab.errors import UserError, first_line
from bertlab.models.architectures.registry import OWN_HEAD, HeadKind, family_of
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.pooling import pooling_of, write_sentence_files
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of
from bertlab.runs.folder import SWEEP_FILE, RunFolder

log = logging.getLogger(__name__)

MODEL_FORMAT, MATCHING_MODEL_FORMAT = 1, 2  # Only a model with join=match needs the second.
CHECKSUMS = "checksums.json"
_ADAPTER_CONFIG = "adapter_config.json"
_SPECIAL_TOKENS = {
    "cls_token": ("<s>", "[CLS]"),
    "sep_token": ("</s>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]"),
    "unk_token": ("<unk>", "[UNK]"),
    "mask_token": ("<mask>", "[MASK]"),
}
# A cased vocabulary has capitals in about a quarter of its tokens; an uncased one in a few markers.
_CASED_SHARE = 0.05

# Run as an ordinary model, such weights give plausible but wrong answers. An unknown model
# type stops transformers' Auto classes, and another file name stops its concrete ones.
Variant = Literal["decomposed", "ngrams", "head"]

HEAD_CLASSES: Mapping[HeadKind, str] = {
    "sequence": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "span": "ForQuestionAnswering",
    "tokens": "ForTokenClassification",
}


class Repository(NamedTuple):
    name: str  # A folder or a Hub id.
    revision: str | None = None

    @classmethod
    def at(cls, location: str, *, ask_hub: bool = True) -> Self:
        """The revision is resolved once, so that config, tokenizer and weights are of one commit."""
        from transformers.utils.hub import resolve_revision

        if Path(location).exists():
            return cls(location)
        name, _, revision = location.partition("@")
        if Path(name).exists():  # A folder has no revisions, and transformers would ignore this one.
            return cls(location)
        return cls(name, resolve_revision(name, revision or None, local_files_only=not ask_hub))

    def file(self, name: str) -> Path | None:
        """None only if there is no such file. A model's other files change what its weights mean."""
        from transformers.utils import cached_file

        try:
            found = cached_file(self.name, name, revision=self.revision)
        except OSError as error:
            if _says_absent(error):
                return None
            raise UserError(
                f"The Hub does not say whether {self.name} has a {name} ({first_line(error)}). Try again "
                "later, or set HF_HUB_OFFLINE=1 if all of the model's files are cached."
            ) from error
        return Path(found) if found else None

    def read_json(self, name: str, default: Any) -> Any:
        """`default` stands for a file that is absent, and has the type that the content must have."""
        if (file := self.file(name)) is None:
            return default
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON: {error}.") from None
        if not isinstance(content, type(default)):
            raise UserError(f"{file} should hold a JSON {'list' if default == [] else 'object'}.")
        return content


def _says_absent(error: BaseException) -> bool:
    """transformers raises OSError for a missing file and, with a cause, for an outage or a rate limit."""
    from huggingface_hub import is_offline_mode

    if error.__cause__ is None or is_offline_mode():
        return True
    while error.__cause__ is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def last_used_commit(location: str) -> str | None:
    """The commit that this machine last loaded under that name; None for a local model."""
    return getattr(Repository.at(location, ask_hub=False).revision, "resolved", None)


class Recipe(Settings):
    """How to feed and read a model that bertlab trained. It is the `bertlab` entry of `config.json`."""

    format: int = MODEL_FORMAT
    model: str  # What it started from.
    model_type: str
    task: dict[str, Any]
    max_length: int
    decomposition: Decomposition | None


@dataclass(frozen=True)
class StoredModel:
    location: str  # A transformers folder or a Hub id, which may end in @REVISION.
    config: Any
    recipe: Recipe | None
    repository: Repository

    @classmethod
    def open(cls, location: str) -> Self:
        from transformers import CONFIG_MAPPING, PreTrainedConfig

        from bertlab.models.jasper.model import JasperConfig

        location = _model_folder(location)
        repository, adapter = Repository.at(location), {}
        _verify_checksums(Path(location))
        try:
            values, _ = PreTrainedConfig.get_config_dict(repository.name, revision=repository.revision)
        except (OSError, ValueError) as error:
            with suppress(UserError):
                adapter = repository.read_json(_ADAPTER_CONFIG, {})
            _refuse_adapter(location, adapter)
            local = "it has no valid config.json" if Path(location).is_dir() else "there is no such folder"
            raise UserError(
                f"Cannot load the model {location}: {local}, "
                f"and the Hugging Face Hub does not serve it ({first_line(error)})"
            ) from error
        recipe = migrate_model(values.pop("bertlab", None), location)
        if recipe is not None:
            values["model_type"] = recipe.model_type
        if values.get("model_type") == JasperConfig.model_type:
            return cls(location, JasperConfig.from_dict(values), recipe, repository)
        if values.get("model_type") not in CONFIG_MAPPING:
            _refuse_adapter(location, repository.read_json(_ADAPTER_CONFIG, {}))
            raise UserError(
                f"{location} has no config.json with a model_type that transformers knows "
                f"(it has {values.get('model_type')!r})."
            )
        return cls(location, CONFIG_MAPPING[values["model_type"]].from_dict(values), recipe, repository)

    @property
    def head(self) -> HeadKind | None:
        """The kind of task head that is stored; None for a model that was only pretrained."""
        names = self.config.architectures or []
        return next((kind for kind, end in HEAD_CLASSES.items() if any(n.endswith(end) for n in names)), None)

    @property
    def labels(self) -> list[str]:
        return [str(self.config.id2label[index]) for index in range(self.config.num_labels)]

    @property
    def decomposition(self) -> Decomposition | None:
        return self.recipe.decomposition if self.recipe else None

    @property
    def variant(self) -> Variant | None:
        return variant_of(self.config, self.recipe)

    def module_weights(self, module: str) -> dict[str, Tensor]:
        from safetensors import safe_open

        with safe_open(str(self.repository.file(_weights_file(self.variant))), "pt") as file:
            names = [name for name in file.keys() if f".{module}." in name]  # noqa: SIM118
            return {name.partition(f".{module}.")[2]: file.get_tensor(name) for name in names}

    @property
    def is_for_speech(self) -> bool:
        return self.config.model_type == "jasper"

    def tokenizer(self) -> Any:
        if self.is_for_speech:
            raise UserError(f"{self.location} is a speech model, and this needs one for text.")
        return _tokenizer(self.location, self.repository, self.config)


def load_tokenizer(location: str) -> Any:
    """From a model's files, or from the one file that the `tokenizers` library saves."""
    path = Path(location)
    if path.is_file() or (path.is_dir() and [one.name for one in path.glob("*.json")] == ["tokenizer.json"]):
        return _bare_tokenizer(path if path.is_file() else path / "tokenizer.json")
    return _tokenizer(location, Repository.at(_model_folder(location)), None)


def _bare_tokenizer(file: Path) -> Any:
    """That file does not say which special token has which role, so they are known by their usual names."""
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    try:
        backend = Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"{file} is not a tokenizer.json ({first_line(error)}).") from None
    roles = {
        role: name
        for role, names in _SPECIAL_TOKENS.items()
        for name in names
        if backend.token_to_id(name) is not None
    }
    if missing := [" or ".join(names) for role, names in _SPECIAL_TOKENS.items() if role not in roles]:
        raise UserError(f"{file} has no token {missing[0]}. Train it with that among its special_tokens.")
    if not backend.num_special_tokens_to_add(is_pair=False):
        sep, cls, ids = roles["sep_token"], roles["cls_token"], backend.get_vocab()
        backend.post_processor = processors.BertProcessing((sep, ids[sep]), (cls, ids[cls]))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles)


def is_cased(vocabulary: Collection[str]) -> bool:
    capitalised = sum(token != token.lower() and not token.startswith(("[", "<")) for token in vocabulary)
    return capitalised >= _CASED_SHARE * len(vocabulary)


def _tokenizer(location: str, repository: Repository, config: Any) -> Any:
    tokenizer = _read_tokenizer(location, repository, config)
    if not (getattr(tokenizer, "do_lower_case", False) and is_cased(tokenizer.get_vocab())):
        return tokenizer
    # transformers lower-cases unless it is told not to, and a bare vocab.txt tells it nothing.
    normalizer = repository.read_json("tokenizer.json", {}).get("normalizer") or {}
    if repository.read_json("tokenizer_config.json", {}).get("do_lower_case", normalizer.get("lowercase")):
        log.warning(
            "%s has a cased vocabulary and do_lower_case=true, so its tokens with capitals are never used. "
            "Unless it was trained that way, change that in its tokenizer_config.json.", location,
        )  # fmt: skip
        return tokenizer
    log.info(
        "%s has a cased vocabulary, so texts keep their case. do_lower_case in its tokenizer_config.json "
        "would override that.", location,
    )  # fmt: skip
    return _read_tokenizer(location, repository, config, do_lower_case=False)


def _read_tokenizer(location: str, repository: Repository, config: Any, **options: Any) -> Any:
    from transformers import AutoTokenizer

    advice = "Put its files beside the weights, or give model.tokenizer=FOLDER_OR_HUB_ID."
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            repository.name, revision=repository.revision, config=config, trust_remote_code=False, **options
        )
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot load a tokenizer from {location} ({first_line(error)}) {advice}") from error
    # Given no vocabulary file, transformers builds a tokenizer to which every word is unknown.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{location} holds no tokenizer. {advice}")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {location} has no tokenizer.json form, which bertlab needs.")
    return tokenizer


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


def write_checksums(folder: Path) -> None:
    """Call again after adding a file that changes the model's answers."""
    files = (one for one in sorted(folder.rglob("*")) if one.suffix in (".json", ".safetensors"))
    sums = {
        file.relative_to(folder).as_posix(): {"bytes": file.stat().st_size, "crc32": checksum_of(file)}
        for file in files
        if file.name != CHECKSUMS
    }
    atomic.write_json(folder / CHECKSUMS, sums)


def _verify_checksums(folder: Path) -> None:
    """Damage on a disk keeps a file's size, or leaves it unreadable. One of another size has been edited."""
    if not (folder / CHECKSUMS).is_file():
        return
    sums = Repository(str(folder)).read_json(CHECKSUMS, {})
    for file in folder.rglob("*.*"):
        written, now = sums.get(file.relative_to(folder).as_posix()), file.stat()
        is_comparable = isinstance(written, dict) and written.get("bytes") == now.st_size
        if is_comparable and written.get("crc32") != _checksum(file.resolve(), now.st_ctime_ns):
            raise UserError(
                f"{file} is not as it was saved, so it may be damaged. Put a copy in its place or, if you "
                f"changed it on purpose, delete {folder / CHECKSUMS}."
            )


@cache
def _checksum(file: Path, _changed_at: int) -> int:
    """A command opens its model several times."""
    return checksum_of(file)


def _refuse_adapter(location: str, adapter: Mapping[str, Any]) -> None:
    if not adapter:
        return
    base, run = adapter.get("base_model_name_or_path"), RunFolder(Path(location).absolute().parent)
    advice = (
        f"Use {run.model}, into which it is merged."
        if run.exists() and run.model.is_dir()
        else "Merge it into that with peft's merge_and_unload(), and save the result with its tokenizer."
    )
    raise UserError(f"{location} is a peft adapter for the base model {base}, not a whole model. {advice}")


def model_files(model: Any, tokenizer: Any, recipe: Recipe) -> dict[str, str]:
    """By name, the text of the files that make 32-bit weights a transformers folder."""
    with TemporaryDirectory() as folder, atomic.writing_to(Path(folder)):
        _write_description(Path(folder), model, tokenizer, recipe, "float32")
        return {file.name: file.read_text(encoding="utf-8") for file in sorted(Path(folder).glob("*.json"))}


def write_weights(folder: Path, weights: Mapping[str, Tensor], variant: Variant | None) -> None:
    """Into a folder that has its config.json."""
    from safetensors.torch import save_file

    file = folder / _weights_file(variant)
    save_file({name: weight.contiguous() for name, weight in weights.items()}, file, {"format": "pt"})
    file.chmod((folder / "config.json").stat().st_mode)  # safetensors writes it private.


def _write_description(folder: Path, model: Any, tokenizer: Any, recipe: Recipe, dtype: Any) -> None:
    config = deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype
    values = json.loads(config.to_json_string()) | {"bertlab": recipe.model_dump(mode="json")}
    if recipe.decomposition and recipe.decomposition.join == "match":
        values["bertlab"]["format"] = MATCHING_MODEL_FORMAT
    if variant := variant_of(config, recipe):
        values["model_type"] = f"bertlab-{variant}"
    if family := family_of(config):
        values |= family.keys_for_other_runtimes()
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    if config.problem_type == "regression":
        # sentence-transformers' CrossEncoder would add a sigmoid, and read as much as the tokenizer allows.
        values["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
        values.pop("sbert_ce_default_activation_function", None)
        file = folder / "tokenizer_config.json"
        atomic.write_json(file, json.loads(file.read_bytes()) | {"model_max_length": recipe.max_length})
    if pooling_of(config):
        write_sentence_files(folder, config, recipe.max_length)
    atomic.write_json(folder / "config.json", values)


def variant_of(config: Any, recipe: Recipe | None) -> Variant | None:
    if recipe and recipe.decomposition:
        return "decomposed"
    if getattr(config, "ngrams", None):
        return "ngrams"
    return "head" if getattr(config, OWN_HEAD, None) else None


def _weights_file(variant: Variant | None) -> str:
    return f"model.{variant}.safetensors" if variant else "model.safetensors"


def _model_folder(location: str) -> str:
    run = RunFolder(Path(location))
    if (run.path / SWEEP_FILE).is_file():
        raise UserError(f"{location} is a sweep. Name one of the runs in it, which its report.html ranks.")
    if not run.exists() or (run.path / "config.json").is_file():
        return location
    if run.model.is_dir():
        return str(run.model)
    config = run.read_config()
    if run.command() == "eval":
        raise UserError(f"{location} is an evaluation and holds no model. It scored {config['checkpoint']}.")
    raise UserError(f"The run {location} has no model yet. Finish it with: bertlab train resume={location}")


def migrate_model(values: Mapping[str, Any] | None, location: str) -> Recipe | None:
    """The `bertlab` entry of any release's config. Format 2 added `join`, whose default is format 1's."""
    if values is None:
        return None
    if values.get("format") not in (MODEL_FORMAT, MATCHING_MODEL_FORMAT):
        raise UserError(
            f"{location} has model format {values.get('format')}, and this version reads up to "
            f"{MATCHING_MODEL_FORMAT}. Upgrade bertlab."
        )
    return validate(Recipe, values, prefix=f"{location}/config.json: bertlab.")
