"""Counts of what the model is asked and what it answers, so that a change in either can be seen."""

from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram

_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1)
_LENGTHS = [2**power for power in range(2, 14)]


class Drift:
    def __init__(self, labels: Iterable[str]) -> None:
        """Only the model's own `labels` name a series, and so never a client's text."""
        self.registry = registry = CollectorRegistry()
        self._tokens = Histogram(
            "bertlab_input_tokens", "Tokens that an input is read as", registry=registry, buckets=_LENGTHS
        )
        self.truncated = Counter("bertlab_truncated_inputs", "Inputs that were cut", registry=registry)
        self._abstentions = Counter("bertlab_abstentions", "Predictions with abstain", registry=registry)
        self._confidence = Histogram(
            "bertlab_confidence", "Of each prediction that has one", registry=registry, buckets=_CONFIDENCES
        )
        predicted = Counter(
            "bertlab_predictions", "Classes, labels or entities", ["label"], registry=registry
        )
        self._predicted = {label: predicted.labels(label) for label in labels}

    def count(self, prediction: Any, tokens: int, *, truncated: bool) -> None:
        self._tokens.observe(tokens)
        if truncated:
            self.truncated.inc()
        if not isinstance(prediction, Mapping):
            return
        if prediction.get("abstain"):
            self._abstentions.inc()
        if isinstance(confidence := prediction.get("confidence", prediction.get("probability")), float):
            self._confidence.observe(confidence)
        answer = prediction.get("prediction") if self._predicted else []
        for one in answer if isinstance(answer, list) else [answer]:
            label = one.get("type") if isinstance(one, Mapping) else one
            if isinstance(label, str) and label in self._predicted:
                self._predicted[label].inc()
