"""An export's graphs as a PyTorch module, which is what `bertlab eval` scores."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from bertlab.data.batch import PackedBatch, Planner, starts_of
from bertlab.interop.onnx.runner import GraphRunner
from bertlab.models.network import Output


class ExportedNetwork(nn.Module):
    planners: Sequence[Planner] = ()

    def __init__(self, graphs: GraphRunner, order: Sequence[int] | None) -> None:
        """`order` has the graph's output for each of the task's labels."""
        super().__init__()
        self._graphs, self._order = graphs, list(order or ())

    def forward(self, batch: PackedBatch) -> Output:
        sequences = np.split(batch.host_tokens, starts_of(batch.lengths)[1:], axis=1)
        rows = [
            {"input_ids": ids, "type_ids": types, "segment_lengths": lengths}
            for (ids, types), lengths in zip(sequences, batch.segment_lengths, strict=True)
        ]
        logits = np.concatenate(self._graphs.outputs(rows))
        logits[:, : len(self._order)] = logits[:, self._order]
        return Output(torch.from_numpy(logits), [])
