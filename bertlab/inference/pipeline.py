"""The way of new texts through a model: examples, rows of tokens, each row's output, and results."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from bertlab.data.batch import Batch
from bertlab.data.features import Encoded, Row, chunked
from bertlab.data.tokenizer import InputEncoder, unknown_token_warnings
from bertlab.errors import UserError
from bertlab.inference.runners import RowRunner
from bertlab.tasks.base import OutputKind

log = logging.getLogger(__name__)

# Input is sorted by length within this many batches: enough to group it well, at a bounded cost in memory.
BATCHES_PER_CHUNK = 16


class Codec(Protocol):
    """The methods of a `TextTask` that new input needs."""

    @property
    def output(self) -> OutputKind: ...
    def for_inputs(self, inputs: Sequence[Any]) -> "Codec": ...
    def example_from(self, given: Any, number: int) -> Any: ...
    def input_count(self, example: Any) -> int: ...
    def encode(self, examples: Sequence[Any], encoder: InputEncoder) -> list[Encoded]: ...
    def per_row(self, logits: Any, batch: Batch) -> Sequence[Any]: ...
    def row_output(self, logits: np.ndarray) -> Any: ...
    def decode(self, example: Encoded, outputs: Sequence[Any]) -> Any: ...


TaskT = TypeVar("TaskT", bound=Codec)


class Pipeline(Generic[TaskT]):
    def __init__(self, task: TaskT, tokenizer: Any, encoder: InputEncoder, runner: RowRunner) -> None:
        self.task, self.tokenizer, self.encoder, self.runner = task, tokenizer, encoder, runner
        self.chunk_size = runner.batch_size * BATCHES_PER_CHUNK
        self.truncated = 0  # How many examples have been cut so far.
        self._has_warned = False

    def results(self, examples: Iterable[Any], task: Codec) -> Iterator[Any]:
        """In order, and in bounded memory. `task` is the form of `self.task` that made these examples."""
        for chunk in chunked(examples, self.chunk_size, task.input_count):
            encoded = task.encode(chunk, self.encoder)
            self.truncated += sum(example.truncated for example in encoded)
            rows = [row for example in encoded for row in example.rows]
            self._warn_of_unknown_tokens(rows)
            for example, outputs in zip(encoded, by_example(encoded, self.outputs(rows)), strict=True):
                yield self.decode(task, example, outputs)

    def outputs(self, rows: Sequence[Row]) -> list[Any]:
        return self.runner.row_outputs(rows, self.task)

    def decode(self, task: Codec, example: Encoded, outputs: Sequence[Any]) -> Any:
        return task.decode(example, outputs)

    def _warn_of_unknown_tokens(self, rows: Sequence[Row]) -> None:
        unknown = self.encoder.token_kinds.unknown
        if not self._has_warned and any(unknown in row["input_ids"] for row in rows):
            ids = np.fromiter(chain.from_iterable(row["input_ids"] for row in rows), np.int64)
            counts = self.encoder.token_kinds.tally(np.bincount(ids))
            for warning in unknown_token_warnings(counts, "these inputs"):
                self._has_warned = True
                log.warning("%s", warning)


def by_example(examples: Iterable[Encoded], outputs: Iterable[Any]) -> Iterator[list[Any]]:
    """The outputs of each example's own rows."""
    remaining = iter(outputs)
    return (list(islice(remaining, len(example.rows))) for example in examples)


def each_input(inputs: Iterable[Any]) -> Iterable[Any]:
    """A lone text or dict counts as a list of one."""
    if hasattr(inputs, "columns"):  # Iterating over a DataFrame gives its column names.
        raise UserError("A table is no list of inputs. Give one of its columns, or table.to_dict('records').")
    return [inputs] if isinstance(inputs, str | Mapping) else inputs
