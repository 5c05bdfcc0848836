"""Answering from a passage cache, against the undecomposed model in bertlab and in transformers.

python benchmarks/cached_answering.py dev-v1.1.json [--sep-layers 9] [--plot speedup.png] [--scale 200]

Speed does not depend on the weights, so the model is the pretrained one with an untrained head.
bertlab's times cover all of `predict`: tokenizing, reading the cache and decoding. Each question is on
a passage of its own, so none shares any work with another.
"""

import argparse
import cProfile
import json
import pstats
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from contest import python

import bertlab
from bertlab.inference.cache.store import FILE_NAME
from bertlab.models.decomposed.matching import set_matching
from bertlab.models.io.save import save_model
from bertlab.models.io.stored import Recipe
from bertlab.tasks import Span
from bertlab.tasks.setup import decomposition_for, input_encoder
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.process import tune_for_work

LENGTH, BATCH_SIZE = 320, 16
Pairs = list[tuple[str, str]]

_FROM_THE_CACHE = """
import json, sys, time, torch, bertlab
from bertlab.training.runtime.memory import peak_memory_mb
model = bertlab.load(sys.argv[1], index=sys.argv[2], device="cpu", batch_size=16)
pairs = json.loads(sys.argv[3])
model.predict(pairs[:2])
started = time.perf_counter()
model.predict(pairs)
print(len(pairs) / (time.perf_counter() - started), peak_memory_mb(torch.device("cpu")))
"""


def questions(file: Path) -> Pairs:
    """One for each passage, in a random order."""
    paragraphs = [one for article in json.loads(file.read_bytes())["data"] for one in article["paragraphs"]]
    pairs = [(paragraph["qas"][0]["question"], paragraph["context"]) for paragraph in paragraphs]
    return random.Random(0).sample(pairs, len(pairs))


def saved(model: Any, tokenizer: Any, sep_layers: int, folder: Path, join: str = "match") -> Path:
    set_matching(model, join if sep_layers else "plain")
    task = Span(name="squad", unanswerable=False)
    encoder = input_encoder(task, tokenizer, model.config, LENGTH)
    recipe = Recipe(
        model=model.name_or_path,
        model_type=model.config.model_type,
        task=task.as_node(),
        max_length=LENGTH,
        decomposition=decomposition_for(task, encoder, sep_layers, "offset").but(join=join)
        if sep_layers
        else None,
    )
    save_model(folder, model, model.state_dict(), tokenizer, recipe)
    return folder


def padded_answering(model: Any, tokenizer: Any, pairs: Pairs, precision: Precision) -> Callable[[], None]:
    """Only the forward passes, which favours transformers."""
    inputs = tokenizer(
        *map(list, zip(*pairs, strict=True)),
        truncation="only_second",
        max_length=LENGTH,
        stride=128,
        return_overflowing_tokens=True,
        padding="max_length",
        return_tensors="pt",
    )

    @torch.inference_mode()
    @precision.autocast()
    def answer() -> None:
        for rows in torch.arange(len(inputs.input_ids)).split(BATCH_SIZE):
            model(**{name: inputs[name][rows] for name in tokenizer.model_input_names})

    return answer


def seconds(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def logits(model: Any, pairs: Pairs) -> np.ndarray:
    examples = [model.task.example_from(pair, number) for number, pair in enumerate(pairs)]
    rows = [row for example in model.task.encode(examples, model.encoder) for row in example.rows]
    return np.concatenate(model.outputs(rows))


def draw(speedups: dict[int, float], bounds: dict[int, float], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 3.6), layout="constrained").subplots()
    axes.plot([0, *bounds], [1, *bounds.values()], "--", color="grey", label="ratio of FLOPs")
    axes.plot([0, *speedups], [1, *speedups.values()], "o-", label="wall clock, cache reads included")
    axes.set(xlabel="separated layers, k", ylabel="speed-up over the undecomposed model", title=title, ylim=0)
    axes.legend()
    axes.grid(alpha=0.3)
    axes.figure.savefig(file, dpi=110)


def at_scale(checkpoint: Path, pairs: Pairs, count: int, scratch: Path) -> None:
    """Index `count` passages and then ten times as many; answer the same questions from both caches."""
    model = bertlab.load(checkpoint, device="cpu", batch_size=BATCH_SIZE)
    for size in (count, 10 * count):
        cache = scratch / f"cache_of_{size}"
        spent = seconds(lambda: model.index([passage for _, passage in pairs[:size]], cache))  # noqa: B023
        rate, peak = map(
            float, python("-c", _FROM_THE_CACHE, checkpoint, cache, json.dumps(pairs[:count])).split()
        )
        megabytes = (cache / FILE_NAME).stat().st_size / 1e6
        print(
            f"{size:,} passages: indexed in {spent:.1f} s, {megabytes:,.0f} MB "
            f"on disk; {rate:.1f} questions/s in {peak:,.0f} MB of memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--sep-layers", type=int, nargs="+", default=[9])
    parser.add_argument("--questions", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="32")
    parser.add_argument("--profile", action="store_true", help="print where cached answering spends its time")
    parser.add_argument("--plot", type=Path, help="draw the speed-up against k")
    parser.add_argument(
        "--scale", type=int, help="instead, compare this many passages with ten times as many"
    )
    options = parser.parse_args()
    tune_for_work()  # As `bertlab predict` does; here transformers gains from it too.
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model)
    pairs = questions(options.file)

    with tempfile.TemporaryDirectory(dir=".") as name:
        scratch = Path(name)
        checkpoints = {k: saved(model, tokenizer, k, scratch / str(k)) for k in (0, *options.sep_layers)}
        if options.scale:
            at_scale(checkpoints[options.sep_layers[0]], pairs, options.scale, scratch)
            return
        pairs = pairs[: options.questions]
        load = partial(bertlab.load, device="cpu", batch_size=BATCH_SIZE, precision=options.precision)
        loaded: dict[Any, Any] = {k: load(one) for k, one in checkpoints.items()}
        for k in options.sep_layers:
            uncached = logits(loaded[k], pairs[:4])
            loaded[k].index([passage for _, passage in pairs], scratch / f"cache_{k}")
            error = np.abs(logits(loaded[k], pairs[:4]) - uncached).max()
            size = (scratch / f"cache_{k}" / FILE_NAME).stat().st_size / len(pairs)
            print(f"k={k}: cached logits differ by at most {error:.1e}; {size:,.0f} bytes a passage in fp32")
            loaded[k, "plain"] = load(saved(model, tokenizer, k, scratch / f"plain_{k}", "plain"))
            loaded[k, "plain"].index([passage for _, passage in pairs], scratch / f"plain_cache_{k}")

        actions: dict[Any, Callable[[], Any]] = {k: partial(one.predict, pairs) for k, one in loaded.items()}
        actions["padded"] = padded_answering(model, tokenizer, pairs, loaded[0].runner.precision)
        rounds = [{key: seconds(action) for key, action in actions.items()} for _ in range(options.rounds)]
        if options.profile:
            with cProfile.Profile() as calls:
                actions[options.sep_layers[0]]()
            pstats.Stats(calls).sort_stats("cumulative").print_stats("bertlab", 25)

    def lead(k: int, over: Any) -> float:
        return median(one[over] / one[k] for one in rounds)

    lengths = np.array(
        [(len(tokenizer(one).input_ids), len(tokenizer(two).input_ids) - 1) for one, two in pairs]
    )
    bounds = {
        k: loaded[0].network.flops(lengths) / loaded[k].network.flops(lengths, True)
        for k in options.sep_layers
    }
    for k in options.sep_layers:
        rate = len(pairs) / median(one[k] for one in rounds)
        print(
            f"k={k}: {rate:.1f} questions/s, {lead(k, 0):.2f}x undecomposed "
            f"({bounds[k]:.2f}x in FLOPs), {lead(k, 'padded'):.2f}x transformers padded to {LENGTH}, "
            f"{lead(k, (k, 'plain')):.3f}x the plain join"
        )
    if options.plot:
        title = f"{Path(options.model).name} on SQuAD questions"
        draw({k: lead(k, 0) for k in options.sep_layers}, bounds, title, options.plot)


if __name__ == "__main__":
    main()
