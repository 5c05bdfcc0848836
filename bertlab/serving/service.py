"""What the served model can do, whichever route asks for it."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Histogram
from starlette.concurrency import run_in_threadpool

from bertlab.data.features import Encoded, Row
from bertlab.errors import UserError
from bertlab.inference.embedder import VectorTask
from bertlab.inference.pipeline import Codec, Pipeline, by_example
from bertlab.inference.predictor import Predictor, with_own_ids, with_usual_keys
from bertlab.serving.batching import Batcher
from bertlab.tasks.calibration import sigmoid

T = TypeVar("T")

_FEW_ROWS, _FEW_CHARACTERS = 4, 1000
_TOKENS_PER_CORE = 1024  # In a pass. A CPU gains nothing from more, and other requests would wait for it.
_ROUTES = {
    "vectors": "/embed or /v1/embeddings",
    "classes": "/predict",
    "scores": "/rerank or /predict",
    "entities": "/ or /predictions",
    "answers": "/ or /predictions",
}


class Refusal(Exception):
    """A request that gets this HTTP status in place of an answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Result(NamedTuple):
    prediction: Any  # As from `predict`, or an `Embedding`.
    output: Any  # The logits of its first row.
    tokens: int


class Service:
    def __init__(self, pipeline: Pipeline[Any], name: str, max_inputs: int) -> None:
        self.pipeline, self.name, self.max_inputs = pipeline, name, max_inputs
        self.kind, self.max_length = pipeline.task.output, pipeline.encoder.max_length
        self.metrics, batch_size = CollectorRegistry(), pipeline.runner.batch_size
        sizes = [2**power for power in range(batch_size.bit_length())]
        self._batch_rows = Histogram(
            "bertlab_batch_rows", "Rows in a pass", registry=self.metrics, buckets=sizes
        )
        if pipeline.runner.precision.device.type == "cpu":
            self.batcher = Batcher(self._compute, batch_size, torch.get_num_threads(), _TOKENS_PER_CORE)
        else:
            self.batcher = Batcher(self._compute, batch_size)
        pipeline.queue = lambda rows: self.batcher.submit(rows).result()

    @property
    def model(self) -> Predictor:
        if not isinstance(self.pipeline, Predictor):
            raise self._wrong_kind()
        return self.pipeline

    def require(self, *kinds: str) -> None:
        if self.kind not in kinds:
            raise self._wrong_kind()

    async def run(
        self, inputs: Sequence[Any], task: Codec | None = None, *, truncate: bool = True
    ) -> list[Result]:
        """The inputs are those of the Python API. They are tokenized apart, so an error stays here."""
        self._check_count(len(inputs))
        task = task or self.pipeline.task.for_inputs(inputs)
        is_small = len(inputs) <= _FEW_ROWS and len(str(inputs)) <= _FEW_CHARACTERS
        encoded = await _computed(partial(self._encode, task, inputs, truncate), is_small)
        outputs = await asyncio.wrap_future(self.batcher.submit([row for one in encoded for row in one.rows]))
        return await _computed(partial(_decode, task, encoded, outputs), len(outputs) <= _FEW_ROWS)

    async def predictions(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        task = self.model.task.for_inputs(inputs)
        inputs = with_usual_keys(inputs, task)
        return with_own_ids(inputs, (result.prediction for result in await self.run(inputs, task)))

    async def vectors(
        self,
        texts: Sequence[str],
        dimensions: int | None = None,
        *,
        normalize: bool = True,
        truncate: bool = True,
        prompt_name: str | None = None,
    ) -> tuple[np.ndarray, int]:
        """[texts, dimensions], and how many tokens were read."""
        self.require("vectors")
        task: VectorTask = self.pipeline.task.with_prompt(prompt_name)
        if dimensions and dimensions > (width := task.head.width):
            raise UserError(f"dimensions={dimensions}, but this model's vectors have {width}.")
        results = await self.run(texts, task, truncate=truncate)
        vectors = np.stack([result.prediction.vector[:dimensions] for result in results])
        if normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors, sum(result.tokens for result in results)

    async def ranked(
        self, query: str, texts: Sequence[str], *, raw: bool = False, truncate: bool = True
    ) -> list[tuple[int, float]]:
        """Each text's number and score, best first. A classifier ranks by its class "true" or 1."""
        self.require("scores", "classes")
        model, query = self.model, query.strip()
        try:
            key = model.task.ranking_key(None)
        except UserError:
            raise Refusal(
                424, "This model's classes do not say which text is better. Use /predict."
            ) from None
        if raw and self.kind == "classes":
            raise UserError("raw_scores needs a model with one output, and this one has classes.")
        results = await self.run([model.pair_of(query, text) for text in texts], truncate=truncate)
        # By the logits, since a sigmoid rounds the best ones to the same number.
        keys = np.array([one.output[0] if self.kind == "scores" else key(one.prediction) for one in results])
        scores = keys if raw or self.kind == "classes" else sigmoid(keys)
        return [(int(index), float(scores[index])) for index in np.argsort(-keys, kind="stable")]

    async def answers(
        self, question: str, candidates: int, top_k: int, label: str | None
    ) -> list[dict[str, Any]]:
        if self.model.cache is None:
            raise Refusal(424, "This server has no passages. Start it with index=CACHE.")
        if candidates > self.max_inputs:
            raise Refusal(
                413, f"candidates={candidates} is over max_inputs={self.max_inputs}. Ask for fewer."
            )
        # It waits for the batcher, so it must not hold one of the few threads that tokenize.
        return await run_in_threadpool(
            self.model.ask, question.strip(), candidates=candidates, top_k=top_k, label=label
        )

    def _wrong_kind(self) -> Refusal:
        return Refusal(424, f"This model gives {self.kind}. Use {_ROUTES.get(self.kind, '/predictions')}.")

    def _check_count(self, count: int) -> None:
        if not count:
            raise Refusal(400, "The request has no inputs.")
        if count > self.max_inputs:
            raise Refusal(
                413, f"The request has {count:,} inputs, and max_inputs={self.max_inputs}. Split it."
            )

    def _encode(self, task: Codec, inputs: Sequence[Any], truncate: bool) -> list[Encoded]:
        examples = [task.example_from(given, number) for number, given in enumerate(inputs)]
        self._check_count(sum(map(task.input_count, examples)))
        encoded = task.encode(examples, self.pipeline.encoder)
        if not truncate and (cut := [number for number, one in enumerate(encoded) if one.truncated]):
            room = f"{self.max_length} tokens"
            if budgets := self.pipeline.encoder.budgets:
                room = f"{budgets.first} tokens for its first text and {budgets.second} for its second"
            raise Refusal(413, f"Input {cut[0]} does not fit {room}, and truncate is false.")
        return encoded

    def _compute(self, rows: Sequence[Row]) -> list[np.ndarray]:
        self._batch_rows.observe(len(rows))
        return self.pipeline.outputs(rows)


async def _computed(work: Callable[[], T], is_small: bool) -> T:
    """Handing small work to a thread costs more than doing it, and large work would stall other requests."""
    return work() if is_small else await asyncio.to_thread(work)


def _decode(task: Codec, encoded: Sequence[Encoded], outputs: Sequence[Any]) -> list[Result]:
    return [
        Result(task.decode(example, own), own[0], sum(len(row["input_ids"]) for row in example.rows))
        for example, own in zip(encoded, by_example(encoded, outputs), strict=True)
    ]
