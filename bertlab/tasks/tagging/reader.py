"""Texts with their entities: as CoNLL columns, a tag for each word, or spans of characters."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from bertlab.data.columns import Header
from bertlab.data.formats.annotations import is_annotated, listed_spans
from bertlab.data.labels import LabelCounts, Labels, visible
from bertlab.data.reader import Layout, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_integer, as_text, parse_nested, shown, shown_all
from bertlab.data.texts import TEXT_NAMES
from bertlab.data.tokenizer import is_unspaced
from bertlab.errors import UserError
from bertlab.tasks.tagging.conll import COLUMN_NAMES, TAGS, WORDS, as_sentences, read_conll
from bertlab.tasks.tagging.spans import read_spans
from bertlab.tasks.tagging.tags import OUTSIDE, Entity, entities_in, is_prefixed, parse_tag, prefixed

MAX_TYPES = 1000

_WORD_NAMES = (WORDS, "words")
_LABEL_NAMES = (TAGS, "entities", "spans", "ner", "labels", "label", "tags", "annotations", "word_labels")
_NO_LABEL = -1  # The Hub's, in a test split.
_LAYOUT = Layout(
    (*COLUMN_NAMES, *TEXT_NAMES, *_LABEL_NAMES),
    regroup=as_sentences,
    annotation="spans",
    plain_columns=("text",),
    list_columns=("text", "entities"),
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
    types = LabelCounts()
    for example in read_entities(reader.aside(), None, ()):
        for entity in example.entities or ():
            types.add(entity.type, example.where)
            if len(types) > MAX_TYPES:
                raise UserError(
                    f"{example.where}: more than {MAX_TYPES:,} types of entity, such as "
                    f"{shown(entity.type)}. Name the column that holds the tags with data.label=NAME."
                )
    if not types:
        raise UserError(f"{reader.source.description} has no entity. Name its tags with data.label=NAME.")
    return set(types.names(reader))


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
        self._reader, self._numbering = reader, prefixed(numbering)
        self._types = None if types is None else Labels(list(types))
        given = reader.columns
        self._words = None if given.text or header.is_plain_text else header.find(_WORD_NAMES)
        self._text = "text" if header.is_plain_text else header.find(TEXT_NAMES, given.text) or self._words
        if self._text is None:
            header.require(("text", *_WORD_NAMES), given.text, holds="text", key="data.text")
        self._label = reader.label_column(header, _LABEL_NAMES, "tags or entities")
        if self._label and not given.label and len(rivals := header.numbered(self._label)) > 1:
            raise header.ambiguous(rivals, holds="tags", key="data.label")
        self._first_tag: tuple[str, str] | None = None  # With its word.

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
            spans = read_spans(items, text, is_from_cell=isinstance(row.value(self._label), str))
            entities = [span._replace(type=self._type(span.type)) for span in spans]
        if self._reader.labelled and (entities is None or not text.strip()):
            raise BrokenRow(
                f"its tags ({self._label!r}) are missing" if text.strip() else "its text is empty"
            )
        return TagExample(example_id, text, edges, entities, row.where)

    def _text_in(self, row: Row, column: str) -> tuple[str, Edges | None]:
        cell = row.cells.get(column)
        words = parse_nested(cell)
        # A text may well look like a list, such as "[1]", unless its column is one of words.
        if isinstance(words, list) and (words is cell or column == self._words or _are_texts(words)):
            return text_of_words([as_text(word, column) for word in words])
        return row.text(column), None

    def _items(self, row: Row) -> list[Any] | None:
        """The row's tags or spans; None if nobody has labelled it."""
        cell = row.value(self._label)
        if self._label is None or row.is_rejected:
            return None
        if cell is None:
            return [] if is_annotated(row) else None
        items = listed_spans(parse_nested(cell))
        if isinstance(items, str) and not items.lstrip().startswith(("[", "{")):
            return re.split(r"[\s,;|]+", items.strip())
        if not isinstance(items, list):
            raise BrokenRow(f"{self._label!r} should be a list of tags or entities, but is {shown(cell)}")
        is_hidden = items and all(item is None or item == _NO_LABEL for item in items)
        return None if is_hidden else items

    def _from_tags(self, items: Sequence[Any], text: str, edges: Edges) -> list[Entity]:
        if len(items) != len(edges):
            raise BrokenRow(f"it has {len(edges)} words and {len(items)} tags")
        words = [text[slice(*edge)] for edge in edges]
        tags = list(map(self._tag, items, words))
        if not (self._types and all(tag == OUTSIDE or tag in self._types.names for tag in tags)):
            tags = prefixed(tags)
        tags = [
            tag if tag == OUTSIDE else self._checked(tag, word) for tag, word in zip(tags, words, strict=True)
        ]
        return [Entity(name, edges[first][0], edges[end - 1][1]) for name, first, end in entities_in(tags)]

    def _tag(self, item: Any, word: str) -> str:
        tag = "" if item is None else _clean(str(item))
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
        return tag

    def _checked(self, tag: str, word: str) -> str:
        """Among tags such as B-PER, one without a prefix is a slip of the pen and not a new type."""
        if self._first_tag is None:
            self._first_tag = tag, word
            if not is_prefixed(tag):
                self._reader.inform(
                    "bare tags",
                    f"Tags such as {shown(tag)} have no B- or I-, so neighbours of a type are one entity.",
                )
        first, its_word = self._first_tag
        if is_prefixed(tag) != is_prefixed(first):
            raise BrokenRow(
                f"the tag of {shown(word)} is {shown(tag)} and that of {shown(its_word)} is {shown(first)}, "
                "but all or none must have a prefix such as B-"
            )
        prefix, name = parse_tag(tag)
        return f"{prefix}-{self._type(name)}"

    def _type(self, spelling: str) -> str:
        """Types are labels like any other, so per and PER are one."""
        if self._types is None:
            return visible(spelling)
        if (name := self._types.find(spelling)) is None:
            known = shown_all(self._types.names)
            raise BrokenRow(f"the model has no tag for {shown(spelling)}. Its types are {known}")
        return name


@lru_cache(maxsize=4096)
def _clean(tag: str) -> str:
    """With its O, B- or I- in the usual spelling."""
    tag = visible(tag)
    start = unicodedata.normalize("NFKC", tag[:2]).upper()
    if start.rstrip(".") == OUTSIDE and len(tag) <= 2:
        return OUTSIDE
    return start + tag[2:] if start in ("B-", "I-") else tag


def _are_texts(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, str) for item in items)


def _edges_for(text: str, count: int) -> Edges:
    """The words between spaces or, in Chinese and its like, the characters if they match the tags."""
    words = [found.span() for found in re.finditer(r"\S+", text)]
    if len(words) != count and is_unspaced(text):
        return [found.span() for found in re.finditer("(?s)." if len(text) == count else r"\S", text)]
    return words
