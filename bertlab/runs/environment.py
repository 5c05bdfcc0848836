"""What a run ran on, as far as it can change the numbers."""

import json
import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import Any

from bertlab import resources

_PACKAGES = ("torch", "transformers", "tokenizers", "pytorch-lightning", "torchmetrics", "numpy")


def describe_environment() -> dict[str, Any]:
    versions = {"bertlab": resources.VERSION, "python": platform.python_version()}
    return {
        "versions": versions | {package: version(package) for package in _PACKAGES},
        "commit": _commit(),
        "system": platform.platform(),
        "cpu": _processor(),
        "cpu_count": os.cpu_count(),
    }


def _commit() -> str | None:
    """That of bertlab itself: of its checkout, or of the git URL that it was installed from."""
    checkout = resources.CONF.parent
    if (checkout / ".git").exists():
        with suppress(OSError):
            command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=40"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    with suppress(PackageNotFoundError):
        origin = json.loads(distribution("bertlab").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
