"""bertlab's own commands against the transformers Trainer: same model, data, precision and threads.

python benchmarks/against_trainer.py mrpc glue/MRPC/train.tsv --model minilm
python benchmarks/against_trainer.py squad train-v1.1.json --model minilm
python benchmarks/against_trainer.py squad_predict dev-v1.1.json --model FINE_TUNED_FOLDER_OR_HUB_ID
python benchmarks/against_trainer.py mlm shards/train_shard_0.hdf5 --model bert_tiny
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import yaml
from contest import Figures, bertlab, bertlab_training, hold_contest, peer

from bertlab.resources import CONF

# For each kind of data: the command, the length, the batch size and the Trainer's ways to pad.
SETUPS = {
    "mrpc": ("train", 128, 32, ["fixed", "dynamic", "grouped"]),
    "squad": ("train", 384, 16, ["fixed", "dynamic"]),
    "mlm": ("pretrain", 128, 16, ["dynamic"]),
}
NAMES = {"fixed": "padded to the limit", "dynamic": "dynamic padding", "grouped": "grouped by length"}


def bertlab_prediction(overrides: list[str]) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        results = bertlab("eval", overrides, Path(folder))
    return Figures(results["throughput"]["examples_per_second"], results["peak_memory_mb"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*SETUPS, "squad_predict"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="minilm")
    parser.add_argument("--steps", type=int, default=8, help="updates to time, after one that warms up")
    parser.add_argument("--questions", type=int, default=256, help="for squad_predict")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    data = options.job.removesuffix("_predict")
    command, length, batch_size, paddings = SETUPS[data]
    preset = CONF / "model" / f"{options.model}.yaml"
    model = yaml.safe_load(preset.read_text())["base"] if preset.is_file() else options.model
    overrides = [f"task={data}", f"data.max_length={length}", f"batch_size={batch_size}"]
    job = {
        "data": data,
        "file": str(options.file),
        "model": model,
        "length": length,
        "batch_size": batch_size,
    }
    with tempfile.TemporaryDirectory() as scratch:
        if options.job == "squad_predict":
            overrides += [
                f"checkpoint={model}",
                f"data.dev={options.file}",
                f"data.limit={options.questions}",
            ]
            ours: Callable[[], Figures] = partial(bertlab_prediction, overrides)
            job["limit"] = options.questions
        else:
            overrides += [f"model.pretrained={model}", f"data.train={options.file}"]
            overrides += small_dev_set(data, options.file, Path(scratch))
            ours = partial(bertlab_training, command, overrides, options.steps)
            job["steps"] = options.steps
        theirs = {f"Trainer, {NAMES[one]}": partial(peer, **job, padding=one) for one in paddings}
        hold_contest({"bertlab": ours, **theirs}, options.rounds, "examples")


def small_dev_set(data: str, file: Path, scratch: Path) -> list[str]:
    """A run ends by scoring its dev set, which is not timed and need not take long."""
    if data == "squad":
        return ["task.source=null", "data.dev_share=0.002"]
    dev = scratch / file.name
    if data == "mrpc":
        dev.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:33]))
    else:
        with h5py.File(file) as whole, h5py.File(dev, "w") as part:
            part.update({name: values[:16] for name, values in whole.items()})
    return [f"data.dev={dev}"]


if __name__ == "__main__":
    main()
