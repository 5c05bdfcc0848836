"""The frozen join, against transformers' own layers with the cached text's states put back after each."""

import math
import random
from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode

from bertlab.data.batch import Bundle
from bertlab.models.decomposed import frozen, matching
from bertlab.models.decomposed import network as decomposition
from bertlab.models.decomposed.overlap import NO_WORD, overlap
from bertlab.models.io.load import build_network
from bertlab.models.network import layer_stack
from bertlab.models.packed import attention, plans
from bertlab.models.packed.absorbed import AbsorbedAttention
from tests import tiny
from tests.models.test_packed import gradients, layout, pack, padded, stock

DEBERTA_V3 = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "share_att_key": True,
    "position_buckets": 8,
    "pooler_hidden_size": 32,
}


def texts(cached="second"):
    rng = random.Random(0)
    pairs = [(tiny.sentence(rng, 3), tiny.sentence(rng, 40)) for _ in range(3)]
    return pairs if cached == "second" else [pair[::-1] for pair in pairs]


def put_back(is_live):
    def hook(_, inputs, output):
        states = torch.where(is_live[:, None], output[0] if isinstance(output, tuple) else output, inputs[0])
        return (states, *output[1:]) if isinstance(output, tuple) else states

    return hook


def live_tokens(sizes, cached):
    is_live = torch.tensor([cached == "second", cached == "first"]).repeat_interleave(torch.tensor(sizes))
    return is_live.index_fill(0, torch.tensor(0), True)


@pytest.mark.parametrize(("cached", "absorbs"), [("second", True), ("second", False), ("first", True)])
@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "megatron-bert"])
def test_logits_states_and_gradients(monkeypatch, model_type, cached, absorbs):
    monkeypatch.setattr(frozen, "absorbing_saves", lambda *_: float(absorbs))
    model, tokenizer = stock(model_type, "sequence")
    for name, weight in model.double().named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.3)
    own = layout(1, 24).but(join="frozen", cached=cached)
    network, batch = (
        build_network(deepcopy(model), tokenizer, "sequence", own),
        pack(tokenizer, texts(cached)),
    )

    logits, middle, (lower, *upper) = [], [], layer_stack(model)
    for pair, sizes in zip(texts(cached), batch.segment_lengths.tolist(), strict=True):
        positions = torch.cat([torch.arange(sizes[0]), 24 + torch.arange(sizes[1])])
        apart = torch.block_diag(*(torch.ones(size, size) for size in sizes)).double().log()[None, None]
        hooks = [layer.register_forward_hook(put_back(live_tokens(sizes, cached))) for layer in upper]
        hooks += [
            lower.register_forward_hook(lambda layer, inputs, _, mask=apart: layer.forward(inputs[0], mask)),
            upper[1].register_forward_pre_hook(lambda _, inputs: middle.append(inputs[0][0])),
        ]
        inputs = padded(model, tokenizer, [pair])
        logits.append(model(**inputs, position_ids=positions[None] + 2 * (model_type == "roberta")).logits)
        for hook in hooks:
            hook.remove()

    output = network(batch, keep_states=[1])
    assert isinstance(network.planner.plan(batch).attention, AbsorbedAttention) == absorbs
    torch.testing.assert_close(output, (torch.cat(logits), [torch.cat(middle)]), atol=1e-9, rtol=0)
    found, expected = gradients(network.model, output.logits), gradients(model, torch.cat(logits))
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize("model_type", ["mpnet", "deberta-v2", "modernbert"])
def test_relative_positions_count_across_both_texts(model_type):
    model, tokenizer = stock(model_type, "sequence", **DEBERTA_V3 if model_type == "deberta-v2" else {})
    batch = pack(tokenizer, pairs := [("the red cat", passage) for _, passage in texts()])
    own = layout(0, int(batch.segment_lengths[0, 0])).but(join="frozen")
    network, expected = build_network(deepcopy(model), tokenizer, "sequence", own), []
    for pair, sizes in zip(pairs, batch.segment_lengths.tolist(), strict=True):
        is_live = live_tokens(sizes, "second")
        hooks = [layer.register_forward_hook(put_back(is_live)) for layer in layer_stack(model)]
        inputs = padded(model, tokenizer, [pair])
        if model_type == "modernbert":  # It reads the mean, here of the live text.
            expected.append(model.classifier(model.head(model.model(**inputs)[0][:, is_live].mean(1))))
        else:
            expected.append(model(**inputs).logits)
        for hook in hooks:
            hook.remove()
    torch.testing.assert_close(network(batch).logits, torch.cat(expected), atol=1e-5, rtol=0)


def defined_overlap(live, cached, vectors):
    """Word by word. `vectors` are centred."""
    own, other = ([place for place, one in enumerate(ids) if one != NO_WORD] for ids in (live, cached))
    bands, bigrams = (0.1, 0.25, 0.4, 0.6, 0.84), {pair for pair in pairwise(cached) if NO_WORD not in pair}

    def match(first, second, band):
        return min(
            1, max(0, (cosine_similarity(vectors[live[first]], vectors[cached[second]], 0) - band) / 0.15)
        )

    features = torch.zeros(len(live), 38)
    for n in own:
        best = [max([0, *(match(n, m, band) for m in other)]) for band in bands]
        counts = [
            math.log1p(sum(match(n, m, band) / (1 + slope * m) for m in other)) / 2
            for band in bands
            for slope in (0, 1 / 16)
        ]
        shared = bigrams & set(pairwise(live[max(0, n - 1) : n + 2]))
        features[n, :16] = torch.tensor([*best, *counts, bool(shared)])
    theirs = [sum(max(match(n, m, band) for n in own) for m in other) / max(1, len(other)) for band in bands]
    summary = [*features[own, :16].mean(0), *theirs, math.log1p(len(other)) / 4]
    features[[n for n in range(len(live)) if n not in own], 16:] = torch.tensor(summary)
    return features


def test_overlap_follows_its_definition():
    words = torch.randn(9, 4, generator=torch.Generator().manual_seed(0)) + 3
    live = [[-1, 3, 4, 5, 0, -1], [-1, 0, 8, -1, -1, -1], [-1, 2, -1, -1, -1, -1]]
    cached = [[1, 3, 4, 7, 3, 8, -1], [2, 0, 6, -1, -1, -1, -1], [-1] * 7]
    found = overlap(torch.tensor(live), torch.tensor(cached), words, words.mean(0))
    expected = [defined_overlap(*pair, words - words.mean(0)) for pair in zip(live, cached, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.parametrize("cached", ["first", "second"])
def test_only_the_live_text_is_told_of_the_other(cached):
    model, tokenizer = stock("bert", "sequence")
    network = build_network(model, tokenizer, "sequence", layout(1).but(join="frozen", cached=cached))
    batch, seen = pack(tokenizer, texts(cached)), []
    matching.matching_of(model).register_forward_hook(lambda _, inputs, __: seen.append(inputs[1]))
    network(batch)
    is_live = np.tile([cached == "second", cached == "first"], 3).repeat(batch.segment_lengths.ravel())
    features = seen[0][: batch.token_count]
    assert not features[~is_live].any() and features[is_live].any(1).all()


def test_absorbed_dropout_also_drops_the_values_bias():
    query, key, value = (torch.nn.Linear(8, 8) for _ in range(3))
    torch.nn.init.zeros_(value.weight), torch.nn.init.ones_(value.bias)
    attend = Bundle.of(AbsorbedAttention(np.arange(400), None, (400,), (400,))).contents()
    context = attend.context(torch.randn(400, 8), (query, key, value), 4, 0.5).detach()
    assert context.mean() == pytest.approx(1, abs=0.02) and context.std() > 0.02


def test_flops_equal_pytorchs_count(monkeypatch):
    monkeypatch.setattr(attention, "CPU_GROUPING", attention.Grouping(0, 0))  # No padding at all,
    for module in (plans, decomposition, matching):  # and no filler.
        monkeypatch.setattr(module, "bucket", lambda count, *_: count)
    monkeypatch.setattr(attention, "_attend_fused", attention._attend_stepwise)
    monkeypatch.setattr(frozen, "overlap", lambda live, *_: live[..., None])  # The join is not counted.
    monkeypatch.setattr(matching.Matching, "forward", lambda _, states, __: states)
    model, tokenizer = stock("bert", "sequence", hidden_size=128)
    network = build_network(model, tokenizer, "sequence", layout(1).but(join="frozen"))
    batch = pack(tokenizer, texts())
    with FlopCounterMode(display=False) as counter:
        network(batch)
    assert network.forward_flops(batch) == pytest.approx(counter.get_total_flops(), rel=0.005)
