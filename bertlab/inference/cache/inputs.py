"""Folders, documents and tables as the entries of a cache."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertlab.config.settings import InputSettings
from bertlab.data.columns import Given, Header, candidates, plain
from bertlab.data.documents import Splitter, source_name
from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.formats.markup import DOCUMENT_SUFFIXES, MARKUP_SUFFIXES, read_document
from bertlab.data.formats.text import NoExamples, format_suffix
from bertlab.data.rows import Row, is_blank
from bertlab.data.sources import Source, folders_and_files
from bertlab.data.sources.files import normal, walk
from bertlab.errors import UserError, counted
from bertlab.inference.cache.store import Id

log = logging.getLogger(__name__)

_MOST_NAMED = 10


class File(NamedTuple):
    path: Path  # Absolute, with its links as the user went by them.
    name: str  # Its passages' source, unless a cache has that name for another file.
    is_in_folder: bool


class Entry(NamedTuple):
    """A passage on its way into a cache."""

    id: Id | None
    texts: tuple[str, ...]  # Several for a row that is too long.
    file: File | None = None
    details: str | None = None
    is_named_by_file: bool = False  # Whether its id is SOURCE#N, rather than the next free number.


@dataclass
class Inputs:
    entries: list[Entry] = field(default_factory=list)
    replaced: list[File] = field(default_factory=list)  # They have no passages but these entries.
    folders: dict[Path, set[Path]] = field(default_factory=dict)  # With all their files, read or not.


@dataclass(frozen=True)
class InputReader:
    passages_in: Callable[[Source], Iterable[tuple[Any, str]]]  # Of a table.
    documents: Splitter
    rows: Splitter | None  # None leaves each row whole.
    data: InputSettings
    keep: Given = "all"

    def read(self, given: str | Sequence[str], cache: Path | None = None) -> Inputs:
        """All of it, before a cache is touched: input that is refused halfway should change nothing."""
        inputs, (folders, files) = Inputs(), folders_and_files(given)
        for folder in map(normal, folders):
            self._read_folder(folder, cache, inputs)
        seen = {file.path for file in inputs.replaced}
        for path in (path for path in map(normal, files) if path not in seen):
            file = File(path, source_name(path, path), is_in_folder=False)
            inputs.entries += (entries := self._entries(file, is_alone=len(files) == 1 and not folders))
            # A table with ids may be just the latest additions, and so may one without rows.
            if format_suffix(path) in MARKUP_SUFFIXES or {one.id for one in entries} == {None}:
                inputs.replaced.append(file)
        holder = given if isinstance(given, str) else ", ".join(given)
        if not inputs.entries:
            raise UserError(f"{holder} has no passages. Check the export that made it.")
        check_ids([one for one in inputs.entries if not one.is_named_by_file], holder)
        return inputs

    def _read_folder(self, folder: Path, cache: Path | None, inputs: Inputs) -> None:
        """One file that cannot be read should not keep thousands from being indexed."""
        if cache and cache.resolve() == folder.resolve():
            raise UserError(f"{folder} cannot be both the input and the cache. Choose another out=FOLDER.")
        found = walk(folder, without=cache and cache.resolve())
        inputs.folders[folder] = set(found)
        known = [path for path in found if format_suffix(path) in (*DOCUMENT_SUFFIXES, *TABLE_SUFFIXES)]
        has_documents = any(format_suffix(path) in DOCUMENT_SUFFIXES for path in known)
        before, seen, problems = len(inputs.entries), {file.path for file in inputs.replaced}, []
        for path in (path for path in known if path not in seen):
            file = File(path, source_name(path, folder), is_in_folder=True)
            try:
                if not path.is_file():
                    raise UserError(f"{path} is a broken link, a pipe or a device.")
                inputs.entries += self._entries(file, is_alone=False)
                inputs.replaced.append(file)
            except UserError as error:
                if not has_documents:
                    raise
                problems.append(error)
        if len(inputs.entries) == before and seen.isdisjoint(known):
            cause = problems[0] if problems else "It should hold Markdown, HTML, text or tables."
            raise UserError(f"The folder {folder} has no passages, so nothing is changed. {cause}")
        for problem in problems[:_MOST_NAMED]:
            log.warning("Skipped a file, and kept any passages that it had: %s", problem)
        if problems[_MOST_NAMED:]:
            log.warning("Skipped %s likewise.", counted(len(problems) - _MOST_NAMED, "more file"))
        if others := sorted({format_suffix(path) or path.name for path in set(found) - set(known)}):
            count = counted(len(found) - len(known), "file")
            log.info("Passed over %s of other kinds: %s.", count, ", ".join(others[:_MOST_NAMED]))

    def _entries(self, file: File, *, is_alone: bool) -> list[Entry]:
        """A text file that is named by itself has a passage in each line."""
        if format_suffix(file.path) in (DOCUMENT_SUFFIXES if file.is_in_folder else MARKUP_SUFFIXES):
            document = read_document(file.path, self.data.encoding)
            return [
                Entry(None, (one.text,), file, self._details(document.fields, one.heading, one.title), True)
                for one in self.documents.excerpts(document)
            ]
        try:
            return list(self._rows(file))
        except NoExamples:
            if is_alone:
                raise
            return []

    def _rows(self, file: File) -> Iterator[Entry]:
        read: deque[tuple[Header, Row]] = deque()
        source = Source((file.path,), str(file.path), self.data.encoding)
        for own, text in self.passages_in(
            replace(source.laid_out(self.data.columns, self.data.sheet), rows_read=read)
        ):
            # A family of one's own need not make one passage of each row.
            cells = _other_cells(read[0][1].cells, own, text) if len(read) == 1 else {}
            read.clear()
            named = {plain(name): value for name, value in cells.items() if isinstance(value, str)}
            details = self._details(cells, named.get("heading") or named.get("title"))
            texts = tuple(self.rows.parts(text) or [text]) if self.rows else (text,)
            yield Entry(own, texts, file, details, own is None and file.is_in_folder)

    def _details(self, cells: Mapping[str, Any], heading: str | None, title: str | None = None) -> str | None:
        wanted = None if self.keep == "all" else set(map(plain, candidates(self.keep, ())))
        details = {
            name: None if is_blank(value) else value
            for name, value in cells.items()
            if wanted is None or plain(name) in wanted
        }
        details |= {name: text for name, text in (("title", title), ("heading", heading)) if text}
        # Parquet has dates and decimals, and JSON from Python may have NaN at any depth, or half a character.
        strict = json.loads(json.dumps(details, default=str), parse_constant=lambda _: None)
        return json.dumps(strict, ensure_ascii=False).encode(errors="replace").decode() if details else None


def check_ids(entries: Iterable[Entry], holder: str) -> None:
    """Passages without ids get numbers, which those of the others could collide with."""
    texts: dict[Id | None, tuple[str, ...]] = {}
    for own, parts, *_ in entries:
        if texts.setdefault(own, parts) != parts and own is not None:
            raise UserError(f"{holder} has two passages with the id {own!r}. Give each passage its own id.")
        if None in texts and len(texts) > 1:
            raise UserError(
                f"{holder} has passages with an id and others without (see {parts[0][:40]!r}). "
                "Give ids to all."
            )


def _other_cells(cells: Mapping[str, Any], own: Id | None, text: str) -> dict[str, Any]:
    """Without the id and the cell that the text is from, which a title may lead."""
    spelt = {name: str(value).strip() for name, value in cells.items()}
    body = max((one for one in spelt.values() if text.strip().endswith(one)), key=len, default=None)
    return {
        name: cells[name]
        for name, one in spelt.items()
        if one != body and not (plain(name) == "id" and one == str(own))
    }
