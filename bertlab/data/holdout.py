"""A split, the parts that are held out of train, and what they share with it."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from bertlab.config.settings import DataSettings
from bertlab.data.columns import Header
from bertlab.data.features import Features
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id
from bertlab.data.tokenizer import TokenKinds
from bertlab.errors import UserError, counted

log = logging.getLogger(__name__)

T = TypeVar("T")

NO_GROUP = 0
_TEXTS, _GROUPS = "texts_also_in_train", "rows_with_a_group_in_train"
_USUAL_DEV_SHARE = 0.1


@dataclass(frozen=True)
class Split:
    name: str
    rows: Any  # With `example_count`, `keys`, `select(examples)` and `describe()`.
    digest: str  # Of the files' content, and of how the examples were drawn from them.
    notes: Mapping[str, int] = field(default_factory=dict)  # What reading skipped or repaired.
    held_out_as: str | None = None  # For a part of train: a hash of which examples, before any limit.
    token_kinds: TokenKinds | None = None  # For rows of text, which have a `histogram()`.
    folds_as: str | None = None  # For a fold: a hash that all folds of its cross-validation share.
    overlap: Mapping[str, int] = field(default_factory=dict)  # With train.

    @property
    def example_count(self) -> int:
        return self.rows.example_count

    def describe(self) -> dict[str, Any]:
        tokens = self.token_kinds.tally(self.rows.histogram()) if self.token_kinds else {}
        hashes = {"held_out_as": self.held_out_as, "folds_as": self.folds_as}
        known = {name: digest for name, digest in hashes.items() if digest}
        return {**self.rows.describe(), **tokens, **self.notes, **self.overlap, **known}

    def sample(self, count: int) -> Any:
        count = min(count, self.example_count)
        return self.rows.select(np.arange(count) * self.example_count // count)

    def subset(self, chosen: np.ndarray, name: str) -> "Split":
        digest = hashlib.sha256(self.digest.encode() + chosen.tobytes()).hexdigest()
        notes = self.notes if name == self.name else {}  # They count once, under train.
        return Split(
            name, self.rows.select(np.flatnonzero(chosen)), digest, notes, token_kinds=self.token_kinds
        )

    def first(self, count: int | None) -> "Split":
        if count is None or count >= self.example_count:
            return self
        first = self.subset(np.arange(self.example_count) < count, self.name)
        return replace(first, held_out_as=self.held_out_as, folds_as=self.folds_as)


def part_of_train(rest: Split, name: str, data: DataSettings, *, has_dev: bool, by_passage: bool) -> Split:
    """Train loses dev, if there is no file for it, then the holdout; `train_size` draws from the rest.

    The rows' keys are passages, which stay together, or else classes, which keep their shares. `data.limit`
    cuts each part afterwards, so that it cannot move an example from one to another.
    """
    if has_dev and data.dev_share and name == "train":
        log.warning("data.dev_share has no effect, as there is a dev split. See data.holdout.")
    if data.folds:
        fold_of = _folds(rest, data.folds, data, by_passage)
        if name == "dev":
            part = rest.subset(fold_of == data.fold, name)
            shared = hashlib.sha256(f"{rest.digest} {data.limit}".encode() + fold_of.tobytes()).hexdigest()
            return replace(part, held_out_as=part.digest, folds_as=shared).first(data.limit)
        rest = rest.subset(fold_of != data.fold, "train")
    dev_share = None if has_dev or data.folds else data.dev_share or _USUAL_DEV_SHARE
    for held_name, share in {"dev": dev_share, "holdout": data.holdout}.items():
        if share is not None:
            held = _held_out(rest, held_name, share, data, by_passage)
            if name == held_name:
                part = rest.subset(held, name)
                return replace(part, held_out_as=part.digest).first(data.limit)
            rest = rest.subset(~held, "train")
    rest = rest.first(data.limit)
    if (size := data.train_size) is not None:
        count = size if isinstance(size, int) else max(1, round(size * rest.example_count))
        if count > rest.example_count:
            raise UserError(f"data.train_size={size}, but train has {rest.example_count} examples.")
        chosen = stratified(_classes(rest, by_passage), count, np.random.default_rng(data.seed))
        rest = rest.subset(chosen, "train")
    return rest


def _held_out(split: Split, name: str, share: float, data: DataSettings, by_passage: bool) -> np.ndarray:
    total, rng = split.example_count, np.random.default_rng(data.seed)
    if total < 2:
        raise UserError(f"One example is too few to hold a {name} split out of train.")
    if not data.group:
        count = min(max(1, round(share * total)), total - 1)
        return (grouped if by_passage else stratified)(split.rows.keys, count, rng)
    groups = _groups(split)
    if len(np.unique(groups)) < 2:
        raise UserError(
            f"Train has one group of data.group={data.group}, so none is left for a {name} split."
        )
    return parts_by_group(groups, _classes(split, by_passage), [1 - share, share], rng) == 1


def _folds(split: Split, folds: int, data: DataSettings, by_passage: bool) -> np.ndarray:
    classes, rng = _classes(split, by_passage), np.random.default_rng(data.seed)
    if not (data.group or by_passage):
        if split.example_count < folds:
            raise UserError(f"data.folds={folds}, but train has {counted(split.example_count, 'example')}.")
        return stratified_folds(classes, folds, rng)
    groups, unit = (_groups(split), "group") if data.group else (split.rows.keys, "passage")
    if (count := len(np.unique(groups))) < folds:
        raise UserError(
            f"data.folds={folds}, but train has {counted(count, unit)}, and each stays in one fold."
        )
    return parts_by_group(groups, classes, [1 / folds] * folds, rng)


def _classes(split: Split, by_passage: bool) -> np.ndarray:
    return np.zeros(split.example_count) if by_passage else split.rows.keys


def _groups(split: Split) -> np.ndarray:
    """A row without a group is one of its own."""
    groups = split.rows.groups
    return np.where(groups == NO_GROUP, -np.arange(len(groups)), groups)


def stratified(classes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` examples, from each class in proportion to its size.

    A class's last example is chosen only when no other is left, so a rare class stays in the rest.
    """
    order = rng.permutation(len(classes))
    order = order[np.argsort(classes[order], kind="stable")]
    _, starts, sizes = np.unique(classes[order], return_index=True, return_counts=True)
    rank, size = np.arange(len(order)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    # Spreading every class evenly over [0, 1] makes any prefix proportional.
    position = np.where(rank == size - 1, 2.0, (rank + 0.5) / size)
    chosen = np.zeros(len(classes), dtype=bool)
    chosen[order[np.argsort(position, kind="stable")[:count]]] = True
    return chosen


def grouped(groups: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose whole groups until they hold `count` examples, so that no passage is on both sides."""
    names, sizes = np.unique(groups, return_counts=True)
    if len(names) == 1:
        return stratified(groups, count, rng)
    order = rng.permutation(len(names))
    taken = min(int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1, len(names) - 1)
    return np.isin(groups, names[order[:taken]])


def stratified_folds(classes: np.ndarray, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each example's fold. The folds differ by one example at most, in all and in each class."""
    order = rng.permutation(len(classes))
    fold_of = np.empty(len(classes), np.int64)
    fold_of[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % folds
    return fold_of


def parts_by_group(
    groups: np.ndarray, classes: np.ndarray, shares: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Each example's part, with whole groups in each. There must be at least as many groups as parts.

    A group goes where it adds least to the squared distance from the `shares`, of each class and of all.
    """
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _, class_of, totals = np.unique(classes, return_inverse=True, return_counts=True)
    members = np.split(class_of[np.argsort(group_of)], np.cumsum(sizes)[:-1])
    # Groups that hold much of a class go first, while there is room. The noise leaves a say to the seed.
    order = np.argsort(-np.bincount(group_of, 1 / totals[class_of]) * rng.uniform(0.5, 1, len(sizes)))

    held, part_sizes = np.zeros((len(shares), len(totals))), np.zeros(len(shares))
    part_of = np.empty(len(sizes), np.int64)
    for group in order:
        own, counts = np.unique(members[group], return_counts=True)
        cost = (2 * held[:, own] + counts) @ (counts / totals[own] ** 2)
        cost += (2 * part_sizes + sizes[group]) * sizes[group] / len(groups) ** 2
        part = part_of[group] = (cost / shares).argmin()
        held[part, own] += counts
        part_sizes[part] += sizes[group]
    for part in np.flatnonzero(part_sizes == 0):  # Every group is larger than its share.
        spare = order[np.bincount(part_of)[part_of[order]] > 1]
        part_of[spare[sizes[spare].argmin()]] = part
    return part_of[group_of]


def with_groups(
    reader: SplitReader, read: Callable[[SplitReader], Iterable[T]], name: str | None, *, required: bool
) -> Iterator[tuple[T, int]]:
    """Each example beside a hash of its group."""
    if name is None:
        yield from ((example, NO_GROUP) for example in read(reader))
        return
    known, column = None, None
    for example, header, row in reader.traced(read):
        if header is not known:
            known, column = header, _column(header, reader, name, required)
        if column is not None and row.value(column) is not None:
            yield example, _hash(row, column)
        else:
            reader.notes["rows_without_a_group"] += 1
            yield example, NO_GROUP


def _column(header: Header, reader: SplitReader, name: str, required: bool) -> str | None:
    if required:
        return header.require((), name, holds="group", key="data.group")
    if (column := header.find((), name)) is None:
        reader.remark("group", f"{header.path} has no column {name!r}, so its groups cannot be checked.")
    return column


def _hash(row: Row, column: str) -> int:
    try:
        group = str(as_id(row.value(column), column)).casefold()
    except BrokenRow as error:
        raise UserError(f"{row.where}: {error}. Fix the row.") from None
    return 1 + int.from_bytes(hashlib.blake2b(group.encode(), digest_size=7).digest())


def overlap(rows: Features, train: Features, *, has_groups: bool) -> dict[str, int]:
    """Counts of examples. Texts are compared as the model sees them, by their tokens."""
    shared = {_TEXTS: np.isin(rows.text_hashes(), train.text_hashes())}
    if has_groups:
        shared[_GROUPS] = np.isin(rows.groups, train.groups) & (rows.groups != NO_GROUP)
    return {name: int(found.sum()) for name, found in shared.items() if found.any()}


def overlap_warnings(inputs: Mapping[str, Any], split: str, examples: int) -> list[str]:
    # Groups only steer how bertlab itself divides train.
    other_way = ", or keep them on one side with data.group=COLUMN" if inputs.get("held_out_as") else ""
    endings = {
        _TEXTS: "have a text that also stands in train, so the score may be too good for new texts. Remove "
        f"the repeats{other_way}.",
        _GROUPS: "belong to a group (data.group) that train has too, so the score may be too good for new "
        "groups. Separate the files by group, or let dev be held out of train.",
    }
    return [
        f"{count:,} of {examples:,} {split} examples ({count / examples:.1%}) {ending}"
        for name, ending in endings.items()
        if (count := inputs.get(name))
    ]
