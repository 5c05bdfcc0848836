"""What the served model can do, whichever route asks for it."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from prometheus_client import CollectorRegistry, Histogram

from bertlab.data.batch import PackedBatch
from bertlab.data.features import Encoded, Row
from bertlab.errors import UserError
from bertlab.inference.embedder import Embedder
from bertlab.inference.inputs import with_own_id, with_usual_keys
from bertlab.inference.loaded import LoadedModel
from bertlab.serving.batching import Batcher
from bertlab.serving.refusals import Refusal
from bertlab.tasks import Span, Tag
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
    "other predictions": "/predictions",
}


class ServedEmbedder(Embedder):
    """An embedder in the three steps of a `LoadedModel`."""

    @property
    def device(self) -> torch.device:
        return self._precision.device

    def encode(self, inputs: Sequence[Any]) -> list[Encoded]:
        return [Encoded({}, [row._asdict()], is_cut) for row, is_cut in self._rows(inputs)]

    def outputs(self, rows: Sequence[Row]) -> list[np.ndarray]:
        return list(self._compute(PackedBatch.of(rows), tokens=False)[0])

    def decode(self, examples: Sequence[Encoded], outputs: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
        return ({} for _ in examples)


Model = LoadedModel | ServedEmbedder


class Result(NamedTuple):
    prediction: dict[str, Any]  # As from `predict`.
    output: np.ndarray  # Of its first row: the logits, or the vector.
    tokens: int


class Service:
    def __init__(self, model: Model, name: str, batch_size: int, max_inputs: int) -> None:
        self.name, self.max_inputs, self._model = name, max_inputs, model
        self.kind = _kind_of(model)
        self.max_length = model.encoder.max_length if isinstance(model, LoadedModel) else model.max_length
        self.metrics = CollectorRegistry()
        sizes = [2**power for power in range(batch_size.bit_length())]
        self._batch_rows = Histogram(
            "bertlab_batch_rows", "Rows in a pass", registry=self.metrics, buckets=sizes
        )
        if model.device.type == "cpu":
            self.batcher = Batcher(self._compute, batch_size, torch.get_num_threads(), _TOKENS_PER_CORE)
        else:
            self.batcher = Batcher(self._compute, batch_size)

    @property
    def model(self) -> LoadedModel:
        if not isinstance(self._model, LoadedModel):
            raise self._wrong_kind()
        return self._model

    @property
    def _room(self) -> str:
        if isinstance(self._model, LoadedModel) and (budgets := self._model.encoder.budgets):
            return f"{budgets.first} tokens for its first text and {budgets.second} for its second"
        return f"{self.max_length} tokens"

    def require(self, *kinds: str) -> None:
        if self.kind not in kinds:
            raise self._wrong_kind()

    def _wrong_kind(self) -> Refusal:
        return Refusal(424, f"This model gives {self.kind}. Use {_ROUTES[self.kind]}.")

    async def run(self, inputs: Sequence[Any], *, truncate: bool = True) -> list[Result]:
        """The inputs are those of the Python API. They are tokenized apart, so an error stays here."""
        self._check_count(len(inputs))
        model = self._model.for_inputs(inputs) if isinstance(self._model, LoadedModel) else self._model
        is_small = len(inputs) <= _FEW_ROWS and len(str(inputs)) <= _FEW_CHARACTERS
        encoded = await _computed(partial(self._encode, model, inputs), is_small)
        for number in (number for number, one in enumerate(encoded) if one.truncated and not truncate):
            raise Refusal(413, f"Input {number} does not fit {self._room}, and truncate is false.")
        outputs = await asyncio.wrap_future(self.batcher.submit([row for one in encoded for row in one.rows]))
        return await _computed(partial(_decode, model, encoded, outputs), len(outputs) <= _FEW_ROWS)

    async def predictions(self, inputs: Sequence[Any]) -> list[dict[str, Any]]:
        task = self.model.task
        inputs = [
            with_usual_keys(one, number, task.columns, task.input_keys) for number, one in enumerate(inputs)
        ]
        return list(map(with_own_id, inputs, (result.prediction for result in await self.run(inputs))))

    async def vectors(
        self,
        texts: Sequence[str],
        dimensions: int | None = None,
        *,
        normalize: bool = True,
        truncate: bool = True,
    ) -> tuple[np.ndarray, int]:
        """[texts, dimensions], and how many tokens were read."""
        self.require("vectors")
        assert isinstance(self._model, ServedEmbedder)
        if dimensions and dimensions > self._model.width:
            raise UserError(f"dimensions={dimensions}, but this model's vectors have {self._model.width}.")
        results = await self.run(texts, truncate=truncate)
        vectors = np.stack([result.output[:dimensions] for result in results])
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
            merit = model.merit(None)
        except UserError:
            raise Refusal(
                424, "This model's classes do not say which text is better. Use /predict."
            ) from None
        if raw and self.kind == "classes":
            raise UserError("raw_scores needs a model with one output, and this one has classes.")
        results = await self.run([model.pair_of(query, text) for text in texts], truncate=truncate)
        # By the logits, since a sigmoid rounds the best ones to the same number.
        merits = np.array(
            [one.output[0] if self.kind == "scores" else merit(one.prediction) for one in results]
        )
        scores = merits if raw or self.kind == "classes" else sigmoid(merits)
        return [(int(index), float(scores[index])) for index in np.argsort(-merits, kind="stable")]

    async def answers(self, question: str, candidates: int, label: str | None) -> list[dict[str, Any]]:
        """From the cache's passages that BM25 finds best, as from `ask`."""
        model = self.model
        if model.cache is None:
            raise Refusal(424, "This server has no passages. Start it with index=CACHE.")
        if candidates > self.max_inputs:
            raise Refusal(
                413, f"candidates={candidates} is over max_inputs={self.max_inputs}. Ask for fewer."
            )
        merit, question = model.merit(label), question.strip()
        passages = await asyncio.to_thread(model.candidates_for, question, candidates)
        results = await self.run([model.pair_of(question, text) for _, text in passages]) if passages else []
        answers = (
            one.prediction | {"id": own, "passage": text}
            for one, (own, text) in zip(results, passages, strict=True)
        )
        return sorted(answers, key=merit, reverse=True)

    def _check_count(self, count: int) -> None:
        if not count:
            raise Refusal(400, "The request has no inputs.")
        if count > self.max_inputs:
            raise Refusal(
                413, f"The request has {count:,} inputs, and max_inputs={self.max_inputs}. Split it."
            )

    def _encode(self, model: Model, inputs: Sequence[Any]) -> list[Encoded]:
        if isinstance(model, ServedEmbedder):
            return model.encode(inputs)
        task = model.task
        examples = [task.example_from(given, number) for number, given in enumerate(inputs)]
        self._check_count(sum(map(task.input_count, examples)))
        return task.encode(examples, model.encoder)

    def _compute(self, rows: Sequence[Row]) -> list[np.ndarray]:
        self._batch_rows.observe(len(rows))
        return self._model.outputs(rows)


async def _computed(work: Callable[[], T], is_small: bool) -> T:
    """Handing small work to a thread costs more than doing it, and large work would stall other requests."""
    return work() if is_small else await asyncio.to_thread(work)


def _decode(model: Model, encoded: Sequence[Encoded], outputs: Sequence[np.ndarray]) -> list[Result]:
    results, first = [], 0
    for example, prediction in zip(encoded, model.decode(encoded, outputs), strict=True):
        results.append(Result(prediction, outputs[first], sum(len(row["input_ids"]) for row in example.rows)))
        first += len(example.rows)
    return results


def _kind_of(model: Model) -> str:
    if isinstance(model, ServedEmbedder):
        return "vectors"
    task = model.task
    if isinstance(task, Tag | Span):
        return "entities" if isinstance(task, Tag) else "answers"
    if task.head_kind != "sequence" or task.head.module is not None:
        return "other predictions"
    return "classes" if task.head.labels else "scores"
