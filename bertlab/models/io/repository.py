"""Where a model's files come from: a folder with its checksums, or one commit of a Hub repository."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from bertlab.errors import UserError, first_line
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of

CHECKSUMS = "checksums.json"


class Repository(NamedTuple):
    name: str  # A folder or a Hub id.
    revision: str | None = None

    @classmethod
    def at(cls, location: str, *, ask_hub: bool = True) -> Self:
        """The revision is resolved once, so that config, tokenizer and weights are of one commit."""
        from transformers.utils.hub import resolve_revision

        if Path(location).exists():
            return cls(location)
        name, _, revision = location.partition("@")
        if Path(name).exists():  # A folder has no revisions, and transformers would ignore this one.
            return cls(location)
        return cls(name, resolve_revision(name, revision or None, local_files_only=not ask_hub))

    def file(self, name: str) -> Path | None:
        """None only if there is no such file. A model's other files change what its weights mean."""
        if Path(self.name).is_dir():
            return file if (file := Path(self.name, name)).is_file() else None
        from transformers.utils import cached_file

        try:
            found = cached_file(self.name, name, revision=self.revision)
        except OSError as error:
            if _says_absent(error):
                return None
            raise UserError(
                f"The Hub does not say whether {self.name} has a {name} ({first_line(error)}). Try again "
                "later, or set HF_HUB_OFFLINE=1 if all of the model's files are cached."
            ) from error
        return Path(found) if found else None

    def read_json(self, name: str, default: Any) -> Any:
        """`default` stands for a file that is absent, and has the type that the content must have."""
        if (file := self.file(name)) is None:
            return default
        try:
            content = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON: {error}.") from None
        if not isinstance(content, type(default)):
            raise UserError(f"{file} should hold a JSON {'list' if default == [] else 'object'}.")
        return content


def _says_absent(error: BaseException) -> bool:
    """transformers raises OSError for a missing file and, with a cause, for an outage or a rate limit."""
    from huggingface_hub import is_offline_mode

    if error.__cause__ is None or is_offline_mode():
        return True
    while error.__cause__ is not None and not hasattr(error, "response"):
        error = error.__cause__
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def last_used_commit(location: str) -> str | None:
    """The commit that this machine last loaded under that name; None for a local model."""
    return getattr(Repository.at(location, ask_hub=False).revision, "resolved", None)


def write_checksums(folder: Path) -> None:
    """Call again after adding a file that changes the model's answers."""
    files = (one for one in sorted(folder.rglob("*")) if one.suffix in (".json", ".safetensors"))
    sums = {
        file.relative_to(folder).as_posix(): {"bytes": file.stat().st_size, "crc32": checksum_of(file)}
        for file in files
        if file.name != CHECKSUMS
    }
    atomic.write_json(folder / CHECKSUMS, sums)


def verify_checksums(folder: Path) -> None:
    """Damage on a disk keeps a file's size, or leaves it unreadable. One of another size has been edited."""
    if not (folder / CHECKSUMS).is_file():
        return
    sums = Repository(str(folder)).read_json(CHECKSUMS, {})
    for file in folder.rglob("*.*"):
        written, now = sums.get(file.relative_to(folder).as_posix()), file.stat()
        is_comparable = isinstance(written, dict) and written.get("bytes") == now.st_size
        if is_comparable and written.get("crc32") != _checksum(file.resolve(), now.st_ctime_ns):
            raise UserError(
                f"{file} is not as it was saved, so it may be damaged. Put a copy in its place or, if you "
                f"changed it on purpose, delete {folder / CHECKSUMS}."
            )


@cache
def _checksum(file: Path, _changed_at: int) -> int:
    """A command opens its model several times."""
    return checksum_of(file)
