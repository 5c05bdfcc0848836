"""The share of a run's training time that its guarantees take.

python benchmarks/guarantee_cost.py task=mrpc model=minilm

The parts are timed inside one real run, because two runs differ by more than they cost.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.training.checkpoint import CheckpointStore
from bertlab.training.module import Learner
from bertlab.training.runtime.world import World

PARTS = {
    "checkpoints, checked and flushed": [(CheckpointStore, "save"), (CheckpointStore, "save_best")],
    "gradient norm (clipping needs it too)": [(torch.nn.utils, "get_total_norm")],
    "counts over the whole update": [(Learner, "_count")],
    "seeding each update": [(torch, "manual_seed")],
    "looking for signals": [(World, "stop_if_signalled")],
}
seconds: Counter[str] = Counter()


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments, **options)
        seconds[part] += time.perf_counter() - started
        return result

    return call


if __name__ == "__main__":
    for title, functions in PARTS.items():
        for owner, name in functions:
            setattr(owner, name, timed(title, getattr(owner, name)))
    with tempfile.TemporaryDirectory(dir=".") as folder:  # On a real disk, which /tmp may not be.
        if status := main(["train", *sys.argv[1:], "logger=csv", f"out={folder}"]):
            sys.exit(status)
        training = RunFolder(Path(folder)).read_results()["seconds"]
    for title, spent in [*seconds.items(), ("all", seconds.total())]:
        print(f"{title:<40}{spent:7.2f} s {spent / training:7.2%}")
