"""The errors that commands turn into a short message and an exit status."""

import signal
from collections.abc import Iterable
from difflib import get_close_matches

# Those that ask for an orderly stop. SLURM scripts send SIGUSR1 ahead of the time limit; Windows has none.
STOP_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
)


class UserError(Exception):
    """A mistake in the command or its input. The message gives the cause and the next step."""


class RunError(Exception):
    """A run that cannot go on, for a reason that needs no traceback."""


class OutOfMemory(RunError):
    """One process could not allocate memory."""


class Interrupted(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def did_you_mean(typed: str, valid: Iterable[str]) -> str:
    """A sentence with the valid names nearest to `typed`, or all of them when none is near."""
    names = sorted(valid)
    if nearest := get_close_matches(typed.lower(), names, n=3, cutoff=0.6):
        return f"Did you mean {' or '.join(nearest)}?"
    return f"Choose from: {', '.join(names)}."
