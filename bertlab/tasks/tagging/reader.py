"""Texts with their entities: as CoNLL columns, a tag for each word, or spans of characters."""

import csv
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice, pairwise
from statistics import mode
from typing import Any, NamedTuple

from bertlab.data.columns import Header, plain
from bertlab.data.formats.text import TextFile
from bertlab.data.reader import Layout, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_integer, as_text, parse_nested, shown
from bertlab.data.sources import format_suffix
from bertlab.data.texts import TEXT_NAMES
from bertlab.data.tokenizer import continues_a_word, is_unspaced
from bertlab.errors import UserError
from bertlab.tasks.tagging.tags import OUTSIDE, Entity, entities_in, is_prefixed

_ASTRAL, _LINE_BREAK = re.compile("[\U00010000-\U0010ffff]"), re.compile("\n")
WORDS, TAGS = "tokens", "ner_tags"

_SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bmes")
_HEADINGS = ("word", "words", "token", "tokens", "text")
_SENTENCE_HEADINGS = ("sentence", "sentenceid", "sentid")
_SPREADSHEET_QUOTES = {'""""': '"', '","': ",", '";"': ";"}
_COMMENT = re.compile(r"# (id |[^\t]*=)")  # "#" alone can be a word.
_SAMPLE_LINES = 500

Line = tuple[int, list[str]]
MAX_TYPES = 1000

_WORD_NAMES = (WORDS, "words")
_LABEL_NAMES = (TAGS, "entities", "spans", "ner", "labels", "label", "tags", "annotations", "word_labels")
_NO_LABEL = -1  # The Hub's, in a test split.

Edges = list[tuple[int, int]]  # Where each word starts and ends in a text.


@dataclass(frozen=True, slots=True)
class TagExample:
    """A text with its entities. All offsets count its characters."""

    id: str | int
    text: str
    words: list[tuple[int, int]] | None  # Where each starts and ends, if the data is split into words.
    entities: list[Entity] | None  # In order, or None if unlabelled.
    where: str


class _Marked(NamedTuple):
    entity: Entity
    quote: str | None  # What the export says that it covers.


def read_spans(items: Sequence[Any], text: str, *, is_from_cell: bool = False) -> list[Entity]:
    """In order, and without the blanks that an annotator's mouse took along."""
    marked = list(map(_marked, items))
    # Browsers count an emoji as two characters, and some tools export their counts. Windows' line break in a
    # CSV cell was two as well, before it was read.
    for wide in (_ASTRAL, *[_LINE_BREAK] * is_from_cell):
        if marked and wide.search(text):
            marked = min(marked, _recounted(marked, text, wide), key=lambda reader: _doubts(reader, text))
    entities = sorted({_checked(one, text) for one in marked}, key=lambda entity: (entity.start, entity))
    for first, second in pairwise(entities):
        if second.start < first.end:
            both = " and ".join(f"{shown(text[one.start : one.end])} ({one.type})" for one in (first, second))
            raise BrokenRow(f"the entities {both} overlap, and a word can have only one tag")
    return entities


def label_studio_spans(annotations: Sequence[Any]) -> list[Any] | None:
    """Of the annotation marked as the ground truth, or else the last. None if all were cancelled."""
    kept = [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]
    if not kept:
        return None
    chosen = next((one for one in kept if one.get("ground_truth")), kept[-1])
    return list(_spans_among(chosen.get("result")))


def _spans_among(results: Any) -> Iterator[Any]:
    """Choices, ratings and relations stand among the results too."""
    if not isinstance(results, list):
        raise BrokenRow(f"an annotation's result should be a list, but is {shown(results)}")
    for result in results:
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "labels" in value:
            yield value


def _marked(item: Any) -> _Marked:
    quote = None
    if isinstance(item, dict):
        start, end, name = (
            next((item[key] for key in keys if key in item), None)
            for keys in (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type"))
        )
        quote = item["text"] if isinstance(item.get("text"), str) else None
    else:
        start, end, name = item if isinstance(item, list | tuple) and len(item) == 3 else [None] * 3
    name = name[0] if isinstance(name, list) and len(name) == 1 else name
    start, end = as_integer(start), as_integer(end)
    if start is None or end is None or not isinstance(name, str | int) or not str(name).strip():
        raise BrokenRow(f"an entity should have a start, an end and one type, but is {shown(item)}")
    return _Marked(Entity(str(name).strip(), start, end), quote)


def _recounted(marked: Sequence[_Marked], text: str, wide: re.Pattern[str]) -> list[_Marked]:
    units = list(accumulate((1 + bool(wide.match(character)) for character in text), initial=0))
    return [
        _Marked(Entity(name, bisect_left(units, start), bisect_left(units, end)), quote)
        for (name, start, end), quote in marked
    ]


def _doubts(marked: Sequence[_Marked], text: str) -> tuple[int, int]:
    """How many entities are surely misplaced, and how many edges lie where people rarely put them."""
    wrong = odd = 0
    for (_, start, end), quote in marked:
        covered = text[start:end]
        wrong += end > len(text) or not covered or (quote is not None and quote.strip() != covered.strip())
        pairs = (text[max(edge - 1, 0) : edge + 1] for edge in (start, end))
        odd += sum(len(pair) == 2 and all(map(continues_a_word, pair)) for pair in pairs)
        odd += covered != covered.strip()
    return wrong, odd


def _checked(marked: _Marked, text: str) -> Entity:
    (name, start, end), quote = marked
    if not 0 <= start < end <= len(text):
        raise BrokenRow(f"the entity from {start} to {end} does not lie in the text's {len(text)} characters")
    covered = text[start:end]
    if not covered.strip() or (quote is not None and quote.strip() != covered.strip()):
        instead = "" if quote is None else f", not {shown(quote)}"
        raise BrokenRow(f"the entity from {start} to {end} covers {shown(covered)}{instead}")
    return Entity(name, end - len(covered.lstrip()), start + len(covered.rstrip()))


def read_conll(file: TextFile, given: Sequence[str] | None) -> tuple[list[str], Iterator[Row]] | None:
    """A row for each sentence, whose cells are lists. None for a file of another kind."""
    sample = [cells for _, cells in islice(_lines(file), _SAMPLE_LINES) if cells]
    if not sample:
        return None
    width = mode(map(len, sample))
    columns = list(zip(*(cells for cells in sample if len(cells) == width), strict=True))
    tagged = [n for n, cells in enumerate(columns) if n and 2 * sum(map(_is_tag, cells)) > len(sample)]
    suffix = format_suffix(file.path)
    words = next((place for place, name in enumerate(sample[0]) if plain(name) in _HEADINGS), None)
    header = sample[0] if tagged and words is not None and not any(map(_is_tag, sample[0])) else None
    if suffix == ".csv" and not (header and all(" " not in "".join(cells[words:]) for cells in sample[1:])):
        return None
    if not (tagged or suffix in _SUFFIXES):
        return None
    if given and len(given) != width:
        raise UserError(
            f"data.columns names {len(given)} columns, but {file.path} has {width}. Name them all."
        )
    is_numbered = width > 2 and 2 * sum(map(str.isdecimal, columns[0])) > len(sample)
    usual = {WORDS: words or 0 if header else int(is_numbered)}
    usual |= {TAGS: max(tagged, default=width - 1)} if width > 1 else {}
    places = {name: place for place, name in enumerate(given)} if given else usual
    lines = (line for line in _lines(file) if line[1] != header)
    is_by_column = header and words and plain(header[0]) in _SENTENCE_HEADINGS
    return list(places), _sentences(file, _with_breaks(lines) if is_by_column else lines, places, width)


def _sentences(file: TextFile, lines: Iterator[Line], places: dict[str, int], width: int) -> Iterator[Row]:
    for is_sentence, group in groupby(lines, lambda line: bool(line[1])):
        if not is_sentence:
            continue
        sentence = list(group)
        if misfit := next((line for line in sentence if len(line[1]) != width), None):
            problem = f"it has {len(misfit[1])} columns, and the other lines have {width}"
            yield Row({}, f"{file.path}, line {misfit[0]}", problem)
        else:
            cells = {name: [line[place] for _, line in sentence] for name, place in places.items()}
            yield Row(cells, f"{file.path}, sentence at line {sentence[0][0]}")


def _with_breaks(lines: Iterator[Line]) -> Iterator[Line]:
    """A blank line wherever the first column names another sentence. It may name each only once."""
    sentence = None
    for number, cells in lines:
        if cells and cells[0] not in ("", sentence):
            sentence = cells[0]
            yield number, []
        yield number, cells


def _lines(file: TextFile) -> Iterator[Line]:
    """Only tabs and plain spaces separate, or a CSV file's commas: any other blank can be a word."""
    is_csv = format_suffix(file.path) == ".csv"
    for number, line in file.lines():
        line = line.rstrip(" \t")
        if line.startswith("-DOCSTART-") or not line.strip(", " if is_csv else None):
            yield number, []
        elif is_csv:
            yield number, next(csv.reader([line[: csv.field_size_limit()]]))
        elif not _COMMENT.match(line):
            cells = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
            yield number, [_SPREADSHEET_QUOTES.get(cell, cell.strip(" ")) for cell in cells]


def _is_tag(cell: str) -> bool:
    return cell == OUTSIDE or (is_prefixed(cell) and " " not in cell)


def _with_own_data(row: Row) -> list[Row]:
    """Label Studio keeps a task's columns under `data`."""
    data = row.cells.get("data")
    return [Row({**row.cells, **data}, row.where) if isinstance(data, dict) else row]


_LAYOUT = Layout(
    (*_WORD_NAMES, *TEXT_NAMES, *_LABEL_NAMES),
    _with_own_data,
    plain_columns=("text",),
    list_columns=("text", "entities"),  # spaCy's pairs.
    own_format=read_conll,
)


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
        self._reading, self._types, self._numbering = reader, types, numbering
        given = reader.columns
        self._words = None if given.text or header.is_plain_text else header.find(_WORD_NAMES)
        self._text = "text" if header.is_plain_text else header.find(TEXT_NAMES, given.text) or self._words
        if self._text is None:
            header.require(("text", *_WORD_NAMES), given.text, holds="text", key="data.text")
        self._label = None if reader.labelled is False else header.find(_LABEL_NAMES, given.label)
        if reader.labelled and self._label is None:
            header.require(_LABEL_NAMES, given.label, holds="tags or entities", key="data.label")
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
        if self._reading.labelled and (entities is None or not text.strip()):
            raise BrokenRow(
                f"its tags ({self._label!r}) are missing" if text.strip() else "its text is empty"
            )
        for entity in entities or ():
            if self._types is not None and entity.type not in self._types:
                known = ", ".join(map(shown, list(self._types)[:20]))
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
                self._reading.remark("annotations", f"{row.where} has several annotations: {advice}.")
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
                self._reading.remark(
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
