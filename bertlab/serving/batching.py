"""The threads that run the model, on batches that the waiting requests share."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from weakref import ref

import numpy as np

from bertlab.data.features import Row

_PATIENCE = 0.1  # Of the time that the last pass took.
_LULL_SECONDS = 1.0  # After so long without work, a batcher needs no cores kept free.


@dataclass(eq=False)
class _Job:
    rows: Sequence[Row]
    waiting: list[int]  # The longest row is the last.
    outputs: dict[int, np.ndarray] = field(default_factory=dict)
    result: Future[list[np.ndarray]] = field(default_factory=Future)


_Batch = list[tuple[_Job, int]]


class Batcher:
    """The requests take turns row by row, so a small one waits for a pass, not for all of a large one.

    Cores share a small batch badly, as each of them goes through all the weights for a few rows. So with
    several requests at hand, the `cores` divide into lanes that run their own passes. A lone request has all.
    While its `rival` is busy, a batcher leaves it a lane's share of the cores.
    """

    def __init__(
        self,
        compute: Callable[[Sequence[Row]], Sequence[np.ndarray]],
        batch_size: int,
        cores: int = 1,
        tokens_per_core: float = math.inf,
        use_cores: Callable[[int], None] = lambda count: None,
        most_lanes: int = 2,
    ) -> None:
        """A pass is full once it has `batch_size` rows, or `tokens_per_core` for each of its cores."""
        self._tokens_per_core, self._use_cores = tokens_per_core, use_cores
        self._compute, self._batch_size, self._cores = compute, batch_size, cores
        self._lanes = self._free_lanes = min(cores, most_lanes)
        self._jobs: deque[_Job] = deque()
        self._open_rows = 0  # Waiting, or in a pass.
        self._changed = threading.Condition()
        self._is_closed = False
        self._last_pass = -math.inf
        self.rival: Batcher | None = None
        self._threads = [
            threading.Thread(target=self._work, name="bertlab-model", daemon=True) for _ in range(self._lanes)
        ]
        for thread in self._threads:
            thread.start()

    @property
    def is_alive(self) -> bool:
        return all(thread.is_alive() for thread in self._threads)

    @property
    def is_busy(self) -> bool:
        return self._open_rows > 0 or time.monotonic() - self._last_pass < _LULL_SECONDS

    def submit(self, rows: Sequence[Row]) -> Future[list[np.ndarray]]:
        """Cancelling the future drops the rows that still wait."""
        job = _Job(rows, sorted(range(len(rows)), key=lambda index: len(rows[index]["input_ids"])))
        if not rows:
            job.result.set_result([])
            return job.result
        with self._changed:
            self._jobs.append(job)
            self._open_rows += len(rows)
            self._changed.notify_all()
        job.result.add_done_callback(partial(self._drop, ref(job)))  # A cycle would keep its rows alive.
        return job.result

    def close(self) -> None:
        """Returns once all that was submitted is done."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        if self._lanes > 1:
            self._use_cores(self._cores)  # A new thread would begin with a lane's last count.

    def _work(self) -> None:
        used = None
        while turn := self._next_turn():
            batch, lanes = turn
            if self._lanes > 1 and used != (cores := self._cores * lanes // self._lanes):
                self._use_cores(used := cores)
            started = time.monotonic()
            self._run(batch)
            self._end_turn(batch, lanes, time.monotonic() - started)

    def _open_lanes(self) -> int:
        return self._free_lanes - bool(self._lanes > 1 and self.rival and self.rival.is_busy)

    def _next_turn(self) -> tuple[_Batch, int] | None:
        """A batch, and how many lanes it has taken."""
        with self._changed:
            self._changed.wait_for(lambda: self._open_lanes() > 0 if self._jobs else self._is_closed)
            if not self._jobs:
                return None
            lanes = max(self._open_lanes(), 1) if len(self._jobs) == 1 else 1
            self._free_lanes -= lanes
            # A lane that took more than its share would leave the other with passes of a row or two.
            size = min(math.ceil(self._open_rows * lanes / self._lanes), self._batch_size)
            room = self._tokens_per_core * self._cores * lanes / self._lanes
            batch: _Batch = []
            while self._jobs and len(batch) < size and room > 0:
                job = self._jobs.popleft()
                batch.append((job, index := job.waiting.pop()))
                room -= len(job.rows[index]["input_ids"])
                if job.waiting:
                    self._jobs.append(job)
            return batch, lanes

    def _end_turn(self, batch: _Batch, lanes: int, seconds: float) -> None:
        """Clients that have their answers mostly ask again at once, and the first would get a pass alone."""
        answered = len({job for job, _ in batch if job.result.done()})
        with self._changed:
            self._open_rows -= len(batch)
            self._last_pass = time.monotonic()
            self._changed.wait_for(
                lambda: self._is_closed or sum(len(job.waiting) for job in self._jobs) >= answered,
                _PATIENCE * seconds,
            )
            self._free_lanes += lanes
            self._changed.notify_all()

    def _run(self, batch: _Batch) -> None:
        try:
            outputs = self._compute([job.rows[index] for job, index in batch])
        except Exception as error:
            first, *others = jobs = list(dict.fromkeys(job for job, _ in batch))
            if not others:
                self._fail(first, error)
                return
            error.__traceback__ = None  # Its frames hold the memory that may have run out.
            for job in jobs:  # Each alone, so that only the one at fault fails.
                self._run([entry for entry in batch if entry[0] is job])
            return
        with self._changed:
            for (job, index), output in zip(batch, outputs, strict=True):
                job.outputs[index] = output
                if len(job.outputs) == len(job.rows) and job.result.set_running_or_notify_cancel():
                    job.result.set_result([job.outputs[number] for number in range(len(job.rows))])

    def _fail(self, job: _Job, error: Exception) -> None:
        with self._changed:
            # It may have failed in the other lane too.
            if not job.result.done() and job.result.set_running_or_notify_cancel():
                job.result.set_exception(error)

    def _drop(self, reference: Callable[[], _Job | None], _result: Future) -> None:
        with self._changed:
            if (job := reference()) and job.waiting:
                self._jobs.remove(job)
                self._open_rows -= len(job.waiting)
