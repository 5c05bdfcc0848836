"""The routes of text-embeddings-inference, and the one that huggingface_hub's InferenceClient posts to."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal

import numpy as np
from pydantic import PositiveInt

from bertlab.errors import UserError
from bertlab.models.kinds import Measure
from bertlab.serving.dialect import Body, Dialect, Json, Served, Texts, reply
from bertlab.serving.entities import Aggregation, Strategy
from bertlab.serving.service import Cut, Result, Service
from bertlab.tasks.calibration import log_softmax, sigmoid
from bertlab.tasks.ranking.embedding import similarities_to
from bertlab.tasks.tagging.tags import OUTSIDE

router = Dialect("text-embeddings-inference and huggingface_hub")

Function = Literal["sigmoid", "softmax", "none"]


class _Truncating(Body):
    truncate: bool = True  # False refuses an input that is too long.
    truncation_direction: Literal["right", "Right", "left", "Left"] = "right"

    @property
    def cut(self) -> Cut:
        if not self.truncate:
            return None
        return "left" if self.truncation_direction.lower() == "left" else "right"


class _Embedding(_Truncating):
    normalize: bool = True
    dimensions: PositiveInt | None = None
    prompt_name: str | None = None
    encoding_format: Literal["float"] = "float"


class Embed(_Embedding):
    inputs: Texts


class Sentences(Body):
    source_sentence: str
    sentences: list[str]


class Similarity(Body):
    inputs: Sentences
    parameters: _Embedding = _Embedding()


class Tokenize(Body):
    inputs: Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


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
    aggregation_strategy: Strategy = "first"
    ignore_labels: list[str] = [OUTSIDE]
    stride: int | None = None  # It asks for all of a long text to be read, as it always is.
    max_answer_len: PositiveInt | None = None
    max_question_len: PositiveInt | None = None
    handle_impossible_answer: bool | None = None


class PipelineRequest(_Embedding):
    """It may also be the request for the model's own route of text-embeddings-inference."""

    inputs: str | dict[str, Any] | list[str | list[str] | dict[str, Any]] | None = None
    parameters: Parameters = Parameters()
    options: dict[Literal["wait_for_model", "use_cache"], bool] = {}  # They change no answer.
    raw_scores: bool = False
    query: str | None = None
    texts: list[str] | None = None
    return_text: bool = False


_SPAN_KEYS = {  # The pipeline's names for the task's keys.
    "max_answer_len": "max_answer_length",
    "max_question_len": "query_length",
    "handle_impossible_answer": "unanswerable",
}
_FOR_ALL = {"inputs", "parameters", "options", *_Truncating.model_fields}
# For each kind of model that the route / serves, the options that apply.
_OPTIONS = {
    "vectors": {*_Embedding.model_fields},
    "classes": {"top_k", "function_to_apply", *Rerank.model_fields},
    "scores": {"top_k", "function_to_apply", *Rerank.model_fields},
    "entities": {"aggregation_strategy", "ignore_labels", "stride"},
    "answers": {*_SPAN_KEYS},
}
_PAIR_OR_BATCH = 'Write a batch as [["a"], ["b"], ["c"]], and pairs as [["a", "b"]].'


@router.post("/embed")
async def embed(body: Embed, service: Served) -> Json:
    """A list of vectors, one for each text."""
    vectors, results = await _vectors(service, body.inputs, body)
    return reply(list(vectors), results)


@router.post("/similarity")
async def similarity(body: Similarity, service: Served) -> Json:
    """Of each sentence to the source, by the model's own measure."""
    return await _similarities(service, body.inputs.source_sentence, body.inputs.sentences, body.parameters)


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: Served) -> Json:
    """Each text's tokens, uncut. `start` and `stop` count the bytes of UTF-8."""
    texts, prompt = _listed(body.inputs), ""
    service.check_count(len(texts))
    if service.kind == "vectors" or body.prompt_name:
        service.require("vectors")
        prompt = service.pipeline.task.with_prompt(body.prompt_name).prompt
    tokens = await service.workers.map(
        lambda one: _tokens(service, prompt + one, body.add_special_tokens), texts
    )
    return Json(tokens)


@router.post("/predict")
async def predict(body: Predict, service: Served) -> Json:
    """Each label with its score, best first. `["a", "b"]` is one pair, and `[["a"], ["b"]]` is a batch."""
    service.require("classes", "scores")
    given = body.inputs
    is_batch = isinstance(given, list) and not any(isinstance(one, str) for one in given)
    if isinstance(given, list) and not is_batch and len(given) > 1 and not service.model.accepts(given):
        raise UserError(f"A list of texts is one pair. {_PAIR_OR_BATCH}")
    results = await service.run(given if is_batch else [given], body.cut)
    labels = [_labels(service, result, "none" if body.raw_scores else None) for result in results]
    return reply(labels if is_batch else labels[0], results)


@router.post("/rerank")
async def rerank(body: Rerank, service: Served) -> Json:
    """Each text's index with its score, best first."""
    documents = [[text] for text in body.texts]
    ranked, results = await service.ranked(body.query, documents, body.cut, raw=body.raw_scores)
    scores = [
        {"index": index, "score": score} | ({"text": body.texts[index]} if body.return_text else {})
        for index, score in ranked
    ]
    return reply(scores, results)


@router.post("/")
async def pipeline(body: PipelineRequest, service: Served) -> Json:
    """The answer of the transformers pipeline for this kind of model. With `query` and `texts`, /rerank."""
    service.require(*_OPTIONS)
    options = body.parameters
    given = (body.model_fields_set | options.model_fields_set) - _FOR_ALL
    if service.kind == "answers" and options.top_k == 1:
        given.remove("top_k")
    for name in sorted(given - _OPTIONS[service.kind]):
        raise UserError(f"{name} does not apply to a model that gives {service.kind}. Leave it out.")
    if body.inputs is None and body.query is not None and body.texts is not None:
        return await rerank(Rerank(**body.model_dump(include=set(Rerank.model_fields))), service)
    if body.inputs is None or given & {"query", "texts"}:
        raise UserError("Send inputs or, to rerank, query and texts.")
    match service.kind, body.inputs:
        case "vectors", {"source_sentence": str(source), "sentences": list(others)}:
            return await _similarities(service, source, others, body)
        case "vectors", texts:
            vectors, results = await _vectors(service, texts, body)
            return reply(list(vectors), results)
        case "classes" | "scores", _:
            return await _classified(service, body)
        case "entities", texts:
            aggregation = Aggregation(service.model, options.aggregation_strategy, options.ignore_labels)
            results = await service.run(_listed(texts), body.cut, decode=aggregation)
            answers = [one.prediction for one in results]
        case _:
            task = service.model.task.but(**{_SPAN_KEYS[name]: getattr(options, name) for name in given})
            results = await service.run(_listed(body.inputs), body.cut, task)
            answers = [_span(one.prediction) for one in results]
    return reply(answers if isinstance(body.inputs, list) else answers[0], results)


def _listed(inputs: Any) -> list[Any]:
    return inputs if isinstance(inputs, list) else [inputs]


async def _vectors(service: Service, texts: Any, options: _Embedding) -> tuple[np.ndarray, list[Result]]:
    chosen = options.model_dump(include={"normalize", "prompt_name"})
    return await service.vectors(_listed(texts), options.dimensions, cut=options.cut, **chosen)


async def _similarities(service: Service, source: str, others: list[Any], options: _Embedding) -> Json:
    service.require("vectors")
    task = service.pipeline.task
    measure: Measure = task.recipe.similarity if task.recipe else "cosine"
    if "normalize" not in options.model_fields_set:
        options = options.model_copy(update={"normalize": measure == "cosine" or task.is_unit})
    vectors, results = await _vectors(service, [source, *others], options)
    return reply(similarities_to(vectors[0], vectors[1:], measure).tolist(), results)


def _tokens(service: Service, text: str, with_specials: bool) -> Iterator[dict[str, Any]]:
    """Lazily, since all of a request's would take a hundred times its size in memory."""
    ((ids, offsets),) = service.encoder.tokenize_with_offsets([text])
    byte_at = np.cumsum([0, *(len(character.encode()) for character in text)])
    tokens = (
        {"id": one, "text": text[slice(*span)], "special": False, "start": int(start), "stop": int(stop)}
        for one, span, (start, stop) in zip(ids, offsets, byte_at[offsets], strict=True)
    )
    around = service.encoder.join([]).input_ids if with_specials else []
    specials = [
        {"id": one, "text": name, "special": True, "start": None, "stop": None}
        for one, name in zip(
            around, map(service.pipeline.tokenizer.backend_tokenizer.id_to_token, around), strict=True
        )
    ]
    lead = service.encoder.leading_specials
    return chain(specials[:lead], tokens, specials[lead:])


async def _classified(service: Service, body: PipelineRequest) -> Json:
    """Two texts are a pair to text-embeddings-inference, and a batch to transformers."""
    inputs, model = _listed(body.inputs), service.model
    is_pair = len(inputs) == 2 and all(isinstance(one, str) for one in inputs) and model.accepts(inputs)
    if is_pair and service.kind == "classes" and model.accepts(inputs[0]):
        raise UserError(f"This model takes both texts and pairs. {_PAIR_OR_BATCH}")
    results = await service.run([inputs] if is_pair else inputs, body.cut)
    function = "none" if body.raw_scores else body.parameters.function_to_apply
    labels = [_labels(service, one, function)[: body.parameters.top_k] for one in results]
    return reply(labels[0] if is_pair else labels, results)


def _labels(service: Service, result: Result, function: Function | None) -> list[dict[str, Any]]:
    if service.kind == "scores" and isinstance(result.prediction["prediction"], list):
        raise UserError("This route scores one pair at a time. To rank several passages, use /rerank.")
    head, logits = service.model.task.head, result.logits.astype(np.float64)
    usual = "softmax" if head.labels and not head.multi_label else "sigmoid"
    match function or ("none" if service.is_regression else usual):
        case "softmax":
            scores = np.exp(log_softmax(logits))
        case "sigmoid":
            scores = sigmoid(logits)
        case _:
            scores = logits
    names = head.labels or service.model.stored.labels
    best, *others = (
        {"label": names[n], "score": float(scores[n])} for n in np.argsort(-logits, kind="stable")
    )
    return [best | ({"abstain": True} if result.prediction.get("abstain") else {}), *others]


def _span(prediction: dict[str, Any]) -> dict[str, Any]:
    text, start = prediction["prediction"], prediction["start"] or 0
    return {"answer": text, "score": prediction["probability"], "start": start, "end": start + len(text)}
