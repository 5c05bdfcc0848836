"""Cohere's routes for reranking."""

import uuid
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import PositiveInt

from bertlab.errors import UserError
from bertlab.serving.dialect import SENT_BACK, Body, Dialect, Json, Served, reply
from bertlab.serving.refusal import Refusal
from bertlab.serving.service import Service
from bertlab.tasks.windows import MOST_TOKENS, window_starts

router = Dialect("Cohere", error_body=lambda message, _: {"message": message})

_MOST_CHARACTERS_PER_TOKEN = 16  # On average. What lies beyond is not even tokenized.


class CohereRerank(Body):
    query: str
    documents: Annotated[list[str | dict[str, Any]], SENT_BACK]
    model: str | None = None
    top_n: PositiveInt | None = None
    max_tokens_per_doc: PositiveInt = 4096
    max_chunks_per_doc: PositiveInt | None = None
    return_documents: bool = False
    rank_fields: list[str] | None = None
    priority: int | None = None  # It changes no answer.
    truncate: bool = True  # Not Cohere's. False refuses a document that would not be read to its end.


@router.post("/v2/rerank")
@router.post("/v1/rerank")
async def cohere_rerank(body: CohereRerank, service: Served) -> Json:
    """The documents' indices with their scores, best first. A long one has the score of its best chunk."""
    service.require("scores", "classes")
    service.check_count(len(body.documents))
    documents = [{"text": one} if isinstance(one, str) else one for one in body.documents]
    texts = [_text_of(one, number, body.rank_fields or ["text"]) for number, one in enumerate(documents)]
    (width,) = await service.workers.map(lambda query: _room_beside(query, service), [body.query])
    chunked = await service.workers.map(lambda text: _chunks(text, width, body, service), texts)
    if not body.truncate and (cut := [number for number, (_, is_cut) in enumerate(chunked) if is_cut]):
        raise Refusal(413, f"Document {cut[0]} is over max_tokens_per_doc or max_chunks_per_doc.")
    ranked, best = await service.ranked(body.query, [chunks for chunks, _ in chunked], "right")
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": documents[index]} if body.return_documents else {})
        for index, score in ranked[: body.top_n]
    ]
    pairs = zip(best, chunked, strict=True)
    service.drift.truncated.inc(sum(is_cut and not one.truncated for one, (_, is_cut) in pairs))
    best = [one._replace(truncated=is_cut) for one, (_, is_cut) in zip(best, chunked, strict=True)]
    return reply({"id": str(uuid.uuid4()), "results": results}, best)


def _text_of(document: dict[str, Any], number: int, fields: Sequence[str]) -> str:
    for name in (name for name in fields if not isinstance(document.get(name), str)):
        raise UserError(f"Document {number} has no text under {name!r}. rank_fields names what is read.")
    return " ".join(document[name] for name in dict.fromkeys(fields))


def _room_beside(query: str, service: Service) -> int:
    """How many of a document's tokens fit one input."""
    encoder = service.encoder
    lengths = len(encoder.tokenize_starts([query])[0]), encoder.max_length
    return (
        encoder.fit(*lengths[::-1])[0] if service.model.task.cached == "first" else encoder.fit(*lengths)[1]
    )


def _chunks(text: str, width: int, limits: CohereRerank, service: Service) -> tuple[list[str], bool]:
    """Each repeats the last quarter of the one before. The flag says whether the text's end is in none."""
    most = min(limits.max_tokens_per_doc, MOST_TOKENS)
    beginning = text[: _MOST_CHARACTERS_PER_TOKEN * max(most, service.max_length)]
    ((ids, offsets),) = service.pipeline.encoder.tokenize_with_offsets([beginning])
    if not (count := min(len(ids), most)):
        return [beginning], beginning != text
    starts = window_starts(count, width, width - width // 4)[: limits.max_chunks_per_doc]
    ends = [min(start + width, count) for start in starts]
    chunks = [text[offsets[start, 0] : offsets[end - 1, 1]] for start, end in zip(starts, ends, strict=True)]
    return chunks, ends[-1] < len(ids) or beginning != text
