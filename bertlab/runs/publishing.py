"""What may leave this machine: no path, and so no name of a user or a host."""

import os
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

_HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?")


def hub_id(location: str) -> str | None:
    """Without its revision. `outputs/run` looks like one, so only a model that was downloaded counts."""
    found = _HUB_ID.fullmatch(location)
    if not found or Path(location).exists():
        return None
    from huggingface_hub import try_to_load_from_cache  # It would slow the start of a server.

    return (
        found[1]
        if isinstance(try_to_load_from_cache(found[1], "config.json", revision=found[2]), str)
        else None
    )


def public_name(location: str) -> str:
    """A Hub id as it is, and of a path only the last part."""
    if hub_id(location):
        return location
    return PureWindowsPath(os.path.abspath(location)).name  # noqa: PTH100 (it knows both kinds of slash)


def without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model's or a tokenizer's config. Some versions of transformers note where its files came from."""
    public = {
        key: value
        for key, value in config.items()
        if not (key.endswith(("name_or_path", "_file")) and isinstance(value, str))
    }
    if "bertlab" in public:
        public["bertlab"] = {**public["bertlab"], "model": public_name(public["bertlab"]["model"])}
    return public
