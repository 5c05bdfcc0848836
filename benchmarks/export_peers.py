"""Stock int8 for a transformers model, as the docs of ONNX Runtime and of OpenVINO advise."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

# All three would report to their makers.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", NNCF_CI="1")

Feed = dict[str, np.ndarray]
Engine = Callable[[Sequence[Feed]], list[np.ndarray]]  # From batches to each one's first output.


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def write_peers(model: Any, example: Feed, calibration: Sequence[Feed], folder: Path) -> None:
    """Static int8 by NNCF, and dynamic int8 both with and without ONNX Runtime's transformer optimizer."""
    import nncf
    import openvino
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    names, inputs = list(example), tuple(map(torch.tensor, example.values()))
    module = _FirstOutput(model, names).eval()
    converted = openvino.convert_model(module, example_input=inputs, input=[[-1, -1]] * len(names))
    samples = nncf.Dataset(calibration, lambda feed: list(feed.values()))
    quantised = nncf.quantize(
        converted, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(calibration)
    )
    openvino.save_model(quantised, folder / "static.xml")

    model.set_attn_implementation("eager")  # The form that the optimizer looks for.
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        module, inputs, plain := folder / "plain", dynamo=False, input_names=names, dynamic_axes=axes
    )
    sizes = model.config.num_attention_heads, model.config.hidden_size
    optimize_model(str(plain), "bert", *sizes).save_model_to_file(str(fused := folder / "fused"))
    for file in (plain, fused):
        options = {"DefaultTensorType": 1}  # Float, for the fused operators' outputs.
        quantize_dynamic(
            file, file.with_suffix(".onnx"), per_channel=True, reduce_range=True, extra_options=options
        )
        file.unlink()


def onnxruntime_engines(folder: Path) -> Iterator[tuple[str, Engine]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # The next contestant needs the cores.
    for form in ("plain", "fused"):
        session = onnxruntime.InferenceSession(folder / f"{form}.onnx", options)
        yield form, lambda feeds, session=session: [session.run(None, feed)[0] for feed in feeds]


def openvino_engines(folder: Path) -> Iterator[tuple[str, Engine]]:
    import openvino

    core = openvino.Core()
    quick = core.compile_model(folder / "static.xml", "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    yield "latency", lambda feeds: [quick(list(feed.values()))[0] for feed in feeds]
    queue = openvino.AsyncInferQueue(
        core.compile_model(folder / "static.xml", "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    )

    def in_streams(feeds: Sequence[Feed]) -> list[np.ndarray]:
        found = {}
        queue.set_callback(
            lambda request, place: found.update({place: request.get_output_tensor(0).data.copy()})
        )
        for place, feed in enumerate(feeds):
            queue.start_async(list(feed.values()), place)
        queue.wait_all()
        return [found[place] for place in range(len(feeds))]

    yield "throughput", in_streams
