"""Texts with any number of labels: as a list, a delimited cell, a vector, or a column for each label."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from bertlab.data.columns import Header
from bertlab.data.labels import MAX_CLASSES, LabelCounts, Labels, label_key, single_label, split_combinations
from bertlab.data.reader import Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, is_blank, parse_nested, shown
from bertlab.data.texts import LAYOUT, TextExample, text_columns, text_layout, texts_in

_LABEL_NAMES = (
    *("labels", "label", "tags", "topics", "categories", "classes", "emotions", "genres", "intents", "cats"),
    *("targets", "target", "tag", "topic", "category", "class", "intent"),
)
_LAYOUT = replace(LAYOUT, names=(*LAYOUT.names, *_LABEL_NAMES))
_SEPARATORS = ("|", ";", ",", "\n", None)  # The last is any blank.
_BARE_VECTOR = re.compile(r"[01]([,; ] ?[01]){2,}")  # Of three places, two are equal, so these are no names.
# As Python prints them.
_TUPLE_OR_SET = re.compile(r"""(?:set)?[({]((?:(?:'[^']*'|"[^"]*")(?:, ?)?)+)?[)}]""")
_ANSWERS = {"1": True, "yes": True, "y": True, "x": True, "0": False, "no": False, "n": False}
_ANSWERS_PER_STRAY = 4

RawLabels = tuple[str, ...] | str  # A row's labels one by one, or a cell that may join several.


def survey_labels(reader: SplitReader, pairs: bool) -> list[str]:
    """The labels of a train split: in the order of their columns, or else sorted."""
    header = reader.first_header(_LAYOUT)
    if columns := _label_columns(header, reader, pairs, None):
        return columns
    if width := _vector_width(header, reader):
        return list(map(str, range(width)))

    def parser_for(header: Header) -> Parser[tuple[RawLabels, str]]:
        labels_in = _label_parser(header, reader, pairs, None)
        return lambda row, _: (labels_in(row), row.where)

    counts: Counter[RawLabels] = Counter()
    first_places: dict[RawLabels, str] = {}
    for raw, where in reader.aside().parse(_LAYOUT, parser_for):
        counts[raw] += 1
        first_places.setdefault(raw, where)
    parts, labels = split_combinations([cell for cell in counts if isinstance(cell, str)]), LabelCounts()
    for raw, count in counts.items():
        for name in parts[raw] if isinstance(raw, str) else raw:
            labels.add(name, first_places[raw], count)
        if len(labels) > MAX_CLASSES:
            break
    names = labels.classes(reader.source.description, reader.remark, may_combine=True).names
    for name in names:
        if name in first_places and len(words := re.split("[ ,;]+", name)) > 1 and set(words) <= set(names):
            doubt = f"{shown(name)} is read as one label, though its parts are labels too"
            reader.remark(
                "joined labels", f"{first_places[name]}: {doubt}. To split it, list them in task.labels."
            )
    return list(names)


def read_label_sets(reader: SplitReader, labels: Labels, *, pairs: bool) -> Iterator[TextExample]:
    """Each example's `label` lists its labels in the task's order. An empty cell means none."""
    order = {name: number for number, name in enumerate(labels.names)}

    def parser_for(header: Header) -> Parser[TextExample]:
        texts = text_columns(header, reader, pairs)
        is_labelled = reader.labelled or (reader.labelled is None and _has_labels(header, reader, labels))
        labels_in = _label_parser(header, reader, pairs, labels) if is_labelled else None

        def parse(row: Row, example_id: str | int) -> TextExample:
            text, *second = texts_in(row, texts, reader)
            names = (
                None
                if labels_in is None
                else sorted(set(_named(labels_in(row), labels)), key=order.__getitem__)
            )
            return TextExample(example_id, text, second[0] if pairs else None, names, row.where)

        return parse

    return reader.parse(replace(text_layout(pairs), names=_LAYOUT.names), parser_for)


def _label_parser(
    header: Header, reader: SplitReader, pairs: bool, labels: Labels | None
) -> Callable[[Row], RawLabels]:
    if columns := _label_columns(header, reader, pairs, labels):
        return lambda row: tuple(column for column in columns if _is_yes(row.value(column), column))
    column = reader.choose_column(header, _LABEL_NAMES, "label")
    width = _vector_width(header, reader)
    # In a short file, [0, 1] may well be two labels out of many.
    are_vectors = labels is not None and width is not None and (width > 2 or len(labels.names) == 2)

    def labels_in(row: Row) -> RawLabels:
        if column not in row.cells:
            raise BrokenRow(f"it has no {column!r} (write [] for no label)")
        cell = _parsed(row.value(column))
        if isinstance(cell, dict):  # spaCy's `cats`.
            return tuple(str(name) for name, value in cell.items() if _is_yes(value, name))
        if not isinstance(cell, list):
            return () if cell is None else single_label(cell, column, "")
        if not are_vectors:
            return tuple(single_label([item], column, "") for item in cell)
        assert labels is not None
        if len(cell) != len(labels.names):
            raise BrokenRow(f"its vector has {len(cell)} places, and there are {len(labels.names)} labels")
        return tuple(name for name, value in zip(labels.names, cell, strict=True) if _is_yes(value, column))

    return labels_in


def _label_columns(header: Header, reader: SplitReader, pairs: bool, labels: Labels | None) -> list[str]:
    """The yes-or-no columns, if that is how this file has its labels."""
    given = reader.columns
    if given.label_columns:
        return [header.require((), name, holds="label", key="data.label") for name in given.label_columns]
    if isinstance(given.label, str) or header.find(_LABEL_NAMES, given.label):
        return []
    if labels is not None:
        found = {labels.find(name): name for name in header.names}
        if not found.keys() - {None}:
            return []
        return [
            found.get(name) or header.require((), name, holds="label", key="data.label")
            for name in labels.names
        ]
    columns = [name for name in header.names if name not in text_columns(header, reader, pairs)]
    columns = [name for name in columns if name and name != reader.id_column(header)]
    cells = Counter(
        (name, label_key(cell) in _ANSWERS)
        for row in reader.table(header.path, _LAYOUT)[1]
        for name in columns
        if (cell := row.value(name)) is not None
    )
    # A stray cell must be reported as a broken row, and not cost the whole label.
    columns = [name for name in columns if cells[name, True] > _ANSWERS_PER_STRAY * cells[name, False]]
    if len(columns) < 2:
        return []
    listed = ", ".join(map(shown, columns))
    reader.remark(
        "labels", f"{header.path}: the labels are the columns {listed}. Choose with data.label=[A,B]."
    )
    return columns


def _has_labels(header: Header, reader: SplitReader, labels: Labels) -> bool:
    """A test file may have the columns, and leave them all empty."""
    given = reader.columns
    columns = [header.find(_LABEL_NAMES, given.label), *(name for name in header.names if labels.find(name))]
    rows = reader.table(header.path, _LAYOUT)[1] if any(columns) else ()
    return any(row.value(column) is not None for row in rows for column in columns)


def _vector_width(header: Header, reader: SplitReader) -> int | None:
    """The length of the first cell, if every cell is a list of two or more zeros and ones."""
    column, width = header.find(_LABEL_NAMES, reader.columns.label), None
    for row in reader.table(header.path, _LAYOUT)[1] if column else ():
        if (cell := _parsed(row.value(column))) is None:
            continue
        if not (isinstance(cell, list) and len(cell) > 1 and set(map(label_key, cell)) <= {"0", "1"}):
            return None
        width = width or len(cell)
    return width


def _parsed(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    if _BARE_VECTOR.fullmatch(text := cell.strip()):
        return re.findall("[01]", text)
    if found := _TUPLE_OR_SET.fullmatch(text):
        cell = text = f"[{found[1] or ''}]"
    parsed = parse_nested(cell)
    if isinstance(parsed, str) and text.startswith("[") and text.endswith("]"):
        return text[1:-1].split("," if "," in text else None)  # As [a, b] or NumPy's [0 1 0].
    return parsed


def _is_yes(value: Any, column: str) -> bool:
    if not is_blank(value) and label_key(value) not in _ANSWERS:
        raise BrokenRow(f"{column!r} should be 0 or 1, but is {shown(value)}")
    return not is_blank(value) and _ANSWERS[label_key(value)]


def _named(raw: RawLabels, labels: Labels, separators: Sequence[str | None] = _SEPARATORS) -> Iterator[str]:
    """A name may hold a separator, as "Arts, crafts" does, so a cell is split only where it is no label."""
    if not isinstance(raw, str):
        yield from (name for part in raw for name in _named(part, labels, ()))
        return
    is_list_of_numbers = bool(separators) and re.fullmatch(r"\d+(,\d*)+", raw)  # 1,0 is not 1.
    if not is_list_of_numbers and (name := labels.find(raw)) is not None:
        yield name
        return
    for number, separator in enumerate(separators):
        parts = [part.strip() for part in raw.split(separator)]
        if len(parts) > 1 and (separator or all(map(labels.find, parts))):
            yield from (
                name
                for part in filter(None, parts)
                for name in _named(part, labels, separators[number + 1 :])
            )
            return
    raise labels.unknown(raw)
