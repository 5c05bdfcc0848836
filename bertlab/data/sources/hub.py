"""Data sets on the Hugging Face Hub, and the names of their splits."""

import glob
import logging
import re
from collections.abc import Container, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bertlab.data.formats.text import format_suffix
from bertlab.errors import UserError, did_you_mean, first_line

log = logging.getLogger(__name__)

HUB_PREFIX = "hf://datasets/"
SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("validation", "dev", "valid", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SPLIT_WORDS = tuple(word for words in SPLIT_NAMES.values() for word in words)

_ADDRESS_FORM = f"{HUB_PREFIX}OWNER/NAME[@REVISION][/CONFIG[/SPLIT]]"
_TIMEOUT_SECONDS = 10
_FORMATS = (".parquet", ".jsonl", ".json", ".csv", ".tsv")


def name_among(names: Container[str], split: str) -> str | None:
    """What a data set calls a split: "dev" is usually "validation"."""
    synonyms = next((words for words in SPLIT_NAMES.values() if split in words), ())
    return next((name for name in (*SPLIT_NAMES.get(split, (split,)), *synonyms) if name in names), None)


def split_suggested_by(path: str) -> str | None:
    """By the first word that names one, as in imdb_test.csv, TestData.csv or testset.csv."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path).lower())
    stems = (re.sub("(set|data)$", "", word) for word in words)
    return next((split for stem in stems for split, names in SPLIT_NAMES.items() if stem in names), None)


class HubUnavailable(UserError):
    """The Hub cannot be reached, or will not give out this data set."""


class HubDataset:
    """One commit of a data set. Where the Hub does not answer, the cache serves the last that was seen."""

    def __init__(self, address: str) -> None:
        from huggingface_hub import HfApi, errors, get_cached_repo_tree, parse_hf_uri, utils

        try:
            uri = parse_hf_uri(address.rstrip("/"))
        except ValueError:
            raise HubUnavailable(f"{address} is no address of a data set. Write {_ADDRESS_FORM}.") from None
        repo, self._path = uri.id, uri.path_in_repo or ""
        self.parts = self._path.split("/") if self._path else []  # A configuration and a split, or a file.
        self.repo, self._revision, self._failure, self._is_offline = repo, uri.revision, "", False
        try:  # The client's own requests have no time limit.
            HfApi().dataset_info(repo, revision=uri.revision, timeout=_TIMEOUT_SECONDS, expand=["sha"])
        except Exception as error:
            self._failure = self._explain(error)
            self._is_offline = not isinstance(error, errors.HfHubHTTPError)
        with utils.disable_progress_bars():
            self._folder = self._fetch(["README.md", ".gitattributes"])
        self.commit = self._revision = self._folder.name
        if self._failure:
            log.warning("%s Going on with commit %s, the last that was seen.", self._failure, self.commit)
        try:
            self._files = [
                it.path for it in get_cached_repo_tree(repo, repo_type="dataset", revision=self.commit)
            ]
        except errors.CachedRepoTreeNotFoundError:  # Downloads of single files leave no list.
            log.warning("The cache has no list of the files of %s, so some may be missing.", repo)
            self._files = [it.relative_to(self._folder).as_posix() for it in self._folder.rglob("*.*")]

    def download_named(self, default_split: str) -> list[Path]:
        """The file or the split that the address names."""
        if self._path in self._files:
            return self._download([self._path])
        if len(self.parts) > 2:
            raise UserError(f"{self._path} is no file of {self.repo}. Write {_ADDRESS_FORM}.")
        return self.download((*self.parts[1:], default_split)[0], *self.parts[:1])

    def other_split(self, split: str) -> str | None:
        """What the data set calls `split`, unless it has none or the address itself names that one."""
        if self._path in self._files:
            return None
        splits = self._splits(*self.parts[:1])
        name = name_among(splits, split)
        return None if self.parts[1:] and name_among(splits, self.parts[1]) == name else name

    def download(self, split: str, config: str | None = None) -> list[Path]:
        splits = self._splits(config)
        if (name := name_among(splits, split)) is None:
            raise HubUnavailable(
                f"The data set {self.repo} has no split {split!r}. {did_you_mean(split, splits)}"
            )
        return self._download(splits[name])

    def _splits(self, config_name: str | None = None) -> dict[str, list[str]]:
        """Each split's files, as `datasets` resolves them.

        It is shown a folder of empty files with their names, so that it needs no download and works offline.
        """
        from datasets import load_dataset_builder

        config = self._config(config_name)
        listed, folder = config.get("data_files"), config.get("data_dir")
        if re.search(r"://|::", f"{listed} {folder}"):  # It would lead to another server or file system.
            raise HubUnavailable(f"The card of {self.repo} names files that are not a path within it.")
        spelled = str if listed else str.lower  # The rules know "train", and people also write "Train".
        with TemporaryDirectory() as scratch:
            root = Path(scratch, "files").resolve()
            names = {
                root / spelled(name): name for name in self._files if format_suffix(Path(name)) in _FORMATS
            }
            if not names:
                raise HubUnavailable(f"The data set {self.repo} has no Parquet, JSON or CSV files.")
            for path in names:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            try:
                splits = load_dataset_builder(
                    str(root), data_dir=folder and spelled(folder), data_files=listed, cache_dir=scratch
                ).config.data_files
            except (OSError, ValueError, TypeError) as error:
                reason = str(error).replace(str(root), self.repo)
                raise HubUnavailable(f"The splits of {self.repo} are not well defined ({reason}).") from None
        return _kept_apart(
            {
                str(split): sorted({names[path] for path in map(Path, paths) if path in names})
                for split, paths in splits.items()
            }
        )

    def _config(self, name: str | None) -> dict[str, Any]:
        """From the card. Without one, a configuration is a folder."""
        from huggingface_hub import metadata_load

        card = metadata_load(self._folder / "README.md") if "README.md" in self._files else None
        configs = {str(it.get("config_name", "default")): it for it in (card or {}).get("configs") or ()}
        if not configs:
            return {"data_dir": None if name == "default" else name}
        if name is None:
            defaults = [it for it, config in configs.items() if config.get("default") or it == "default"]
            if not defaults and len(configs) > 1:
                raise UserError(
                    f"{self.repo} has several configurations: {', '.join(configs)}. "
                    f"Name one, as in {HUB_PREFIX}{self.repo}/{next(iter(configs))}."
                )
            name = (defaults or list(configs))[0]
        if name not in configs:
            raise HubUnavailable(f"{self.repo} has no configuration {name!r}. {did_you_mean(name, configs)}")
        return configs[name]

    def _download(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if not (self._folder / name).exists()]:
            self._fetch(missing)
        return [self._folder / name for name in names]

    def _fetch(self, names: Sequence[str]) -> Path:
        from huggingface_hub import snapshot_download

        try:
            folder = snapshot_download(
                self.repo, repo_type="dataset", revision=self._revision,
                allow_patterns=list(map(glob.escape, names)), local_files_only=self._is_offline,
            )  # fmt: skip
        except Exception as error:
            uncached = f"{self._failure} What is needed is not cached."
            raise HubUnavailable(uncached if self._is_offline else self._explain(error)) from None
        return Path(folder)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return f"{self.repo} is gated: accept its terms on the Hub, then run `hf auth login`."
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"The Hub has no data set {self.repo}; a private one needs `hf auth login`."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.repo} has no branch, tag or commit {self._revision!r}."
        # The client's HTTP library, and so the type of a network error, differs between its versions.
        if not isinstance(error, OSError) and not type(error).__module__.startswith("http"):
            raise error
        reason = first_line(error).rstrip(".") or type(error).__name__
        return f"Cannot get {self.repo} from the Hugging Face Hub ({reason})."


def _kept_apart(splits: dict[str, list[str]]) -> dict[str, list[str]]:
    """A card's pattern for train, such as *.csv, may take in the files that are meant for scoring."""
    if (train := name_among(splits, "train")) is None:
        return splits
    scoring = [name for name in splits if split_suggested_by(name) in ("dev", "test")]
    scored = {file for name in scoring for file in splits[name]}
    own = [file for file in splits[train] if file not in scored]
    if not own:  # The card gives the same files for each, so they are only a train split.
        return {
            name: files
            for name, files in splits.items()
            if name not in scoring or not set(files) & set(splits[train])
        }
    meant_for = {file: split_suggested_by(file) or "train" for file in own}
    if "train" not in meant_for.values():
        return splits | {train: own}
    found = {split: [file for file in own if meant_for[file] == split] for split in set(meant_for.values())}
    added = {split: files for split, files in found.items() if name_among(splits, split) is None}
    return splits | added | {train: found["train"]}
