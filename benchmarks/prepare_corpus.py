"""Time `prepare` against the tokenizer alone, in turns, and measure its peak memory.

python benchmarks/prepare_corpus.py CORPUS [--mb 25] [--repeats 3] [--memory-only] [key=value ...]

The corpus is repeated to the size. Each measurement has a fresh process, and starts once the tokenizer
is loaded. Memory is that of one process, so leave `processes` at 1 to read it.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from bertlab.data.corpus.documents import Documents
from bertlab.data.corpus.prepare import prepare
from bertlab.data.corpus.settings import CorpusSettings

LINES_PER_CALL = 1000


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float


def replicate(corpus: str, target: Path, megabytes: float) -> None:
    documents = Documents(CorpusSettings(input=corpus, out=str(target.parent)))
    with target.open("wb") as file:
        for document in cycle(documents):
            file.write(f"{document}\n\n".encode())
            if file.tell() >= megabytes * 1e6:
                return


def tokenize_only(settings: CorpusSettings, tokenizer: Any) -> None:
    """The quickest way to the ids: the Rust tokenizer on all cores, without offsets or sentences."""
    lines = [line for line in Path(str(settings.input)).read_text(encoding="utf-8").split("\n") if line]
    for start in range(0, len(lines), LINES_PER_CALL):
        batch = lines[start : start + LINES_PER_CALL]
        for encoding in tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False):
            _ = encoding.ids


def measure(work: Callable[[CorpusSettings, Any], Any], settings: CorpusSettings, name: str) -> Cost:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    work(settings, tokenizer)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(time.perf_counter() - start, sum(os.times()[:4]) - cpu_start, peak)


def in_fresh_process(work: Callable[[CorpusSettings, Any], Any], settings: CorpusSettings, name: str) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cost = pool.submit(measure, work, settings, name).result()
    print(f"{work.__name__:<14}{cost.seconds:7.1f} s{cost.cpu_seconds:7.1f} CPU s{cost.peak_mb:7.0f} MB")
    return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--mb", type=float, default=25)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokenizer", default="google-bert/bert-base-uncased")
    parser.add_argument("--memory-only", action="store_true", help="prepare once, without the comparison")
    options = parser.parse_intermixed_args()
    changes = {key: yaml.safe_load(value) for key, value in (it.split("=", 1) for it in options.settings)}

    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "corpus.txt")
        replicate(options.corpus, text, options.mb)
        turns = []
        for repeat in range(options.repeats):
            settings = CorpusSettings(
                input=str(text), out=f"{folder}/{repeat}", progress_bar=False, **changes
            )
            prepared = in_fresh_process(prepare, settings, options.tokenizer)
            if options.memory_only:
                return
            turns.append((prepared, in_fresh_process(tokenize_only, settings, options.tokenizer)))
    wall = statistics.median(ours.seconds / alone.seconds for ours, alone in turns)
    cpu = statistics.median(ours.cpu_seconds / alone.cpu_seconds for ours, alone in turns)
    print(f"prepare / tokenizer on {options.mb:g} MB: {wall:.2f}x by the clock, {cpu:.2f}x in CPU time")


if __name__ == "__main__":
    main()
