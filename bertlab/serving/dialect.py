"""What the routes of all the APIs share: request bodies, replies, and the form of an error."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Depends, Request, Response
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from starlette.types import Receive, Scope, Send

from bertlab.serving.refusal import Refusal
from bertlab.serving.service import Result, Service

SERVICE = "bertlab.service"  # In a request's scope.
_ERROR_TYPES = {
    400: "Empty",
    401: "Unauthorized",
    424: "Backend",
    429: "Overloaded",
    500: "Backend",
    503: "Unhealthy",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# In ASCII, since an id that is sent back may hold half a UTF-16 pair.
_as_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=np.ndarray.tolist).encode

ErrorBody = Callable[[str, str], Any]  # From the message and the type of an error to the reply's JSON.


class Dialect(APIRouter):
    """The routes of one API, and the form in which its clients look for an error."""

    def __init__(
        self, name: str, error_body: ErrorBody = lambda message, kind: {"error": message, "error_type": kind}
    ) -> None:
        super().__init__(tags=[name])
        self._error_body = error_body

    def refuse(self, refusal: Refusal) -> Response:
        body = self._error_body(str(refusal), _ERROR_TYPES.get(refusal.status, "Validation"))
        return Json(body, refusal.status, _ERROR_HEADERS.get(refusal.status))


class Json(Response):
    """Written item by item. In one call, a large reply would hold Python's lock for a second."""

    media_type = "application/json"

    def __init__(self, content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(None, status, headers)
        self._parts = _parts(content)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.body = await scope[SERVICE].workers.joined(self._parts)
        self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def _parts(content: Any, *, is_item: bool = False) -> Iterator[str]:
    """An iterator stands for a list. An array, or an object in a list, is one part."""
    if isinstance(content, list | Iterator):
        yield "["
        for number, item in enumerate(content):
            yield "," * bool(number)
            yield from _parts(item, is_item=True)
        yield "]"
    elif isinstance(content, dict) and not is_item:
        yield "{"
        for number, (key, value) in enumerate(content.items()):
            yield f"{',' * bool(number)}{_as_json(key)}:"
            yield from _parts(value)
        yield "}"
    else:
        yield _as_json(content)


def reply(content: Any, results: Sequence[Result]) -> Json:
    """For an API whose JSON has no place to say how many inputs were cut."""
    return Json(content, headers={"X-Truncated-Inputs": str(sum(one.truncated for one in results))})


class Body(BaseModel):
    """A field that the server does not know is refused, rather than left without effect."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Some clients send every field that they have, with null for those that were not set."""
        return (
            {key: one for key, one in given.items() if one is not None} if isinstance(given, dict) else given
        )


def _finite(given: Any) -> Any:
    try:
        json.dumps(given, allow_nan=False)
    except ValueError:
        raise ValueError("JSON has no NaN or Infinity, so send null for those") from None
    return given


def _no_token_ids(given: Any) -> Any:
    first = given
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, int):
        raise ValueError(
            "send texts, since another tokenizer's ids mean nothing to this model (in LangChain, set "
            "check_embedding_ctx_length=False)"
        )
    return given


async def _service(request: Request) -> Service:
    return request.scope[SERVICE]


Texts = Annotated[str | list[str], BeforeValidator(_no_token_ids)]
SENT_BACK = AfterValidator(_finite)  # For a field of which the reply repeats a part.
Served = Annotated[Service, Depends(_service)]
