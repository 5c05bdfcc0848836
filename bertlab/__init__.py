"""Pretrain, fine-tune, decompose and compare BERT-family encoders."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bertlab.errors import UserError
    from bertlab.inference.predictor import load

__version__ = "0.1.0"
__all__ = ["UserError", "load"]

_HOMES = {"UserError": "bertlab.errors", "load": "bertlab.inference.predictor"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers before PyTorch has loaded."""
    if name not in _HOMES:
        raise AttributeError(f"module 'bertlab' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
