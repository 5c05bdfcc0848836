"""One module per task family: its features, loss, metrics and predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bertlab.models.heads import Head
from bertlab.tasks.base import TextTask
from bertlab.tasks.choice.task import Choice
from bertlab.tasks.qa.task import Span
from bertlab.tasks.ranking.embedding import Embedding, Similarity
from bertlab.tasks.ranking.task import Rank
from bertlab.tasks.sequence.classification import Classification
from bertlab.tasks.sequence.multilabel import MultiLabel
from bertlab.tasks.sequence.regression import Regression
from bertlab.tasks.tagging.task import Tag

if TYPE_CHECKING:
    from bertlab.tasks.mlm.task import MaskedLM
    from bertlab.tasks.speech.task import Speech

__all__ = [
    "Choice",
    "Classification",
    "Embedding",
    "Head",
    "MaskedLM",
    "MultiLabel",
    "Rank",
    "Regression",
    "Similarity",
    "Span",
    "Speech",
    "Tag",
    "TextTask",
]

_NEVER_EXPORTED = {"MaskedLM": "mlm", "Speech": "speech"}


def __getattr__(name: str) -> Any:
    """The other families load PyTorch only in the methods that train or score, as an export runs without."""
    if name not in _NEVER_EXPORTED:
        raise AttributeError(f"module 'bertlab.tasks' has no attribute {name!r}")
    return getattr(import_module(f"bertlab.tasks.{_NEVER_EXPORTED[name]}.task"), name)
