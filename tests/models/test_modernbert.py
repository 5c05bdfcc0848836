"""ModernBERT's packed path against transformers' own padded forward."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import bertlab
from bertlab.cli import main
from bertlab.data.batch import Batch, Bundle, PackedBatch
from bertlab.distill.loss import Distillation, LossWeights
from bertlab.models.heads import Head, attach_own_head, for_head
from bertlab.models.io.load import build_network
from bertlab.models.network import PlainNetwork
from bertlab.models.packed import attention
from bertlab.models.packed.attention import plan_local_attention
from bertlab.tasks import Classification
from tests import tiny
from tests.gpu.conftest import flash_on_a_cpu
from tests.models.test_packed import gradients, layout, pack, pairs
from tests.running import refusal, run

CLASSES = {
    "sequence": "SequenceClassification",
    "choice": "MultipleChoice",
    "span": "QuestionAnswering",
    "tokens": "TokenClassification",
    "masked": "MaskedLM",
}
SHORT, LONG = [9, 1, 30, 5, 6], [150, 3, 64, 71]  # Local layers run on padded grids, and in blocks.


def stock(head, **changes):
    config, tokenizer = tiny.config_and_tokenizer("modernbert", **changes)
    torch.manual_seed(0)
    return getattr(transformers, f"AutoModelFor{CLASSES[head]}").from_config(config).eval(), tokenizer


def batch_of(lengths, head="sequence"):
    ids = np.random.default_rng(0).integers(5, 50, sum(lengths))
    predicted = np.array([3, 7, 20, 39, 50]) if head == "masked" else None
    return PackedBatch(np.stack([ids, 0 * ids]), np.array([[length, 0] for length in lengths]), predicted)


def assert_equals_own_forward(model, tokenizer, head, lengths, flash=False):
    plain, packed = (build_network(deepcopy(model), tokenizer, head, packed=one) for one in (False, True))
    assert not isinstance(packed, PlainNetwork)
    if flash:
        packed.uses_flash_attention = True
        assert packed.uses_flash_attention
    results = []
    for network in (packed, plain):
        logits = network(batch_of(lengths, head)).logits
        logits = getattr(logits, "tokens", logits)
        results.append((logits, gradients(network.model, logits)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@pytest.mark.parametrize("way", ["short", "long", "flash"])
@pytest.mark.parametrize("depth", [2, 3], ids=["ends local", "ends global"])
@pytest.mark.parametrize(
    ("head", "pooling"), [*((head, "mean") for head in CLASSES), ("sequence", "cls"), ("choice", "cls")]
)
def test_logits_and_gradients(head, pooling, depth, way):
    model, tokenizer = stock(head, classifier_pooling=pooling, num_hidden_layers=depth)
    with flash_on_a_cpu():
        assert_equals_own_forward(model, tokenizer, head, SHORT if way == "short" else LONG, way == "flash")


@pytest.mark.parametrize("kind", ["sequence", "tokens"])
def test_a_tasks_own_head_reads_first_tokens_or_all(kind):
    model, tokenizer = stock(kind)
    head = Head(kind, "own", module=lambda config: nn.Linear(config.hidden_size, 3))
    model.config = for_head(model.config, head)
    attach_own_head(model, head, None)
    assert_equals_own_forward(model, tokenizer, kind, SHORT)


@pytest.mark.slow
def test_8192_tokens_with_the_published_window():
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_hidden_layers": 2}
    model, tokenizer = stock("tokens", **sizes, local_attention=128, max_position_embeddings=8192)
    batch = batch_of([8192])
    with torch.no_grad():
        expected = model(batch.input_ids[None]).logits[0]
        found = build_network(model, tokenizer, "tokens")(batch).logits
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_what_is_kept_for_the_gradient_grows_with_the_length_and_not_its_square(monkeypatch, rate):
    monkeypatch.setattr(attention, "_MOST_KEYS_WITH_KEPT_SCORES", 128)
    model, tokenizer = stock("span", attention_dropout=rate)
    network = build_network(model, tokenizer, "span").train()

    def kept_bytes(length):
        kept = {}

        def note(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            network(batch_of([length]))
        return sum(storage.nbytes() for storage in kept.values())

    assert kept_bytes(1024) < 4.1 * kept_bytes(256)


def test_scores_that_are_made_again_drop_the_same_weights(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_KEYS_WITH_KEPT_SCORES", 2)
    monkeypatch.setattr(attention, "_RECOMPUTED_QUERIES", 2)
    parts = torch.randn(3, 1, 1, 5, 2, dtype=torch.float64, requires_grad=True)

    def attend(parts):
        torch.manual_seed(0)
        return attention.attend_padded(*parts, parts.new_zeros(1, 1, 1, 5), 0.3)

    assert torch.autograd.gradcheck(attend, [parts])


def test_a_local_layer_costs_the_same_for_each_token(monkeypatch):
    monkeypatch.setattr(attention, "_attend_fused", attention._attend_stepwise)  # The counter knows that.
    flops = []
    for length in (512, 8192):
        attend = Bundle.of(plan_local_attention(np.array([length]), 1, attention.CPU_GROUPING, 64)).contents()
        with FlopCounterMode(display=False) as counter:
            attend(torch.ones(length, 3, 1, 8), None, 0.0)
        flops.append(counter.get_total_flops() / length)
    assert flops[0] == flops[1] > 0


def test_pytorch_hands_the_window_on_to_the_flash_kernels_gradient():
    windows = []

    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "flash" in function.__name__:
                windows.append((kwargs["window_size_left"], kwargs["window_size_right"]))
            return function(*args, **kwargs or {})

    meta = torch.device("meta")
    attend = Bundle.of(plan_local_attention(np.array([200, 5]), 2, None, 64)).to(meta).contents()
    with Calls():
        attend(torch.empty(205, 3, 2, 64, device=meta).half().requires_grad_(), None, 0.0).sum().backward()
    assert windows == [(64, 64)] * 2


def test_scaled_positions_take_the_plain_path():
    model, tokenizer = stock("span", rope_scaling={"rope_type": "linear", "factor": 2.0})
    assert isinstance(build_network(model, tokenizer, "span"), PlainNetwork)


def test_separated_layers_equal_stock_layers_under_block_diagonal_masks():
    model, tokenizer = stock("span", num_hidden_layers=4)
    batch = pack(tokenizer, pairs())
    network, base = build_network(deepcopy(model), tokenizer, "span", layout(2, 24)), model.base_model
    expected = []
    for ids, lengths in zip(
        batch.input_ids.split(batch.lengths.tolist()), batch.segment_lengths, strict=True
    ):
        states, places = base.embeddings(ids[None]), torch.arange(len(ids))
        apart = torch.block_diag(*(torch.ones(length, length) for length in lengths))
        for number, layer in enumerate(base.layers):
            is_key = (places[:, None] - places).abs() <= (4 if number % 2 else len(ids))
            mask = (is_key * (apart if number < 2 else 1.0)).log()[None, None]
            states = layer(states, mask, base.rotary_emb(states, places[None], layer.attention_type))
        expected.append(model.classifier(model.head(base.final_norm(states[0]))))
    logits, expected = network(batch).logits, torch.cat(expected)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        gradients(network.model, logits), gradients(model, expected), atol=1e-5, rtol=0
    )


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("modernbert"), "modernbert", num_hidden_layers=2)


@pytest.mark.slow
def test_a_matching_student_answers_alike_from_its_cache_and_as_onnx(own_task, start):
    separated = [f"model.pretrained={start}", "distill.sep_layers=1", "distill.teachers_dir=teachers"]
    student = run("train", "student", *own_task(), *separated)
    predictor, (question, passage) = bertlab.load(student.path, device="cpu"), pairs()[0]
    (expected,) = predictor.predict([(question, passage)])
    predictor.index([passage], "cache")
    (found,) = bertlab.load(student.path, device="cpu", index="cache").predict([(question, passage)])
    assert found["scores"] == pytest.approx(expected["scores"], abs=1e-5)
    assert main(["export", f"checkpoint={student.path}", "out=served"]) == 0  # It checks its graphs.


def test_the_error_in_the_states_does_not_grow_with_their_size():
    models = (stock("sequence", initializer_range=size) for size in (0.1, 9.0))
    student, teacher = (build_network(model, tokenizer, "sequence") for model, tokenizer in models)
    criterion = Distillation(Classification(name="any"), LossWeights(0, 1, 0, 1), student, teacher, 0)
    batch = Batch(batch_of(SHORT), torch.zeros(len(SHORT), dtype=torch.long), np.ones(len(SHORT)))
    assert teacher(batch.inputs, [1]).states[0].square().mean() > 100
    terms = criterion(student(batch.inputs, criterion.keep_states), batch)
    assert 0 < terms["state"] / batch.token_count < 4


@pytest.mark.slow
def test_the_whole_model_is_exported():
    model, tokenizer = stock("sequence", num_hidden_layers=2)
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    assert main(["export", "checkpoint=model", "out=served"]) == 0


def test_a_deeper_model_from_random_weights_keeps_the_pattern_of_layers(own_task, start):
    deeper = ["model.pretrained=null", f"model.config={start}", "model.num_hidden_layers=6"]
    folder = run("pretrain", "run", *own_task("mlm"), *deeper)
    config = transformers.AutoConfig.from_pretrained(folder.model)
    assert config.layer_types == ["full_attention", "sliding_attention"] * 3


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["model.ngrams=ngrams.txt"], "model.ngrams"),
        (["distill=labels_only", "distill.positions=restart"], "distill.positions"),
        (["model.hidden_size=36"], "even"),
    ],
)
def test_what_its_positions_rule_out_is_refused(own_task, start, capsys, overrides, named):
    Path("ngrams.txt").write_text("red cat\n")
    assert named in refusal(capsys, "train", *own_task(), f"model.pretrained={start}", *overrides)
