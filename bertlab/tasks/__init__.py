"""One module per task family: its features, loss, metrics and predictions."""

from bertlab.tasks.base import TextTask
from bertlab.tasks.choice import Choice
from bertlab.tasks.classification import Classification
from bertlab.tasks.regression import Regression
from bertlab.tasks.span import Span

__all__ = ["Choice", "Classification", "Regression", "Span", "TextTask"]
