"""Labels: the class or score in a cell, the ways in which files spell it, and a train split's classes."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from bertlab.data.formats.annotations import split_at_hashes, unwrapped_labels
from bertlab.data.reader import SplitReader
from bertlab.data.rows import (
    BrokenRow,
    as_integer,
    as_number,
    as_text,
    is_blank,
    parse_nested,
    shown,
    shown_all,
)
from bertlab.errors import UserError

MAX_CLASSES = 10_000

_TRUTH_VALUES = {"false": "0", "true": "1"}
_ANSWERS = {"1": 1.0, "yes": 1.0, "y": 1.0, "x": 1.0, "0": 0.0, "no": 0.0, "n": 0.0}
_TAG = re.compile(r"O|[BIESLU]-\S+")
# In `label_key`'s spelling: what may mark a gap among words, and what surely does among numbers.
_NO_WORD = re.compile(r"n[/.]?a|nan|null|[-?]")
_NO_NUMBER = re.compile(rf"{_NO_WORD.pattern}|none|-?inf|#[a-z/0]+[!?]?")
_LAST_PERIOD = re.compile(r"(?<=[^\W\d])[.。]$")
# What spreadsheets in the commoner languages, pandas and database dumps write for a gap.
_GAP = re.compile(r"#(N/A|N/D|N/B|NV|Н/Д|[¡¿]?[A-Z/0]+[!?])|<NA>|\\N")
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_HALVES_AND_QUARTERS = re.compile(r"-?\d+,(5|25|75)0*")
_LIST_THEM = "If these are the classes, list them in task.labels."

Spellings = Mapping[str, Counter[str]]  # For each class's key, how often it is spelled in each way.


def visible(text: str) -> str:
    """The text without invisible characters, and with each accent in one piece with its letter."""
    if not text.isascii():
        kept = "".join(character for character in text if unicodedata.category(character) != "Cf")
        text = unicodedata.normalize("NFC", kept)
    return " ".join(text.split())


def label_key(value: object) -> str:
    """What all spellings of one label have in common."""
    return _key(str(value))


@lru_cache(maxsize=4096)
def _key(spelling: str) -> str:
    text = visible(unicodedata.normalize("NFKC", spelling).replace("_", " ").casefold())
    integer = as_integer(text)
    if integer is not None:
        return str(integer)
    text = _LAST_PERIOD.sub("", text)
    return _TRUTH_VALUES.get(text) or re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text)


class Labels:
    """The classes of a task, in the order of the model's outputs."""

    def __init__(
        self,
        names: Sequence[str],
        aliases: Mapping[str, Sequence[str]] | None = None,
        *,
        is_open: bool = False,
    ) -> None:
        self.names, self._is_open = tuple(map(str, names)), is_open
        self._exact = frozenset(self.names)
        self._by_visible = {visible(name): name for name in reversed(self.names)}
        self._by_key = {
            label_key(alias): str(name) for name, spellings in (aliases or {}).items() for alias in spellings
        }
        self._by_key |= {label_key(name): name for name in reversed(self.names)}

    def find(self, value: object) -> str | None:
        """The name that `value` is a spelling of, or None."""
        if isinstance(value, str):
            if value in self._exact:
                return value
            if name := self._by_visible.get(visible(value)):
                return name
        return None if value is None else self._by_key.get(label_key(value))

    def unknown(self, value: object) -> str:
        """The name of a label that is none of these. Only an open set, such as that of `eval`, has any."""
        if _NO_NUMBER.fullmatch(key := label_key(value)) and not key.startswith("#"):
            raise BrokenRow(f"its label is missing (the cell holds {shown(value)})")
        if self._is_open and not _NO_WORD.fullmatch(key) and as_integer(key) != -1:
            return visible(str(value))
        known = shown_all(self.names)
        raise BrokenRow(f"the label {shown(value)} was not seen in training, where the labels are {known}")

    def __repr__(self) -> str:
        return f"Labels({list(self.names)})"


def share_in(cell: Any) -> float | None:
    """1 for a yes, 0 for a no, or the share of annotators who said yes. None for anything else."""
    key = label_key(cell)
    share = _ANSWERS.get(key, as_number(key))
    return share if share is not None and 0 <= share <= 1 else None


def is_yes(cell: Any, label: str) -> bool:
    if is_blank(cell):
        return False
    if (share := share_in(cell)) is None:
        raise BrokenRow(f"{label!r} should be 0 or 1, but is {shown(cell)}")
    return share >= 0.5


def listed_labels(cell: Any) -> Any:
    """The list in a cell that has its labels as one, or as a yes or no for each; else the cell itself."""
    value = unwrapped_labels(parse_nested(cell))
    return [name for name, one in value.items() if is_yes(one, name)] if isinstance(value, dict) else value


def single_label(cell: Any, column: str, text: str) -> str:
    """Annotation tools write even one label as a list. `text` is what the cell labels."""
    if isinstance(value := listed_labels(cell), list):
        if len(value) > 1 or any(isinstance(it, list | dict) for it in value):
            raise BrokenRow(
                f"{column!r} is a list, {shown(value)}, and not one class: {_task_for(value, text)}"
            )
        cell = value[0] if value else None
    label = as_text(cell, column).strip()
    if not label or _GAP.fullmatch(label):
        holds = f": the cell holds {shown(label)}" if label else ""
        raise BrokenRow(f"its label ({column!r}) is missing{holds}")
    return label


def _task_for(labels: list[Any], text: str) -> str:
    are_tags = all(isinstance(it, list | dict) or _TAG.fullmatch(str(it)) for it in labels)
    if are_tags or len(set(map(str, labels))) < len(labels) == len(text.split()):
        return "tags for the words of a text need task=tag"
    return "several labels for a text need task=multilabel"


def class_in(cell: Any, column: str, text: str, labels: Labels, *, required: bool) -> str | None:
    if not isinstance(cell, list | dict) and (name := labels.find(as_text(cell, column))) is not None:
        return name
    if not required and (cell == [] or _GAP.fullmatch(str(cell).strip())):
        return None
    value = single_label(cell, column, text)
    if (name := labels.find(value)) is not None:
        return name
    if not required and (_NO_NUMBER.fullmatch(label_key(value)) or as_integer(value) == -1):
        return None
    return labels.unknown(value)


def score_in(cell: Any, column: str, decimal_mark: str) -> float:
    value = as_text(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell, column).strip()
    score = as_number(value)
    if score is None:
        raise BrokenRow(f"the score {shown(value)} is not a finite number")
    unclear = _THOUSANDS_OR_DECIMALS.fullmatch(value)
    if unclear and unclear[1] != decimal_mark and isinstance(cell, str):
        mark, decimal = "comma" if unclear[1] == "," else "point", value.replace(unclear[1], decimal_mark)
        raise BrokenRow(
            f"the {mark} in {shown(value)} may mark decimals or thousands, so it is {score} or "
            f"{score * 1e3:.0f} (write {decimal} or {score * 1e3:.0f})"
        )
    return score


def inspect_scores(cells: Iterable[Any]) -> tuple[bool, str]:
    """Whether every score is the Hub's placeholder -1, and the first mark that can only be a decimal one."""
    hidden = True
    for cell in cells:
        text = str(cell).strip()
        if (score := as_number(text)) is None:
            continue
        hidden = hidden and score == -1
        if "," in text and not _THOUSANDS_OR_DECIMALS.fullmatch(text):
            return False, ","
        if "." in text and not hidden and not _THOUSANDS_OR_DECIMALS.fullmatch(text):
            break
    return hidden, "."


class LabelCounts:
    """The labels seen so far."""

    def __init__(self) -> None:
        self._spellings: dict[str, Counter[str]] = {}
        self._first_places: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._spellings)

    def add(self, spelling: str, where: str, count: int = 1) -> None:
        self._spellings.setdefault(label_key(spelling), Counter())[spelling] += count
        self._first_places.setdefault(spelling, where)

    def classes(self, reader: SplitReader, *, may_combine: bool = False) -> Labels:
        """Sorted, and without what marks a missing label."""
        if not may_combine:
            _refuse_combinations(self._first_places)
        numbers = [key for key in self._spellings if not _NO_NUMBER.fullmatch(key)]
        if len(numbers) > 1 and _are_numbers(numbers):
            self._spellings = {key: self._spellings[key] for key in numbers}
        are_signs = not all(any(map(str.isalnum, key)) for key in numbers)  # Such as + and -.
        for key in list(filter(_NO_WORD.fullmatch, self._spellings)):
            if len(key) > 1 or not are_signs:
                name = _commonest(self._spellings.pop(key))
                doubt = f"{shown(name)} may mark a missing label (if it is a class, list all in task.labels)"
                reader.aside().report(self._first_places[name], BrokenRow(doubt))
        _check_count(self._spellings, reader.source.description)
        return Labels(self.names(reader))

    def names(self, reader: SplitReader) -> list[str]:
        """Sorted, and each under its commonest spelling."""
        spellings, numeric = self._spellings, _are_numbers(self._spellings)
        order = sorted(spellings, key=lambda key: (as_number(key) if numeric else 0, key))
        variants = (sorted(set(map(visible, spellings[key]))) for key in order)
        if merged := [" and ".join(map(shown, names)) for names in variants if len(names) > 1]:
            reader.warn(
                "merged labels",
                f"In {reader.source.description}, these spellings are read as one label each: "
                f"{'; '.join(merged[:10])}{'; ...' * (len(merged) > 10)}. "
                "To keep them apart, list all labels in task.labels.",
            )
        return [_commonest(spellings[key]) for key in order]


def split_combinations(cells: Collection[str]) -> dict[str, list[str]]:
    """Each cell's labels. The strongest mark that occurs separates, and weaker ones where parts recur."""
    if _joined_by_hashes(cells):
        return {cell: split_at_hashes(cell, cells.__contains__) for cell in cells}
    parts, is_split = {cell: [cell] for cell in cells}, False
    for mark in ("|", ";", ",", "\n", " "):
        names = {name for split in parts.values() for name in split}
        recur = _joined_by_spaces(names) if mark == " " else not is_split or _joined_by_marks(names)
        if recur and any(mark in name for name in names):
            is_split = True
            for cell, split in parts.items():
                parts[cell] = [part.strip() for name in split for part in name.split(mark) if part.strip()]
    return parts


def _commonest(counts: Counter[str]) -> str:
    return max(
        sorted(counts), key=lambda spelling: (spelling == visible(spelling), counts[spelling], -len(spelling))
    )


def _are_numbers(keys: Iterable[str]) -> bool:
    return all(as_number(key) is not None for key in keys)


def _refuse_combinations(first_places: Mapping[str, str]) -> None:
    """A cell such as "0,2" is no class of its own."""
    labels = first_places.keys()
    tags = [
        it
        for it in labels
        if len(words := it.replace(",", " ").split()) > 1 and all(map(_TAG.fullmatch, words))
    ]
    if lists := tags or _joined_by_marks(labels) or _joined_by_hashes(labels) or _joined_by_spaces(labels):
        need = "Tags for words need task=tag." if tags else "Several labels for a text need task=multilabel."
        raise UserError(
            f"{first_places[lists[0]]}: {shown(lists[0])} looks like a list of labels. {need} {_LIST_THEM}"
        )


def _joined_by_marks(labels: Collection[str]) -> list[str]:
    """Those whose parts recur, unless most are names such as "Arts, crafts" or all are ratings, as 2,5."""
    parts = {label: _SEPARATOR.split(label) for label in labels}
    uses = Counter(part for split in parts.values() for part in set(split))
    compound = [label for label in labels if len(parts[label]) > 1]
    joined = [label for label in compound if all(uses[part] > 1 for part in parts[label])]
    any_stands_alone = any(part in labels for label in joined for part in parts[label])
    are_ratings = all(map(_HALVES_AND_QUARTERS.fullmatch, compound))
    return joined if any_stands_alone and 2 * len(joined) >= len(compound) and not are_ratings else []


def _joined_by_hashes(labels: Collection[str]) -> list[str]:
    """In names such as FOOD#PRICE, no part stands alone, and each keeps to its side."""
    splits = {label: split_at_hashes(label, labels.__contains__) for label in labels}
    joined = {label: parts for label, parts in splits.items() if len(parts) > 1}
    firsts = {parts[0] for parts in joined.values()}
    later = {part for parts in joined.values() for part in parts[1:]}
    are_labels = firsts & later or any(part in labels for part in firsts | later)
    return list(joined) if are_labels and not any("|" in label or ";" in label for label in labels) else []


def _joined_by_spaces(labels: Collection[str]) -> list[str]:
    """It takes more than one "science fiction" beside "science" and "fiction"."""
    compound = [label for label in labels if " " in label]
    joined = [label for label in compound if all(word in labels for word in label.split())]
    return joined if len(joined) > max(1, len(compound) / 2) else []


def _check_count(spellings: Spellings, description: str) -> None:
    classes = len(spellings)
    rows = sum(counts.total() for counts in spellings.values())
    examples = ", ".join(shown(next(iter(counts))) for counts in list(spellings.values())[:3])
    if classes == 0:
        raise UserError(f"No row of {description} has a label. Name their column with data.label=NAME.")
    if classes == 1:
        raise UserError(
            f"Every row of {description} has the label {examples}, and a classifier needs two classes. "
            "If another column holds the labels, name it with data.label=NAME."
        )
    numeric = _are_numbers(spellings)
    fractions = numeric and any(as_integer(key) is None for key in spellings)
    if classes > MAX_CLASSES or (classes > 10 and (fractions or classes > 0.9 * rows)):
        advice = "For scores use task=regress; otherwise name" if numeric else "Name"
        raise UserError(
            f"The labels of {description} look like {'scores' if fractions else 'ids or free text'}, not "
            f"classes: {classes:,} different values in {rows:,} rows, such as {examples}. "
            f"{advice} the column that holds the classes with data.label=NAME."
            + (f" {_LIST_THEM}" if classes <= MAX_CLASSES else "")
        )
