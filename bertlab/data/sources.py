"""Where a split's files are: given by the user, in a task's folder, or on the Hub."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from bertlab.data.formats.excel import WORKBOOK_SUFFIXES
from bertlab.data.formats.fasttext import class_of, root_of_classes
from bertlab.data.formats.json import splits_within
from bertlab.data.formats.parquet import is_parquet
from bertlab.data.formats.text import TextFile, open_bytes
from bertlab.data.hub import (
    HubSnapshot,
    HubUnavailable,
    name_among,
    split_files,
    split_suggested_by,
    splits_of,
)
from bertlab.errors import UserError

GROUPS = ("middle", "high")  # RACE's parts, which are scored apart.

_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".txt", *WORKBOOK_SUFFIXES)
_NOTES = ("readme", "license", "licence")
_HUB_PREFIX = "hf://datasets/"
_HUB_FORM = f"{_HUB_PREFIX}OWNER/NAME[@REVISION][/CONFIG[/SPLIT]]"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)


class SplitNotFound(UserError):
    """A named task's split is neither on disk nor to be had from the Hub."""


@dataclass(frozen=True)
class Benchmark:
    """Where a named task's data lies."""

    name: str
    folders: Sequence[str]  # Under the data root, in any letter case.
    files: Mapping[str, Sequence[str]]  # For each split, the names that its file or folder may have.
    hub: str | None = None
    hub_splits: Mapping[str, str | Sequence[str]] = field(default_factory=dict)  # As "config/split".
    quoting: bool = True  # False if a quote in the original TSV files is ordinary text.
    header: Sequence[str] | None = None  # Column names for files that have no header line.


@dataclass(frozen=True)
class Source:
    """The local files of one split, in reading order, and how to read them."""

    files: tuple[Path, ...]
    description: str
    encoding: str | None = None
    quoting: bool = True  # False: quotes in a TSV file are text. True: the file's content decides.
    header: Sequence[str] | None = None
    is_benchmark: bool = False  # A named task's published files, as opposed to the user's own.
    split: str = "train"  # Which one to take from a file that holds several.
    column_names: Sequence[str] | None = None  # `data.columns`.
    sheet: str | None = None
    beside: Mapping[str, "Source"] = field(default_factory=dict)  # What its rows refer to, such as a corpus.
    # Files are read several times, and the user is told each thing about them once.
    topics_raised: set[str] = field(default_factory=set, compare=False, repr=False)

    def laid_out(self, column_names: Sequence[str] | None, sheet: str | None) -> "Source":
        return replace(self, column_names=column_names, sheet=sheet)

    @cached_property
    def class_root(self) -> Path | None:
        """The folder that has a folder of texts for each class, if that is what these files are."""
        are_tables = self.is_benchmark or self.header or self.column_names
        return None if are_tables else root_of_classes(self.files, self.encoding)

    def fingerprint(self) -> str:
        """A hash of all that decides what is read. Moving the files does not change it."""
        settings = (self.encoding, self.quoting, list(self.header or ()), self.is_benchmark)
        digest = hashlib.sha256(repr(settings).encode())
        # What only some sources have is added only for those, so that the others' stored digests hold.
        if self.column_names or self.sheet:
            digest.update(repr((list(self.column_names or ()), self.sheet)).encode())
        for path in self.files:
            if self.class_root:
                digest.update(repr(class_of(path, self.class_root)).encode())
            elif self._holds_splits(path):
                digest.update(self.split.encode())
            content = hashlib.sha256()
            with open_bytes(path) as file:
                while chunk := file.read(1 << 20):
                    content.update(chunk)
            digest.update(repr((format_suffix(path), group_of(path), content.hexdigest())).encode())
        for name, other in self.beside.items():
            digest.update(f"{name} {other.fingerprint()}".encode())
        return digest.hexdigest()

    def _holds_splits(self, path: Path) -> bool:
        is_json = format_suffix(path) == ".json" and not is_parquet(path)
        return is_json and bool(splits_within(TextFile(path, self.encoding)))


def format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def group_of(path: Path) -> str | None:
    folder = path.absolute().parent.name.lower()
    return folder if folder in GROUPS else None


def find_split(
    benchmark: Benchmark, split: str, directory: str | None, *, encoding: str | None = None, hub: bool = True
) -> Source:
    """A named task's split: from `directory` if given, else from the data root, else from the Hub."""
    if split not in benchmark.files and split not in benchmark.hub_splits:
        raise SplitNotFound(f"{benchmark.name} has no {split} split. It has {', '.join(benchmark.files)}.")
    root = Path(directory or os.environ.get("BERTLAB_DATA") or "data").expanduser()
    if directory and not root.is_dir():
        raise SplitNotFound(f"data.dir={directory} is not a folder. For a single file use data.train=FILE.")
    folders = [found for name in benchmark.folders if (found := _any_case(root, name)) and found.is_dir()]
    folders += [root] if directory else []
    names = benchmark.files.get(split, ())
    if found := _first_found(folders, names):
        files = tuple(_files_in(found))
        return Source(
            files, str(found), encoding, benchmark.quoting, benchmark.header, is_benchmark=True, split=split
        )

    places = folders or [root / name for name in benchmark.folders]
    looked = (
        f"Found no {split} split of {benchmark.name}: looked for {' or '.join(names) or 'it'} "
        f"in {', '.join(map(str, dict.fromkeys(places)))}."
    )
    fix = "Put the original files there, or name their folder with data.dir=FOLDER"
    if any(_any_case(folder, "msr_paraphrase_train.txt") for folder in folders) and split != "test":
        fix = (
            "msr_paraphrase_train.txt is there, but not yet split: GLUE's dev.tsv is the pairs listed "
            "in dev_ids.tsv, and train.tsv is the rest. Add those two files"
        )
    # Local and Hub splits of one task are never mixed, unless the split is a download of its own.
    is_local = directory or _first_found(folders, chain(*benchmark.files.values()))
    is_separate_download = any(name.startswith("../") for name in names)
    if not (hub and benchmark.hub and split in benchmark.hub_splits):
        raise SplitNotFound(f"{looked} {fix}.")
    if is_local and not is_separate_download:
        remove = "leave out data.dir" if directory else "move that folder away"
        raise SplitNotFound(f"{looked} {fix}; or {remove} to use {benchmark.hub} from the Hub.")
    try:
        return _hub_split(benchmark.hub, benchmark.hub_splits[split], encoding, split)
    except HubUnavailable as error:
        raise SplitNotFound(
            f"{looked} {error}\n{fix} (BERTLAB_DATA sets the data root); "
            f"or run once where the Hub can be reached, which downloads and caches {benchmark.hub}."
        ) from None


def open_files(
    given: str | Path | Sequence[str],
    *,
    benchmark: Benchmark | None = None,
    split: str = "train",
    encoding: str | None = None,
) -> Source:
    """The files that the user named: paths, folders, globs or Hub data sets.

    They may have been saved again since their download, so their content decides what a quote means.
    """
    names = [given] if isinstance(given, str | os.PathLike) else list(given)
    if not names:
        raise UserError(f"The list of files for the {split} split is empty.")
    found = [_resolve(str(name), split) for name in names]
    files = dict.fromkeys(path for it in found for path in it.files)
    description = ", ".join(it.description for it in found[:3]) + (", ..." if len(names) > 3 else "")
    header = benchmark.header if benchmark else None
    return Source(tuple(files), description, encoding, header=header, split=split)


def check_present(given: str | Sequence[str]) -> None:
    """Refuse a mistyped path before a model is loaded, whatever kind of file it should be."""
    for name in [given] if isinstance(given, str) else given:
        path = Path(name).expanduser()
        if not (path.exists() or glob.glob(str(path), recursive=True)):  # noqa: PTH207
            _resolve(name, "test")


def hub_sibling(given: str | Sequence[str], split: str, *, encoding: str | None = None) -> Source | None:
    """The dev or test split of the Hub data set that `given` names, if it has one."""
    names = [given] if isinstance(given, str | os.PathLike) else list(given)
    if len(names) != 1 or not (address := _hub_address(str(names[0]))):
        return None
    snapshot, parts = HubSnapshot(address.repo, address.revision), address.parts
    if "/".join(parts) in snapshot.files:
        return None
    splits = splits_of(snapshot, parts[0] if parts else None)
    name = name_among(splits, split)
    if name is None or (parts[1:] and name_among(splits, parts[1]) == name):
        return None
    files = snapshot.download(split_files(splits, name, address.repo))
    description = f"{_HUB_PREFIX}{'/'.join([address.repo, *parts[:1]])} ({name}, commit {snapshot.commit})"
    return Source(tuple(files), description, encoding, split=split)


def _first_found(folders: Sequence[Path], names: Iterable[str]) -> Path | None:
    found = (_any_case(folder, name + end) for name in names for folder in folders for end in ("", ".gz"))
    return next(filter(None, found), None)


def _hub_split(repo: str, parts: str | Sequence[str], encoding: str | None, split: str) -> Source:
    parts = [parts] if isinstance(parts, str) else list(parts)
    address = _parsed(_HUB_PREFIX + repo)
    snapshot = HubSnapshot(address.repo, address.revision)
    files = []
    for part in parts:
        config, _, name = part.rpartition("/")
        files += snapshot.download(split_files(splits_of(snapshot, config or None), name, repo))
    description = f"{_HUB_PREFIX}{repo}/{' + '.join(parts)} (commit {snapshot.commit})"
    return Source(tuple(files), description, encoding, is_benchmark=True, split=split)


class _Found(NamedTuple):
    files: list[Path]
    description: str


def _resolve(name: str, split: str) -> _Found:
    if address := _hub_address(name):
        return _hub_files(name, address, split)
    return _Found(_local_files(name), name)


def _local_files(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if name and path.exists():
        return _files_in(path)
    if "://" in name:
        raise UserError(
            f"Cannot read {name}. Download the file, or name a data set as {_HUB_PREFIX}OWNER/NAME."
        )
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)), key=natural_order)  # noqa: PTH207
    if not name or not matches:
        raise UserError(f"No file matches {name!r} (looked for {path.absolute()}).")
    return [file for match in matches for file in _files_in(match)]


class _HubAddress(NamedTuple):
    repo: str
    revision: str | None
    parts: list[str]  # A configuration and a split, or the path of a file.


def _hub_address(name: str) -> _HubAddress | None:
    if name.startswith(_HUB_PREFIX):
        return _parsed(name)
    # A mistyped path, such as data/trian.csv, should be reported as a missing file.
    path = Path(name)
    if _HUB_ID.fullmatch(name) and not path.parent.exists() and format_suffix(path) not in _DATA_SUFFIXES:
        return _parsed(_HUB_PREFIX + name)
    return None


def _parsed(address: str) -> _HubAddress:
    from huggingface_hub import parse_hf_uri

    try:
        uri = parse_hf_uri(address.rstrip("/"))
    except ValueError:
        raise HubUnavailable(f"{address} is no address of a data set. Write {_HUB_FORM}.") from None
    return _HubAddress(uri.id, uri.revision, uri.path_in_repo.split("/") if uri.path_in_repo else [])


def _hub_files(name: str, address: _HubAddress, split: str) -> _Found:
    repo, revision, parts = address
    try:
        snapshot = HubSnapshot(repo, revision)
    except HubUnavailable as error:
        raise (
            error if name.startswith(_HUB_PREFIX) else UserError(f"{name} is not a local file. {error}")
        ) from None
    if "/".join(parts) in snapshot.files:
        files = ["/".join(parts)]
    elif len(parts) > 2:
        raise UserError(f"{name} is no file of {repo}. Write {_HUB_FORM}.")
    else:
        files = split_files(splits_of(snapshot, parts[0] if parts else None), (*parts[1:], split)[0], repo)
    return _Found(snapshot.download(files), f"{name} (commit {snapshot.commit})")


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    files = [
        Path(folder, name)
        for folder, _, names in os.walk(path, followlinks=True)
        if not any(part.startswith((".", "__")) for part in Path(folder).relative_to(path).parts)
        for name in names
        if format_suffix(Path(name)) in _DATA_SUFFIXES and not name.lower().startswith((".", "~$", *_NOTES))
    ]
    if not files:
        raise UserError(f"The folder {path} has no data files ({', '.join(_DATA_SUFFIXES)}).")
    splits = {split for file in files if (split := split_suggested_by(str(file.relative_to(path))))}
    if len(splits) > 1:
        raise UserError(
            f"The folder {path} holds several splits ({', '.join(sorted(splits))}), which must not be read "
            "as one. Name the files of each with data.train, data.dev and data.test."
        )
    return sorted(files, key=natural_order)


def natural_order(path: Path) -> list[str | int]:
    """Sorts 2.txt before 10.txt."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(path))]


def _any_case(folder: Path, relative: str) -> Path | None:
    for part in Path(relative).parts:
        if (folder / part).exists():
            folder = folder / part
            continue
        entries = sorted(folder.iterdir()) if folder.is_dir() else ()
        match = next((entry for entry in entries if entry.name.lower() == part.lower()), None)
        if match is None:
            return None
        folder = match
    return folder
