"""The routes of text-embeddings-inference, and the one that huggingface_hub's InferenceClient posts to."""

from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from bertlab.errors import UserError
from bertlab.serving.dialect import Body, Dialect, Json, Served, Texts
from bertlab.serving.service import Result, Service
from bertlab.tasks.calibration import log_softmax, sigmoid

router = Dialect("text-embeddings-inference and huggingface_hub")

Function = Literal["sigmoid", "softmax", "none"]


class _Truncating(Body):
    truncate: bool | None = None  # False refuses an input that is too long.
    truncation_direction: Literal["right", "Right"] = "right"

    @property
    def may_cut(self) -> bool:
        return self.truncate is not False


class _Embedding(_Truncating):
    normalize: bool = True
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None


class Embed(_Embedding):
    inputs: Texts


class Predict(_Truncating):
    inputs: str | list[str] | list[list[str]]
    raw_scores: bool = False


class Rerank(_Truncating):
    query: str
    texts: list[str]
    raw_scores: bool = False
    return_text: bool = False


class Parameters(Body):
    top_k: PositiveInt | None = None
    function_to_apply: Function | None = None
    aggregation_strategy: Literal["first", "simple"] | None = None


class Pipeline(_Embedding):
    inputs: str | dict[str, Any] | list[str | dict[str, Any]]
    parameters: Parameters = Parameters()


# For each kind of model that the route / serves, the options that apply.
_OPTIONS = {
    "vectors": {"normalize", "dimensions", "prompt_name"},
    "classes": {"top_k", "function_to_apply"},
    "scores": {"top_k", "function_to_apply"},
    "entities": {"aggregation_strategy"},
    "answers": set(),
}


@router.post("/embed")
async def embed(body: Embed, service: Served) -> Json:
    """A list of vectors, one for each text."""
    return Json((await _vectors(service, body.inputs, body)).tolist())


@router.post("/predict")
async def predict(body: Predict, service: Served) -> Json:
    """Each label with its score, best first. `["a", "b"]` is one pair, and `[["a"], ["b"]]` is a batch."""
    service.require("classes", "scores")
    given = body.inputs
    is_batch = isinstance(given, list) and not any(isinstance(one, str) for one in given)
    if isinstance(given, list) and not is_batch and len(given) > 2:
        raise UserError('A list of texts is one pair. Write a batch as [["a"], ["b"], ["c"]].')
    results = await service.run(given if is_batch else [given], truncate=body.may_cut)
    labels = [_labels(service, result, "none" if body.raw_scores else None) for result in results]
    return Json(labels if is_batch else labels[0])


@router.post("/rerank")
async def rerank(body: Rerank, service: Served) -> Json:
    """Each text's index with its score, best first."""
    ranked = await service.ranked(body.query, body.texts, raw=body.raw_scores, truncate=body.may_cut)
    return Json(
        [
            {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
            for index, score in ranked
        ]
    )


@router.post("/")
async def pipeline(body: Pipeline, service: Served) -> Json:
    """The answer of the transformers pipeline for this kind of model."""
    service.require(*_OPTIONS)
    given = set(body.parameters.model_dump(exclude_none=True))
    given |= body.model_dump(include=_OPTIONS["vectors"], exclude_unset=True, exclude_none=True).keys()
    if service.kind == "answers" and body.parameters.top_k == 1:
        given.remove("top_k")
    for name in sorted(given - _OPTIONS[service.kind]):
        raise UserError(f"{name} does not apply to a model that gives {service.kind}. Leave it out.")
    if service.kind == "vectors":
        return Json((await _vectors_or_similarities(service, body)).tolist())
    results = await service.run(
        body.inputs if isinstance(body.inputs, list) else [body.inputs], truncate=body.may_cut
    )
    if service.kind in ("classes", "scores"):
        options = body.parameters
        return Json([_labels(service, one, options.function_to_apply)[: options.top_k] for one in results])
    answers = [(_entities if service.kind == "entities" else _span)(one.prediction) for one in results]
    return Json(answers if isinstance(body.inputs, list) else answers[0])


async def _vectors(service: Service, texts: Any, options: _Embedding) -> np.ndarray:
    texts = texts if isinstance(texts, list) else [texts]
    vectors, _ = await service.vectors(
        texts,
        options.dimensions,
        normalize=options.normalize,
        truncate=options.may_cut,
        prompt_name=options.prompt_name,
    )
    return vectors


async def _vectors_or_similarities(service: Service, body: Pipeline) -> np.ndarray:
    match body.inputs:
        case {"source_sentence": str(source), "sentences": list(others)}:
            recipe = service.pipeline.task.recipe
            if (similarity := recipe.similarity if recipe else "cosine") not in ("cosine", "dot"):
                raise UserError(f"This model compares vectors by the similarity {similarity}. Use /embed.")
            if "normalize" not in body.model_fields_set:
                body = body.model_copy(update={"normalize": similarity == "cosine"})
            vectors = await _vectors(service, [source, *others], body)
            return vectors[1:] @ vectors[0]
    return await _vectors(service, body.inputs, body)


def _labels(service: Service, result: Result, function: Function | None) -> list[dict[str, Any]]:
    if service.kind == "scores" and isinstance(result.prediction["prediction"], list):
        raise UserError("This route scores one pair at a time. To rank several passages, use /rerank.")
    head, logits = service.model.task.head, result.output.astype(np.float64)
    match function or ("softmax" if head.labels and not head.multi_label else "sigmoid"):
        case "softmax":
            scores = np.exp(log_softmax(logits))
        case "sigmoid":
            scores = sigmoid(logits)
        case _:
            scores = logits
    names = head.labels or service.model.stored.labels
    return [{"label": names[n], "score": float(scores[n])} for n in np.argsort(-logits, kind="stable")]


def _entities(prediction: dict[str, Any]) -> Any:
    return [
        {
            "entity_group": one["type"],
            "word": one["text"],
            **{key: one[key] for key in ("score", "start", "end")},
        }
        for one in prediction["prediction"]
    ]


def _span(prediction: dict[str, Any]) -> Any:
    text, start = prediction["prediction"], prediction["start"] or 0
    return {"answer": text, "score": prediction["probability"], "start": start, "end": start + len(text)}
