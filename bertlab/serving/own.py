"""bertlab's own routes: the Python API's predictions, questions to a cache, and the server's state."""

import asyncio
from typing import Annotated, Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import PositiveInt

from bertlab.resources import VERSION
from bertlab.serving.dialect import SENT_BACK, Body, Dialect, Json, Served
from bertlab.serving.gate import HAS_KEY
from bertlab.serving.refusal import Refusal

router = Dialect("bertlab")


class Inputs(Body):
    inputs: Annotated[list[Any], SENT_BACK]
    truncate: bool = True  # False refuses an input that is too long.


class Question(Body):
    question: str
    candidates: PositiveInt = 100
    top_k: PositiveInt = 5
    label: str | None = None


@router.post("/predictions")
async def predictions(body: Inputs, service: Served) -> Json:
    """What `bertlab.load(...).predict(inputs)` returns, for any text task."""
    return Json(await service.predictions(body.inputs, "right" if body.truncate else None))


@router.post("/ask")
async def ask(body: Question, service: Served) -> Json:
    """The best answers from the passage cache. BM25 and any vectors of the cache pick the candidates."""
    return Json(await service.answers(body.question, body.candidates, body.top_k, body.label))


@router.get("/health")
@router.head("/health", include_in_schema=False)
@router.api_route("/ping", methods=["GET", "HEAD"], include_in_schema=False)
@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def health(service: Served) -> Json:
    if not service.workers.are_alive:
        raise Refusal(503, "The model has stopped. Start the server again.")
    return Json({"status": "ok"})


@router.get("/info")
async def info(service: Served) -> Json:
    """`model_sha` is a hash of the weights or the graphs."""
    model = await asyncio.to_thread(service.pipeline.runner.describe)  # A run's is hashed when first asked.
    limits = {"max_input_length": service.max_length, "max_client_batch_size": service.max_inputs}
    outputs = {"gives": service.kind, "labels": service.labels}
    return Json({"model_id": service.name, **model, **outputs, **limits, "version": VERSION})


@router.get("/metrics")
async def metrics(request: Request, service: Served) -> Response:
    """In Prometheus's text format. Where there is a key, the counts of inputs and predictions need it."""
    registries = [service.metrics, *([service.drift.registry] if request.scope[HAS_KEY] else [])]
    return Response(b"".join(map(generate_latest, registries)), media_type=CONTENT_TYPE_LATEST)
