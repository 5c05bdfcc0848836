"""Raw text in its many layouts, as a stream of documents."""

import mimetypes
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bertlab.data.columns import Columns, Header
from bertlab.data.corpus.locations import corpus_order
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.formats.excel import WORKBOOK_MAGICS
from bertlab.data.formats.json import starts_like_json
from bertlab.data.formats.parquet import PARQUET_MAGIC
from bertlab.data.formats.text import BinaryFile, EmptyFile, TextFile, first_bytes, format_suffix
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow, Row, as_text
from bertlab.data.sources import Source, open_files
from bertlab.data.sources.files import expand, select, walk
from bertlab.data.texts import text_columns, text_layout
from bertlab.errors import UserError

LONGEST_DOCUMENT = 1_000_000  # Characters. A longer one goes on as a new document, which bounds memory.

_WIKI_TAG = re.compile(r"<doc\s[^>]*>|</doc>")
_MEDIA = ("image/", "audio/", "video/", "font/", "application/pdf")

_Lines = Iterator[str | None]  # None is where the file's own layout ends a document.


class Documents:
    """Can be read any number of times, always in the same order. A document's lines are never blank."""

    def __init__(self, settings: CorpusSettings) -> None:
        self._document_per = settings.document_per
        self._expects_a_table = bool(settings.text_column != "text" or settings.columns or settings.sheet)
        self._has_a_table = False
        self.skipped: list[Path] = []
        files: dict[Path, Path] = {}  # By where they really are, so that none is read twice.
        for name in [settings.input] if isinstance(settings.input, str) else settings.input:
            for file in self._find(name, Path(settings.out).expanduser().resolve()):
                files.setdefault(file.resolve(), file)
        source = Source(tuple(files.values()), str(settings.input), settings.encoding)
        columns = Columns().named(text=None if settings.text_column == "text" else settings.text_column)
        self._reader = SplitReader(source.laid_out(settings.columns, settings.sheet), columns, labelled=False)

    def __iter__(self) -> Iterator[str]:
        for path in self._reader.source.files:
            yield from _group(self._lines(path), self._document_per)
        if self._expects_a_table and not self._has_a_table:
            raise UserError(
                "text_column and sheet are for tables, but the input is plain text. Leave them out."
            )

    def _find(self, name: str, out: Path) -> Iterable[Path]:
        """Only what a folder or a glob brings along may be skipped, not a file that the user named."""
        path = Path(name).expanduser()
        if not path.is_dir() and (path.exists() or not re.search(r"[*?\[]", name)):
            return open_files(name).files
        found = []
        for match in expand(name, corpus_order):
            if match.resolve() == out:
                raise UserError(f"out={out} is also the input. Give the shards a folder of their own.")
            found += walk(match, corpus_order, without=out) if match.is_dir() else [match]
        files, skipped = select(found, _why_no_text)
        self.skipped += skipped
        return files

    def _lines(self, path: Path) -> _Lines:
        file = None if _is_binary_table(path) else self._reader.text_file(path)
        if file and not (
            self._expects_a_table or format_suffix(path) in TABLE_SUFFIXES or starts_like_json(file)
        ):
            return _text_lines(file)
        header, rows = self._reader.table(path, text_layout(pairs=False))
        if file and header.is_plain_text:
            return _text_lines(file)
        self._has_a_table = True
        return _row_lines(header, rows, self._reader)


def _is_binary_table(path: Path) -> bool:
    """A workbook goes by its name too, as other files in a folder may be zip archives as well."""
    magic = first_bytes(path, 4)
    return magic == PARQUET_MAGIC or (magic in WORKBOOK_MAGICS and format_suffix(path) in TABLE_SUFFIXES)


def _why_no_text(path: Path) -> str | None:
    """Only files that hold no text at all. Text that is hard to read is an error, lest it be lost."""
    if not path.is_file() or (mimetypes.guess_type(path.name)[0] or "").startswith(_MEDIA):
        return "is not a text file"
    try:
        if not _is_binary_table(path):
            TextFile(path)
    except EmptyFile:
        return "is empty"
    except BinaryFile:
        return "is not a text file"
    except UserError:  # It is for the reading to report, which may know the encoding.
        pass
    return None


def _text_lines(file: TextFile) -> _Lines:
    is_wiki = bool(_WIKI_TAG.match(file.start))  # WikiExtractor leaves blank lines within an article.
    for number, line in file.lines():
        try:
            line = as_text(line, "the line").strip()
        except BrokenRow:
            raise UserError(
                f"{file.path}, line {number}: not valid {file.encoding}. Fix the line, or set data.encoding."
            ) from None
        ends_document = _WIKI_TAG.fullmatch(line) if is_wiki else not line
        yield None if ends_document else line


def _row_lines(header: Header, rows: Iterable[Row], reader: SplitReader) -> _Lines:
    column = None
    for row in rows:
        try:
            if row.problem:
                raise BrokenRow(row.problem)
            column = column or text_columns(header, reader, pairs=False)[0]
            yield from map(str.strip, row.text(column).splitlines())
        except BrokenRow as problem:
            reader.report(row.where, problem)
        yield None


def _group(lines: _Lines, document_per: str) -> Iterator[str]:
    document: list[str] = []
    size = 0
    for line in lines:
        if line:
            document.append(line)
            size += len(line)
        is_over = document_per == "line" or (document_per == "auto" and line is None)
        if document and (is_over or size >= LONGEST_DOCUMENT):
            yield "\n".join(document)
            document, size = [], 0
    if document:
        yield "\n".join(document)
