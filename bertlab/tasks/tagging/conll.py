"""One word on each line, in CoNLL's columns or in any table, gathered into a row for each sentence."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from statistics import mode
from typing import TypeVar

from bertlab.data.columns import Header, Table, plain
from bertlab.data.formats.csv import first_lines
from bertlab.data.formats.table import HeaderHints
from bertlab.data.formats.text import TextFile, format_suffix
from bertlab.data.reader import SplitReader
from bertlab.data.rows import Row, shown_all
from bertlab.errors import UserError
from bertlab.tasks.tagging.tags import OUTSIDE, is_prefixed, is_tag, parse_tag

T = TypeVar("T")

WORDS, TAGS = "tokens", "ner_tags"  # The columns of a sentence's row, whose cells are lists.

_WORD_NAMES = ("word", "words", "token", WORDS, "text")
_TAG_NAMES = (TAGS, "ner_tag", "ner", "labels", "label", "tags", "tag")
_SENTENCE_NAMES = ("sentence_id", "sent_id", "sentence")
COLUMN_NAMES = (*_WORD_NAMES, *_TAG_NAMES, *_SENTENCE_NAMES)

_SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bmes")
_SPREADSHEET_QUOTES = {'""""': '"', '","': ",", '";"': ";"}
_COMMENT = re.compile(r"# (id |newdoc|newpar|[^\t]*=)")  # "#" alone can be a word.
_DOCUMENT_START = "-DOCSTART-"
_CHUNKS = {"NP", "VP", "PP", "NC", "VC", "PC"}  # The commonest kinds of phrase.
_SAMPLE_LINES = 2000


def read_conll(file: TextFile, hints: HeaderHints) -> Table | None:
    """None for a file of another kind, such as a table with a header."""
    suffix = format_suffix(file.path)
    sample = [cells for _, cells in islice(_lines(file), _SAMPLE_LINES) if cells]
    sample = [cells for cells in sample if not cells[0].startswith("#")] or sample
    if not sample or suffix == ".csv" or (suffix not in _SUFFIXES and _is_table(file, hints)):
        return None
    # A type's name may hold a space, so the lines outside entities are those to go by.
    outside = [cells for cells in sample if cells[-1] == OUTSIDE]
    width = mode(map(len, outside if 5 * len(outside) > len(sample) else sample))
    whole = [cells for cells in (_with_type_joined(cells, width) for cells in sample) if len(cells) == width]
    columns = list(zip(*whole, strict=True))
    tagged = [place for place in range(1, width) if _mostly(columns[place], is_tag)]
    if has_tags_first := not tagged and width == 2 and _mostly(columns[0], is_tag):
        tagged = [0]
    if not (tagged or suffix in _SUFFIXES):
        return None
    if hints.given and len(hints.given) != width:
        raise UserError(
            f"data.columns names {len(hints.given)} columns, but {file.path} has {width}. Name them all."
        )
    named = [place for place, name in enumerate(sample[0]) if plain(name) in _WORD_NAMES]
    header = sample[0] if tagged and named and not any(map(is_tag, sample[0])) else None
    is_numbered = width > 2 and _mostly(columns[0], str.isdecimal)
    places = {WORDS: named[0] if header else int(is_numbered or has_tags_first)}
    if hints.given:
        places = {name: place for place, name in enumerate(hints.given)}
    elif width > 1 and (tagged or not _mostly(columns[-1], _is_remark)):
        candidates = {place: columns[place][bool(header) :] for place in tagged}
        places[TAGS], *rivals = _likeliest_first(candidates) or [width - 1]
        if rivals:
            hints.warn(
                "tags",
                f"{file.path}: columns {shown_all(sorted(it + 1 for it in [places[TAGS], *rivals]))} hold "
                f"entities, and column {places[TAGS] + 1} is read. To choose, name them all with "
                f"data.columns=[...], with {WORDS} for the words and {TAGS} for the tags.",
            )
    last = places.get(TAGS, width - 1)
    seen = set(columns[last])

    def is_comment(cells: list[str]) -> bool:
        """Above a sentence. If its first word is # or a hashtag, that has a tag like the others."""
        if not cells[0].startswith("#") or is_numbered:
            return cells[0].startswith("#")
        if len(cells) == width:
            return cells[0] == "#" and not (cells[last] in seen or is_tag(cells[last]) or width == 1)
        return len(cells) > 1 and (cells[0] == "#" or not is_tag(cells[-1]))

    def words() -> Iterator[Row]:
        follows_blank = True
        for number, cells in _lines(file):
            where, cells = f"{file.path}, line {number}", _with_type_joined(cells, width)
            if cells and follows_blank and is_comment(cells):
                continue
            if cells and len(cells) != width:
                yield Row(
                    {}, where, f"it has {len(cells)} columns, and the other lines have {width}", follows_blank
                )
            elif cells and cells != header:
                yield Row({name: cells[place] for name, place in places.items()}, where, None, follows_blank)
            follows_blank = not cells or (follows_blank and cells == header)

    return Header(file.path, list(places)), _sentences(words(), {name: name for name in places}, None)


def as_sentences(table: Table, reader: SplitReader) -> Table:
    """A row for each sentence if the table has one for each word, and otherwise the same table."""
    (header, rows), given = table, reader.columns
    top = list(islice(rows, _SAMPLE_LINES))
    rows = chain(top, rows)
    words = None if header.is_plain_text else header.find(_WORD_NAMES, given.text)
    sample = {
        name: [str(row.cells[name]).strip() for row in top if name in row.cells] for name in header.names
    }
    if words is None or not _mostly(sample[words], _is_one_word):
        return header, rows
    others = Header(header.path, [name for name in header.names if name != words])
    tagged = [name for name in others.names if OUTSIDE in sample[name] and _mostly(sample[name], is_tag)]
    tags = others.find(_TAG_NAMES, given.label)
    if tagged and not given.label:
        is_named = tags and _mostly(sample[tags], is_tag)
        candidates = [name for name in others.numbered(tags or "") if name in tagged] if is_named else tagged
        ranked = _likeliest_first({name: sample[name] for name in candidates})
        if ranked[1:] and reader.labelled is not False:
            raise header.ambiguous(ranked, holds="tags", key="data.label")
        tags = ranked[0] if ranked else tags
    sentence = others.find(_SENTENCE_NAMES)
    has_tags = tags and _mostly(sample[tags], is_tag)
    # Bare types, numbers or no tags at all leave only a column of sentences to go by.
    repeats_sentences = sentence and 2 * len(set(sample[sentence])) <= len(sample[sentence])
    if not (has_tags or (repeats_sentences and (tags is None or _mostly(sample[tags], _is_one_word)))):
        return header, rows
    columns = {given.text if isinstance(given.text, str) else WORDS: words}
    columns |= {given.label if isinstance(given.label, str) else TAGS: tags} if tags else {}
    return Header(header.path, list(columns)), _sentences(rows, columns, sentence)


def _likeliest_first(columns: Mapping[T, Sequence[str]]) -> list[T]:
    """Of the columns of tags, those with entities. One that lies within another holds the nested ones."""
    marked = {key: {line for line, tag in enumerate(tags) if tag != OUTSIDE} for key, tags in columns.items()}
    types = {key: {parse_tag(tag).type for tag in tags if is_prefixed(tag)} for key, tags in columns.items()}
    # Phrases, or parts of speech and word boundaries, which leave no word outside.
    keys = [key for key in columns if not types[key] & _CHUNKS and OUTSIDE in columns[key]] or [*columns][-1:]
    keys = [key for key in keys if marked[key]] or keys[-1:]
    keys.reverse()  # Otherwise, entities come last.

    def is_within(inner: set[int], outer: set[int]) -> bool:
        return len(inner) < len(outer) and len(inner - outer) < len(inner & outer)  # Annotators slip.

    return sorted(keys, key=lambda key: any(is_within(marked[key], marked[other]) for other in keys))


def _with_type_joined(cells: list[str], width: int) -> list[str]:
    """Label Studio keeps the spaces in a type's name."""
    if (
        len(cells) > width > 1
        and is_prefixed(cells[width - 1])
        and is_tag(tag := " ".join(cells[width - 1 :]))
    ):
        return [*cells[: width - 1], tag]
    return cells


def _sentences(
    words: Iterable[Row], columns: Mapping[str, str], sentence_column: str | None
) -> Iterator[Row]:
    """A sentence begins where its column names another, which it may do only once; or else after a blank."""
    current: object = None

    def sentence_of(word: Row) -> object:
        nonlocal current
        if (name := word.value(sentence_column)) is not None:
            current = str(name).strip()
        elif word.follows_blank:
            current = word.where
        return current

    for _, group in groupby(words, sentence_of):
        rows = list(group)
        if broken := next((row for row in rows if row.problem), None):
            yield broken
        elif rows := [row for row in rows if _DOCUMENT_START not in row.cells.values()]:
            cells = {name: [_unspaced(row.cells.get(own)) for row in rows] for name, own in columns.items()}
            yield Row(cells, rows[0].where.replace(", line ", ", sentence at line "))


def _unspaced(cell: object) -> object:
    return cell.strip(" ") if isinstance(cell, str) else cell


def _is_table(file: TextFile, hints: HeaderHints) -> bool:
    """Whether it has a header, and none of CoNLL's own kinds of line."""
    lines = file.start.splitlines()
    if any(_COMMENT.match(line) or line.startswith(_DOCUMENT_START) for line in lines):
        return False
    splits = (cells for line in first_lines(file).values() for cells in line.values())
    return any(hints.count_known(cells) > 1 and not any(map(is_tag, cells)) for cells in splits)


def _lines(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Only tabs and plain spaces separate: any other blank can be a word."""
    for number, line in file.lines():
        line = line.rstrip(" \t")
        if line.startswith(_DOCUMENT_START) or not line.strip():
            yield number, []
        elif not _COMMENT.match(line):
            cells = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
            if cells[1:] and all(len(cell) > 2 and cell[0] == cell[-1] == '"' for cell in cells):
                cells = [cell[1:-1].replace('""', '"') for cell in cells]  # No tag has quotes of its own.
            yield number, [_SPREADSHEET_QUOTES.get(cell, cell.strip(" ")) for cell in cells]


def _mostly(cells: Sequence[str], test: Callable[[str], bool]) -> bool:
    """A few odd cells are broken rows, and do not make the file one of another kind."""
    return 2 * sum(map(test, cells)) > len(cells)


def _is_remark(cell: str) -> bool:
    """As in CoNLL-U's last column, which holds no tags."""
    return cell == "_" or "=" in cell


def _is_one_word(cell: str) -> bool:
    """Rather than a text, or a list of words, tags or spans."""
    return " " not in cell and not (len(cell) > 1 and cell.startswith("["))
