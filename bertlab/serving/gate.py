"""What every request passes through: the key, the limits, the counters, and its client's presence."""

import asyncio
import hmac
import time
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bertlab.serving.refusal import Refusal

# Neither a probe, a scraper nor a browser's address bar sends a key.
_OPEN_PATHS = ("/", "/health", "/ping", "/metrics", "/docs", "/openapi.json")
HAS_KEY = "bertlab.has_key"  # In a request's scope. True for all where the server has no key.
_WATCH_AFTER = 0.1  # Seconds. Most requests are answered sooner, and watching them would only cost time.


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    requests: int
    seconds: float  # For a body to arrive, and for a request to finish once the server stops.
    key: str | None = None

    def too_large(self) -> Refusal:
        return Refusal(413, f"The body is larger than max_body_bytes={self.body_bytes}. Split the request.")


def hung_up() -> Refusal:
    return Refusal(499, "The client has hung up.")  # As nginx counts it.


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        limits: Limits,
        registry: CollectorRegistry,
        refuse: Callable[[Scope, Refusal], ASGIApp],
    ) -> None:
        self._app, self._limits, self._refuse, self._in_flight = app, limits, refuse, 0
        self._requests = Counter(
            "bertlab_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self._seconds = Histogram("bertlab_request_seconds", "Time to answer", ["route"], registry=registry)
        Gauge("bertlab_requests_in_flight", "Running or waiting", registry=registry).set_function(
            lambda: self._in_flight
        )
        ProcessCollector(registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        refusal = self._refusal(scope)
        is_work = refusal is None and scope["method"] == "POST"
        self._in_flight += is_work
        try:
            refusal = refusal or await self._answer(scope, receive, noting_status)
            if refusal and not status:
                await self._refuse(scope, refusal)(scope, receive, noting_status)
        finally:
            self._in_flight -= is_work
            # Never the client's own path, since those are endless.
            route = getattr(scope.get("route"), "path", "none")
            self._requests.labels(route, status or 500).inc()
            self._seconds.labels(route).observe(time.perf_counter() - started)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> Refusal | None:
        """Run the route for as long as anyone waits for it. Returns what ended it early, if anything did."""
        deadline, size = asyncio.timeout(self._limits.seconds), 0
        watchers: list[asyncio.TimerHandle | asyncio.Task[None]] = []

        async def watch() -> None:
            await receive()  # After the body, the only message is that the client has gone.
            deadline.reschedule(0)

        def start_watching() -> None:
            watchers.append(asyncio.create_task(watch()))

        async def receive_then_watch() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > self._limits.body_bytes:
                raise self._limits.too_large()  # A chunked body states no length.
            if not (message.get("more_body") or watchers or deadline.expired()):
                deadline.reschedule(None)
                watchers.append(asyncio.get_running_loop().call_later(_WATCH_AFTER, start_watching))
            return message

        try:
            async with deadline:
                await self._app(scope, receive_then_watch, send)
        except TimeoutError:
            if watchers:
                return hung_up()
            return Refusal(408, f"The body did not arrive within timeout={self._limits.seconds:g} seconds.")
        except asyncio.CancelledError:  # By uvicorn, whose patience after SIGTERM has run out.
            return Refusal(503, "The server is stopping. Send the request again.")
        finally:
            for watcher in watchers:
                watcher.cancel()
        return None

    def _refusal(self, scope: Scope) -> Refusal | None:
        headers, limits = Headers(scope=scope), self._limits
        scheme, _, key = headers.get("authorization", "").partition(" ")
        scope[HAS_KEY] = not limits.key or (
            scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), limits.key.encode())
        )
        if not (scope[HAS_KEY] or (scope["method"] in ("GET", "HEAD") and scope["path"] in _OPEN_PATHS)):
            return Refusal(401, "This server needs its key, as the header Authorization: Bearer KEY.")
        if int(headers.get("content-length", 0)) > limits.body_bytes:
            return limits.too_large()
        if scope["method"] == "POST" and self._in_flight >= limits.requests:
            return Refusal(429, f"The server is busy with max_requests={limits.requests}. Try again shortly.")
        return None
