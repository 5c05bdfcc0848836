"""What turns rows of tokens into outputs: a network in PyTorch, or an export in its runtime."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bertlab.data.features import Row, collate
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel
from bertlab.models.decomposed.layout import Segment
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import TextTask

if TYPE_CHECKING:
    from bertlab.training.runtime.precision import Precision


class RowRunner(Protocol):
    @property
    def batch_size(self) -> int: ...

    def row_outputs(self, rows: Sequence[Row], task: Any) -> list[Any]:
        """What the task's `decode` takes for each row."""

    # For a server.

    def describe(self) -> dict[str, str]:
        """The model's hash, its runtime and its precision."""

    @property
    def cores(self) -> int | None:
        """How many a server may divide among its passes. None on a GPU."""

    @property
    def most_lanes(self) -> int:
        """How many passes are worth running side by side."""

    def use_cores(self, count: int) -> None:
        """For the passes of the calling thread."""

    def serving(self) -> AbstractContextManager[Any]:
        """Held for as long as passes may overlap."""

    # For the passage cache of a model with separated layers.

    @property
    def cache_model(self) -> str:
        """What a cache must share with this model: a hash of its weights and layout."""

    def states(self, segments: Sequence[Segment]) -> Mapping[Segment, np.ndarray]:
        """After the separated layers, [length, hidden]."""

    def words(self, segment: Segment) -> np.ndarray:
        """Its tokens' rows of the word table, [length, hidden]."""

    def read_from(self, cache: Any) -> None: ...


class ExportRunner:
    def __init__(self, stored: ExportedModel, batch_size: int) -> None:
        self.batch_size, self._about, self._graphs = batch_size, stored.manifest, stored.graphs(batch_size)
        self._thread = threading.local()

    def row_outputs(self, rows: Sequence[Row], task: Any) -> list[Any]:
        outputs = self._graphs.outputs(rows, one_core=getattr(self._thread, "cores", None) == 1)
        if isinstance(task, TextTask) and not task.per_row.__module__.startswith("bertlab."):
            import torch  # A user's own `per_row` is written for tensors.

            return list(task.per_row(torch.from_numpy(np.concatenate(outputs)), collate(rows)))
        return list(map(task.row_output, outputs))

    def describe(self) -> dict[str, str]:
        about = self._about
        return {"model_sha": about.hash, "runtime": self._graphs.runtime, "model_dtype": about.weights}

    @property
    def cores(self) -> int:
        return self._graphs.streams

    @property
    def most_lanes(self) -> int:
        return self.cores

    def use_cores(self, count: int) -> None:
        self._thread.cores = count

    def serving(self) -> AbstractContextManager[Any]:
        return nullcontext()

    @property
    def cache_model(self) -> str:
        assert self._about.cache_model is not None
        return self._about.cache_model

    def states(self, segments: Sequence[Segment]) -> dict[Segment, np.ndarray]:
        return dict(zip(segments, self._graphs.encode(segments), strict=True))

    def words(self, segment: Segment) -> np.ndarray:
        return self._graphs.word_vectors[segment.array[0]]

    def read_from(self, cache: Any) -> None:
        self._graphs.store = cache


def precision_for(stored: StoredModel, device: str, precision: str | int) -> "Precision | None":
    """None for an export, which has no choice of either."""
    if not isinstance(stored, ExportedModel):
        from bertlab.training.runtime.precision import Precision
        from bertlab.training.runtime.world import choose_device

        return Precision.choose(str(precision), choose_device(device))
    if device not in ("auto", "cpu"):
        raise UserError(f"{stored.location} is an export, which runs on the CPU. For {device}, use its run.")
    if str(precision) not in ("32", "auto"):
        raise UserError(
            f"{stored.location} is an export, whose precision was set when it was made. Leave out "
            f"precision={precision}, or export with int8=true."
        )
    return None
