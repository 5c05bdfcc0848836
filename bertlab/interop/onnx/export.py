"""A model as ONNX graphs, checked against the network that bertlab itself runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import RunError
from bertlab.interop.onnx.files import open_graph, quantise, run_graph, write_graph
from bertlab.interop.onnx.graphs import (
    ID_BYTES,
    Graph,
    PassageGraph,
    QuestionGraph,
    WholeGraph,
    WindowedGraph,
)
from bertlab.models.architectures.base import PER_TOKEN, HeadKind
from bertlab.models.decomposed.network import Decomposition

# The root-mean-square error allowed, as a share of the outputs' own size.
FP32_TOLERANCE, INT8_TOLERANCE = 1e-4, 0.5
_LEAST_LOGIT = 0.2  # Logits of random tokens may all lie near 0, which says nothing of their scale.

_WORDS_IN_CHECK = 32  # Few, so that two texts share some.
_LONGEST_CHECK = 1024  # A graph holds all attention scores at once, which at 8,192 tokens takes gigabytes.

Arrays = dict[str, np.ndarray]


def task_graphs(
    model: Any, head: HeadKind, reads_types: bool, layout: Decomposition | None, special_ids: Sequence[int]
) -> dict[str, Graph]:
    """By their file names. `model` has transformers' own layers."""
    if layout is None:
        return {"model.onnx": WholeGraph(model, head, reads_types)}
    return {
        "passage.onnx": PassageGraph(model, head, reads_types, layout),
        "question.onnx": QuestionGraph(model, head, reads_types, layout, special_ids),
    }


@dataclass(frozen=True)
class OnnxExport:
    graphs: Mapping[str, Graph]
    reference: Callable[[Sequence[Tokens]], Tensor]  # What bertlab itself gives.
    tokenizer: Any
    encoder: InputEncoder
    layout: Decomposition | None

    @property
    def model(self) -> Any:
        return next(iter(self.graphs.values())).model

    @property
    def head(self) -> HeadKind:
        return next(iter(self.graphs.values())).head

    @property
    def _has_windows(self) -> bool:
        return any(isinstance(graph, WindowedGraph) for graph in self.graphs.values())

    def write(self, folder: Path, *, int8: bool) -> float:
        """Returns the largest difference of a logit from PyTorch's."""
        self.model.set_attn_implementation("eager")  # Exported, the fused kernel gains checks for NaN.
        longest = 2 * self.encoder.max_length if self._has_windows else 24  # Not just one window.
        example = self._feeds(self._random_inputs(6, longest, options=3))
        if self.layout is not None:
            passage, question = example
            width = self.model.config.hidden_size + ID_BYTES * (self.layout.join == "match")
            question["passage_states"] = np.zeros((*passage["input_ids"].shape, width), np.float32)
        for (name, graph), feed in zip(self.graphs.items(), example, strict=True):
            write_graph(graph, feed, folder / name)
        paths = [folder / name for name in self.graphs]
        difference = self._check(paths, FP32_TOLERANCE)
        if int8:
            for path in paths:
                quantise(path)
            difference = self._check(paths, INT8_TOLERANCE)
        return difference

    def _check(self, paths: Sequence[Path], tolerance: float) -> float:
        """On shapes other than the exported one: a lone short input, a ragged batch, the longest input."""
        sessions = [open_graph(path) for path in paths]
        found, expected = [], []
        for count, longest, options in (
            (1, 2, 1),
            (8, 40, 4),
            (2, min(self.encoder.max_length, _LONGEST_CHECK) * (3 if self._has_windows else 1), 2),
        ):
            questions = self._random_inputs(count, longest, options)
            found.append(self._onnx_logits(sessions, self._feeds(questions)).ravel())
            expected.append(self.reference([one for group in questions for one in group]).numpy().ravel())
        reference = np.concatenate(expected)
        errors = np.abs(np.concatenate(found) - reference)
        size = max(_root_mean_square(reference), 0 if self.head == "embedding" else _LEAST_LOGIT)
        if not _root_mean_square(errors) <= tolerance * size:
            advice = " This model does not bear int8=true." if tolerance == INT8_TOLERANCE else ""
            raise RunError(
                f"The ONNX outputs differ from PyTorch's by up to {errors.max():.3g}, so nothing was "
                f"written.{advice}"
            )
        return float(errors.max())

    def _onnx_logits(self, sessions: Sequence[Any], feeds: Sequence[Arrays]) -> np.ndarray:
        """In the packed network's order, without padding."""
        masks = [feed["attention_mask"] for feed in feeds]
        if self.layout is not None:
            (feeds[1]["passage_states"],) = run_graph(sessions[0], feeds[0])
            masks = masks if self.layout.cached == "first" else masks[::-1]
        outputs = run_graph(sessions[-1], feeds[-1])
        logits = np.stack(outputs, -1) if self.head == "span" else outputs[0]
        return logits[np.concatenate(masks, 1) == 1] if self.head in PER_TOKEN else logits

    def _random_inputs(self, count: int, longest: int, options: int) -> list[list[Tokens]]:
        """`count` pairs of texts, in groups of `options`. The first fills `longest` tokens, if they fit."""
        rng = np.random.default_rng(count)
        words = np.setdiff1d(list(self.tokenizer.get_vocab().values()), self.tokenizer.all_special_ids)
        words = rng.choice(words, _WORDS_IN_CHECK)
        lengths = [(longest, longest), *rng.integers(1, longest + 1, (count - 1, 2)).tolist()]
        inputs = [
            self.encoder.join(*(rng.choice(words, size).tolist() for size in sizes))
            for sizes in (pair[:1] if self._has_windows else self.encoder.fit(*pair) for pair in lengths)
        ]
        return [inputs[start : start + options] for start in range(0, count, options)]

    def _feeds(self, groups: Sequence[Sequence[Tokens]]) -> list[Arrays]:
        """Each graph's padded inputs, but for the passage's states."""
        inputs = [one for group in groups for one in group]
        if self.layout is None:
            feed = self._padded(inputs, [slice(None)] * len(inputs))
            if self.head == "choice":
                feed = {name: array.reshape(len(groups), -1, array.shape[1]) for name, array in feed.items()}
            return [feed | {"pooling_mask": feed["attention_mask"].copy()}]
        first = self._padded(inputs, [slice(one.segment_lengths[0]) for one in inputs])
        second = self._padded(inputs, [slice(one.segment_lengths[0], None) for one in inputs])
        passage, question = (first, second) if self.layout.cached == "first" else (second, first)
        return [passage, question | {"passage_mask": passage["attention_mask"].copy()}]

    def _padded(self, inputs: Sequence[Tokens], parts: Sequence[slice]) -> Arrays:
        ids = [one.input_ids[part] for one, part in zip(inputs, parts, strict=True)]
        columns: Mapping[str, tuple[list[list[int]], int]] = {
            "input_ids": (ids, self.model.config.pad_token_id or 0),
            "attention_mask": ([[1] * len(row) for row in ids], 0),
            "token_type_ids": ([one.type_ids[part] for one, part in zip(inputs, parts, strict=True)], 0),
        }
        longest = max(map(len, ids))
        return {
            name: np.array([row + [filler] * (longest - len(row)) for row in rows], np.int64)
            for name, (rows, filler) in columns.items()
        }


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
