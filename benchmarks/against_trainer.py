"""bertlab's own commands against the transformers Trainer: same model, data, precision and threads.

python benchmarks/against_trainer.py mrpc glue/MRPC/train.tsv --model minilm
python benchmarks/against_trainer.py squad train-v1.1.json --model minilm
python benchmarks/against_trainer.py squad dev-v1.1.json --model minilm --mode eval
python benchmarks/against_trainer.py mlm shards/train_shard_0.hdf5 --model bert_tiny
"""

import argparse
from functools import partial
from pathlib import Path

import yaml
from contest import bertlab, hold_contest, peer

from bertlab.resources import CONF

# For each kind of data: the length, the batch size and the Trainer's ways to pad.
SETUPS = {
    "mrpc": (128, 32, ["fixed", "dynamic", "grouped"]),
    "squad": (384, 16, ["fixed", "dynamic"]),
    "mlm": (128, 16, ["dynamic"]),
}
NAMES = {"fixed": "padded to the limit", "dynamic": "dynamic padding", "grouped": "grouped by length"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=SETUPS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="minilm", help="a preset, folder or Hub id")
    parser.add_argument("--mode", choices=["train", "eval"], default="train")
    parser.add_argument("--steps", type=int, default=8, help="batches to time, after one that warms up")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    length, batch_size, paddings = SETUPS[options.data]
    preset = CONF / "model" / f"{options.model}.yaml"
    model = yaml.safe_load(preset.read_text())["base"] if preset.is_file() else options.model
    shared = {"mode": options.mode, "steps": options.steps, "batch_size": batch_size}
    data = {
        "task": options.data,
        "data.train": options.file,
        "data.dev": options.file,
        "data.max_length": length,
    }
    ours = partial(
        bertlab, *(f"{key}={value}" for key, value in (shared | data).items()), f"model.pretrained={model}"
    )
    theirs = partial(peer, **shared, data=options.data, file=str(options.file), model=model, length=length)
    peers = {f"Trainer, {NAMES[padding]}": partial(theirs, padding=padding) for padding in paddings}
    hold_contest({"bertlab": ours, **peers}, options.rounds, "examples")


if __name__ == "__main__":
    main()
