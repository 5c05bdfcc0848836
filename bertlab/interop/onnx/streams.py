"""One graph on all cores: how inputs are sorted, batched, padded and spread over threads."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from math import ceil
from pathlib import Path

import numpy as np

from bertlab.interop.onnx.runtimes import Arrays, Session, open_session

_BATCH_TOKENS = 512  # Enough for full speed in the products, and few enough to stay in a core's cache.
_MOST_PADDING = 64  # Of one input. Only attention pays for it, but by the square.
_FEWEST_TOKENS = 48  # For each stream. With fewer, it would spend its time on reading the weights.


class Streams:
    """Each core works through batches of its own, which spares them all waiting for one another.

    A small job that finds the cores idle has them all work on one batch instead, to be done sooner. Each
    of the two ways holds the weights, from its first use on.
    """

    def __init__(self, graph: Path, runtime: str, cores: int, batch_size: int, pad_id: int) -> None:
        self._graph, self._runtime, self._cores = graph, runtime, cores
        self._batch_size, self._pad_id = batch_size, pad_id
        self._sessions: dict[int, Session] = {}
        self._pool = ThreadPoolExecutor(cores, "bertlab-stream")
        self._opening, self._counting, self._jobs = threading.Lock(), threading.Lock(), 0

    def run(
        self,
        inputs: Sequence[Arrays],
        compute: Callable[[Session, Arrays], Iterable[np.ndarray]],
        one_core: bool = False,
    ) -> list[np.ndarray]:
        """Each input's result, in order. `compute` gives those of one padded batch.

        With `one_core`, the calling thread is the only stream.
        """
        if not inputs:
            return []
        lengths = [len(one["input_ids"]) + len(one.get("passage_mask", ())) for one in inputs]
        with self._job() as is_only_job:
            is_alone = is_only_job and not one_core
            is_small = len(inputs) < self._cores or sum(lengths) < self._cores * _FEWEST_TOKENS
            is_shared = self._cores == 1 or (is_alone and is_small)
            session = self.session(self._cores if is_shared else 1)
            batches = self._batches(lengths, self._cores if is_alone and not is_shared else 1)

            def run_batch(batch: list[int]) -> Iterable[tuple[int, np.ndarray]]:
                feed = padded([inputs[index] for index in batch], self._pad_id)
                return zip(batch, compute(session, feed), strict=True)

            each = map if is_shared or one_core else self._pool.map
            results = dict(chain.from_iterable(each(run_batch, batches)))
        return [results[index] for index in range(len(inputs))]

    def session(self, threads: int) -> Session:
        if threads not in self._sessions:
            with self._opening:
                if threads not in self._sessions:
                    self._sessions[threads] = open_session(
                        self._graph, self._runtime, threads, self._cores // threads
                    )
        return self._sessions[threads]

    def _batches(self, lengths: Sequence[int], streams: int) -> list[list[int]]:
        """Longest first, of about equal numbers of tokens, and as many for each stream."""
        total, tokens, share = sum(lengths), 0, -1
        count = streams * ceil(total / (streams * _BATCH_TOKENS))
        batches: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            tokens += lengths[index]
            before, share = share, (tokens - lengths[index] // 2 - 1) * count // total  # Of its middle token.
            is_full = share != before or len(batches[-1]) == self._batch_size
            if is_full or lengths[batches[-1][0]] - lengths[index] > _MOST_PADDING:
                batches.append([])
            batches[-1].append(index)
        return batches

    @contextmanager
    def _job(self) -> Iterator[bool]:
        """Whether it is the only one."""
        with self._counting:
            self._jobs += 1
            is_alone = self._jobs == 1
        try:
            yield is_alone
        finally:
            with self._counting:
                self._jobs -= 1


def padded(inputs: Sequence[Arrays], pad_id: int) -> dict[str, np.ndarray]:
    """Each input's arrays, [length, ...], as [batch, the longest, ...]."""
    if len(inputs) == 1:
        return {name: one[None] for name, one in inputs[0].items()}
    feed = {}
    for name, first in inputs[0].items():
        shape = len(inputs), max(len(one[name]) for one in inputs), *first.shape[1:]
        feed[name] = np.full(shape, pad_id if name == "input_ids" else 0, first.dtype)
        for row, one in zip(feed[name], inputs, strict=True):
            row[: len(one[name])] = one[name]
    return feed
