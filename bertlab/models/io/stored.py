"""A model as it is stored: in a run, in a transformers folder or on the Hub."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from bertlab.config.schema import Settings, validate
from bertlab.errors import UserError, first_line
from bertlab.models.decomposed.layout import Decomposition
from bertlab.models.io.repository import Repository, verify_checksums
from bertlab.models.io.tokenizer import bare_tokenizer, tokenizer_in
from bertlab.models.kinds import OWN_HEAD, HeadKind
from bertlab.runs.folder import SWEEP_FILE, RunFolder

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.models.heads import Head
    from bertlab.models.network import Network

log = logging.getLogger(__name__)

MODEL_FORMAT = 1
JOIN_FORMATS = {"plain": MODEL_FORMAT, "match": 2, "frozen": 3}  # Only these joins need a later one.
CALIBRATION_FILE, _ADAPTER_CONFIG = "calibration.json", "adapter_config.json"

# Run as an ordinary model, such weights give plausible but wrong answers. An unknown model
# type stops transformers' Auto classes, and another file name stops its concrete ones.
Variant = Literal["decomposed", "ngrams", "head"]

HEAD_CLASSES: Mapping[HeadKind, str] = {
    "sequence": "ForSequenceClassification",
    "choice": "ForMultipleChoice",
    "span": "ForQuestionAnswering",
    "tokens": "ForTokenClassification",
}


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
        verify_checksums(Path(location))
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
    def calibration(self) -> dict[str, Any]:
        return self.repository.read_json(CALIBRATION_FILE, {})

    @property
    def longest_input(self) -> int | None:
        from bertlab.models.io.load import longest_input

        return longest_input(self.config)

    @property
    def has_sigmoid(self) -> bool:
        """Whether the score of a model with one output is the sigmoid of its logit."""
        from bertlab.models.io.sentence_transformers import scores_by_sigmoid

        return scores_by_sigmoid(self)

    def network(self, head: Head, tokenizer: Any, labels: Sequence[str] | None = None) -> Network:
        """With its outputs in the order of `head`. `labels` names the stored ones, if the user has."""
        from bertlab.models.io.load import build_network, trained_model

        network = build_network(trained_model(self, head, labels), tokenizer, head.kind, self.decomposition)
        network.appends_state = head.kind == "sequence" and "familiar" in self.calibration
        return network

    @property
    def variant(self) -> Variant | None:
        return variant_of(self.config, self.recipe)

    def module_weights(self, module: str) -> dict[str, Tensor]:
        from safetensors import safe_open

        with safe_open(str(self.repository.file(weights_file(self.variant))), "pt") as file:
            names = [name for name in file.keys() if f".{module}." in name]  # noqa: SIM118
            return {name.partition(f".{module}.")[2]: file.get_tensor(name) for name in names}

    @property
    def is_for_speech(self) -> bool:
        return self.config.model_type == "jasper"

    def tokenizer(self) -> Any:
        if self.is_for_speech:
            raise UserError(f"{self.location} is a speech model, and this needs one for text.")
        return tokenizer_in(self.location, self.repository, self.config)


def load_tokenizer(location: str) -> Any:
    """From a model's files, or from the one file that the `tokenizers` library saves."""
    path = Path(location)
    if path.is_file() or (path.is_dir() and [one.name for one in path.glob("*.json")] == ["tokenizer.json"]):
        return bare_tokenizer(path if path.is_file() else path / "tokenizer.json")
    return tokenizer_in(location, Repository.at(_model_folder(location)), None)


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


def variant_of(config: Any, recipe: Recipe | None) -> Variant | None:
    if recipe and recipe.decomposition:
        return "decomposed"
    if getattr(config, "ngrams", None):
        return "ngrams"
    return "head" if getattr(config, OWN_HEAD, None) else None


def weights_file(variant: Variant | None) -> str:
    return f"model.{variant}.safetensors" if variant else "model.safetensors"


def _model_folder(location: str) -> str:
    run = RunFolder(Path(location))
    if (run.path / SWEEP_FILE).is_file():
        raise UserError(f"{location} is a sweep. Name one of the runs in it, which its report.html ranks.")
    if (run.path / "export.json").is_file():
        raise UserError(
            f"{location} is an export, which predict, embed, index, ask, serve and eval can run. For this, "
            "name the model that it was made from."
        )
    if not run.exists() or (run.path / "config.json").is_file():
        return location
    if run.model.is_dir():
        return str(run.model)
    config = run.read_config()
    if run.command() == "eval":
        raise UserError(f"{location} is an evaluation and holds no model. It scored {config['checkpoint']}.")
    command = "compress" if run.command() == "compress" else "train"
    raise UserError(
        f"The run {location} has no model yet. Finish it with: bertlab {command} resume={location}"
    )


def migrate_model(values: Mapping[str, Any] | None, location: str) -> Recipe | None:
    """The `bertlab` entry of any release's config. Format 2 added `join`, whose default is format 1's."""
    if values is None:
        return None
    if values.get("format") not in JOIN_FORMATS.values():
        raise UserError(
            f"{location} has model format {values.get('format')}, and this version reads up to "
            f"{max(JOIN_FORMATS.values())}. Upgrade bertlab."
        )
    return validate(Recipe, values, prefix=f"{location}/config.json: bertlab.")
