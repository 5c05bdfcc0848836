"""Pretrain, fine-tune, decompose and compare BERT-family encoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertlab.errors import UserError
from bertlab.resources import VERSION

if TYPE_CHECKING:
    from bertlab.api import Run, compress, evaluate, train
    from bertlab.inference.embedder import Embedder, embed
    from bertlab.inference.predictor import load

__version__ = VERSION
__all__ = ["Embedder", "Run", "UserError", "compress", "embed", "evaluate", "load", "train"]

_MODULE_OF = {
    "load": "inference.predictor",
    **dict.fromkeys(["embed", "Embedder"], "inference.embedder"),
    **dict.fromkeys(["train", "evaluate", "compress", "Run"], "api"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers before PyTorch has loaded."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'bertlab' has no attribute {name!r}")
    return getattr(import_module(f"bertlab.{_MODULE_OF[name]}"), name)
