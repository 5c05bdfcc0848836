"""Exports against their original in transformers, timed apart from what `bertlab compress` measures itself.

python benchmarks/compressed.py time ORIGINAL TEXTS EXPORT [EXPORT ...]
python benchmarks/compressed.py sentences FOLDER_OF_ARTICLES OUT.txt

transformers runs in fp32 on all texts sorted by length, and only takes the argmax. The exports give whole
predictions. TEXTS has a text on each line, or a column `text` or `sentence`.
"""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

import bertlab
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.data.texts import read_texts
from bertlab.interop.load import open_model

ROUNDS, BATCH_SIZE = 3, 32
SENTENCE_END = re.compile(r"(?<=[a-z0-9)][.?!])\s+(?=[A-Z])|\n")


def with_transformers(original: str) -> Callable[[Sequence[str]], Any]:
    stored = open_model(original)
    kind = "Token" if stored.head == "tokens" else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(stored.location)
    tokenizer = transformers.AutoTokenizer.from_pretrained(stored.location)

    @torch.inference_mode()
    def predict(texts: Sequence[str]) -> list[Any]:
        rows = sorted(tokenizer(list(texts), truncation=True)["input_ids"], key=len)
        batches = (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))
        padded = (tokenizer.pad({"input_ids": batch}, return_tensors="pt") for batch in batches)
        return [model(**batch).logits.argmax(-1) for batch in padded]

    return predict


def time_exports(original: str, file: str, exports: Sequence[str], most: int) -> None:
    reader = SplitReader(open_files(file), labelled=False)
    texts = [example.text for example in read_texts(reader, None, pairs=False)]
    texts = list(islice(texts, 0, None, -(-len(texts) // most)))
    contestants = {"transformers": with_transformers(original)} | {
        one: bertlab.load(one).predict for one in exports
    }
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(1 + ROUNDS):
        for name, predict in contestants.items():
            started = time.perf_counter()
            predict(texts if turn else texts[:BATCH_SIZE])  # The first turn only warms up.
            seconds[name] += [time.perf_counter() - started] if turn else []
    for name, own in seconds.items():
        leads = [theirs / ours for ours, theirs in zip(own, seconds["transformers"], strict=True)]
        each = ", ".join(f"{lead:.1f}" for lead in leads)
        print(f"{name}: {len(texts) / median(own):,.0f} texts/s, {median(leads):.1f}x ({each})")


def write_sentences(folder: Path, out: Path) -> None:
    texts = (file.read_text("utf-8") for file in sorted(folder.iterdir()))
    sentences = (one.strip() for text in texts for one in SENTENCE_END.split(text))
    out.write_text("\n".join(dict.fromkeys(one for one in sentences if 5 <= len(one.split()) <= 60)), "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["time", "sentences"])
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--most", type=int, default=1000, help="texts to time")
    options = parser.parse_args()
    if options.job == "time":
        original, file, *exports = options.paths
        time_exports(original, file, exports, options.most)
    else:
        write_sentences(*map(Path, options.paths))


if __name__ == "__main__":
    main()
