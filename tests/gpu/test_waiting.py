"""The host hands the device whole updates, and looks at their outcomes later."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from bertlab.training import module
from tests.running import assert_same_weights, checkpoint, run

pytestmark = pytest.mark.slow

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__"}


class NoReads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in READS, f"{function.__name__} would wait for a GPU"
        return function(*args, **kwargs or {})


@contextmanager
def no_waiting(device):
    if device.type == "cpu":
        with NoReads():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def updates_ahead(monkeypatch):
    monkeypatch.setitem(module.UPDATES_AHEAD, "cpu", module.UPDATES_AHEAD["cuda"])


@pytest.mark.parametrize(
    ("command", "kind", "overrides"),
    [
        ("train", "classify", ["precision=16"]),
        ("train", "regress", ["micro_batch_size=2"]),
        ("train", "choice", []),
        ("train", "qa", ["distill.sep_layers=2"]),
        ("pretrain", "mlm", []),
        ("train", "qa", ["distill.sep_layers=2", "precision=16"]),
        ("pretrain", "mlm", ["precision=16"]),
    ],
)
def test_a_step_never_waits(device, updates_ahead, own_task, monkeypatch, command, kind, overrides):
    original, watched = module.Learner.training_step, []

    def training_step(learner, *arguments):
        if learner.progress.step < 9:  # These make the optimizer's state, and record the graphs.
            return original(learner, *arguments)
        watched.append(learner.progress.step)
        with no_waiting(device):
            return original(learner, *arguments)

    monkeypatch.setattr(module.Learner, "training_step", training_step)
    if device.type == "cpu":  # It stands in for a GPU, which never takes this shortcut.
        monkeypatch.setattr(module.Learner, "_table_gradient", lambda _: None)
    seeds_on_host = ["model.dropout=0"] if device.type == "cpu" else []
    one_shape = [
        "data.limit=5",
        "max_steps=12",
        "validate_every=12",
        *["task.masking=stored"] * (kind == "mlm"),
    ]
    run(command, "run", *own_task(kind), *overrides, *seeds_on_host, *one_shape, f"accelerator={device}")
    assert watched


def test_late_outcomes_change_nothing(own_task, request):
    overrides = [*own_task(), "max_steps=25", "log_every=23", "validate_every=24"]
    prompt = run("train", "prompt", *overrides)
    request.getfixturevalue("updates_ahead")
    late = run("train", "late", *overrides)
    assert_same_weights(late, prompt)
    curves = [one.metrics_file.read_text().splitlines() for one in (late, prompt)]
    kept = [n for n, name in enumerate(curves[0][0].split(",")) if "per_second" not in name]
    first, second = ([[line.split(",")[n] for n in kept] for line in curve] for curve in curves)
    assert first == second
    assert checkpoint(late)["progress"]["validations"] == checkpoint(prompt)["progress"]["validations"]
