"""Writing, quantising and running one ONNX graph."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bertlab.errors import UserError, first_line
from bertlab.interop.onnx.graphs import Graph

OPSET = 18


def write_graph(graph: Graph, example: Mapping[str, np.ndarray], path: Path) -> None:
    """No dynamic axis of `example` may have size 1, which the exporter would take for a constant."""
    inputs = {name: torch.from_numpy(example[name]) for name in graph.axes}
    dynamic = {name: dict(enumerate(axes)) for name, axes in graph.axes.items()}
    try:
        with _quiet():
            program = torch.onnx.export(
                graph,
                kwargs={"inputs": inputs},
                dynamic_shapes={"inputs": dynamic},
                input_names=list(inputs),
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


def quantise(path: Path) -> None:
    """int8 weights in the linear layers, in place. Activations are scaled as the graph runs."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(path)
    del model.graph.value_info[:]  # The quantiser transposes weights, and would trip on their old shapes.
    large_weights = path.with_name(f"{path.name}.data")
    is_large = large_weights.exists()
    large_weights.unlink(missing_ok=True)
    with _quiet():
        quantize_dynamic(
            model,
            path,
            op_types_to_quantize=["MatMul"],
            weight_type=QuantType.QInt8,
            per_channel=True,
            reduce_range=True,  # Without VNNI instructions, full-range products saturate.
            use_external_data_format=is_large,
        )


def open_graph(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_graph(session: Any, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    return session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter and the quantiser warn of much that does not apply. The check of the result decides."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
