"""Kill runs with SIGKILL at random moments, resume each, and compare its weights with an unbroken run's.

python benchmarks/random_kills.py [--runs 20] [key=value ...]
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import torch

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.runs.logs import configure_logging

# Saving so often that many kills land in the middle of a write.
SETTINGS = ["max_steps=40", "batch_size=16", "validate_every=10", "checkpoints.every=3", "logger=csv"]


def train(arguments: list[str]) -> None:
    sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115 (the process ends here)
    sys.exit(main(["train", *arguments]))


def started(run: RunFolder, arguments: list[str]) -> multiprocessing.process.BaseProcess:
    """A forked run, once its folder exists: before that, a kill leaves nothing to resume."""
    process = multiprocessing.get_context("fork").Process(target=train, args=[arguments])
    process.start()
    while process.is_alive() and not run.exists():
        time.sleep(0.005)
    return process


def finish(process: multiprocessing.process.BaseProcess, run: RunFolder) -> bytes:
    process.join()
    if process.exitcode:
        raise SystemExit(f"The run failed:\n{run.log_file.read_text()}")
    last = torch.load(run.last_checkpoint, weights_only=True)["state_dict"].values()
    return b"".join(
        [(run.model / "model.safetensors").read_bytes(), *(one.numpy().tobytes() for one in last)]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    configure_logging()
    for module in ("bertlab.workflows.train", "transformers.models.bert.modeling_bert"):
        import_module(module)  # Once, for all the forks.

    chance, same, killed = random.Random(0), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("warm-up", "unbroken"):
            unbroken = RunFolder(Path(scratch, name))
            process = started(unbroken, [*SETTINGS, *options.overrides, f"out={unbroken.path}"])
            begun = time.monotonic()
            expected = finish(process, unbroken)
            duration = time.monotonic() - begun
        while killed < options.runs:
            run, delay = RunFolder(Path(tempfile.mkdtemp(dir=scratch))), chance.uniform(0, duration)
            process = started(run, [*SETTINGS, *options.overrides, f"out={run.path}"])
            process.join(delay)
            process.kill()
            process.join()
            if run.status() == "finished":
                continue
            saved = run.last_checkpoint.is_file() and torch.load(run.last_checkpoint)["global_step"]
            is_same = finish(started(run, [f"resume={run.path}"]), run) == expected
            killed, same = killed + 1, same + is_same
            verdict = "same" if is_same else "DIFFERENT"
            print(f"killed after {delay:5.2f} s, resumed from step {saved:2d}: {verdict}")
            run.clear()
    print(f"{same} of {killed} runs ended with the unbroken run's weights, bit for bit.")
    sys.exit(same != killed)
