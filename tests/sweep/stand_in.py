"""bertlab's command line, with training replaced by a few lines that write a real run folder.

The score peaks at lr=0.5. The seed picks a behaviour, and a job whose seed is WAITS goes on only
once the file `go` is in the working directory. Every start of a job adds a line to `starts.jsonl`.
"""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from bertlab import cli
from bertlab.commands import train
from bertlab.errors import Interrupted, UserError
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.training.runtime.process import Signals

REFUSED, KILLED, CRASHES, WAITS, LINGERS_IF_BAD = 901, 902, 903, 904, 905
PATIENCE = 900  # Seconds, so that a job that nobody stops fails its test and does not hang it.
MAXIMIZE = "STAND_IN_MINIMIZES" not in os.environ


def pretend_to_train(settings):
    run = RunFolder(Path(settings.resume or settings.out))
    start = {"job": run.path.name, "resumed": bool(settings.resume), "pid": os.getpid()}
    urls = [text for text in (*sys.argv, *os.environ.values()) if "redis://" in text]
    with Path("starts.jsonl").open("a") as file:
        print(json.dumps(start | {"storage_urls": urls}), file=file)
    if settings.seed == REFUSED:
        raise UserError("There is no such data.\nGive another file.")
    run.write_config(settings.model_dump(mode="json") | {"out": None, "resume": None})
    if settings.seed == KILLED:
        os.kill(os.getpid(), signal.SIGKILL)
    if settings.seed == CRASHES:
        raise ZeroDivisionError("a bug")

    distance = abs(settings.lr - 0.5)
    split, name = "holdout" if settings.data.holdout else "dev", "accuracy" if MAXIMIZE else "loss"
    score = 1 - distance if MAXIMIZE else distance
    signal.alarm(PATIENCE)
    try:
        with Signals().handled():
            atomic.write_text(run.metrics_file, f"step,objective\n1,{score}\n")
            while (settings.seed == WAITS and not Path("go").exists()) or (
                settings.seed == LINGERS_IF_BAD and distance > 0
            ):
                time.sleep(0.05)
    except Interrupted:
        run.write_results({"status": "interrupted", "steps": 1})
        raise
    run.write_results(
        {
            "status": "finished",
            "metrics": {split: {name: score}},
            "objective": score,
            "objective_metric": {"split": split, "name": name, "maximize": MAXIMIZE},
        }
    )


if __name__ == "__main__":
    train.COMMAND = replace(train.COMMAND, run=pretend_to_train)
    if "-m" in sys.argv:
        from bertlab.sweep import direction, template

        template.PROGRAM = (sys.executable, __file__)
        direction.is_maximized = lambda task: MAXIMIZE
    status = cli.main()
    assert "torch" not in sys.modules
    sys.exit(status)
