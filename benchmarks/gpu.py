"""Check the GPU path against the plain one, then time it beside the transformers Trainer.

python benchmarks/gpu.py

It needs the `dev` extra, and neither data nor a network: the weights and the words are random, and the
inputs have the lengths of real ones. It prints each result as it comes, goes on after a failure, and ends
within eight minutes. It is made for a machine with 16 cores and 80 GB on the card, since all contestants of
a round warm up at once. `--dry-run` tries the script itself on a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
import transformers
from contest import Figures, figures_of
from turns import in_turns

# Percentiles of the WordPiece tokens in a pair, of MRPC's train set and SQuAD 1.1's dev set.
PERCENTILES = [0, 1, 10, 25, 50, 75, 90, 99, 100]
LENGTHS = {
    "mrpc": [19, 27, 36, 44, 53, 62, 70, 83, 103],
    "squad": [41, 55, 110, 132, 163, 207, 262, 434, 819],
}
EXAMPLES, QUESTION_LENGTH = 3668, 12
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = np.array([f"w{number}" for number in range(30_522 - len(SPECIAL_TOKENS))])


HERE = Path(__file__).parent


class Job(NamedTuple):
    data: str
    model: str
    length: int
    batch_size: int
    steps: int
    ways: tuple[str, ...]  # Of `OWN_WAYS` and `TRAINERS`.


OWN_WAYS = {
    "defaults": [],
    "compiled": ["compile=true"],
    "flash attention": ["cuda_graphs=false", "flash_attention=true"],
    "grouped attention": ["flash_attention=false"],
}
TRAINERS = {"Trainer, dynamic padding": "dynamic", "Trainer, grouped and compiled": "grouped"}
USUAL = ("defaults", "compiled", "Trainer, dynamic padding")
MODELS = {"bert_base": (768, 12), "bert_large": (1024, 24)}  # Width and depth.
# Each round, and the seconds from the start by which it must be warm, and done.
ROUNDS = [
    (
        [
            Job("mrpc", "bert_large", 128, 32, 100, (*USUAL, "Trainer, grouped and compiled")),
            Job("mrpc", "bert_base", 128, 32, 200, (*OWN_WAYS, *TRAINERS)),
        ],
        210,
        340,
    ),
    (
        [Job("squad", "bert_base", 384, 32, 100, USUAL), Job("mlm", "bert_base", 128, 128, 50, USUAL)],
        420,
        470,
    ),
]


def write_model(folder: Path, size: int, depth: int) -> Path:
    heads = size // 64
    config = transformers.BertConfig(
        hidden_size=size, num_hidden_layers=depth, num_attention_heads=heads, intermediate_size=4 * size
    )
    transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {token: number for number, token in enumerate([*SPECIAL_TOKENS, *WORDS.tolist()])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return folder


def random_pairs(data: str) -> list[tuple[str, str]]:
    rng = np.random.default_rng(0)
    lengths = np.interp(rng.uniform(0, 100, EXAMPLES), PERCENTILES, LENGTHS[data]).round().astype(int)
    texts = (rng.choice(WORDS, length - 3) for length in lengths)  # Three are special tokens.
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


def write_mlm(file: Path) -> Path:
    """Rows of 128 tokens, but for a tenth of shorter ones, as `prepare` makes them."""
    rng, count = np.random.default_rng(0), 8 * EXAMPLES
    lengths = np.where(rng.random(count) < 0.1, rng.integers(8, 128, count), 128)
    mask = np.arange(128) < lengths[:, None]
    ids = rng.integers(len(SPECIAL_TOKENS), len(WORDS), mask.shape) * mask
    ids[:, 0], ids[np.arange(count), lengths - 1] = (
        SPECIAL_TOKENS.index("[CLS]"),
        SPECIAL_TOKENS.index("[SEP]"),
    )
    # A shard has stored masks, although both sides draw their own.
    stored = {"masked_lm_positions": np.ones((count, 1)), "masked_lm_ids": ids[:, 1:2].copy()}
    ids[:, 1] = SPECIAL_TOKENS.index("[MASK]")
    with h5py.File(file, "w") as shard:
        for name, values in {"input_ids": ids, "input_mask": mask, "segment_ids": 0 * ids, **stored}.items():
            shard[name] = values.astype(np.int32)
    return file


def command(job: Job, way: str, files: dict[str, Path], shared: dict[str, str], out: Path) -> list[str]:
    model, file = str(files[job.model]), str(files[job.data])
    settings = shared | {"mode": "train", "batch_size": job.batch_size, "steps": job.steps}
    if way in TRAINERS:
        rest = {"data": job.data, "file": file, "model": model, "length": job.length, "takes_turn": True}
        rest |= {"padding": TRAINERS[way], "compile": "compiled" in way, "warmup_steps": min(job.steps, 12)}
        return [str(HERE / "peer.py"), json.dumps(settings | rest)]
    settings |= {
        "task": job.data,
        "model.pretrained": model,
        "data.train": file,
        "data.dev": file,
        "out": out,
    }
    # Long enough to meet nearly every bucket twice, so that its graph is recorded before the timing.
    settings |= {"data.max_length": job.length, "warmup_steps": job.steps * 3 // 2, "scored_examples": 2}
    return [str(HERE / "turns.py"), *(f"{k}={v}" for k, v in settings.items()), "logger=csv", *OWN_WAYS[way]]


def describe(way: str, found: dict[str, Figures], batch_size: int) -> str:
    own = found[way]
    facts = [
        f"{own.per_second:9,.0f} examples/s",
        f"{own.peak_mb:7,.0f} MB",
        f"start-up {own.startup_seconds:5.1f} s",
    ]
    if way in TRAINERS:
        facts += [
            f"{name}: {one.per_second / own.per_second:.2f}x"
            for name, one in found.items()
            if name in USUAL[:2]
        ]
    elif way != "defaults" and "defaults" in found:
        slow, fast = sorted([own, found["defaults"]])
        saved = batch_size * (1 / slow.per_second - 1 / fast.per_second)
        updates = max(0, fast.startup_seconds - slow.startup_seconds) / saved
        facts += [f"the faster of this and the defaults pays after {updates:,.0f} updates"]
    return ", ".join(facts)


def hold_round(jobs: list[Job], files: dict[str, Path], shared: dict[str, str], *turns: Any) -> int:
    """Returns how many contestants failed."""
    folder, failures = files["mrpc"].parent, 0
    entries = {f"{job.data} {job.model}, {way}": (job, way) for job in jobs for way in job.ways}
    outs = {name: Path(tempfile.mkdtemp(dir=folder)) for name in entries}
    commands = {name: command(*entry, files, shared, outs[name]) for name, entry in entries.items()}
    found: dict[Job, dict[str, Figures]] = {job: {} for job in jobs}
    for name, succeeded, output in in_turns(commands, *turns):
        job, way = entries[name]
        if not succeeded:
            failures += 1
            print(f"{name}: FAILED, or ran out of time\n{output[-1500:]}", flush=True)
            continue
        further = ""
        if way in TRAINERS:
            found[job][way] = Figures(*json.loads(output[output.rindex("\n[") :].strip().splitlines()[0]))
        else:
            results = json.loads((outs[name] / "results.json").read_text())
            found[job][way], own = figures_of(results), results["benchmark"]
            further = (
                f", {results['throughput']['tokens_per_second']:,.0f} tokens/s, {own['utilisation']:.0%} of "
                f"the best product, {own['cuda_graphs']} graphs recorded in {own['recording_seconds']:.1f} s"
            )
        print(f"{name + ':':<48}{describe(way, found[job], job.batch_size)}{further}", flush=True)
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", choices=["16", "bf16"], default="16")
    parser.add_argument("--only", nargs="+", choices=["checks", "mrpc", "squad", "mlm"], help="default: all")
    parser.add_argument("--dry-run", action="store_true", help="a few steps of tiny models, on a CPU")
    options, started = parser.parse_args(), time.monotonic()
    if not (options.dry_run or torch.cuda.is_available()):
        raise SystemExit("PyTorch finds no GPU.")
    print(
        "CPU" if options.dry_run else torch.cuda.get_device_name(),
        "with torch",
        torch.__version__,
        flush=True,
    )
    transformers.logging.disable_progress_bar()
    shared = {"accelerator": "cpu" if options.dry_run else "cuda", "precision": options.precision}
    shared |= {"precision": "32"} if options.dry_run else {}
    chosen, failures = options.only or ["checks", "mrpc", "squad", "mlm"], 0

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(HF_HUB_OFFLINE="1", BERTLAB_CACHE=str(folder / "cache"), OMP_NUM_THREADS="1")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # Several compile at once.
        tests = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", "4", "-m", "gpu", "tests/gpu"]
        checks = [subprocess.Popen(tests, cwd=HERE.parent)] if "checks" in chosen else []
        writers = {"mrpc.tsv": write_mrpc, "squad.json": write_squad, "mlm.hdf5": write_mlm}
        files = {Path(file).stem: write(folder / file) for file, write in writers.items()}
        for model, sizes in MODELS.items():
            files[model] = write_model(folder / model, *(64, 2) if options.dry_run else sizes)
        for all_jobs, ready_by, done_by in ROUNDS:
            jobs = [job for job in all_jobs if job.data in chosen]
            if options.dry_run:
                jobs = [job._replace(batch_size=4, steps=2, ways=("defaults", USUAL[-1])) for job in jobs]
            failures += hold_round(jobs, files, shared, started + ready_by, started + done_by, checks)
        failures += sum(check.wait() != 0 for check in checks)
    print(f"\n{failures} parts failed. All took {time.monotonic() - started:.0f} s.")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
