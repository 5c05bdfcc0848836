"""Data sets on the Hugging Face Hub, through its standard client and cache."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from bertlab.errors import UserError, did_you_mean

SPLIT_NAMES = {  # The words by which the `datasets` library knows them.
    "train": ("train", "training"),
    "dev": ("validation", "dev", "valid", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_TIMEOUT_SECONDS = 10
_FORMATS = ("parquet", "jsonl", "json", "csv", "tsv")  # The first that a split comes in is used.
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


class HubUnavailable(UserError):
    """The Hub cannot be reached, or will not give out this data set."""


class HubDataset:
    """One data set's files: on the Hub, or in the client's cache when the Hub cannot be reached."""

    def __init__(self, repo: str) -> None:
        from huggingface_hub import HfApi

        self.repo = repo
        self._cached: dict[str, Path] = {}
        try:
            with _hub_errors(repo):
                info = HfApi().dataset_info(repo, timeout=_TIMEOUT_SECONDS)
            self.files = sorted(sibling.rfilename for sibling in info.siblings or ())
        except HubUnavailable:
            self._cached = _cached_files(repo)
            if not self._cached:
                raise
            self.files = sorted(self._cached)

    def download(self, names: Sequence[str]) -> list[Path]:
        from huggingface_hub import hf_hub_download

        if self._cached:
            if not names or not _has_all_shards(names):
                raise HubUnavailable(
                    f"The Hub cannot be reached, and this part of {self.repo} is not cached."
                )
            return [self._cached[name] for name in names]
        if not names:
            raise HubUnavailable(f"{self.repo} has no Parquet, JSON or CSV files for this split.")
        with _hub_errors(self.repo):
            return [Path(str(hf_hub_download(self.repo, name, repo_type="dataset"))) for name in names]

    def split_files(self, config: str | None, split: str) -> list[str]:
        splits = self.splits(config)
        name = self.split_name(config, split)
        if name is None:
            hint = did_you_mean(split, splits) if splits else "It has no Parquet, JSON or CSV files."
            raise HubUnavailable(f"The Hub's data set {self.repo} has no split {split!r}. {hint}")
        return splits[name]

    def split_name(self, config: str | None, split: str) -> str | None:
        """What this data set calls a split: "dev" is usually "validation"."""
        splits = self.splits(config)
        return next((name for name in SPLIT_NAMES.get(split, (split,)) if name in splits), None)

    def splits(self, config: str | None) -> dict[str, list[str]]:
        """Each split's files, as the data set's card lists them or else as their names suggest."""
        data_files = self._config(config).get("data_files")
        folder = self._config(config).get("data_dir") or (
            None if self._configs or config == "default" else config
        )
        if isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
            return {
                str(entry.get("split")): self._matching(entry.get("path"), folder) for entry in data_files
            }
        files = self._matching(data_files or "**", folder)
        splits = {
            name: named
            for names in SPLIT_NAMES.values()
            for name in names
            if (named := [file for file in files if name in re.split(r"[^a-z]+", file.lower())])
        }
        return splits or ({"train": files} if files else {})

    def _config(self, name: str | None) -> dict[str, Any]:
        configs = self._configs
        if not configs:
            return {}
        if name is None:
            defaults = [it for it, config in configs.items() if config.get("default") or it == "default"]
            if not defaults and len(configs) > 1:
                raise UserError(
                    f"{self.repo} has several configurations: {', '.join(configs)}. "
                    f"Name one, as in hf://datasets/{self.repo}/{next(iter(configs))}."
                )
            name = (defaults or list(configs))[0]
        if name not in configs:
            raise HubUnavailable(f"{self.repo} has no configuration {name!r}. {did_you_mean(name, configs)}")
        return configs[name]

    @cached_property
    def _configs(self) -> dict[str, dict[str, Any]]:
        from huggingface_hub import metadata_load

        if "README.md" not in self.files:
            return {}
        card = metadata_load(self.download(["README.md"])[0]) or {}
        return {str(config.get("config_name", "default")): config for config in card.get("configs") or ()}

    def _matching(self, patterns: Any, folder: str | None) -> list[str]:
        patterns = [patterns] if isinstance(patterns, str) else patterns or ()
        patterns = [posixpath.normpath(posixpath.join(folder or "", pattern)) for pattern in patterns]
        files = [file for file in self.files if any(_matches(file, pattern) for pattern in patterns)]
        files = [file for file in files if not file.endswith(("dataset_infos.json", "dataset_info.json"))]
        for suffix in _FORMATS:
            if chosen := [file for file in files if file.removesuffix(".gz").endswith(f".{suffix}")]:
                return chosen
        return []


@contextmanager
def _hub_errors(repo: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise HubUnavailable(
            f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise HubUnavailable(
            f"The Hub has no data set {repo}; a private one needs `hf auth login`."
        ) from None
    except Exception as error:
        # The client's HTTP library, and so the type of a network error, differs between its versions.
        if not isinstance(error, OSError) and not type(error).__module__.startswith("http"):
            raise
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise HubUnavailable(f"Cannot get {repo} from the Hugging Face Hub ({reason}).") from None


def _matches(file: str, pattern: str) -> bool:
    """Only ** reaches into folders."""
    is_as_deep = "**" in pattern or file.count("/") == pattern.count("/")
    return is_as_deep and fnmatchcase(file, pattern.replace("**/", "*"))


def _cached_files(repo: str) -> dict[str, Path]:
    """From all revisions, as each holds only what was fetched then. A file's shards come from the same."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}").glob("snapshots/*")
    parts: dict[str, dict[str, Path]] = {}
    for snapshot in sorted(snapshots, key=lambda folder: folder.stat().st_mtime):
        files = {
            path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()
        }
        for part, names in groupby(sorted(files), _unsharded):
            parts[part] = {name: files[name] for name in names}
    return {name: path for files in parts.values() for name, path in files.items()}


def _unsharded(name: str) -> str:
    return match[1] if (match := _SHARD.match(name)) else name


def _has_all_shards(names: Sequence[str]) -> bool:
    """An interrupted download leaves some of a split's shards in the cache."""
    shards = Counter(match.groups() for name in names if (match := _SHARD.match(name)))
    return all(count == int(total) for (_, total), count in shards.items())
