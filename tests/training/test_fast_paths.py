"""Where flash attention and CUDA graphs are on by default, and the check that guards them."""

import pytest
import torch

from bertlab.cli import main
from bertlab.models.packed import cuda_graphs
from bertlab.training import fast_paths
from tests import tiny
from tests.contract.test_contract import signal_in_step
from tests.gpu import conftest as stand_ins
from tests.running import assert_same_weights, run

LONG_ENOUGH = "max_steps=4"


@pytest.fixture(autouse=True)
def flash_kernel(monkeypatch):
    monkeypatch.setattr(fast_paths, "FEWEST_UPDATES_FOR_GRAPHS", 4)
    with stand_ins.flash_on_a_cpu() as formats:
        yield formats


def paths_of(folder):
    environment = folder.read_results()["environment"]
    return environment["flash_attention"], environment["cuda_graphs"]


@pytest.mark.parametrize(
    ("overrides", "paths"),
    [
        ([LONG_ENOUGH], (True, True)),
        (["max_steps=3"], (True, False)),
        ([LONG_ENOUGH, "gradient_checkpointing=true"], (True, False)),
        ([LONG_ENOUGH, "callbacks.timer._target_=pytorch_lightning.callbacks.Timer"], (True, False)),
        ([LONG_ENOUGH, "flash_attention=false"], (False, False)),
        ([LONG_ENOUGH, "model.packed=false"], (False, False)),
        ([LONG_ENOUGH, "lora.rank=2"], (False, False)),
        (["max_steps=1", "lora.rank=2", "cuda_graphs=true"], (True, True)),
    ],
)
def test_defaults(own_task, capsys, flash_kernel, overrides, paths):
    assert paths_of(run("train", "run", *own_task(), *overrides)) == paths
    assert bool(flash_kernel) == paths[0]
    assert "instead of" not in capsys.readouterr().err


def test_an_architecture_that_has_not_passed_on_a_card_stays_plain(own_task, tmp_path):
    model = tiny.save_model(tmp_path / "model", "modernbert")
    assert paths_of(run("train", "run", *own_task(), LONG_ENOUGH, f"model.pretrained={model}")) == (
        False,
        False,
    )


def test_a_run_that_began_on_the_plain_path_resumes_on_it(own_task, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fast_paths, "_is_proven", lambda _: False)
        unbroken = run("train", "unbroken", *own_task(), LONG_ENOUGH)
        signal_in_step(patch, 1)
        broken = run("train", "broken", *own_task(), LONG_ENOUGH, status=143)
    assert main(["train", "resume=broken"]) == 0
    assert paths_of(broken) == (False, False)
    assert_same_weights(broken, unbroken)


def test_scoring_takes_the_path_of_prediction(own_task, monkeypatch):
    right, learns = stand_ins._flash_stand_in, set()

    def noting(*arguments, **window):
        learns.add(torch.is_grad_enabled())
        return right(*arguments, **window)

    monkeypatch.setattr(stand_ins, "_flash_stand_in", noting)
    run("train", "run", *own_task(), LONG_ENOUGH, "validate_every=1")
    assert learns == {True}


def _raising(context):
    raise RuntimeError("no kernel image")


WRONG_KERNELS = {
    "off by": lambda context: context.detach() + 0.5 * (context - context.detach()),  # Only its gradient.
    "is nan instead of": lambda context: context * torch.nan,
    "on a test batch": lambda context: context.roll(1, 0),
    "no kernel image": _raising,
}


@pytest.mark.parametrize("reason", WRONG_KERNELS)
def test_a_wrong_kernel_is_found_and_changes_nothing(own_task, monkeypatch, capsys, reason):
    right = stand_ins._flash_stand_in

    def wrong(*arguments, **window):
        context, *rest = right(*arguments, **window)
        return WRONG_KERNELS[reason](context), *rest

    monkeypatch.setattr(stand_ins, "_flash_stand_in", wrong)
    folder = run("train", "run", *own_task(), LONG_ENOUGH)
    (line,) = [one for one in capsys.readouterr().err.splitlines() if "instead of flash attention" in one]
    assert reason in line and paths_of(folder) == (False, False)
    assert_same_weights(folder, run("train", "plain", *own_task(), LONG_ENOUGH, "flash_attention=false"))


class StaleRecording:
    """A graph whose backward pass was not captured."""

    def __init__(self, replayer, kind):
        self.forward = cuda_graphs._Direct(replayer._weights, kind).forward
        self.backward = lambda gradients: replayer.flat_gradient.zero_()


class RecordingOfItsInputs:
    """A graph that reads the batch which it was recorded on."""

    def __init__(self, replayer, kind, plan):
        direct = cuda_graphs._Direct(replayer._weights, kind)
        self.forward, self.backward = lambda _: direct.forward(plan), direct.backward


def _failing_capture(replayer, kind, plan):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (_failing_capture, "is capturing"),
        (lambda *arguments: RecordingOfItsInputs(*arguments), "on a test batch"),
        (lambda replayer, kind, _: StaleRecording(replayer, kind), "off by"),
    ],
)
def test_a_graph_that_fails_or_is_wrong_leaves_flash_attention(own_task, monkeypatch, capsys, record, reason):
    monkeypatch.setattr(cuda_graphs.Replayer, "_may_record", lambda _: True)
    monkeypatch.setattr(cuda_graphs.Replayer, "_record", record)
    folder = run("train", "run", *own_task(), LONG_ENOUGH)
    assert reason in capsys.readouterr().err and paths_of(folder) == (True, False)
    assert_same_weights(folder, run("train", "flash", *own_task(), LONG_ENOUGH, "cuda_graphs=false"))


def test_a_capture_that_fails_in_training_is_told_once(own_task, monkeypatch, capsys):
    expected = run("train", "direct", *own_task(), "max_steps=12")
    monkeypatch.setattr(cuda_graphs.Replayer, "_may_record", lambda replayer: replayer._network.training)
    monkeypatch.setattr(cuda_graphs.Replayer, "_record", _failing_capture)
    assert_same_weights(run("train", "run", *own_task(), "max_steps=12"), expected)
    assert capsys.readouterr().err.count("could not be recorded") == 1
