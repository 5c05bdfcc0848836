"""Where a split's files are: given by the user, in a task's folder, or on the Hub."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from bertlab.data.columns import Header
from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.formats.fasttext import class_of, root_of_classes
from bertlab.data.formats.json import JsonFile
from bertlab.data.formats.parquet import PARQUET_MAGIC
from bertlab.data.formats.text import TextFile, first_bytes, format_suffix, open_bytes
from bertlab.data.rows import Row
from bertlab.data.sources.files import expand, select, walk
from bertlab.data.sources.hub import HUB_PREFIX, SPLIT_WORDS, HubDataset, HubUnavailable, split_suggested_by
from bertlab.errors import UserError
from bertlab.runs.checksums import checksum_of

GROUPS = ("middle", "high")  # RACE's parts, which are scored apart.

_DATA_SUFFIXES = (*TABLE_SUFFIXES, ".txt")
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
    documents: Mapping[Path, str] = field(
        default_factory=dict
    )  # Those files that are such, with their names.
    retriever: str | None = None  # The embedding model that finds its candidates, beside BM25.
    # Files are read several times, and the user is told each thing about them once.
    topics_raised: set[str] = field(default_factory=set, compare=False, repr=False)
    detected_encodings: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)
    # While it is traced: each row that has just become an example.
    rows_read: deque[tuple[Header, Row]] | None = field(default=None, compare=False, repr=False)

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
        if self.documents:
            digest.update(repr(list(self.documents.values())).encode())
        if self.retriever:
            digest.update(_identity_of_model(self.retriever).encode())
        for name, other in self.beside.items():
            digest.update(f"{name} {other.fingerprint()}".encode())
        return digest.hexdigest()

    def _holds_splits(self, path: Path) -> bool:
        if format_suffix(path) != ".json" or first_bytes(path, 4) == PARQUET_MAGIC:
            return False
        return bool(JsonFile(TextFile(path, self.encoding)).splits(SPLIT_WORDS))


def _identity_of_model(location: str) -> str:
    """A Hub id, or the checksums of the weights on disk."""
    files = walk(path) if (path := Path(location)).is_dir() else [path] if path.is_file() else []
    weights = [file for file in files if file == path or file.suffix in (".safetensors", ".onnx", ".bin")]
    return repr(list(map(checksum_of, weights)) or location)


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
        return _published_on_hub(benchmark.hub, benchmark.hub_splits[split], encoding, split)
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
    files = dict.fromkeys(path for paths, _ in found for path in paths)
    description = ", ".join(text for _, text in found[:3]) + (", ..." if len(names) > 3 else "")
    header = benchmark.header if benchmark else None
    return Source(tuple(files), description, encoding, header=header, split=split)


def folders_and_files(given: str | Sequence[str]) -> tuple[list[Path], list[Path]]:
    """As `open_files`, for a reader that looks into folders in its own way."""
    folders, files = [], []
    for name in [given] if isinstance(given, str) else given:
        for match in _resolve(name, "train")[0] if _hub_address(name) else _expand_local(name):
            if match.is_dir():
                folders.append(match)
            else:
                files += _files_in(match)
    return list(dict.fromkeys(folders)), list(dict.fromkeys(files))


def check_present(given: str | Sequence[str]) -> None:
    """Refuse a mistyped path before a model is loaded, whatever kind of file it should be."""
    for name in [given] if isinstance(given, str) else given:
        if _hub_address(name):
            _resolve(name, "test")
        else:
            _expand_local(name)


def hub_sibling(given: str | Sequence[str], split: str, *, encoding: str | None = None) -> Source | None:
    """The dev or test split of the Hub data set that `given` names, if it has one."""
    names = [given] if isinstance(given, str | os.PathLike) else list(given)
    if len(names) != 1 or not (address := _hub_address(str(names[0]))):
        return None
    dataset = HubDataset(address)
    if not (name := dataset.other_split(split)):
        return None
    description = (
        f"{HUB_PREFIX}{'/'.join([dataset.repo, *dataset.parts[:1]])} ({name}, commit {dataset.commit})"
    )
    return Source(tuple(dataset.download(name, *dataset.parts[:1])), description, encoding, split=split)


def _first_found(folders: Sequence[Path], names: Iterable[str]) -> Path | None:
    found = (_any_case(folder, name + end) for name in names for folder in folders for end in ("", ".gz"))
    return next(filter(None, found), None)


def _published_on_hub(repo: str, parts: str | Sequence[str], encoding: str | None, split: str) -> Source:
    parts = [parts] if isinstance(parts, str) else list(parts)
    dataset, files = HubDataset(HUB_PREFIX + repo), []
    for config, _, name in (part.rpartition("/") for part in parts):
        files += dataset.download(name, config or None)
    description = f"{HUB_PREFIX}{repo}/{' + '.join(parts)} (commit {dataset.commit})"
    return Source(tuple(files), description, encoding, is_benchmark=True, split=split)


def _resolve(name: str, split: str) -> tuple[list[Path], str]:
    """The files, and their description."""
    if not (address := _hub_address(name)):
        return [file for match in _expand_local(name) for file in _files_in(match)], name
    try:
        dataset = HubDataset(address)
    except HubUnavailable as error:
        raise (error if name == address else UserError(f"{name} is not a local file. {error}")) from None
    return dataset.download_named(split), f"{name} (commit {dataset.commit})"


def _expand_local(name: str) -> list[Path]:
    if "://" in name:
        raise UserError(
            f"Cannot read {name}. Download the file, or name a data set as {HUB_PREFIX}OWNER/NAME."
        )
    return expand(name)


def _hub_address(name: str) -> str | None:
    if name.startswith(HUB_PREFIX):
        return name
    # A mistyped path, such as data/trian.csv, should be reported as a missing file.
    path = Path(name)
    is_id = _HUB_ID.fullmatch(name) and not path.parent.exists() and format_suffix(path) not in _DATA_SUFFIXES
    return HUB_PREFIX + name if is_id else None


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    files, _ = select(
        walk(path), lambda file: None if format_suffix(file) in _DATA_SUFFIXES else "is no data file"
    )
    if not files:
        raise UserError(f"The folder {path} has no data files ({', '.join(_DATA_SUFFIXES)}).")
    _refuse_several_splits(path, files)
    return files


def _refuse_several_splits(folder: Path, files: Sequence[Path]) -> None:
    """The name of a single text may hold any word, so only its start counts."""
    names = [file.relative_to(folder).as_posix() for file in files]
    names = [
        name if format_suffix(Path(name)) in TABLE_SUFFIXES else re.split(r"[\W_]", name)[0] for name in names
    ]
    splits = set(map(split_suggested_by, names))
    is_beside_others = None in splits and any(
        Path(name).stem.lower() in ("dev", "test") for name in names if "." in name
    )
    if len(splits - {None}) > 1 or is_beside_others:
        held = ", ".join(sorted(split or "others" for split in splits))
        raise UserError(
            f"The folder {folder} holds several splits ({held}), which must not be read as one. "
            "Name the files of each with data.train, data.dev and data.test."
        )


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
