"""A trained text model in memory: the steps from examples to predictions, and its passage cache."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from bertlab.data.batch import PackedBatch
from bertlab.data.features import Encoded, Row, chunked, collate
from bertlab.errors import UserError
from bertlab.inference.cache.shortlist import Shortlist
from bertlab.inference.cache.store import Passage, PassageCache, StateType
from bertlab.inference.inputs import InputWatch, is_for_ranking
from bertlab.models.decomposed.network import DecomposedNetwork, Segment, segments_of
from bertlab.models.io.load import build_network, trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.tasks import Rank, Regression, TextTask
from bertlab.tasks.base import stored_input_encoder
from bertlab.tasks.calibration import Calibration
from bertlab.training.runtime.memory import explaining_out_of_memory
from bertlab.training.runtime.precision import Precision

# Input is sorted by length within this many batches: enough to group it well, at a bounded cost in memory.
_BATCHES_PER_CHUNK = 16


class LoadedModel:
    def __init__(
        self,
        stored: StoredModel,
        task: TextTask,
        precision: Precision,
        batch_size: int,
        max_length: int | None,
    ) -> None:
        self.stored, self.batch_size, self._precision = stored, batch_size, precision
        self.task = task = task.for_model(stored).calibrated(Calibration.of(stored))
        tokenizer = stored.tokenizer()
        self.encoder = stored_input_encoder(task, stored, tokenizer, max_length)
        self.network = build_network(
            trained_model(stored, task.head), tokenizer, task.head_kind, stored.decomposition
        )
        self.network.to(precision.device, precision.weights)
        self.cache: PassageCache | None = None
        self.shortlist: Shortlist | None = None
        self.truncated = 0  # How many examples have been cut so far.
        self.watch = InputWatch(self.encoder)

    @property
    def device(self) -> torch.device:
        return self._precision.device

    @property
    def chunk_size(self) -> int:
        return self.batch_size * _BATCHES_PER_CHUNK

    @property
    def may_be_reranker(self) -> bool:
        """A model from elsewhere with one output does not say what it is for."""
        return isinstance(self.task, Regression) and self.stored.recipe is None

    def as_reranker(self) -> Self:
        """The same network, for queries with lists of candidates."""
        reranker = copy.copy(self)
        reranker.task = Rank(name="rank", columns=self.task.columns)
        return reranker

    def for_inputs(self, inputs: Iterable[Any]) -> Self:
        """For the inputs of the Python API."""
        return self.as_reranker() if self.may_be_reranker and any(map(is_for_ranking, inputs)) else self

    def merit(self, label: str | None) -> Callable[[Mapping[str, Any]], float]:
        if label is not None and not self.task.head.labels:
            raise UserError("label= ranks by a class, and this model has none.")
        return self.task.merit(label)

    def candidates_for(self, question: str, count: int) -> list[Passage]:
        assert self.cache is not None and self.shortlist is not None
        if count < 1:
            raise UserError(f"candidates={count} should be at least 1.")
        return list(self.cache.passages(self.shortlist.ids(question, count)))

    def pair_of(self, question: str, passage: str) -> tuple[str, str]:
        return (passage, question) if self.task.cached == "first" else (question, passage)

    def stream(self, examples: Iterable[Any]) -> Iterator[dict[str, Any]]:
        for chunk in chunked(examples, self.chunk_size, self.task.input_count):
            encoded = self.task.encode(chunk, self.encoder)
            self.truncated += sum(example.truncated for example in encoded)
            rows = [row for example in encoded for row in example.rows]
            self.watch.note_tokens(row["input_ids"] for row in rows)
            yield from self.decode(encoded, self.outputs(rows))

    def decode(self, examples: Sequence[Encoded], outputs: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
        remaining = iter(outputs)
        for example in examples:
            yield self.task.decode(example, [next(remaining) for _ in example.rows])

    def outputs(self, rows: Sequence[Row]) -> list[np.ndarray]:
        """The logits of each row."""
        lengths = [len(row["input_ids"]) for row in rows]
        if layout := self.stored.decomposition:  # By passage, so that rows which share one stay close.
            lengths = [row["segment_lengths"][layout.cached == "second"] for row in rows]
        order = sorted(range(len(rows)), key=lambda index: -lengths[index])
        outputs: dict[int, np.ndarray] = {}
        for indices in chunked(order, self.batch_size):
            batch = collate([rows[index] for index in indices])
            with self._computing():
                logits = self.network(batch.inputs.to(self.device)).logits
            outputs.update(zip(indices, self.task.per_row(logits, batch), strict=True))
        self._repair_cache()
        return [outputs[index] for index in range(len(rows))]

    @property
    def word_vectors(self) -> torch.Tensor:
        return self._decomposed.word_vectors

    def open_cache(self, folder: Path) -> PassageCache:
        return self._use(PassageCache(folder, self.fingerprint, self.word_vectors))

    def create_or_open_cache(self, folder: Path, dtype: StateType | None) -> PassageCache:
        return self._use(
            PassageCache.create_or_open(
                folder, self.fingerprint, self.word_vectors, self.stored.location, dtype
            )
        )

    def lower_states(self, texts: Sequence[str]) -> dict[Segment, torch.Tensor]:
        """What a cache holds of these passages."""
        network, encoder = self._decomposed, self.encoder
        parts = [
            part for tokens in encoder.tokenize(texts) for part in self.task.cached_parts(tokens, encoder)
        ]
        states: dict[Segment, torch.Tensor] = {}
        for some in chunked(parts, self.batch_size):
            inputs = [
                encoder.join(*((part, []) if network.layout.cached == "first" else ([], part)))
                for part in some
            ]
            segments = segments_of(PackedBatch.of([one._asdict() for one in inputs]))
            cached = [segment for segment in segments if segment.side == network.layout.cached]
            with self._computing():
                states.update(zip(cached, network.encode(cached), strict=True))
        return states

    @cached_property
    def fingerprint(self) -> str:
        """What a cache must share with this model: a hash of its weights and layout."""
        described = self._decomposed.layout.model_dump_json() + self.network.fingerprint()
        return hashlib.sha256(described.encode()).hexdigest()

    def _use(self, cache: PassageCache) -> PassageCache:
        self.cache = self._decomposed.store = cache
        self.shortlist = Shortlist(cache)
        return cache

    def _repair_cache(self) -> None:
        if self.cache is not None:
            for damaged in chunked(list(self.cache.damaged), self.batch_size):
                with self._computing():
                    states = self._decomposed.encode(damaged)
                self.cache.repair(dict(zip(damaged, states, strict=True)))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with (
            explaining_out_of_memory(self.batch_size, "batch_size"),
            torch.inference_mode(),
            self._precision.autocast(),
        ):
            yield

    @property
    def _decomposed(self) -> DecomposedNetwork:
        if not isinstance(self.network, DecomposedNetwork):
            raise UserError(
                f"{self.stored.location} has no separated layers, so its passages cannot be cached. "
                "Train it with distill.sep_layers=K."
            )
        return self.network
