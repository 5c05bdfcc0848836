"""Any number of labels for a text or a pair of texts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field

from bertlab.config.schema import Share
from bertlab.data.batch import Batch
from bertlab.data.features import Encoded, Features
from bertlab.data.labels import Labels
from bertlab.data.reader import SplitReader
from bertlab.data.texts import TextExample, has_pairs
from bertlab.models.heads import Head, output_layer
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import refuse_repeats
from bertlab.tasks.calibration import USUAL_THRESHOLD, Calibration, cross_fitted, fit_thresholds, sigmoid
from bertlab.tasks.metrics import defined, score_sets
from bertlab.tasks.sequence.base import LabelledTask, label_and_texts
from bertlab.tasks.sequence.label_sets import read_label_sets, survey_labels
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.training.setup import TrainingSetup


class MultiLabel(LabelledTask):
    row_columns = {"target": list[np.int8]}
    takes_label_columns = True

    # The first is the objective, also of the thresholds.
    metrics: list[Literal["macro_f1", "micro_f1"]] = Field(default=["macro_f1", "micro_f1"], min_length=1)
    threshold: Share | None = None  # For all labels. None: each has its own, fitted on held-out rows.

    @property
    def objective(self) -> Objective:
        return Objective(self.metrics[0], beside=self.metrics)

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name, self._names, Labels(self._names).find, multi_label=True)

    @property
    def thresholds(self) -> dict[str, float]:
        """The probability from which each label is predicted."""
        fitted = self.calibration.thresholds if self.calibration else {}
        return {name: self.threshold or fitted.get(name, USUAL_THRESHOLD) for name in self._names}

    def fitted(self, reader: SplitReader) -> Self:
        refuse_repeats(self.labels)
        pairs = has_pairs(reader) if self.pairs is None else self.pairs
        return self.but(labels=self.labels or survey_labels(reader, pairs, self.earlier_labels), pairs=pairs)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        """With the model's thresholds, which a student without labels of its own inherits."""
        return super().for_model(stored, labels).calibrated(Calibration.of(stored))

    def adjusted(self, setup: TrainingSetup, start: StoredModel | None, *, has_labels: bool) -> TrainingSetup:
        """A new head starts at each label's share, or the first updates would learn nothing else."""
        import torch

        bias = output_layer(setup.network.model).bias
        if has_labels and bias is not None and not bias.any():
            targets = setup.train.rows.targets
            shares = (np.stack(targets).sum(0, dtype=float) + 1) / (len(targets) + 2)
            bias.detach().copy_(torch.from_numpy(shares).logit())
        return setup

    def export_data(self, stored: StoredModel) -> dict[str, Any]:
        return super().export_data(stored) | {"thresholds": self.thresholds}

    def read(self, reader: SplitReader) -> Iterator[TextExample]:
        return read_label_sets(reader, self._spellings, pairs=self.has_pairs)

    def targets_of(self, labels: Sequence[list[str] | None]) -> Sequence[Any]:
        return [
            [int(name in chosen) for name in self._names] for chosen in (set(one or ()) for one in labels)
        ]

    def groups(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        masks = np.column_stack([targets, targets.sum(1) == 0]).astype(bool)  # The last has no label.
        return dict(zip([*self._names, ""], masks.T, strict=True))

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        return {"label": _cross_entropy(logits, batch.targets.to(logits.dtype))}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """Each label is a distribution of its own, over yes and no."""
        own, taught = logits / temperature, teacher / temperature
        return temperature**2 * (
            _cross_entropy(own, taught.sigmoid()) - _cross_entropy(taught, taught.sigmoid())
        )

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        probabilities = sigmoid(outputs[0])
        chosen = probabilities >= list(self.thresholds.values())
        return self._prediction(example, probabilities, chosen) | {"scores": self._by_name(probabilities)}

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        import torch

        logits, examples = np.stack(outputs), list(rows.examples())
        probabilities, truth = sigmoid(logits), np.array([one.rows[0]["target"] for one in examples], bool)
        is_labelled = all(one.record["label"] is not None for one in examples)
        calibration, chosen = self.calibration, probabilities >= list(self.thresholds.values())
        if is_labelled and not self.threshold and (calibration is None or calibration.has_seen(rows)):
            # No row is scored with thresholds that it helped to fit.
            for part, others in cross_fitted(
                lambda some: self._fit(probabilities[some], truth[some]), len(truth)
            ):
                chosen[part] = probabilities[part] >= list(others.thresholds.values())
            calibration = self._fit(probabilities, truth).marked_as_fitted_on(rows)
        lines = [
            self._prediction(example, own, answers)
            | {"scores": partial(self._by_name, own)}
            | label_and_texts(example)
            for example, own, answers in zip(examples, probabilities, chosen, strict=True)
        ]
        if not is_labelled:
            return Scores(lines, calibration=calibration)
        scores = score_sets(lines, self._names, split)
        f1 = {
            "macro_f1": fmean(own["f1"] for own in scores.classes.values()),
            "micro_f1": scores.metrics["f1"],
        }
        loss = _cross_entropy(torch.from_numpy(logits).double(), torch.from_numpy(truth).double())
        metrics = {name: f1[name] for name in self.metrics} | {"loss": defined(loss / len(truth))}
        return replace(scores, metrics=metrics, calibration=calibration)

    def _fit(self, probabilities: np.ndarray, truth: np.ndarray) -> Calibration:
        return Calibration(thresholds=self._by_name(fit_thresholds(probabilities, truth, self.metrics[0])))

    def _prediction(self, example: Encoded, probabilities: np.ndarray, chosen: np.ndarray) -> dict[str, Any]:
        return {
            "id": example.record["id"],
            "prediction": list(compress(self._names, chosen)),
            "confidence": float(
                np.where(chosen, probabilities, 1 - probabilities).min()
            ),  # Of its least sure decision.
        }


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the labels, summed over the rows."""
    from torch.nn.functional import binary_cross_entropy_with_logits

    return binary_cross_entropy_with_logits(logits, targets, reduction="sum") / logits.shape[1]
