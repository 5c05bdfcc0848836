"""Time a comparison of generated runs in a fresh process: imports, reading, tests, tables and report.

python benchmarks/compare_runs.py [--runs 1000] [--seeds 1] [--keep FOLDER]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import yaml

DEV_EXAMPLES = 408  # As in MRPC.
STEPS, LOG_EVERY, STEPS_PER_EPOCH = 1150, 10, 230
COMPARE = """
import sys
from pathlib import Path
from bertlab.reports.comparison import compare, render
print(render(compare([Path(sys.argv[1])], Path(sys.argv[1])), "table"))
"""


def make_config(trial: int, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(trial)
    alpha, beta, gamma = random.uniform(0.1, 2.0, 3).tolist()
    return {
        "task": {"_target_": "bertlab.tasks.Classification", "name": "mrpc", "labels": ["0", "1"]},
        "model": {"name": "bert_base", "pretrained": "bert-base-uncased", "config": None, "tokenizer": None},
        "data": dict.fromkeys(["dir", "train", "dev", "test", "limit", "train_size", "text", "text_pair"])
        | {"label": "Quality", "max_length": 128},
        "distill": {"alpha": alpha, "beta": beta, "gamma": gamma, "temperature": 2.0, "teacher": None}
        | {"sep_layers": int(random.integers(6, 12))},
        "optim": {"name": "adamw", "betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0.01, "clip": 1.0},
        "schedule": {"name": "linear", "warmup": 0.1, "final": 0.0},
        "logger": {"name": "wandb", "project": "bertlab", "group": "search", "run_name": f"trial-{trial}"},
        "checkpoints": {"every_steps": None, "every_minutes": 30, "keep": 1},
        "trainer": {"accelerator": "auto", "strategy": "auto", "log_every_n_steps": LOG_EVERY},
        "lr": float(10 ** random.uniform(-5.5, -3.8)),
        "epochs": STEPS // STEPS_PER_EPOCH,
        "seed": seed,
        "batch_size": int(random.choice([16, 32])),
        **dict.fromkeys(["max_steps", "micro_batch_size", "resume"]),
        "precision": 32,
        "devices": 1,
        "nodes": 1,
        "select": "best",
        "overwrite": False,
        "out": f"outputs/search/{trial}",
    }


def write_run(folder: Path, trial: int, seed: int) -> None:
    """Plain writes: flushing thousands of files to disk would take longer than what is measured."""
    config = make_config(trial, seed)
    (folder / "predictions").mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if trial % 50 == 7:
        failure = {"format": 1, "status": "failed", "steps": 12, "error": "The loss is not finite."}
        (folder / "results.json").write_text(json.dumps(failure))
        return

    random = np.random.default_rng([trial, seed])
    separated = config["distill"]["sep_layers"]
    error_rate = 0.1 + 0.1 * (np.log10(config["lr"]) + 4.5) ** 2 + 0.008 * (separated - 6)
    labels = np.arange(DEV_EXAMPLES) % 3 > 0
    predicted = labels ^ (random.random(DEV_EXAMPLES) < error_rate)
    f1 = float(2 * (labels & predicted).sum() / (labels.sum() + predicted.sum()))
    with (folder / "predictions" / "dev.jsonl").open("w") as file:
        for index, (guess, label) in enumerate(zip(predicted, labels, strict=True)):
            chance = (guess + random.random()) / 2
            row = {"id": index, "prediction": str(int(guess)), "label": str(int(label))}
            print(json.dumps(row | {"scores": {"0": 1 - chance, "1": chance}}), file=file)
    with (folder / "metrics.csv").open("w") as file:
        print("step,epoch,train/loss,train/lr,dev/f1,dev/loss", file=file)
        for step in range(LOG_EVERY, STEPS + 1, LOG_EVERY):
            loss = error_rate + 0.5 * np.exp(-step / 300) + 0.03 * random.random()
            dev = "," if step % STEPS_PER_EPOCH else f"{f1 - 0.1 * (1 - step / STEPS) ** 2},{loss + 0.1}"
            print(f"{step},{step // STEPS_PER_EPOCH},{loss},{config['lr']},{dev}", file=file)
    speed = random.uniform(900, 1100)
    results = {
        "format": 1,
        "status": "finished",
        "command": "train",
        "task": "mrpc",
        "model": "bert_base",
        "steps": STEPS,
        "metrics": {"dev": {"accuracy": float((predicted == labels).mean()), "f1": f1, "loss": loss + 0.1}},
        "examples": {"train": 3668, "dev": DEV_EXAMPLES},
        "objective": f1,
        "objective_metric": {"split": "dev", "name": "f1", "maximize": True, "positive": "1"},
        "throughput": {"examples_per_second": speed, "tokens_per_second": 53 * speed},
        "peak_memory_mb": 2000 + 40 * config["batch_size"],
        "environment": {"python": "3.11", "data": {"train": "5e" * 32, "dev": "c7" * 32}},
        "warnings": [],
        "distillation": {"sep_layers": separated, "teacher": {"objective": 0.94}, "retained": f1 / 0.94}
        | {"flop_speedup": 12 / (12 - separated / 2)},
    }
    (folder / "results.json").write_text(json.dumps(results, indent=2))


def time_comparison(folder: Path) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", COMPARE, str(folder.resolve())]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=Path(__file__).parents[1])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a comparison of generated runs.")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=1, help="runs per setting")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs and the report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        for index in range(options.runs):
            write_run(folder / f"run-{index:04}", *divmod(index, options.seeds))
        seconds = [time_comparison(folder) for _ in range(options.repeats)]
        megabytes = (folder / "report.html").stat().st_size / 1e6
    print(
        f"{options.runs:,} runs on {os.cpu_count()} cores: median {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f}); the report is {megabytes:.1f} MB"
    )


if __name__ == "__main__":
    main()
