"""Texts and pairs of texts, with a class or a score."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

from bertlab.data.columns import Columns, Header, plain
from bertlab.data.examples import TextExample
from bertlab.data.labels import Labels, label_key
from bertlab.data.reading import Layout, Parser, Reading
from bertlab.data.rows import BrokenRow, Row, as_integer, as_number, as_text, shown
from bertlab.errors import UserError

MAX_CLASSES = 10_000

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
_CLASS_NAMES = ("gold_label", "class", "category", "sentiment", "intent", "is_duplicate", "quality", "answer")
_SCORE_NAMES = ("score", "similarity", "similarity_score", "relatedness_score", "rating", "stars")
_FOR_CLASSES = ("label", "labels", "target", *_CLASS_NAMES, *_SCORE_NAMES, "y")
_FOR_SCORES = ("label", "labels", "target", *_SCORE_NAMES, "value", "y")
_ALL_NAMES = (*TEXT_NAMES, *chain(*PAIR_NAMES), *_FOR_CLASSES, *_FOR_SCORES)
_NO_NUMBER = re.compile(r"n/?a|nan|null|none|-?inf|[-?]|#[a-z/0]+[!?]?")  # As `label_key` spells them.
_THOUSANDS_OR_DECIMALS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Survey:
    labels: Labels
    pairs: bool


def survey(reading: Reading) -> Survey:
    """The classes of a train split, sorted, and whether its examples are pairs."""
    pairs = has_pairs(reading)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)

    def parser_for(header: Header) -> Parser[str]:
        texts = _text_columns(header, reading.columns, pairs)
        column = header.require(_FOR_CLASSES, reading.columns.label, holds="label", key="data.label")

        def parse(row: Row, _: str | int) -> str:
            _texts(row, texts, reading)
            if (value := row.value(column)) is None:
                raise BrokenRow(f"its label ({column!r}) is missing")
            return re.sub(r"^(-?\d+)[.,]0+$", r"\1", as_text(value, column).strip())

        return parse

    for spelling in reading.aside().parse(Layout(_ALL_NAMES), parser_for):
        spellings[label_key(spelling)][spelling] += 1
        if len(spellings) > MAX_CLASSES:
            break
    real = {key: counts for key, counts in spellings.items() if not _NO_NUMBER.fullmatch(key)}
    if len(real) > 1 and all(as_number(key) is not None for key in real):
        spellings = real  # Among numbers, NA marks a gap. Among words it may well be a class.
    _check_classes(spellings, reading.source.description)
    numeric = all(as_number(key) is not None for key in spellings)
    order = sorted(spellings, key=lambda key: (as_number(key) if numeric else 0, key))
    return Survey(
        Labels([max(sorted(spellings[key]), key=spellings[key].__getitem__) for key in order]), pairs
    )


def _check_classes(spellings: dict[str, Counter[str]], description: str) -> None:
    classes = len(spellings)
    rows = sum(counts.total() for counts in spellings.values())
    examples = ", ".join(shown(next(iter(counts))) for counts in list(spellings.values())[:3])
    if classes == 1:
        raise UserError(
            f"Every row of {description} has the label {examples}, and a classifier needs two classes. "
            "If another column holds the labels, name it with data.label=NAME."
        )
    numeric = all(as_number(key) is not None for key in spellings)
    fractions = numeric and any(as_integer(key) is None for key in spellings)
    if classes > MAX_CLASSES or (classes > 10 and (fractions or classes > 0.9 * rows)):
        advice = "For scores use task=regress; otherwise name" if numeric else "Name"
        raise UserError(
            f"The labels of {description} look like {'scores' if fractions else 'ids or free text'}, not "
            f"classes: {classes:,} different values in {rows:,} rows, such as {examples}. "
            f"{advice} the column that holds the classes with data.label=NAME."
        )


def has_pairs(reading: Reading) -> bool:
    """Whether the data has a second text, going by its columns."""
    if reading.columns.text or reading.columns.text_pair:
        return bool(reading.columns.text_pair)
    header, _ = reading.table(reading.source.files[0], Layout(_ALL_NAMES))
    return _usual_pair(header) is not None


def read_texts(reading: Reading, labels: Labels | None, *, pairs: bool) -> Iterator[TextExample]:
    """The examples of a split. Without `labels`, a label is a score."""
    plain_columns = ("text", "text_pair") if pairs else ("text",)
    usual = _FOR_SCORES if labels is None else _FOR_CLASSES

    def parser_for(header: Header) -> Parser[TextExample]:
        texts = plain_columns if header.is_plain_text else _text_columns(header, reading.columns, pairs)
        column = None
        if reading.labelled:
            column = header.require(usual, reading.columns.label, holds="label", key="data.label")
        elif reading.labelled is None:
            column = header.find(usual, reading.columns.label)
        decimal_comma = False
        if column is not None and labels is None:
            hidden, decimal_comma = _inspect_scores(reading, header, column)
            column = None if hidden and not reading.labelled else column

        def label_of(row: Row) -> str | float | None:
            value = row.value(column)
            if column is None or value is None:
                if reading.labelled:
                    raise BrokenRow(f"its label ({column!r}) is missing")
                return None
            if labels is None:
                return _score(as_text(value, column), decimal_comma)
            return _class(as_text(value, column), labels, required=bool(reading.labelled))

        def parse(row: Row, example_id: str | int) -> TextExample:
            text, *second = _texts(row, texts, reading)
            return TextExample(example_id, text, second[0] if pairs else None, label_of(row), row.where)

        return parse

    return reading.parse(Layout(_ALL_NAMES, plain_columns=plain_columns), parser_for)


def read_inputs(reading: Reading) -> Iterator[TextExample]:
    """Unlabelled texts. Each has a second text if its file has a column for one and the cell is filled."""
    columns = reading.columns
    plain_columns = ("text", "text_pair") if columns.text_pair else ("text",)

    def parser_for(header: Header) -> Parser[TextExample]:
        if header.is_plain_text:
            first, *second = plain_columns
        elif columns.text_pair or (not columns.text and _usual_pair(header)):
            first, *second = _text_columns(header, columns, pairs=True)
        else:
            first = header.require(("text_a", *TEXT_NAMES), columns.text, holds="text", key="data.text")
            second = []

        def parse(row: Row, example_id: str | int) -> TextExample:
            pair = row.text(second[0]).strip() if second and row.value(second[0]) is not None else None
            return TextExample(example_id, row.text(first).strip(), pair, None, row.where)

        return parse

    return reading.parse(Layout(_ALL_NAMES, plain_columns=plain_columns), parser_for)


def _usual_pair(header: Header) -> tuple[str, str] | None:
    for names in PAIR_NAMES:
        first, second = (header.find([name]) for name in names)
        if first is not None and second is not None:
            return first, second
    return None


def _text_columns(header: Header, columns: Columns, pairs: bool) -> tuple[str, ...]:
    if not pairs:
        return (header.require(TEXT_NAMES, columns.text, holds="text", key="data.text"),)
    usual = _usual_pair(header) or ()
    firsts = [*usual[:1], *(first for first, _ in PAIR_NAMES), *TEXT_NAMES]
    first = header.require(firsts, columns.text, holds="first text", key="data.text")
    partners = [second for name, second in PAIR_NAMES if plain(name) == plain(first)] or ["text_pair"]
    second = header.require(partners, columns.text_pair, holds="second text", key="data.text_pair")
    if first == second:
        raise UserError(f"{header.path}: both texts would be {first!r}. Set data.text and data.text_pair.")
    return first, second


def _texts(row: Row, columns: tuple[str, ...], reading: Reading) -> list[str]:
    texts = [row.text(column).strip() for column in columns]
    # Without half of its pair a benchmark's row still counts, so that scores cover the published set.
    if reading.labelled and not (any(texts) if reading.source.is_benchmark else all(texts)):
        raise BrokenRow(f"its text ({columns[texts.index('')]!r}) is empty")
    return texts


def _class(value: str, labels: Labels, *, required: bool) -> str | None:
    if (name := labels.find(value)) is not None:
        return name
    if _NO_NUMBER.fullmatch(label_key(value)) or (as_integer(value) == -1 and not required):
        if required:
            raise BrokenRow(f"its label is missing (the cell holds {shown(value)})")
        return None
    known = ", ".join(map(shown, labels.names[:20])) + (", ..." if len(labels.names) > 20 else "")
    raise BrokenRow(f"the label {shown(value)} was not seen in training, where the labels are {known}")


def _score(value: str, decimal_comma: bool) -> float:
    score = as_number(value)
    if score is None:
        raise BrokenRow(f"the score {shown(value)} is not a finite number")
    if not decimal_comma and _THOUSANDS_OR_DECIMALS.fullmatch(value.strip()):
        raise BrokenRow(
            f"the comma in {shown(value)} may mark decimals or thousands (write {score} or {score * 1e3:.0f})"
        )
    return score


def _inspect_scores(reading: Reading, header: Header, column: str) -> tuple[bool, bool]:
    """Whether every score is the Hub's placeholder -1, and whether some comma can only be a decimal one."""
    hidden = True
    for row in reading.table(header.path, Layout(_ALL_NAMES))[1]:
        text = str(row.value(column)).strip()
        if (score := as_number(text)) is None:
            continue
        hidden = hidden and score == -1
        if "," in text and not _THOUSANDS_OR_DECIMALS.fullmatch(text):
            return False, True
        if "." in text and not hidden:
            break
    return hidden, False
