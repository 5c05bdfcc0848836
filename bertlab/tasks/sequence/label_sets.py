"""Texts with any number of labels: as a list, a delimited cell, a vector, or a column for each label."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bertlab.data.columns import Header, plain
from bertlab.data.formats.annotations import is_annotated, split_at_hashes
from bertlab.data.labels import (
    MAX_CLASSES,
    LabelCounts,
    Labels,
    is_yes,
    label_key,
    listed_labels,
    share_in,
    single_label,
    split_combinations,
)
from bertlab.data.reader import Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, shown, shown_all
from bertlab.data.texts import LAYOUT, TextExample, text_columns, text_layout, texts_in
from bertlab.errors import UserError

_SINGULAR_NAMES = ("target", "tag", "topic", "category", "class", "intent")
_LABEL_NAMES = (
    *("labels", "label", "tags", "topics", "categories", "classes", "emotions", "genres", "intents", "cats"),
    *("targets", *_SINGULAR_NAMES),
)
_LAYOUT = replace(LAYOUT, names=(*LAYOUT.names, *_LABEL_NAMES))
_SEPARATORS = ("|", ";", "#", ",", "\n", None)  # The last is any blank.
_BARE_VECTOR = re.compile(r"[01]([,; ] ?[01]){2,}")  # Of three places, two are equal, so these are no names.
# As Python prints them.
_TUPLE_OR_SET = re.compile(r"""(?:set)?[({]((?:(?:'[^']*'|"[^"]*")(?:, ?)?)+)?[)}]""")
_NOTATIONS = (("0", "1", "share"), ("false", "true"), ("no", "yes"), ("x",))
_ANSWERS_PER_STRAY = 4
_MEASURE = re.compile(r"(score|confidence|probability|prob|weight|rating|ratio)$")

RawLabels = tuple[str, ...] | str  # A row's labels one by one, or a cell that may join several.


def survey_labels(reader: SplitReader, pairs: bool, earlier: Sequence[str] = ()) -> list[str]:
    """The labels of a train split: in the order of their columns, or else sorted with the `earlier` ones."""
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
    for name in earlier:
        labels.add(name, "the starting model")
    for raw, count in counts.items():
        for name in parts[raw] if isinstance(raw, str) else raw:
            labels.add(name, first_places[raw], count)
        if len(labels) > MAX_CLASSES:
            break
    names = labels.classes(reader, may_combine=True).names
    for name in names:
        if name in first_places and len(words := re.split("[ ,;]+", name)) > 1 and set(words) <= set(names):
            doubt = f"{shown(name)} is read as one label, though its parts are labels too"
            reader.warn(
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
                if labels_in is None or row.is_rejected
                else sorted(
                    set(_named(labels_in(row), labels)), key=lambda name: (order.get(name, len(order)), name)
                )
            )
            return TextExample(example_id, text, second[0] if pairs else None, names, row.where)

        return parse

    return reader.parse(replace(text_layout(pairs), names=_LAYOUT.names), parser_for)


def _label_parser(
    header: Header, reader: SplitReader, pairs: bool, labels: Labels | None
) -> Callable[[Row], RawLabels]:
    if columns := _label_columns(header, reader, pairs, labels):
        return partial(_ticked, columns, reader)
    if numbered := _numbered_columns(header, reader):
        return lambda row: tuple(
            single_label(row.value(it), it, "") for it in numbered if row.value(it) is not None
        )
    column = reader.choose_column(header, _LABEL_NAMES, "label", _LAYOUT, _may_be_lists)
    width = _vector_width(header, reader)
    # In a short file, [0, 1] may well be two labels out of many.
    are_vectors = labels is not None and width is not None and (width > 2 or len(labels.names) == 2)

    def labels_in(row: Row) -> RawLabels:
        if column not in row.cells and not is_annotated(row):
            raise BrokenRow(f"it has no {column!r} (write [] for no label)")
        cell = _parsed(row.value(column))
        if isinstance(cell, str) and is_annotated(row):  # One choice, whatever marks it holds.
            cell = [cell]
        if not isinstance(cell, list):
            return () if cell is None else single_label(cell, column, "")
        if not are_vectors:
            return tuple(single_label([item], column, "") for item in cell)
        assert labels is not None
        if len(cell) != len(labels.names):
            raise BrokenRow(f"its vector has {len(cell)} places, and there are {len(labels.names)} labels")
        return tuple(name for name, value in zip(labels.names, cell, strict=True) if is_yes(value, column))

    return labels_in


def _ticked(columns: Sequence[str], reader: SplitReader, row: Row) -> RawLabels:
    for column in columns:
        if (cell := row.value(column)) is not None and 0 < (share_in(cell) or 0) < 1:
            reading = "is read as a share of annotators, and a share from 0.5 up as yes"
            reader.warn("shares", f"{row.where}: {shown(cell)} under {column!r} {reading}.")
    return tuple(column for column in columns if is_yes(row.value(column), column))


def _numbered_columns(header: Header, reader: SplitReader) -> list[str]:
    """Such as label, label2 and label3, if the file has its labels so."""
    groups = () if reader.columns.label else map(header.numbered, _LABEL_NAMES)
    columns = next(filter(None, groups), [])
    return columns if len(columns) > 1 else []


def _label_columns(header: Header, reader: SplitReader, pairs: bool, labels: Labels | None) -> list[str]:
    """The yes-or-no columns, if that is how this file has its labels."""
    given = reader.columns
    if given.label_columns:
        return [header.require((), name, holds="label", key="data.label") for name in given.label_columns]
    numbered, has_label = _numbered_columns(header, reader), header.find(_LABEL_NAMES, given.label)
    if isinstance(given.label, str):
        return []
    rival = None
    if has_label and not numbered:  # A lone `target` or `category` may stand beside a column for each label.
        if plain(has_label) not in _SINGULAR_NAMES:
            return []
        rows = reader.table(header.path, _LAYOUT)[1]
        cells = [cell for row in rows if (cell := row.value(has_label)) is not None]
        if not cells or None in map(share_in, cells):
            if labels is not None or _may_be_lists(cells):
                return []
            rival = has_label
    if labels is not None:
        found = {labels.find(name): name for name in header.names}
        if not found.keys() - {None}:
            return []
        return [
            found.get(name) or header.require((), name, holds="label", key="data.label")
            for name in labels.names
        ]
    others = (*text_columns(header, reader, pairs), reader.id_column(header), "")
    names = numbered or [name for name in header.names if name not in others]
    return _answer_columns(header, reader, names, rival)


def _may_be_lists(cells: list[Any]) -> bool:
    return any(re.search(r"[|;#,\n\[]", str(cell)) for cell in cells)


def _answer_columns(
    header: Header, reader: SplitReader, names: Sequence[str], rival: str | None
) -> list[str]:
    """Those that hold yes, no or a share. If one is unlike the rest, it may be no label, as `verified` is."""
    kinds: dict[str, Counter[str]] = {name: Counter() for name in names}
    for row in reader.table(header.path, _LAYOUT)[1]:
        for name in () if row.is_rejected else names:
            kinds[name][_kind_of(row.value(name))] += 1
    # A stray cell must be reported as a broken row, and not cost the whole label.
    answers = {
        name: counts
        for name, counts in kinds.items()
        if counts.total() - counts["blank"] > (_ANSWERS_PER_STRAY + 1) * counts["other"]
    }
    # Among whole answers, fractions are something else if they are never 0, or named like a confidence.
    sure = {
        name: counts
        for name, counts in answers.items()
        if not counts["share"] or (counts["0"] and not _MEASURE.search(plain(name)))
    }
    if len(sure) > 1 and not any(counts["share"] for counts in sure.values()):
        answers = sure
    if len(answers) < 2:
        return []

    def style(name: str) -> tuple[object, ...]:
        counts = answers[name]
        notation = max(_NOTATIONS, key=lambda own: sum(counts[kind] for kind in own))
        is_always_yes = counts.total() > _ANSWERS_PER_STRAY and counts.keys() <= {"1", "true", "yes"}
        return notation, is_always_yes, re.match(r"(?i:is|has)([_ ]|[A-Z])", name) is not None

    listed, advice = shown_all(list(answers), 100), "data.label=[A,B,...]"
    if rival:
        raise UserError(
            f"The labels of {header.path} could be in {rival!r}, or in the yes-or-no columns {listed}. "
            f"Choose with data.label=NAME or {advice}."
        )
    if len(set(map(style, answers))) > 1:
        raise UserError(
            f"{header.path} has yes-or-no columns of several kinds, and some may be no labels: {listed}. "
            f"List the labels with {advice}."
        )
    reader.inform(
        "labels", f"{header.path}: the labels are the columns {listed}. Choose others with {advice}."
    )
    return list(answers)


def _kind_of(cell: Any) -> str:
    if cell is None or (share := share_in(cell)) is None:
        return "blank" if cell is None else "other"
    if (word := plain(str(cell))).isalpha():
        return {"y": "yes", "n": "no"}.get(word, word)
    return "share" if share % 1 else str(int(share))


def _has_labels(header: Header, reader: SplitReader, labels: Labels) -> bool:
    """A test file may have the columns, and leave them all empty."""
    given = reader.columns
    columns = [header.find(_LABEL_NAMES, given.label), *(name for name in header.names if labels.find(name))]
    columns += _numbered_columns(header, reader)
    rows = reader.table(header.path, _LAYOUT)[1] if any(columns) else ()
    return any(row.value(column) is not None for row in rows for column in columns)


def _vector_width(header: Header, reader: SplitReader) -> int | None:
    """The length of the first cell, if every cell is a list of two or more zeros and ones."""
    column, width = header.find(_LABEL_NAMES, reader.columns.label), None
    for row in reader.table(header.path, _LAYOUT)[1] if column else ():
        try:
            if (cell := _parsed(row.value(column))) is None:
                continue
        except BrokenRow:  # It is for the reading to report.
            return None
        if not (isinstance(cell, list) and len(cell) > 1 and set(map(label_key, cell)) <= {"0", "1"}):
            return None
        width = width or len(cell)
    return width


def _parsed(cell: Any) -> Any:
    if not isinstance(cell, str):
        return listed_labels(cell)
    if _BARE_VECTOR.fullmatch(text := cell.strip()):
        return re.findall("[01]", text)
    if found := _TUPLE_OR_SET.fullmatch(text):
        cell = text = f"[{found[1] or ''}]"
    parsed = listed_labels(cell)
    if isinstance(parsed, str) and text.startswith("[") and text.endswith("]"):
        return text[1:-1].split("," if "," in text else None)  # As [a, b] or NumPy's [0 1 0].
    return parsed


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
        split = split_at_hashes(raw, labels.find) if separator == "#" else raw.split(separator)
        parts = [part.strip() for part in split]
        if len(parts) > 1 and (separator not in ("#", None) or all(map(labels.find, parts))):
            yield from (
                name
                for part in filter(None, parts)
                for name in _named(part, labels, separators[number + 1 :])
            )
            return
    yield labels.unknown(raw)
