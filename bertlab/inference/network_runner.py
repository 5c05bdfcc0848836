"""The `RowRunner` of a model that PyTorch runs."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bertlab.data.features import Row, chunked, collate
from bertlab.models.decomposed.layout import Segment
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.training.evaluation import Runner


@dataclass(frozen=True)
class NetworkRunner(Runner):
    module: Any = field(kw_only=True)  # The `Network` that `network` calls.
    most_lanes = 2

    def row_outputs(self, rows: Sequence[Row], task: Any) -> list[Any]:
        lengths = np.array([self._sort_key(row) for row in rows])
        return self.outputs(lengths, lambda some: collate([rows[n] for n in some]), task.per_row)

    def _sort_key(self, row: Row) -> int:
        if isinstance(
            self.network, DecomposedNetwork
        ):  # By passage, so that rows which share one stay close.
            return row["segment_lengths"][self.network.layout.cached == "second"]
        return len(row["input_ids"])

    def describe(self) -> dict[str, str]:
        return {"model_sha": self._weights_hash, "runtime": "pytorch", "model_dtype": self.precision.key}

    @property
    def cores(self) -> int | None:
        return torch.get_num_threads() if self.precision.device.type == "cpu" else None

    def use_cores(self, count: int) -> None:
        torch.get_num_threads()  # A thread's first such call resets its count.
        torch.set_num_threads(count)  # OpenMP counts for each thread apart.

    def serving(self) -> AbstractContextManager[Any]:
        """A pass that ends would otherwise restore PyTorch's own choices under another."""
        return self.precision.kernels()

    @cached_property
    def _weights_hash(self) -> str:
        return self.module.fingerprint()

    @property
    def cache_model(self) -> str:
        return hashlib.sha256(
            (self.module.layout.model_dump_json() + self._weights_hash).encode()
        ).hexdigest()

    def states(self, segments: Sequence[Segment]) -> dict[Segment, np.ndarray]:
        states: dict[Segment, np.ndarray] = {}
        for some in chunked(segments, self.batch_size):
            with self.computing():
                found = [one.float().cpu().numpy() for one in self.module.encode(some)]
            states.update(zip(some, found, strict=True))
        return states

    def words(self, segment: Segment) -> np.ndarray:
        table = self.module.word_vectors
        if table.is_cpu and table.dtype == torch.float32:
            # Between two of NumPy's products, PyTorch's threads would wait milliseconds for the cores.
            return table.numpy()[segment.array[0]]
        return table[segment.array[0].tolist()].float().cpu().numpy()

    def read_from(self, cache: Any) -> None:
        self.module.store = cache
