"""bertlab's own commands against the transformers Trainer: same model, data, precision and threads.

python benchmarks/against_trainer.py mrpc glue/MRPC/train.tsv --model minilm
python benchmarks/against_trainer.py mrpc glue/MRPC/train.tsv --model minilm --lora 8
python benchmarks/against_trainer.py mrpc glue/MRPC/train.tsv --precision auto --peers dynamic
python benchmarks/against_trainer.py squad train-v1.1.json --model minilm
python benchmarks/against_trainer.py squad dev-v1.1.json --model minilm --mode eval
python benchmarks/against_trainer.py wnut17 wnut17train.conll --model minilm
python benchmarks/against_trainer.py goemotions goemotions/train.tsv --model minilm
python benchmarks/against_trainer.py mlm shards/train_shard_0.hdf5 --model bert_tiny
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from contest import Figures, bertlab, hold_contest, peer

from bertlab.resources import CONF

# For each kind of data: the length, the batch size and the usual peers.
SETUPS = {
    "mrpc": (128, 32, ["fixed", "dynamic", "grouped", "compiled"]),
    "squad": (384, 16, ["fixed", "dynamic"]),
    "wnut17": (256, 32, ["dynamic", "grouped"]),
    "goemotions": (128, 32, ["dynamic", "grouped"]),
    "mlm": (128, 16, ["dynamic"]),
}
PEERS = {
    "fixed": "padded to the limit",
    "dynamic": "dynamic padding",
    "grouped": "grouped by length",
    "compiled": "grouped and compiled",
}


def contestants(
    data: str, file: Path, model: str, peers: Sequence[str] | None, lora: int | None = None, **shared: Any
) -> dict[str, Callable[..., Figures]]:
    """`shared` are keys of `bertlab benchmark`. Its entry comes first, and takes further overrides."""
    length, shared["batch_size"], usual_peers = SETUPS[data]
    keys = {"task": data, "data.train": file, "data.dev": file, "data.max_length": length}
    keys |= {"lora.rank": lora} if lora else {}
    overrides = (f"{key}={value}" for key, value in (shared | keys | {"model.pretrained": model}).items())
    entries: dict[str, Callable[..., Figures]] = {"bertlab": partial(bertlab, *overrides)}
    for name in usual_peers if peers is None else peers:
        way = {
            "padding": "grouped" if name == "compiled" else name,
            "compile": name == "compiled",
            "lora": lora,
        }
        job = {"data": data, "file": str(file), "model": model, "length": length, **shared, **way}
        job["precision"] = "32" if job["precision"] == "auto" else job["precision"]
        entries[f"Trainer, {PEERS[name]}"] = partial(peer, **job)
    return entries


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=SETUPS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="minilm", help="a preset, folder or Hub id")
    parser.add_argument("--lora", type=int, metavar="RANK", help="on the linear layers of each encoder layer")
    parser.add_argument("--mode", choices=["train", "eval"], default="train")
    parser.add_argument("--peers", nargs="*", choices=PEERS)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--precision", choices=["32", "16", "bf16", "auto"], default="32", help="auto: each side's default"
    )
    parser.add_argument("--steps", type=int, default=16, help="batches to time")
    # Both sides need these to make the optimizer's state, and oneDNN's kernels for the usual shapes.
    parser.add_argument("--warmup-steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    options = vars(parser.parse_args())

    preset = CONF / "model" / f"{options['model']}.yaml"
    if preset.is_file():
        options["model"] = yaml.safe_load(preset.read_text())["base"]
    rounds = options.pop("rounds")
    hold_contest(contestants(**options), rounds, "examples")


if __name__ == "__main__":
    main()
