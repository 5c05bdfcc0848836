"""What CUDA graphs and oneDNN need of a pass, as far as a CPU can show it."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from bertlab.config.settings import DataSettings
from bertlab.data.batch import PackedBatch, bucket
from bertlab.data.sampler import Batching, MicroBatcher, Updates
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.io.load import build_network
from bertlab.models.packed import kernels
from bertlab.models.packed.attention import AttentionPlanner
from bertlab.models.packed.plans import PackedPlanner
from bertlab.training.runtime.precision import Precision
from bertlab.training.stopwatch import counted_flops
from tests.gpu.test_kernels import random_batch, stock_model
from tests.models.test_packed import gradients, layout, pack, padded, pairs, stock, stock_logits
from tests.running import run

CPU = torch.device("cpu")


def test_a_bucket_wastes_little_and_few_of_them_cover_all_counts():
    counts = np.arange(1, 70_000)
    buckets = np.array([bucket(count) for count in counts])
    assert ((counts <= buckets) & (buckets < counts + np.maximum(16, counts / 16))).all()
    assert len(set(buckets[(counts > 1024) & (counts <= 2048)])) == 16


@pytest.mark.real_data
def test_an_epoch_of_mrpc_has_a_handful_of_shapes(real_data):
    from transformers import AutoTokenizer

    from bertlab.tasks import Classification
    from bertlab.tasks.splits import Splits

    keys = {"train": str(real_data / "glue/MRPC/train.tsv"), "dev": str(real_data / "glue/MRPC/dev.tsv")}
    keys |= {"text": "#1 String", "text_pair": "#2 String", "label": "Quality"}
    unset = dict.fromkeys(DataSettings.model_fields) | {"skip_broken": False, "seed": 0, "workers": 0}
    unset["overlap"] = "avoid"
    splits = Splits(Classification(name="mrpc"), DataSettings(**unset | keys))
    splits.fit_task("train")
    tokenizer = AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    rows, planner = (
        splits.load("train", InputEncoder(tokenizer, 128)).rows,
        PackedPlanner("sequence", AttentionPlanner(12, None)),
    )
    updates = Updates(rows, 0, MicroBatcher(0, 1, 32), [planner])
    batches = [updates[one].batches[0].inputs for one in islice(Batching(rows, 0, 32), 115)]
    assert len({batch.token_count for batch in batches}) > 80
    assert len({batch.plans[planner].layout for batch in batches}) <= 10


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.__name__.partition(".")[0] in ("mm", "addmm", "bmm", "convolution", "mkldnn_linear"):
            self.shapes[function, *(one.shape for one in args if isinstance(one, torch.Tensor))] += 1
        return function(*args, **kwargs or {})


def test_a_cpu_soon_sees_no_new_shape_of_product():
    model, tokenizer = stock("bert", "sequence", num_hidden_layers=2)
    network, chance, known = build_network(model, tokenizer, "sequence").train(), np.random.default_rng(0), []
    with Products() as products, torch.no_grad():
        for _ in range(60):
            lengths = chance.normal(53, 13, 32).clip(19, 103).astype(int)
            network(PackedBatch(np.ones((2, lengths.sum()), np.int64), np.stack([lengths, 0 * lengths], 1)))
            known.append(len(products.shapes))
    assert known[-1] - known[29] < known[29] / 3 < 50


@pytest.mark.parametrize(("head", "join"), [("sequence", None), ("masked", None), ("span", "match")])
def test_a_pass_reads_no_value(head, join):
    """Fake tensors have none, so reading one raises an error."""
    model, tokenizer = stock_model(head, CPU)
    network = build_network(model, tokenizer, head, join and layout(2).but(join=join)).train()
    network.uses_flash_attention = True
    plan = random_batch(head, CPU).plan(network.planner)
    network.to("meta").model.tie_weights()
    with FakeTensorMode(allow_non_fake_inputs=True):
        outputs = network.compute(plan.to(torch.device("meta")).contents(), [2])
        found = torch.autograd.grad(sum(one.sum() for one in outputs), list(network.parameters()))
        with pytest.raises(Exception, match=r"local_scalar_dense|meta tensors"):
            outputs[0].sum().item()
    assert [one.shape for one in found] == [one.shape for one in network.parameters()]


def test_all_layers_and_token_counts_share_one_compiled_graph_without_breaks(monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda function: compile_with(function, backend=backend, fullgraph=True)
    )
    torch.compiler.reset()
    model, tokenizer = stock("bert", "span")
    network = build_network(model, tokenizer, "span").train().to("meta")
    network.uses_flash_attention = True
    network.enable_compilation()
    for count in (3, 9, 20):
        network(pack(tokenizer, pairs(count)).to(torch.device("meta")))
    (graph,) = graphs
    assert "_flash_attention_forward" in graph.code


@pytest.mark.parametrize("prefers_onednn", [False, True])
def test_both_routes_to_a_product_give_transformers_gradients(monkeypatch, prefers_onednn):
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", prefers_onednn)
    (model, tokenizer), (own, _) = stock("bert", "span"), stock("bert", "span")
    expected = stock_logits(model, "span", padded(model, tokenizer, pairs()))
    with Products() as products:
        logits = build_network(own, tokenizer, "span")(pack(tokenizer, pairs())).logits
    assert any("convolution" in key[0].__name__ for key in products.shapes) == prefers_onednn
    torch.testing.assert_close(gradients(own, logits), gradients(model, expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("head", ["sequence", "span"])
@pytest.mark.parametrize("prefers_onednn", [False, True])
def test_both_routes_predict_as_transformers_and_count_the_same_flops(monkeypatch, prefers_onednn, head):
    (model, tokenizer), (own, _) = stock("bert", head), stock("bert", head)
    network, batch = build_network(own, tokenizer, head).eval(), pack(tokenizer, pairs())
    precision = Precision.choose("32", torch.device("cpu"))
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", False)
    flops = counted_flops(network, batch, precision)
    monkeypatch.setattr(kernels, "PREFERS_ONEDNN", prefers_onednn)
    with Products() as products, torch.no_grad():
        logits = network(batch).logits
    assert any("mkldnn" in key[0].__name__ for key in products.shapes) == prefers_onednn
    torch.testing.assert_close(logits, stock_logits(model, head, padded(model, tokenizer, pairs())))
    assert counted_flops(network, batch, precision) == flops


def test_the_loader_makes_every_plan_of_student_and_teacher(own_task, monkeypatch):
    teacher, plan = run("train", "teacher", *own_task("qa")), PackedBatch.plan

    def planned_ahead(batch, planner):
        assert planner in batch.plans
        return plan(batch, planner)

    monkeypatch.setattr(PackedBatch, "plan", planned_ahead)
    student = run("train", "run", *own_task("qa"), f"distill.teacher={teacher.path}", "data.workers=1")
    assert student.status() == "finished"
