"""Score, size and latency of an fp32 and an int8 export, served with onnxruntime and tokenizers alone.

python benchmarks/export.py data/glue/SST-2/dev.tsv [--threads 2]

Each sentence is one request, tokenizing included. The two graphs take turns on each, so that a change in
the machine's load falls on both.
"""

import argparse
import csv
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from bertlab.cli import main as bertlab

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # Its outputs are in SST-2's order.


class Server:
    def __init__(self, weights: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # An idle session's threads would otherwise spin on the cores that the other one needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with tempfile.TemporaryDirectory() as folder:
            if status := bertlab(
                ["export", f"checkpoint={MODEL}", f"out={folder}", f"int8={weights == 'int8'}"]
            ):
                raise SystemExit(status)
            graph = Path(folder, "model.onnx")
            self.megabytes = graph.stat().st_size / 1e6
            self.session = onnxruntime.InferenceSession(graph, options)
            self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.predictions: list[int] = []
        self.milliseconds: list[float] = []

    def answer(self, text: str) -> None:
        start = time.perf_counter()
        ids = np.array([self.tokenizer.encode(text).ids])
        (logits,) = self.session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
        self.milliseconds.append(1000 * (time.perf_counter() - start))
        self.predictions.append(logits.argmax())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dev", type=Path, help="SST-2's dev.tsv")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with options.dev.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))

    servers = {weights: Server(weights, options.threads) for weights in ("fp32", "int8")}
    for row in rows:
        for server in servers.values():
            server.answer(row["sentence"])

    print(f"{len(rows)} sentences, {options.threads} threads")
    for weights, server in servers.items():
        right = np.equal(server.predictions, [int(row["label"]) for row in rows])
        middle, tail = np.percentile(server.milliseconds, [50, 95])
        print(
            f"{weights}: accuracy {100 * right.mean():.2f} ({right.sum()}), {server.megabytes:.0f} MB, "
            f"median {middle:.1f} ms, 95th percentile {tail:.1f} ms"
        )
    fp32, int8 = servers.values()
    speed, changed = (
        np.divide(fp32.milliseconds, int8.milliseconds),
        np.not_equal(fp32.predictions, int8.predictions),
    )
    print(f"int8: speed ratio {np.median(speed):.2f}, {changed.sum()} predictions changed")


if __name__ == "__main__":
    main()
