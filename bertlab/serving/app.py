"""The application: its routes, its gate, and how each kind of error is answered."""

import json
import logging
import math
import signal
import socket
import sys
from typing import Any, get_type_hints

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from bertlab.errors import RunError, UserError
from bertlab.resources import VERSION
from bertlab.serving import cohere, hugging_face, openai, own
from bertlab.serving.dialect import SERVICE, Body
from bertlab.serving.gate import Gate, Limits, hung_up
from bertlab.serving.refusal import Refusal
from bertlab.serving.service import Service

log = logging.getLogger(__name__)

_DIALECTS = (hugging_face.router, openai.router, cohere.router, own.router)
_MOST_PROBLEMS = 3  # In one message.
# A pass gives up Python's lock at each of its operations, and waits this long for it if a thread is busy.
_SWITCH_SECONDS = 1e-4


class Routes:
    """Hands a POST straight to its route's function, and all else to FastAPI, which also documents them.

    FastAPI's own way to the function takes a tenth of the time that a small model needs for a text.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._app = service, FastAPI(title="bertlab", version=VERSION, redoc_url=None)
        self._posts: dict[str, tuple[APIRoute, type[Body]]] = {}
        for dialect in _DIALECTS:
            self._app.include_router(dialect)
            for route in dialect.routes:
                if isinstance(route, APIRoute) and route.methods == {"POST"}:
                    self._posts[route.path] = route, get_type_hints(route.endpoint)["body"]

        async def answer(request: Request, error: Exception) -> Response:
            return _refuse(request.scope, _as_refusal(error))

        for kind in (Refusal, HTTPException, Exception):
            self._app.add_exception_handler(kind, answer)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST" or scope["path"] not in self._posts:
            await self._app(scope, receive, send)
            return
        route, schema = self._posts[scope["path"]]
        scope["route"] = route
        try:
            response = await route.endpoint(await _body(Request(scope, receive), schema), self._service)
            await response(scope, receive, send)
        except Exception as error:
            await _refuse(scope, _as_refusal(error))(scope, receive, send)


def build_app(service: Service, limits: Limits) -> ASGIApp:
    gate = Gate(Routes(service), limits, service.metrics, _refuse)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await gate({**scope, SERVICE: service}, receive, send)

    return app


def server_for(service: Service, limits: Limits) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(service, limits),
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,  # Nothing reads a client's address.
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


async def _body(request: Request, schema: type[Body]) -> Body:
    content, kind = await request.body(), request.headers.get("content-type", "").partition(";")[0]
    # A web page can make a browser send the other types to any server, also to one on its own machine.
    if not kind.strip().lower().endswith(("/json", "+json")):
        raise UserError("Send JSON, with the header Content-Type: application/json.")
    try:
        return schema.model_validate(json.loads(content))
    except ValidationError as error:
        raise UserError(_validation_message(error)) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"body: JSON decode error ({error})") from None


def _as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case UserError():
            return Refusal(422, str(error))
        case HTTPException():
            return Refusal(error.status_code, error.detail)
        case ClientDisconnect():
            return hung_up()
    log.error("A request failed with %s: %s", type(error).__name__, error, exc_info=error)
    return Refusal(500, str(error) if isinstance(error, RunError) else "The server failed. Its log says why.")


def _validation_message(error: ValidationError) -> str:
    """Without the input, which may be large."""
    problems: dict[Any, dict[str, None]] = {}
    for problem in error.errors()[: 10 * _MOST_PROBLEMS]:
        place = problem["loc"][:2] if problem["loc"][:1] == ("parameters",) else problem["loc"][:1]
        reason = "this server has no such field" if problem["type"] == "extra_forbidden" else problem["msg"]
        name = ".".join(part[:80] for part in place if isinstance(part, str)) or "body"
        problems.setdefault(name, {})[reason.removeprefix("Value error, ")] = None
    return "; ".join(
        f"{name}: {', or '.join(reasons)}" for name, reasons in list(problems.items())[:_MOST_PROBLEMS]
    )
