"""One word on each line, in CoNLL's columns or in any table, gathered into a row for each sentence."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby, islice
from statistics import mode

from bertlab.data.columns import Columns, Header, Table, plain
from bertlab.data.formats.csv import first_lines
from bertlab.data.formats.table import HeaderHints
from bertlab.data.formats.text import TextFile, format_suffix
from bertlab.data.rows import Row
from bertlab.errors import UserError
from bertlab.tasks.tagging.tags import OUTSIDE, is_prefixed

WORDS, TAGS = "tokens", "ner_tags"  # The columns of a sentence's row, whose cells are lists.

_WORD_NAMES = ("word", "words", "token", WORDS, "text")
_TAG_NAMES = (TAGS, "ner_tag", "ner", "labels", "label", "tags", "tag")
_SENTENCE_NAMES = ("sentence_id", "sent_id", "sentence")
COLUMN_NAMES = (*_WORD_NAMES, *_TAG_NAMES, *_SENTENCE_NAMES)

_SUFFIXES = (".conll", ".iob", ".iob2", ".bio", ".bmes")
_SPREADSHEET_QUOTES = {'""""': '"', '","': ",", '";"': ";"}
_COMMENT = re.compile(r"# (id |[^\t]*=)")  # "#" alone can be a word.
_DOCUMENT_START = "-DOCSTART-"
_SAMPLE_LINES = 500


def read_conll(file: TextFile, hints: HeaderHints) -> Table | None:
    """None for a file of another kind, such as a table with a header."""
    suffix = format_suffix(file.path)
    sample = [cells for _, cells in islice(_lines(file), _SAMPLE_LINES) if cells]
    if not sample or suffix == ".csv" or (suffix not in _SUFFIXES and _is_table(file, hints)):
        return None
    width = mode(map(len, sample))
    columns = list(zip(*(cells for cells in sample if len(cells) == width), strict=True))
    tagged = [place for place in range(1, width) if _mostly(columns[place], _is_tag)]
    if not (tagged or suffix in _SUFFIXES):
        return None
    if hints.given and len(hints.given) != width:
        raise UserError(
            f"data.columns names {len(hints.given)} columns, but {file.path} has {width}. Name them all."
        )
    named = [place for place, name in enumerate(sample[0]) if plain(name) in _WORD_NAMES]
    header = sample[0] if tagged and named and not any(map(_is_tag, sample[0])) else None
    is_numbered = width > 2 and _mostly(columns[0], str.isdecimal)
    places = {WORDS: named[0] if header else int(is_numbered)}
    places |= {TAGS: max(tagged, default=width - 1)} if width > 1 else {}
    if hints.given:
        places = {name: place for place, name in enumerate(hints.given)}

    def words() -> Iterator[Row]:
        follows_blank = False
        for number, cells in _lines(file):
            where = f"{file.path}, line {number}"
            if cells and len(cells) != width:
                yield Row(
                    {}, where, f"it has {len(cells)} columns, and the other lines have {width}", follows_blank
                )
            elif cells and cells != header:
                yield Row({name: cells[place] for name, place in places.items()}, where, None, follows_blank)
            follows_blank = not cells

    return Header(file.path, list(places)), _sentences(words(), {name: name for name in places}, None)


def as_sentences(table: Table, given: Columns) -> Table:
    """A row for each sentence if the table has one for each word, and otherwise the same table."""
    header, rows = table
    top = list(islice(rows, _SAMPLE_LINES))
    rows = chain(top, rows)
    words = None if header.is_plain_text else header.find(_WORD_NAMES, given.text)
    sample = {
        name: [str(row.cells[name]).strip() for row in top if name in row.cells] for name in header.names
    }
    if words is None or not _mostly(sample[words], _is_one_word):
        return header, rows
    others = Header(header.path, [name for name in header.names if name != words])
    tagged = [name for name in others.names if OUTSIDE in sample[name] and _mostly(sample[name], _is_tag)]
    tags = others.find(_TAG_NAMES, given.label)
    if tagged and not given.label and not (tags and _mostly(sample[tags], _is_tag)):
        tags = tagged[-1]
    sentence = others.find(_SENTENCE_NAMES)
    has_tags = tags and _mostly(sample[tags], _is_tag)
    # Bare types, numbers or no tags at all leave only a column of sentences to go by.
    repeats_sentences = sentence and 2 * len(set(sample[sentence])) <= len(sample[sentence])
    if not (has_tags or (repeats_sentences and (tags is None or _mostly(sample[tags], _is_one_word)))):
        return header, rows
    columns = {given.text if isinstance(given.text, str) else WORDS: words}
    columns |= {given.label if isinstance(given.label, str) else TAGS: tags} if tags else {}
    return Header(header.path, list(columns)), _sentences(rows, columns, sentence)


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
    return any(hints.count_known(cells) > 1 and not any(map(_is_tag, cells)) for cells in splits)


def _lines(file: TextFile) -> Iterator[tuple[int, list[str]]]:
    """Only tabs and plain spaces separate: any other blank can be a word."""
    for number, line in file.lines():
        line = line.rstrip(" \t")
        if line.startswith(_DOCUMENT_START) or not line.strip():
            yield number, []
        elif not _COMMENT.match(line):
            cells = line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" "))
            yield number, [_SPREADSHEET_QUOTES.get(cell, cell.strip(" ")) for cell in cells]


def _mostly(cells: Sequence[str], test: Callable[[str], bool]) -> bool:
    """A few odd cells are broken rows, and do not make the file one of another kind."""
    return 2 * sum(map(test, cells)) > len(cells)


def _is_one_word(cell: str) -> bool:
    """Rather than a text, or a list of words, tags or spans."""
    return " " not in cell and not (len(cell) > 1 and cell.startswith("["))


def _is_tag(cell: str) -> bool:
    return cell == OUTSIDE or (is_prefixed(cell) and " " not in cell)
