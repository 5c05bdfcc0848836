"""What the served model can do, whichever route asks for it."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from prometheus_client import CollectorRegistry, Histogram

from bertlab.data.features import Encoded, Row
from bertlab.errors import UserError
from bertlab.inference.embedder import VectorTask
from bertlab.inference.pipeline import Codec, Pipeline
from bertlab.inference.predictor import Predictor, as_answers, best_answers, with_own_ids, with_usual_keys
from bertlab.serving.drift import Drift
from bertlab.serving.encoders import CappedEncoder, LeftCuttingEncoder
from bertlab.serving.refusal import Refusal
from bertlab.serving.workers import Workers
from bertlab.tasks import Rank
from bertlab.tasks.calibration import sigmoid
from bertlab.tasks.tagging.tags import Scheme

Cut = Literal["right", "left"] | None  # Where an input that is too long loses tokens. None refuses it.
Decode = Callable[[Encoded, Sequence[Any]], Any]

_ROUTES = {
    "vectors": "/embed or /v1/embeddings",
    "classes": "/predict",
    "scores": "/rerank or /predict",
    "entities": "/ or /predictions",
    "answers": "/ or /predictions",
}


class Result(NamedTuple):
    prediction: Any  # As from `predict`, or an `Embedding`.
    logits: Any  # Of its first row, for classes and scores.
    tokens: int
    truncated: bool


class Service:
    def __init__(self, pipeline: Pipeline[Any], name: str, max_inputs: int, max_tokens: int) -> None:
        self.pipeline, self.name, self.max_inputs = pipeline, name, max_inputs
        self.kind, self.max_length = pipeline.task.output, pipeline.encoder.max_length
        self.encoder = CappedEncoder(pipeline.encoder, max_tokens)
        self._left_cutting = LeftCuttingEncoder(pipeline.encoder, max_tokens)
        self.metrics, batch_size = CollectorRegistry(), pipeline.runner.batch_size
        sizes = [2**power for power in range(batch_size.bit_length())]
        self._batch_rows = Histogram(
            "bertlab_batch_rows", "Rows in a pass", registry=self.metrics, buckets=sizes
        )
        self.workers = Workers(self._compute, pipeline.runner)
        self.labels = list(pipeline.task.head.labels) if isinstance(pipeline, Predictor) else []
        self.drift = Drift(Scheme(self.labels).types if self.kind == "entities" else self.labels)

    @property
    def model(self) -> Predictor:
        if not isinstance(self.pipeline, Predictor):
            raise self._wrong_kind()
        return self.pipeline

    @property
    def is_regression(self) -> bool:
        """Whether its one output is the answer itself, such as 4.2 stars, and not a logit of relevance."""
        model = self.model
        is_reranker = model.has_sigmoid or isinstance(model.task, Rank)
        return self.kind == "scores" and not is_reranker and model.stored.config.problem_type == "regression"

    def require(self, *kinds: str) -> None:
        if self.kind not in kinds:
            raise self._wrong_kind()

    def check_count(self, count: int) -> None:
        if not count:
            raise Refusal(400, "The request has no inputs.")
        if count > self.max_inputs:
            raise Refusal(
                413, f"The request has {count:,} inputs, and max_inputs={self.max_inputs}. Split it."
            )

    async def run(
        self, inputs: Sequence[Any], cut: Cut, task: Codec | None = None, decode: Decode | None = None
    ) -> list[Result]:
        """The inputs are those of the Python API. They are tokenized apart, so an error stays here."""
        self.check_count(len(inputs))
        task = task or self.pipeline.task.for_inputs(inputs)
        examples = _examples(inputs, task)
        self.check_count(sum(map(task.input_count, examples)))
        return await self._results(inputs, examples, cut, task, decode)

    async def predictions(self, inputs: Sequence[Any], cut: Cut) -> list[dict[str, Any]]:
        self.check_count(len(inputs))
        task = self.model.task.for_inputs(inputs)
        inputs = with_usual_keys(inputs, task)
        return with_own_ids(inputs, (result.prediction for result in await self.run(inputs, cut, task)))

    async def vectors(
        self,
        texts: Sequence[str],
        dimensions: int | None,
        *,
        cut: Cut,
        normalize: bool = True,
        prompt_name: str | None = None,
    ) -> tuple[np.ndarray, list[Result]]:
        """[texts, dimensions], and the results that they are from."""
        self.require("vectors")
        task: VectorTask = self.pipeline.task.with_prompt(prompt_name)
        if dimensions and dimensions > (width := task.width):
            raise UserError(f"dimensions={dimensions}, but this model's vectors have {width}.")
        if task.is_unit and not normalize:
            raise UserError("This export's graph gives vectors of length 1. Leave out normalize.")
        results = await self.run(texts, cut, task)
        vectors = np.stack([result.prediction.vector[:dimensions] for result in results])
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors, results

    async def ranked(
        self, query: str, documents: Sequence[Sequence[str]], cut: Cut, *, raw: bool = False
    ) -> tuple[list[tuple[int, float]], list[Result]]:
        """Each document's number and score, best first, and the result of its best part.

        A classifier ranks by its class "true" or 1.
        """
        self.require("scores", "classes")
        self.check_count(len(documents))
        model, query = self.model, query.strip()
        try:
            key = model.task.ranking_key(None)
        except UserError:
            raise Refusal(
                424, "This model's classes do not say which text is better. Use /predict."
            ) from None
        if raw and self.kind == "classes":
            raise UserError("raw_scores needs a model with one output, and this one has classes.")

        def merit(result: Result) -> float:  # The logit, since a sigmoid rounds the best ones to one number.
            return result.logits[0] if self.kind == "scores" else key(result.prediction)

        pairs = [model.pair_of(query, part) for parts in documents for part in parts]
        results = iter(await self._results(pairs, _examples(pairs, model.task), cut, model.task, None))
        best = [max((next(results) for _ in parts), key=merit) for parts in documents]
        merits = np.array(list(map(merit, best)))
        scores = merits if raw or self.kind == "classes" or self.is_regression else sigmoid(merits)
        return [(int(index), float(scores[index])) for index in np.argsort(-merits, kind="stable")], best

    async def answers(
        self, question: str, candidates: int, top_k: int, label: str | None
    ) -> list[dict[str, Any]]:
        model, question = self.model, question.strip()
        if model.cached_passages is None:
            raise Refusal(424, "This server has no passages. Start it with index=CACHE.")
        if candidates > self.max_inputs:
            raise Refusal(
                413, f"candidates={candidates} is over max_inputs={self.max_inputs}. Ask for fewer."
            )
        key = model.task.ranking_key(label)
        passages = await asyncio.to_thread(model.cached_passages.best, question, candidates)
        pairs = [model.pair_of(question, one.text) for one in passages]
        predictions = await self.predictions(pairs, "right") if pairs else []
        return best_answers(as_answers(passages, predictions), key, top_k)

    async def _results(
        self, inputs: Sequence[Any], examples: Sequence[Any], cut: Cut, task: Codec, decode: Decode | None
    ) -> list[Result]:
        def encode(part: slice) -> list[Encoded]:
            encoded = task.encode(examples[part], self._left_cutting if cut == "left" else self.encoder)
            for number, example in enumerate(encoded, part.start):
                if example.truncated and not cut:
                    raise self._too_long(number)
            return encoded

        def result_of(example: Encoded, outputs: Sequence[Any]) -> Result:
            prediction = self.pipeline.decode(task, example, outputs)
            tokens = sum(len(row["input_ids"]) for row in example.rows)
            self.drift.count(prediction, tokens, truncated=example.truncated)
            logits = outputs[0][: len(self.labels) or 1] if self.kind in ("classes", "scores") else None
            return Result(
                decode(example, outputs) if decode else prediction, logits, tokens, example.truncated
            )

        return await self.workers.run(inputs, encode, result_of)

    def _wrong_kind(self) -> Refusal:
        return Refusal(424, f"This model gives {self.kind}. Use {_ROUTES.get(self.kind, '/predictions')}.")

    def _too_long(self, number: int) -> Refusal:
        room = f"{self.max_length} tokens"
        if budgets := self.encoder.budgets:
            room = f"{budgets.first} tokens for its first text and {budgets.second} for its second"
        return Refusal(413, f'Input {number} does not fit {room}. Shorten it, or send "truncate": true.')

    def _compute(self, rows: Sequence[Row]) -> list[np.ndarray]:
        self._batch_rows.observe(len(rows))
        return self.pipeline.outputs(rows)


def _examples(inputs: Sequence[Any], task: Codec) -> list[Any]:
    return [task.example_from(given, number) for number, given in enumerate(inputs)]
