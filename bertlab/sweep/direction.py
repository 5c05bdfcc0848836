"""Whether a task's objective is better high or low. A study must know before its first trial.

Only the task's class can say, and it imports PyTorch, so a short-lived process asks it.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from bertlab.errors import RunError, UserError


def is_maximized(task: Mapping[str, Any]) -> bool:
    asked = subprocess.run(
        [sys.executable, "-m", __name__], input=json.dumps(task), capture_output=True, text=True
    )
    if asked.returncode == 2:
        raise UserError(asked.stdout.strip())
    if asked.returncode != 0:
        raise RunError(f"Cannot load the task:\n{asked.stderr.strip()}")
    return asked.stdout.split()[-1] == "True"


if __name__ == "__main__":
    from bertlab.tasks.registry import create_task

    try:
        print(create_task(json.load(sys.stdin)).objective.maximize)
    except UserError as error:
        print(error)
        sys.exit(2)
