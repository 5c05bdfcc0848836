"""Texts and pairs of texts, with a class or a score."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from bertlab.data.columns import Header, plain
from bertlab.data.labels import (
    MAX_CLASSES,
    LabelCounts,
    Labels,
    class_in,
    inspect_scores,
    score_in,
    single_label,
)
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_integer, as_number
from bertlab.errors import UserError

TEXT_NAMES = (
    *("text", "sentence", "review", "review_text", "content", "comment", "comment_text", "tweet"),
    *("message", "sms", "body", "document", "utterance", "input", "question", "query"),
)
PAIR_NAMES = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("#1 String", "#2 String"),
    ("question", "sentence"),
    ("question", "passage"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
)
_CLASS_NAMES = (
    "gold_label",
    "class",
    "category",
    "sentiment",
    "intent",
    "cats",
    "is_duplicate",
    "quality",
    "answer",
)
_SCORE_NAMES = ("score", "similarity", "similarity_score", "relatedness_score", "rating", "stars")
_FOR_CLASSES = ("label", "labels", "target", *_CLASS_NAMES, *_SCORE_NAMES, "y")
_FOR_SCORES = ("label", "labels", "target", *_SCORE_NAMES, "value", "y")
LAYOUT = Layout(
    (*TEXT_NAMES, *chain(*PAIR_NAMES), *_FOR_CLASSES, *_FOR_SCORES),
    annotation="labels",
    takes_labelled_text=True,
)
_TAG_NAMES = ("ner_tags", "tags", "pos_tags", "labels")
_AS_A_FLOAT = re.compile(r"[.,]0+$|[eE]\+")  # The class 1.0 is named 1, and 01 keeps its name.


@dataclass(frozen=True, slots=True)
class TextExample:
    """One text or a pair, to classify or to score."""

    id: str | int
    text: str
    text_pair: str | None
    # A class as `Labels.names` spells it, a list of those, a score, or None if unlabelled.
    label: str | list[str] | float | None
    where: str  # For messages, such as "train.csv, line 7".


@dataclass(frozen=True)
class Survey:
    labels: Labels
    pairs: bool


def text_layout(pairs: bool) -> Layout:
    """A table, or unlabelled lines of one text or two."""
    return replace(LAYOUT, plain_columns=("text", "text_pair") if pairs else ("text",))


def survey(reader: SplitReader, earlier: Sequence[str] = ()) -> Survey:
    """The classes of a train split and the `earlier` ones, sorted, and whether its examples are pairs."""
    pairs = has_pairs(reader)

    def parser_for(header: Header) -> Parser[tuple[str, str]]:
        texts = text_columns(header, reader, pairs)
        column = reader.choose_column(header, _FOR_CLASSES, "label", LAYOUT, _may_be_classes)

        def parse(row: Row, _: str | int) -> tuple[str, str]:
            label = single_label(row.value(column), column, texts_in(row, texts, reader)[0])
            number = as_integer(label) if _AS_A_FLOAT.search(label) else None
            return label if number is None else str(number), row.where

        return parse

    counts = LabelCounts()
    for name in earlier:
        counts.add(name, "the starting model")
    for spelling, where in reader.aside().parse(LAYOUT, parser_for):
        counts.add(spelling, where)
        if len(counts) > MAX_CLASSES:
            break
    return Survey(counts.classes(reader), pairs)


def has_pairs(reader: SplitReader) -> bool:
    """Whether the data has a second text, going by its columns."""
    if reader.columns.text or reader.columns.text_pair:
        return bool(reader.columns.text_pair)
    return _usual_pair(reader.first_header(LAYOUT)) is not None


def has_scored_pairs(reader: SplitReader) -> bool:
    """Whether the data has two texts of one kind, rather than a query and its passages."""
    columns = reader.columns
    if columns.text or columns.text_pair:
        return bool(columns.text and columns.text_pair and columns.label)
    header = reader.first_header(text_layout(pairs=False))
    alike = (pair for pair in PAIR_NAMES if pair[0] not in ("question", "query"))
    return any(all(header.find([name]) for name in pair) for pair in alike)


def are_lone_texts(reader: SplitReader) -> bool:
    return len(reader.first_header(text_layout(pairs=False)).names) == 1


def read_texts(reader: SplitReader, labels: Labels | None, *, pairs: bool) -> Iterator[TextExample]:
    """The examples of a split. Without `labels`, a label is a score."""
    usual = _FOR_SCORES if labels is None else _FOR_CLASSES
    is_of_its_kind = _may_be_scores if labels is None else _may_be_classes

    def parser_for(header: Header) -> Parser[TextExample]:
        texts = text_columns(header, reader, pairs)

        def has_the_labels(cells: list[Any]) -> bool:
            return labels is None or any(map(labels.find, cells))

        column = reader.label_column(header, usual) and reader.choose_column(
            header, usual, "label", LAYOUT, is_of_its_kind, has_the_labels
        )
        decimal_mark = "."
        if column is not None and labels is None:
            rows = reader.table(header.path, LAYOUT)[1]
            hidden, decimal_mark = inspect_scores(row.value(column) for row in rows)
            column = None if hidden and not reader.labelled else column

        def label_of(row: Row, text: str) -> str | float | None:
            value = row.value(column)
            if column is None or value is None or row.is_rejected:
                if reader.labelled:
                    raise BrokenRow(f"its label ({column!r}) is missing")
                return None
            if labels is None:
                return score_in(value, column, decimal_mark)
            return class_in(value, column, text, labels, required=bool(reader.labelled))

        def parse(row: Row, example_id: str | int) -> TextExample:
            text, *second = texts_in(row, texts, reader)
            return TextExample(example_id, text, second[0] if pairs else None, label_of(row, text), row.where)

        return parse

    return reader.parse(text_layout(pairs), parser_for)


def read_inputs(reader: SplitReader) -> Iterator[TextExample]:
    """Unlabelled texts. Each has a second text if its file has a column for one and the cell is filled."""
    columns = reader.columns

    def parser_for(header: Header) -> Parser[TextExample]:
        if header.is_plain_text or columns.text_pair or (not columns.text and _usual_pair(header)):
            first, *second = text_columns(header, reader, pairs=True)
        else:
            first = reader.choose_column(header, ("text_a", *TEXT_NAMES), "text", LAYOUT, _may_be_texts)
            second = []

        def parse(row: Row, example_id: str | int) -> TextExample:
            pair = row.text(second[0]).strip() if second and row.value(second[0]) is not None else None
            return TextExample(example_id, row.text(first).strip(), pair, None, row.where)

        return parse

    return reader.parse(text_layout(bool(columns.text_pair)), parser_for)


def text_columns(header: Header, reader: SplitReader, pairs: bool) -> tuple[str, ...]:
    columns = reader.columns
    if header.is_plain_text:
        return tuple(header.names)
    if not (columns.text or header.find(TEXT_NAMES)) and header.find(["tokens"]) and header.find(_TAG_NAMES):
        raise UserError(f"{header.path} has tokens and their tags, which need task=tag.")
    if not pairs:
        return (reader.choose_column(header, TEXT_NAMES, "text", LAYOUT, _may_be_texts),)
    usual = _usual_pair(header) or ()
    firsts = [*usual[:1], *(first for first, _ in PAIR_NAMES), *TEXT_NAMES]
    first = header.require(firsts, columns.text, holds="first text", key="data.text")
    partners = [second for name, second in PAIR_NAMES if plain(name) == plain(first)] or ["text_pair"]
    second = header.require(partners, columns.text_pair, holds="second text", key="data.text_pair")
    if first == second:
        raise UserError(f"{header.path}: both texts would be {first!r}. Set data.text and data.text_pair.")
    return first, second


def texts_in(row: Row, columns: tuple[str, ...], reader: SplitReader) -> list[str]:
    texts = [row.text(column).strip() for column in columns]
    # Without half of its pair a benchmark's row still counts, so that scores cover the published set.
    if reader.labelled and not (any(texts) if reader.source.is_benchmark else all(texts)):
        raise BrokenRow(f"its text ({columns[texts.index('')]!r}) is empty")
    return texts


def _may_be_texts(cells: list[Any]) -> bool:
    """Rather than ids, numbers or keywords."""
    return any(" " in text or not text.isascii() for text in map(str, cells))


def _may_be_classes(cells: list[Any]) -> bool:
    """Rather than fractions or sentences, if hardly any value recurs."""
    values = set(map(str, cells))
    odd = sum(bool((as_number(value) or 0) % 1) or len(value.split()) > 3 for value in values)
    return 2 * odd <= len(cells)


def _may_be_scores(cells: list[Any]) -> bool:
    return any(as_number(str(cell)) is not None for cell in cells)


def _usual_pair(header: Header) -> tuple[str, str] | None:
    for names in PAIR_NAMES:
        first, second = (header.find([name]) for name in names)
        if first is not None and second is not None:
            return first, second
    return None
