"""Static int8: the quantiser on small graphs, and the gate through the command."""

import json
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from onnx import helper, numpy_helper
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st

from bertlab.cli import main
from bertlab.config.settings import DataSettings
from bertlab.data.tokenizer import InputEncoder
from bertlab.inference.gate import Gate, _Judge
from bertlab.interop.onnx import quantise
from bertlab.interop.onnx.manifest import Manifest
from bertlab.interop.onnx.runner import GraphRunner
from bertlab.interop.onnx.runtimes import RUNTIMES, open_session
from bertlab.tasks import Classification
from bertlab.tasks.ranking.embedding import vector_agreement
from tests.interop.test_export import assert_nothing_local
from tests.running import refusal
from tests.tiny import read_lines, save_model, sentence

WIDTH = 64


def quantised(weights, rows, activation="Identity"):
    """A graph of one linear layer for each matrix, with a bias of 1, calibrated on `rows`."""
    nodes, constants, value = [], {"bias": np.ones(WIDTH)}, "rows"
    for name, matrix in weights.items():
        constants[f"{name}.weight"] = matrix
        nodes += [
            helper.make_node("Gemm", [value, f"{name}.weight", "bias"], [f"{name}.sum"], transB=1),
            helper.make_node(activation, [f"{name}.sum"], [value := f"{name}.out"]),
        ]
    ends = [
        [helper.make_tensor_value_info(one, onnx.TensorProto.FLOAT, ["n", WIDTH])] for one in ("rows", value)
    ]
    stored = [numpy_helper.from_array(one.astype(np.float32), name) for name, one in constants.items()]
    graph = helper.make_graph(nodes, "layers", *ends, stored)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), "float.onnx"
    )
    quantiser = quantise.Quantiser(Path("float.onnx"), [{"rows": part} for part in np.split(rows, 8)])
    quantiser.write(Path("int8.onnx"))
    return quantiser


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_an_outlier_channel_leaves_the_others_their_precision(runtime):
    """With one scale for all channels, the ordinary ones would round to 0."""
    sizes = np.where(np.arange(WIDTH) == 5, np.float32(1000), 1)
    matrix, new = normal(WIDTH, WIDTH) / sizes, normal(50, WIDTH, seed=2) * sizes
    matrix[7] = 0
    quantised({"only": matrix}, normal(512, WIDTH, seed=1) * sizes)
    (found,) = open_session(Path("int8.onnx"), runtime, 1)({"rows": new})
    assert np.std(found - (new @ matrix.T + 1)) < 0.05 * np.std(new @ matrix.T)
    np.testing.assert_allclose(found[:, 7], 1, atol=1e-4)


def test_products_are_whole_numbers_that_saturate_on_no_processor():
    quantised({"first": abs(normal(WIDTH, WIDTH)), "second": normal(WIDTH, WIDTH)}, normal(64, WIDTH), "Relu")
    stored = map(numpy_helper.to_array, onnx.load("int8.onnx").graph.initializer)
    matrices = np.array([one for one in stored if one.ndim == 2], int)  # [2, inputs, outputs]
    assert 63 < abs(matrices).max() <= abs(matrices[:, ::2] + matrices[:, 1::2]).max() <= 2**15 // 255
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    onnxruntime.InferenceSession("int8.onnx", options)
    assert [node.op_type for node in onnx.load("fused.onnx").graph.node if "Gemm" in node.op_type] == [
        "QGemm"
    ] * 2


def test_the_layer_that_errs_most_comes_first():
    """The second takes out what all channels share, and leaves little but the rounding."""
    weights = {
        "fair": np.ones((WIDTH, WIDTH)) + np.eye(WIDTH),
        "bad": np.eye(WIDTH) - 1 / WIDTH,
        "good": normal(WIDTH, WIDTH),
    }
    assert quantised(weights, normal(256, WIDTH)).worst_first[0] == "bad"


def test_vectors_that_all_lie_near_the_mean_do_not_agree():
    exact = 20 + normal(40, WIDTH)
    assert vector_agreement(exact + 0.02 * normal(40, WIDTH, seed=1), exact) > 0.99
    assert vector_agreement(20 + normal(40, WIDTH, seed=1), exact) < 0.3


def scramble(monkeypatch, is_chosen):
    """Gives random weights to the layers with these numbers, and marks them as the worst."""
    fit, numbers, rng = quantise._Int8Layer.fit, iter(range(99)), np.random.default_rng(0)

    def scrambled(*arguments):
        layer = fit(*arguments)
        if not is_chosen(next(numbers)):
            return layer
        return replace(layer, weights=rng.integers(-63, 64, layer.weights.shape, np.int8), error=1.0)

    monkeypatch.setattr(quantise._Int8Layer, "fit", scrambled)


def write_texts():
    rng = random.Random(0)
    Path("texts.txt").write_text("\n".join(sentence(rng) for _ in range(80)))


@pytest.mark.slow
def test_a_run_is_gated_by_its_own_metric_on_its_own_dev(trained):
    run = trained("classify")
    assert main(["export", f"checkpoint={run.path}", "out=served", "int8=true", "keep=0.9"]) == 0
    about = Manifest.read("served")
    gate, results = about.gate, run.read_results()
    assert (about.weights, gate.metric, gate.keep) == ("int8", "macro_f1", 0.9)
    assert gate.examples == len(read_lines(run.path / "predictions/dev.jsonl"))
    assert gate.float_score == pytest.approx(results["metrics"]["dev"]["macro_f1"])
    assert gate.kept == gate.int8_score / gate.float_score >= 0.9
    card = Path("served/README.md").read_text()
    assert (run.model / "README.md").read_text().partition("# Model card")[2] in card
    assert ModelCard(card).data.library_name == "onnx"
    assert f"{gate.kept:.4f}" in card.partition("int8 gate")[2]
    assert_nothing_local()
    assert not {"source", "companions", "submission"} & about.task.keys()

    ids = np.random.default_rng(0).integers(5, 20, (30, 30))
    rows = [
        {"input_ids": own[:size], "type_ids": [0] * size, "segment_lengths": [size, 0]}
        for size, own in enumerate(ids, 1)
    ]
    runner = GraphRunner("served", about, runtime="onnxruntime")
    together = runner.outputs(rows)
    np.testing.assert_allclose(together, [runner.outputs([row])[0] for row in rows], atol=1e-6)
    other = GraphRunner("served", about, runtime="openvino").outputs(rows)
    assert np.std(np.subtract(other, together)) < 0.1 * np.std(together)


@pytest.mark.slow
def test_a_bad_layer_goes_back_to_float_and_a_pooling_layer_costs_no_product(monkeypatch):
    """The last layer is an ordinary one, whose weights make it take the mean of the tokens."""
    auto_class = transformers.AutoModelForSequenceClassification
    model = auto_class.from_pretrained(
        save_model("model", "bert", auto_class, num_hidden_layers=2, num_labels=1)
    )
    last = model.bert.encoder.layer[-1]
    for linear in (one for one in last.modules() if isinstance(one, torch.nn.Linear)):
        linear.weight.data.zero_()
    last.attention.self.value.weight.data = torch.eye(32)
    last.attention.output.dense.weight.data = 1000 * torch.eye(32)
    model.save_pretrained("model")
    write_texts()
    scramble(monkeypatch, lambda number: number == 1)
    assert main(["export", "checkpoint=model", "out=served", "int8=true", "data.train=texts.txt"]) == 0
    gate = json.loads(Path("served/export.json").read_bytes())["gate"]
    assert gate["float_layers"] == ["bert.encoder.layer.0.attention.output.dense"]
    assert (gate["int8_layers"], gate["metric"], gate["examples"]) == (3, None, 40)
    assert gate["kept"] == gate["agreement"] >= 0.99


def test_a_broken_graph_does_not_pass_because_all_texts_have_one_class():
    task = Classification(name="classify", pairs=False, labels=["usual", "rare"])
    encoder = InputEncoder(transformers.AutoTokenizer.from_pretrained(save_model("model")), 32)
    write_texts()
    given = {"train": "texts.txt", "dev_share": 0.5, "skip_broken": False, "overlap": "avoid", "seed": 0}
    data = DataSettings(**dict.fromkeys(DataSettings.model_fields) | given | {"workers": 0})

    def graph(*logits):
        return SimpleNamespace(
            manifest=SimpleNamespace(head="sequence"), outputs=lambda rows: [np.array([logits]) for _ in rows]
        )

    judge = _Judge(Gate(data, own_data=True).read(task, encoder), graph(4.0, -4.0), 0.99)
    (_, close), (verdict, far) = (judge.verdict(graph(size, -size), [], 0) for size in (3.8, 0.1))
    assert verdict.kept == 1 and far < 0.1 and close > 0.99


@pytest.mark.slow
def test_an_embedding_model_with_random_int8_weights_is_refused(monkeypatch, capsys):
    modules = [st.Transformer(save_model("start", num_hidden_layers=1)), st.Pooling(32), st.Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save("model", create_model_card=False)
    command = ["export", "checkpoint=model", "out=served", "int8=true"]
    assert "data.train=FILE" in refusal(capsys, *command)
    assert "keep is for the gate" in refusal(capsys, *command[:-1], "keep=0.9")
    write_texts()
    scramble(monkeypatch, lambda _: True)
    assert main([*command, "data.train=texts.txt"]) == 1
    assert "does not bear int8=true" in capsys.readouterr().err
    assert not Path("served").exists()
