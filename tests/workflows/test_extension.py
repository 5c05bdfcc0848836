"""A run that grows, against one that had that length from the start."""

import csv
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers

from bertlab.cli import main
from bertlab.config.settings import ScheduleSettings
from bertlab.runs.folder import RunFolder
from bertlab.training.module import Learner
from bertlab.training.schedule import Horizon, Progress, Schedule
from tests.running import assert_same_weights, checkpoint, refusal, run

WSD = ["schedule=wsd", "schedule.warmup=2", "schedule.decay=0.5"]


@pytest.fixture
def pretrain(own_task):
    def pretrain(out, *overrides, status=0):
        usual = [one for one in own_task("mlm") if not one.startswith("epochs=")]
        return run("pretrain", out, *usual, "validate_every=2", "log_every=1", *overrides, status=status)

    return pretrain


def resume(*arguments):
    assert main(["pretrain", *map(str, arguments)]) == 0


def curve(folder):
    with folder.metrics_file.open() as file:
        return [(row["step"], row["train/lr"], row["train/loss"]) for row in csv.DictReader(file)]


def files(folder):
    kept = (one for one in folder.path.rglob("*") if one.is_file() and one.name not in ("run.log", ".lock"))
    return {one: one.read_bytes() for one in kept}


def assert_same_run(first, second):
    assert_same_weights(first, second)
    states = checkpoint(first), checkpoint(second)
    torch.testing.assert_close(*(one["optimizer"]["state"] for one in states), rtol=0, atol=0)
    assert states[0]["progress"]["validations"] == states[1]["progress"]["validations"]
    assert first.read_config() == second.read_config()
    assert first.read_results()["selection"] == second.read_results()["selection"]
    assert curve(first) == curve(second)


@pytest.mark.parametrize("shape", ["linear", "cosine", "1-sqrt"])
def test_the_rates_equal_transformers(shape):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    reference = transformers.get_wsd_schedule(optimizer, 4, 10, 40, decay_type=shape).lr_lambdas[0]
    expected = pytest.approx([0.3 * reference(n) for n in range(40)])
    settings = ScheduleSettings(name="wsd", warmup=4, decay=0.25, shape=shape)
    by_steps, by_time = (Schedule(settings, 0.3, one) for one in (Horizon(steps=40), Horizon(seconds=80)))
    assert [by_steps(Progress(step=n)) for n in range(40)] == expected
    assert [by_time(Progress(step=n, elapsed=2 * n)) for n in range(40)] == expected


def test_a_decayed_run_grows_from_before_its_decay_and_keeps_its_first_end(pretrain):
    grown = pretrain("grown", *WSD, "max_steps=6", "checkpoints.snapshot_every=2")
    model, results = (grown.model / "model.safetensors").read_bytes(), grown.read_results()
    resume("resume=grown", "max_steps=10")
    straight = pretrain("straight", *WSD, "max_steps=10", "checkpoints.snapshot_every=2")
    assert_same_run(grown, straight)
    at_six = [
        (one.snapshot(6) / "model.safetensors").read_bytes() for one in (grown, straight, grown.earlier(6))
    ]
    assert at_six[0] == at_six[1] != at_six[2]
    assert (grown.earlier(6).model / "model.safetensors").read_bytes() == model
    assert grown.earlier(6).read_results() == results


def test_a_warm_up_that_was_a_share_keeps_its_updates(pretrain, capsys):
    grown = pretrain("grown", "schedule=constant", "schedule.warmup=0.7", "epochs=1")  # 2 of 3 updates.
    resume("resume=grown", "epochs=2")
    assert "schedule.warmup=2" in capsys.readouterr().err
    assert_same_run(grown, pretrain("straight", "schedule=constant", "schedule.warmup=2", "epochs=2"))


def test_a_run_grows_although_its_decay_began_between_two_updates(pretrain):
    by_tokens = [*WSD, "schedule.decay=0.25", "batch_tokens=60"]  # It begins after 16.5 of 22 rows.
    grown = pretrain("grown", *by_tokens, "epochs=2")
    resume("resume=grown", "epochs=3")
    assert_same_run(grown, pretrain("straight", *by_tokens, "epochs=3"))


def test_best_weights_from_before_the_extension_can_still_win(pretrain):
    worsening = ["schedule=constant", "schedule.warmup=0", "lr=0.3"]
    grown = pretrain("grown", *worsening, "max_steps=5")
    resume("resume=grown", "max_steps=6")
    straight = pretrain("straight", *worsening, "max_steps=6")
    assert straight.read_results()["selection"]["best"]["step"] < 5
    assert_same_run(grown, straight)
    assert not grown.read_results()["warnings"]


@pytest.mark.parametrize("stop", [2, 5], ids=["while stable", "in the decay"])
def test_an_unfinished_run_grows_when_its_command_is_repeated_with_more_steps(pretrain, monkeypatch, stop):
    def signalled(learner, *arguments):
        step(learner, *arguments)
        if learner.progress.step == stop:
            signal.raise_signal(signal.SIGTERM)

    step = Learner.training_step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "training_step", signalled)
        pretrain("grown", *WSD, "max_steps=6", "resume=auto", status=128 + signal.SIGTERM)
    grown = pretrain("grown", *WSD, "max_steps=8", "resume=auto")
    assert_same_run(grown, pretrain("straight", *WSD, "max_steps=8"))


def test_a_decay_branches_off_a_stable_checkpoint_and_leaves_its_source_alone(pretrain):
    source = pretrain(
        "source", "schedule=constant", "schedule.warmup=2", "max_steps=7", "checkpoints.keep_every=3"
    )
    before = files(source)
    decay = ["schedule=wsd", "schedule.decay=2", "max_steps=5"]
    resume("resume=source", "out=latest", *decay)
    resume(f"resume={source.stable_checkpoint(3)}", "out=named", *decay)
    assert files(source) == before
    shutil.rmtree(source.path)
    straight = pretrain("straight", *decay, "schedule.warmup=2", "checkpoints.keep_every=3")
    for branch in ("latest", "named"):
        assert_same_run(RunFolder(Path(branch)), straight)
        assert "Resuming after step 3" in Path(branch, "run.log").read_text()


def test_what_would_be_another_run_is_refused_and_changes_nothing(pretrain, own_task, capsys):
    source = pretrain("source", *WSD, "max_steps=8", "checkpoints.keep_every=2")
    before, other_data = files(source), source.read_config()["data"]["dev"]
    for overrides, reason in [
        (["max_steps=12", "schedule.warmup=3"], "warm-up had 2 updates"),
        (["max_steps=12", "schedule=cosine"], "would not have had the rates"),
        (["max_steps=12", "lr=1"], "different run"),
        (["max_steps=12", f"data.train={other_data}"], "train data changed"),
        (["max_steps=6"], "back from step 4 to 2"),
        (["schedule.decay=1"], "can only grow longer"),
        (["max_steps=3", "schedule.decay=2", "out=branch"], "schedule.decay=1"),
    ]:
        assert reason in refusal(capsys, "pretrain", "resume=source", *overrides)
    missing = source.stable_checkpoint(3)
    assert "stable-2.ckpt, stable-4.ckpt" in refusal(capsys, "pretrain", f"resume={missing}", "out=branch")
    assert files(source) == before
    assert not Path("branch").exists()

    source.results_file.unlink()  # As while it runs.
    for kept in source.checkpoints.glob("stable-*"):
        kept.unlink()
    assert "Stop it first" in refusal(capsys, "pretrain", "resume=source", "max_steps=12", "out=branch")

    pretrain("linear", "max_steps=2")
    assert "schedule=wsd" in refusal(capsys, "pretrain", "resume=linear", "max_steps=4")
    assert "stable rate" in refusal(capsys, "pretrain", *own_task("mlm"), "checkpoints.keep_every=2")


def test_a_branch_is_resumed_only_once_it_has_its_checkpoint(pretrain, monkeypatch):
    """Before that, a resume would train it from the first step."""

    def signalled(*_):
        signal.raise_signal(signal.SIGTERM)

    pretrain("source", *WSD, "max_steps=6")
    command = ["pretrain", "resume=source", "max_steps=8", "hydra.run.dir=branch"]
    with monkeypatch.context() as patch:
        patch.setattr("bertlab.workflows.extension.duplicate", signalled)
        assert main(command) == 128 + signal.SIGTERM
    assert not Path("branch").exists()
    with monkeypatch.context() as patch:
        patch.setattr("bertlab.training.callbacks.Snapshots.on_train_batch_end", signalled)
        assert main(command) == 128 + signal.SIGTERM
    resume("resume=branch")
    assert_same_run(RunFolder(Path("branch")), pretrain("straight", *WSD, "max_steps=8"))
