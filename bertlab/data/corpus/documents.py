"""Raw text in its many layouts, as a stream of documents."""

import logging
import mimetypes
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bertlab.data.columns import Columns, Header
from bertlab.data.corpus.locations import expand, in_natural_order
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.data.formats.excel import WORKBOOK_MAGICS, WORKBOOK_SUFFIXES
from bertlab.data.formats.parquet import PARQUET_MAGIC
from bertlab.data.formats.text import TextFile, encoding_notice, open_bytes
from bertlab.data.reader import SplitReader
from bertlab.data.rows import BrokenRow, Row, as_text
from bertlab.data.sources import Source, format_suffix, open_files
from bertlab.data.texts import text_column, text_table
from bertlab.errors import UserError, counted

log = logging.getLogger(__name__)

LONGEST_DOCUMENT = 1_000_000  # Characters. A longer one goes on as a new document, which bounds memory.

_RECORD_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", *WORKBOOK_SUFFIXES)
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_WIKI_TAG = re.compile(r"<doc\s[^>]*>|</doc>")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_MEDIA = ("image/", "audio/", "video/", "font/", "application/pdf")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")

_Lines = Iterator[str | None]  # None is where the file's own layout ends a document.


class Documents:
    """Can be read any number of times, always in the same order. A document's lines are never blank."""

    def __init__(self, settings: CorpusSettings) -> None:
        self._settings = settings
        self.skipped: dict[Path, str] = {}
        self._encodings: dict[Path, str | None] = {}  # None for Parquet and workbooks.
        self._notices: dict[str, list[str]] = defaultdict(list)  # For each encoding other than UTF-8.
        self._topics_raised: set[str] = set()
        self._describes_a_table = bool(settings.text_column != "text" or settings.columns or settings.sheet)
        self._has_tables = False
        names = [settings.input] if isinstance(settings.input, str) else settings.input
        seen = set()
        with _own_key_names():
            for path, is_named in (found for name in names for found in self._find(name)):
                if path.resolve() not in seen:
                    seen.add(path.resolve())
                    self._admit(path, is_named=is_named)
        for path, reason in self.skipped.items():
            log.warning("Skipped %s: it %s.", path, reason)
        for first, *others in self._notices.values():
            more = f" The same holds for {counted(len(others), 'more file')}." if others else ""
            log.warning("%s%s", first.replace("data.encoding", "encoding"), more)

    def __iter__(self) -> Iterator[str]:
        with _own_key_names():
            for path, encoding in self._encodings.items():
                yield from _group(self._lines(path, encoding), self._settings.document_per)
        if self._describes_a_table and not self._has_tables:
            raise UserError(
                "text_column and sheet are for tables, but the input is plain text. Leave them out."
            )

    def _find(self, name: str) -> Iterator[tuple[Path, bool]]:
        """Each file, and whether the user named it rather than a folder or pattern that holds it."""
        path = Path(name).expanduser()
        if not path.is_dir() and (path.exists() or not re.search(r"[*?\[]", name)):
            yield from ((file, True) for file in open_files(name).files)
            return
        out = Path(self._settings.out).expanduser().resolve()
        for match in expand(name):
            if match.resolve() == out:
                raise UserError(f"out={out} is also the input. Give the shards a folder of their own.")
            yield from ((file, False) for file in (_walk(match, out) if match.is_dir() else [match]))

    def _admit(self, path: Path, *, is_named: bool) -> None:
        if not is_named and _NOTES.fullmatch(path.name):
            self.skipped[path] = "describes the corpus"
        elif path.is_file() and _is_binary_table(path):
            self._encodings[path] = None
        elif reason := _why_no_text(path):
            if is_named:
                raise UserError(f"{path} {reason}. Give plain text, or a table such as a CSV file.")
            self.skipped[path] = reason
        else:
            file = TextFile(path, self._settings.encoding)
            self._encodings[path] = file.encoding
            if not self._settings.encoding and (notice := encoding_notice(file)):
                self._notices[file.encoding].append(notice)

    def _lines(self, path: Path, encoding: str | None) -> _Lines:
        settings = self._settings
        file = TextFile(path, encoding) if encoding else None
        if file and not (self._describes_a_table or _has_records(file)):
            return _text_lines(file)
        source = Source((path,), str(path), encoding, topics_raised=self._topics_raised)
        named = Columns().named(text=None if settings.text_column == "text" else settings.text_column)
        reader = SplitReader(source.laid_out(settings.columns, settings.sheet), named, labelled=False)
        header, records = text_table(reader, path)
        if file and header.is_plain_text:
            return _text_lines(file)
        self._has_tables = True
        return _record_lines(header, records, reader)


def _has_records(file: TextFile) -> bool:
    return format_suffix(file.path) in _RECORD_SUFFIXES or bool(_JSON_START.match(file.start))


def _is_binary_table(path: Path) -> bool:
    """A workbook goes by its name too, as other files in a folder may be zip archives as well."""
    with open_bytes(path) as file:
        magic = file.read(4)
    return magic == PARQUET_MAGIC or (magic in WORKBOOK_MAGICS and format_suffix(path) in _RECORD_SUFFIXES)


def _walk(folder: Path, out: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.")

    files, visited = [], {out}
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if Path(parent).resolve() in visited:
            folders.clear()
            continue
        visited.add(Path(parent).resolve())
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return in_natural_order(files)


def _why_no_text(path: Path) -> str | None:
    """Only files that hold no text at all. Text that is hard to read is an error, lest it be lost."""
    if not path.is_file():
        return "is not a regular file"
    with open_bytes(path) as file:
        head = file.read(4096)
    if len(head) < 4096 and not head.strip():
        return "is empty"
    if (mimetypes.guess_type(path.name)[0] or "").startswith(_MEDIA):
        return "is not a text file"
    # UTF-16 and UTF-32 text has zero bytes too, but starts with a mark or with Latin letters.
    for encoding in ("latin-1", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = head.decode(encoding, "replace")
        is_clean = len(_CONTROL.findall(text)) + text.count("\ufffd") <= 2 + len(text) // 100
        if is_clean and (encoding == "latin-1" or text[0] == "\ufeff" or max(text[:16]) <= "ÿ"):
            return None
    return "is not a text file"


def _text_lines(file: TextFile) -> _Lines:
    is_wiki = bool(_WIKI_TAG.match(file.start))  # WikiExtractor leaves blank lines within an article.
    for number, line in file.lines():
        try:
            line = as_text(line, "the line").strip()
        except BrokenRow:
            raise UserError(
                f"{file.path}, line {number}: not valid {file.encoding}. Fix the line, or set encoding=NAME."
            ) from None
        ends_document = _WIKI_TAG.fullmatch(line) if is_wiki else not line
        yield None if ends_document else line


def _record_lines(header: Header, records: Iterable[Row], reader: SplitReader) -> _Lines:
    column = None
    for record in records:
        try:
            if record.problem:
                raise BrokenRow(record.problem)
            column = column or text_column(header, reader)
            yield from map(str.strip, record.text(column).splitlines())
        except BrokenRow as problem:
            raise UserError(f"{record.where}: {problem}. Fix or remove it.") from None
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


@contextmanager
def _own_key_names() -> Iterator[None]:
    """The shared file readers advise keys such as `data.encoding`, which here have names of their own."""
    try:
        yield
    except UserError as error:
        message = re.sub(r"data\.(encoding|columns|sheet)\b", r"\1", str(error))
        raise UserError(message.replace("data.text=", "text_column=")) from None
