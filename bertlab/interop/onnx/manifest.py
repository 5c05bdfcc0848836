"""export.json: all that is needed, beside the tokenizer's files, to feed and read an export's graphs."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, PositiveInt, model_validator

from bertlab.config.schema import Settings, validate
from bertlab.errors import UserError, counted
from bertlab.interop.onnx.reading import outputs_of, word_vectors_of
from bertlab.models.decomposed.layout import Decomposition
from bertlab.models.kinds import Measure
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of

FILE_NAME = "export.json"
FORMAT, FROZEN_FORMAT = 3, 4  # Only an export with join=frozen needs the second.
WHOLE, DECOMPOSED = ["model.onnx"], ["passage.onnx", "question.onnx"]
FROZEN = ["separated.onnx", "joint.onnx"]
# With join=match, each token's id follows its state, a byte to a channel, which even fp16 keeps exactly.
ID_BYTES = 4

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json"]
_EARLIER_VECTORS = {
    "normalize": True,
    "similarity": "cosine",
    "lower_case": False,
    "prompts": {},
    "default_prompt": None,
}


class Template(Settings):
    """A segment's special tokens before and after its text, and its type id."""

    before: list[int]
    after: list[int]
    type_id: int


class Segments(Decomposition):
    first: Template
    second: Template


class Prompt(Settings):
    text: str
    unpooled_tokens: int


class Vectors(Settings):
    normalize: bool
    similarity: Measure
    lower_case: bool
    prompts: dict[str, Prompt]
    default_prompt: str | None
    width: PositiveInt


class Verdict(Settings):
    """How the int8 graph compared with the float one."""

    keep: float
    kept: float  # The share of the float score or, without a `metric`, the agreement.
    metric: str | None
    float_score: float | None
    int8_score: float | None
    agreement: float
    examples: int
    calibration_rows: int
    int8_layers: int
    float_layers: list[str]

    @property
    def summary(self) -> str:
        score = f"{self.kept:.1%} of the float {self.metric} and " if self.metric else ""
        return f"{score}{self.agreement:.1%} agreement on {counted(self.examples, 'example')}"


class Manifest(Settings):
    model_config = ConfigDict(extra="allow")  # A task family may add keys of its own.

    format: int = FORMAT
    checkpoint: str
    graphs: list[str]
    weights: Literal["fp32", "int8"] = "fp32"
    largest_difference: float = 0.0
    gate: Verdict | None = None
    head: Literal["sequence", "choice", "span", "tokens", "embedding"]
    labels: list[str]
    task: dict[str, Any]
    max_length: PositiveInt  # Of what the graph takes, which with windows is a whole text.
    input_length: PositiveInt  # Of what bertlab gives it.
    longest_input: PositiveInt | None = None  # What the model has positions for.
    hidden_size: PositiveInt | None = None
    pad_id: int = 0
    calibration: dict[str, Any] = {}
    sigmoid: bool = False  # Whether the model's files name one for its scores.
    is_regression: bool = False
    score_name: str = "score"
    first_state: bool = False  # Whether the graph also gives the first token's last state.
    embedding: Vectors | None = None
    decomposition: Segments | None = None
    cache_model: str | None = None
    crc32: dict[str, int] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.graphs != (expected := graph_names(self.decomposition)):
            raise ValueError(f"graphs should be {expected}")
        if self.head == "embedding" and self.embedding is None:
            raise ValueError("embedding is missing")
        return self

    @classmethod
    def read(cls, folder: str | Path) -> Self:
        """Of any release, once the files are found to be whole."""
        folder, file = Path(folder), Path(folder, FILE_NAME)
        try:
            values = json.loads(file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise UserError(f"Cannot read {file}: {error}.") from None
        if not isinstance(values, dict):
            raise UserError(f"{file} should hold a JSON object.")
        if values.get("format") not in (1, 2, FORMAT, FROZEN_FORMAT):
            raise UserError(
                f"{file} has format {values.get('format')}, and this version reads up to {FROZEN_FORMAT}. "
                "Upgrade bertlab."
            )
        earlier = DECOMPOSED if values.get("decomposition") else WHOLE
        found = _checksums(folder, FROZEN if values["format"] == FROZEN_FORMAT else earlier)
        try:
            if changed := [
                name for name in found if values.get("crc32", {}).get(name) not in (None, found[name])
            ]:
                raise UserError(
                    f"{folder / changed[0]} is not as it was exported, so it may be damaged. Put a copy in "
                    f"its place or, if you changed it on purpose, delete its line from {file}."
                )
            values = migrate_export(values, folder) | {"crc32": found}
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UserError(f"{file} is not what bertlab export writes ({error!r}).") from None
        return validate(cls, values, prefix=f"{file}: ")

    def write(self, folder: Path) -> Self:
        """Call once the other files are there."""
        version = FROZEN_FORMAT if self.graphs == FROZEN else FORMAT
        written = self.but(format=version, crc32=_checksums(folder, self.graphs))
        values = written.model_dump(mode="json")
        # A server may ask whether a key such as `calibration` is there.
        said = {key: one for key, one in values.items() if one not in (None, {})}
        atomic.write_json(folder / FILE_NAME, said)
        return written

    @property
    def layout(self) -> Decomposition | None:
        own = self.decomposition
        return own and Decomposition(**{key: getattr(own, key) for key in Decomposition.model_fields})

    @property
    def hash(self) -> str:
        """Changes with anything that changes the answers."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()

    @property
    def scales_by_batch(self) -> bool:
        """Before there was a gate, an int8 graph took its scales from all of a batch as it ran."""
        return self.weights == "int8" and self.gate is None


def graph_names(layout: Decomposition | None) -> list[str]:
    return WHOLE if layout is None else FROZEN if layout.join == "frozen" else DECOMPOSED


def is_export(path: str | Path) -> bool:
    return Path(path, FILE_NAME).is_file()


def _checksums(folder: Path, graphs: list[str]) -> dict[str, int]:
    needed = [*graphs, *_TOKENIZER_FILES]
    if absent := [name for name in needed if not (folder / name).is_file()]:
        raise UserError(f"The export {folder} has lost its {absent[0]}. Copy the whole folder.")
    optional = ["calibration.json", *(f"{name}.data" for name in graphs)]
    return {
        name: checksum_of(folder / name) for name in sorted(needed + optional) if (folder / name).is_file()
    }


def migrate_export(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Formats 1 and 2 differ only in `join`. Neither names the task's family, nor what the graphs show."""
    if values["format"] >= FORMAT:
        return values
    task, length = values["task"], values["max_length"]
    family = _family(values["head"], task)
    added = {
        "format": FORMAT,
        "task": {"_target_": f"bertlab.tasks.{family}", **task},
        "input_length": length,
        "longest_input": length,
        "is_regression": family == "Regression" and task.get("pairs") is not None,
    }
    if family in ("Regression", "Rank") and (folder / WHOLE[0]).is_file():
        added["sigmoid"] = "scores" in outputs_of(folder / WHOLE[0])
    if family == "Embedding":
        width = outputs_of(folder / WHOLE[0])["sentence_embedding"]
        added["embedding"] = values.get("embedding", _EARLIER_VECTORS) | {"width": width}
    if "decomposition" in values:
        added |= {"graphs": DECOMPOSED, "hidden_size": word_vectors_of(folder / DECOMPOSED[0]).shape[1]}
    return values | added


def _family(head: str, task: dict[str, Any]) -> str:
    """By the keys that it has."""
    if head == "embedding":
        return "Embedding"
    if head != "sequence":
        return {"span": "Span", "choice": "Choice", "tokens": "Tag"}[head]
    if "negatives" in task:
        return "Rank"
    if "labels" not in task:
        return "Regression"
    return "MultiLabel" if "threshold" in task else "Classification"
