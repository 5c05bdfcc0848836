"""MPNet and DeBERTa-v3, whose attention has a bias, against transformers' own forward."""

import json
from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from bertlab.cli import main
from bertlab.data.batch import PackedBatch
from bertlab.models.io.load import build_network
from bertlab.models.io.stored import HEAD_CLASSES
from bertlab.models.network import PlainNetwork
from bertlab.models.packed import attention
from bertlab.models.packed.network import PackedNetwork
from tests import tiny
from tests.models.test_packed import gradients, pack, padded, pairs, stock_logits
from tests.running import checkpoint, refusal, run

# So few buckets that the inputs reach the logarithmic ones, and go past the last.
DEBERTA_V3 = {"relative_attention": True, "position_buckets": 8, "max_relative_positions": 24}
DEBERTA_V3 |= {"share_att_key": True, "pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"}
DEBERTA_V3 |= {"position_biased_input": False, "pooler_hidden_size": tiny.SIZES["hidden_size"]}
CONFIGS = {"mpnet": {}, "deberta-v2": DEBERTA_V3}
each_architecture = pytest.mark.parametrize("model_type", CONFIGS)


def stock(model_type, suffix, **changes):
    config, tokenizer = tiny.config_and_tokenizer(model_type, **CONFIGS[model_type] | changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{suffix}").from_config(config).eval(), tokenizer


def inputs_of(model, tokenizer, texts):
    return {name: one for name, one in padded(model, tokenizer, texts).items() if name != "token_type_ids"}


def assert_equal_with_gradients(network, logits, model, expected):
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(
        gradients(network.model, logits), gradients(model, expected), atol=1e-5, rtol=0
    )


@each_architecture
@pytest.mark.parametrize("head", HEAD_CLASSES)
@pytest.mark.parametrize("kernel", ["_attend_fused", "_attend_stepwise"])
def test_logits_and_gradients(monkeypatch, model_type, head, kernel):
    monkeypatch.setattr(attention, "_attend_fused", getattr(attention, kernel))
    monkeypatch.setattr(attention, "CPU_GROUPING", attention.Grouping(500, 4000, True))  # Several groups.
    model, tokenizer = stock(model_type, HEAD_CLASSES[head])
    network = build_network(deepcopy(model), tokenizer, head)
    assert isinstance(network, PackedNetwork)
    expected = stock_logits(model, head, inputs_of(model, tokenizer, pairs()))
    assert_equal_with_gradients(network, network(pack(tokenizer, pairs())).logits, model, expected)


@pytest.mark.parametrize(
    ("model_type", "changes"), [("mpnet", {}), ("deberta-v2", {}), ("deberta-v2", {"legacy": False})]
)
def test_the_last_layer_knows_where_its_few_queries_stand(model_type, changes):
    model, tokenizer = stock(model_type, "ForMaskedLM", **changes)
    network, batch = build_network(deepcopy(model), tokenizer, "masked"), pack(tokenizer, pairs())
    predicted = np.sort(np.random.default_rng(0).choice(batch.token_count, 11, replace=False))
    inputs = inputs_of(model, tokenizer, pairs())
    expected = model(**inputs).logits[inputs["attention_mask"].bool()][predicted]
    assert_equal_with_gradients(
        network, network(replace(batch, predicted=predicted)).logits.tokens, model, expected
    )


@pytest.mark.parametrize("lengths", [[1], [2, 2], [6, 3, 30]])
def test_short_texts_have_more_filler_queries_than_keys(lengths):
    model, tokenizer = stock("deberta-v2", "ForMaskedLM", position_buckets=256, max_relative_positions=512)
    ids = np.arange(5, 5 + sum(lengths))
    batch = PackedBatch(np.stack([ids, 0 * ids]), np.array([[one, 0] for one in lengths]), np.array([0]))
    expected = model(torch.tensor(ids[None, : lengths[0]])).logits[0, :1]
    torch.testing.assert_close(build_network(model, tokenizer, "masked")(batch).logits.tokens, expected)


@pytest.mark.parametrize(
    "change", [{"conv_kernel_size": 3}, {"share_att_key": False}, {"pos_att_type": ["c2p"]}]
)
def test_other_debertas_take_the_plain_path(change):
    model, tokenizer = stock("deberta-v2", "ForSequenceClassification", **change)
    assert isinstance(build_network(model, tokenizer, "sequence"), PlainNetwork)


@pytest.fixture
def start(tmp_path, model_type):
    return f"model.pretrained={tiny.save_model(tmp_path / 'start', model_type, **CONFIGS[model_type])}"


@each_architecture
def test_training_equals_the_plain_path(own_task, start):
    arguments = [*own_task(), start, "model.dropout=0", "precision=64"]
    packed = run("train", "packed", *arguments, "gradient_checkpointing=true", "micro_batch_size=2")
    plain = run("train", "plain", *arguments, "model.packed=false")
    torch.testing.assert_close(*(checkpoint(one)["state_dict"] for one in (packed, plain)), atol=1e-6, rtol=0)


@pytest.mark.slow
@each_architecture
@pytest.mark.parametrize("separated", [[], ["distill=labels_only", "distill.sep_layers=1"]])
def test_they_export(own_task, start, tmp_path, separated):
    """The command itself compares each graph with the packed network, on inputs of several lengths."""
    trained = run("train", "run", *own_task("regress"), start, *separated)
    assert main(["export", f"checkpoint={trained.path}", "out=export"]) == 0
    assert len(list((tmp_path / "export").glob("*.onnx"))) == (2 if separated else 1)


@pytest.mark.parametrize("model_type", ["deberta-v2"])
def test_deberta_opens_with_the_leftovers_of_its_pretraining_and_resizes(own_task, start, tmp_path, capsys):
    file = tmp_path / "start/model.safetensors"
    weights = load_file(file)
    leftover = {"embeddings.word_embeddings._weight": torch.zeros(3)}
    save_file(weights | leftover, file, {"format": "pt"})
    assert run("train", "run", *own_task(), start).status() == "finished"
    narrow = ["model.pretrained=null", f"model.config={file.parent}", "model.hidden_size=16"]
    config = json.loads((run("train", "narrow", *own_task(), *narrow).model / "config.json").read_text())
    assert config["pooler_hidden_size"] == 16
    separated = ["distill=labels_only", "distill.sep_layers=1", "distill.positions=restart"]
    assert "only relative positions" in refusal(capsys, "train", *own_task("regress"), start, *separated)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["cross-encoder/nli-deberta-v3-xsmall", "sentence-transformers/all-mpnet-base-v2"]
)
def test_the_published_models(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    texts = [("A man is eating.", "Someone has a meal."), ("It rained all day. " * 18, "Nobody went out.")]
    with torch.no_grad():
        expected = model(**inputs_of(model, tokenizer, texts)).logits
        logits = build_network(model, tokenizer, "sequence")(pack(tokenizer, texts)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
