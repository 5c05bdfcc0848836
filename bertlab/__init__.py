"""Pretrain, fine-tune, decompose and compare BERT-family encoders."""

from typing import TYPE_CHECKING, Any

from bertlab.errors import UserError
from bertlab.resources import VERSION

if TYPE_CHECKING:
    from bertlab.inference.predictor import load

__version__ = VERSION
__all__ = ["UserError", "load"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers before PyTorch has loaded."""
    if name != "load":
        raise AttributeError(f"module 'bertlab' has no attribute {name!r}")
    from bertlab.inference.predictor import load

    return load
