"""What relevance judgements refer to: a corpus, queries and a first stage's run, as in BEIR and TREC."""

import heapq
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bertlab.data.columns import ID_NAMES, Header, Table
from bertlab.data.formats.csv import first_lines, read_delimited
from bertlab.data.formats.table import HeaderHints, is_empty
from bertlab.data.formats.text import TextFile
from bertlab.data.reader import Layout, Parser, SplitReader
from bertlab.data.rows import BrokenRow, Row, as_id, as_number, shown
from bertlab.data.sources import Source
from bertlab.errors import UserError

Id = str | int

QUERY_NAMES = ("query", "question", "anchor", "claim")
PASSAGE_NAMES = (
    *("passage", "text", "context", "sentence", "contents", "content", "body"),
    *("text_pair", "document", "doc", "answer"),
)
QUERY_ID_NAMES = ("query_id", "qid", "question_id", "topic_id")
PASSAGE_ID_NAMES = ("passage_id", "corpus_id", "sentence_id", "pid")
DOCUMENT_ID_NAMES = ("doc_id", "document_id", "docno")  # They may be shared by a document's passages.

_ID = re.compile(r"\S*\d\S*")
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


def read_queries(reader: SplitReader) -> Iterator[tuple[Id, str]]:
    """Each query's id and text, from a table or from plain lines."""
    names = (*QUERY_NAMES, "text")

    def parser_for(header: Header) -> Parser[tuple[Id, str]]:
        column = _text_column(header, reader, names, "query")
        ids = None if reader.columns.id else _id_column(header, reader, QUERY_ID_NAMES)
        return lambda row, usual: (id_in(row, ids) if ids else usual, row.text(column).strip())

    layout = Layout((*names, *QUERY_ID_NAMES), plain_columns=("text",), own_format=ids_and_texts)
    return replace(reader, labelled=False).parse(layout, parser_for)


def read_corpus(reader: SplitReader) -> Iterator[tuple[Id | None, str]]:
    """Each passage's id, if it has one, and its text. A title goes before it, unless a column is named."""
    hashes: dict[Id, int] = {}  # Of each id's text.

    def parser_for(header: Header) -> Parser[tuple[Id | None, str]]:
        column = _text_column(header, reader, PASSAGE_NAMES, "passage")
        title = None if isinstance(reader.columns.text, str) else header.find(["title"])
        ids = _id_column(header, reader, PASSAGE_ID_NAMES, DOCUMENT_ID_NAMES)

        def parse(row: Row, _: Id) -> tuple[Id | None, str]:
            heading = row.text(title).strip() if title and row.value(title) else ""
            own, text = id_in(row, ids) if ids else None, f"{heading} {row.text(column)}".strip()
            if own is not None and hashes.setdefault(own, hash(text)) != hash(text):
                raise BrokenRow(f"an earlier row has the {ids} {own!r} too, and each passage needs its own")
            return own, text

        return parse

    names = (*PASSAGE_NAMES, *PASSAGE_ID_NAMES, *DOCUMENT_ID_NAMES, "title")
    layout = Layout(names, plain_columns=("text",), own_format=ids_and_texts)
    return replace(reader, labelled=False).parse(layout, parser_for)


def read_run(source: Source, depth: int) -> dict[Id, list[Id]]:
    """Each query's best passages, in trec_eval's order: by score if there is one, whatever the ranks say."""

    def parser_for(header: Header) -> Parser[tuple[Id, Id, float]]:
        if list(header.names) not in (_TREC_COLUMNS[6], _MS_MARCO_RUN):
            raise UserError(
                f"{header.path} should have TREC's lines, QUERY_ID Q0 PASSAGE_ID RANK SCORE NAME, or "
                "MS MARCO's, QUERY_ID PASSAGE_ID RANK, with rank 1 in the first line."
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
            return id_in(row, "query_id"), id_in(row, "passage_id"), sign * number

        return parse

    scores: dict[Id, dict[Id, float]] = {}
    layout = Layout((), own_format=lambda file, hints: trec(file, hints) or _ms_marco_run(file))
    for query, passage, score in SplitReader(source, labelled=False).parse(layout, parser_for):
        scores.setdefault(query, {})[passage] = score
    return {
        query: heapq.nlargest(depth, own, key=lambda passage: (own[passage], str(passage)))
        for query, own in scores.items()
    }


def trec(file: TextFile, hints: HeaderHints) -> Table | None:
    """TREC's judgements or a run, whose fields any white space divides."""
    first = file.first_line.split()
    names = _TREC_COLUMNS.get(len(first))
    if hints.given or not names or not re.fullmatch(r"Q?[\d.]+", first[1]) or as_number(first[3]) is None:
        return None
    return _fields(file, names) if re.search(r"\d", first[0] + first[2]) else None


def _ms_marco_run(file: TextFile) -> Table | None:
    """Its first line has rank 1. A third field that is anything else may be a score, where more is better."""
    first = file.first_line.split()
    return _fields(file, _MS_MARCO_RUN) if first[2:] == ["1"] else None


def ids_and_texts(file: TextFile, hints: HeaderHints) -> Table | None:
    """MS MARCO's queries and passages, whose table has no header."""
    top = [splits["\t"] for splits in first_lines(file).values() if not is_empty(splits["\t"])]
    if hints.given or not all(_ID.fullmatch(cells[0]) and cells[1:] and is_empty(cells[2:]) for cells in top):
        return None
    return read_delimited(file, HeaderHints((), hints.warn, given=["id", "text"]))


def id_in(row: Row, column: str) -> Id:
    if (value := row.value(column)) is None:
        raise BrokenRow(f"its id ({column!r}) is missing")
    return as_id(value, column)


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
        raise UserError(f"{header.path} has the columns {header}. Rename the one with each {holds} to text.")
    return found


def _id_column(
    header: Header, reader: SplitReader, first: Sequence[str], last: Sequence[str] = ()
) -> str | None:
    found = header.find((*first, *ID_NAMES, *last))
    if found is None and reader.needs_id:
        raise UserError(
            f"The judgements name texts by their ids, and {header.path} has no column for those. Its columns "
            f"are {header}. Add one, or rename one, as id."
        )
    return found
