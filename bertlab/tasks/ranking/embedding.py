"""Embeddings: each text becomes one vector by itself, and the cosine of two vectors scores their pair."""

import logging
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertlab.data.batch import Batch, positions_in, to_device
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.sampler import Drawable
from bertlab.data.texts import are_lone_texts, has_scored_pairs, read_texts
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.models.heads import Head
from bertlab.models.io.load import pooler_of
from bertlab.models.io.stored import StoredModel
from bertlab.models.pooling import Pooling
from bertlab.runs.scores import excerpt
from bertlab.tasks.base import EXCLUDED, OutputKind, TextTask, split_by, with_outputs
from bertlab.tasks.metrics import correlations, defined
from bertlab.tasks.ranking.reader import Candidate, RankExample
from bertlab.tasks.ranking.sampler import CandidateLists
from bertlab.tasks.ranking.task import Rank, list_means
from bertlab.training.criterion import Objective, Scores
from bertlab.training.setup import TrainingSetup

log = logging.getLogger(__name__)

_SCORE_STEPS = 10**6  # Targets are whole numbers, and only the order of the scores counts.


class Embedding(Rank):
    """From queries and their passages. A stored row is one text, and a training row a query with its list."""

    head_kind = "embedding"
    row_columns = {**Rank.row_columns, "token_targets": pa.list_(pa.int64())}  # For each sequence, a hash.
    row_name = "texts"
    compares_rows = True

    max_length: PositiveInt = 256
    loss: Literal["listwise"] = "listwise"
    candidates: PositiveInt = 20
    negatives: NonNegativeInt = 1
    pooling: Pooling | None = None  # None: the starting model's own, or else the mean.
    scale: PositiveFloat = 20.0  # Of the cosines, in the loss.

    @property
    def has_pairs(self) -> bool:
        """No input has two texts, so there is nothing to separate."""
        return False

    @property
    def head(self) -> Head:
        return Head(self.head_kind, self.name, pooling=self.pooling)

    @property
    def output(self) -> OutputKind:
        return "vectors"

    def fitted(self, reader: SplitReader) -> Any:
        kind = Similarity if not reader.source.beside and has_scored_pairs(reader) else Embedding
        return kind.model_construct(**dict(self)) if type(self) in (Embedding, Similarity) else self

    def adjusted(self, setup: TrainingSetup, start: StoredModel | None, *, has_labels: bool) -> TrainingSetup:
        """Nothing reads the pooler, but transformers would warn of a model that lacks it."""
        return replace(setup, kept_weights=pooler_of(start)) if start else setup

    def example_from(self, given: Any, number: int) -> RankExample:
        if isinstance(given, str):
            raise UserError(f"Input {number} is one text, and predict compares two. For vectors, use embed.")
        return super().example_from(given, number)

    def read(self, reader: SplitReader) -> Iterator[RankExample]:
        if reader.labelled is False and not reader.source.beside and are_lone_texts(reader):
            raise UserError(
                f"{reader.source.description} has lone texts, and task={self.name} compares texts. For "
                "their vectors, use bertlab embed. To train on them as queries, give data.corpus=FILE."
            )
        return super().read(reader)

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        lists = CandidateLists(
            rows,
            1 + self.negatives,
            reads_grades=reads_labels,
            keeps_ungraded=not reads_labels,
            has_queries=True,
        )
        if not lists:
            raise UserError("No query of train has a relevant passage, so there is nothing to learn from.")
        return lists

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        """Each query picks its own first passage from all passages of the update."""
        places = positions_in(batch.sequences_per_row)
        queries, passages = (
            to_device(np.flatnonzero(one), logits.device) for one in (places == 0, places > 0)
        )
        rights = to_device(np.flatnonzero(places[places > 0] == 1), logits.device)  # Among the passages.
        query_texts, passage_texts = batch.targets[queries], batch.targets[passages]
        with torch.autocast(logits.device.type, enabled=False):
            scores = self.scale * logits[queries] @ logits[passages].T  # [queries, passages]
            # A passage is no negative if any row has it as right for this query, or if it is the query.
            same_query = (query_texts[:, None] == query_texts).float()
            is_right = same_query @ (passage_texts[rights, None] == passage_texts).float() > 0
        is_excluded = (is_right | (query_texts[:, None] == passage_texts)).scatter(1, rights[:, None], False)
        return {"label": cross_entropy(scores.masked_fill(is_excluded, EXCLUDED), rights, reduction="sum")}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        if logits.shape != teacher.shape:
            raise UserError(
                f"The student's vectors have {logits.shape[1]} numbers and the teacher's {teacher.shape[1]}. "
                "Give it the teacher's width, or learn from the teacher's states with distill.alpha=0."
            )
        return self.scale * list_means(1 - (logits * teacher).sum(1), batch.sequences_per_row).sum()

    def per_row(self, logits: Tensor, batch: Batch) -> Sequence[np.ndarray]:
        return split_by(logits, batch.sequences_per_row)

    def rows_for(
        self, example: RankExample, query: list[int], passages: Sequence[list[int]], encoder: InputEncoder
    ) -> tuple[list[dict[str, Any]], bool]:
        room, grades = encoder.room(pair=False), [np.nan, *(one.grade for one in example.passages)]
        rows = []
        for place, (tokens, grade) in enumerate(zip([query, *passages], grades, strict=True)):
            own = {"target": grade, "is_candidate": int(0 < place <= len(example.candidates))}
            checksum = zlib.crc32(np.array(tokens[:room], np.int32).tobytes())
            rows.append({**encoder.join(tokens[:room])._asdict(), **own, "token_targets": [checksum]})
        return rows, max(map(len, [query, *passages])) > room

    def scores_of(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        vectors = np.concatenate(outputs)
        return vectors[1:] @ vectors[0]

    def loss_of(self, scores: Tensor, grades: Tensor) -> float:
        return super().loss_of(self.scale * scores, grades)


class Similarity(Embedding):
    """From pairs with a score. `task=embedding` becomes this if its data is such. A row is both texts."""

    splits_by_passage = False

    @property
    def objective(self) -> Objective:
        return Objective("spearman", beside=["pearson"])

    def read(self, reader: SplitReader) -> Iterator[RankExample]:
        for pair in read_texts(reader, None, pairs=True):
            score: Any = pair.label
            second = Candidate(0, pair.text_pair or "", score or 0.0)
            yield RankExample(pair.id, pair.text, (second,), is_labelled=score is not None, is_pair=True)

    def encode(self, examples: Sequence[RankExample], encoder: InputEncoder) -> list[Encoded]:
        encoded = []
        for example, apart in zip(examples, super().encode(examples, encoder), strict=True):
            score = example.candidates[0].grade
            row: dict[str, Any] = {
                name: [x for one in apart.rows for x in one[name]] for name in Tokens._fields
            }
            row |= {
                "target": score,
                "is_candidate": 1,
                "token_targets": [round(score * _SCORE_STEPS)] * len(apart.rows),
            }
            shown = {"label": score} if example.is_labelled else {}
            shown_texts = {"text": excerpt(example.query), "text_pair": excerpt(example.candidates[0].text)}
            encoded.append(Encoded(apart.record | {"shown": shown | shown_texts}, [row], apart.truncated))
        return encoded

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        for key in ("metric", "candidates", "negatives"):
            if getattr(self, key) != type(self).model_fields[key].default:
                log.warning("task.%s has no effect on scored pairs, which are judged by spearman.", key)
        return rows

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        cosines = (logits[::2] * logits[1::2]).sum(1)
        return {"label": len(batch) * _cosent(self.scale * cosines, batch.targets[::2])}

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        return TextTask.agreement(self, own, taught)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        lines = [
            self.decode(one, vectors) | one.record["shown"] for one, vectors in with_outputs(rows, outputs)
        ]
        scores = Scores(lines)
        if labelled := [(line["prediction"], line["label"]) for line in lines if "label" in line]:
            cosines, labels = torch.tensor(labelled, dtype=torch.float64).T
            scores.metrics = correlations(["spearman", "pearson"], cosines, labels)
            scores.metrics["loss"] = defined(_cosent(self.scale * cosines, labels))
        return scores


def _cosent(scores: Tensor, labels: Tensor) -> Tensor:
    """CoSENT: log(1 + the sum of exp(b - a) over all scores a and b of which a has the higher label)."""
    labels, order = labels.sort()
    scores = scores[order]
    below = torch.cat([scores.new_full((1,), EXCLUDED), scores.logcumsumexp(0)])[
        torch.searchsorted(labels, labels)
    ]
    return torch.cat([scores.new_zeros(1), below - scores]).logsumexp(0)
