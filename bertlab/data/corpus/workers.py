"""Running a stream of calls in several processes, without reading far ahead."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from itertools import starmap
from typing import Any, TypeVar

from bertlab.errors import RunError

T = TypeVar("T")


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_all(function: Callable[..., T], calls: Iterable[tuple[Any, ...]], processes: int) -> Iterator[T]:
    """The results as they come. The first failure ends all."""
    if processes <= 1:
        yield from starmap(function, calls)
        return
    threads = -(-available_cores() // processes)
    # A fork would inherit the tokenizer's thread pool without its threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _start_worker, (threads,))
    try:
        running = set()
        for arguments in calls:
            running.add(pool.submit(function, *arguments))
            if len(running) > processes:
                finished = next(as_completed(running))
                running.remove(finished)
                yield finished.result()
        yield from (finished.result() for finished in as_completed(running))
    except BrokenProcessPool:
        raise RunError(
            "A worker process died, perhaps for lack of memory. Run the command again with fewer processes: "
            "the finished shards are kept."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(threads: int) -> None:
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A worker whose parent was killed would otherwise wait for its next call for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
