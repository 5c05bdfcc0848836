import csv
from itertools import takewhile

import numpy as np
import pytest
import torch
import transformers
from pytorch_lightning import Callback
from safetensors.torch import load_file

import bertlab
from bertlab.config.settings import LossScaleSettings, OptimSettings, ScheduleSettings
from bertlab.data.sampler import Batching, MicroBatcher, Updates, epoch_order
from bertlab.models.io.load import build_network
from bertlab.training.module import Learner
from bertlab.training.optimization import Lamb, NovoGrad, build_optimizer
from bertlab.training.schedule import Horizon, Progress, Schedule
from tests import tiny
from tests.running import checkpoint, run


@pytest.mark.parametrize(
    ("name", "theirs", "options"),
    [
        ("linear", "linear", {}),
        ("cosine", "cosine", {}),
        ("constant", "constant_with_warmup", {}),
        ("polynomial", "polynomial", {"power": 0.5, "lr_end": 0}),
        ("noam", "inverse_sqrt", {}),
    ],
)
def test_schedules_equal_transformers(name, theirs, options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    reference = transformers.get_scheduler(theirs, optimizer, 4, 40, options).lr_lambdas[0]
    expected = pytest.approx([0.3 * reference(n) for n in range(40)])
    settings = ScheduleSettings(name=name, warmup=0.1, power=options.get("power"))
    by_steps, by_time = (Schedule(settings, 0.3, one) for one in (Horizon(steps=40), Horizon(seconds=80)))
    assert [by_steps(Progress(step=n)) for n in range(40)] == expected
    assert [by_time(Progress(step=7, elapsed=2 * n)) for n in range(40)] == expected


def test_a_decay_from_the_start_is_nvidias():
    schedule = Schedule(
        ScheduleSettings(name="polynomial", warmup=0.25, power=0.5, from_start=True), 2, Horizon(100)
    )
    assert [schedule(Progress(step=step)) for step in (5, 36, 75)] == pytest.approx([0.4, 1.6, 1])


def test_lamb_takes_adams_direction_at_a_length_set_by_the_weights():
    torch.manual_seed(0)
    weight = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    lamb = Lamb([{"params": [weight], "lr": 0.1, "weight_decay": 0.01}], (0.9, 0.99), 1e-6)
    twin = weight.detach().clone().requires_grad_()
    adam = torch.optim.AdamW([twin], lr=1, betas=(0.9, 0.99), eps=1e-6, weight_decay=0.01)
    for _ in range(3):
        before = weight.detach().clone()
        twin.data.copy_(before)
        weight.grad = torch.randn_like(weight)
        twin.grad = weight.grad.clone()
        lamb.step()
        adam.step()
        direction = twin.detach() - before
        torch.testing.assert_close(
            weight.detach() - before, 0.1 * before.norm() * direction / direction.norm()
        )


def test_novograd_follows_its_formula():
    weight = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    optimizer = NovoGrad([{"params": [weight], "lr": 0.1, "weight_decay": 0.5}], (0.9, 0.75), 0)
    # Squared norms of 25 and 325 give v = 25, then 0.75 x 25 + 0.25 x 325 = 100.
    for gradient, expected in [([3, 4], [0.89, 1.82]), ([10, -15], [0.6465, 1.717])]:
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        assert weight.tolist() == pytest.approx(expected)


def test_novograd_brings_its_quadratic_decay_to_any_task(own_task):
    folder = run("train", "run", *own_task(), "optim=novograd", "max_steps=4", "log_every=1", "lr=1e-4")
    with folder.metrics_file.open() as file:
        rates = [float(row["train/lr"]) for row in csv.DictReader(file)]
    assert rates == pytest.approx([1e-4, 0.5625e-4, 0.25e-4, 1e-5])  # The last is the floor.


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_decay_spares_biases_and_norms_and_the_rate_falls_with_depth(model_type):
    config, tokenizer = tiny.config_and_tokenizer(model_type)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    network = build_network(model, tokenizer, "sequence")
    scale = LossScaleSettings(initial=1, growth=2, growth_interval=1, backoff=0.5, max_overflows=1)
    settings = OptimSettings(
        name="adamw",
        betas=(0.9, 0.99),
        eps=1e-6,
        weight_decay=0.1,
        clip_norm=1,
        layer_decay=0.5,
        loss_scale=scale,
    )
    optimizer = build_optimizer(network, torch.nn.Module(), settings)
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert groups[parameter]["weight_decay"] == (
            0 if "bias" in name or "norm" in name.lower() else 0.1
        ), name
        numbers = [int(part) for part in name.split(".") if part.isdigit()]
        assert groups[parameter]["lr_scale"] == 0.5 ** (
            4 if "embeddings" in name else 3 - numbers[0] if numbers else 0
        )
    assert all(group["fused"] for group in optimizer.param_groups)


def test_a_run_ends_with_the_weights_of_a_plain_transformers_loop(own_task):
    overrides = [
        *own_task(),
        "model.dropout=0",
        "batch_size=11",
        "max_steps=4",
        "select=last",
        "data.max_length=128",
    ]
    start = run("train", "start", *overrides, "lr=0")
    trained = run(
        "train", "trained", *overrides, "micro_batch_size=4", "schedule.warmup=1", "optim.clip_norm=0.5"
    )

    model = transformers.AutoModelForSequenceClassification.from_pretrained(start.model).train()
    rows = tiny.examples("classify", 11)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start.model)
    inputs = tokenizer(
        [r["text"] for r in rows], [r["text_pair"] for r in rows], padding=True, return_tensors="pt"
    )
    labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
    groups = [
        {"params": [p], "weight_decay": 0.01 * ("bias" not in n and "Norm" not in n)}
        for n, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-6)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
    for _ in range(4):
        model(**inputs, labels=labels).loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    torch.testing.assert_close(
        load_file(trained.model / "model.safetensors"), model.state_dict(), atol=2e-5, rtol=0
    )


class Numbers:
    """Rows whose batch is their own numbers."""

    def __init__(self, numbers, lengths):
        self.numbers, self.lengths = numbers, lengths

    def __len__(self):
        return len(self.numbers)

    def draw(self, seed, epoch, start, stop):
        chosen = epoch_order(len(self), seed, epoch)[start:stop]
        return Numbers(self.numbers[chosen], self.lengths[chosen])

    def collate(self, indices):
        return list(self.numbers[indices])


@pytest.mark.parametrize("batch_tokens", [None, 150])
@pytest.mark.parametrize("seed", range(20))
def test_every_row_comes_once_an_epoch_however_updates_are_shared(seed, batch_tokens):
    rng = np.random.default_rng(seed)
    count, batch_size, processes, micro = (int(rng.integers(1, most)) for most in (40, 12, 5, 5))
    rows = Numbers(np.arange(count), rng.integers(1, 99, count))
    ranks = [Updates(rows, seed, MicroBatcher(rank, processes, micro)) for rank in range(processes)]
    seen = [[], []]
    for stretch in takewhile(lambda one: one.epoch < 2, Batching(rows, seed, batch_size, batch_tokens)):
        resumed = Batching(rows, seed, batch_size, batch_tokens, first_row=sum(map(len, seen)))
        assert next(iter(resumed)) == stretch
        updates = [rank[stretch] for rank in ranks]
        assert len({len(update.passes) for update in updates}) == 1
        batches = [batch for update in updates for batch in update.batches]
        assert max(map(len, batches)) <= micro
        numbers = [row for batch in batches for row in batch]
        assert rows.lengths[numbers].sum() <= batch_tokens if batch_tokens else len(numbers) <= batch_size
        seen[stretch.epoch] += numbers
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(count))


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "novograd"])
def test_the_word_table_learns_as_with_a_dense_gradient(own_task, monkeypatch, optimizer):
    arguments = [*own_task(), f"optim={optimizer}", "micro_batch_size=2", "batch_size=3", "precision=64"]
    arguments += ["optim.clip_norm=0.1"]
    sparse = checkpoint(run("train", "sparse", *arguments))
    monkeypatch.setattr(Learner, "_table_gradient", lambda _: None)
    dense = checkpoint(run("train", "dense", *arguments))
    torch.testing.assert_close(sparse["state_dict"], dense["state_dict"], atol=1e-9, rtol=0)
    torch.testing.assert_close(sparse["optimizer"]["state"], dense["optimizer"]["state"], atol=1e-9, rtol=0)


def test_a_word_table_that_a_callback_freezes_stays_as_it_is(own_task):
    class Freezer(Callback):
        def on_train_batch_end(self, trainer, learner, *_):
            table = learner.network.model.get_input_embeddings().weight.requires_grad_(False)
            seen.append(table.clone())

    seen = []
    bertlab.train(*own_task(), "logger=none", callbacks=[Freezer()], out="run")
    assert len(seen) == 3 and torch.equal(seen[0], seen[-1])
