"""What the speed benchmarks share: contestants run in turn, each in a new process."""

import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple


class Figures(NamedTuple):
    per_second: float
    peak_mb: float


def python(*arguments: Any) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return done.stdout


def bertlab(command: str, overrides: Sequence[str], out: Path) -> dict[str, Any]:
    python("-m", "bertlab", command, *overrides, "logger=csv", "accelerator=cpu", f"out={out}")
    return json.loads((out / "results.json").read_text())


def bertlab_training(command: str, overrides: Sequence[str], steps: int) -> Figures:
    """The real command, for one update that warms up and `steps` that count."""
    with tempfile.TemporaryDirectory() as folder:
        results = bertlab(command, [*overrides, f"max_steps={steps + 1}", "log_every=1"], Path(folder))
        with Path(folder, "metrics.csv").open() as file:
            first = next(csv.DictReader(file))
    examples = results["throughput"]["examples_per_second"] * results["seconds"]
    batch_size = examples / (steps + 1)
    warm_up = batch_size / float(first["train/examples_per_second"])
    return Figures(steps * batch_size / (results["seconds"] - warm_up), results["peak_memory_mb"])


def peer(**options: Any) -> Figures:
    """A job of `peer.py`."""
    output = python(Path(__file__).with_name("peer.py"), json.dumps(options))
    return Figures(*json.loads(output.splitlines()[-1]))


def hold_contest(contestants: Mapping[str, Callable[[], Figures]], rounds: int, unit: str) -> None:
    """Print the medians, and by how much the first contestant leads each other within a round."""
    results = [{name: run() for name, run in contestants.items()} for _ in range(rounds)]
    leader = next(iter(contestants))
    print(f"{'':<34}{unit + '/s':>14}{'peak MB':>10}  lead of {leader} (each round)")
    for name in contestants:
        rate, peak = map(median, zip(*(one[name] for one in results), strict=True))
        leads = [one[leader].per_second / one[name].per_second for one in results]
        lead = f"{median(leads):.2f}x ({', '.join(f'{x:.2f}' for x in leads)})" if name != leader else ""
        print(f"{name:<34}{rate:14.2f}{peak:10,.0f}  {lead}", flush=True)
