"""Each way to run the packed encoder, against transformers' own padded forward."""

from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers

from bertlab.data.batch import Bundle, PackedBatch
from bertlab.models.decomposed.network import Decomposition
from bertlab.models.io.load import build_network
from bertlab.models.packed.attention import plan_attention
from bertlab.training.runtime.precision import Precision
from tests import tiny
from tests.running import refusal

CLASSES = {"sequence": "SequenceClassification", "span": "QuestionAnswering", "masked": "MaskedLM"}
LENGTHS = np.array([53, 19, 130, 1, 64, 65])


def stock_model(head, device, **changes):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.05}  # BERT's head size.
    config, tokenizer = tiny.config_and_tokenizer("bert", **sizes, **changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{CLASSES[head]}").from_config(config).to(device), tokenizer


def random_batch(head, device, seed=0):
    chance = np.random.default_rng(seed)
    ids, lengths = chance.integers(5, 50, LENGTHS.sum()), chance.permutation(LENGTHS) if seed else LENGTHS
    predicted = np.array([3, 7, 80, 200, 331]) if head == "masked" else None  # Some sequences have none.
    segments = np.stack([lengths - lengths // 2, lengths // 2], 1)
    return PackedBatch(np.stack([ids, ids % 2]), segments, predicted).to(device)


def logits_and_gradient(network, batch, dtype):
    with torch.autocast(batch.device.type, dtype, enabled=dtype != torch.float32):
        logits = network(batch).logits
    logits = getattr(logits, "tokens", logits)
    (logits * torch.linspace(-1, 2, logits.numel()).to(logits.device).view_as(logits)).mean().backward()
    return logits, torch.cat([weight.grad.flatten() for _, weight in sorted(network.named_parameters())])


def assert_as_exact_as_the_plain_path(head, device, dtype, *fast_paths):
    """In 16 bits the plain path strays from its own 32-bit result, which sets the scale."""
    model, tokenizer = stock_model(head, device)
    model.eval()
    exact, plain, tuned = (
        build_network(deepcopy(model), tokenizer, head, packed=packed) for packed in (False, False, True)
    )
    tuned.uses_flash_attention = "flash_attention" in fast_paths
    if "compilation" in fast_paths:
        tuned.enable_compilation()
    if "cuda_graphs" in fast_paths:
        tuned.enable_cuda_graphs(dtype, [])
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


@pytest.mark.parametrize("head", CLASSES)
def test_sixteen_bit_copies_and_a_flat_gradient(device, flash_kernel, head):
    assert_as_exact_as_the_plain_path(head, device, half_on(device), "flash_attention", "cuda_graphs")


@pytest.mark.gpu
def test_compiled_layers():
    fast_paths = "flash_attention", "compilation", "cuda_graphs"
    assert_as_exact_as_the_plain_path("span", torch.device("cuda"), torch.float16, *fast_paths)


@pytest.mark.gpu
def test_compiled_layers_replay_too():
    assert_replays_equal_direct_passes(torch.device("cuda"), "span", None, 1, is_compiled=True)


@pytest.mark.slow
@pytest.mark.parametrize("passes", [1, 3])
@pytest.mark.parametrize(("head", "join"), [*((head, None) for head in CLASSES), ("span", "match")])
def test_a_replayed_pass_equals_a_direct_one_with_its_dropout(device, flash_kernel, head, join, passes):
    assert_replays_equal_direct_passes(device, head, join, passes)


def assert_replays_equal_direct_passes(device, head, join, passes, is_compiled=False):
    """Each update has other tokens, boundaries, weights and dropout than the one that was recorded."""
    model, tokenizer = stock_model(head, device)
    layout = join and Decomposition(
        sep_layers=2, cached="second", first_budget=64, second_budget=64, second_position=60, join=join
    )
    dtype = half_on(device)
    direct, replayed = (build_network(deepcopy(model), tokenizer, head, layout).train() for _ in range(2))
    for network in (direct, replayed):
        network.uses_flash_attention = True
    replayed.enable_cuda_graphs(dtype, [])
    if is_compiled:  # Both must run one compiled graph, since another would draw other dropout.
        direct.enable_cuda_graphs(dtype, [])
        direct.replayer._may_record = lambda: False
        for network in (direct, replayed):
            network.enable_compilation()
    for update in range(4):
        results = []
        for network in (direct, replayed):
            torch.manual_seed(update)
            network.zero_grad()
            for number in range(passes):
                batch = random_batch(head, device, 1 + update * passes + number)
                logits, gradient = logits_and_gradient(network, batch, dtype)
            results.append((logits.clone(), gradient))
            with torch.no_grad():
                for weight in network.parameters():
                    weight.mul_(1.05).add_(1e-3)
        for expected, found in zip(*results, strict=True):
            assert (found - expected).norm() <= (5e-3 if device.type == "cuda" else 1e-5) * expected.norm()
    assert replayed.replayer.recording_count == (device.type == "cuda") * min(passes, 2)


def flash_attention(lengths, rows, device):
    return Bundle.of(plan_attention(np.array(lengths), rows, 1, None)).to(device).contents()


def test_flash_attention_drops_weights_at_the_given_rate(device, flash_kernel):
    # With equal scores and values of 1, an output is the share of its weights that was kept, scaled up.
    ones = torch.ones(64 * 100, 2, 1, 64, device=device, dtype=half_on(device))
    context = flash_attention([100] * 64, None, device)(0 * ones[:, 0], ones, 0.2)[:, 0].float()
    assert context.mean().item() == pytest.approx(1, abs=0.01)
    assert context.var().item() == pytest.approx(0.2 / 0.8 / 100, rel=0.1)


def test_pytorch_takes_the_flash_call_and_differentiates_it():
    """The meta device checks the real operator's signature and shapes, and computes nothing."""
    meta, shapes = torch.device("meta"), [(2, 2, 64), (9, 2, 2, 64)]
    inputs = [torch.empty(shape, device=meta, dtype=torch.float16, requires_grad=True) for shape in shapes]
    context = flash_attention([4, 5], np.array([0, 4]), meta)(*inputs, 0.1)
    gradients = torch.autograd.grad(context.sum(), inputs)
    assert [one.shape for one in (context, *gradients)] == [(2, 128), *shapes]


@pytest.mark.parametrize("switch", ["flash_attention", "cuda_graphs"])
def test_a_switch_is_refused_where_it_cannot_run(own_task, capsys, switch):
    assert "Ampere" in refusal(capsys, "train", *own_task(), "accelerator=cpu", f"{switch}=true")


@pytest.mark.parametrize(
    "obstacle", ["flash_attention=false", "gradient_checkpointing=true", "model.packed=false"]
)
def test_cuda_graphs_name_what_is_in_their_way(own_task, capsys, monkeypatch, obstacle):
    monkeypatch.setattr(Precision, "suits_flash_attention", True)
    message = refusal(capsys, "train", *own_task(), "accelerator=cpu", "cuda_graphs=true", obstacle)
    assert obstacle.replace("model.packed=false", "packed path") in message
