"""A tagger's output as transformers' pipeline gives it, by each of its aggregation strategies."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from bertlab.data.features import Encoded
from bertlab.inference.predictor import Predictor
from bertlab.tasks.calibration import log_softmax
from bertlab.tasks.tagging.tags import OUTSIDE, entities_in

Strategy = Literal["none", "simple", "first", "average", "max"]


class _Tagged(NamedTuple):
    """A token or a word."""

    number: int  # Of its first token, in the text.
    start: int
    end: int
    probabilities: np.ndarray  # [tags]


@dataclass(frozen=True)
class Aggregation:
    model: Predictor
    strategy: Strategy
    ignored: Collection[str]

    def __call__(self, example: Encoded, outputs: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        text, parts = example.record["text"], list(self._parts(example, outputs))
        tags = [self.model.task.head.labels[int(part.probabilities.argmax())] for part in parts]

        def entity(some: Sequence[_Tagged]) -> dict[str, Any]:
            start, end = some[0].start, some[-1].end
            score = sum(float(one.probabilities.max()) for one in some) / len(some)
            return {"word": text[start:end], "score": score, "start": start, "end": end}

        if self.strategy == "none":
            lead = self.model.encoder.leading_specials
            return [
                {"entity": tag, "index": lead + part.number, **entity([part])}
                for tag, part in zip(tags, parts, strict=True)
                if tag not in self.ignored
            ]
        groups = entities_in(f"I-{tag}" if tag == OUTSIDE else tag for tag in tags)
        return [
            {"entity_group": name, **entity(parts[first:end])}
            for name, first, end in groups
            if name not in self.ignored
        ]

    def _parts(self, example: Encoded, outputs: Sequence[np.ndarray]) -> Iterator[_Tagged]:
        """Each word is read from its own window."""
        ((_, offsets),) = self.model.encoder.tokenize_with_offsets([example.record["text"]])
        starts, ends = np.ascontiguousarray(offsets.T)
        for row, logits in zip(example.rows, outputs, strict=True):
            probabilities, edges = np.exp(log_softmax(logits.T)).T, row["edges"].reshape(-1, 2)
            # Each word's tokens, by their numbers in the text.
            spans = np.stack([ends.searchsorted(edges[:, 0], "right"), starts.searchsorted(edges[:, 1])], 1)
            for place, (start, end), (first, last) in zip(
                row["firsts"], edges.tolist(), spans.tolist(), strict=True
            ):
                own = probabilities[place : place + max(last - first, 1)]  # [tokens, tags]
                match self.strategy:
                    case "first":
                        yield _Tagged(first, start, end, own[0])
                    case "average":
                        yield _Tagged(first, start, end, own.mean(0))
                    case "max":
                        yield _Tagged(first, start, end, own[own.max(1).argmax()])
                    case _:
                        for number, one in enumerate(own, first):
                            yield _Tagged(number, max(start, int(starts[number])), int(ends[number]), one)
