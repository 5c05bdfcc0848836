"""Where a request's work runs, so that short requests never wait behind long ones.

A short request is tokenized at once and has a batcher for its kind alone. Long ones go piece by piece
through one thread that tokenizes and decodes, and through a second batcher. Only a few pieces are under way
at a time, which bounds the memory however many requests wait.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from bertlab.data.features import Encoded, Row, chunked
from bertlab.inference.pipeline import by_example
from bertlab.inference.runners import RowRunner
from bertlab.serving.batching import Batcher

T = TypeVar("T")
R = TypeVar("R")

# Sizes are in characters, and each text counts for a few more.
_SHORT, _PIECE, _PER_TEXT = 2000, 4000, 50
_REPLY_PIECE = 200_000  # Characters of JSON, which take some milliseconds to write.
_MOST_PIECES = 32  # Enough to fill a GPU's batch.
_TOKENS_PER_CORE = 1024  # In a pass. A CPU gains nothing from more, and other requests would wait for it.
_LONGEST_PAUSE = 0.02  # Seconds, so that long requests advance under a steady stream of short ones.


class Workers:
    def __init__(self, compute: Callable[[Sequence[Row]], Sequence[np.ndarray]], runner: RowRunner) -> None:
        cores, tokens = (runner.cores, _TOKENS_PER_CORE) if runner.cores else (1, math.inf)
        self.short, self.long = (
            Batcher(compute, runner.batch_size, cores, tokens, runner.use_cores, runner.most_lanes)
            for _ in range(2)
        )
        self.short.rival, self.long.rival = self.long, self.short
        self._thread = ThreadPoolExecutor(1, "bertlab-text")
        self._room = asyncio.Semaphore(_MOST_PIECES)
        self._short_requests, self._no_short_request = 0, threading.Event()
        self._no_short_request.set()

    @property
    def are_alive(self) -> bool:
        return self.short.is_alive and self.long.is_alive

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self.short.close()
        self.long.close()

    async def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """For work on texts that needs no model."""
        sizes = list(map(_size, items))
        if sum(sizes) <= _SHORT:
            return list(map(work, items))
        done: list[R] = []
        for piece in _pieces(sizes):
            done += await self._aside(list, map(work, items[piece]))
        return done

    async def joined(self, parts: Iterator[str]) -> bytes:
        """For a reply, whose parts are written as they are asked for."""
        pieces = [_next_piece(parts)]
        while len(pieces[-1]) >= _REPLY_PIECE:
            pieces.append(await self._aside(_next_piece, parts))
        return b"".join(pieces)

    async def run(
        self,
        inputs: Sequence[Any],
        encode: Callable[[slice], list[Encoded]],
        decode: Callable[[Encoded, Sequence[Any]], R],
    ) -> list[R]:
        """Each input's result. `encode` is given a part of the inputs at a time."""

        def decoded(encoded: Sequence[Encoded], outputs: Sequence[Any]) -> list[R]:
            return list(map(decode, encoded, by_example(encoded, outputs)))

        async def run_piece(piece: slice) -> list[R]:
            encoded = await self._aside(encode, piece)
            return await self._aside(decoded, encoded, await _outputs(self.long, encoded))

        sizes = list(map(_size, inputs))
        if sum(sizes) <= _SHORT:  # Handing this to a thread would cost more than doing it.
            self._count_short(+1)
            try:
                encoded = encode(slice(0, len(inputs)))
                return decoded(encoded, await _outputs(self.short, encoded))
            finally:
                self._count_short(-1)
        under_way: deque[asyncio.Task[list[R]]] = deque()
        results: list[R] = []
        try:
            for piece in _pieces(sizes):
                await self._room.acquire()  # It serves the requests in turn.
                under_way.append(task := asyncio.create_task(run_piece(piece)))
                task.add_done_callback(lambda _: self._room.release())
                while under_way and under_way[0].done():
                    results += under_way.popleft().result()
            while under_way:
                results += await under_way.popleft()
        finally:  # If a piece has failed or the client has gone, the others are dropped.
            for task in under_way:
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Or asyncio would log it as overlooked.
        return results

    def _count_short(self, change: int) -> None:
        self._short_requests += change
        (self._no_short_request.clear if self._short_requests else self._no_short_request.set)()

    async def _aside(self, work: Callable[..., R], *arguments: Any) -> R:
        def politely() -> R:
            self._no_short_request.wait(_LONGEST_PAUSE)  # It would compete with them for Python's lock.
            return work(*arguments)

        return await asyncio.wrap_future(self._thread.submit(politely))


async def _outputs(batcher: Batcher, encoded: Sequence[Encoded]) -> list[np.ndarray]:
    return await asyncio.wrap_future(batcher.submit([row for one in encoded for row in one.rows]))


def _next_piece(parts: Iterator[str]) -> bytes:
    piece = bytearray()
    while len(piece) < _REPLY_PIECE and (part := next(parts, None)) is not None:
        piece += part.encode()
    return bytes(piece)


def _size(given: Any) -> int:
    if isinstance(given, str):
        return _PER_TEXT + len(given)
    if isinstance(given, dict):
        return sum(map(_size, given.values()))
    return sum(map(_size, given)) if isinstance(given, list | tuple) else 1


def _pieces(sizes: Sequence[int]) -> list[slice]:
    return [slice(part[0], part[-1] + 1) for part in chunked(range(len(sizes)), _PIECE, sizes.__getitem__)]
