"""Running a network without gradients: over any rows, and over a split on any number of processes."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from bertlab.data.features import Features, chunked
from bertlab.data.sampler import MicroBatcher, Pass, Rows, load_pass
from bertlab.models.network import Network, Output
from bertlab.training.criterion import Scores, Trainable
from bertlab.training.runtime.memory import explaining_out_of_memory
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.process import leave_signals_to_parent
from bertlab.training.runtime.world import World

if TYPE_CHECKING:  # It imports Lightning, which would double the time that `predict` takes to start.
    from bertlab.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30  # Of progress, where there is no terminal for a bar.

PerRow = Callable[[Any, Any], Sequence[Any]]  # From the logits and their batch to each row's output.


@dataclass(frozen=True)
class Runner:
    """The forward passes of evaluation, prediction, embedding, transcription and serving."""

    network: Callable[[Any], Output]  # On the device of `precision`, and in evaluation mode.
    precision: Precision
    batch_size: int
    size_key: str = "batch_size"  # The key that a user should lower when memory runs out.
    grad_mode: Callable[[], AbstractContextManager[Any]] = torch.inference_mode

    def logits(self, batch: Any) -> Any:
        with self.computing():
            return self.network(batch.to(self.precision.device).inputs).logits

    def outputs(
        self, lengths: np.ndarray, collate: Callable[[np.ndarray], Any], per_row: PerRow
    ) -> list[Any]:
        """For rows of these lengths, in order. `collate` makes a batch of those with the given indices."""
        batches = map(np.array, chunked(np.argsort(-lengths, kind="stable"), self.batch_size))
        found = self.run((Pass(indices, collate(indices), is_filler=False) for indices in batches), per_row)
        return [found[index] for index in range(len(lengths))]

    def run(self, passes: Iterable[Pass], per_row: PerRow) -> dict[int, Any]:
        """Each row's output, by its index."""
        found: dict[int, Any] = {}
        for indices, batch, is_filler in passes:
            logits = self.logits(batch)
            if not is_filler:
                found.update(zip(indices.tolist(), per_row(logits, batch), strict=True))
        return found

    @contextmanager
    def computing(self) -> Iterator[None]:
        with (
            explaining_out_of_memory(self.batch_size, self.size_key),
            self.grad_mode(),
            self.precision.autocast(),
        ):
            yield


@dataclass(frozen=True)
class Evaluator:
    """Scores a split. Every row runs exactly once, in one of the processes."""

    task: Trainable
    world: World
    precision: Precision
    micro_batch_size: int
    progress_bar: bool = False
    workers: int = 0

    def score(self, network: Network, rows: Rows, split: str) -> Scores:
        """All processes get the metrics; only the first has the predictions."""
        return self.score_outputs(rows, self.outputs(network, rows, split), split)

    def score_outputs(self, rows: Rows, outputs: list[np.ndarray], split: str) -> Scores:
        scores = self.task.scored(rows, outputs, split) if self.world.is_first else Scores([])
        if isinstance(rows, Features) and len(scores.predictions) == rows.example_count:
            for line, is_cut in zip(scores.predictions, rows.are_truncated.tolist(), strict=True):
                line["truncated"] = is_cut
        scores.metrics = self.world.on_first(lambda: scores.metrics)
        return scores

    def outputs(
        self, network: Network, rows: Rows, title: str = "", stopwatch: "Stopwatch | None" = None
    ) -> list[np.ndarray]:
        """The logits of each row, in the order of `rows`."""
        self._share_running_statistics(network)
        # Training may go on, and cannot use a tensor that was made in inference mode.
        runner = Runner(network, self.precision, self.micro_batch_size, "micro_batch_size", torch.no_grad)
        was_training = network.training
        network.eval()
        try:
            own = runner.run(self._own_passes(network, rows, title, stopwatch), self.task.per_row)
        finally:
            network.train(was_training)
        gathered = {index: output for part in self.world.exchange(own) for index, output in part.items()}
        return [gathered[index] for index in range(len(rows))]

    def _own_passes(
        self, network: Network, rows: Rows, title: str, stopwatch: "Stopwatch | None"
    ) -> Iterator[Pass]:
        micro_batcher = MicroBatcher(self.world.rank, self.world.size, self.micro_batch_size)
        batches = micro_batcher.deal(np.arange(len(rows)), rows.lengths)
        load = partial(load_pass, rows, planners=network.planners)
        loaded: Iterator[Pass] = map(load, batches)
        if self.workers:
            options = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
            loaded = iter(DataLoader(batches, batch_size=None, collate_fn=load, **options))  # type: ignore[arg-type]
        for _ in _with_progress(batches, title) if self.progress_bar and self.world.is_first else batches:
            self.world.stop_if_signalled()
            one = next(loaded)
            if stopwatch:
                stopwatch.data_arrived()
            yield one
            if stopwatch:
                stopwatch.step_ended([] if one.is_filler else [one.batch])

    def _share_running_statistics(self, network: Network) -> None:
        """Each process's batch norms have seen its own examples. The first's are the ones that are saved."""
        buffers = [buffer for name, buffer in network.named_buffers() if ".running_" in name]
        if buffers and self.world.size > 1:
            firsts = self.world.on_first(lambda: [one.cpu() for one in buffers])
            for own, first in zip(buffers, firsts, strict=True):
                own.copy_(first)


def _with_progress(batches: list[np.ndarray], title: str) -> Iterator[np.ndarray]:
    if sys.stderr.isatty():
        yield from tqdm(batches, title, unit="batch", leave=False)
        return
    last_line = time.monotonic()
    for number, indices in enumerate(batches):
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: batch %d of %d", title, number, len(batches))
        yield indices
