"""Running a model over a split: every row exactly once, on any number of processes."""

import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from bertlab.data.sampler import MicroBatcher, Rows, load_pass
from bertlab.models.network import Network
from bertlab.training.criterion import Scores, Task
from bertlab.training.runtime.memory import explaining_out_of_memory
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.process import leave_signals_to_parent
from bertlab.training.runtime.world import World

if TYPE_CHECKING:  # It imports Lightning, which would double the time that `predict` takes to start.
    from bertlab.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 30  # Of progress, where there is no terminal for a bar.


@dataclass(frozen=True)
class Evaluator:
    task: Task
    world: World
    precision: Precision
    micro_batch_size: int
    progress_bar: bool = False
    workers: int = 0

    def score(self, network: Network, rows: Rows, split: str) -> Scores:
        """All processes get the metrics; only the first has the predictions."""
        return self.score_outputs(rows, self.outputs(network, rows, split), split)

    def score_outputs(self, rows: Rows, outputs: list[np.ndarray], split: str) -> Scores:
        scores = self.task.score(rows, outputs, split) if self.world.is_first else Scores([])
        scores.metrics = self.world.on_first(lambda: scores.metrics)
        return scores

    def outputs(
        self, network: Network, rows: Rows, title: str = "", stopwatch: "Stopwatch | None" = None
    ) -> list[np.ndarray]:
        """The logits of each row, in the order of `rows`."""
        self._share_running_statistics(network)
        micro_batcher = MicroBatcher(self.world.rank, self.world.size, self.micro_batch_size)
        passes = micro_batcher.deal(np.arange(len(rows)), rows.lengths)
        own: dict[int, np.ndarray] = {}
        loaded = (load_pass(rows, indices, network.planners) for indices in passes)
        if self.workers:
            load = partial(load_pass, rows, planners=network.planners)
            options = {"num_workers": self.workers, "worker_init_fn": leave_signals_to_parent}
            loaded = iter(DataLoader(passes, batch_size=None, collate_fn=load, **options))  # type: ignore[arg-type]
        was_training = network.training
        network.eval()
        try:
            for indices in _shown(passes, title) if self.progress_bar and self.world.is_first else passes:
                self.world.stop_if_signalled()
                _, batch, is_filler = next(loaded)
                if stopwatch:
                    stopwatch.data_arrived()
                with (
                    explaining_out_of_memory(self.micro_batch_size),
                    torch.no_grad(),
                    self.precision.autocast(),
                ):
                    logits = network(batch.to(self.world.device).inputs).logits
                if not is_filler:
                    own.update(zip(indices.tolist(), self.task.per_row(logits, batch), strict=True))
                if stopwatch:
                    stopwatch.step_ended([] if is_filler else [batch])
        finally:
            network.train(was_training)
        gathered = {index: output for part in self.world.exchange(own) for index, output in part.items()}
        return [gathered[index] for index in range(len(rows))]

    def _share_running_statistics(self, network: Network) -> None:
        """Each process's batch norms have seen its own examples. The first's are the ones that are saved."""
        buffers = [buffer for name, buffer in network.named_buffers() if ".running_" in name]
        if buffers and self.world.size > 1:
            for own, first in zip(
                buffers, self.world.on_first(lambda: [one.cpu() for one in buffers]), strict=True
            ):
                own.copy_(first)


def _shown(passes: list[np.ndarray], title: str) -> Iterator[np.ndarray]:
    if sys.stderr.isatty():
        yield from tqdm(passes, title, unit="batch", leave=False)
        return
    last_line = time.monotonic()
    for number, indices in enumerate(passes):
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: batch %d of %d", title, number, len(passes))
        yield indices
