"""One class for a text or a pair of texts."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from bertlab.data.batch import Batch, to_device
from bertlab.data.features import Encoded, Features
from bertlab.data.labels import Labels, label_key
from bertlab.data.reader import SplitReader
from bertlab.data.texts import TextExample, has_pairs, read_texts, survey
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError, did_you_mean
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import RankingKey, refuse_repeats, with_outputs
from bertlab.tasks.calibration import Calibration, TemperatureFit, cross_fitted, log_softmax
from bertlab.tasks.metrics import collapse_warnings, defined, score_classes
from bertlab.tasks.sequence.base import LabelledTask, label_and_texts
from bertlab.tasks.windows import MOST_TOKENS, mean_over_windows, windowed, windows_over
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)


def _with_names_as_keys(value: Any) -> Any:
    """Hydra leaves a mapping as text if it cannot spell its names, and reads the class 1 as a number."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            value = yaml.load(value, yaml.BaseLoader)
    return {str(key): one for key, one in value.items()} if isinstance(value, Mapping) else value


WeightsByName = Annotated[dict[str, PositiveFloat], BeforeValidator(_with_names_as_keys)]


class Classification(LabelledTask):
    row_columns = {"target": np.int32}

    # The first is the objective. `f1` is that of the last label, and `macro_f1` the mean over labels.
    metrics: list[Literal["accuracy", "f1", "macro_f1", "matthews"]] = Field(
        default=["macro_f1", "accuracy"], min_length=1
    )
    class_weights: Literal["balanced"] | WeightsByName | None = None
    # Whether a long text is read to its end. False is stored as None, so that equal tasks have equal configs.
    windows: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None

    @property
    def objective(self) -> Objective:
        positive = self.labels[-1] if self.labels and "f1" in self.metrics else None
        return Objective(self.metrics[0], positive=positive, beside=self.metrics)

    @property
    def head(self) -> Head:
        # In a data file the Hub's class numbers are names. In a model they are only positions.
        words = {
            name: [one for one in others if not one.isdecimal()] for name, others in self.aliases.items()
        }
        return Head(self.head_kind, self.name, self._names, Labels(self._names, words).find)

    @property
    def has_windows(self) -> bool:
        return bool(self.windows)

    @property
    def _weights(self) -> Mapping[str, float]:
        """Empty until `adjusted` has seen the train split, if they follow from it."""
        return self.class_weights if isinstance(self.class_weights, dict) else {}

    def fitted(self, reader: SplitReader) -> Self:
        labels = self.labels or list(survey(reader, self.earlier_labels).labels.names)
        if reader.labelled:  # A model from elsewhere may have a name twice, and can still predict.
            refuse_repeats(labels)
        return self.but(
            labels=labels,
            pairs=has_pairs(reader) if self.pairs is None else self.pairs,
            class_weights=_by_class_name(self._weights, Labels(labels, self.aliases)) or self.class_weights,
        )

    def adjusted(self, setup: TrainingSetup, start: StoredModel | None, *, has_labels: bool) -> TrainingSetup:
        """Only the loss's own task has the balanced weights. The config keeps the word, for other data."""
        from bertlab.training.criterion import Criterion

        if self.class_weights != "balanced" or not has_labels:
            return setup
        weights = _balanced_weights(setup.train.rows.targets, self._names)
        return replace(setup, criterion=Criterion(self.but(class_weights=weights)))

    def export_data(self, stored: StoredModel) -> dict[str, Any]:
        if self.windows:
            log.warning(
                "This model reads long texts in windows, and the graph scores one window. The server must "
                "cut the windows and average their logits, as docs/classification.md shows."
            )
        return super().export_data(stored)

    def read(self, reader: SplitReader) -> Iterator[TextExample]:
        return read_texts(reader, self._spellings, pairs=self.has_pairs)

    def targets_of(self, labels: Sequence[str | None]) -> Sequence[int]:
        numbers = {name: number for number, name in enumerate(self._names)}
        return [numbers.get(label or "", 0) for label in labels]

    def row_weights(self, targets: np.ndarray) -> np.ndarray:
        weights = (
            _balanced_weights(targets, self._names) if self.class_weights == "balanced" else self._weights
        )
        return np.array([weights.get(name, 1.0) for name in self._names])[targets]

    def groups(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {name: targets == number for number, name in enumerate(self._names)}

    def tokenize(self, texts: Sequence[str], encoder: InputEncoder) -> list[list[int]]:
        return encoder.tokenize_starts(texts, MOST_TOKENS if self.windows else None)

    def inputs_for(
        self, first: list[int], second: list[int] | None, encoder: InputEncoder
    ) -> tuple[Tokens, bool]:
        if self.windows:
            return windowed(first, second, encoder, self.cached)
        return super().inputs_for(first, second, encoder)

    def cached_parts(self, tokens: list[int], encoder: InputEncoder) -> list[list[int]]:
        if self.windows:
            return windows_over(tokens, getattr(encoder.budgets, self.cached))
        return super().cached_parts(tokens, encoder)

    def distributions(self, logits: Tensor, batch: Batch) -> Tensor:
        return mean_over_windows(logits, batch)

    def row_output(self, logits: np.ndarray) -> np.ndarray:
        return logits[0] if len(logits) == 1 else logits.mean(0)

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """The divisor stays the number of rows. That of the weights would undo them in a lopsided update."""
        from torch.nn.functional import cross_entropy

        if not self._weights:
            return super().losses(logits, batch)
        weights = np.array([self._weights.get(name, 1) for name in self._names], np.float32)
        on_device = to_device(weights, logits.device).to(logits.dtype)
        loss = cross_entropy(self.distributions(logits, batch), batch.targets, on_device, reduction="sum")
        return {"label": loss}

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        calibration = self.calibration or Calibration()
        return {
            "id": example.record["id"],
            "prediction": self._names[outputs[0].argmax()],
            "confidence": calibration.confidence(outputs[0], calibration.log_weights(self._names)),
            "scores": self._probabilities(outputs[0]),
        }

    def _probabilities(self, logits: np.ndarray) -> dict[str, float]:
        return self._by_name(np.exp(log_softmax(logits)))

    def ranking_key(self, label: str | None) -> RankingKey:
        """Only between true and false, or 1 and 0, is it plain which class is the wanted one."""
        is_binary = set(map(label_key, self._names)) == {"0", "1"}
        return super().ranking_key("true" if label is None and is_binary else label)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        lines: list[dict[str, Any]] = []
        losses = []
        targets: list[int | None] = []
        for example, (logits,) in with_outputs(rows, outputs):
            line = {
                "id": example.record["id"],
                "prediction": self._names[logits.argmax()],
                "confidence": None,
            }
            # As a dict, the scores take twenty times the room of their logits, so they wait to be written.
            lines.append(line | label_and_texts(example) | {"scores": partial(self._probabilities, logits)})
            target = example.rows[0]["target"]
            targets.append(target if example.record["label"] == self._names[target] else None)
            if targets[-1] is not None:
                losses.append(-log_softmax(logits)[targets[-1]])
        advice = "" if self.class_weights else "task.class_weights=balanced, "
        scores = score_classes(lines, self._names, split, advice)
        if losses:
            scores.metrics = {name: scores.metrics[name] for name in self.metrics}
            scores.metrics["loss"] = defined(fmean(losses))
        scores.warnings[:0] = collapse_warnings(lines, split)
        scores.files = self.submission_files(split, [line["prediction"] for line in lines])
        self._add_confidence(scores, rows, outputs, targets)
        return scores

    def _add_confidence(
        self, scores: Scores, rows: Features, outputs: Sequence[np.ndarray], targets: Sequence[int | None]
    ) -> None:
        """No row's confidence comes from a fit that has seen its label."""
        stored, everyone = self.calibration, np.arange(len(targets))
        fit = TemperatureFit(outputs, targets, self._names, stored.class_weights if stored else self._weights)
        has_labels = any(target is not None for target in targets)
        if stored is None:
            scores.calibration = fit.on(everyone)
            if has_labels:
                scores.calibration = scores.calibration.marked_as_fitted_on(rows)
        if has_labels and (stored is None or stored.has_seen(rows)):
            parts = cross_fitted(fit.on, len(targets))
        else:
            parts = [(everyone, stored or scores.calibration)]
        for indices, calibration in parts:
            for index in indices:
                scores.predictions[index]["confidence"] = calibration.confidence(
                    outputs[index], fit.log_weights
                )


def _balanced_weights(targets: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """Each class that occurs weighs the same in all, and an example weighs 1 on average."""
    counts = np.bincount(targets, minlength=len(names))
    per_class = len(targets) / np.count_nonzero(counts)
    return {name: float(per_class / count) for name, count in zip(names, counts, strict=True) if count}


def _by_class_name(weights: Mapping[str, float], labels: Labels) -> dict[str, float]:
    """The user may spell a class in any way that a data file may."""
    named: dict[str, float] = {}
    for spelling, weight in weights.items():
        if (name := labels.find(spelling)) is None:
            advice = did_you_mean(spelling, labels.names)
            raise UserError(f"task.class_weights names {spelling!r}, which is no class. {advice}")
        if name in named:
            raise UserError(f"task.class_weights names the class {name!r} more than once.")
        named[name] = weight
    return named
