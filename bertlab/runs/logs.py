"""bertlab's messages go to the screen and to `run.log`; the libraries' warnings only to `run.log`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_OWN = logging.getLogger("bertlab")


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stderr)  # Keeps a progress bar in one piece.


def configure_logging() -> None:
    """For the command line. A program that imports bertlab keeps its own logging."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.captureWarnings(True)
    root = logging.getLogger()
    if not root.handlers:  # Lightning then adds no handler of its own.
        root.addHandler(logging.NullHandler())
    if not _OWN.handlers:
        _OWN.addHandler(_Screen(logging.INFO))
    _OWN.setLevel(logging.DEBUG)


def silence() -> None:
    """For all processes of a run but the first, which would only repeat it."""
    _OWN.setLevel(logging.ERROR)


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # A full disk is reported once.
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        with suppress(OSError):
            handler.close()
