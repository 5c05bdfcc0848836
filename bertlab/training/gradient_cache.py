"""A loss that compares the rows of a whole update, such as one with in-batch negatives (Gao et al., 2021).

All passes first run without a graph. Each process then works out the whole update's loss, and its gradient
by the outputs of its own passes. The ordinary passes carry that gradient on into the weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bertlab.data.batch import Batch
from bertlab.data.sampler import Pass
from bertlab.training.criterion import Criterion, KnownLoss
from bertlab.training.runtime.world import World


def known_losses(
    passes: Sequence[Pass], run: Callable[[Any], Tensor], criterion: Criterion, world: World
) -> list[KnownLoss | None]:
    """One for each pass that has labelled rows. Its batches have one output and one target a sequence."""
    parts: dict[int, tuple[Tensor, Batch]] = {}
    with torch.no_grad():
        for number, (_, batch, is_filler) in enumerate(passes):
            logits = run(batch).clone()  # A CUDA graph would overwrite them.
            if not is_filler and (labelled := criterion.labelled_part(logits, batch)):
                parts[number] = labelled
    outputs = torch.cat([logits[:0], *(own for own, _ in parts.values())])
    targets = torch.cat([batch.targets[:0], *(own.targets for _, own in parts.values())])
    sizes = targets.new_tensor([size for _, own in parts.values() for size in own.sequences_per_row.tolist()])
    (outputs, first), (targets, _), (sizes, _) = (_gathered(one, world) for one in (outputs, targets, sizes))
    known: list[KnownLoss | None] = [None] * len(passes)
    if parts:
        whole: Any = Batch(batch.inputs, targets, np.array(sizes.tolist()))  # No such loss reads the inputs.
        total = criterion.task.losses(outputs.requires_grad_(), whole)["label"]
        (gradient,) = torch.autograd.grad(total, outputs)
        for number, (own, batch) in parts.items():
            known[number] = KnownLoss(
                total.detach() * len(batch) / len(whole), gradient[first : first + len(own)]
            )
            first += len(own)
    return known


def _gathered(own: Tensor, world: World) -> tuple[Tensor, int]:
    """The rows of all processes end to end, and where this one's begin."""
    if world.size == 1:
        return own, 0
    counts = torch.zeros(world.size, dtype=torch.long, device=own.device)
    counts[world.rank] = len(own)
    dist.all_reduce(counts)
    first, whole = int(counts[: world.rank].sum()), own.new_zeros(int(counts.sum()), *own.shape[1:])
    whole[first : first + len(own)] = own
    dist.all_reduce(whole)
    return whole, first
