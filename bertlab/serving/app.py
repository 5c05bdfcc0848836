"""The application: its routes, its gate, and how each kind of error is answered."""

import logging
import math
import signal
import socket
import sys
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.routing import Match
from starlette.types import Scope

from bertlab.errors import RunError, UserError
from bertlab.resources import VERSION
from bertlab.serving import cohere, hugging_face, openai, own
from bertlab.serving.gate import Gate, Limits
from bertlab.serving.refusal import Refusal
from bertlab.serving.service import Service

log = logging.getLogger(__name__)

_DIALECTS = (hugging_face.router, openai.router, cohere.router, own.router)
_MOST_PROBLEMS = 3  # In one message.
# A pass gives up Python's lock at each of its operations, and waits this long for it if a thread is busy.
_SWITCH_SECONDS = 1e-4


def build_app(service: Service, limits: Limits) -> FastAPI:
    app = FastAPI(title="bertlab", version=VERSION, redoc_url=None)
    app.state.service = service
    for dialect in _DIALECTS:
        app.include_router(dialect)
    # The gate refuses by the stated length, and this by the real one.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=limits.body_bytes)
    app.add_middleware(Gate, limits=limits, registry=service.metrics, refuse=_refuse)

    async def answer(request: Request, error: Exception) -> Response:
        return _refuse(request.scope, _as_refusal(error, limits))

    for kind in (Refusal, UserError, RunError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, answer)
    return app


def server_for(service: Service, limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(service, limits),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=math.ceil(limits.seconds),
    )
    return uvicorn.Server(config)


def serve(service: Service, limits: Limits, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C. What is in flight by then is still answered, within the time limit."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    server = server_for(service, limits)
    # uvicorn raises the signal again once it has stopped in good order, which is no failure.
    before = signal.signal(signal.SIGTERM, server.handle_exit)
    try:
        host, port, *_ = listener.getsockname()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        log.info("Serving %s at http://%s, where /docs lists the routes.", service.name, address)
        with service.pipeline.runner.serving():
            server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
        service.workers.close()


def _refuse(scope: Scope, refusal: Refusal) -> Response:
    """In the dialect of the route that was asked for. The gate refuses before any routing."""
    owners = (one for one in _DIALECTS for route in one.routes if route.matches(scope)[0] != Match.NONE)
    return next(owners, own.router).refuse(refusal)


def _as_refusal(error: Exception, limits: Limits) -> Refusal:
    match error:
        case Refusal():
            return error
        case UserError():
            return Refusal(422, str(error))
        case RequestValidationError():
            return Refusal(422, _validation_message(error))
        case HTTPException():
            return (
                limits.too_large() if error.status_code == 413 else Refusal(error.status_code, error.detail)
            )
    log.error("A request failed with %s: %s", type(error).__name__, error)
    return Refusal(500, str(error) if isinstance(error, RunError) else "The server failed. Its log says why.")


def _validation_message(error: RequestValidationError) -> str:
    """Without the input, which may be large."""
    if isinstance(error.body, bytes):
        return "Send JSON, with the header Content-Type: application/json."
    problems: dict[Any, dict[str, None]] = {}
    for problem in error.errors()[: 10 * _MOST_PROBLEMS]:
        place = problem["loc"][1:3] if problem["loc"][1:2] == ("parameters",) else problem["loc"][1:2]
        reason = "this server has no such field" if problem["type"] == "extra_forbidden" else problem["msg"]
        name = ".".join(part[:80] for part in place if isinstance(part, str)) or "body"
        problems.setdefault(name, {})[reason.removeprefix("Value error, ")] = None
    return "; ".join(
        f"{name}: {', or '.join(reasons)}" for name, reasons in list(problems.items())[:_MOST_PROBLEMS]
    )
