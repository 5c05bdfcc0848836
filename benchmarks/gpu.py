"""Check the GPU path against the plain one, then time it beside the transformers Trainer.

python benchmarks/gpu.py

It needs the `dev` extra, and neither data nor a network: the weights and the words are random, and the
inputs have the lengths of real ones. `--accelerator cpu --precision 32 --size 128 --steps 2` is a dry run.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from against_trainer import contestants
from contest import hold_contest

# Percentiles of the WordPiece tokens in a pair, of MRPC's train set and SQuAD 1.1's dev set.
PERCENTILES = [0, 1, 10, 25, 50, 75, 90, 99, 100]
LENGTHS = {
    "mrpc": [19, 27, 36, 44, 53, 62, 70, 83, 103],
    "squad": [41, 55, 110, 132, 163, 207, 262, 434, 819],
}
EXAMPLES, QUESTION_LENGTH = 3668, 12
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = np.array([f"w{number}" for number in range(30_522 - len(SPECIAL_TOKENS))])


def write_model(folder: Path, size: int) -> str:
    """BERT's proportions at this width: 768 is its base model."""
    heads = size // 64
    config = transformers.BertConfig(
        hidden_size=size, num_hidden_layers=heads, num_attention_heads=heads, intermediate_size=4 * size
    )
    transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate([*SPECIAL_TOKENS, *WORDS.tolist()])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)


def random_pairs(data: str) -> list[tuple[str, str]]:
    chance = np.random.default_rng(0)
    lengths = np.interp(chance.uniform(0, 100, EXAMPLES), PERCENTILES, LENGTHS[data]).round().astype(int)
    texts = (chance.choice(WORDS, length - 3) for length in lengths)  # Three are special tokens.
    halves = (np.split(words, [len(words) // 2 if data == "mrpc" else QUESTION_LENGTH]) for words in texts)
    return [(" ".join(first), " ".join(second)) for first, second in halves]


def write_mrpc(file: Path) -> Path:
    rows = [f"{n % 2}\t{n}\t{n}\t{first}\t{second}" for n, (first, second) in enumerate(random_pairs("mrpc"))]
    file.write_text("\n".join(["Quality\t#1 ID\t#2 ID\t#1 String\t#2 String", *rows]))
    return file


def write_squad(file: Path) -> Path:
    paragraphs = []
    for number, (question, context) in enumerate(random_pairs("squad")):
        answers = [{"text": context.split()[0], "answer_start": 0}]
        asked = {"id": str(number), "question": question, "answers": answers}
        paragraphs.append({"context": context, "qas": [asked]})
    file.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return file


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--accelerator", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--precision", choices=["32", "16", "bf16"], default="bf16")
    parser.add_argument("--size", type=int, default=768, help="the model's width, a multiple of 64")
    parser.add_argument("--steps", type=int, default=100)
    options = vars(parser.parse_args())
    started, size, on_gpu = time.monotonic(), options.pop("size"), options["accelerator"] == "cuda"
    if on_gpu and not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU.")
    os.environ["HF_HUB_OFFLINE"] = "1"
    print(torch.cuda.get_device_name() if on_gpu else "CPU", "with torch", torch.__version__, flush=True)

    # The timings follow even after a failed check, as they may be wanted for the paths that passed.
    checks = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "tests/gpu"]
    status = subprocess.run(checks, cwd=Path(__file__).parent.parent).returncode

    has_flash = on_gpu and options["precision"] != "32" and torch.cuda.get_device_capability() >= (8, 0)
    flash = ["flash_attention=true"] if has_flash else []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["BERTLAB_CACHE"] = str(folder / "cache")
        shared = {"model": write_model(folder / "model", size), "mode": "train", "warmup_steps": 8, **options}
        mrpc = contestants("mrpc", write_mrpc(folder / "mrpc.tsv"), peers=None, **shared)
        squad = contestants("squad", write_squad(folder / "squad.json"), peers=["dynamic"], **shared)
        mrpc["bertlab, compiled" + ", flash" * has_flash] = partial(mrpc["bertlab"], "compile=true", *flash)
        for title, entries in {"MRPC": mrpc, "SQuAD": squad}.items():
            if has_flash:
                entries["bertlab, flash"] = partial(entries["bertlab"], *flash)
            print(f"\nThe lengths of {title}, precision={options['precision']}")
            hold_contest(entries, 1, "examples")
    print(f"\nThe checks {'FAILED' if status else 'passed'}. All took {time.monotonic() - started:.0f} s.")
    return status


if __name__ == "__main__":
    sys.exit(main())
