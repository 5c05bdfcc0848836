"""Embeddings: each text becomes one vector by itself, and the similarity of two vectors scores their pair."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bertlab.config.settings import ModelSettings
from bertlab.data.batch import Batch, positions_in, to_device
from bertlab.data.features import Encoded, Features
from bertlab.data.reader import SplitReader
from bertlab.data.sampler import Drawable
from bertlab.data.texts import are_lone_texts, has_scored_pairs, read_texts
from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel, VectorRecipe
from bertlab.interop.load import with_converted_weights
from bertlab.models.heads import Head
from bertlab.models.io.stored import StoredModel
from bertlab.models.kinds import Measure, Pooling
from bertlab.runs.scores import excerpt
from bertlab.tasks.base import EXCLUDED, OutputKind, TextTask, with_outputs
from bertlab.tasks.metrics import correlations, defined
from bertlab.tasks.ranking.reader import Candidate, RankExample
from bertlab.tasks.ranking.sampler import CandidateLists
from bertlab.tasks.ranking.task import Rank, list_means
from bertlab.training.objective import Objective, Scores

if TYPE_CHECKING:
    from torch import Tensor, nn

    from bertlab.models.io.sentence_transformers import SentenceRecipe
    from bertlab.training.setup import TrainingSetup

_SCORE_STEPS = 10**6  # Targets are whole numbers, and only the order of the scores counts.
_QUERY_KEYS = ("metric", "candidates", "negatives")  # They do not apply to scored pairs.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # By the names that sentence-transformers looks for.
_IS_LONE = "is_lone"
_MOST_COMPARED = 1000  # Texts, each with each.


class _LoneText(RankExample):
    """A query without passages. Its prediction is its vector."""

    @property
    def passages(self) -> tuple[Candidate, ...]:
        return ()


class Embedding(Rank):
    """From queries and their passages. A stored row is one text, and a training row a query with its list."""

    head_kind = "embedding"
    row_columns = {**Rank.row_columns, "token_targets": list[np.int64]}  # For each sequence, a hash.
    row_name = "texts"
    compares_rows = True

    max_length: PositiveInt = 256
    loss: Literal["listwise"] = "listwise"
    candidates: PositiveInt = 20
    negatives: NonNegativeInt = 1
    pooling: Pooling | None = None  # Of the bare encoder. None: the model's own chain, or else the mean.
    scale: PositiveFloat = 20.0  # Of the cosines, in the loss.
    # These change the rows, so they are keys. None: the model's own, if it has any.
    prompts: dict[str, str] | None = None
    default_prompt: str | None = None  # The name of the one for scored pairs.
    lower_case: bool | None = None
    _chain: SentenceRecipe | None = None  # The model's own, once `for_model` has read it.
    _measure: Measure = "cosine"
    _predates_chains: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _migrate_node(cls, node: Any, validate: Any) -> Any:
        """A run of an earlier release, which took only the pooling of a chain, goes on as it began."""
        is_earlier = isinstance(node, Mapping) and "loss" in node and "prompts" not in node
        if is_earlier and issubclass(cls, Similarity):
            node = {key: value for key, value in node.items() if key not in _QUERY_KEYS}
        task = validate(node)
        task._predates_chains |= is_earlier
        return task

    @property
    def has_pairs(self) -> bool:
        """No input has two texts, so there is nothing to separate."""
        return False

    @property
    def head(self) -> Head:
        return Head(
            self.head_kind, self.name, pooling=self._chain.network_pooling if self._chain else self.pooling
        )

    @property
    def output(self) -> OutputKind:
        return "vectors"

    @property
    def _layers(self) -> nn.Sequential:
        from torch import nn

        return self._chain.head.layers if self._chain else nn.Sequential()

    @property
    def _is_normalized(self) -> bool:
        from bertlab.models.pooling import Normalize

        return self._measure == "cosine" or any(isinstance(one, Normalize) for one in self._layers)

    @property
    def _scale(self) -> float:
        """Vectors that are free to grow set their own scale."""
        return self.scale if self._is_normalized else 1.0

    @property
    def _query_and_passage_prompts(self) -> tuple[str, str]:
        prompts = self.prompts or {}
        return prompts.get("query", ""), next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), "")

    def starting_from(self, model: ModelSettings) -> Self:
        start = with_converted_weights(model).pretrained
        return self.for_model(StoredModel.open(start)) if start else self

    def for_model(self, stored: StoredModel, labels: Sequence[str] | None = None) -> Self:
        if isinstance(stored, ExportedModel):  # Its graph pools, and its tokenizer sees to the case.
            return self._with_prompts_of(stored.vector_recipe, stored)
        from bertlab.models.io.sentence_transformers import released_pooling, sentence_recipe

        if self._predates_chains and not self.pooling and not stored.recipe:
            return self.but(pooling=released_pooling(stored))
        if self.pooling or (chain := sentence_recipe(stored)) is None:
            return self
        task = self._with_prompts_of(chain, stored).but(lower_case=chain.needs_lower_casing or None)
        task._chain = chain
        return task

    def _with_prompts_of(self, chain: SentenceRecipe | VectorRecipe, stored: StoredModel) -> Self:
        """And with its measure of similarity."""
        own = {name: text for name, text in chain.prompts.items() if text} or None
        prompts = own if self.prompts is None else self.prompts
        if prompts and not chain.pools_prompt:
            raise UserError(
                f"{stored.location} has a pooling that leaves out the prompt, which task=embedding cannot "
                "apply. embed, serve and export can. To train or evaluate the model's bare encoder instead, "
                "add task=embedding task.pooling=mean (or first)."
            )
        default = self.default_prompt or chain.default_prompt
        task = self.but(prompts=prompts, default_prompt=default if default in (prompts or ()) else None)
        task._measure = chain.similarity
        return task

    def fitted(self, reader: SplitReader) -> Any:
        if type(self) not in (Embedding, Similarity):
            return self
        kind = Similarity if not reader.source.beside and has_scored_pairs(reader) else Embedding
        task = kind.model_construct(**dict(self))
        task._chain, task._measure = self._chain, self._measure
        return task

    def adjusted(self, setup: TrainingSetup, start: StoredModel | None, *, has_labels: bool) -> TrainingSetup:
        from bertlab.models.io.load import pooler_of
        from bertlab.models.pooling import Normalize, SentenceSettings, Truncate

        if self._chain and not all(isinstance(one, Normalize | Truncate) for one in self._layers):
            raise self._chain.refusal("a layer after its pooling", "training")
        width = next((one.width for one in self._layers if isinstance(one, Truncate)), None)
        SentenceSettings(
            self.prompts or {},
            self.default_prompt,
            self._measure,
            width,
            self._is_normalized,
            bool(self.lower_case),
        ).store_in(setup.network.model.config)
        # Nothing reads the pooler, but transformers would warn of a model that lacks it.
        return replace(setup, kept_weights=pooler_of(start)) if start else setup

    def example_from(self, given: Any, number: int) -> RankExample:
        if isinstance(given, str):
            raise UserError(f"Input {number} is one text, and predict compares two. For vectors, use embed.")
        return super().example_from(given, number)

    def read(self, reader: SplitReader) -> Iterator[RankExample]:
        if reader.labelled is False and not reader.source.beside and are_lone_texts(reader):
            return (_LoneText(one.id, one.text, ()) for one in read_texts(reader, None, pairs=False))
        return super().read(reader)

    def encode(self, examples: Sequence[RankExample], encoder: InputEncoder) -> list[Encoded]:
        encoded = super().encode(list(map(self._as_the_model_reads, examples)), encoder)
        return [
            one._replace(record=one.record | {"query": excerpt(example.query)} | _marks_of(example))
            for one, example in zip(encoded, examples, strict=True)
        ]

    def decode(self, example: Encoded, outputs: Sequence[np.ndarray]) -> dict[str, Any]:
        if _IS_LONE in example.record:
            return {"id": example.record["id"], "prediction": outputs[0][0].tolist()}
        return super().decode(example, outputs)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        if _are_lone(rows):
            return Scores([self.decode(*pair) for pair in with_outputs(rows, outputs)])
        return super().score(rows, outputs, split)

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        if own[0] and isinstance(own[0][0], float):
            return vector_agreement(np.array(own), np.array(taught))
        return super().agreement(own, taught)

    def training_rows(self, rows: Features, *, reads_labels: bool, is_taught: bool) -> Drawable:
        if _are_lone(rows):
            return rows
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
        import torch
        from torch.nn.functional import cross_entropy

        from bertlab.models.pooling import similarities

        places = positions_in(batch.sequences_per_row)
        if not places.any():  # Lone texts teach only through a teacher.
            return {"label": 0 * logits.sum()}
        queries, passages = (
            to_device(np.flatnonzero(one), logits.device) for one in (places == 0, places > 0)
        )
        rights = to_device(np.flatnonzero(places[places > 0] == 1), logits.device)  # Among the passages.
        query_texts, passage_texts = batch.targets[queries], batch.targets[passages]
        with torch.autocast(logits.device.type, enabled=False):
            vectors = self._vectors(logits)
            scores = self._scale * similarities(self._measure, vectors[queries], vectors[passages])
            # A passage is no negative if any row has it as right for this query, or if it is the query.
            same_query = (query_texts[:, None] == query_texts).float()
            is_right = same_query @ (passage_texts[rights, None] == passage_texts).float() > 0
        is_excluded = (is_right | (query_texts[:, None] == passage_texts)).scatter(1, rights[:, None], False)
        return {"label": cross_entropy(scores.masked_fill(is_excluded, EXCLUDED), rights, reduction="sum")}

    def imitation_loss(self, logits: Tensor, teacher: Tensor, batch: Batch, temperature: float) -> Tensor:
        """Half the squared distance, which for vectors of length 1 is one less their cosine."""
        logits, teacher = self._vectors(logits), self._vectors(teacher)
        if logits.shape != teacher.shape:
            raise UserError(
                f"The student's vectors have {logits.shape[1]} numbers and the teacher's {teacher.shape[1]}. "
                "Give it the teacher's width, or learn from the teacher's states with distill.alpha=0."
            )
        return self._scale * list_means((logits - teacher).square().sum(1) / 2, batch.sequences_per_row).sum()

    def per_row(self, logits: Tensor, batch: Batch) -> Sequence[np.ndarray]:
        return super().per_row(self._layers(logits.cpu()), batch)

    def row_output(self, logits: np.ndarray) -> np.ndarray:
        """After the model's own layers, which an export has in its graph."""
        lengths = np.linalg.norm(logits, axis=1, keepdims=True).clip(min=1e-12)
        return logits / lengths if self._measure == "cosine" else logits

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
        return similarities_to(vectors[0], vectors[1:], self._measure)

    def loss_of(self, scores: Tensor, grades: Tensor) -> float:
        return super().loss_of(self._scale * scores, grades)

    def _vectors(self, pooled: Tensor) -> Tensor:
        from torch.nn.functional import normalize

        vectors = self._layers(pooled)
        return normalize(vectors, dim=-1) if self._measure == "cosine" else vectors

    def _as_the_model_reads(self, example: RankExample) -> RankExample:
        if not (self.prompts or self.lower_case):
            return example
        query_prompt, prompt = self._query_and_passage_prompts
        cased = str.lower if self.lower_case else str
        candidates, missed = (
            tuple(replace(one, text=cased(prompt + one.text)) for one in some)
            for some in (example.candidates, example.missed)
        )
        return replace(
            example, query=cased(query_prompt + example.query), candidates=candidates, missed=missed
        )


class Similarity(Embedding):
    """From pairs with a score. `task=embedding` becomes this if its data is such. A row is both texts."""

    splits_by_passage = False

    @property
    def objective(self) -> Objective:
        return Objective("spearman", beside=["pearson"])

    @property
    def _query_and_passage_prompts(self) -> tuple[str, str]:
        """Neither text is the query."""
        prompt = (self.prompts or {}).get(self.default_prompt or "", "")
        return prompt, prompt

    def texts_of(self, example: RankExample) -> list[str]:
        """Only a whole pair counts as a repeat."""
        return [example.query, example.candidates[0].text]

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
        for key in _QUERY_KEYS:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise UserError(
                    f"task.{key} is for queries with passages, and these are scored pairs. Leave it out."
                )
        return rows

    def losses(self, logits: Tensor, batch: Batch) -> Mapping[str, Tensor]:
        import torch

        from bertlab.models.pooling import similarities

        with torch.autocast(logits.device.type, enabled=False):
            vectors = self._vectors(logits)[:, None]  # [texts, 1, width]
            scores = similarities(self._measure, vectors[::2], vectors[1::2]).flatten()
        return {"label": len(batch) * _cosent(self._scale * scores, batch.targets[::2])}

    def agreement(self, own: Sequence[Any], taught: Sequence[Any]) -> float | None:
        return TextTask.agreement(self, own, taught)

    def score(self, rows: Features, outputs: Sequence[np.ndarray], split: str) -> Scores:
        import torch

        lines = [
            self.decode(one, vectors) | one.record["shown"] for one, vectors in with_outputs(rows, outputs)
        ]
        scores = Scores(lines)
        if labelled := [(line["prediction"], line["label"]) for line in lines if "label" in line]:
            found, labels = torch.tensor(labelled, dtype=torch.float64).T
            scores.metrics = correlations(["spearman", "pearson"], found, labels)
            scores.metrics["loss"] = defined(_cosent(self._scale * found, labels))
        return scores


def _marks_of(example: RankExample) -> dict[str, bool]:
    return {_IS_LONE: True} if isinstance(example, _LoneText) else {}


def _are_lone(rows: Features) -> bool:
    return _IS_LONE in next(rows.examples()).record


def vector_agreement(own: np.ndarray, exact: np.ndarray) -> float:
    """The mean cosine with the `exact` vectors or, if lower, the correlation of the cosines between texts.

    The first alone would pass a model that gives every text its mean vector, to which all may lie close.
    """
    step = 1 + len(own) // _MOST_COMPARED
    own, exact = (
        one / np.linalg.norm(one, axis=1, keepdims=True).clip(min=1e-12)
        for one in (own[::step], exact[::step])
    )
    between = [(one @ one.T)[np.triu_indices(len(one), 1)] for one in (own, exact)]
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(
            np.minimum((own * exact).sum(1).mean(), np.corrcoef(between)[0, 1] if len(own) > 2 else 1)
        )


def similarities_to(vector: np.ndarray, others: np.ndarray, measure: Measure) -> np.ndarray:
    """[width] and [others, width] to [others]. For the cosine, the vectors must have length 1."""
    if measure in ("cosine", "dot"):
        return (others * vector).sum(1)
    return -np.linalg.norm(others - vector, 2 if measure == "euclidean" else 1, axis=1)


def _cosent(scores: Tensor, labels: Tensor) -> Tensor:
    """CoSENT: log(1 + the sum of exp(b - a) over all scores a and b of which a has the higher label)."""
    import torch

    labels, order = labels.sort()
    scores = scores[order]
    below = torch.cat([scores.new_full((1,), EXCLUDED), scores.logcumsumexp(0)])[
        torch.searchsorted(labels, labels)
    ]
    return torch.cat([scores.new_zeros(1), below - scores]).logsumexp(0)
