"""What relevance judgements refer to: a corpus, queries and a first stage's run, as in BEIR and TREC."""

import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bertlab.config.schema import as_list
from bertlab.data.columns import ID_NAMES, Header, Table
from bertlab.data.documents import Splitter, documents_in, source_name
from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.formats.csv import DELIMITERS, first_lines, read_delimited
from bertlab.data.formats.markup import MARKUP_SUFFIXES, read_document
from bertlab.data.formats.table import HeaderHints, is_empty
from bertlab.data.formats.text import TextFile, format_suffix
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id, as_integer, as_number, one_text_per_id, shown
from bertlab.data.sources import Source, folders_and_files, open_files
from bertlab.data.sources.files import is_note, normal, walk
from bertlab.errors import UserError

Id = str | int

QUERY_NAMES = ("query", "question", "anchor", "claim")
PASSAGE_NAMES = (
    *("passage", "passage_text", "text", "context", "sentence", "contents", "content", "body"),
    *("text_pair", "document", "doc", "answer"),
)
QUERY_ID_NAMES = ("query_id", "qid", "question_id", "topic_id")
PASSAGE_ID_NAMES = ("passage_id", "corpus_id", "sentence_id", "pid")
DOCUMENT_ID_NAMES = ("doc_id", "document_id", "docno")  # They may be shared by a document's passages.

_TREC_COLUMNS = {
    4: ["query_id", "iteration", "passage_id", "label"],
    6: ["query_id", "iteration", "passage_id", "rank", "run_score", "run_name"],
}
_MS_MARCO_RUN = ["query_id", "passage_id", "rank"]
_BEIR_SUFFIXES = (".jsonl", ".jsonl.gz")


def beir_judgements(folder: Path, split: str) -> Path | None:
    file = folder / "qrels" / f"{split}.tsv"
    return file if file.is_file() else None


def beir_part(judgements: Path, name: str) -> Path | None:
    """The corpus or the queries that belong to a file in a BEIR folder's qrels/."""
    folder = judgements.absolute().parent
    files = (folder.with_name(name + suffix) for suffix in _BEIR_SUFFIXES if folder.name == "qrels")
    return next(filter(Path.is_file, files), None)


def open_corpus(given: str | Path | Sequence[str], encoding: str | None = None) -> Source:
    """As `open_files`, but Markdown and HTML are documents, as is all text in a folder mainly of such."""
    given = list(map(str, as_list(given)))
    folders, files = folders_and_files(given)
    inside = [file for folder in folders for file in walk(folder) if not is_note(file)]
    kinds = Counter(map(format_suffix, (*files, *inside)))
    if sum(kinds[one] for one in MARKUP_SUFFIXES) <= sum(kinds[one] for one in TABLE_SUFFIXES):
        return open_files(given, encoding=encoding)
    found = {file: folder for folder in map(normal, folders) for file in documents_in(folder)}
    found |= {file: file for file in map(normal, files) if format_suffix(file) in MARKUP_SUFFIXES}
    names = {file: source_name(file, start) for file, start in found.items()}
    tables = [file for file in files if normal(file) not in found]
    return Source((*found, *tables), ", ".join(given), encoding, documents=names)


def read_queries(reader: SplitReader) -> Iterator[tuple[Id, str]]:
    """Each query's id and text, from a table or from plain lines."""
    names, unique = (*QUERY_NAMES, "text"), one_text_per_id()

    def parser_for(header: Header) -> Parser[tuple[Id, str]]:
        column = _text_column(header, reader, names, "query")
        ids = _id_column(header, reader, QUERY_ID_NAMES)
        return lambda row, number: unique(id_in(row, ids) if ids else number, row.text(column).strip())

    layout = Layout((*names, *QUERY_ID_NAMES), plain_columns=("text",), own_format=ids_and_texts)
    return replace(reader, labelled=False).parse(layout, parser_for)


def read_corpus(reader: SplitReader) -> Iterator[tuple[Id | None, str]]:
    """Each passage's id, if it has one, and its text. A title goes before it, unless a column is named."""
    source, unique = reader.source, one_text_per_id()
    for file, name in source.documents.items():
        for number, excerpt in enumerate(Splitter().excerpts(read_document(file, source.encoding)), start=1):
            yield f"{name}#{number}", excerpt.text

    def parser_for(header: Header) -> Parser[tuple[Id | None, str]]:
        column = _text_column(header, reader, PASSAGE_NAMES, "passage")
        title = None if isinstance(reader.columns.text, str) else header.find(["title"])
        ids = _id_column(header, reader, PASSAGE_ID_NAMES, DOCUMENT_ID_NAMES)

        def parse(row: Row, _: Id) -> tuple[Id | None, str]:
            heading = row.text(title).strip() if title and row.value(title) else ""
            text = f"{heading} {row.text(column)}".strip()
            return unique(id_in(row, ids), text) if ids else (None, text)

        return parse

    names = (*PASSAGE_NAMES, *PASSAGE_ID_NAMES, *DOCUMENT_ID_NAMES, "title")
    layout = Layout(names, plain_columns=("text",), own_format=ids_and_texts)
    if tables := tuple(file for file in source.files if file not in source.documents):
        yield from replace(reader, source=replace(source, files=tables), labelled=False).parse(
            layout, parser_for
        )


def read_run(reader: SplitReader, depth: int) -> dict[Id, list[Id]]:
    """Each query's best passages, in trec_eval's order: by score if there is one, whatever the ranks say."""
    scores: dict[Id, dict[Id, float]] = {}

    def parser_for(header: Header) -> Parser[tuple[Id, Id, float]]:
        if list(header.names) not in (_TREC_COLUMNS[6], _MS_MARCO_RUN):
            raise UserError(
                f"{header.path} should have TREC's lines, QUERY_ID Q0 PASSAGE_ID RANK SCORE NAME, or "
                "MS MARCO's, QUERY_ID PASSAGE_ID RANK, with rank 1 in the first line. "
                "Neither has a header or a title."
            )
        column, name, sign = (
            ("run_score", "score", 1) if "run_score" in header.names else ("rank", "rank", -1)
        )

        def parse(row: Row, _: Id) -> tuple[Id, Id, float]:
            if (number := as_number(row.value(column))) is None:
                raise BrokenRow(f"its {name} {shown(row.value(column))} is not a number")
            if name == "rank" and (number < 1 or number % 1):
                raise BrokenRow(
                    f"its rank {number:g} should be 1, 2, 3 or so on (scores need TREC's six fields)"
                )
            query, passage = id_in(row, "query_id"), id_in(row, "passage_id")
            if passage in scores.get(query, ()):
                raise BrokenRow(f"an earlier line ranks the passage {passage!r} for the query {query!r} too")
            return query, passage, sign * number

        return parse

    layout = Layout((), own_format=lambda file, hints: trec(file, hints) or _ms_marco_run(file, hints))
    for query, passage, score in reader.parse(layout, parser_for):
        scores.setdefault(query, {})[passage] = score
    return {
        query: heapq.nlargest(depth, own, key=lambda passage: (own[passage], str(passage)))
        for query, own in scores.items()
    }


def trec(file: TextFile, hints: HeaderHints) -> Table | None:
    """TREC's judgements or a run, whose fields any white space divides."""
    lines = [line.split() for line in file.start.splitlines()[:2]]
    first, names = lines[0], _TREC_COLUMNS.get(len(lines[0]))

    def fits(cells: list[str]) -> bool:
        has_marks = len(cells) == len(first) and re.fullmatch(r"Q?[\d.]+", cells[1])
        return bool(has_marks) and as_number(cells[3]) is not None

    if hints.given or not names or not fits(first):
        return None
    # One line may be a query that happens to have two numbers.
    is_sure = first[1] == "Q0" or _has_digit(first[0] + first[2]) or (lines[1:] and fits(lines[1]))
    return _fields(file, names) if is_sure else None


def _ms_marco_run(file: TextFile, hints: HeaderHints) -> Table | None:
    """Its first line has rank 1. A third field that is anything else may be a score, where more is better."""
    fields = file.first_line.split()
    if len(fields) == 3 and as_integer(fields[2]) == 1 and '"' not in fields[0]:
        return _fields(file, _MS_MARCO_RUN)
    splits = next(iter(first_lines(file).values())).values()
    if any(cells[2:] and as_integer(cells[2]) == 1 and is_empty(cells[3:]) for cells in splits):
        return read_delimited(file, replace(hints, known=(), given=_MS_MARCO_RUN))
    return None


def ids_and_texts(file: TextFile, hints: HeaderHints) -> Table | None:
    """MS MARCO's queries and passages, whose table has no header. In plain lines, only a tab divides."""
    lines = first_lines(file).values()
    for delimiter in DELIMITERS if format_suffix(file.path) in (".csv", ".tsv") else "\t":
        top = [[cell.strip() for cell in it[delimiter]] for it in lines if not is_empty(it[delimiter])]
        if (
            hints.given
            or not top
            or not all(it[1:] and len(it[0].split()) == 1 and is_empty(it[2:]) for it in top)
        ):
            continue
        ids = [cells[0] for cells in top]
        are_words = delimiter == "\t" and len(set(ids)) == len(ids) and not hints.count_known(top[0])
        # A header of unknown names would be the one row without a digit, or with one word for a text.
        is_header = len(top[0][1].split()) == 1 < len(top[-1][1].split()) and not _has_digit(ids[0])
        if all(map(_has_digit, ids)) or (are_words and not is_header):
            return read_delimited(file, replace(hints, known=(), given=["id", "text"]))
    return None


def id_in(row: Row, column: str) -> Id:
    """Files refer to each other by it, and a spreadsheet may have saved 12 as 1.2E+01 in one of them."""
    if (value := row.value(column)) is None:
        raise BrokenRow(f"its id ({column!r}) is missing")
    own = as_id(value, column)
    if isinstance(own, str) and ("E+" in own.upper() or not own.isascii()):
        number = as_integer(unicodedata.normalize("NFKC", own))
        return own if number is None else number
    return own


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def _fields(file: TextFile, names: Sequence[str]) -> Table:
    def row(number: int, cells: list[str]) -> Row:
        where = f"{file.path}, line {number}"
        if len(cells) != len(names):
            return Row({}, where, f"it has {len(cells)} fields, and the first line has {len(names)}")
        return Row(dict(zip(names, cells, strict=True)), where)

    return Header(file.path, names), (
        row(number, line.split()) for number, line in file.lines() if line.strip()
    )


def _text_column(header: Header, reader: SplitReader, usual: Sequence[str], holds: str) -> str:
    given = None if header.is_plain_text else reader.columns.text
    if isinstance(given, str):
        return header.require((), given, holds=holds, key="data.text")
    if (found := header.find(usual, given)) is None:
        raise UserError(
            f"{header.path} has the columns {header}. Rename the one with each {holds} to text. Without a "
            "header, each line must be an id, a tab and a text."
        )
    return found


def _id_column(
    header: Header, reader: SplitReader, first: Sequence[str], last: Sequence[str] = ()
) -> str | None:
    if reader.columns.id:
        return reader.id_column(header)
    found = header.find((*first, *ID_NAMES, *last))
    if found is None and reader.needs_id:
        raise UserError(
            f"The judgements name texts by their ids, and {header.path} has no column for those. Its columns "
            f"are {header}. Add one, or rename one, as id."
        )
    return found
