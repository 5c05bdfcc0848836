"""This installation: its version, and where its configs, samples and cache are."""

import os
from pathlib import Path

VERSION = "0.1.0"

_PACKAGE = Path(__file__).resolve().parent
# A wheel puts the configs and samples inside the package. In a checkout they lie beside it.
_IS_INSTALLED = (_PACKAGE / "conf").is_dir()

CONF = _PACKAGE / "conf" if _IS_INSTALLED else _PACKAGE.parent / "conf"
SAMPLES = _PACKAGE / "samples" if _IS_INSTALLED else _PACKAGE.parent / "data" / "samples"


def cache_root() -> Path:
    if chosen := os.environ.get("BERTLAB_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bertlab"
