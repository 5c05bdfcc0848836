"""Finding a column by its name or its usual names, and joining several into one text."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from bertlab.data.rows import BrokenRow, Row, as_text, shown_all
from bertlab.errors import UserError

Given = str | Sequence[str] | None
_KEYS_WITH_LISTS = ("data.text", "data.text_pair", "data.label")

ID_NAMES = ("id", "idx", "index")


@dataclass(frozen=True)
class Columns:
    """Column names from the config. None means the usual names.

    One name must be there. A list holds alternatives, which are tried before the usual names.
    In `data.*` a list means something else, and `named` translates.
    """

    text: Given = None
    text_pair: Given = None
    label: Given = None
    text_parts: tuple[str, ...] = ()  # Columns that are joined. `text` is then the name of the result.
    text_pair_parts: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()  # One column for each label, where an example may have several.
    id: str | None = None

    def __post_init__(self) -> None:
        for key, parts in self.parts().items():
            object.__setattr__(self, key, joined_name(parts))

    def named(
        self, *, text: Given = None, text_pair: Given = None, label: Given = None, id: str | None = None
    ) -> Self:
        """With the names that `data.*` gives. There a list is a text's parts, or a column for each label.

        An empty `id` sets aside the one that a model remembers.
        """
        changes: dict[str, Any] = {"id": self.id if id is None else id or None}
        for key, several, given in (
            ("text", "text_parts", text),
            ("text_pair", "text_pair_parts", text_pair),
            ("label", "label_columns", label),
        ):
            if isinstance(given, str):
                changes |= {key: given, several: ()} if given else {}
            elif given:
                changes |= {key: None, several: tuple(given)}
        return replace(self, **changes)

    def parts(self) -> dict[str, tuple[str, ...]]:
        """For `text` and `text_pair`, as far as they have parts."""
        both = {"text": self.text_parts, "text_pair": self.text_pair_parts}
        return {key: parts for key, parts in both.items() if parts}

    def given(self) -> list[str]:
        return [name for given in asdict(self).values() for name in candidates(given, ())]

    def as_node(self) -> dict[str, Any]:
        """For a stored config, without the optional fields that are unset."""
        fields = {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }
        return {key: value for key, value in fields.items() if value or key in ("text", "text_pair", "label")}


def joined_name(parts: Sequence[str]) -> str:
    return " + ".join(parts)


def candidates(given: Given, usual: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else [*(given or ()), *usual]


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """A name without case, spacing and punctuation: "Sentence 1" and "sentence_1" are one column."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass(frozen=True)
class Header:
    """The column names of one file."""

    path: Path
    names: Sequence[str]
    is_plain_text: bool = False  # The file has no columns of its own, so names from the config do not apply.

    def find(self, usual: Iterable[str], given: Given = None) -> str | None:
        """The file's own spelling of the first candidate that it has."""
        for candidate in candidates(given, usual):
            matches = [name for name in self.names if name == candidate] or [
                name for name in self.names if plain(name) == plain(candidate)
            ]
            if len(matches) > 1:
                raise UserError(f"{self.path} has {len(matches)} columns named {candidate!r}. Rename one.")
            if matches:
                return matches[0]
        return None

    def numbered(self, name: str) -> list[str]:
        """The columns such as label, label2 and label_3."""
        stem = plain(name).rstrip("0123456789")
        return [own for own in self.names if plain(own).rstrip("0123456789") == stem]

    def ambiguous(self, names: Sequence[str], *, holds: str, key: str) -> UserError:
        return UserError(
            f"{self.path} has {len(names)} columns that could be the {holds}: {shown_all(names)}. "
            f"Choose one with {key}=NAME."
        )

    def require(self, usual: Sequence[str], given: Given, *, holds: str, key: str) -> str:
        found = self.find(usual, given)
        if found is not None:
            return found
        expected = ", ".join(map(repr, list(dict.fromkeys(candidates(given, usual)))[:4]))
        if isinstance(given, str) and "," in given and key in _KEYS_WITH_LISTS:
            raise UserError(f"{self.path} has no column {given!r}. For several, write '{key}=[{given}]'.")
        raise UserError(
            f"{self.path} has no column for the {holds} (looked for {expected}). Its columns are {self}. "
            f"Name the right one with {key}=NAME. If the file has no header line, name all its columns with "
            "data.columns=[NAME,...]."
        )

    def __str__(self) -> str:
        return shown_all(self.names, 30)


Table = tuple[Header, Iterator[Row]]


def joined(cells: Mapping[str, Any], parts: Sequence[str]) -> str:
    """Each part that is not empty, on a line of its own."""
    return "\n".join(filter(None, (as_text(cells.get(part), part).strip() for part in parts)))


def with_joined_texts(header: Header, rows: Iterator[Row], columns: Columns) -> Table:
    """The table with one more column for each text that has parts, so that no reader has to know of them."""
    texts = {
        joined_name(parts): [header.require((), part, holds="text", key=f"data.{key}") for part in parts]
        for key, parts in columns.parts().items()
        if not header.is_plain_text
    }
    if not texts:
        return header, rows
    names = [*header.names, *(name for name in texts if name not in header.names)]
    return replace(header, names=names), _extended(rows, texts)


def _extended(rows: Iterable[Row], texts: Mapping[str, Sequence[str]]) -> Iterator[Row]:
    for row in rows:
        try:
            added = {name: joined(row.cells, parts) for name, parts in texts.items()}
        except BrokenRow as problem:
            yield replace(row, problem=str(problem))
        else:
            yield replace(row, cells={**row.cells, **added})
