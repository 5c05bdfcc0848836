"""A profile of a benchmark's timed steps."""

from collections.abc import Iterator
from contextlib import contextmanager

from bertlab.runs import atomic
from bertlab.runs.folder import PROFILES, RunFolder

_LISTED_FUNCTIONS = 100


@contextmanager
def profiled(kind: str, run: RunFolder) -> Iterator[None]:
    with atomic.atomic_path(run.path / PROFILES[kind]) as aside:
        if kind == "torch":
            from torch.profiler import profile

            with profile(record_shapes=True) as trace:
                yield
            trace.export_chrome_trace(str(aside))
        else:
            import cProfile
            import pstats

            with cProfile.Profile() as calls:
                yield
            with aside.open("w", encoding="utf-8") as file:
                pstats.Stats(calls, stream=file).sort_stats("cumulative").print_stats(_LISTED_FUNCTIONS)
