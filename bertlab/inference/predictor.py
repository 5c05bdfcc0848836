"""`bertlab.load`: a trained model, ready for new input."""

from __future__ import annotations

import heapq
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from bertlab.config.settings import InputSettings
from bertlab.data.columns import Given, candidates, joined, plain
from bertlab.data.documents import PASSAGE_LENGTH, Splitter
from bertlab.data.features import Encoded, Row, chunked
from bertlab.data.rows import BrokenRow
from bertlab.data.tokenizer import encodable
from bertlab.errors import UserError, counted
from bertlab.inference.cache.database import StateType
from bertlab.inference.cache.indexer import Indexer, LowerLayers
from bertlab.inference.cache.inputs import Entry, InputReader, Inputs, check_ids
from bertlab.inference.cache.retrievers import Choice, Retrievers
from bertlab.inference.cache.shortlist import CachedPassages, PassageList
from bertlab.inference.cache.store import Passage, PassageCache
from bertlab.inference.pipeline import Codec, Pipeline, each_input
from bertlab.inference.runners import ExportRunner, RowRunner, precision_for
from bertlab.interop.exported import ExportedModel
from bertlab.interop.load import open_checkpoint
from bertlab.models.decomposed.layout import Segment
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import RankingKey, TextTask
from bertlab.tasks.calibration import Calibration, sigmoid
from bertlab.tasks.ranking.retriever import Retriever
from bertlab.tasks.ranking.task import Rank
from bertlab.tasks.registry import task_of
from bertlab.tasks.setup import stored_input_encoder

if TYPE_CHECKING:
    from bertlab.inference.transcriber import Transcriber
    from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]
Passages = Iterable[str | tuple[str | int | None, str]] | Mapping[Any, str]
Prediction = dict[str, Any]

_SHORTEST_PASSAGE = 16


def load(
    checkpoint: StrPath,
    *,
    index: StrPath | None = None,
    retriever: Choice = None,
    device: str = "auto",
    precision: str | int = 32,
    batch_size: int = 32,
    max_length: int | None = None,
) -> Predictor | Transcriber:
    """Load a run, an export, a model folder or a Hub model. `index` is a passage cache to answer from.

    `retriever` is an embedding model for the first stage: by default the cache's own, and with False none.
    """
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
    predictor.indexer = replace(predictor.indexer, retrievers=Retrievers(retriever, device, batch_size))
    if index is not None:
        predictor.require_passages()
        predictor.answer_from(predictor.indexer.open(Path(index).expanduser()), predictor.indexer)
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
        layers = LowerLayers(runner, stored.location, self._windows_of) if stored.decomposition else None
        self.indexer = Indexer(layers)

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

    def index(
        self,
        passages: Passages | os.PathLike[str],
        out: StrPath,
        dtype: StateType | None = None,
        *,
        retriever: Choice = None,
        remove: str | Iterable[str | int] = (),
        passage_length: int | None = None,
    ) -> int:
        """Add texts or `(id, text)` pairs to the cache in the folder `out`, and answer from it from now on.

        Returns how many texts were new. Without ids, they are numbered in the order of indexing. An id
        that is indexed again gets the new text. A `Path` is a folder or a file, as for `bertlab index`.
        `remove` has ids or sources to delete, and `retriever` adds that model's vectors.
        """
        self.require_passages()
        folder = Path(out).expanduser()
        indexer = replace(self.indexer, retrievers=self.indexer.retrievers.choosing(retriever))
        if isinstance(passages, os.PathLike):
            reader = self.input_reader(InputSettings(), indexer.retriever_for(folder), passage_length)
            inputs = reader.read(os.fspath(passages), folder)
        else:
            inputs = Inputs(_entries_of(passages))
        names = [remove] if isinstance(remove, str | int | os.PathLike) else list(remove)
        cache, added, _ = indexer.index(inputs, folder, dtype, names)
        self.warn_of_long(inputs)
        self.answer_from(cache, indexer)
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
    ) -> list[Prediction]:
        """Put one question to many passages, and return the `top_k` best predictions (None: all, ranked).

        The passages are the given ones, or those of the cache with these `ids`, or else the whole cache.
        With `candidates`, the model reads only that many of them, which the first stage finds best.
        Answers rank by their score, regression by its output, and classes by the probability of `label`.
        """
        if ids is not None and (passages is not None or candidates is not None):
            raise UserError("ids chooses the passages. Leave out passages and candidates.")
        if candidates is not None and candidates < 1:
            raise UserError(f"candidates={candidates} should be at least 1.")
        key = self.task.ranking_key(label)
        searched: PassageList | CachedPassages
        if isinstance(passages, PassageList):
            searched = passages
        elif passages is not None:
            given = [(one.id, *one.texts) for one in _entries_of(passages)]
            searched = PassageList(given, self.indexer.retrievers.chosen() if candidates else None)
        elif self.cache is not None and self.cached_passages is not None:
            self.cache.refresh()
            searched = self.cached_passages
        else:
            raise UserError("Give the passages, or load the model with index=CACHE.")
        chosen: Iterable[Passage] = searched if candidates is None else searched.best(question, candidates)
        if ids is not None and self.cache is not None:
            chosen = self.cache.passages(map(_plain_id, ids))
        return best_answers(self._answers(question, chosen), key, top_k)

    def require_passages(self) -> None:
        """A cache is of use for its states, or to a model that can rank."""
        if not self.stored.decomposition and type(self.task).ranking_key is TextTask.ranking_key:
            raise UserError(
                f"{self.stored.location} cannot rank passages, and has no separated layers. A passage cache "
                "is for a reranker or a question-answering model."
            )

    def input_reader(
        self, data: InputSettings, retriever: Retriever | None, length: int | None, keep: Given = "all"
    ) -> InputReader:
        """It cuts documents into passages of `length` tokens, or fewer if either model takes no more."""
        room = self._room
        if length is not None and length < _SHORTEST_PASSAGE:
            raise UserError(f"passage_length={length} should be at least {_SHORTEST_PASSAGE}.")
        most = min(length or PASSAGE_LENGTH, room, retriever.spare_tokens("") if retriever else room)

        def size(text: str) -> int:
            return len(self.encoder.tokenize([text])[0])

        def size_for_both(text: str) -> int:
            return max(size(text), most - retriever.spare_tokens(text)) if retriever else size(text)

        documents = Splitter(size_for_both, most)
        task = self.task.for_inputs([("", [""])])  # A stock reranker's is Rank.
        # A row's best part can stand for it in a ranking, but a class or a grade is that of the whole text.
        cuts_rows = isinstance(task, Rank) and task.output == "scores"
        rows = documents if length else Splitter(size, room) if cuts_rows else None
        passages_in = partial(task.passages_in, column=data.text or data.text_pair, id=data.id)
        return InputReader(passages_in, documents, rows, data, keep)

    def warn_of_long(self, inputs: Inputs) -> None:
        if self.task.has_windows:
            return
        room = self._room
        texts = {text for one in inputs.entries for text in one.texts if len(text.encode()) > room}
        starts = (self.encoder.tokenize_starts(chunk, room) for chunk in chunked(texts, self.chunk_size))
        if count := sum(len(tokens) > room for chunk in starts for tokens in chunk):
            log.warning(
                "The model reads only the start of %s, so what stands later in them is never scored. "
                "Split such texts, or index them from a file with passage_length=%d.",
                counted(count, "long passage"), room,
            )  # fmt: skip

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

    def answer_from(self, cache: PassageCache, indexer: Indexer) -> None:
        self.cache, self.cached_passages = cache, CachedPassages(cache, indexer.retrievers)
        if indexer.layers:
            self.runner.read_from(cache)

    @property
    def _room(self) -> int:
        """The tokens of a passage that one input holds, beside any question of the usual length."""
        if self.encoder.budgets:
            return getattr(self.encoder.budgets, self.task.cached)
        if not self.task.has_pairs and self.task.output == "vectors":
            return self.encoder.room(pair=False)
        room = self.encoder.room(pair=True)
        return room - min(self.task.query_length, room // 2)

    def _is_one_pair(self, inputs: Any) -> bool:
        """A tuple is how a pair is written, and also a collection of inputs."""
        if not (isinstance(inputs, tuple) and len(inputs) == 2 and self.accepts(inputs)):
            return False
        if isinstance(inputs[1], str) and self.accepts(inputs[0]):
            raise UserError("This model takes both texts and pairs. Write [(a, b)] for one pair, or [a, b].")
        return True

    def _answers(self, question: str, passages: Iterable[Passage]) -> Iterator[Prediction]:
        for chunk in chunked(passages, self.chunk_size):
            yield from as_answers(chunk, self.predict([self.pair_of(question, one.text) for one in chunk]))

    def _windows_of(self, texts: Sequence[str]) -> list[list[Segment]]:
        """The cached side of each passage's inputs."""
        encoder, is_first = self.encoder, self.task.cached == "first"

        def segment(part: list[int]) -> Segment:
            ids, types, (split, _) = encoder.join(part, []) if is_first else encoder.join([], part)
            tokens = np.array([ids, types], np.int64)
            return Segment(self.task.cached, np.split(tokens, [split], 1)[not is_first].tobytes())

        return [list(map(segment, self.task.cached_parts(ids, encoder))) for ids in encoder.tokenize(texts)]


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
    """A column that is called like a part of the answer becomes `input_NAME`, as in `predict`."""
    for (passage_id, text, source, details), prediction in zip(passages, predictions, strict=True):
        columns = json.loads(details or "{}")
        own = {"id": passage_id, "source": source, "heading": columns.pop("heading", None), "passage": text}
        answer = prediction | own
        for name, value in columns.items():
            free = name
            while free in answer or (free != name and free in columns):
                free = f"input_{free}"
            answer[free] = value
        yield answer


def best_answers(answers: Iterable[Prediction], key: RankingKey, count: int | None) -> list[Prediction]:
    """Of a long row's parts, only the best."""
    best: dict[Any, Prediction] = {}
    for answer in answers:
        best[answer["id"]] = max(best.get(answer["id"], answer), answer, key=key)
        if count is not None and len(best) > 2 * count:
            best = {one["id"]: one for one in heapq.nlargest(count, best.values(), key)}
    return sorted(best.values(), key=key, reverse=True)[:count]


def _entries_of(passages: Iterable[Any]) -> list[Entry]:
    def entry_from(given: Any) -> Entry:
        passage = (None, given) if isinstance(given, str) else given
        if not (isinstance(passage, Sequence) and len(passage) == 2 and isinstance(passage[1], str)):
            raise UserError(f"A passage should be a text or an (id, text) pair, not {given!r:.80}.")
        return Entry(None if passage[0] is None else _plain_id(passage[0]), (encodable(passage[1]),))

    entries = list(
        map(entry_from, passages.items() if isinstance(passages, Mapping) else each_input(passages))
    )
    check_ids(entries, "The input")
    return entries


def _plain_id(given: Any) -> str | int:
    if not isinstance(given, str | int | np.integer):
        raise UserError(f"A passage's id should be a text or a whole number, not {given!r:.80}.")
    return given if isinstance(given, str) else int(given)
