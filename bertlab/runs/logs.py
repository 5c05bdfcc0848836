"""bertlab's messages go to the screen and to `run.log`; the libraries' warnings only to `run.log`."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

_LOGGER = logging.getLogger("bertlab")
_LIGHTNING = ("pytorch_lightning.utilities.rank_zero", "lightning_fabric.utilities.rank_zero")


class _ScreenHandler(logging.Handler):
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
    if not _LOGGER.handlers:
        _LOGGER.addHandler(_ScreenHandler(logging.INFO))
    _LOGGER.setLevel(logging.DEBUG)


@contextmanager
def shown_for_a_call() -> Iterator[None]:
    """A command's messages, and no others, for as long as one call of the Python API takes."""
    saved = (_LOGGER.level, _LOGGER.propagate, list(_LOGGER.handlers))
    lightning = {one: one.level for one in map(logging.getLogger, _LIGHTNING)}
    if not _LOGGER.handlers:
        _LOGGER.addHandler(_ScreenHandler(_LOGGER.level or logging.INFO))
    _LOGGER.setLevel(logging.DEBUG)
    _LOGGER.propagate = False
    for logger in lightning:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        level, _LOGGER.propagate, _LOGGER.handlers[:] = saved
        for logger, before in {_LOGGER: level, **lightning}.items():
            logger.setLevel(before)


@contextmanager
def quietly() -> Iterator[None]:
    """For a step that would only repeat its messages. Warnings still show."""
    before = logging.root.manager.disable
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(before)


def silence() -> None:
    """For all processes of a run but the first, which would only repeat it."""
    _LOGGER.setLevel(logging.ERROR)


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    handler = logging.FileHandler(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # A full disk is reported once.
    top = logging.getLogger() if _LOGGER.propagate else _LOGGER
    top.addHandler(handler)
    try:
        yield
    finally:
        top.removeHandler(handler)
        with suppress(OSError):
            handler.close()
