"""A split, the parts that are held out of train, and what they share with it."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from bertlab.config.settings import DataSettings
from bertlab.data.columns import Header
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id
from bertlab.data.tokenizer import TokenKinds
from bertlab.errors import UserError, counted

T = TypeVar("T")

FEW_ROWS = 1000  # Up to here a tenth is too small a dev split, and folds are affordable.
NO_GROUP = 0
NO_HASHES = np.zeros(0, np.int64)
_TEXTS, _GROUPS = "texts_also_in_train", "rows_with_a_group_in_train"
_USUAL_DEV_SHARE = 0.1
_NO_FOLD = -1
_LAST_OF_CLASS = 2.0


@dataclass(frozen=True)
class Split:
    name: str
    rows: Any  # With `example_count`, `keys`, `select(examples)` and `describe()`.
    digest: str  # Of the files' content, and of how the examples were drawn from them.
    texts: np.ndarray  # Each example's `text_hash`.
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
        return self.thinned(count).rows

    def subset(self, chosen: np.ndarray, name: str) -> "Split":
        digest = hashlib.sha256(self.digest.encode() + chosen.tobytes()).hexdigest()
        notes = self.notes if name == self.name else {}  # They count once, under train.
        rows = self.rows.select(np.flatnonzero(chosen))
        return Split(name, rows, digest, self.texts[chosen], notes, token_kinds=self.token_kinds)

    def thinned(self, count: int) -> "Split":
        """At most `count` examples, evenly spread."""
        if (total := self.example_count) <= count:
            return self
        return self.subset(np.isin(np.arange(total), np.arange(count) * total // count), self.name)

    def drawn(self, start: int, stop: int, *, by_passage: bool) -> "Split":
        """These places of an order that hashes give, so all models share it and equal texts stay close."""
        places = np.argsort(self.rows.keys if by_passage else self.texts, kind="stable").argsort()
        if (is_drawn := (start <= places) & (places < stop)).all():
            return self
        drawn = self.subset(is_drawn, self.name)
        return replace(drawn, held_out_as=self.held_out_as, folds_as=self.folds_as)

    def first(self, count: int | None) -> "Split":
        if count is None or count >= self.example_count:
            return self
        first = self.subset(np.arange(self.example_count) < count, self.name)
        return replace(first, held_out_as=self.held_out_as, folds_as=self.folds_as)


def text_hash(*texts: str) -> int:
    """The same whatever the case and the spacing. No tokenizer has a say, so all models share a split."""
    joined = "\0".join("".join(text.split()) for text in texts)
    plain = unicodedata.normalize("NFKC", joined).casefold().encode(errors="surrogatepass")
    return int.from_bytes(hashlib.blake2b(plain, digest_size=7).digest())


@dataclass(frozen=True)
class Partition:
    """How parts are held out of train.

    Each part is first drawn without a look at the texts, which is all that `data.overlap=allow` does. It is
    drawn again, in whole units, only if it shares a text with the rest or has one that is `seen`.
    """

    data: DataSettings
    by_passage: bool  # The rows' keys are passages, which stay together, or else classes, which keep shares.
    seen: np.ndarray  # The hashes of the texts that the model or its teacher has already been trained on.

    def part(self, rest: Split, name: str, *, has_dev: bool) -> Split:
        """Train loses dev, if there is no file for it, then the holdout; `train_size` draws from the rest.

        `data.limit` cuts each part afterwards, so that it cannot move an example from one to another.
        """
        data = self.data
        if data.out_of_fold:
            return self.unseen(rest.first(data.limit)) if name == "dev" else rest.first(data.limit)
        if data.folds:
            fold_of = self.folds(rest, data.folds)
            if name == "dev":
                part = rest.subset(fold_of == data.fold, name)
                shared = hashlib.sha256(f"{rest.digest} {data.limit}".encode() + fold_of.tobytes())
                return replace(part, held_out_as=part.digest, folds_as=shared.hexdigest()).first(data.limit)
            rest = self._without(rest, fold_of == data.fold)
        dev_share = None if has_dev or data.folds else data.dev_share or _USUAL_DEV_SHARE
        for held_name, share in {"dev": dev_share, "holdout": data.holdout}.items():
            if share is not None:
                held = self._held_out(rest, held_name, share)
                if name == held_name:
                    part = rest.subset(held, name)
                    return replace(part, held_out_as=part.digest).first(data.limit)
                rest = self._without(rest, held)
        rest = rest.first(data.limit)
        if (size := data.train_size) is not None:
            count = size if isinstance(size, int) else max(1, round(size * rest.example_count))
            if count > rest.example_count:
                raise UserError(f"data.train_size={size}, but train has {rest.example_count} examples.")
            rest = rest.subset(stratified(self._classes(rest), count, self._rng()), "train")
        return rest

    def unseen(self, train: Split) -> Split:
        """The rows that can be scored out of fold."""
        if not (is_new := self._are_new(train)).any():
            raise UserError(
                f"The model was trained on all of these {train.example_count:,} examples, so none can "
                "test it. Give new ones as data.dev=FILE."
            )
        part = train.subset(is_new, "dev")
        return replace(part, held_out_as=part.digest)

    def suits_folds(self, train: Split) -> bool:
        """Whether `data.out_of_fold` applies: to few rows, of which enough are new and unlike each other."""
        train, folds = train.first(self.data.limit), self.data.out_of_fold or 0
        is_new = self._are_new(train)
        if train.example_count > FEW_ROWS or not is_new.any():
            return False
        new = train.subset(is_new, "dev")
        return len(np.unique(self._units(new, new.example_count // folds, by_passage=False))) >= folds

    def _are_new(self, train: Split) -> np.ndarray:
        return ~np.isin(train.texts, self.seen) | (self.data.overlap == "allow")

    def _held_out(self, split: Split, name: str, share: float) -> np.ndarray:
        total, classes = split.example_count, self._classes(split)
        if total < 2:
            raise UserError(f"One example is too few to hold a {name} split out of train.")
        count = min(max(1, round(share * total)), total - 1)
        if not self.data.group:
            held = (grouped if self.by_passage else stratified)(split.rows.keys, count, self._rng())
        elif len(np.unique(groups := _groups(split))) < 2:
            raise UserError(
                f"Train has one group of data.group={self.data.group}, so none is left for a {name} split."
            )
        else:
            held = parts_by_group(groups, classes, [1 - share, share], self._rng()) == 1
        if self.data.overlap == "allow":
            return held
        # The questions on a lone passage have been divided all the same.
        units = self._units(split, total - count, by_passage=self.by_passage and np.ptp(split.rows.keys) > 0)
        is_free = ~np.isin(units, units[np.isin(split.texts, self.seen)])
        if is_free[held].all() and not np.isin(units[held], units[~held]).any():
            return held
        _check_room(units, is_free, count, 1, f"a {name} split")
        return whole_units(units, classes, is_free, count, self._rng())

    def folds(self, split: Split, folds: int) -> np.ndarray:
        total, classes = split.example_count, self._classes(split)
        if self.data.group or self.by_passage:
            groups, unit = (_groups(split), "group") if self.data.group else (split.rows.keys, "passage")
            if (count := len(np.unique(groups))) < folds:
                raise UserError(
                    f"data.folds={folds}, but train has {counted(count, unit)}, and each stays in one fold."
                )
            fold_of = parts_by_group(groups, classes, [1 / folds] * folds, self._rng())
        elif total < folds:
            raise UserError(f"data.folds={folds}, but train has {counted(total, 'example')}.")
        else:
            fold_of = stratified_folds(classes, folds, self._rng())
        if self.data.overlap == "allow":
            return fold_of
        units = self._units(split, total // folds, by_passage=self.by_passage)
        if len(np.unique(units * folds + fold_of)) > len(np.unique(units)):
            _check_room(units, np.ones(total, bool), total, folds, f"{folds} folds")
            fold_of = parts_by_group(units, classes, [1 / folds] * folds, self._rng())
        is_free, is_own = ~np.isin(units, units[np.isin(split.texts, self.seen)]), fold_of == self.data.fold
        # Only a run of this very fold leaves it as it is. Otherwise all folds must be cut anew alike.
        if is_free.all() or (is_free[is_own].all() and is_free[~is_own].mean() < 0.5):
            return fold_of
        _check_room(units, is_free, total, folds, f"{folds} folds")
        fold_of[~is_free] = _NO_FOLD
        fold_of[is_free] = parts_by_group(units[is_free], classes[is_free], [1 / folds] * folds, self._rng())
        return fold_of

    def _units(self, split: Split, largest: int, *, by_passage: bool) -> np.ndarray:
        """Numbers the sets of examples that stay together: equal texts, and a group's or a passage's."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        texts = np.unique(split.texts, return_inverse=True)[1]
        if not (self.data.group or by_passage):
            return texts
        groups = np.unique(_groups(split) if self.data.group else split.rows.keys, return_inverse=True)[1]
        count = split.example_count
        links = coo_array((np.ones(count), (groups, count + texts)), shape=(2 * count, 2 * count))
        units = connected_components(links, directed=False)[1][groups].astype(np.int64)
        # A text that everyone writes, such as "Thanks", would chain all groups. `_without` sees to it then.
        return units if np.bincount(units).max() <= max(largest, np.bincount(groups).max()) else groups

    def _without(self, split: Split, held: np.ndarray) -> Split:
        """What is left for training."""
        is_repeat = ~held & np.isin(split.texts, split.texts[held]) & (self.data.overlap == "avoid")
        if (held | is_repeat).all():
            raise UserError(
                "Every text of train also stands in the held-out groups. To score on repeated texts, add "
                "data.overlap=allow."
            )
        rest = split.subset(~held & ~is_repeat, "train")
        note = "repeats_of_held_out_texts_left_out"
        count = rest.notes.get(note, 0) + int(is_repeat.sum())
        return replace(rest, notes={**rest.notes, note: count}) if count else rest

    def _classes(self, split: Split) -> np.ndarray:
        return np.zeros(split.example_count) if self.by_passage else split.rows.keys

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.data.seed)


def _groups(split: Split) -> np.ndarray:
    """A row without a group is one of its own."""
    groups = split.rows.groups
    return np.where(groups == NO_GROUP, -np.arange(len(groups)), groups)


def _check_room(units: np.ndarray, is_free: np.ndarray, wanted: int, parts: int, purpose: str) -> None:
    """For so many held-out `parts`, with `wanted` examples in all. Half of those will do."""
    if (count := len(np.unique(units))) < max(2, parts):
        raise UserError(
            f"Train has {counted(count, 'distinct text')}, too few for {purpose}. To score on repeated "
            "texts, add data.overlap=allow."
        )
    if 2 * is_free.sum() < wanted or len(np.unique(units[is_free])) < parts:
        raise UserError(
            f"The starting model or the teacher was trained on {(~is_free).sum():,} of these {len(units):,} "
            f"examples, which leaves too few for {purpose}, whose score they would flatter. Train that run "
            "with this one's data.* keys, such as data.holdout or data.dev_share=0.1, or add new examples. "
            "To score on them all the same, add data.overlap=allow."
        )


def stratified(classes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` examples, from each class in proportion to its size.

    A class's last example is chosen only when no other is left, so a rare class stays in the rest.
    """
    order, _ = _in_proportion(classes, rng.permutation(len(classes)))
    chosen = np.zeros(len(classes), dtype=bool)
    chosen[order[:count]] = True
    return chosen


def _in_proportion(classes: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`order` with its classes interleaved, so that any prefix is proportional; and which end their class."""
    order = order[np.argsort(classes[order], kind="stable")]
    _, starts, sizes = np.unique(classes[order], return_index=True, return_counts=True)
    rank, size = np.arange(len(order)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    position = np.where(rank == size - 1, _LAST_OF_CLASS, (rank + 0.5) / size)  # Each class spans [0, 1].
    by_position = np.argsort(position, kind="stable")
    return order[by_position], position[by_position] == _LAST_OF_CLASS


def whole_units(
    units: np.ndarray, classes: np.ndarray, is_free: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """As `stratified`, but whole free units: as many as fit into `count` examples, or else the smallest."""
    names, first, sizes = np.unique(units, return_index=True, return_counts=True)
    is_free, order = is_free[first], rng.permutation(len(names))
    order, is_last = _in_proportion(classes[first], order[np.argsort(~is_free[order], kind="stable")])
    taken = []
    for unit in order[is_free[order] & ~is_last]:
        if sizes[unit] <= count:
            taken.append(unit)
            count -= sizes[unit]
    return np.isin(units, names[taken or [min(order[is_free[order]], key=sizes.__getitem__)]])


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
        reader.warn("group", f"{header.path} has no column {name!r}, so its groups cannot be checked.")
    return column


def _hash(row: Row, column: str) -> int:
    try:
        group = str(as_id(row.value(column), column)).casefold()
    except BrokenRow as error:
        raise UserError(f"{row.where}: {error}. Fix the row.") from None
    return 1 + int.from_bytes(hashlib.blake2b(group.encode(), digest_size=7).digest())


def with_overlap(split: Split, texts: np.ndarray, groups: np.ndarray) -> Split:
    """It counts its examples that have one of train's `texts` or `groups`."""
    shared = {_TEXTS: np.isin(split.texts, texts)}
    if len(groups):
        shared[_GROUPS] = np.isin(split.rows.groups, groups[groups != NO_GROUP])
    return replace(split, overlap={name: int(found.sum()) for name, found in shared.items() if found.any()})


def overlap_warnings(inputs: Mapping[str, Any], split: str, examples: int) -> list[str]:
    remedy = "Leave out data.overlap=allow" if inputs.get("held_out_as") else "Remove the repeats"
    endings = {
        _TEXTS: "have a text that also stands in train, so the score may be too good for new texts. "
        f"{remedy}.",
        _GROUPS: "belong to a group (data.group) that train has too, so the score may be too good for new "
        "groups. Separate the files by group, or let dev be held out of train.",
    }
    return [
        f"{count:,} of {examples:,} {split} examples ({count / examples:.1%}) {ending}"
        for name, ending in endings.items()
        if (count := inputs.get(name))
    ]
