"""An export in a stored model's place, so that tasks and commands treat the two alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from tokenizers import Tokenizer

from bertlab.errors import UserError, first_line
from bertlab.interop.onnx.manifest import Manifest
from bertlab.interop.onnx.runner import GraphRunner
from bertlab.models.heads import MULTI_LABEL, Head
from bertlab.models.io.repository import Repository
from bertlab.models.io.stored import HEAD_CLASSES, Recipe, StoredModel
from bertlab.models.kinds import HeadKind, Measure


class BareTokenizer(NamedTuple):
    """As much of a transformers tokenizer as an `InputEncoder` reads."""

    backend_tokenizer: Tokenizer
    unk_token_id: int | None


class VectorRecipe(NamedTuple):
    """The part of a `SentenceRecipe` that is not in the graph or the tokenizer."""

    prompts: Mapping[str, str]
    default_prompt: str | None
    pools_prompt: bool
    similarity: Measure
    normalizes: bool
    width: int


@dataclass(frozen=True)
class ExportedModel(StoredModel):
    manifest: Manifest

    @classmethod
    def open(cls, location: str) -> Self:
        about = Manifest.read(Path(location))
        recipe = Recipe(
            model=about.checkpoint,
            model_type="onnx",
            task=about.task,
            max_length=about.input_length,
            decomposition=about.layout,
        )
        problem = (
            MULTI_LABEL
            if "thresholds" in (about.model_extra or ())
            else "regression"
            if about.is_regression
            else None
        )
        return cls(location, SimpleNamespace(problem_type=problem), recipe, Repository(location), about)

    @property
    def head(self) -> HeadKind | None:
        return self.manifest.head if self.manifest.head in HEAD_CLASSES else None

    @property
    def labels(self) -> list[str]:
        return list(self.manifest.labels or [self.manifest.score_name])

    @property
    def calibration(self) -> dict[str, Any]:
        return super().calibration or self.manifest.calibration

    @property
    def longest_input(self) -> int | None:
        return self.manifest.longest_input

    @property
    def has_sigmoid(self) -> bool:
        return self.manifest.sigmoid

    @property
    def is_for_speech(self) -> bool:
        return False

    @property
    def vector_recipe(self) -> VectorRecipe:
        if (own := self.manifest.embedding) is None:
            raise UserError(
                f"{self.location} is the export of a model with a task head, and gives no vectors. Use the "
                "model that it was made from."
            )
        prompts = {name: prompt.text for name, prompt in own.prompts.items()}
        pools_prompt = not any(prompt.unpooled_tokens for prompt in own.prompts.values())
        return VectorRecipe(
            prompts, own.default_prompt, pools_prompt, own.similarity, own.normalize, own.width
        )

    def tokenizer(self) -> BareTokenizer:
        file = Path(self.location, "tokenizer.json")
        try:
            backend = Tokenizer.from_file(str(file))
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"Cannot read {file}: {first_line(error)}. Export the model again.") from None
        unknown = self.repository.read_json("tokenizer_config.json", {}).get("unk_token")
        return BareTokenizer(backend, backend.token_to_id(unknown) if isinstance(unknown, str) else None)

    def graphs(self, batch_size: int = 32) -> GraphRunner:
        return GraphRunner(Path(self.location), self.manifest, batch_size=batch_size)

    def network(self, head: Head, tokenizer: Any, labels: Sequence[str] | None = None) -> Any:
        from bertlab.interop.exported_network import ExportedNetwork

        if head.kind != self.manifest.head:
            raise UserError(
                f"{self.location} is an export with a {self.manifest.head} head, and task={head.task} needs "
                f"a {head.kind} head."
            )
        return ExportedNetwork(self.graphs(), head.output_order(self, labels))
