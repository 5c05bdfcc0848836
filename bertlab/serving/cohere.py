"""Cohere's routes for reranking."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import PositiveInt

from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.serving.dialect import Body, Dialect, Json, Served

router = Dialect("Cohere", error_body=lambda message, _: {"message": message})


class CohereRerank(Body):
    query: str
    documents: list[str | dict[str, Any]]
    model: str | None = None
    top_n: PositiveInt | None = None
    max_tokens_per_doc: PositiveInt | None = None
    return_documents: bool | None = None
    rank_fields: list[str] | None = None
    max_chunks_per_doc: Literal[1] | None = None


@router.post("/v2/rerank")
@router.post("/v1/rerank")
async def cohere_rerank(body: CohereRerank, service: Served) -> Json:
    """The documents' indices with scores from 0 to 1, best first."""
    documents = [{"text": one} if isinstance(one, str) else one for one in body.documents]
    texts = [_text_of(one, number, body.rank_fields or ["text"]) for number, one in enumerate(documents)]
    if (most := body.max_tokens_per_doc) and most < service.max_length:
        texts = await asyncio.to_thread(_shortened, texts, most, service.pipeline.encoder)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": documents[index]} if body.return_documents else {})
        for index, score in (await service.ranked(body.query, texts))[: body.top_n]
    ]
    return Json({"id": str(uuid.uuid4()), "results": results})


def _text_of(document: dict[str, Any], number: int, fields: Sequence[str]) -> str:
    for name in (name for name in fields if not isinstance(document.get(name), str)):
        raise UserError(f"Document {number} has no text under {name!r}. rank_fields names what is read.")
    return " ".join(document[name] for name in dict.fromkeys(fields))


def _shortened(texts: Sequence[str], most: int, encoder: InputEncoder) -> list[str]:
    return [
        text if len(ids) <= most else text[: offsets[most - 1, 1]]
        for text, (ids, offsets) in zip(texts, encoder.tokenize_with_offsets(texts), strict=True)
    ]
