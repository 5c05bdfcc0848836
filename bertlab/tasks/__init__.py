"""One module per task family: its features, loss, metrics and predictions."""

from bertlab.models.heads import Head
from bertlab.tasks.base import TextTask
from bertlab.tasks.choice.task import Choice
from bertlab.tasks.mlm.task import MaskedLM
from bertlab.tasks.qa.task import Span
from bertlab.tasks.ranking.embedding import Embedding, Similarity
from bertlab.tasks.ranking.task import Rank
from bertlab.tasks.sequence.classification import Classification
from bertlab.tasks.sequence.multilabel import MultiLabel
from bertlab.tasks.sequence.regression import Regression
from bertlab.tasks.speech.task import Speech
from bertlab.tasks.tagging.task import Tag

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
