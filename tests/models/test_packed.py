"""The packed path against transformers' own padded forward."""

import random
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from bertlab.data.batch import Bundle, PackedBatch, bucket, starts_of
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.decomposed import network as decomposition
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.io.load import build_network
from bertlab.models.io.stored import HEAD_CLASSES
from bertlab.models.network import PlainNetwork
from bertlab.models.packed import attention, plans
from bertlab.models.packed.kernels import dropout
from bertlab.models.packed.network import PackedNetwork
from tests import tiny


def stock(model_type, head, **changes):
    config, tokenizer = tiny.config_and_tokenizer(model_type, **changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModel{HEAD_CLASSES[head]}").from_config(config).eval(), tokenizer


def pairs(count=9):
    rng = random.Random(0)
    return [(tiny.sentence(rng, 8), tiny.sentence(rng, 40)) for _ in range(count)]


def pack(tokenizer, texts):
    encoder = InputEncoder(tokenizer, 128)
    return PackedBatch.of([encoder.join(*encoder.tokenize(pair))._asdict() for pair in texts])


def padded(model, tokenizer, texts):
    inputs = dict(tokenizer(*map(list, zip(*texts, strict=True)), padding=True, return_tensors="pt"))
    if not hasattr(model.config, "type_vocab_size"):
        inputs.pop("token_type_ids", None)
    return inputs


def stock_logits(model, head, inputs):
    if head == "choice":
        return model(**{name: value.unflatten(0, (3, 3)) for name, value in inputs.items()}).logits.view(
            -1, 1
        )
    output = model(**inputs)
    if head == "span":
        return torch.stack([output.start_logits, output.end_logits], -1)[inputs["attention_mask"].bool()]
    return output.logits[inputs["attention_mask"].bool()] if head == "tokens" else output.logits


def gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    (logits * weights).mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("head", HEAD_CLASSES)
@pytest.mark.parametrize("model_type", [*tiny.PACKED, "modernbert", "electra"])
def test_logits_and_gradients_equal_the_padded_forward(model_type, head):
    model, tokenizer = stock(model_type, head)
    network = build_network(deepcopy(model), tokenizer, head)
    assert isinstance(network, PlainNetwork if model_type == "electra" else PackedNetwork)

    expected = stock_logits(model, head, padded(model, tokenizer, pairs()))
    logits = network(pack(tokenizer, pairs())).logits

    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        gradients(network.model, logits), gradients(model, expected), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("kernel", ["_attend_fused", "_attend_stepwise"])
@pytest.mark.parametrize("grouping", [attention.ACCELERATOR_GROUPING, attention.Grouping(50, 400, True)])
@pytest.mark.parametrize("seed", range(4))
def test_attention_equals_one_sequence_at_a_time(monkeypatch, kernel, grouping, seed):
    monkeypatch.setattr(attention, "_attend_fused", getattr(attention, kernel))
    lengths = np.random.default_rng(seed).integers(1, 20, size=1 + 4 * seed)
    inputs = [torch.randn(lengths.sum(), 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def alone(*parts):
        query, key, value = (part.view(-1, 2, 4).transpose(0, 1) for part in parts)
        return ((query @ key.mT / 2).softmax(-1) @ value).transpose(0, 1).flatten(1)

    expected = torch.cat(list(map(alone, *(x.split(lengths.tolist()) for x in inputs))))
    attend = Bundle.of(attention.plan_attention(lengths, None, 2, grouping)).contents()
    result = attend(torch.stack(inputs, 1).view(-1, 3, 2, 4), None, 0.0)
    upstream = torch.randn_like(result)
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (result, expected)))


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_attention_dropout_is_on_in_training_only(monkeypatch, model_type, as_on_a_gpu):
    if as_on_a_gpu:
        monkeypatch.setattr(attention, "_attend_stepwise", attention._attend_fused)
    off = {"hidden_dropout_prob": 0} if model_type == "bert" else {"dropout": 0, "seq_classif_dropout": 0}
    model, tokenizer = stock(model_type, "sequence", **off)
    network, batch = build_network(model, tokenizer, "sequence"), pack(tokenizer, pairs())
    assert torch.equal(network(batch).logits, network(batch).logits)
    network.train()
    assert not torch.allclose(network(batch).logits, network(batch).logits, atol=1e-3)


def test_attention_with_dropout_has_the_gradient_of_its_own_output():
    shapes = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4), (1, 2, 3, 5)  # The last is a bias.
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def attend(*parts):
        torch.manual_seed(0)
        return attention.attend_padded(*parts, 0.3, 0.7)

    assert torch.autograd.gradcheck(attend, inputs)
    ones = torch.ones(50, 4, 30, 8)  # Each output is then the kept share of its weights, scaled up.
    assert attention.attend_padded(ones, ones, ones, torch.zeros(1), 0.3).mean() == pytest.approx(1, abs=0.01)


def test_16_bit_prediction_casts_each_weight_once_and_follows_its_changes():
    model, tokenizer = stock("bert", "sequence")
    network, batch = build_network(model, tokenizer, "sequence").eval(), pack(tokenizer, pairs())

    def predict(network):
        with (
            torch.no_grad(),
            torch.autocast("cpu", torch.bfloat16),
            torch.profiler.profile(record_shapes=True) as trace,
        ):
            logits = network(batch).logits
        casts = [one.input_shapes[0] for one in trace.events() if one.name == "aten::_to_copy"]
        return logits, casts.count([48, 32])  # The first feed-forward matrix of each layer.

    (first, casts), (second, later_casts) = predict(network), predict(network)
    assert (casts, later_casts) == (3, 0) and torch.equal(first, second)
    other = build_network(stock("bert", "sequence", initializer_range=0.3)[0], tokenizer, "sequence").eval()
    before = deepcopy(network.state_dict())
    network.load_state_dict(other.state_dict())
    assert torch.equal(predict(network)[0], predict(other)[0])
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.copy_(before[name])
    assert torch.equal(predict(network.eval())[0], first)


def test_dropout_keeps_the_mean_and_follows_the_seed():
    ones = torch.ones(400, 501)
    torch.manual_seed(3)
    first, second = dropout(ones, 0.1), dropout(ones, 0.1)
    torch.manual_seed(3)
    assert torch.equal(dropout(ones, 0.1), first)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.004)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)


def test_linear_layers_see_no_padding_but_one_filler_and_the_last_layer_only_first_ones():
    model, tokenizer = stock("bert", "sequence")
    network, batch = build_network(model, tokenizer, "sequence"), pack(tokenizer, pairs())
    rows = []
    for layer in network.layers:
        layer.intermediate.dense.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
        layer.register_forward_hook(lambda _, __, output: rows.append(len(output)))
    network(batch)
    assert rows == [bucket(batch.token_count)] * 4 + [16, 16]


def test_gradient_checkpointing_changes_no_gradient_even_with_dropout():
    model, tokenizer = stock("bert", "sequence")
    found = []
    for recompute in (False, True):
        network = build_network(deepcopy(model), tokenizer, "sequence").train()
        if recompute:
            network.enable_gradient_checkpointing()
        calls = []
        network.layers[0].intermediate.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        found.append(gradients(network.model, network(pack(tokenizer, pairs())).logits))
        assert len(calls) == 1 + recompute
    torch.testing.assert_close(*found, atol=0, rtol=0)


def layout(sep_layers, second_position=0):
    return Decomposition(
        sep_layers=sep_layers,
        cached="second",
        first_budget=20,
        second_budget=90,
        second_position=second_position,
    )


@pytest.mark.parametrize("head", ["sequence", "span"])
def test_flops_equal_pytorchs_count(monkeypatch, head):
    monkeypatch.setattr(attention, "CPU_GROUPING", attention.Grouping(0, 0))  # No padding at all,
    for module in (plans, decomposition):  # and no filler.
        monkeypatch.setattr(module, "bucket", lambda count, *_: count)
    monkeypatch.setattr(
        attention, "_attend_fused", attention._attend_stepwise
    )  # The counter knows its products.
    for separated in (None, layout(2)):
        model, tokenizer = stock("bert", head)
        network, batch = build_network(model, tokenizer, head, separated), pack(tokenizer, pairs())
        with FlopCounterMode(display=False) as counter:
            network(batch)
        assert network.forward_flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.005)


@pytest.mark.parametrize("model_type", tiny.PACKED)
def test_no_separated_layer_with_ordinary_positions_is_the_plain_model(model_type):
    model, tokenizer = stock(model_type, "span")
    texts = [("the red cat", second) for _, second in pairs()]
    batch = pack(tokenizer, texts)
    network = build_network(deepcopy(model), tokenizer, "span", layout(0, batch.segment_lengths[0, 0]))
    expected = stock_logits(model, "span", padded(model, tokenizer, texts))
    torch.testing.assert_close(network(batch).logits, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("second_position", [0, 24])
@pytest.mark.parametrize("model_type", tiny.PACKED)
def test_separated_layers_equal_stock_layers_under_a_block_diagonal_mask(model_type, second_position):
    model, tokenizer = stock(model_type, "span")
    model.double()  # In 32 bits, a ReLU's input can round to the other side of 0.
    texts = [(first, pairs()[number % 2][1]) for number, (first, _) in enumerate(pairs())]  # Shared passages.
    batch = pack(tokenizer, texts)
    network = build_network(deepcopy(model), tokenizer, "span", layout(2, second_position))
    layers = (model.base_model.transformer if model_type == "distilbert" else model.base_model.encoder).layer

    expected = []
    for pair, (first, second) in zip(texts, batch.segment_lengths, strict=True):
        inputs = padded(model, tokenizer, [pair])
        del inputs["attention_mask"]
        positions = torch.cat([torch.arange(first), second_position + torch.arange(second)])
        states = model.base_model.embeddings(
            **inputs, position_ids=positions[None] + 2 * ("roberta" in model_type)
        )
        apart = (
            torch.block_diag(torch.ones(first, first), torch.ones(second, second)).double().log()[None, None]
        )
        for number, layer in enumerate(layers):
            states = layer(states, apart if number < 2 else None)
            states = states[0] if isinstance(states, tuple) else states
        if model_type == "megatron-bert":
            states = model.base_model.encoder.ln(states)
        expected.append(model.qa_outputs(states[0]))
    expected = torch.cat(expected)

    seen = []
    network.layers[0].register_forward_hook(lambda _, __, output: seen.append(len(output)))
    logits = network(batch).logits
    torch.testing.assert_close(logits, expected, atol=1e-9, rtol=0)
    torch.testing.assert_close(
        gradients(network.model, logits), gradients(model, expected), atol=1e-9, rtol=0
    )
    assert seen == [bucket(batch.segment_lengths[:, 0].sum() + batch.segment_lengths[:2, 1].sum())]


@pytest.mark.parametrize("packed", [True, False])
def test_kept_states_are_transformers_hidden_states(packed):
    model, tokenizer = stock("bert", "sequence")
    inputs, batch = padded(model, tokenizer, pairs()), pack(tokenizer, pairs())
    expected = model(**inputs, output_hidden_states=True)
    output = build_network(model, tokenizer, "sequence", packed=packed)(batch, keep_states=[1, 2])
    real = [states[inputs["attention_mask"].bool()] for states in expected.hidden_states[2:]]
    torch.testing.assert_close(output.states, real, atol=1e-5, rtol=0)
    torch.testing.assert_close(output.logits, expected.logits, atol=1e-5, rtol=0)
    assert (batch.position_ids[starts_of(batch.lengths)] == 0).all()
