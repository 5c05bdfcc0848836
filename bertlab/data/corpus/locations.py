"""From what the user named to the files of one split."""

import glob
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from bertlab.data.corpus import ernie
from bertlab.data.corpus.shards import read_manifest, shard_names
from bertlab.data.sources import SplitNotFound
from bertlab.errors import UserError

Split = Literal["train", "test"]

_SHARD_SUFFIXES = (".hdf5", ".h5")
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
_FILE_LISTS = {"train": ("train_filelist",), "test": ("valid_filelist", "test_filelist")}


class ShardFile(NamedTuple):
    source: Path  # As the user knows it.
    path: Path  # The HDF5 file.
    span_probability: float = 1.0


def find_shards(location: str, split: Split) -> Iterator[ShardFile]:
    paths = expand(location)
    if {_split_of(path) for path in paths} >= {"train", "test"}:
        paths = [path for path in paths if _split_of(path) == split]
    for path in paths:
        for file in _in_folder(path, split) if path.is_dir() else [path]:
            if file.suffix.lower() in _SHARD_SUFFIXES:
                yield ShardFile(file, file)
            elif file.suffix.lower() == ".gz":
                yield ShardFile(file, ernie.converted(file))
            elif file.suffix.lower() in _TABLE_SUFFIXES:
                raise UserError(
                    f"{file} is a table, and this task reads shards. Make them first: "
                    f"bertlab prepare {shlex.quote(f'input={file}')} out=shards model=MODEL"
                )
            else:
                for source, probability in ernie.read_file_list(file):
                    yield ShardFile(source, ernie.converted(source), probability)


def expand(location: str) -> list[Path]:
    """The path itself, or what it matches as a glob."""
    path = Path(location).expanduser()
    if path.exists():
        return [path]
    if matches := in_natural_order(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207
        return matches
    raise UserError(f"No file matches {location!r} (looked for {path.absolute()}).")


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sorts shard_2 before shard_10, the same on every file system."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda it: it[0].zfill(20), str(path)), path))


def _in_folder(folder: Path, split: Split) -> list[Path]:
    if manifest := read_manifest(folder):
        files = [folder / name for name in shard_names(manifest, split)]
        if missing := [file.name for file in files if not file.is_file()]:
            raise UserError(
                f"{folder} lacks {len(missing)} of its {split} shards, first {missing[0]}. "
                "Run the same `bertlab prepare` again: it writes only what is missing."
            )
        if "counts" not in manifest:
            raise UserError(f"{folder} is unfinished. Run the same `bertlab prepare` again to finish it.")
    else:
        files = [folder / name for name in _FILE_LISTS[split] if (folder / name).is_file()][:1]
        files = files or in_natural_order(
            file
            for file in folder.iterdir()
            if file.suffix.lower() in _SHARD_SUFFIXES and file.name[0] != "." and _split_of(file) == split
        )
    if not files:
        raise SplitNotFound(
            f"{folder} has no {split} shards (*{split}*.hdf5) and no {_FILE_LISTS[split][0]}. "
            "`bertlab prepare` makes them from raw text, with a test_share above 0 for the test shards. "
            "data.train and data.dev name shards elsewhere."
        )
    return files


def _split_of(path: Path) -> str | None:
    """By the last such word in the name, so that pretraining_test_0 is a test shard and train_latest not."""
    words = re.findall("train|(?<![a-z])(?:test|valid)", path.name.lower())
    return words[-1].replace("valid", "test") if words else None
