"""Multiple-choice questions: RACE's layouts and users' own."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, takewhile
from string import ascii_uppercase

from bertlab.data.columns import Header
from bertlab.data.labels import label_key
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_integer, as_text, parse_nested, shown
from bertlab.data.sources import GROUPS, group_of
from bertlab.errors import UserError

_CONTEXT_NAMES = ("context", "article", "passage", "premise", "story", "sent1", "text")
_QUESTION_NAMES = ("question", "sent2", "query", "prompt", "stem")
_ANSWER_NAMES = ("answer", "label", "answer_key", "correct", "correct_answer", "correct_option", "target")
_LIST_NAMES = ("options", "choices", "endings", "candidates")
_OPTION_SERIES = [
    [f"{stem}{mark}" for mark in marks]
    for stem in ("option", "choice", "ending", "answer", "op", "")
    for marks in (ascii_uppercase, range(26), range(1, 27))
    if stem or marks is ascii_uppercase
]
_ALL_NAMES = (
    *(*_CONTEXT_NAMES, *_QUESTION_NAMES, *_ANSWER_NAMES, *_LIST_NAMES),
    *(name for series in _OPTION_SERIES for name in series[:4]),
)
_RACE_PASSAGE = re.compile(rf"({'|'.join(GROUPS)})\d+\.txt")

Options = tuple[str, ...]

# How a file can spell the right option: for each style, the names that it gives to these options.
_STYLES: dict[str, Callable[[Options], Options]] = {
    "letters": lambda options: tuple(ascii_uppercase[: len(options)]),
    "numbers from 0": lambda options: tuple(str(number) for number in range(len(options))),
    "numbers from 1": lambda options: tuple(str(number + 1) for number in range(len(options))),
    "the options' texts": lambda options: options,
}
_ROWS_THAT_CONFIRM_A_STYLE = 1000


@dataclass(frozen=True, slots=True)
class ChoiceExample:
    """A question with options, of which one is right."""

    id: str | int
    context: str  # Empty when the data has none.
    question: str
    options: tuple[str, ...]
    option_names: tuple[str, ...]  # How the data spells each option as an answer, such as A to D.
    label: int | None  # An index into `options`, or None if unlabelled.
    group: str | None  # A part of the data that is also scored apart, such as RACE's "middle".
    where: str


@dataclass(frozen=True, slots=True)
class _Question:
    example: ChoiceExample  # Without its label and option names, which depend on the style.
    answer: str | None
    marks: Options = ()  # The names that the record itself gives its options, if its answer is one.


def read_choices(reader: SplitReader) -> Iterator[ChoiceExample]:
    """The questions of a split."""
    style = "letters" if reader.labelled is False else _answer_style(reader)
    numbered: Counter[str] = Counter()

    def parser_for(header: Header) -> Parser[ChoiceExample]:
        parse_question = _question_parser(reader, header, numbered)

        def parse(row: Row, example_id: str | int) -> ChoiceExample:
            question = parse_question(row, example_id)
            names = question.marks or _STYLES[style](question.example.options)
            label = None if question.answer is None else _position(question.answer, names)
            if label is None and question.answer is not None:
                raise BrokenRow(
                    f"the answer {shown(question.answer)} names none of the {len(names)} options "
                    f"(this data's answers are read as {style})"
                )
            return replace(question.example, option_names=names, label=label)

        return parse

    yield from reader.parse(Layout(_ALL_NAMES, _questions), parser_for)


def _answer_style(reader: SplitReader) -> str:
    """The style that fits every answer. Where two do and disagree, or none does, the user must settle it."""
    questions = reader.aside().parse(
        Layout(_ALL_NAMES, _questions), lambda header: _question_parser(reader, header, Counter())
    )
    styles, advice = list(_STYLES), "Write all answers as letters, starting at A."
    disagreements: dict[tuple[str, str], _Question] = {}
    for number, question in enumerate(questions):
        if len(styles) == 1 and number >= _ROWS_THAT_CONFIRM_A_STYLE:
            break
        if question.answer is None or question.marks:
            continue
        options = question.example.options
        positions = {style: _position(question.answer, names(options)) for style, names in _STYLES.items()}
        if not (fitting := [style for style in _STYLES if positions[style] is not None]):
            continue  # A broken row, in any style.
        if set(styles).isdisjoint(fitting):
            raise UserError(
                f"{question.example.where}: the answer {shown(question.answer)} fits {fitting[0]}, and those "
                f"before it are read as {styles[0]}. {advice}"
            )
        styles = [style for style in styles if style in fitting]
        for first, second in combinations(styles, 2):
            if positions[first] != positions[second]:
                disagreements.setdefault((first, second), question)
    for first, second in combinations(styles, 2):
        if unclear := disagreements.get((first, second)):
            raise UserError(
                f"{unclear.example.where}: the answer {shown(unclear.answer)} is ambiguous, because this "
                f"data's answers fit both {first} and {second}. {advice}"
            )
    return styles[0]


def _position(answer: str, names: Options) -> int | None:
    if answer in names:
        return names.index(answer)
    keys = [label_key(name) for name in names]
    for spelling in (answer, answer.strip("().")):
        if label_key(spelling) in keys:
            return keys.index(label_key(spelling))
    return None


def _question_parser(reader: SplitReader, header: Header, numbered: Counter[str]) -> Parser[_Question]:
    """`numbered` counts each RACE passage's questions, which have no ids of their own."""
    columns = reader.columns
    context_column = header.find(_CONTEXT_NAMES, columns.text)
    if isinstance(columns.text, str):
        header.require((), columns.text, holds="context", key="data.text")
    question_column = header.find(_QUESTION_NAMES, columns.text_pair)
    if context_column is None or isinstance(columns.text_pair, str):
        header.require(_QUESTION_NAMES, columns.text_pair, holds="question", key="data.text_pair")
    answer_column = reader.label_column(header, _ANSWER_NAMES, "answer")
    options_of = _options_parser(header)
    passage_column = header.find(["example_id"])

    def parse(row: Row, example_id: str | int) -> _Question:
        group = group_of(header.path)
        if (passage := row.value(passage_column)) is not None:
            passage = as_text(passage, "example_id").strip()
            if match := _RACE_PASSAGE.fullmatch(passage):
                group, example_id = match[1], f"{passage}-{numbered[passage]}"
                numbered[passage] += 1
        context, question = (
            "" if it is None else row.text(it).strip() for it in (context_column, question_column)
        )
        if reader.labelled and not (context or question):
            raise BrokenRow("the question is empty")
        options, marks = options_of(row)
        answer = as_text(row.value(answer_column), "answer").strip() or None
        if answer and not reader.labelled and as_integer(answer) == -1 and answer not in options:
            answer = None
        if reader.labelled and answer is None:
            raise BrokenRow(f"its answer ({answer_column!r}) is missing")
        example = ChoiceExample(example_id, context, question, options, (), None, group, row.where)
        return _Question(example, answer, marks if answer is None or answer in marks else ())

    return parse


def _options_parser(header: Header) -> Callable[[Row], tuple[Options, Options]]:
    """A parser of the options' texts, and of their marks where the record has some."""
    list_column = header.find(_LIST_NAMES)
    series: list[str] = []
    if list_column is None:
        found = (takewhile(bool, (header.find([name]) or "" for name in names)) for names in _OPTION_SERIES)
        series = max(map(list, found), key=len)
        if len(series) < 2:
            raise UserError(
                f"{header.path} has no options. Give them as a list named 'options', or in columns such "
                f"as option_a, option_b or A, B or ending0, ending1. Its columns are {header}."
            )

    def parse(row: Row) -> tuple[Options, Options]:
        marks: list[str] = []
        if list_column is None:
            options = [as_text(row.value(column), column).strip() for column in series]
            while options and not options[-1]:  # This question has fewer options than others.
                options.pop()
        else:
            options, marks = (
                [as_text(it, list_column).strip() for it in cells]
                for cells in _listed(row.value(list_column))
            )
        if not 2 <= len(options) <= len(ascii_uppercase):
            raise BrokenRow(
                f"a question needs 2 to {len(ascii_uppercase)} options, and it has {len(options)}"
            )
        return tuple(options), tuple(marks) if len(set(marks)) == len(marks) == len(options) else ()

    return parse


def _listed(cell: object) -> tuple[list[object], list[object]]:
    """The texts and any marks, from a list of texts or of records, or from the Hub's parallel lists."""
    value = parse_nested(cell)
    marks = None
    if isinstance(value, dict):
        value, marks = (
            (value["text"], value.get("label")) if "text" in value else (list(value.values()), None)
        )
    if not isinstance(value, list):
        raise BrokenRow(f'its options should be a list such as ["yes", "no"], but are {shown(cell)}')
    if all(isinstance(option, dict) and "text" in option for option in value):
        value, marks = [option["text"] for option in value], [option.get("label") for option in value]
    return value, marks if isinstance(marks, list) else []


def _questions(record: Row) -> Iterator[Row]:
    """ARC and its kin keep the options beside the question's stem, one level down."""
    nested = record.cells.get("question")
    if isinstance(nested, dict):
        others = {name: value for name, value in record.cells.items() if name != "question"}
        record = Row(nested | others, record.where)
    return _race_questions(record)


def _race_questions(record: Row) -> Iterator[Row]:
    """RACE keeps a passage's questions, options and answers in parallel lists."""
    cells = record.cells
    if not isinstance(cells.get("questions"), list):
        yield record
        return
    lists = {"question": cells["questions"], "options": cells.get("options")}
    if "answers" in cells:
        lists["answer"] = cells["answers"]
    if not all(isinstance(it, list) and len(it) == len(cells["questions"]) for it in lists.values()):
        yield Row({}, record.where, "its 'questions', 'options' and 'answers' should be lists of one length")
        return
    shared = {name: value for name, value in cells.items() if name not in ("id", "questions", "answers")}
    for number, values in enumerate(zip(*lists.values(), strict=True), start=1):
        question = dict(zip(lists, values, strict=True))
        yield Row({**shared, "example_id": cells.get("id"), **question}, f"{record.where}, question {number}")
