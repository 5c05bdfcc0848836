"""A teacher's logits without its states: remembered, and carried over into another vocabulary.

Both stand in a network's place, and know a sequence by its tokens, so any way of drawing batches will do.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import nn

from bertlab.data.batch import PackedBatch, Planner, starts_of, to_device
from bertlab.data.features import Encoded, Features
from bertlab.data.sampler import Rows
from bertlab.errors import UserError
from bertlab.models.kinds import PER_TOKEN
from bertlab.models.network import Output
from bertlab.runs import atomic
from bertlab.tasks.base import TextTask
from bertlab.training.evaluation import Evaluator

_KEY_BYTES = 16


class OneOff(PackedBatch):
    """Its sequences will not come again, so their logits are not worth keeping."""


class _Sequence(NamedTuple):
    tokens: np.ndarray  # [2, length]: the input ids and type ids
    segment_lengths: np.ndarray  # [2]

    @property
    def key(self) -> bytes:
        return hashlib.blake2b(self.tokens.tobytes(), digest_size=_KEY_BYTES).digest()


class _StandIn(nn.Module):
    planners: Sequence[Planner] = ()

    def __init__(self, network: nn.Module, task: TextTask) -> None:
        super().__init__()
        self.network, self._is_per_token = network, task.head_kind in PER_TOKEN
        is_usual = task.head_kind == "sequence" and task.head.module is None
        self._width = (len(task.head.labels) or 1) if is_usual else None  # An export may append a state.
        self.eval()

    def _run(self, sequences: Sequence[_Sequence], device: torch.device) -> list[np.ndarray]:
        """For each, [1 or its tokens, outputs]."""
        tokens, lengths = zip(*sequences, strict=True)
        batch = PackedBatch(np.hstack(tokens), np.stack(lengths), device=device)
        logits = self.network(batch).logits[:, : self._width].cpu().numpy().copy()
        return np.split(logits, starts_of(batch.lengths)[1:] if self._is_per_token else len(sequences))


class Memo(_StandIn):
    """It runs each distinct sequence once. With a `file`, that holds across runs."""

    def __init__(self, network: nn.Module, task: TextTask, file: Path | None = None) -> None:
        super().__init__(network, task)
        self._file, self._known = file, _read_logits(file) if file else {}

    def forward(self, batch: PackedBatch) -> Output:
        sequences, known = _sequences(batch), {} if isinstance(batch, OneOff) else self._known
        keys = [one.key for one in sequences]
        if new := {key: one for key, one in zip(keys, sequences, strict=True) if key not in known}:
            known.update(zip(new, self._run(list(new.values()), batch.device), strict=True))
        return Output(to_device(np.concatenate([known[key] for key in keys]), batch.device), [])

    def fill(self, rows: Rows, evaluator: Evaluator) -> None:
        """In fixed batches. Those of training would round otherwise after a resume."""
        evaluator.outputs(self, rows, "teacher")  # type: ignore[arg-type]
        for known in evaluator.world.exchange(self._known):
            self._known = self._known | known

    def save(self) -> None:
        if self._file is None or not self._known:
            return
        keys, logits = np.frombuffer(b"".join(self._known), np.uint8), list(self._known.values())
        # It only spares work, so a full or read-only disk must not cost the run.
        with suppress(OSError, UserError), atomic.atomic_path(self._file) as aside, aside.open("wb") as file:
            np.savez(file, keys=keys, sizes=list(map(len, logits)), logits=np.concatenate(logits))


class _Counterpart(NamedTuple):
    sequences: list[_Sequence]  # The teacher's.
    # [the student's tokens, 1 or outputs]: where each logit stands among theirs, or -1. None for their mean.
    places: np.ndarray | None


class Translator(_StandIn):
    """For a student's tokens, the logits of a teacher that has read the same texts in its own.

    A token that has no counterpart gets NaN.
    """

    def __init__(
        self, network: nn.Module, task: TextTask, splits: Iterable[tuple[Features, Features]]
    ) -> None:
        """Each split comes as the student reads it, and as the teacher does."""
        super().__init__(network, task)
        self._counterparts = {
            sequence.key: counterpart
            for own, taught in splits
            for examples in zip(own.examples(), taught.examples(), strict=True)
            for sequence, counterpart in _counterparts(task, *examples)
        }

    def forward(self, batch: PackedBatch) -> Output:
        wanted = [self._counterparts[one.key] for one in _sequences(batch)]
        found = iter(self._run([sequence for one in wanted for sequence in one.sequences], batch.device))
        parts = []
        for sequences, places in wanted:
            logits = np.concatenate([next(found) for _ in sequences])
            if places is None:
                parts.append(logits.mean(0, keepdims=True))
            else:
                parts.append(np.where(places < 0, np.nan, np.take_along_axis(logits, places, 0)))
        return Output(to_device(np.concatenate(parts), batch.device), [])


def _counterparts(task: TextTask, own: Encoded, taught: Encoded) -> Iterable[tuple[_Sequence, _Counterpart]]:
    ours, theirs = (_sequences(PackedBatch.of(one.rows)) for one in (own, taught))
    if task.head_kind in PER_TOKEN:
        characters = np.concatenate(list(map(task.characters_of, taught.rows)))
        found = [_Counterpart(theirs, _places(task.characters_of(row), characters)) for row in own.rows]
    elif task.has_windows:  # They fall elsewhere in the text, and only their mean is scored.
        found = [_Counterpart(theirs, None)] * len(ours)
    else:
        found = [_Counterpart([one], None) for one in theirs]
    return zip(ours, found, strict=True)


def _places(wanted: np.ndarray, characters: np.ndarray) -> np.ndarray:
    """For each of [tokens, columns], the first row of `characters` that has it in that column, or -1."""
    is_same = (wanted[:, None] == characters) & (characters >= 0)  # [tokens, the teacher's tokens, columns]
    return np.where(is_same.any(1), is_same.argmax(1), -1)


def _sequences(batch: PackedBatch) -> list[_Sequence]:
    tokens = np.split(batch.host_tokens, starts_of(batch.lengths)[1:], axis=1)
    return list(map(_Sequence, tokens, batch.segment_lengths))


def _read_logits(file: Path) -> dict[bytes, Any]:
    try:
        with np.load(file) as arrays:
            keys = map(bytes, arrays["keys"].reshape(-1, _KEY_BYTES))
            return dict(zip(keys, np.split(arrays["logits"], starts_of(arrays["sizes"])[1:]), strict=True))
    except (OSError, BadZipFile, EOFError, KeyError, ValueError):  # They are worked out again.
        return {}
