"""Data sets on the Hugging Face Hub, and the names of their splits."""

import glob
import logging
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from bertlab.errors import UserError, did_you_mean

log = logging.getLogger(__name__)

SPLIT_NAMES = {
    "train": ("train", "training"),
    "dev": ("validation", "dev", "valid", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_TIMEOUT_SECONDS = 10
_FORMATS = (".parquet", ".jsonl", ".json", ".csv", ".tsv")  # In a tie, the first is used.


def name_among(names: Container[str], split: str) -> str | None:
    """What a data set calls a split: "dev" is usually "validation"."""
    synonyms = next((words for words in SPLIT_NAMES.values() if split in words), ())
    return next((name for name in (*SPLIT_NAMES.get(split, (split,)), *synonyms) if name in names), None)


def split_suggested_by(path: str) -> str | None:
    """Going by the first word alone."""
    word = re.split("[^a-z]", path.lower())[0]
    return next((split for split, names in SPLIT_NAMES.items() if word in names), None)


class HubUnavailable(UserError):
    """The Hub cannot be reached, or will not give out this data set."""


class HubSnapshot:
    """Where the Hub does not answer, the cache serves the last commit that was seen, and no other."""

    def __init__(self, repo: str, revision: str | None) -> None:
        from huggingface_hub import HfApi, errors, get_cached_repo_tree, utils

        self.repo, self._revision, self._failure, self._is_offline = repo, revision, "", False
        try:  # The client's own requests have no time limit.
            HfApi().dataset_info(repo, revision=revision, timeout=_TIMEOUT_SECONDS, expand=["sha"])
        except Exception as error:
            self._failure = self._explain(error)
            self._is_offline = not isinstance(error, errors.HfHubHTTPError)
        with utils.disable_progress_bars():
            self.folder = self._fetch(["README.md", ".gitattributes"])
        self.commit = self._revision = self.folder.name
        if self._failure:
            log.warning("%s Going on with commit %s, the last that was seen.", self._failure, self.commit)
        try:
            self.files = [
                it.path for it in get_cached_repo_tree(repo, repo_type="dataset", revision=self.commit)
            ]
        except errors.CachedRepoTreeNotFoundError:  # Downloads of single files leave no list.
            log.warning("The cache has no list of the files of %s, so some may be missing.", repo)
            self.files = [it.relative_to(self.folder).as_posix() for it in self.folder.rglob("*.*")]

    def download(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            self._fetch(missing)
        return [self.folder / name for name in names]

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
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        return f"Cannot get {self.repo} from the Hugging Face Hub ({reason})."


def split_files(splits: dict[str, list[str]], split: str, repo: str) -> list[str]:
    name = name_among(splits, split)
    if name is None or not splits[name]:
        hint = did_you_mean(split, splits) if splits and not name else "It has no Parquet, JSON or CSV files."
        raise HubUnavailable(f"The Hub's data set {repo} has no split {split!r}. {hint}")
    if name == "train":
        others = {file for other, files in splits.items() if other != name for file in files}
        for file in splits[name]:
            if file in others or (
                len(splits) == 1 and split_suggested_by(Path(file).name) in ("dev", "test")
            ):
                log.warning("The train split of %s includes %s, which may be meant for scoring.", repo, file)
                break
    return splits[name]


def splits_of(snapshot: HubSnapshot, config_name: str | None) -> dict[str, list[str]]:
    """Each split's files, as the data set's card lists them or else as their names suggest."""
    config = _config(snapshot, config_name)
    listed, folder = config.get("data_files"), str(config.get("data_dir") or "")
    spelled = str if listed else str.lower  # The rules know "train", and people also write "Train".
    files = sorted(filter(_format_of, snapshot.files))
    try:
        matched = _matched(map(spelled, files), spelled(folder), listed)
    except (ValueError, TypeError) as error:
        raise HubUnavailable(f"The splits of {snapshot.repo} are not well defined ({error}).") from None
    return {
        split: _in_commonest_format([file for file in files if spelled(file) in names])
        for split, names in matched.items()
    }


def _matched(names: Iterable[str], folder: str, listed: Any) -> dict[str, set[str]]:
    from datasets.data_files import get_data_patterns, resolve_pattern, sanitize_patterns

    matched: dict[str, set[str]] = defaultdict(set)
    with _mirrored(names) as root, suppress(FileNotFoundError):
        base = _within(root, folder)
        for split, patterns in (sanitize_patterns(listed) if listed else get_data_patterns(base)).items():
            for pattern in patterns:
                with suppress(FileNotFoundError):
                    paths = resolve_pattern(_within(base, pattern), base)
                    matched[str(split)].update(path.partition(f"{Path(root).name}/")[2] for path in paths)
    return matched


def _within(base: str, relative: str) -> str:
    if ":" in relative:  # It would lead to another server or file system.
        raise ValueError(f"{relative!r} is not a path within it")
    return (base + posixpath.normpath(f"/{relative.lstrip('/')}")).rstrip("/")


@contextmanager
def _mirrored(names: Iterable[str]) -> Iterator[str]:
    """The address of a folder in memory with empty files of these names. The rules then work offline too."""
    import fsspec

    memory, root = fsspec.filesystem("memory"), f"memory://{uuid4().hex}"
    paths = dict.fromkeys((f"{root}/{name}" for name in names), b"")
    memory.pipe(paths)
    try:
        yield root
    finally:
        for path in paths:  # A recursive removal takes time in the square of their number.
            memory.rm_file(path)


def _config(snapshot: HubSnapshot, name: str | None) -> dict[str, Any]:
    from huggingface_hub import metadata_load

    card = metadata_load(snapshot.folder / "README.md") if "README.md" in snapshot.files else None
    configs = {str(it.get("config_name", "default")): it for it in (card or {}).get("configs") or ()}
    if not configs:
        return {"data_dir": None if name == "default" else name}
    if name is None:
        defaults = [it for it, config in configs.items() if config.get("default") or it == "default"]
        if not defaults and len(configs) > 1:
            raise UserError(
                f"{snapshot.repo} has several configurations: {', '.join(configs)}. "
                f"Name one, as in hf://datasets/{snapshot.repo}/{next(iter(configs))}."
            )
        name = (defaults or list(configs))[0]
    if name not in configs:
        raise HubUnavailable(f"{snapshot.repo} has no configuration {name!r}. {did_you_mean(name, configs)}")
    return configs[name]


def _format_of(name: str) -> str | None:
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _FORMATS else None


def _in_commonest_format(files: list[str]) -> list[str]:
    counts = Counter(map(_format_of, files))
    commonest = max(_FORMATS, key=counts.__getitem__)
    return [file for file in files if _format_of(file) == commonest]
