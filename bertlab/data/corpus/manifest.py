"""The record of how a folder of shards was made and what it should hold."""

import json
from pathlib import Path
from typing import Any

from bertlab.data.corpus.shards import FORMAT
from bertlab.errors import UserError

MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> dict[str, Any] | None:
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} has shard format {manifest['format']}, which needs a newer bertlab.")
        if manifest["recipe"] and manifest["shards"].keys() == {"train", "test"}:
            return manifest
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise UserError(
        f"{path} is damaged, or is not bertlab's. Move it away; `bertlab prepare` writes a new one."
    )


def shard_name(split: str, number: int) -> str:
    return f"{split}_shard_{number}.hdf5"


def shard_names(manifest: dict[str, Any], split: str) -> list[str]:
    return [shard_name(split, number) for number in range(manifest["shards"][split])]
