"""How the time and the memory of one question grow with the passage cache.

python benchmarks/asking.py STUDENT questions.txt passages.txt [more.tsv ...] --sizes 10000 100000

The passages are the files' first lines, each up to its first tab. Each size is asked in a process of its own.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from contest import python

import bertlab
from bertlab.training.runtime.memory import peak_memory_mb


def ask(student: str, cache: str, questions: Path) -> None:
    model, seconds = bertlab.load(student, index=cache, device="cpu"), []
    for question in questions.read_text("utf-8").splitlines():
        started = time.perf_counter()
        model.ask(question, candidates=100)
        seconds.append(time.perf_counter() - started)
    peak = peak_memory_mb(torch.device("cpu"))
    print(f"{1000 * median(seconds):.0f} ms a question, {peak:,.0f} MB at the peak")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("student")
    parser.add_argument("questions", type=Path)
    parser.add_argument("passages", type=Path, nargs="+")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.cache:
        ask(options.student, options.cache, options.questions)
        return
    passages = [line.split(b"\t")[0] for file in options.passages for line in file.read_bytes().splitlines()]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        part, cache = Path(folder, "passages.txt"), Path(folder, "cache")
        for size in sorted(options.sizes):
            part.write_bytes(b"\n".join(passages[:size]))
            python("-m", "bertlab", "index", f"checkpoint={options.student}", f"input={part}", f"out={cache}")
            figures = python(__file__, options.student, options.questions, part, "--cache", cache)
            print(f"{size:,} passages: {figures}", end="", flush=True)


if __name__ == "__main__":
    main()
