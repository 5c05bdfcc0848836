"""Which rows must be written and deleted to bring a cache level with its inputs."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from itertools import count, takewhile
from pathlib import Path

from bertlab.data.rows import as_id
from bertlab.data.sources.files import is_hidden, normal
from bertlab.errors import UserError, counted
from bertlab.inference.cache.inputs import Entry, File, Inputs
from bertlab.inference.cache.store import Id, Passage, PassageCache, key_of, text_digest

log = logging.getLogger(__name__)


class Changes:
    """Worked out without writing, so that a refusal changes nothing."""

    def __init__(self, cache: PassageCache, inputs: Inputs, remove: Iterable[Id]) -> None:
        self._cache, self._query, self._home = cache, cache.database.query, normal(cache.folder)
        # A file is the same if it stayed while the cache moved, or moved along with it.
        self._paths = {
            name: {normal(self._home / os.fsdecode(one)) for one in paths}
            for name, *paths in self._query("SELECT name, absolute, relative FROM sources")
        }
        self._names = {path: name for name, paths in self._paths.items() for path in paths}
        self._numbers = (one for one in count(cache.database.last_row) if not cache.keys_of(one))
        self._read: dict[str, Path] = {}

        replaced = {*map(self._source_of, inputs.replaced), *self._vanished(inputs)}
        self.deleted = {key for source in replaced for key in self._keys_from(source)}
        wanted: dict[str, Passage] = {}
        for key, passage in self._rows(inputs.entries):
            wanted.setdefault(key, passage)
        named = {
            self._source_of(one.file) for one in inputs.entries if one.file and not one.file.is_in_folder
        }
        for name in remove:
            self._remove(str(name), wanted, named)
        self.deleted -= wanted.keys()
        self.added: dict[str, Passage] = {}
        self.changed: dict[str, Passage] = {}
        for key, passage in wanted.items():
            if (stored := cache.at_key(key)) != passage:
                (self.changed if stored else self.added)[key] = passage
        for source in named - replaced:
            if left := set(self._keys_from(source)) - wanted.keys() - self.deleted:
                log.info(
                    "The cache keeps %s that %s no longer has. To delete them, add 'remove=[%s]'.",
                    counted(len(left), "passage"), source, source,
                )  # fmt: skip
        self._warn_of_moves()

    def __bool__(self) -> bool:
        return bool(self.added or self.changed or self.deleted)

    def record_sources(self) -> None:
        for name, path in self._read.items():
            paths = os.fsencode(path), os.fsencode(os.path.relpath(path, self._home))
            self._query("REPLACE INTO sources VALUES (?, ?, ?)", name, *paths)

    def _rows(self, entries: Iterable[Entry]) -> Iterator[tuple[str, Passage]]:
        places: Counter[str | None] = Counter()
        numbered: set[tuple[str | None, tuple[str, ...]]] = set()
        for entry in entries:
            source, own = entry.file and self._source_of(entry.file), entry.id
            places[source] += 1
            if entry.is_named_by_file:
                own = f"{source}#{places[source]}"
            elif own is None and (source, entry.texts) not in numbered:
                numbered.add((source, entry.texts))
                own = self._number_for(entry.texts, source)
            if own is None:
                continue
            if keys := self._cache.keys_of(own):
                self._check_owner(keys[0], entry, source)
                self.deleted.update(keys)  # It may have had more parts.
            for part, text in enumerate(entry.texts):
                yield key_of(own, part), Passage(own, text, source, entry.details)

    def _number_for(self, texts: tuple[str, ...], source: str | None) -> Id | None:
        """The one that it has, or a new one. None if the cache has the text for good, from no file."""
        statement = "SELECT id, source FROM passages WHERE digest = ? AND (source IS ? OR source IS NULL)"
        for key, holder in self._query(statement, text_digest(texts[0]), source):
            own = self._at(key).id
            if sorted(one.text for one in self._cache.passages([own])) == sorted(texts):
                return own if holder or key in self.deleted else None
        return next(self._numbers)

    def _check_owner(self, key: str, entry: Entry, source: str | None) -> None:
        """A file that is named may give an id a new text. A folder must not undo another input unawares."""
        if entry.file and entry.file.is_in_folder and key not in self.deleted:
            own, text, holder, _ = self._at(key)
            if holder != source and text not in entry.texts:
                raise UserError(
                    f"{entry.file.path} has the id {own!r}, which the cache has for another text, from "
                    f"{holder or 'no file'}. Give each passage its own id, or delete the other with remove=."
                )

    def _source_of(self, file: File) -> str:
        """A file keeps its name. A new one whose name is taken gets more of its path."""
        if file.path not in self._names:
            parts = os.fsencode(file.path.as_posix()).decode(errors="backslashreplace").split("/")
            longer = ("/".join(parts[-size:]) for size in range(file.name.count("/") + 1, len(parts) + 1))
            name = next(
                (one for one in longer if one not in self._paths), f"{file.name} ({len(self._paths)})"
            )
            self._names[file.path], self._paths[name] = name, {file.path}
        self._read[self._names[file.path]] = file.path
        return self._names[file.path]

    def _vanished(self, inputs: Inputs) -> Iterator[str]:
        """A hidden file came by its name, and a link that leads nowhere may be to an unmounted drive."""
        for folder, found in inputs.folders.items():
            for name, paths in self._paths.items():
                inside = [path for path in paths if path.is_relative_to(folder)]
                if inside and found.isdisjoint(inside):
                    path = inside[0]
                    is_unseen = is_hidden(path.relative_to(folder)) and path.exists()
                    if not (is_unseen or any(one.is_symlink() and not one.exists() for one in path.parents)):
                        yield name

    def _warn_of_moves(self) -> None:
        """What is deleted from a folder that has moved would go on answering under its old name."""
        statement = "SELECT id, source FROM passages WHERE digest = ?"
        holders = {
            source
            for text in {passage.text for passage in self.added.values()}
            for key, source in self._query(statement, text_digest(text))
            if source in self._paths and key not in self.deleted
        }
        if gone := sorted(one for one in holders if not any(map(os.path.exists, self._paths[one]))):
            log.warning(
                "The cache has some of this text from %s that can no longer be found, such as %s. If the "
                "input has moved, delete its old name with remove=, or those passages go on answering.",
                counted(len(gone), "file"), gone[0],
            )  # fmt: skip

    def _remove(self, name: str, wanted: dict[str, Passage], named: set[str]) -> None:
        """Even if a folder that is being indexed has it. But a file that is `named` as input is replaced."""
        ids = {name, as_id(name, "remove")}  # A command line does not tell 7 from "7".
        keys = [key for own in ids for key in self._cache.keys_of(own)]
        keys += [key for own in ids for key in takewhile(wanted.get, map(partial(key_of, own), count()))]
        sources = set() if keys else self._sources_named(name)
        if not (keys or sources):
            endings = [one for one in self._paths if one.endswith(f"/{name}")]
            near = endings or get_close_matches(name, self._paths, n=1)
            raise UserError(
                f"The cache {self._cache.folder} has no id and no source {name!r}, so nothing is changed."
                + (f" Did you mean {near[0]}?" if near else "")
            )
        self.deleted.update(keys, *map(self._keys_from, sources))
        if unwanted := sources - named:
            keys += [key for key, passage in wanted.items() if passage.source in unwanted]
        for key in keys:
            wanted.pop(key, None)

    def _sources_named(self, name: str) -> set[str]:
        """By itself, its path or a folder of either."""
        place, stem = normal(name), name.rstrip("/")
        if Path.cwd().is_relative_to(place):  # A stray "." or "/" should not empty the cache.
            return set()
        by_name = {one for one in self._paths if f"{one}/".startswith(f"{stem}/")}
        return by_name or {one for path, one in self._names.items() if path.is_relative_to(place)}

    def _keys_from(self, source: str) -> list[str]:
        return [key for (key,) in self._query("SELECT id FROM passages WHERE source = ?", source)]

    def _at(self, key: str) -> Passage:
        if (passage := self._cache.at_key(key)) is None:
            raise self._cache.database.damage(f" at the passage with the id {key}")
        return passage
