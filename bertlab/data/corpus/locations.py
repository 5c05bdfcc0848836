"""From what the user named to the files of one split."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from bertlab.data.corpus import ernie
from bertlab.data.corpus.shards import read_manifest, shard_names
from bertlab.data.formats import TABLE_SUFFIXES
from bertlab.data.sources import SplitNotFound
from bertlab.data.sources.files import expand
from bertlab.errors import UserError

Split = Literal["train", "test"]

_SHARD_SUFFIXES = (".hdf5", ".h5")
_FILE_LISTS = {"train": ("train_filelist",), "test": ("valid_filelist", "test_filelist")}


class ShardFile(NamedTuple):
    source: Path  # As the user knows it.
    path: Path  # The HDF5 file.
    span_probability: float = 1.0


def find_shards(location: str, split: Split) -> Iterator[ShardFile]:
    paths = expand(location, corpus_order)
    if {_split_of(path) for path in paths} >= {"train", "test"}:
        paths = [path for path in paths if _split_of(path) == split]
    for path in paths:
        for file in _in_folder(path, split) if path.is_dir() else [path]:
            if file.suffix.lower() in _SHARD_SUFFIXES:
                yield ShardFile(file, file)
            elif file.suffix.lower() == ".gz":
                yield ShardFile(file, ernie.converted(file))
            elif file.suffix.lower() in TABLE_SUFFIXES:
                raise UserError(
                    f"{file} is a table, and this task reads shards. Make them first: "
                    f"bertlab prepare {shlex.quote(f'input={file}')} out=shards model=MODEL"
                )
            else:
                for source, probability in ernie.read_file_list(file):
                    yield ShardFile(source, ernie.converted(source), probability)


def corpus_order(path: Path) -> tuple[str, Path]:
    """Unlike `natural_order`, it puts a.txt before a2.txt. Stored shards and runs have their rows in it."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path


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
        files = files or [
            file
            for file in sorted(folder.glob("[!.]*"), key=corpus_order)
            if file.suffix.lower() in _SHARD_SUFFIXES and _split_of(file) == split
        ]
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
