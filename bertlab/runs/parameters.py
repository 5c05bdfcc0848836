"""A stored model's size, without loading it."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from bertlab.runs.folder import RunFolder


def count_parameters(location: Path) -> int | None:
    """Of a run or a model folder, from the headers of its weights. None if it has none to read."""
    run, count = RunFolder(location), 0
    try:
        for file in (run.model if run.exists() else location).rglob("*.safetensors"):
            with safe_open(file, "numpy") as weights:
                count += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.keys())  # noqa: SIM118
    except (OSError, SafetensorError):
        return None
    return count or None
