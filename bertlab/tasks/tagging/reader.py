"""Texts with their entities: as CoNLL columns, a tag for each word, or spans of characters."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bertlab.data.columns import Header
from bertlab.data.reader import Layout, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_integer, as_text, parse_nested, shown, shown_all
from bertlab.data.texts import TEXT_NAMES
from bertlab.data.tokenizer import is_unspaced
from bertlab.errors import UserError
from bertlab.tasks.tagging.annotations import label_studio_spans, read_spans, with_label_studio_data
from bertlab.tasks.tagging.conll import COLUMN_NAMES, TAGS, WORDS, as_sentences, read_conll
from bertlab.tasks.tagging.tags import OUTSIDE, Entity, entities_in, is_prefixed

MAX_TYPES = 1000

_WORD_NAMES = (WORDS, "words")
_LABEL_NAMES = (TAGS, "entities", "spans", "ner", "labels", "label", "tags", "annotations", "word_labels")
_NO_LABEL = -1  # The Hub's, in a test split.
_LAYOUT = Layout(
    (*COLUMN_NAMES, *TEXT_NAMES, *_LABEL_NAMES),
    flatten=with_label_studio_data,
    regroup=as_sentences,
    plain_columns=("text",),
    list_columns=("text", "entities"),  # spaCy's pairs.
    own_format=read_conll,
)

Edges = list[tuple[int, int]]  # Where each word starts and ends in a text.


@dataclass(frozen=True, slots=True)
class TagExample:
    """A text with its entities. All offsets count its characters."""

    id: str | int
    text: str
    words: list[tuple[int, int]] | None  # Where each starts and ends, if the data is split into words.
    entities: list[Entity] | None  # In order, or None if unlabelled.
    where: str


def survey_types(reader: SplitReader) -> set[str]:
    """The types of entity in a train split."""
    types: set[str] = set()
    for example in read_entities(reader.aside(), None, ()):
        types.update(entity.type for entity in example.entities or ())
        if len(types) > MAX_TYPES:
            raise UserError(
                f"{example.where}: more than {MAX_TYPES:,} types of entity, such as {shown(min(types))}. "
                "Name the column that holds the tags with data.label=NAME."
            )
    if not types:
        raise UserError(f"{reader.source.description} has no entity. Name its tags with data.label=NAME.")
    return types


def read_entities(
    reader: SplitReader, types: Collection[str] | None, numbering: Sequence[str]
) -> Iterator[TagExample]:
    """`types` are those allowed, if known. `numbering` has the tag for each number that stands for one."""
    return reader.parse(_LAYOUT, lambda header: _Parser(header, reader, types, numbering).parse)


def text_of_words(words: Sequence[str]) -> tuple[str, Edges]:
    """Words as the text that they might have come from, so that a model trains on what it will be given."""
    is_dense = is_unspaced(" ".join(words))
    parts: list[str] = []
    edges: Edges = []
    for before, word in zip(["", *words], words, strict=False):
        are_adjacent = is_dense and (len(before) == len(word) == 1 or is_unspaced(before[-1:] + word[:1]))
        gap = "" if are_adjacent or not edges else " "
        start = (edges[-1][1] if edges else 0) + len(gap)
        parts.append(gap + word)
        edges.append((start, start + len(word)))
    return "".join(parts), edges


class _Parser:
    """For the rows of one file."""

    def __init__(
        self, header: Header, reader: SplitReader, types: Collection[str] | None, numbering: Sequence[str]
    ) -> None:
        self._reader, self._types, self._numbering = reader, types, numbering
        given = reader.columns
        self._words = None if given.text or header.is_plain_text else header.find(_WORD_NAMES)
        self._text = "text" if header.is_plain_text else header.find(TEXT_NAMES, given.text) or self._words
        if self._text is None:
            header.require(("text", *_WORD_NAMES), given.text, holds="text", key="data.text")
        self._label = reader.label_column(header, _LABEL_NAMES, "tags or entities")
        self._has_prefixes: bool | None = None

    def parse(self, row: Row, example_id: str | int) -> TagExample:
        items = self._items(row)
        are_tags = bool(items) and not any(isinstance(item, list | tuple | dict) for item in items or ())
        column = self._words if are_tags and self._words else self._text
        assert column is not None
        text, edges = self._text_in(row, column)
        entities = None
        if items and are_tags:
            edges = edges or _edges_for(text, len(items))
            entities = self._from_tags(items, text, edges)
        elif items is not None:
            if edges:
                raise BrokenRow(
                    f"its {len(edges)} words need a tag each, and {self._label!r} is {shown(items)}"
                )
            entities = read_spans(items, text, is_from_cell=isinstance(row.value(self._label), str))
        if self._reader.labelled and (entities is None or not text.strip()):
            raise BrokenRow(
                f"its tags ({self._label!r}) are missing" if text.strip() else "its text is empty"
            )
        for entity in entities or ():
            if self._types is not None and entity.type not in self._types:
                known = shown_all(list(self._types))
                raise BrokenRow(f"the model has no tag for {shown(entity.type)}. Its types are {known}")
        return TagExample(example_id, text, edges, entities, row.where)

    def _text_in(self, row: Row, column: str) -> tuple[str, Edges | None]:
        cell = row.cells.get(column)
        words = parse_nested(cell) if isinstance(cell, str) else cell
        # A text may well look like a list, such as "[1]", unless its column is one of words.
        if isinstance(words, list) and (words is cell or column == self._words or _are_texts(words)):
            return text_of_words([as_text(word, column) for word in words])
        return row.text(column), None

    def _items(self, row: Row) -> list[Any] | None:
        """The row's tags or spans; None if nobody has labelled it."""
        cell = row.value(self._label)
        if "_task_hash" in row.cells and row.cells.get("answer") in ("reject", "ignore"):  # Prodigy's.
            return None
        if self._label is None or cell is None:  # Label Studio's short forms leave out an empty list.
            return [] if self._label and row.value("annotation_id") is not None else None
        items = parse_nested(cell) if isinstance(cell, str) else cell
        items = items.get("entities", items) if isinstance(items, dict) else items
        if isinstance(items, str) and not items.lstrip().startswith(("[", "{")):
            return re.split(r"[\s,;|]+", items.strip())
        if not isinstance(items, list):
            raise BrokenRow(f"{self._label!r} should be a list of tags or entities, but is {shown(cell)}")
        if "data" in row.cells and self._label == "annotations":
            if len(items) > 1:
                advice = "the one marked as ground truth is read, or else the last"
                self._reader.remark("annotations", f"{row.where} has several annotations: {advice}.")
            return label_studio_spans(items)
        is_hidden = items and all(item is None or item == _NO_LABEL for item in items)
        return None if is_hidden else items

    def _from_tags(self, items: Sequence[Any], text: str, edges: Edges) -> list[Entity]:
        if len(items) != len(edges):
            raise BrokenRow(f"it has {len(edges)} words and {len(items)} tags")
        tags = [self._tag(item, text[slice(*edge)]) for item, edge in zip(items, edges, strict=True)]
        return [Entity(name, edges[first][0], edges[end - 1][1]) for name, first, end in entities_in(tags)]

    def _tag(self, item: Any, word: str) -> str:
        tag = "" if item is None else str(item).strip()
        if tag != OUTSIDE and (number := as_integer(tag)) is not None:
            if not self._numbering:
                raise BrokenRow(
                    f"the tag of {shown(word)} is a number, {number} (task.labels=[O,B-PER,...] says "
                    "what each number stands for)"
                )
            if not 0 <= number < len(self._numbering):
                raise BrokenRow(f"the tag of {shown(word)} is {number}, and task.labels has no such number")
            return self._numbering[number]
        if not tag:
            raise BrokenRow(f"the word {shown(word)} has no tag")
        if tag != OUTSIDE:
            self._check_scheme(tag, word)
        return tag

    def _check_scheme(self, tag: str, word: str) -> None:
        """Among tags such as B-PER, one without a prefix is a slip of the pen and not a new type."""
        if self._has_prefixes is None:
            self._has_prefixes = is_prefixed(tag)
            if not self._has_prefixes:
                self._reader.remark(
                    "bare tags",
                    f"Tags such as {shown(tag)} have no B- or I-, so neighbours of a type are one entity.",
                )
        if is_prefixed(tag) != self._has_prefixes:
            raise BrokenRow(
                f"the tag of {shown(word)} is {shown(tag)}, and the tags before it have "
                f"{'a' if self._has_prefixes else 'no'} prefix such as B-"
            )


def _are_texts(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, str) for item in items)


def _edges_for(text: str, count: int) -> Edges:
    """The words between spaces or, in Chinese and its like, the characters if they match the tags."""
    words = [found.span() for found in re.finditer(r"\S+", text)]
    if len(words) != count and is_unspaced(text):
        return [found.span() for found in re.finditer("(?s)." if len(text) == count else r"\S", text)]
    return words
