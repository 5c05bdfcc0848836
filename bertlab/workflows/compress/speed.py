"""How much faster than transformers an export answers, from texts to predictions, on this machine."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from bertlab.data.features import chunked
from bertlab.inference.network_runner import NetworkRunner
from bertlab.inference.pipeline import Pipeline
from bertlab.inference.predictor import Predictor
from bertlab.interop.exported import ExportedModel
from bertlab.models.io.load import build_network, trained_model
from bertlab.runs import logs
from bertlab.tasks import Rank
from bertlab.tasks.base import TextTask
from bertlab.training.runtime.precision import Precision
from bertlab.workflows.compress.original import Original

_BATCH_SIZE, _FEWEST_BATCHES = 32, 4
_POOL, _MOST_EXAMPLES, _FIRST_INPUTS = 1024, 256, 16
_ROUNDS = 3
_SHARE_OF_A_ROUND = 0.5  # A candidate repeats the examples for this much of the time that the reference took.


class Stopwatch:
    """The reference is transformers' own forward in fp32, on batches that are sorted by length."""

    def __init__(self, original: Original, seconds: float) -> None:
        """It times as many examples as take the reference about `seconds`."""
        self._task, stored = original.task, original.stored
        tokenizer, layout = stored.tokenizer(), stored.decomposition
        # transformers cannot run a model that has separated layers already.
        self.reference_name = "transformers in fp32" if layout is None else "the original without its cache"
        model = trained_model(stored, self._task.head)
        with logs.quietly():
            network = build_network(model, tokenizer, self._task.head_kind, layout, packed=layout is not None)
        self.weights_hash = network.fingerprint()
        runner = NetworkRunner(
            network, Precision.choose("32", torch.device("cpu")), _BATCH_SIZE, module=network
        )
        self._reference = Pipeline(self._task, tokenizer, original.encoder, runner)

        pool = next(chunked(original.splits().examples("dev", _POOL), _POOL, self._task.input_count))
        encoded = self._task.encode(pool, original.encoder)
        pool = [
            pool[n] for n in np.argsort([sum(len(row["input_ids"]) for row in one.rows) for one in encoded])
        ]
        first = _typical(pool, _FIRST_INPUTS // max(1, self._task.input_count(pool[0])))
        _rate(self._reference, first[:1])  # The first pass makes its kernels.
        self.examples = _typical(pool, min(_MOST_EXAMPLES, int(seconds * _rate(self._reference, first))))
        self.reference_rate = _rate(self._reference, self.examples)

    def speedup(self, export: Path) -> tuple[float, float]:
        """And the examples a second. The two take turns, so that a busy moment slows neither alone."""
        predictor = Predictor(ExportedModel.open(str(export)), self._task, None, _BATCH_SIZE, None)
        with TemporaryDirectory(dir=export.parent, prefix=".") as cache:
            if predictor.stored.decomposition:
                passages = (text for example in self.examples for text in _cached_texts(self._task, example))
                predictor.index(dict.fromkeys(passages).keys(), cache)
            _rate(predictor, self.examples)
            rates = []
            for _ in range(_ROUNDS):
                reference = _rate(self._reference, self.examples)
                seconds = _SHARE_OF_A_ROUND * len(self.examples) / reference
                rates.append((_rate(predictor, self.examples, seconds), reference))
        return median(own / reference for own, reference in rates), median(own for own, _ in rates)


def _typical(by_length: Sequence[Any], count: int) -> list[Any]:
    """About so many, as evenly spread batches of the whole. A random few would need more padding."""
    size = max(1, min(_BATCH_SIZE, count // _FEWEST_BATCHES))
    batches = list(chunked(by_length, size))
    taken = min(len(batches), max(1, count // size))
    return [one for number in range(taken) for one in batches[(2 * number + 1) * len(batches) // (2 * taken)]]


def _rate(pipeline: Pipeline[Any], examples: Sequence[Any], seconds: float = 0.0) -> float:
    """Examples a second, over as many passes as it takes to fill `seconds`."""
    started, count = time.perf_counter(), 0
    while True:
        count += sum(1 for _ in pipeline.results(examples, pipeline.task))
        if (elapsed := time.perf_counter() - started) >= seconds:
            return count / elapsed


def _cached_texts(task: TextTask, example: Any) -> list[str]:
    if isinstance(task, Rank):
        return [passage.text for passage in example.passages]
    return [getattr(example, task.input_keys[task.cached == "second"])]
