"""`bertlab serve`: answer HTTP requests with a model."""

import os
import socket
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from bertlab.commands import Command
from bertlab.commands.index import RetrieverChoice
from bertlab.config.schema import Location
from bertlab.config.settings import LoadSettings
from bertlab.errors import UserError

if TYPE_CHECKING:
    from bertlab.serving.service import Service

KEY_VARIABLE = "BERTLAB_API_KEY"


class ServeSettings(LoadSettings):
    index: Location | None
    retriever: RetrieverChoice
    pooling: Literal["auto", "pooler", "mean", "first"] | None
    max_length: PositiveInt | None
    host: Annotated[str, Field(min_length=1)]
    auth: bool
    port: Annotated[int, Field(ge=0, le=65535)]
    max_body_bytes: PositiveInt
    max_inputs: PositiveInt
    max_tokens: PositiveInt
    max_requests: PositiveInt
    timeout: PositiveFloat


def run(settings: ServeSettings) -> None:
    if absent := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise UserError(f"Serving needs {', '.join(absent)}. Install the extra: pip install 'bertlab[serve]'")
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not key.strip():
        raise UserError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to serve without one.")
    with _listener(settings.host, settings.port, may_be_public=bool(key) or not settings.auth) as listener:
        from bertlab.serving.app import serve
        from bertlab.serving.gate import Limits
        from bertlab.training.runtime.process import tune_for_work

        service = service_for(settings)
        tune_for_work()
        limits = Limits(settings.max_body_bytes, settings.max_requests, settings.timeout, key and key.strip())
        serve(service, limits, listener)


def service_for(settings: ServeSettings) -> "Service":
    from bertlab.inference.embedder import Embedder
    from bertlab.inference.predictor import load_text_model
    from bertlab.interop.exported import ExportedModel
    from bertlab.interop.load import open_checkpoint
    from bertlab.runs.publishing import public_name
    from bertlab.serving.service import Service

    checkpoint = settings.checkpoint
    options = settings.model_dump(include={"precision", "batch_size", "max_length"})
    options["device"] = settings.accelerator
    name, limits = public_name(checkpoint), (settings.max_inputs, settings.max_tokens)
    stored = open_checkpoint(checkpoint)
    if settings.retriever and not settings.index:
        raise UserError("retriever= finds candidates in a cache. Give index=CACHE too.")
    if not settings.pooling and stored.head is not None:
        model = load_text_model(checkpoint, index=settings.index, retriever=settings.retriever, **options)
        if model.cached_passages is not None:
            model.cached_passages.prepare()  # A fault shows now, and the first answer is quick.
        return Service(model, name, *limits)
    if settings.index:
        raise UserError(f"index= is for a model that ranks or answers, and {name} is served for its vectors.")
    normalize = None if isinstance(stored, ExportedModel) else False  # Each request says, if it can.
    embedder = Embedder(checkpoint, pooling=settings.pooling or "auto", normalize=normalize, **options)
    return Service(embedder.pipeline, name, *limits)


def _listener(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    """Before the model is loaded, so that a port in use shows at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family)[0][4]
        if not (may_be_public or ip_address(address[0]).is_loopback):
            raise UserError(
                f"Anyone who can reach host={host} could use this model. Set {KEY_VARIABLE} to a key that "
                "clients must send, or add auth=false if that is meant."
            )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise UserError(f"Cannot listen at host={host} port={port}: {error}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or a reply's body waits for an ACK.
    return listener


COMMAND = Command(
    ServeSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN",
        "checkpoint=outputs/RUN index=passages port=8080",
        "checkpoint=sentence-transformers/all-MiniLM-L6-v2",
    ],
)
