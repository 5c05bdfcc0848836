"""OpenAI's route for embeddings."""

import base64
from typing import Literal

from pydantic import PositiveInt

from bertlab.serving.dialect import Body, Dialect, Json, Served, Texts, reply

router = Dialect("OpenAI", error_body=lambda message, kind: {"error": {"message": message, "type": kind}})


class Embeddings(Body):
    input: Texts
    model: str | None = None  # Clients must send one. The reply names the one that is served.
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = None
    user: str | None = None
    truncate: bool = False  # Not OpenAI's, which always refuses a text that is too long.


@router.post("/v1/embeddings")
@router.post("/embeddings", include_in_schema=False)
async def embeddings(body: Embeddings, service: Served) -> Json:
    """Vectors of length 1."""
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors, results = await service.vectors(texts, body.dimensions, cut="right" if body.truncate else None)
    tokens = sum(one.tokens for one in results)
    if body.encoding_format == "base64":
        listed = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    else:
        listed = list(vectors)
    data = [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(listed)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return reply({"object": "list", "model": service.name, "data": data, "usage": usage}, results)
