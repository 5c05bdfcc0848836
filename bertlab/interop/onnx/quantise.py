"""Static int8 for a graph's linear layers, in the form that both runtimes turn into integer products.

Every scale is fixed here, from what real texts send through the float graph, so no answer depends on its
batch. A few channels of an encoder's states are far larger than the rest, and would leave those no steps.
So each channel is scaled down, and its weights up, as in SmoothQuant (Xiao et al., 2023).
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnx_ir.tape import Tape

from bertlab.errors import RunError, UserError
from bertlab.interop.onnx.reading import WORD_TABLES
from bertlab.interop.onnx.runtimes import Arrays, open_session, usable_cores

_STRENGTHS = (0.35, 0.5, 0.65, 0.8)  # Of the smoothing. Each layer gets the one that errs least.
_SAMPLE_ROWS = 256  # Of each layer's input, on which errors are measured.
_LARGEST_FILE = 2**31 - 2**26  # Of protobuf, less room for all but the weights.


class _Seen(NamedTuple):
    """Of one layer's input. All but `sample` are [channels]."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    sample: np.ndarray


@dataclass(frozen=True)
class _Int8Layer:
    """All matrices that read one input, such as those of queries, keys and values, side by side."""

    smoothing: np.ndarray  # [inputs]: what each channel is multiplied by
    step: np.float32
    zero: np.uint8
    weights: np.ndarray  # [inputs, outputs]
    weight_steps: np.ndarray  # [outputs]
    bias: np.ndarray  # [outputs], in steps of the products
    error: float  # Its mean square, as a share of a typical token's output.

    @classmethod
    def fit(cls, weights: np.ndarray, bias: np.ndarray, seen: _Seen) -> "_Int8Layer":
        exact = seen.sample @ weights
        return min(
            (cls._smoothed(weights, bias, seen, exact, one) for one in _STRENGTHS), key=lambda one: one.error
        )

    @classmethod
    def _smoothed(
        cls, weights: np.ndarray, bias: np.ndarray, seen: _Seen, exact: np.ndarray, strength: float
    ) -> "_Int8Layer":
        # A channel that these texts left quiet may speak for others, so it keeps a typical one's room.
        ranges = _at_least_median(np.maximum(-seen.lowest, seen.highest))
        smoothing = _at_least_median(abs(weights).max(1)) ** (1 - strength) / ranges**strength
        lowest, highest = (seen.lowest * smoothing).min(initial=0), (seen.highest * smoothing).max(initial=0)
        step = np.float32((highest - lowest) / 255 or 1)
        zero = np.round(-lowest / step)

        scaled = weights / smoothing[:, None]
        weight_steps = np.maximum(_weight_steps(scaled), abs(bias) / step / 2**29).clip(min=1e-20)
        whole = np.round(scaled / weight_steps)
        # What rounding the weights does to the mean input, the bias undoes.
        correction = seen.mean @ weights - (seen.mean * smoothing) @ whole * weight_steps

        inputs = np.round(seen.sample * smoothing / step).clip(-zero, 255 - zero)
        errors = inputs @ whole * (step * weight_steps) + correction - exact
        typical = np.median(np.square(exact - np.median(exact, 0)).mean(1))
        return cls(
            smoothing,
            step,
            np.uint8(zero),
            whole.astype(np.int8),
            weight_steps,
            np.round((bias + correction) / (step * weight_steps)).astype(np.int32),
            float(np.square(errors).mean() / max(typical, 1e-20)),
        )


def _at_least_median(values: np.ndarray) -> np.ndarray:
    return values.clip(min=max(np.median(values), 1e-6))


def _weight_steps(weights: np.ndarray) -> np.ndarray:
    """Without VNNI, a CPU adds the products of two neighbouring channels in 16 bits, where they saturate.

    They cannot if no two such weights add up to more than 128. That leaves finer steps than 7 bits would.
    """
    pairs = abs(weights[:-1:2] + weights[1::2]).max(0, initial=0)
    return np.maximum(abs(weights).max(0), pairs) / np.float32(127)


class Quantiser:
    """Calibrated once, it writes the graph with any choice of layers left in float."""

    def __init__(self, graph: Path, feeds: Sequence[Arrays]) -> None:
        """The `feeds` have no padding. The file must stay as it is."""
        self._graph, model = graph, ir.load(graph)
        if not (layers := _linear_layers(model)):
            raise UserError("This model has no ordinary linear layers to quantise. Leave out int8=true.")
        seen = _watch(model, [nodes[0].inputs[0] for nodes in layers.values()], feeds)
        self._layers = {
            name: _Int8Layer.fit(
                np.concatenate([_constant(node.inputs[1]) for node in nodes]).T.copy(),
                np.concatenate(list(map(_bias_of, nodes))),
                one,
            )
            for (name, nodes), one in zip(layers.items(), seen, strict=True)
        }
        self.worst_first = sorted(self._layers, key=lambda name: -self._layers[name].error)

    def write(self, path: Path, in_float: Collection[str] = ()) -> None:
        model = ir.load(self._graph)
        for name, nodes in _linear_layers(model).items():
            if name not in in_float:
                _replace(nodes, self._layers[name], name)
        _halve_word_table(model.graph)
        RemoveUnusedNodesPass()(model)
        _save(model, path)


def _linear_layers(model: ir.Model) -> dict[str, list[Any]]:
    """The Gemm nodes that share an input, by their module's name. The head, after the last norm, is left."""
    nodes: list[Any] = list(model.graph)
    end = max(
        (place for place, node in enumerate(nodes) if node.op_type == "LayerNormalization"), default=None
    )
    by_input = defaultdict(list)
    for node in nodes[:end]:
        is_linear = node.op_type == "Gemm" and node.attributes.get_int("transB")
        if is_linear and [one.is_initializer() for one in node.inputs[:2]] == [False, True]:
            by_input[node.inputs[0]].append(node)
    layers: dict[str, list[Any]] = {}
    for own in by_input.values():
        name = own[0].inputs[1].name.removeprefix("model.").removesuffix(".weight")
        name = name.rpartition(".")[0] if own[1:] else name
        layers[f"{name}#{len(layers)}" if name in layers else name] = own  # ALBERT's layers share weights.
    return layers


def _watch(model: ir.Model, inputs: Sequence[Any], feeds: Sequence[Arrays]) -> list[_Seen]:
    model.graph.outputs[:] = inputs
    with TemporaryDirectory() as folder:
        _save(model, probe := Path(folder, "probe.onnx"))
        session = open_session(probe, "onnxruntime", usable_cores())
        rng, share, by_feed = np.random.default_rng(0), ceil(_SAMPLE_ROWS / len(feeds)), []
        for feed in feeds:
            by_feed.append(
                [
                    _Seen(rows.min(0), rows.max(0), rows.mean(0), rng.choice(rows, share))
                    for rows in session(feed)
                ]
            )
    seen = []
    for parts in zip(*by_feed, strict=True):
        lowest, highest, means, samples = map(np.stack, zip(*parts, strict=True))
        if not np.isfinite(means).all():
            raise RunError("The float graph's states are not finite on these texts, so nothing was written.")
        seen.append(_Seen(lowest.min(0), highest.max(0), means.mean(0), np.concatenate(samples)))
    return seen


def _replace(nodes: Sequence[Any], layer: _Int8Layer, name: str) -> None:
    """ONNX Runtime fuses a Gemm only if its bias is quantised too."""
    graph = nodes[0].graph
    tape = Tape()

    def constant(values: Any) -> ir.Value:
        value = tape.initializer(ir.tensor(np.array(values)), f"{name}.int8.{len(tape.initializers)}")
        graph.register_initializer(value)
        return value

    steps = constant(layer.step), constant(layer.zero)
    smoothed = tape.op("Mul", [nodes[0].inputs[0], constant(layer.smoothing)])
    rows = tape.op("DequantizeLinear", [tape.op("QuantizeLinear", [smoothed, *steps]), *steps])
    start, outputs = 0, []
    for node in nodes:
        own = slice(start, start := start + node.inputs[1].shape[0])
        own_steps = layer.weight_steps[own]
        weights = layer.weights[:, own], own_steps, np.zeros(len(own_steps), np.int8)
        bias = layer.bias[own], own_steps * layer.step
        operands = [
            tape.op("DequantizeLinear", list(map(constant, parts)), {"axis": axis})
            for parts, axis in ((weights, 1), (bias, 0))
        ]
        outputs.append(tape.op("Gemm", [rows, *operands]))
    replaced = [node.outputs[0] for node in nodes]
    for relu in (user for one in replaced for user in one.consumers() if user.op_type == "Relu"):
        # ONNX Runtime would join it to a Gemm in float, and unpack the weights in every pass.
        relu.op_type = "Max"
        relu.resize_inputs(2)
        relu.replace_input_with(1, constant(np.float32(0)))
    ir.convenience.replace_nodes_and_values(graph, nodes[0], nodes, tape.nodes, replaced, outputs)


def _halve_word_table(graph: ir.Graph) -> None:
    """It is often the largest weight. No product reads it, so 16 bits cost neither time nor accuracy."""
    for table in list(graph.initializers.values()):
        users = table.consumers()
        if str(table.name).endswith(WORD_TABLES) and [one.op_type for one in users] == ["Gather"]:
            table.const_value, table.dtype = (
                ir.tensor(_constant(table).astype(np.float16)),
                ir.DataType.FLOAT16,
            )
            tape = Tape()
            rows = tape.op("Cast", [tape.op("Gather", users[0].inputs)], {"to": ir.DataType.FLOAT})
            ir.convenience.replace_nodes_and_values(
                graph, users[0], users, tape.nodes, users[0].outputs, [rows]
            )


def _constant(value: Any) -> np.ndarray:
    return value.const_value.numpy()


def _bias_of(node: Any) -> np.ndarray:
    """The exporter drops one that is all 0."""
    return _constant(node.inputs[2]) if node.inputs[2:] else np.zeros(node.inputs[1].shape[0], np.float32)


def _save(model: ir.Model, path: Path) -> None:
    size = sum(_constant(one).nbytes for one in model.graph.initializers.values())
    path.with_name(large := f"{path.name}.data").unlink(missing_ok=True)
    ir.save(model, path, external_data=large if size > _LARGEST_FILE else None)
