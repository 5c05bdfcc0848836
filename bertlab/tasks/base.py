"""What every task is, and what the text families share."""

from __future__ import annotations

import hashlib
import inspect
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PlainSerializer, PositiveInt

from bertlab.config.schema import Settings
from bertlab.config.settings import COLLECTION_KEYS, DataSettings, ModelSettings, TrainSettings
from bertlab.data.batch import Batch, starts_of
from bertlab.data.columns import Columns, Given, candidates
from bertlab.data.features import ColumnType, Encoded, Features, Row
from bertlab.data.reader import SplitReader
from bertlab.data.sampler import Drawable
from bertlab.data.sources import Benchmark, Source
from bertlab.data.tokenizer import InputEncoder, Side
from bertlab.errors import UserError
from bertlab.interop.load import with_converted_weights
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.models.kinds import PER_TOKEN, HeadKind
from bertlab.runs.metrics import answers_in
from bertlab.tasks.calibration import Calibration
from bertlab.tasks.metrics import correlations
from bertlab.tasks.qa.reader import read_passages
from bertlab.tasks.setup import Evaluation, evaluation_setup, training_setup, write_synthetic_texts
from bertlab.tasks.splits import Splits, locate_split
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.training.setup import TrainingSetup

# Takes no probability in a softmax. Unlike -inf, it leaves no NaN in a KL divergence.
EXCLUDED = -1e9

# What a model gives for an input. A server offers the routes that fit, and says it in these words.
OutputKind = Literal[
    "classes", "scores", "entities", "answers", "vectors", "transcripts", "other predictions"
]
RankingKey = Callable[[Mapping[str, Any]], float]  # Of a prediction. The best has the highest.


class Task(Settings, ABC):
    """A task is its settings, the `task` node of the config, and has no other state.

    The loop and the evaluator see it as a `bertlab.training.objective.Trainable`.
    """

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
    def set_up(self, settings: TrainSettings, seen: np.ndarray) -> TrainingSetup:
        """No text whose hash is among the `seen` may be held out of train."""

    @abstractmethod
    def set_up_evaluation(
        self,
        stored: StoredModel,
        data: DataSettings,
        split: str,
        labels: Sequence[str] | None,
        seen: np.ndarray,
    ) -> Evaluation:
        """`labels` names the model's outputs, if the user has."""

    @abstractmethod
    def score(self, rows: Any, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """The predictions and metrics of a split."""

    @abstractmethod
    def synthetic_file(self, model: ModelSettings, max_length: int | None, count: int, folder: Path) -> Path:
        """Write a data file of `count` random examples, each as long as the model and the task allow."""

    def counts(self, batch: Any) -> Mapping[str, int]:
        return {"label": len(batch)}

    def derived(self, means: Mapping[str, float]) -> Mapping[str, float]:
        return {}

    def scored(self, rows: Any, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """`score`, with what bertlab adds to any family's lines."""
        return self.score(rows, outputs, split)

    def as_node(self) -> dict[str, Any]:
        """The inverse of `create_task`."""
        family = type(self)
        module = "bertlab.tasks" if family.__module__.startswith("bertlab.tasks.") else family.__module__
        return {"_target_": f"{module}.{family.__qualname__}", **self.model_dump(mode="json")}

    def foreign_source(self) -> list[str]:
        """The code of a user's own task family, which may change from one run to the next."""
        families = (one for one in type(self).__mro__ if issubclass(one, Task))
        modules = (
            sys.modules[one.__module__] for one in families if not one.__module__.startswith("bertlab.")
        )
        return [inspect.getsource(module) for module in modules if hasattr(module, "__file__")]


class TextTask(Task):
    """A family says how to read, encode, decode and score its examples. The set-up is the same for all.

    It must give `head_kind`, `row_columns`, `objective` and the five abstract methods. The other defaults
    suit a softmax over each row's logits.
    """

    head_kind: ClassVar[HeadKind]
    row_columns: ClassVar[Mapping[str, ColumnType]]  # What a row holds beside its tokens.
    row_name: ClassVar[str] = "windows"  # Where an example has several.
    compares_rows: ClassVar[bool] = False  # Whether a row's loss depends on the update's other rows.
    has_classes: ClassVar[bool] = True  # Whether its logits feed a softmax.
    splits_by_passage: ClassVar[bool] = False  # Whether `Encoded.key` is a passage rather than a class.
    takes_label_columns: ClassVar[bool] = False  # Whether it reads `columns.label_columns`.
    input_keys: ClassVar[tuple[str, str]] = ("text", "text_pair")  # Of the two texts, in `example_from`.
    pair_names: ClassVar[Sequence[tuple[str, str]]] = ()  # Usual columns of the two texts, in a file.

    source: Benchmark | None = None  # None for the user's own files.
    bundled: bool = False  # Whether `source` lies among the samples that ship with bertlab.
    companions: dict[str, list[str]] = {}  # Splits that are scored along with another.
    columns: Annotated[Columns, PlainSerializer(Columns.as_node)] = Columns()
    max_length: PositiveInt = 128  # Without `data.max_length`. Own data that would be cut gets more.
    cached: Side = "second"  # With separated layers: the text that is encoded once.
    query_length: PositiveInt = 64  # The tokens that the other text may have.
    # None until training has fitted it. It belongs to a model, so no config holds it.
    calibration: Calibration | None = Field(default=None, exclude=True)

    @abstractmethod
    def read(self, reader: SplitReader) -> Iterator[Any]:
        """The examples of a split."""

    @abstractmethod
    def example_from(self, given: Any, number: int) -> Any:
        """The unlabelled example for one input of the Python API."""

    @abstractmethod
    def encode(self, examples: Sequence[Any], encoder: InputEncoder) -> list[Encoded]:
        """Each example's rows, and what `decode` and `score` need to know of it."""

    @abstractmethod
    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """The prediction for an example, from the logits of each of its rows."""

    @abstractmethod
    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        """The predictions and metrics of a split."""

    # The model and its loss.

    @property
    def has_pairs(self) -> bool:
        return True

    @property
    def has_windows(self) -> bool:
        """Whether a long text is read in several inputs, so that it needs no longer ones."""
        return False

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name)

    def distributions(self, logits: Tensor, batch: Batch) -> Tensor:
        """The logits as [rows, outcomes], or as [rows, outcomes, k] where a row has k targets."""
        return logits

    def per_row(self, logits: Tensor, batch: Batch) -> Sequence[np.ndarray]:
        sizes = batch.sequences_per_row
        if self.head_kind in PER_TOKEN:
            sizes = np.add.reduceat(batch.inputs.lengths, starts_of(sizes))
        return list(map(self.row_output, split_by(logits, sizes)))

    def row_output(self, logits: np.ndarray) -> np.ndarray:
        """What `decode` gets for one row, from [its sequences or tokens, outputs] of a network or a graph."""
        return logits if self.head_kind in PER_TOKEN else logits[0]

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        from torch.nn.functional import cross_entropy

        per_target = cross_entropy(self.distributions(logits, batch), batch.targets, reduction="none")
        return {"label": _sum_of_row_means(per_target)}

    # What follows from the data, or from a trained model.

    def fitted(self, reader: SplitReader) -> Self:
        """This task with the settings filled in that follow from the data, such as its labels."""
        return self

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        """This task with the settings filled in that follow from a trained model."""
        return self

    def for_inputs(self, inputs: Sequence[Any]) -> TextTask:
        """The task that reads these inputs of the Python API."""
        return self

    def calibrated(self, calibration: Calibration) -> Self:
        """The task may spell the model's classes in its own way."""
        return self.but(calibration=calibration.renamed(self.head.find_label))

    # Training.

    def starting_from(self, model: ModelSettings) -> Self:
        """This task with the settings filled in that follow from the model that training starts from."""
        return self

    def locate(self, split: str, data: DataSettings) -> Source:
        """A split's files, together with any that their rows refer to."""
        if given := [key for key in (*COLLECTION_KEYS, "retriever", "made_up") if getattr(data, key)]:
            raise UserError(f"data.{given[0]} is for task=rank, and task={self.name} does not read it.")
        return locate_split(self, split, data)

    def texts_of(self, example: Any) -> list[str]:
        """What makes two examples the same, so that they are held out together. If empty, their tokens."""
        return [text for key in self.input_keys if isinstance(text := getattr(example, key, None), str)]

    def input_count(self, example: Any) -> int:
        """How many texts or pairs an example stands for, where memory or a limit depends on it."""
        return 1

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        """What an epoch consists of."""
        return rows

    def adjusted(self, setup: TrainingSetup, start: StoredModel | None, *, has_labels: bool) -> TrainingSetup:
        """A last word on the network and the loss, once the train split is known."""
        return setup

    def synthetic_record(self, number: int, words: Callable[[int], str], room: int) -> dict[str, Any]:
        """A line of a data file that fills the `room` for a pair of texts. `words(n)` has n tokens."""
        raise UserError(f"task={self.name} has no synthetic examples. Leave out synthetic=true.")

    # Distillation.

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """The distance from a teacher's logits, summed over the rows."""
        from torch.nn.functional import kl_div

        own, taught = ((self.distributions(x, batch) / temperature).log_softmax(1) for x in (logits, teacher))
        divergence = kl_div(own, taught, reduction="none", log_target=True).sum(1)  # KL(teacher || student)
        return temperature**2 * _sum_of_row_means(divergence)

    def characters_of(self, row: Row) -> np.ndarray:
        """For a head on each token, [tokens, 1 or outputs]: the character that a logit is about, or -1.

        It pairs a student's tokens with those of a teacher that has another vocabulary.
        """
        raise UserError(f"task={self.name} needs a teacher with the student's vocabulary.")

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        """The share of predictions that equal a teacher's or, of numbers, their Pearson correlation."""
        if isinstance(own[0], float):
            return correlations(["pearson"], own, taught)["pearson"]
        return fmean(map(eq, map(answers_in, own), map(answers_in, taught)))

    def without_layout(self) -> Self:
        """For a teacher, which all layouts of separated layers can then share."""
        return self.but(**{key: type(self).model_fields[key].default for key in ("cached", "query_length")})

    # Serving, export and the passage cache.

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
            data["calibration"] = calibration.model_dump(exclude={"format", "fitted_on", "familiar"})
        return data

    def ranking_key(self, label: str | None) -> RankingKey:
        """What orders the predictions for one question and many passages. `label` is the user's choice."""
        raise UserError(f"A {self.name} model cannot rank passages. Use predict().")

    def passages_in(self, source: Source, column: Given, id: str | None = None) -> Iterator[tuple[Any, str]]:
        """The ids and texts for a cache. Unless the user names its column, it is that of training."""
        own, side = self.columns, self.cached == "second"
        names = [*candidates((own.text, own.text_pair)[side], ()), *(pair[side] for pair in self.pair_names)]
        columns = Columns(text=names).named(text=column or (own.text_parts, own.text_pair_parts)[side], id=id)
        return read_passages(SplitReader(source, columns, labelled=False, needs_id=bool(id)))

    def cached_parts(self, tokens: list[int], encoder: InputEncoder) -> list[list[int]]:
        """The pieces of a cached text that inputs are made of, with separated layers."""
        return [tokens[: getattr(encoder.budgets, self.cached)]]

    # No family needs to change these.

    def predicted(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        """`decode`, with what bertlab adds to any family's prediction."""
        return self.decode(example, outputs)

    def set_up(self, settings: TrainSettings, seen: np.ndarray) -> TrainingSetup:
        from bertlab.models.io.initialise import StartingPoint

        splits = Splits(self.starting_from(settings.model), settings.data, seen=seen)
        task = splits.fit_task("train")
        setup = training_setup(settings, splits, StartingPoint.of(with_converted_weights(settings.model)))
        rows = task.training_rows(setup.train.rows, reads_labels=True, is_taught=False)
        return replace(setup, training_rows=rows)

    def set_up_evaluation(
        self,
        stored: StoredModel,
        data: DataSettings,
        split: str,
        labels: Sequence[str] | None,
        seen: np.ndarray,
    ) -> Evaluation:
        return evaluation_setup(self, stored, data, split, labels, seen)

    def synthetic_file(self, model: ModelSettings, max_length: int | None, count: int, folder: Path) -> Path:
        return write_synthetic_texts(self, model, max_length, count, folder / "synthetic.jsonl")


def with_outputs(
    rows: Features, outputs: Sequence[np.ndarray]
) -> Iterator[tuple[Encoded, Sequence[np.ndarray]]]:
    """Each example beside the outputs of its own rows."""
    start = 0
    for example in rows.examples():
        yield example, outputs[start : start + len(example.rows)]
        start += len(example.rows)


def passage_key(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=7).digest())


def split_by(values: Tensor, sizes: np.ndarray) -> list[np.ndarray]:
    """On the host, in consecutive parts of these sizes."""
    return np.split(values.cpu().numpy(), np.cumsum(sizes)[:-1])


def refuse_repeats(labels: Sequence[str] | None) -> None:
    if repeated := [name for name, count in Counter(labels).items() if count > 1]:
        raise UserError(f"task.labels has {repeated[0]!r} more than once. Name each once.")


def without_label(key: RankingKey, label: str | None) -> RankingKey:
    """For a model whose predictions rank in one way only."""
    if label is not None:
        raise UserError("label= ranks by a class, and this model has none.")
    return key


def _sum_of_row_means(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).mean(1).sum()
