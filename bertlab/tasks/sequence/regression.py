"""One score for a text or a pair of texts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field

from bertlab.data.batch import Batch
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.texts import TextExample, has_pairs, read_texts
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import RankingKey, TextTask, with_outputs, without_label
from bertlab.tasks.calibration import sigmoid
from bertlab.tasks.metrics import correlations, defined
from bertlab.tasks.ranking.judgements import lists_candidates
from bertlab.tasks.ranking.task import Rank
from bertlab.tasks.sequence.base import SequenceTask, label_and_texts
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor


class Regression(SequenceTask):
    row_columns = {"target": np.float32}
    has_classes = False

    metrics: list[Literal["pearson", "spearman", "loss"]] = Field(
        default=["pearson", "spearman"], min_length=1
    )
    submission_range: tuple[float, float] | None = None  # What the benchmark's server accepts.
    sigmoid: bool | None = None  # Whether the score is the sigmoid of the logit. None: as the model has it.
    _may_rerank: bool = False  # A model from elsewhere with one output does not say what it is for.

    @classmethod
    def or_reranking(cls, max_length: int) -> Self:
        """It becomes a `Rank` on inputs that have a query with its candidates."""
        task = cls(name="regress", max_length=max_length)
        task._may_rerank = True
        return task

    @property
    def objective(self) -> Objective:
        return Objective(self.metrics[0], maximize=self.metrics[0] != "loss", beside=self.metrics)

    def for_inputs(self, inputs: Sequence[Any]) -> TextTask:
        is_ranking = self._may_rerank and any(map(_is_for_ranking, inputs))
        return Rank(name="rank", columns=self.columns) if is_ranking else self

    def fitted(self, reader: SplitReader) -> Any:
        if self._may_rerank and reader.labelled is False and lists_candidates(reader):
            return Rank(name="rank", columns=self.columns)
        return self.but(pairs=has_pairs(reader) if self.pairs is None else self.pairs)

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        return self.but(sigmoid=True) if self.sigmoid is None and stored.has_sigmoid else self

    def read(self, reader: SplitReader) -> Iterator[TextExample]:
        return read_texts(reader, None, pairs=self.has_pairs)

    def targets_of(self, labels: Sequence[float | None]) -> Sequence[float]:
        return [float(label or 0) for label in labels]

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        from torch.nn.functional import mse_loss

        scores = logits[:, 0].sigmoid() if self.sigmoid else logits[:, 0]
        return {"label": mse_loss(scores, batch.targets.to(logits.dtype), reduction="sum")}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        from torch.nn.functional import mse_loss

        return mse_loss(logits, teacher, reduction="sum")

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        score = sigmoid(outputs[0]) if self.sigmoid else outputs[0]
        return {"id": example.record["id"], "prediction": float(score[0])}

    def ranking_key(self, label: str | None) -> RankingKey:
        return without_label(itemgetter("prediction"), label)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        predictions = [
            self.decode(example, logits) | label_and_texts(example)
            for example, logits in with_outputs(rows, outputs)
        ]
        limits = self.submission_range or (-np.inf, np.inf)
        values = np.clip([one["prediction"] for one in predictions], *limits)
        scores = Scores(predictions, files=self.submission_files(split, [f"{value:.3f}" for value in values]))
        if labelled := [(one["prediction"], one["label"]) for one in predictions if "label" in one]:
            predicted, true = np.array(labelled, np.float64).T
            scores.metrics = correlations(self.metrics, predicted, true)
            scores.metrics["loss"] = defined(np.square(predicted - true).mean())
        return scores


def _is_for_ranking(given: Any) -> bool:
    match given:
        case [str(), list() | tuple() | Mapping()] | {"candidates": _} | {"query": _, "passage": _}:
            return True
    return False
