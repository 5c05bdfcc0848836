"""Writing a model's ONNX graphs, and checking them against the network that bertlab itself runs."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bertlab.data.tokenizer import InputEncoder, Tokens
from bertlab.errors import RunError, UserError, first_line
from bertlab.interop.onnx.graphs import Graph, WindowedGraph
from bertlab.interop.onnx.manifest import ID_BYTES, Manifest
from bertlab.interop.onnx.runner import GraphRunner

OPSET = 20  # The first with GELU as one operator.
TOLERANCE = 1e-4  # The root-mean-square error allowed, as a share of the outputs' own size.
_LEAST_LOGIT = 0.2  # Logits of random tokens may all lie near 0, which says nothing of their scale.

_WORDS_IN_CHECK = 32  # Few, so that two texts share some.
_LONGEST_CHECK = 1024  # A graph holds all attention scores at once, which at 8,192 tokens takes gigabytes.


@dataclass(frozen=True)
class OnnxExport:
    graphs: Sequence[Graph]
    reference: Callable[[Sequence[Tokens]], np.ndarray]  # What bertlab itself gives.
    tokenizer: Any
    encoder: InputEncoder

    @property
    def _has_windows(self) -> bool:
        return isinstance(self.graphs[0], WindowedGraph)

    def write(self, folder: Path, manifest: Manifest) -> float:
        """Returns the largest difference of an output from PyTorch's."""
        # No size is 1, which the exporter would take for a constant, and no two are equal.
        sizes = {"batch": 2, "options": 3, "length": 5, "passage_length": 7}
        if self._has_windows:
            sizes["length"] = 3 * self.encoder.max_length
        for name, graph in zip(manifest.graphs, self.graphs, strict=True):
            example = {
                name: torch.ones([sizes[one] for one in axes]).long() for name, axes in graph.axes.items()
            }
            for states in example.keys() & {"states", "passage_states"}:
                has_ids = manifest.layout is not None and manifest.layout.join == "match"
                width = graph.model.config.hidden_size + ID_BYTES * has_ids
                example[states] = torch.zeros(*example[states].shape, width)
            write_graph(graph, example, folder / name)
        return self._check(GraphRunner(folder, manifest, runtime="onnxruntime"))

    def _check(self, runner: GraphRunner) -> float:
        """On shapes other than the exported one: a lone short input, a ragged batch, the longest input."""
        most = min(self.encoder.max_length, _LONGEST_CHECK) * (3 if self._has_windows else 1)
        found, expected = [], []
        for count, longest in ((1, 2), (8, 24), (2, most)):
            inputs = self._random_inputs(count, longest)
            found += runner.outputs([one._asdict() for one in inputs])
            expected.append(self.reference(inputs))
        outputs, reference = np.concatenate(found), np.concatenate(expected)
        if runner.manifest.sigmoid:  # Near 0 and 1, a score no longer tells its logit so exactly.
            outputs, reference = np.tanh(outputs / 2), np.tanh(reference / 2)
        errors = np.abs(outputs - reference)
        size = max(_root_mean_square(reference), 0 if runner.manifest.embedding else _LEAST_LOGIT)
        if not _root_mean_square(errors) <= TOLERANCE * size:
            raise RunError(
                f"The ONNX outputs differ from PyTorch's by up to {errors.max():.3g}, so nothing was written."
            )
        return float(errors.max())

    def _random_inputs(self, count: int, longest: int) -> list[Tokens]:
        """`count` pairs of texts. The first fills `longest` tokens, if they fit."""
        rng = np.random.default_rng(count)
        words = np.setdiff1d(list(self.tokenizer.get_vocab().values()), self.tokenizer.all_special_ids)
        words = rng.choice(words, _WORDS_IN_CHECK)
        lengths = [(longest, longest), *rng.integers(1, longest // 4 + 2, (count - 1, 2)).tolist()]
        return [
            self.encoder.join(*(rng.choice(words, size).tolist() for size in sizes))
            for sizes in (pair[:1] if self._has_windows else self.encoder.fit(*pair) for pair in lengths)
        ]


def write_graph(graph: Graph, example: Mapping[str, torch.Tensor], path: Path) -> None:
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                kwargs={"inputs": example},
                dynamic_shapes={"inputs": {name: dict(enumerate(axes)) for name, axes in graph.axes.items()}},
                input_names=list(example),
                output_names=graph.outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"PyTorch cannot export {graph.model.config.model_type} models to ONNX: "
            f"{first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this installation.
    program.save(path)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of much that does not apply. The check of the result decides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _root_mean_square(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))
