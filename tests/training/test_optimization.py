import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.data.batching import Sharing, Updates
from bertlab.models.loading import build_network
from bertlab.settings import OptimSettings, ScheduleSettings
from bertlab.training.optimization import Schedule, build_optimizer
from tests import tiny
from tests.running import run


@pytest.mark.parametrize(
    ("name", "theirs"), [("linear", "linear"), ("cosine", "cosine"), ("constant", "constant_with_warmup")]
)
def test_schedules_equal_transformers(name, theirs):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    reference = transformers.get_scheduler(theirs, optimizer, num_warmup_steps=4, num_training_steps=40)
    schedule = Schedule(ScheduleSettings(name=name, warmup=0.1), 0.3, 40)
    assert list(map(schedule, range(40))) == pytest.approx(
        [0.3 * reference.lr_lambdas[0](n) for n in range(40)]
    )


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_decay_spares_biases_and_norms_and_the_rate_falls_with_depth(model_type):
    config, tokenizer = tiny.config_and_tokenizer(model_type)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    network = build_network(model, tokenizer, "sequence")
    settings = OptimSettings(
        name="adamw", betas=(0.9, 0.99), eps=1e-6, weight_decay=0.1, clip_norm=1, layer_decay=0.5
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
    def __init__(self, lengths):
        self.lengths = lengths

    def __len__(self):
        return len(self.lengths)

    def collate(self, indices):
        return list(indices)


@pytest.mark.parametrize("seed", range(40))
def test_every_row_comes_once_an_epoch_however_updates_are_shared(seed):
    rng = np.random.default_rng(seed)
    count, batch_size, processes, micro = (int(rng.integers(1, most)) for most in (40, 12, 5, 5))
    rows = Numbers(rng.integers(1, 99, count))
    ranks = [Updates(rows, batch_size, seed, Sharing(rank, processes, micro)) for rank in range(processes)]
    alone = Updates(rows, batch_size, seed, Sharing(0, 1, batch_size))
    for epoch in range(2):
        seen = []
        for step in range(epoch * alone.per_epoch, (epoch + 1) * alone.per_epoch):
            updates = [rank[step] for rank in ranks]
            assert len({len(update.passes) for update in updates}) == 1
            batches = [batch for update in updates for batch in update.batches]
            assert max(map(len, batches)) <= micro
            assert sorted(row for batch in batches for row in batch) == sorted(alone[step].batches[0])
            seen += alone[step].batches[0]
        assert sorted(seen) == list(range(count))
