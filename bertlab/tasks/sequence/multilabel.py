"""Any number of labels for a text or a pair of texts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bertlab.config.schema import Share
from bertlab.config.settings import TrainSettings
from bertlab.data.batch import Batch
from bertlab.data.features import Encoded, Features
from bertlab.data.labels import Labels
from bertlab.data.reader import SplitReader
from bertlab.data.texts import TextExample, has_pairs
from bertlab.errors import UserError
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.heads import Head, output_layer
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import defined
from bertlab.tasks.calibration import USUAL, Calibration, cross_fitted, fit_thresholds, sigmoid
from bertlab.tasks.metrics import SetTally
from bertlab.tasks.sequence.base import SequenceTask
from bertlab.tasks.sequence.label_sets import read_label_sets, survey_labels
from bertlab.tasks.splits import Splits
from bertlab.training.criterion import Objective, Scores
from bertlab.training.setup import TrainingSetup


class MultiLabel(SequenceTask):
    row_columns = {"target": pa.list_(pa.int8())}
    names_outputs = True
    takes_label_columns = True

    labels: list[str] | None = Field(default=None, min_length=2)  # None: those of the train split.
    aliases: dict[str, list[str]] = {}  # Other spellings of a label.
    # The first is the objective, also of the thresholds.
    metrics: list[Literal["macro_f1", "micro_f1"]] = Field(default=["macro_f1", "micro_f1"], min_length=1)
    threshold: Share | None = None  # For all labels. None: each has its own, fitted on held-out rows.

    @property
    def objective(self) -> Objective:
        return Objective(self.metrics[0])

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name, self._names, Labels(self._names).find, multi_label=True)

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each label is predicted."""
        fitted = self.calibration.thresholds if self.calibration else {}
        return {name: self.threshold or fitted.get(name, USUAL) for name in self._names}

    @property
    def _names(self) -> list[str]:
        assert self.labels is not None, "fitted() or for_model() comes first"
        return self.labels

    def problem(
        self, settings: TrainSettings, splits: Splits, start: StartingPoint, layout: Decomposition | None
    ) -> TrainingSetup:
        """A new head starts at each label's share, or the first updates would learn nothing else."""
        problem = super().problem(settings, splits, start, layout)
        bias = output_layer(problem.network.model).bias
        if splits.has_labels and bias is not None and not bias.any():
            targets: Any = problem.train.rows.targets
            shares = (np.stack(targets).sum(0, dtype=float) + 1) / (len(targets) + 2)
            bias.detach().copy_(torch.from_numpy(shares).logit())
        return problem

    def fitted(self, reader: SplitReader) -> Self:
        if repeated := [name for name, count in Counter(self.labels or ()).items() if count > 1]:
            raise UserError(f"task.labels has {repeated[0]!r} more than once. Name each label once.")
        pairs = has_pairs(reader) if self.pairs is None else self.pairs
        return self.but(labels=self.labels or survey_labels(reader, pairs), pairs=pairs)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        """With the model's thresholds, which a student without labels of its own inherits."""
        names = self.labels or [name.removeprefix("LABEL_") for name in labels or stored.labels]
        return self.but(labels=names).calibrated(Calibration.of(stored))

    def calibrated(self, calibration: Calibration) -> Self:
        labels = Labels(self._names)  # The task may spell them otherwise than the model does.
        by_name = {labels.find(name) or name: value for name, value in calibration.thresholds.items()}
        return super().calibrated(calibration.but(thresholds=by_name))

    def export_data(self, stored: StoredModel) -> dict[str, Any]:
        return super().export_data(stored) | {"thresholds": self.thresholds}

    def read(self, reader: SplitReader) -> Iterator[TextExample]:
        return read_label_sets(reader, Labels(self._names, self.aliases), pairs=self.has_pairs)

    def targets_of(self, labels: Sequence[list[str] | None]) -> Sequence[Any]:
        return [
            [int(name in chosen) for name in self._names] for chosen in (set(one or ()) for one in labels)
        ]

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        return {"label": _cross_entropy(logits, batch.targets.to(logits.dtype))}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """Each label is a distribution of its own, over yes and no."""
        own, taught = logits / temperature, teacher / temperature
        return temperature**2 * (
            _cross_entropy(own, taught.sigmoid()) - _cross_entropy(taught, taught.sigmoid())
        )

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        chances = sigmoid(outputs[0])
        chosen = chances >= list(self.thresholds.values())
        return self._prediction(example, chances, chosen) | {"scores": self._by_name(chances)}

    def merit(self, label: str | None) -> Callable[[Mapping[str, Any]], float]:
        if (name := Labels(self._names, self.aliases).find(label)) is None:
            raise UserError(f"Say which label to rank by, with label= one of: {', '.join(self._names)}.")
        return lambda prediction: prediction["scores"][name]

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        logits, examples = np.stack(outputs), list(rows.examples())
        chances, truth = sigmoid(logits), np.array([one.rows[0]["target"] for one in examples], bool)
        is_labelled = all(one.record["label"] is not None for one in examples)
        scores, chosen = Scores([], calibration=self.calibration), chances >= list(self.thresholds.values())
        if (
            is_labelled
            and not self.threshold
            and (self.calibration is None or self.calibration.has_seen(rows))
        ):
            # No row is scored with thresholds that it helped to fit.
            for part, others in cross_fitted(lambda some: self._fit(chances[some], truth[some]), len(truth)):
                chosen[part] = chances[part] >= list(others.thresholds.values())
            scores.calibration = self._fit(chances, truth).marked_as_fitted_on(rows)
        tally = SetTally(self._names)
        for example, own, answers in zip(examples, chances, chosen, strict=True):
            line = self._prediction(example, own, answers)
            line["scores"] = partial(self._by_name, own)
            scores.predictions.append(
                line | {key: value for key, value in example.record.items() if value is not None}
            )
            tally.add(line["prediction"], example.record["label"] or ())
        if is_labelled:
            available = {"macro_f1": tally.macro_f1(), "micro_f1": tally.micro()["f1"]}
            loss = _cross_entropy(torch.from_numpy(logits).double(), torch.from_numpy(truth).double())
            scores.metrics = {name: available[name] for name in self.metrics} | {
                "loss": defined(loss / len(truth))
            }
            scores.classes, scores.warnings = tally.by_class(), tally.warnings(split)
        return scores

    def _fit(self, chances: np.ndarray, truth: np.ndarray) -> Calibration:
        return Calibration(thresholds=self._by_name(fit_thresholds(chances, truth, self.metrics[0])))

    def _prediction(self, example: Encoded, chances: np.ndarray, chosen: np.ndarray) -> dict[str, Any]:
        return {
            "id": example.record["id"],
            "prediction": list(compress(self._names, chosen)),
            "confidence": float(np.where(chosen, chances, 1 - chances).min()),  # Of its least sure decision.
        }

    def _by_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self._names, values.tolist(), strict=True))


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the labels, summed over the rows."""
    return binary_cross_entropy_with_logits(logits, targets, reduction="sum") / logits.shape[1]
