"""Questions whose answer is a stretch of a context, and the passages of any data."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from bertlab.data.columns import Header
from bertlab.data.labels import label_key
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import (
    BrokenRow,
    Row,
    as_integer,
    as_text,
    children,
    is_blank,
    one_text_per_id,
    parse_nested,
    shown,
)
from bertlab.data.texts import TEXT_NAMES
from bertlab.data.tokenizer import continues_a_word

_QUESTION_NAMES = ("question", "query")
_CONTEXT_NAMES = ("context", "passage", "article", "paragraph", "document", "text")
_ANSWER_NAMES = ("answers", "answer", "answer_text", "answers.text")
_START_NAMES = ("answer_start", "answers.answer_start", "start")
_ALL_NAMES = (*_QUESTION_NAMES, *_CONTEXT_NAMES, *_ANSWER_NAMES, *_START_NAMES)


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    start: int  # context[start : start + len(text)] == text


@dataclass(frozen=True, slots=True)
class SpanExample:
    """A question whose answer is a stretch of its context."""

    id: str | int
    question: str
    context: str
    answers: tuple[Answer, ...] | None  # Empty if unanswerable, None if unlabelled.
    where: str
    paraphrases: tuple[str, ...] = ()  # Further right answers, which do not stand in the context.


def read_questions(reader: SplitReader, *, unanswerable: bool) -> Iterator[SpanExample]:
    """The questions of a split. With `unanswerable`, a question may have no answer."""
    columns = reader.columns
    seen: set[str | int] = set()

    def parser_for(header: Header) -> Parser[SpanExample]:
        question_column = header.require(_QUESTION_NAMES, columns.text, holds="question", key="data.text")
        context_column = header.require(
            _CONTEXT_NAMES, columns.text_pair, holds="context", key="data.text_pair"
        )
        start_column, impossible_column = header.find(_START_NAMES), header.find(["is_impossible"])
        answer_column = reader.label_column(header, _ANSWER_NAMES, "answers")

        def answers_of(row: Row, context: str) -> list[tuple[str, Any]] | None:
            if answer_column is None:
                return None
            if label_key(row.value(impossible_column)) == "1":
                given = []
            elif answer_column in row.cells:
                given = _given_answers(row.value(answer_column), row.value(start_column), context)
            elif reader.labelled:
                raise BrokenRow(f"it has no {answer_column!r}")
            else:
                return None
            if not given and not unanswerable:
                if reader.labelled:
                    raise BrokenRow(
                        "the question has no answer, which this task requires "
                        "(task=squad_v2 and task.unanswerable=true do not)"
                    )
                return None
            return given

        def parse(row: Row, example_id: str | int) -> SpanExample:
            question, context = row.text(question_column).strip(), row.text(context_column)
            if reader.labelled and not question:
                raise BrokenRow("the question is empty")
            if example_id in seen:
                raise BrokenRow(f"an earlier question has the same id, {shown(example_id)}")
            given = answers_of(row, context)
            answers, paraphrases = (None, ()) if given is None else _located(given, context, reader.notes)
            seen.add(example_id)
            return SpanExample(example_id, question, context, answers, row.where, paraphrases)

        return parse

    return reader.parse(Layout(_ALL_NAMES, _questions), parser_for)


def read_passages(reader: SplitReader) -> Iterator[tuple[str | int | None, str]]:
    """The id, if the file has one, and the text of every passage, repeats included."""
    usual = (*_CONTEXT_NAMES, *(name for name in TEXT_NAMES if name not in _QUESTION_NAMES))
    layout = Layout((*usual, *_ALL_NAMES), _paragraphs, plain_columns=("text",))
    unique = one_text_per_id()

    def parser_for(header: Header) -> Parser[tuple[str | int | None, str]]:
        given = None if header.is_plain_text else reader.columns.text
        column = header.require(usual, given, holds="passage", key="data.text")
        ids = reader.id_column(header)
        return lambda row, own: (
            (None, row.text(column)) if row.value(ids) is None else unique(own, row.text(column))
        )

    return replace(reader, labelled=False).parse(layout, parser_for)


def _paragraphs(record: Row) -> Iterator[Row]:
    return children(record, "paragraphs", "paragraph")


def _questions(record: Row) -> Iterator[Row]:
    """SQuAD nests questions in paragraphs, and paragraphs in articles."""
    for paragraph in _paragraphs(record):
        yield from children(paragraph, "qas", "question")


def _given_answers(value: Any, start: Any, context: str) -> list[tuple[str, Any]]:
    """Each answer's text and stated start, from a text, SQuAD's list, or the Hub's parallel lists."""
    if isinstance(value, str) and value.strip() not in context:
        value = parse_nested(value)
    if isinstance(value, dict):
        if "text" not in value:
            raise BrokenRow(f"the answer {shown(value)} has no 'text'")
        value, start = value["text"], value.get("answer_start", value.get("start"))
    start = parse_nested(start)
    answers = []
    for text, offset in zip_longest(*(it if isinstance(it, list) else [it] for it in (value, start))):
        if isinstance(text, dict):
            answers += _given_answers(text, None, context)
        elif not is_blank(text):
            answers.append((as_text(text, "answer"), offset))
    return answers


def _located(
    given: list[tuple[str, Any]], context: str, notes: Counter[str]
) -> tuple[tuple[Answer, ...], tuple[str, ...]]:
    """The answers that stand in the context, of which training needs one, and the texts of the others."""
    answers, paraphrases = [], []
    for text, stated in given:
        start = as_integer(stated)
        if start is not None and start >= 0 and context.startswith(text, start):
            answers.append(Answer(text, start))
        elif answer := _nearest(text, start, context):
            answers.append(answer)
            if answer.text != text.strip() or (answer.start != start and not is_blank(stated)):
                notes["repaired_answers"] += 1
        else:
            paraphrases.append(text.strip())
    if paraphrases and not answers:
        raise BrokenRow(f"the answer {shown(paraphrases[0])} does not stand in the context")
    if paraphrases:
        notes["answers_not_in_their_context"] += len(paraphrases)
    return tuple(answers), tuple(paraphrases)


def _nearest(text: str, start: int | None, context: str) -> Answer | None:
    """Whole words first. Copying an answer out of its context often changes its spaces and line breaks."""
    pattern = r"\s+".join(map(re.escape, text.split()))
    found = [Answer(match[1], match.start()) for match in re.finditer(f"(?=({pattern}))", context)]

    def rank(answer: Answer) -> tuple[bool, bool, bool, int]:
        end = answer.start + len(answer.text)
        neighbours = context[answer.start - 1 : answer.start] + context[end : end + 1]
        is_inside_word = any(map(continues_a_word, neighbours))
        # Without a start to go by, the answer as it was written is the better guess.
        is_respaced = start is None and answer.text != text.strip()
        return answer.start != start, is_inside_word, is_respaced, abs(answer.start - (start or 0))

    return min(found, key=rank, default=None)
