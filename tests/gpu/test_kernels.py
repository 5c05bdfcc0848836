"""Each way to run the packed encoder, against transformers' own padded forward."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from bertlab.data.packing import PackedBatch
from bertlab.models.attention import FlashAttention
from bertlab.models.loading import build_network
from tests import tiny
from tests.running import refusal

CLASSES = {"sequence": "SequenceClassification", "span": "QuestionAnswering", "masked": "MaskedLM"}
LENGTHS = np.array([53, 19, 130, 1, 64, 65])


def stock_model(head, device, **changes):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}  # BERT's head size.
    config, tokenizer = tiny.config_and_tokenizer("bert", **sizes, **changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{CLASSES[head]}").from_config(config).to(device), tokenizer


def random_batch(head, device):
    ids = np.random.default_rng(0).integers(5, 50, LENGTHS.sum())
    batch = PackedBatch.from_arrays(np.stack([ids, ids % 2]), np.stack([LENGTHS, 0 * LENGTHS], 1))
    predicted = np.array([3, 7, 80, 200, 331]) if head == "masked" else None  # Some sequences have none.
    return replace(batch, predicted=predicted).to(device)


def logits_and_gradient(network, batch, dtype):
    with torch.autocast(batch.input_ids.device.type, dtype, enabled=dtype != torch.float32):
        logits = network(batch).logits
    logits = getattr(logits, "tokens", logits)
    (logits * torch.linspace(-1, 2, logits.numel()).to(logits.device).view_as(logits)).mean().backward()
    return logits, torch.cat([weight.grad.flatten() for _, weight in sorted(network.named_parameters())])


def assert_as_exact_as_the_plain_path(head, device, dtype, *switches):
    """In 16 bits the plain path strays from its own 32-bit result, which sets the scale."""
    model, tokenizer = stock_model(head, device)
    model.eval()
    exact, plain, tuned = (
        build_network(deepcopy(model), tokenizer, head, packed=packed) for packed in (False, False, True)
    )
    for switch in switches:
        getattr(tuned, f"enable_{switch}")()
    runs = [(exact, torch.float32), (plain, dtype), (tuned, dtype)]
    results = [logits_and_gradient(network, random_batch(head, device), kind) for network, kind in runs]
    for expected, theirs, ours in zip(*results, strict=True):
        assert (ours - expected).norm() <= 3 * (theirs - expected).norm() + 1e-5 * expected.norm()


def half_on(device):
    return torch.float16 if device.type == "cuda" else torch.float32  # A CPU would emulate it, slowly.


@pytest.mark.parametrize("head", CLASSES)
def test_grouped_attention(device, head):
    for dtype in {torch.float32, half_on(device)}:
        assert_as_exact_as_the_plain_path(head, device, dtype)


@pytest.mark.parametrize("head", CLASSES)
def test_flash_attention(device, flash_kernel, head):
    assert_as_exact_as_the_plain_path(head, device, half_on(device), "flash_attention")


@pytest.mark.gpu
def test_compiled_layers():
    assert_as_exact_as_the_plain_path("span", torch.device("cuda"), torch.float16, "compilation")


def test_flash_attention_drops_weights_at_the_given_rate(device, flash_kernel):
    # With equal scores and values of 1, an output is the share of its weights that was kept, scaled up.
    ones = torch.ones(64 * 100, 64, device=device, dtype=half_on(device))
    context = FlashAttention(np.full(64, 100), 1, device)(0 * ones, ones, ones, 0.2)[:, 0].float()
    assert context.mean().item() == pytest.approx(1, abs=0.01)
    assert context.var().item() == pytest.approx(0.2 / 0.8 / 100, rel=0.1)


def test_pytorch_takes_the_flash_call_and_differentiates_it():
    """The meta device checks the real operator's signature and shapes, and computes nothing."""
    meta = torch.device("meta")
    inputs = [
        torch.empty(rows, 128, device=meta, dtype=torch.float16, requires_grad=True) for rows in (2, 9, 9)
    ]
    context = FlashAttention(np.array([4, 5]), 2, meta, np.array([0, 4]))(*inputs, 0.1)
    gradients = torch.autograd.grad(context.sum(), inputs)
    assert [one.shape for one in (context, *gradients)] == [(2, 128), (2, 128), (9, 128), (9, 128)]


def test_flash_attention_is_refused_where_it_cannot_run(own_task, capsys):
    assert "Ampere" in refusal(capsys, "train", *own_task(), "accelerator=cpu", "flash_attention=true")
