"""A trained model, ready for new input: the Python API over `LoadedModel`."""

import heapq
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertlab.data.features import chunked
from bertlab.data.tokenizer import encodable
from bertlab.errors import UserError, counted
from bertlab.inference.cache.compression import (
    ENOUGH_TOKENS_PER_CHANNEL,
    FEWEST_TOKENS_PER_CHANNEL,
    Compression,
)
from bertlab.inference.cache.store import FILE_NAME, Passage, StateType, words_of
from bertlab.inference.inputs import each_input, with_own_id, with_usual_keys
from bertlab.inference.loaded import LoadedModel
from bertlab.inference.transcriber import Transcriber
from bertlab.interop.load import open_model
from bertlab.models.decomposed.network import Segment
from bertlab.tasks import Speech
from bertlab.tasks.registry import task_of
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import choose_device

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Passages = Iterable[str | tuple[str | int | None, str]] | Mapping[Any, str]
_Chunk = list[tuple[Any, str]]


def load(
    checkpoint: StrPath,
    *,
    index: StrPath | None = None,
    device: str = "auto",
    precision: str | int = 32,
    batch_size: int = 32,
    max_length: int | None = None,
) -> "Predictor | Transcriber":
    """Load a run, a model folder or a Hub model. `index` is a passage cache to answer from."""
    if batch_size < 1:
        raise UserError(f"batch_size={batch_size} should be at least 1.")
    stored = open_model(os.path.expanduser(checkpoint))  # noqa: PTH111 (it may be a Hub id)
    task, number_format = (
        task_of(stored, os.fspath(checkpoint)),
        Precision.choose(str(precision), choose_device(device)),
    )
    if isinstance(task, Speech):
        if index is not None or max_length is not None:
            raise UserError(f"{checkpoint} is a speech model, which has no passage cache and no max_length.")
        return Transcriber(stored, task, number_format, batch_size)
    model = LoadedModel(stored, task, number_format, batch_size, max_length)
    if index is not None:
        model.open_cache(Path(index).expanduser())
    return Predictor(model)


class Predictor:
    """Made by `bertlab.load`. Its public methods are `predict`, `index` and `ask`."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model

    def predict(self, inputs: Iterable[Any]) -> list[dict[str, Any]]:
        """One prediction for each input, in order, as the lines of `predictions.jsonl`.

        An input is a text, a `(text, text_pair)` or `(question, context)` tuple, or a dict with those
        keys; for multiple choice, a dict with `context`, `question` and `options`. A reranker also
        takes `(query, candidates)`. A dict's `id` is kept, and it may have the columns of training.
        A lone text or dict counts as a list of one.
        """
        inputs = list(each_input(inputs))
        model = self._model.for_inputs(inputs)
        task = model.task
        inputs = [with_usual_keys(given, n, task.columns, task.input_keys) for n, given in enumerate(inputs)]
        cut_before = model.truncated
        predictions = list(model.stream(task.example_from(given, n) for n, given in enumerate(inputs)))
        model.watch.note_cuts(model.truncated - cut_before)
        return list(map(with_own_id, inputs, predictions))

    def index(self, passages: Passages, out: StrPath, dtype: StateType | None = None) -> int:
        """Add texts or `(id, text)` pairs to the cache in the folder `out`, and answer from it from now on.

        Returns how many texts were new. Without ids, they are numbered in the order of indexing. An id
        that is indexed again gets the new text.
        """
        model, folder = self._model, Path(out).expanduser()
        chunks: Iterator[_Chunk] = chunked(_noting_shared_ids(_as_passages(passages)), model.batch_size)
        compression = None
        if dtype == "compressed" and not (folder / FILE_NAME).exists():  # So that a refusal leaves no cache.
            compression, chunks = self._fit_compression(chunks)
        cache = model.create_or_open_cache(folder, dtype)
        if cache.needs_compression:
            if compression is None:  # Its first writer was stopped early.
                compression, chunks = self._fit_compression(chunks)
            cache.set_compression(compression)
        added = 0
        for chunk in chunks:
            new = [text for text in dict.fromkeys(text for _, text in chunk) if text not in cache]
            cache.add(chunk, model.lower_states(new) if new else {})
            added += len(new)
        return added

    def ask(
        self,
        question: str,
        passages: Passages | None = None,
        *,
        ids: Iterable[str | int] | None = None,
        candidates: int | None = None,
        top_k: int | None = 5,
        label: str | None = None,
    ) -> list[dict[str, Any]]:
        """Put one question to many passages, and return the `top_k` best predictions (None: all, ranked).

        The passages are the given ones, or those of the cache with these `ids`, or the number of
        `candidates` that BM25 finds best there, or else the whole cache.
        Answers rank by their score, regression by its output, and classes by the probability of `label`.
        """
        if sum(one is not None for one in (passages, ids, candidates)) > 1:
            raise UserError("Give only one of passages, ids and candidates.")
        model = self._model
        merit = model.merit(label)
        if passages is not None:
            chosen: Iterable[Passage] = (
                Passage(number if passage_id is None else passage_id, text)
                for number, (passage_id, text) in enumerate(_as_passages(passages))
            )
        elif model.cache is None:
            raise UserError("Give the passages, or load the model with index=CACHE.")
        elif candidates is not None:
            chosen = model.candidates_for(question, candidates)
        else:
            chosen = model.cache.passages(None if ids is None else map(_plain_id, ids))
        answers = self._answers(question, chosen)
        return (
            sorted(answers, key=merit, reverse=True)
            if top_k is None
            else heapq.nlargest(top_k, answers, merit)
        )

    def _answers(self, question: str, passages: Iterable[Passage]) -> Iterator[dict[str, Any]]:
        for chunk in chunked(passages, self._model.chunk_size):
            pairs = [self._model.pair_of(question, text) for _, text in chunk]
            for (passage_id, text), prediction in zip(chunk, self.predict(pairs), strict=True):
                yield prediction | {"id": passage_id, "passage": text}

    def _fit_compression(self, chunks: Iterator[_Chunk]) -> tuple[Compression, Iterator[_Chunk]]:
        """To the first chunks. Returns all of them again."""
        width, taken = self._model.stored.config.hidden_size, []
        sample: dict[Segment, Tensor] = {}
        tokens = 0
        while tokens < ENOUGH_TOKENS_PER_CHANNEL * width and (chunk := next(chunks, None)):
            taken.append(chunk)
            sample |= self._model.lower_states([text for _, text in chunk])
            tokens = sum(map(len, sample.values()))
        if tokens < (fewest := FEWEST_TOKENS_PER_CHANNEL * width):
            raise UserError(
                f"dtype=compressed is fitted to the first passages, and needs {fewest:,} tokens of them. "
                f"These have {tokens:,}. Index more at once, or use dtype=int8."
            )
        states = torch.cat([values.float().cpu() for values in sample.values()])
        words = torch.cat([words_of(segment, self._model.word_vectors) for segment in sample])
        return Compression.fit(states, words), chain(taken, chunks)


def _as_passages(passages: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    for given in passages.items() if isinstance(passages, Mapping) else each_input(passages):
        passage = (None, given) if isinstance(given, str) else given
        if not (isinstance(passage, Sequence) and len(passage) == 2 and isinstance(passage[1], str)):
            raise UserError(f"A passage should be a text or an (id, text) pair, not {given!r:.80}.")
        yield None if passage[0] is None else _plain_id(passage[0]), encodable(passage[1])


def _noting_shared_ids(passages: Iterable[tuple[Any, str]]) -> Iterator[tuple[Any, str]]:
    hashes: dict[Any, int] = {}
    shared = []
    for own, text in passages:
        if own is not None and hashes.setdefault(own, hash(text)) != hash(text):
            shared.append(own)
        yield own, text
    if shared:
        log.warning(
            "%s replaced an earlier one with the same id, such as %r. Give each passage its own id.",
            counted(len(shared), "passage"), shared[0],
        )  # fmt: skip


def _plain_id(given: Any) -> str | int:
    if not isinstance(given, str | int | np.integer):
        raise UserError(f"A passage's id should be a text or a whole number, not {given!r:.80}.")
    return given if isinstance(given, str) else int(given)
