"""Exports, served with onnxruntime and tokenizers alone, against transformers or bertlab's predictions."""

import hashlib
import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from tokenizers import Tokenizer

import bertlab
from bertlab.cli import main
from bertlab.interop.onnx import export as onnx_export
from tests.running import ROOT, refusal
from tests.test_docs import blocks
from tests.tiny import save_model

pytestmark = pytest.mark.slow

PAIRS = [("what cat", "the red cat runs under a hill"), ("where the dog sleeps", "a river"), ("a", "bird")]


class Server:
    def __init__(self, checkpoint, *overrides):
        assert main(["export", f"checkpoint={checkpoint}", "out=served", *overrides]) == 0
        self.about = json.loads(Path("served/export.json").read_bytes())
        self.tokenizer = Tokenizer.from_file("served/tokenizer.json")

    def run(self, graph, **inputs):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(f"served/{graph}", options)
        return session.run(None, {one.name: inputs[one.name] for one in session.get_inputs()})

    def padded(self, pairs):
        self.tokenizer.enable_padding()
        encoded = self.tokenizer.encode_batch(pairs)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(one, field) for one in encoded]) for name, field in fields.items()}

    def segment(self, text, side):
        template = self.about["decomposition"][side]
        tokens = self.tokenizer.encode(text, add_special_tokens=False).ids
        ids = np.array([template["before"] + tokens + template["after"]])
        types = np.full_like(ids, template["type_id"])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}


def assert_nothing_local():
    for file in Path("served").iterdir():
        for folder in (ROOT, sys.prefix, Path.cwd().parent.name, Path.cwd().parents[1].name):
            assert str(folder).encode() not in file.read_bytes().replace(b"\\", b""), file


def stock(folder, auto_class, inputs):
    with torch.no_grad():
        return auto_class.from_pretrained(folder)(**{name: torch.tensor(one) for name, one in inputs.items()})


@pytest.mark.parametrize(("name", "head"), [("choice", "ForMultipleChoice"), ("qa", "ForQuestionAnswering")])
def test_choice_and_span_graphs(trained, name, head):
    server = Server(trained(name).path)
    inputs = {key: one[None] if name == "choice" else one for key, one in server.padded(PAIRS).items()}
    expected = stock(trained(name).model, getattr(transformers, f"AutoModel{head}"), inputs)
    is_real = inputs["attention_mask"] == 1 if name == "qa" else ...
    for found, own in zip(server.run("model.onnx", **inputs), expected.to_tuple(), strict=True):
        np.testing.assert_allclose(found[is_real], own[is_real], atol=1e-4)
    assert_nothing_local()


def test_the_documented_server_cuts_a_pair_as_training_does(trained):
    Server(trained("classify").path)
    example = {}
    exec(blocks("docs/export.md", "python")[0], example)
    predictor = bertlab.load(trained("classify").path)
    length = example["about"]["max_length"]
    for first, second in [(length, length + 9), (length + 9, length), (length, length), (2, 999), (999, 2)]:
        pair = "cat " * first, "dog " * second
        (expected,) = predictor.task.encode([predictor.task.example_from(pair, 0)], predictor.encoder)
        served = example["encode_pair"](*pair)
        assert (served.ids, served.type_ids) == (expected.rows[0]["input_ids"], expected.rows[0]["type_ids"])


def test_a_cross_encoders_sigmoid_is_in_the_graph():
    auto_class, named = transformers.AutoModelForSequenceClassification, {"activation_fn": "torch.nn.Sigmoid"}
    save_model("model", "bert", auto_class, num_labels=1, num_hidden_layers=1, sentence_transformers=named)
    server = Server("model")
    inputs = server.padded(PAIRS)
    expected = stock("model", auto_class, inputs).logits.sigmoid()
    np.testing.assert_allclose(server.run("model.onnx", **inputs)[0], expected, atol=1e-5)


def test_linear_layers_see_no_padding_and_the_last_only_first_tokens():
    save_model("model", "bert", transformers.AutoModelForSequenceClassification, num_hidden_layers=2)
    inputs, model = Server("model").padded(PAIRS), onnx.load("served/model.onnx")
    products = [node.output[0] for node in model.graph.node if node.op_type == "Gemm"]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in products if name != "logits")
    outputs = onnxruntime.InferenceSession(model.SerializeToString()).run(products, inputs)
    # The last layer has no keys or values. The pooler and the classifier follow it.
    assert list(map(len, outputs)) == [inputs["attention_mask"].sum()] * 6 + [len(PAIRS)] * 6


def test_an_architecture_on_the_plain_path():
    auto_class = transformers.AutoModelForSequenceClassification
    folder = save_model(Path("model"), "electra", auto_class, num_hidden_layers=1)
    server = Server(folder)
    inputs = server.padded(PAIRS)
    np.testing.assert_allclose(
        server.run("model.onnx", **inputs)[0], stock(folder, auto_class, inputs).logits, atol=1e-4
    )


def test_the_passage_cache_is_served_without_pytorch(trained):
    predictor, server = bertlab.load(trained("qa_apart").path, device="cpu"), Server(trained("qa_apart").path)
    question, text = PAIRS[0]
    predictor.index([text], "cache")
    passage = server.segment(text, "second")
    key = hashlib.sha256(passage["input_ids"].tobytes() + passage["token_type_ids"].tobytes()).digest()
    with closing(sqlite3.connect("cache/passages.sqlite")) as cache:
        (stored,) = cache.execute("SELECT states FROM segments WHERE digest = ?", [key]).fetchone()
        (about,) = cache.execute("SELECT settings FROM about").fetchone()
    assert json.loads(about)["model"] == server.about["cache_model"]
    states = np.frombuffer(stored, "<f4").reshape(1, -1, 32)
    states = np.concatenate([states, passage["input_ids"].astype("<u4")[..., None].view(np.uint8)], 2)
    np.testing.assert_allclose(server.run("passage.onnx", **passage)[0], states, atol=1e-4)

    asked = server.segment(question, "first")
    starts, ends = server.run(
        "question.onnx", **asked, passage_states=states, passage_mask=passage["attention_mask"]
    )
    words = slice(asked["input_ids"].shape[1], -1)  # Each word is one token.
    scores = starts[0, words, None] + ends[0, None, words]
    start, end = np.unravel_index(
        np.where(np.triu(np.ones_like(scores)), scores, -np.inf).argmax(), scores.shape
    )
    assert " ".join(text.split()[start : end + 1]) == predictor.predict([PAIRS[0]])[0]["prediction"]


def test_a_decomposed_pre_ln_choice_model(trained):
    path = trained("choice_apart").path
    server, context, options = Server(path), "the red cat runs", ["a dog", "the hill sings"]
    passage = server.segment(context, "first")
    (states,) = server.run("passage.onnx", **passage)
    known = {"passage_states": states, "passage_mask": passage["attention_mask"]}
    logits = [
        server.run("question.onnx", **server.segment(f"what {one}", "second"), **known)[0] for one in options
    ]
    (prediction,) = bertlab.load(path).predict({"context": context, "question": "what", "options": options})
    odds = np.exp(np.ravel(logits))
    np.testing.assert_allclose(odds / odds.sum(), list(prediction["scores"].values()), atol=1e-5)


def test_a_wrong_graph_is_never_reported_done(capsys, monkeypatch):
    folder = save_model(
        Path("model"), "distilbert", transformers.AutoModelForSequenceClassification, n_layers=1
    )
    write_graph = onnx_export.write_graph

    def write_changed(graph, *arguments):
        graph.model.classifier.bias.data += 0.01
        write_graph(graph, *arguments)

    monkeypatch.setattr(onnx_export, "write_graph", write_changed)
    assert main(["export", f"checkpoint={folder}", "out=served"]) == 1
    assert "differ from PyTorch's by up to 0.01," in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["model"]


def test_what_cannot_be_exported(trained, tiny_bert, capsys, monkeypatch):
    assert "n-gram encoder" in refusal(capsys, "export", f"checkpoint={trained('ngrams').path}", "out=served")
    assert "no task head" in refusal(capsys, "export", f"checkpoint={tiny_bert}", "out=served")
    monkeypatch.setattr("bertlab.commands.export.find_spec", lambda name: None)
    assert "bertlab[export]" in refusal(capsys, "export", f"checkpoint={tiny_bert}", "out=served")
