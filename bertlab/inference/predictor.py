"""`bertlab.load`: a trained model, ready for new input."""

from __future__ import annotations

import heapq
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from bertlab.data.columns import candidates, joined, plain
from bertlab.data.features import Encoded, Row, chunked
from bertlab.data.rows import BrokenRow
from bertlab.data.tokenizer import encodable
from bertlab.errors import UserError, counted
from bertlab.inference.cache.indexer import Indexer
from bertlab.inference.cache.shortlist import CachedPassages, PassageList
from bertlab.inference.cache.store import Entry, Passage, PassageCache, StateType
from bertlab.inference.pipeline import Codec, Pipeline, each_input
from bertlab.inference.runners import ExportRunner, RowRunner, precision_for
from bertlab.interop.exported import ExportedModel
from bertlab.interop.load import open_checkpoint
from bertlab.models.decomposed.layout import Segment
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import RankingKey, TextTask
from bertlab.tasks.calibration import Calibration, sigmoid
from bertlab.tasks.registry import task_of
from bertlab.tasks.setup import stored_input_encoder

if TYPE_CHECKING:
    from bertlab.inference.transcriber import Transcriber
    from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Passages = Iterable[str | tuple[str | int | None, str]] | Mapping[Any, str]
Prediction = dict[str, Any]


def load(
    checkpoint: StrPath,
    *,
    index: StrPath | None = None,
    device: str = "auto",
    precision: str | int = 32,
    batch_size: int = 32,
    max_length: int | None = None,
) -> Predictor | Transcriber:
    """Load a run, an export, a model folder or a Hub model. `index` is a passage cache to answer from."""
    if batch_size < 1:
        raise UserError(f"batch_size={batch_size} should be at least 1.")
    stored = open_checkpoint(os.path.expanduser(checkpoint))  # noqa: PTH111 (it may be a Hub id)
    task = task_of(stored, os.fspath(checkpoint))
    number_format = precision_for(stored, device, precision)
    if not isinstance(task, TextTask):
        if index is not None or max_length is not None:
            raise UserError(f"{checkpoint} is a speech model, which has no passage cache and no max_length.")
        from bertlab.inference.transcriber import Transcriber

        assert number_format is not None
        return Transcriber(stored, task, number_format, batch_size)
    predictor = Predictor(stored, task, number_format, batch_size, max_length)
    if index is not None:
        predictor.answer_from(predictor.indexer.open(Path(index).expanduser()))
    return predictor


def load_text_model(checkpoint: StrPath, **options: Any) -> Predictor:
    if not isinstance(model := load(checkpoint, **options), Predictor):
        raise UserError("This command is for text models, and the checkpoint is a speech model.")
    return model


class Predictor(Pipeline[TextTask]):
    """Made by `bertlab.load`. Its public methods are `predict`, `index` and `ask`."""

    def __init__(
        self,
        stored: StoredModel,
        task: TextTask,
        precision: Precision | None,
        batch_size: int,
        max_length: int | None,
    ) -> None:
        """`precision` is None for an export."""
        task, tokenizer = task.for_model(stored).calibrated(Calibration.of(stored)), stored.tokenizer()
        encoder = stored_input_encoder(task, stored, tokenizer, max_length)
        self.stored = stored
        self.cache: PassageCache | None = None
        self.cached_passages: CachedPassages | None = None
        self.has_sigmoid = task.output == "scores" and stored.has_sigmoid
        runner: RowRunner
        if isinstance(stored, ExportedModel):
            runner = ExportRunner(stored, batch_size)
        else:
            from bertlab.inference.network_runner import NetworkRunner

            assert precision is not None
            self.network = stored.network(task.head, tokenizer).to(precision.device, precision.weights)
            runner = NetworkRunner(self.network, precision, batch_size, module=self.network)
        super().__init__(task, tokenizer, encoder, runner)

    def predict(self, inputs: Iterable[Any]) -> list[Prediction]:
        """One prediction for each input, in order, as the lines of `predictions.jsonl`.

        An input is a text, a `(text, text_pair)` or `(question, context)` tuple, or a dict with those
        keys; for multiple choice, a dict with `context`, `question` and `options`. A reranker also
        takes `(query, candidates)`. A dict's `id` is kept, and it may have the columns of training.
        A lone text, dict or pair counts as a list of one. `truncated` says whether an input was cut.
        """
        inputs = [inputs] if self._is_one_pair(inputs) else list(each_input(inputs))
        task = self.task.for_inputs(inputs)
        inputs = with_usual_keys(inputs, task)
        examples = (task.example_from(one, number) for number, one in enumerate(inputs))
        return with_own_ids(inputs, self.results(examples, task))

    def index(self, passages: Passages, out: StrPath, dtype: StateType | None = None) -> int:
        """Add texts or `(id, text)` pairs to the cache in the folder `out`, and answer from it from now on.

        Returns how many texts were new. Without ids, they are numbered in the order of indexing. An id
        that is indexed again gets the new text.
        """
        return self.add((Entry(*one) for one in _as_passages(passages)), out, dtype)

    def ask(
        self,
        question: str,
        passages: Passages | None = None,
        *,
        ids: Iterable[str | int] | None = None,
        candidates: int | None = None,
        top_k: int | None = 5,
        label: str | None = None,
    ) -> list[Prediction]:
        """Put one question to many passages, and return the `top_k` best predictions (None: all, ranked).

        The passages are the given ones, or those of the cache with these `ids`, or else the whole cache.
        With `candidates`, the model reads only that many of them, which BM25 finds best.
        Answers rank by their score, regression by its output, and classes by the probability of `label`.
        """
        if ids is not None and (passages is not None or candidates is not None):
            raise UserError("ids chooses the passages. Leave out passages and candidates.")
        if candidates is not None and candidates < 1:
            raise UserError(f"candidates={candidates} should be at least 1.")
        key = self.task.ranking_key(label)
        searched: PassageList | CachedPassages
        if passages is not None:
            searched = passages if isinstance(passages, PassageList) else PassageList(_as_passages(passages))
        elif self.cached_passages is not None:
            searched = self.cached_passages
        else:
            raise UserError("Give the passages, or load the model with index=CACHE.")
        chosen: Iterable[Passage] = searched if candidates is None else searched.best(question, candidates)
        if ids is not None and self.cache is not None:
            chosen = self.cache.passages(map(_plain_id, ids))
        return best_answers(self._answers(question, chosen), key, top_k)

    def add(self, entries: Iterable[Entry], out: StrPath, dtype: StateType | None) -> int:
        """As `index`, for passages that may come from a file."""
        cut: set[int] = set()
        segments_for = partial(self._segments_for, cut=cut)
        cache, added = self.indexer.index(entries, segments_for, Path(out).expanduser(), dtype)
        self.answer_from(cache)
        if cut:
            log.warning(
                "The model reads only the start of %s, so what stands later in them is never scored. "
                "Split such texts into shorter passages.", counted(len(cut), "long passage"),
            )  # fmt: skip
        return added

    def accepts(self, given: Any) -> bool:
        """Whether that is one valid input."""
        try:
            self.task.for_inputs([given]).example_from(given, 0)
        except UserError:
            return False
        return True

    def pair_of(self, question: str, passage: str) -> tuple[str, str]:
        return (passage, question) if self.task.cached == "first" else (question, passage)

    def outputs(self, rows: Sequence[Row]) -> list[Any]:
        outputs = super().outputs(rows)
        if self.cache is not None:
            self.indexer.repair(self.cache)
        return outputs

    def decode(self, task: Codec, example: Encoded, outputs: Sequence[Any]) -> Prediction:
        # A cross-encoder's task becomes another one for lists of candidates. Its scores must not change.
        if self.has_sigmoid and type(task) is not type(self.task):
            outputs = list(map(sigmoid, outputs))
        return cast(TextTask, task).predicted(example, outputs) | {"truncated": example.truncated}

    @cached_property
    def indexer(self) -> Indexer:
        if self.stored.decomposition is None:
            raise UserError(
                f"{self.stored.location} has no separated layers, so its passages cannot be cached. "
                "Train it with distill.sep_layers=K."
            )
        return Indexer(self.runner, self.stored.location)

    def answer_from(self, cache: PassageCache) -> None:
        self.cache = cache
        self.runner.read_from(cache)
        self.cached_passages = CachedPassages(cache)

    def _is_one_pair(self, inputs: Any) -> bool:
        """A tuple is how a pair is written, and also a collection of inputs."""
        if not (isinstance(inputs, tuple) and len(inputs) == 2 and self.accepts(inputs)):
            return False
        if isinstance(inputs[1], str) and self.accepts(inputs[0]):
            raise UserError("This model takes both texts and pairs. Write [(a, b)] for one pair, or [a, b].")
        return True

    def _answers(self, question: str, passages: Iterable[Passage]) -> Iterator[Prediction]:
        for chunk in chunked(passages, self.chunk_size):
            yield from as_answers(chunk, self.predict([self.pair_of(question, text) for _, text in chunk]))

    def _segments_for(self, texts: Sequence[str], cut: set[int]) -> list[Segment]:
        """The cached side of these passages' inputs. `cut` gets the hash of each that loses tokens."""
        encoder, is_first = self.encoder, self.task.cached == "first"
        parts = []
        for text, ids in zip(texts, encoder.tokenize(texts), strict=True):
            parts += (own := self.task.cached_parts(ids, encoder))
            if sum(map(len, own)) < len(ids) or own[-1] != ids[len(ids) - len(own[-1]) :]:
                cut.add(hash(text))
        segments = []
        for part in parts:
            ids, types, (split, _) = encoder.join(part, []) if is_first else encoder.join([], part)
            tokens = np.array([ids, types], np.int64)
            segments.append(Segment(self.task.cached, np.split(tokens, [split], 1)[not is_first].tobytes()))
        return segments


def with_usual_keys(inputs: Iterable[Any], task: TextTask) -> list[Any]:
    """A dict may have the columns of training, which then stand for `id` and for the keys of the texts."""
    return [
        {**given, **_usual_keys(given, number, task)} if isinstance(given, Mapping) else given
        for number, given in enumerate(inputs)
    ]


def _usual_keys(given: Mapping[Any, Any], number: int, task: TextTask) -> dict[str, Any]:
    columns, cells = task.columns, {plain(name): one for name, one in given.items() if isinstance(name, str)}
    usual = {"id": cells[plain(columns.id)]} if columns.id and plain(columns.id) in cells else {}
    for key, side in zip(task.input_keys, ("text", "text_pair"), strict=True):
        parts = columns.parts().get(side, ())
        if key in given and key not in map(plain, parts):
            continue
        if present := {part: cells[plain(part)] for part in parts if plain(part) in cells}:
            try:
                usual[key] = joined(present, parts)
            except BrokenRow as problem:
                raise UserError(f"Input {number}: {problem}.") from None
        elif found := [name for name in map(plain, candidates(getattr(columns, side), ())) if name in cells]:
            usual[key] = cells[found[0]]
    return usual


def with_own_ids(inputs: Iterable[Any], predictions: Iterable[Prediction]) -> list[Prediction]:
    return [
        prediction | ({"id": given["id"]} if isinstance(given, Mapping) and "id" in given else {})
        for given, prediction in zip(inputs, predictions, strict=True)
    ]


def as_answers(passages: Iterable[Passage], predictions: Iterable[Prediction]) -> Iterator[Prediction]:
    for (passage_id, text), prediction in zip(passages, predictions, strict=True):
        yield prediction | {"id": passage_id, "passage": text}


def best_answers(answers: Iterable[Prediction], key: RankingKey, count: int | None) -> list[Prediction]:
    return sorted(answers, key=key, reverse=True) if count is None else heapq.nlargest(count, answers, key)


def _as_passages(passages: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    def passage_from(given: Any) -> tuple[Any, str]:
        passage = (None, given) if isinstance(given, str) else given
        if not (isinstance(passage, Sequence) and len(passage) == 2 and isinstance(passage[1], str)):
            raise UserError(f"A passage should be a text or an (id, text) pair, not {given!r:.80}.")
        return None if passage[0] is None else _plain_id(passage[0]), encodable(passage[1])

    given = passages.items() if isinstance(passages, Mapping) else each_input(passages)
    return with_distinct_ids(map(passage_from, given), "The input")


def with_distinct_ids(passages: Iterable[tuple[Any, str]], holder: str) -> Iterator[tuple[Any, str]]:
    """Passages without ids get numbers, which those of the others could collide with."""
    hashes: dict[Any, int] = {}
    for own, text in passages:
        if hashes.setdefault(own, hash(text)) != hash(text) and own is not None:
            raise UserError(f"{holder} has two passages with the id {own!r}. Give each passage its own id.")
        if None in hashes and len(hashes) > 1:
            raise UserError(
                f"{holder} has passages with an id and others without (see {text[:40]!r}). Give ids to all."
            )
        yield own, text


def _plain_id(given: Any) -> str | int:
    if not isinstance(given, str | int | np.integer):
        raise UserError(f"A passage's id should be a text or a whole number, not {given!r:.80}.")
    return given if isinstance(given, str) else int(given)
