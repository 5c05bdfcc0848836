"""A split, and the parts that are held out of train."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bertlab.data.sampling import grouped, stratified
from bertlab.errors import UserError
from bertlab.settings import DataSettings


@dataclass(frozen=True)
class Split:
    name: str
    rows: Any  # With `example_count`, `keys`, `select(examples)` and `describe()`.
    digest: str  # Of the files' content, and of how the examples were drawn from them.
    notes: Mapping[str, int] = field(default_factory=dict)  # What reading skipped or repaired.

    @property
    def example_count(self) -> int:
        return self.rows.example_count

    def describe(self) -> dict[str, Any]:
        return {**self.rows.describe(), **self.notes}

    def sample(self, count: int) -> Any:
        return self.rows.select(evenly_spaced(self.example_count, count))

    def subset(self, chosen: np.ndarray, name: str) -> "Split":
        digest = hashlib.sha256(self.digest.encode() + chosen.tobytes()).hexdigest()
        notes = self.notes if name == self.name else {}  # They count once, under train.
        return Split(name, self.rows.select(np.flatnonzero(chosen)), digest, notes)


def evenly_spaced(total: int, count: int) -> np.ndarray:
    return np.arange(min(count, total)) * total // min(count, total)


def is_holdout(split: str, data: DataSettings) -> bool:
    if split == "holdout" and not data.holdout:
        raise UserError("There is no holdout split unless data.holdout gives its share of train.")
    return split == "holdout"


def part_of_train(rest: Split, name: str, data: DataSettings, *, has_dev: bool, by_group: bool) -> Split:
    """Train loses dev, if there is no file for it, then the holdout; `train_size` draws from the rest.

    The rows' keys are groups, which stay together, or else classes, which keep their shares.
    """
    for held_name, share in {"dev": None if has_dev else data.dev_share, "holdout": data.holdout}.items():
        if share is not None:
            if rest.example_count < 2:
                raise UserError(f"One example is too few to hold a {held_name} split out of train.")
            count = min(max(1, round(share * rest.example_count)), rest.example_count - 1)
            held = (grouped if by_group else stratified)(
                rest.rows.keys, count, np.random.default_rng(data.seed)
            )
            if name == held_name:
                return rest.subset(held, name)
            rest = rest.subset(~held, "train")
    if (size := data.train_size) is not None:
        count = size if isinstance(size, int) else max(1, round(size * rest.example_count))
        if count > rest.example_count:
            raise UserError(f"data.train_size={size}, but train has {rest.example_count} examples.")
        classes = np.zeros(rest.example_count) if by_group else rest.rows.keys
        rest = rest.subset(stratified(classes, count, np.random.default_rng(data.seed)), "train")
    return rest
