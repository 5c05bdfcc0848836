"""One class for a text or a pair of texts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import Field

from bertlab.data.examples import TextExample
from bertlab.data.features import Encoded, Features
from bertlab.data.labels import Labels, label_key
from bertlab.data.reading import Reading
from bertlab.data.texts import has_pairs, read_texts, survey
from bertlab.errors import UserError
from bertlab.models.heads import Head
from bertlab.models.stored import StoredModel
from bertlab.tasks.base import collapse_warnings, defined, log_softmax, with_outputs
from bertlab.tasks.sequence import SequenceTask
from bertlab.training.task import Objective, Scores


class Classification(SequenceTask):
    row_columns = {"target": pa.int32()}

    labels: list[str] | None = Field(default=None, min_length=2)  # None: those of the train split.
    aliases: dict[str, list[str]] = {}  # Other spellings of a label.
    # The first is the objective. `f1` is that of the last label, and `macro_f1` the mean over labels.
    metrics: list[Literal["accuracy", "f1", "macro_f1", "matthews"]] = Field(
        default=["macro_f1", "accuracy"], min_length=1
    )

    @property
    def objective(self) -> Objective:
        return Objective(
            self.metrics[0], positive=self.labels[-1] if self.labels and "f1" in self.metrics else None
        )

    @property
    def head(self) -> Head:
        # In a data file the Hub's class numbers are names. In a model they are only positions.
        words = {
            name: [one for one in others if not one.isdecimal()] for name, others in self.aliases.items()
        }
        return Head(self.head_kind, self.name, self._names, Labels(self._names, words).find)

    @property
    def _names(self) -> list[str]:
        assert self.labels is not None, "fitted() or for_model() comes first"
        return self.labels

    def fitted(self, reading: Reading) -> Self:
        labels = self.labels or list(survey(reading).labels.names)
        return self.but(labels=labels, pairs=has_pairs(reading) if self.pairs is None else self.pairs)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        return self.but(
            labels=self.labels or [name.removeprefix("LABEL_") for name in labels or stored.labels]
        )

    def read(self, reading: Reading) -> Iterator[TextExample]:
        return read_texts(reading, Labels(self._names, self.aliases), pairs=self.has_pairs)

    def target_of(self, label: str | None) -> int:
        return 0 if label is None else self._names.index(label)

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        probabilities = np.exp(log_softmax(outputs[0]))
        return {
            "id": example.record["id"],
            "prediction": self._names[probabilities.argmax()],
            "scores": dict(zip(self._names, probabilities.tolist(), strict=True)),
        }

    def merit(self, label: str | None) -> Callable[[Mapping[str, Any]], float]:
        labels = Labels(self._names, self.aliases)
        # Only between true and false, or 1 and 0, is it plain which class is the wanted one.
        name = (
            labels.find("true" if set(map(label_key, self._names)) == {"0", "1"} else None)
            if label is None
            else labels.find(label)
        )
        if name is None:
            raise UserError(f"Say which class to rank by, with label= one of: {', '.join(self._names)}.")
        return lambda prediction: prediction["scores"][name]

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        predictions, labelled, targets = [], [], []
        for example, logits in with_outputs(rows, outputs):
            predictions.append(self.decode(example, logits))
            if (label := example.record["label"]) is not None:
                predictions[-1]["label"] = label
                labelled.append(logits[0])
                targets.append(example.rows[0]["target"])
        scores = Scores(predictions, warnings=collapse_warnings(predictions, split))
        scores.files = self.submission_files(split, [prediction["prediction"] for prediction in predictions])
        if labelled:
            self._add_metrics(scores, torch.from_numpy(np.stack(labelled)).double(), torch.tensor(targets))
        return scores

    def _add_metrics(self, scores: Scores, logits: torch.Tensor, targets: torch.Tensor) -> None:
        from torchmetrics.functional import classification as metrics

        pair = logits.argmax(1), targets, len(self._names)
        confusion = metrics.multiclass_confusion_matrix(*pair)
        f1 = metrics.multiclass_f1_score(*pair, average=None)
        available = {
            "accuracy": metrics.multiclass_accuracy(*pair, average="micro"),
            "f1": f1[-1],
            "macro_f1": metrics.multiclass_f1_score(*pair, average="macro"),
            # With one class on either side it is 0 by GLUE's convention, where torchmetrics improvises.
            "matthews": metrics.multiclass_matthews_corrcoef(*pair)
            * (len(pair[0].unique()) > 1 and len(targets.unique()) > 1),
        }
        scores.metrics = {name: defined(available[name]) for name in self.metrics}
        scores.metrics["loss"] = defined(torch.nn.functional.cross_entropy(logits, targets))
        precision = metrics.multiclass_precision(*pair, average=None)
        recall = metrics.multiclass_recall(*pair, average=None)
        scores.classes = {
            name: {
                "precision": float(precision[index]),
                "recall": float(recall[index]),
                "f1": float(f1[index]),
                "examples": int(confusion[index].sum()),
                "predicted_as": confusion[index].tolist(),
            }
            for index, name in enumerate(self._names)
        }
