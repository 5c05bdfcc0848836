"""What every task is, and what the text families share."""

import hashlib
import inspect
import json
import string
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import eq
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field, PositiveInt, field_serializer
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from bertlab.config.roles import without_added
from bertlab.config.schema import Settings
from bertlab.config.settings import COLLECTION_KEYS, DataSettings, EvalSettings, TrainSettings
from bertlab.data.batch import Batch
from bertlab.data.columns import Given, candidates
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import Columns, SplitReader
from bertlab.data.sampler import Drawable
from bertlab.data.sources import Benchmark, Source
from bertlab.data.tokenizer import Budgets, InputEncoder, Side
from bertlab.errors import UserError
from bertlab.interop.load import with_converted_weights
from bertlab.models.architectures.registry import HeadKind
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.heads import Head
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.load import build_network, longest_input, trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Network
from bertlab.runs import atomic
from bertlab.runs.scores import answers_in
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.qa.reader import read_passages
from bertlab.tasks.splits import Splits
from bertlab.training.criterion import Criterion, Objective, Scores
from bertlab.training.setup import NamedSplit, TrainingSetup

# Takes no probability in a softmax. Unlike -inf, it leaves no NaN in a KL divergence.
EXCLUDED = -1e9
_USUAL_LENGTH = 512

# What a model gives for an input. A server offers the routes that fit, and says it in these words.
OutputKind = Literal[
    "classes", "scores", "entities", "answers", "vectors", "transcripts", "other predictions"
]


class Evaluation(NamedTuple):
    """A trained network and what to score it on, with the task and data settings that follow from both."""

    task: Any
    network: Network
    splits: Sequence[NamedSplit]
    data: DataSettings


class Task(Settings, ABC):
    """A task is its settings, the `task` node of the config, and has no other state."""

    command: ClassVar[str] = "train"  # The one that trains it.
    names_outputs: ClassVar[bool] = False  # Whether a model's outputs are classes or tags with names.

    name: str

    @property
    @abstractmethod
    def objective(self) -> Objective: ...

    @property
    def output(self) -> OutputKind:
        return "other predictions"

    @abstractmethod
    def set_up(self, settings: TrainSettings) -> TrainingSetup: ...

    @abstractmethod
    def set_up_evaluation(self, stored: StoredModel, settings: EvalSettings) -> Evaluation: ...

    @abstractmethod
    def write_synthetic(self, settings: TrainSettings, count: int, folder: Path) -> Path:
        """A data file of `count` random examples, each as long as the settings allow."""

    def as_node(self) -> dict[str, Any]:
        """The inverse of `create_task`."""
        family = type(self)
        module = "bertlab.tasks" if family.__module__.startswith("bertlab.tasks.") else family.__module__
        values = without_added(family, self.model_dump(mode="json"))
        return {"_target_": f"{module}.{family.__qualname__}", **values}

    def foreign_source(self) -> list[str]:
        """The code of a user's own task family, which may change from one run to the next."""
        families = (one for one in type(self).__mro__ if issubclass(one, Task))
        modules = (
            sys.modules[one.__module__] for one in families if not one.__module__.startswith("bertlab.")
        )
        return [inspect.getsource(module) for module in modules if hasattr(module, "__file__")]


class TextTask(Task):
    """A family says how to read, encode, decode and score its examples. The set-up is the same for all."""

    head_kind: ClassVar[HeadKind]
    row_columns: ClassVar[Mapping[str, pa.DataType]]  # What a row holds beside its tokens.
    row_name: ClassVar[str] = "windows"  # Where an example has several.
    compares_rows: ClassVar[bool] = False  # Whether a row's loss depends on the update's other rows.
    has_classes: ClassVar[bool] = True  # Whether its logits feed a softmax.
    splits_by_passage: ClassVar[bool] = False  # Whether `Encoded.key` is a passage rather than a class.
    takes_label_columns: ClassVar[bool] = False  # Whether it reads `columns.label_columns`.
    input_keys: ClassVar[tuple[str, str]] = ("text", "text_pair")  # Of the two texts, in `example_from`.

    source: Benchmark | None = None  # None for the user's own files.
    bundled: bool = False  # Whether `source` lies among the samples that ship with bertlab.
    companions: dict[str, list[str]] = {}  # Splits that are scored along with another.
    columns: Columns = Columns()
    max_length: PositiveInt = 128  # Used unless `data.max_length` is given.
    cached: Side = "second"  # With separated layers: the text that is encoded once.
    query_length: PositiveInt = 64  # The tokens that the other text may have.
    # None until training has fitted it. It belongs to a model, so no config holds it.
    calibration: Calibration | None = Field(default=None, exclude=True)

    @field_serializer("columns")
    def _columns_as_node(self, columns: Columns) -> dict[str, Any]:
        return columns.as_node()

    @property
    def has_pairs(self) -> bool:
        return True

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name)

    @property
    def output(self) -> OutputKind:
        """Only transformers' own sequence head is known to give what other servers' clients expect."""
        if self.head_kind != "sequence" or self.head.module is not None:
            return super().output
        return "classes" if self.head.labels else "scores"

    def export_data(self, stored: StoredModel) -> dict[str, Any]:
        """Its part of export.json: what a server needs to read the graph. It logs what the graph lacks."""
        data = {
            "head": self.head_kind,
            "labels": list(self.head.labels),
            "task": self.model_dump(mode="json", exclude={"source", "bundled", "companions", "submission"}),
        }
        if (calibration := Calibration.of(stored)) != Calibration():
            data["calibration"] = calibration.model_dump(exclude={"format", "fitted_on"})
        return data

    def set_up(self, settings: TrainSettings) -> TrainingSetup:
        splits = Splits(self, settings.data)
        splits.fit_task("train")
        start = StartingPoint.of(with_converted_weights(settings.model))
        problem = splits.task.problem(settings, splits, start, None)
        rows = splits.task.training_rows(problem.train.rows, reads_labels=True, is_taught=False)
        return replace(problem, training_rows=rows)

    def problem(
        self, settings: TrainSettings, splits: Splits, start: StartingPoint, layout: Decomposition | None
    ) -> TrainingSetup:
        """For a task that is fitted to its data."""
        if start.decomposition is not None and layout is None:
            raise UserError(
                f"{settings.model.pretrained} is a decomposed model, whose weights do not work as an "
                "ordinary one's. To train it further, add distill.teacher=RUN or distill=labels_only."
            )
        encoder = input_encoder(self, start.tokenizer, start.config, settings.data.max_length, layout)
        train = splits.load("train", encoder)
        scored = [splits.load(name, encoder) for name in splits.scored_in_training()]
        data = splits.anchored().but(max_length=encoder.max_length, train=settings.data.train)
        torch.manual_seed(settings.seed)
        model = start.model(self.head)
        network = build_network(model, start.tokenizer, self.head_kind, layout, settings.model.packed)
        settings, inputs = settings.but(task=self.as_node(), data=data), {"tokenizer": encoder.fingerprint}
        return TrainingSetup(
            settings,
            network,
            Criterion(self),
            train,
            scored,
            encoder.max_length,
            start.tokenizer,
            layout,
            inputs,
        )

    def set_up_evaluation(self, stored: StoredModel, settings: EvalSettings) -> Evaluation:
        task = self.for_model(stored, settings.checkpoint_labels).calibrated(Calibration.of(stored))
        splits = Splits(task, settings.data)
        task = splits.fit_task(settings.split)
        tokenizer = stored.tokenizer()
        model = trained_model(stored, task.head, settings.checkpoint_labels)
        network = build_network(model, tokenizer, task.head_kind, stored.decomposition)
        encoder = stored_input_encoder(task, stored, tokenizer, settings.data.max_length)
        scored = [splits.load(name, encoder) for name in splits.with_companions(settings.split)]
        return Evaluation(task, network, scored, splits.anchored().but(max_length=encoder.max_length))

    def write_synthetic(self, settings: TrainSettings, count: int, folder: Path) -> Path:
        start = StartingPoint.of(with_converted_weights(settings.model))
        room = input_encoder(self, start.tokenizer, start.config, settings.data.max_length).room(pair=True)
        chance = Random(0)

        def words(tokens: int) -> str:  # A lone letter is one token in any vocabulary.
            return " ".join(chance.choices(string.ascii_lowercase, k=tokens))

        records = (self.synthetic_record(number, words, room) for number in range(count))
        atomic.write_lines(folder / "synthetic.jsonl", map(json.dumps, records))
        return folder / "synthetic.jsonl"

    def files_of(self, split: str, data: DataSettings) -> str | list[str] | None:
        """The files that the user has given for a split."""
        return getattr(data, split) if split in ("train", "dev", "test") else None

    def completed(self, source: Source, data: DataSettings) -> Source:
        """A split's files, together with those that their rows refer to."""
        if given := [key for key in COLLECTION_KEYS if getattr(data, key)]:
            raise UserError(f"data.{given[0]} is for task=rank, and task={self.name} does not read it.")
        return source

    def fitted(self, reader: SplitReader) -> Self:
        """This task with the settings filled in that follow from the data, such as its labels."""
        return self

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        """This task with the settings filled in that follow from a trained model."""
        return self

    def for_inputs(self, inputs: Sequence[Any]) -> "TextTask":
        """The task that reads these inputs of the Python API."""
        return self

    def calibrated(self, calibration: Calibration) -> Self:
        return self.but(calibration=calibration)

    def without_layout(self) -> Self:
        """For a teacher, which all layouts of separated layers can then share.

        Only a span's question is cut to `query_length` in an ordinary model too, so there a longer one stays.
        """
        cached, usual = (type(self).model_fields[key].default for key in ("cached", "query_length"))
        return self.but(
            cached=cached, query_length=max(usual, self.query_length) if self.head_kind == "span" else usual
        )

    @abstractmethod
    def read(self, reader: SplitReader) -> Iterator[Any]:
        """The examples of a split."""

    @abstractmethod
    def example_from(self, given: Any, number: int) -> Any:
        """The unlabelled example for one input of the Python API."""

    @abstractmethod
    def encode(self, examples: Sequence[Any], encoder: InputEncoder) -> list[Encoded]: ...

    @abstractmethod
    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """The prediction for an example, from the logits of each of its rows."""

    @abstractmethod
    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores: ...

    def input_count(self, example: Any) -> int:
        """How many texts or pairs an example stands for, where memory or a limit depends on it."""
        return 1

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        """What an epoch consists of."""
        return rows

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        """The share of predictions that equal a teacher's or, of numbers, their Pearson correlation."""
        if not isinstance(own[0], float):
            return fmean(map(eq, map(answers_in, own), map(answers_in, taught)))
        varies = len(set(own)) > 1 and len(set(taught)) > 1
        return defined(np.corrcoef(own, taught)[0, 1]) if varies else None

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        """A line of a data file that fills the `room` for a pair of texts. `words(n)` has n tokens."""
        raise UserError(f"task={self.name} has no synthetic examples. Leave out synthetic=true.")

    def merit(self, label: str | None) -> Callable[[Mapping[str, Any]], float]:
        """How to rank the predictions for one question and many passages."""
        raise UserError(f"A {self.name} model cannot rank passages. Use predict().")

    def ranking_key(self, label: str | None) -> Callable[[Mapping[str, Any]], float]:
        if label is not None and not self.head.labels:
            raise UserError("label= ranks by a class, and this model has none.")
        return self.merit(label)

    def passages_in(self, source: Source, column: Given) -> Iterator[tuple[str | int | None, str]]:
        parts = self.columns.text_parts if self.cached == "first" else self.columns.text_pair_parts
        columns = Columns(text=self.cached_columns()).named(text=column or parts)
        return self.read_passages(SplitReader(source, columns, labelled=False))

    def cached_columns(self) -> list[str]:
        """The names under which a file may have the cached text, before the usual names of a passage."""
        return candidates(self.columns.text if self.cached == "first" else self.columns.text_pair, ())

    def read_passages(self, reader: SplitReader) -> Iterator[tuple[str | int | None, str]]:
        """The ids and texts for a cache."""
        return read_passages(reader)

    def cached_parts(self, tokens: list[int], encoder: InputEncoder) -> list[list[int]]:
        """The pieces of a cached text that inputs are made of, with separated layers."""
        assert encoder.budgets is not None
        return [tokens[: getattr(encoder.budgets, self.cached)]]

    def distributions(self, logits: Tensor, batch: Batch) -> Tensor:
        """The logits as [rows, outcomes], or as [rows, outcomes, k] where a row has k targets."""
        return logits

    def per_row(self, logits: Tensor, batch: Batch) -> Sequence[np.ndarray]:
        return list(logits.cpu().numpy())

    def counts(self, batch: Batch) -> Mapping[str, int]:
        return {"label": len(batch)}

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        per_target = cross_entropy(self.distributions(logits, batch), batch.targets, reduction="none")
        return {"label": _sum_of_row_means(per_target)}

    def derived(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return {}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The distance from a teacher's logits, summed over the rows."""
        own, taught = ((self.distributions(x, batch) / temperature).log_softmax(1) for x in (logits, teacher))
        divergence = kl_div(own, taught, reduction="none", log_target=True).sum(1)  # KL(teacher || student)
        return temperature**2 * _sum_of_row_means(divergence)


def with_outputs(
    rows: Features, outputs: Sequence[np.ndarray]
) -> Iterator[tuple[Encoded, Sequence[np.ndarray]]]:
    """Each example beside the outputs of its own rows."""
    start = 0
    for example in rows.examples():
        yield example, outputs[start : start + len(example.rows)]
        start += len(example.rows)


def defined(value: float | Tensor) -> float | None:
    return float(value) if torch.as_tensor(value).isfinite() else None


def passage_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


def collapse_warnings(predictions: Sequence[Mapping[str, Any]], split: str) -> list[str]:
    """A model that always gives one answer has learnt nothing, though its accuracy may look decent."""
    answers = {prediction["prediction"] for prediction in predictions}
    truths = {prediction.get("label") for prediction in predictions}
    if len(answers) > 1 or len(predictions) < 2 or (len(truths) == 1 and None not in truths):
        return []
    return [
        f"Collapsed: the model predicts one class, {answers.pop()!r}, for all {len(predictions)} {split} "
        "examples. Try more updates, another lr or another seed."
    ]


def _sum_of_row_means(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1).sum()


def own_length(stored: StoredModel, stated: int | None = None) -> int:
    """How many tokens a model from elsewhere takes: as stated, by default by its tokenizer, if it can."""
    stated = stated or stored.repository.read_json("tokenizer_config.json", {}).get("model_max_length")
    limit = longest_input(stored.config) or _USUAL_LENGTH
    return min(stated, limit) if isinstance(stated, int) and stated > 0 else limit


def input_encoder(
    task: "TextTask", tokenizer: Any, config: Any, max_length: int | None, layout: Decomposition | None = None
) -> InputEncoder:
    """`max_length` is the user's; by default it is the task's, as far as the model has positions."""
    limit = longest_input(config)
    if max_length and limit and max_length > limit:
        raise UserError(f"data.max_length={max_length}, but this model takes at most {limit} tokens.")
    budgets = Budgets(layout.first_budget, layout.second_budget) if layout else None
    return InputEncoder(tokenizer, max_length or min(task.max_length, limit or task.max_length), budgets)


def stored_input_encoder(
    task: "TextTask", stored: StoredModel, tokenizer: Any, max_length: int | None
) -> InputEncoder:
    """Inputs as a trained model had them in training, unless the user gives another length."""
    trained_length = stored.recipe.max_length if stored.recipe else None
    if stored.decomposition and max_length not in (None, trained_length):
        raise UserError(f"A decomposed model keeps its layout: data.max_length must be {trained_length}.")
    return input_encoder(task, tokenizer, stored.config, max_length or trained_length, stored.decomposition)


def decomposition_for(
    task: "TextTask", encoder: InputEncoder, sep_layers: int, positions: Literal["restart", "offset"]
) -> Decomposition:
    """Give the live text its `query_length`, but no more than half the room, and the cached text the rest."""
    room = encoder.room(pair=True)
    live = min(task.query_length, room // 2)
    first, second = (room - live, live) if task.cached == "first" else (live, room - live)
    return Decomposition(
        sep_layers=sep_layers,
        cached=task.cached,
        first_budget=first,
        second_budget=second,
        second_position=0 if positions == "restart" else first + encoder.special_counts[0],
    )
