"""bertlab's sentence vectors against sentence-transformers': how close, and how fast.

python benchmarks/embed.py data/glue/SST-2/dev.tsv [--rounds 5] [--batch 32] [--limit N]

Needs sentence-transformers. Both run in this process, on the CPU, from texts to arrays. They take turns
in each round, so that a change in the machine's load falls on both.
"""

import argparse
import time
from itertools import islice
from statistics import median

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import bertlab
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.data.texts import read_inputs

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("input", help="a table or plain lines; of a pair, the first text is used")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--limit", type=int)
    options = parser.parse_args()
    examples = read_inputs(SplitReader(open_files(options.input), labelled=False))
    texts = [example.text for example in islice(examples, options.limit)]

    peer = SentenceTransformer(MODEL, device="cpu")
    own = bertlab.Embedder(
        MODEL,
        pooling="mean",
        normalize=True,
        max_length=peer.max_seq_length,
        batch_size=options.batch,
        device="cpu",
    )
    contenders = {
        "bertlab": own.embed,
        "sentence-transformers": lambda some: peer.encode(
            some, batch_size=options.batch, show_progress_bar=False
        ),
    }
    for embed in contenders.values():
        embed(texts[: 2 * options.batch])  # The first calls allocate.

    vectors, seconds = {}, {name: [] for name in contenders}
    for number in range(options.rounds):
        for name in sorted(contenders, reverse=number % 2 == 1):
            start = time.perf_counter()
            vectors[name] = contenders[name](texts)
            seconds[name].append(time.perf_counter() - start)

    print(f"{len(texts):,} texts, {torch.get_num_threads()} threads, {options.rounds} rounds")
    for name, times in seconds.items():
        print(f"{name:<24}{len(texts) / median(times):8,.1f} texts/s")
    ratios = np.divide(seconds["sentence-transformers"], seconds["bertlab"])
    print(f"speed ratio: {median(ratios):.2f} (from {ratios.min():.2f} to {ratios.max():.2f})")
    print(f"largest difference: {np.abs(np.subtract(*vectors.values())).max():.1e}")


if __name__ == "__main__":
    main()
