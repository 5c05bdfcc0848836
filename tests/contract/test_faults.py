"""What goes wrong in a run, and what is left afterwards."""

import math
import os
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.data.features import Features
from bertlab.models.io import save
from bertlab.runs import atomic
from bertlab.runs.folder import RunFolder
from bertlab.tasks import Classification
from bertlab.training.module import UPDATES_AHEAD, Learner
from bertlab.training.runtime import memory
from bertlab.training.runtime.precision import Precision
from tests.contract.test_contract import signal_in_step
from tests.running import assert_same_weights, checkpoint, refusal, run
from tests.tiny import examples, write_lines


def before_each_step(monkeypatch, action):
    original = Learner.training_step

    def training_step(learner, *arguments):
        action(learner, learner.progress.step + 1)
        original(learner, *arguments)

    monkeypatch.setattr(Learner, "training_step", training_step)


def poison(monkeypatch, what, steps):
    """Make the loss, or only one gradient, NaN at the given steps."""
    now = {}
    before_each_step(monkeypatch, lambda _, step: now.update(step=step))
    original = Classification.losses

    def losses(task, logits, batch):
        if now["step"] in steps and what == "gradient":
            logits.register_hook(lambda gradient: gradient * math.nan)
        extra = math.inf if now["step"] in steps and what == "loss" else 0
        return {"label": original(task, logits, batch)["label"] + extra}

    monkeypatch.setattr(Classification, "losses", losses)


@pytest.fixture
def fp16_on_cpu(monkeypatch):
    monkeypatch.setattr(Precision, "is_native", True)


@pytest.mark.slow
@pytest.mark.parametrize("ahead", [0, 20])
@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_non_finite_update_stops_the_run_and_keeps_the_last_checkpoint(
    own_task, monkeypatch, capsys, what, ahead
):
    monkeypatch.setitem(UPDATES_AHEAD, "cpu", ahead)
    with monkeypatch.context() as patch:
        poison(patch, what, {5})
        folder = run("train", "run", *own_task(), "epochs=3", status=1)
    assert f"{what} is not finite at step 5" in capsys.readouterr().err
    assert (folder.status(), checkpoint(folder)["global_step"]) == ("failed", 3)
    assert main(["train", f"resume={folder.path.name}"]) == 0
    assert_same_weights(folder, run("train", "unbroken", *own_task(), "epochs=3"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "optimizer"), [("gradient", "adamw"), ("loss", "adamw"), ("gradient", "lamb")]
)
def test_fp16_skips_a_single_overflow(own_task, monkeypatch, fp16_on_cpu, what, optimizer):
    monkeypatch.setitem(UPDATES_AHEAD, "cpu", 20)
    poison(monkeypatch, what, {8})
    states = {}
    before_each_step(
        monkeypatch,
        lambda learner, step: states.update(
            {step: (learner.network.model.classifier.weight.clone(), learner.scaler.get_scale())}
        ),
    )
    folder = run("train", "run", *own_task(), "max_steps=12", "precision=16", f"optim={optimizer}")
    assert torch.equal(states[8][0], states[9][0])
    assert states[9][1] == states[8][1] / 2
    assert not torch.equal(states[9][0], states[12][0])
    assert folder.read_results()["skipped_updates"] >= 1
    assert checkpoint(folder)["scaler"]["scale"] <= states[9][1]


def test_persistent_fp16_overflows_stop_the_run(own_task, monkeypatch, capsys, fp16_on_cpu):
    poison(monkeypatch, "gradient", range(1, 99))
    limits = ["max_steps=60", "validate_every=5", "optim.loss_scale.max_overflows=7"]
    folder = run("train", "run", *own_task(), *limits, "precision=16", status=1)
    assert "at step 7," in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in checkpoint(folder)["state_dict"].values())


@pytest.mark.parametrize("room", [100, 100_000], ids=["in the header", "in the weights"])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(own_task, monkeypatch, capsys, room):
    save = torch.save

    def save_a_part(*arguments):
        with files_of_at_most(room):
            save(*arguments)

    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 4 and patch.setattr(torch, "save", save_a_part))
        folder = run("train", "run", *own_task(), "epochs=3", "select=last", status=1)
    assert "File too large" in capsys.readouterr().err
    assert [path.name for path in folder.checkpoints.iterdir()] == ["last.ckpt"]
    assert checkpoint(folder)["global_step"] == 3


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_before_any_rename_loses_nothing(own_task, monkeypatch):
    """Every file appears by a rename, so these are all the states that a kill can leave on disk."""
    overrides = [
        *own_task(),
        "max_steps=4",
        "validate_every=1",
        "checkpoints.every=2",
        "task.metrics=[accuracy]",
    ]
    flush, writes = atomic._flush, []
    monkeypatch.setattr(atomic, "_flush", lambda path: writes.append(path))
    run("train", "warm_cache", *overrides)
    writes.clear()
    unbroken = run("train", "unbroken", *overrides)
    assert len(writes) > 12
    for survivors in range(1, len(writes) - 1):
        allowed = iter(range(survivors))

        def flush_or_die(path, allowed=allowed):
            if next(allowed, None) is None:
                raise Killed

        monkeypatch.setattr(atomic, "_flush", flush_or_die)
        with pytest.raises(Killed):
            run("train", f"killed_{survivors}", *overrides)
        monkeypatch.setattr(atomic, "_flush", flush)
        assert main(["train", f"resume=killed_{survivors}"]) == 0
        assert_same_weights(RunFolder(unbroken.path.with_name(f"killed_{survivors}")), unbroken)


def test_the_timer_saves_and_old_files_are_pruned(own_task, monkeypatch):
    seen = {}

    def look(learner, step):
        folder = RunFolder(Path("run"))
        seen[step] = (
            folder.last_checkpoint.exists() and checkpoint(folder)["global_step"],
            len(folder.best_checkpoints()),
        )

    before_each_step(monkeypatch, look)
    folder = run(
        "train",
        "run",
        *own_task(),
        "max_steps=6",
        "validate_every=1",
        "checkpoints.every=99",
        "checkpoints.minutes=1e-9",
    )
    assert seen == {1: (False, 0), **{step: (step - 1, 1) for step in range(2, 7)}}
    assert [path.name for path in folder.checkpoints.iterdir()] == ["last.ckpt"]


def test_a_snapshot_can_be_evaluated_and_fine_tuned(own_task):
    folder = run(
        "train", "run", *own_task(), "max_steps=4", "validate_every=2", "checkpoints.snapshot_every=2"
    )
    scored = run("eval", "scored", f"checkpoint={folder.snapshot(2)}").read_results()["metrics"]["dev"]
    assert scored == pytest.approx(checkpoint(folder)["progress"]["validations"][0]["metrics"], abs=1e-5)
    further = run("train", "further", *own_task(), f"model.pretrained={folder.snapshot(2)}", "lr=0")
    assert further.read_results()["metrics"]["dev"] == pytest.approx(scored, abs=1e-5)


@pytest.fixture
def room_for_two(monkeypatch):
    original = Learner.forward

    def forward(learner, batch):
        if len(batch) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return original(learner, batch)

    monkeypatch.setattr(Learner, "forward", forward)


def test_running_out_of_memory_says_what_to_try(own_task, capsys, room_for_two):
    folder = run("train", "run", *own_task(), status=1)
    assert "Try micro_batch_size=2" in capsys.readouterr().err
    assert main(["train", f"resume={folder.path}", "micro_batch_size=2"]) == 0


@pytest.mark.slow
def test_auto_finds_a_micro_batch_size_and_changes_nothing_else(own_task, room_for_two):
    folder = run("train", "auto", *own_task(), "micro_batch_size=auto")
    assert folder.read_config()["micro_batch_size"] == 2
    assert_same_weights(folder, run("train", "given", *own_task(), "micro_batch_size=2"))


def test_auto_does_not_try_what_free_memory_rules_out(own_task, monkeypatch):
    monkeypatch.setattr(memory, "_free_bytes", lambda _: 1_000_000)
    assert (
        1 <= run("train", "run", *own_task(), "micro_batch_size=auto").read_config()["micro_batch_size"] < 5
    )


def test_frozen_layers_keep_their_weights(own_task, tiny_bert):
    folder = run("train", "run", *own_task(), "freeze_layers=2", "gradient_checkpointing=true")
    before, after = load_file(tiny_bert / "model.safetensors"), load_file(folder.model / "model.safetensors")
    changed = {name for name, weight in before.items() if not torch.equal(weight, after[f"bert.{name}"])}
    assert {".".join(name.split(".")[:3]) for name in changed if "pooler" not in name} == {"encoder.layer.2"}


def test_training_stops_when_patience_runs_out(own_task):
    results = run("train", "run", *own_task(), "lr=0", "epochs=9", "patience=2").read_results()
    assert (results["status"], results["steps"], results["selection"]["best"]["step"]) == ("finished", 9, 3)


def test_one_class_for_everything_is_flagged(own_task, capsys):
    results = run("train", "run", *own_task(), "lr=1", "epochs=2").read_results()
    assert "predicts one class" in results["warnings"][0]
    assert "predicts one class" in capsys.readouterr().out


def test_runs_that_start_together_get_their_own_folders(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: RunFolder.new("same", tmp_path).path, range(24)))
    assert len(set(folders)) == 24


def test_a_folder_that_is_in_use_is_refused(own_task, capsys, monkeypatch):
    monkeypatch.setattr("bertlab.runs.folder._LOCK_WAIT_SECONDS", 0)
    Path("run").mkdir()
    with RunFolder(Path("run")).locked():
        assert "Another process is writing" in refusal(capsys, "train", *own_task(), "out=run")
    assert run("train", "run", *own_task(), "max_steps=1").status() == "finished"


@pytest.fixture
def interrupted(own_task, monkeypatch, tmp_path):
    train = write_lines(tmp_path / "train.jsonl", examples("classify", 11))
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 2 and os.kill(os.getpid(), signal.SIGINT))
        return run("train", "run", *own_task(), f"data.train={train}", status=130)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["lr=0.5", "seed=1", "task=mrpc", "model=minilm", "data.max_length=20", "distill.alpha=1"]
)
def test_resume_refuses_a_changed_setting(interrupted, capsys, change):
    assert "different run" in refusal(capsys, "train", "resume=run", change)
    assert interrupted.status() == "interrupted"


def test_resume_refuses_changed_data(interrupted, capsys, tmp_path):
    train = tmp_path / "train.jsonl"
    train.write_text(train.read_text().replace("cat", "dog"))
    assert "train data changed" in refusal(capsys, "train", "resume=run")
    assert interrupted.status() == "interrupted"


@pytest.mark.slow
def test_a_moved_run_resumes_with_its_original_command(interrupted, own_task, tmp_path):
    moved = RunFolder(interrupted.path.rename(tmp_path / "moved (1)"))
    assert main(["train", *own_task(), f"resume={moved.path}"]) == 0
    assert_same_weights(moved, run("train", "unbroken", *own_task()))


@pytest.mark.slow
def test_a_run_is_never_replaced_unasked(interrupted, own_task, capsys):
    assert "resume=" in refusal(capsys, "train", *own_task(), "out=run")
    assert main(["train", "resume=run"]) == 0
    finished = interrupted.results_file.read_bytes()
    assert "overwrite=true" in refusal(capsys, "train", *own_task(), "out=run")
    assert "No file" in refusal(
        capsys, "train", *own_task(), "out=run", "overwrite=true", "data.train=typo.csv"
    )
    assert main(["train", "resume=run"]) == 0
    assert interrupted.results_file.read_bytes() == finished
    assert run("train", "run", *own_task(), "overwrite=true", "max_steps=1").read_results()["steps"] == 1


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_a_checkpoint_cannot_run_code(interrupted, capsys):
    torch.save({"format": 1, "state_dict": Trap()}, interrupted.last_checkpoint)
    assert "could run code" in refusal(capsys, "train", "resume=run")
    assert not Path("sprung").exists()


@pytest.mark.slow
def test_no_command_replaces_the_model_that_it_reads_or_another_commands_run(own_task, capsys):
    folder, other = run("train", "run", *own_task()), run("train", "other", *own_task())
    for command in (
        ["eval", "checkpoint=run"],
        ["eval", f"checkpoint={other.path}"],
        ["train", *own_task(), "model.pretrained=run/model"],
        ["benchmark", *own_task()],
    ):
        assert "Choose another out" in refusal(capsys, *command, "out=run", "overwrite=true")
    assert "Another command" in refusal(capsys, "benchmark", "resume=run")
    assert_same_weights(folder, other)


def test_overwrite_deletes_neither_what_is_no_runs_nor_the_new_runs_data(own_task, capsys, monkeypatch):
    Path("project/model").mkdir(parents=True)
    assert "already holds model" in refusal(capsys, "train", *own_task(), "out=project", "overwrite=true")
    assert Path("project/model").is_dir()

    folder = run("train", "run", *own_task())
    again = ["train", *own_task(), "out=run", "overwrite=true"]
    assert "would replace data.test" in refusal(capsys, *again, "data.test=[run/predictions/dev.jsonl]")
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refusal(capsys, *again, "logger=tensorboard")
    assert folder.status() == "finished"


def test_a_run_resumes_after_its_starting_model_has_moved(own_task, tiny_bert, capsys):
    shutil.copytree(tiny_bert, "start")
    folder = run("train", "run", *own_task(), "model.pretrained=start", "select=last")
    weights = (folder.model / "model.safetensors").read_bytes()
    folder.results_file.unlink()  # As if it had been killed after its last checkpoint.
    assert "a different run" in refusal(capsys, "train", "resume=run", f"model.pretrained={tiny_bert}")
    Path("start").rename("moved")
    assert main(["train", "resume=run", "model.pretrained=moved"]) == 0
    assert (folder.model / "model.safetensors").read_bytes() == weights


def flip_a_bit(file, within):
    """In the middle of the bytes `within`, which the file must hold."""
    content = bytearray(file.read_bytes())
    content[content.index(within) + len(within) // 2] ^= 1
    file.write_bytes(content)


def flip_a_weight(file):
    weights = torch.load(file, weights_only=True)["state_dict"]
    flip_a_bit(file, next(iter(weights.values())).numpy().tobytes())


@pytest.mark.slow
def test_a_flipped_bit_in_a_checkpoint_is_named(interrupted, own_task, capsys):
    flip_a_weight(interrupted.last_checkpoint)
    assert "last.ckpt is damaged" in refusal(capsys, "train", "resume=run")
    assert "last.ckpt is damaged" in refusal(capsys, "convert", "input=run/checkpoints/last.ckpt", "out=x")
    interrupted.last_checkpoint.unlink()
    assert main(["train", "resume=run"]) == 0
    assert_same_weights(interrupted, run("train", "unbroken", *own_task()))


# Nothing is learnt, so the first validation stays the best.
STANDING_STILL = ["lr=0", "max_steps=4", "validate_every=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lose", "stop", "selected"), [(Path.unlink, 3, 3), (flip_a_weight, 3, 3), (Path.unlink, 1, 1)]
)
def test_a_run_resumes_without_its_best_weights(own_task, monkeypatch, capsys, lose, stop, selected):
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == stop + 1 and 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("train", "run", *own_task(), *STANDING_STILL)
    folder = RunFolder(Path("run"))
    lose(folder.best_checkpoint(1))
    assert main(["train", "resume=run"]) == 0
    assert ("of step 1, are lost" in capsys.readouterr().err) == (selected != 1)
    assert folder.read_results()["selection"]["best"]["step"] == selected
    assert any("are lost" in one for one in folder.read_results()["warnings"]) == (selected != 1)


def test_best_weights_that_vanish_during_a_run_do_not_keep_it_from_finishing(own_task, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 4 and Path("run/checkpoints/best-1.ckpt").unlink())
        folder = run("train", "run", *own_task(), *STANDING_STILL, status=1)
    assert "best-1.ckpt is missing" in capsys.readouterr().err
    assert main(["train", "resume=run"]) == 0
    assert (folder.status(), folder.read_results()["selection"]["best"]["step"]) == ("finished", 4)


@pytest.mark.slow
@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_feature_cache_is_built_again(own_task, monkeypatch, capsys, has_checksums):
    monkeypatch.setenv("BERTLAB_CACHE", str(Path("cache").absolute()))
    first = run("train", "first", *own_task())
    damaged, sound = Path("cache").glob("features-1/*/rows.arrow")
    whole, untouched = damaged.read_bytes(), sound.stat().st_ino
    if has_checksums:
        flip_a_bit(
            damaged, Features.open(damaged.parent).collate([0]).inputs.input_ids.int().numpy().tobytes()
        )
    else:  # As the first release left them, where only a file that no longer opens is noticed.
        for file in (damaged, sound):
            file.with_name("checksums.json").unlink()
        damaged.write_bytes(whole[:-9])

    assert_same_weights(first, run("train", "second", *own_task()))
    assert capsys.readouterr().err.count("is built again") == 1
    assert (damaged.read_bytes(), sound.stat().st_ino) == (whole, untouched)


@contextmanager
def files_of_at_most(size):
    """The system then refuses the writes of every library, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
@pytest.mark.parametrize("room", [2000, 20_000], ids=["in the tokenizer", "in the weights"])
def test_a_disk_that_fills_while_the_model_is_written_is_explained(own_task, monkeypatch, capsys, room):
    def save_model(*arguments):
        with files_of_at_most(room):
            save.save_model(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr("bertlab.training.setup.save_model", save_model)
        folder = run("train", "run", *own_task(), status=1)
    message = capsys.readouterr().err
    assert all(part in message for part in ("run/model: File too large", "Free some space", "resume="))
    assert not list(folder.path.glob("*model*"))
    assert main(["train", "resume=run"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("out", ["/proc/nowhere/run", "file/run", "loop/run", "dangling", "x" * 300])
@pytest.mark.parametrize("command", ["train", "train -m seed=1,2", "embed"])
def test_an_out_that_cannot_be_made_is_explained(own_task, tiny_bert, capsys, command, out):
    Path("file").write_text("a cat")
    Path("loop").symlink_to("loop")
    Path("dangling").symlink_to("file/gone")
    inputs = [f"checkpoint={tiny_bert}", "input=file"] if command == "embed" else [*own_task(), "logger=csv"]
    assert "Choose another path" in refusal(capsys, *command.split(), *inputs, f"out={out}")


@pytest.mark.slow
def test_one_command_starts_a_run_and_continues_it_after_slurms_notice(own_task, monkeypatch, capsys):
    # The run's config holds other values for all of these than the command does.
    filled_in = ["micro_batch_size=auto", "data.max_length=null", "data.dev=${data.train}"]
    command = [*own_task(), *filled_in, "resume=auto"]
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 2 and os.kill(os.getpid(), signal.SIGUSR1))
        folder = run("train", "run", *command, status=128 + signal.SIGUSR1)
    assert (folder.status(), checkpoint(folder)["global_step"]) == ("interrupted", 2)
    assert "lr: 0.001 -> 0.5" in refusal(capsys, "train", *command, "out=run", "lr=0.5")

    run("train", "run", *command, "log_every=7")
    assert "Resuming after step 2" in capsys.readouterr().err
    assert (folder.read_config()["log_every"], folder.read_config()["micro_batch_size"]) == (7, 5)
    assert_same_weights(folder, run("train", "unbroken", *own_task(), *filled_in))
    run("train", "run", *command)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_resume_auto_continues_a_run_that_recorded_no_request(interrupted, own_task, capsys):
    interrupted.request_file.unlink()
    assert "needs out=" in refusal(capsys, "train", *own_task(), "resume=auto")
    assert "Leave out one" in refusal(capsys, "train", "resume=auto", "out=run", "overwrite=true")
    assert "different run" in refusal(capsys, "train", *own_task(), "resume=auto", "out=run", "seed=1")
    assert run("train", "run", *own_task(), "resume=auto").status() == "finished"
    assert "Resuming after step 2" in capsys.readouterr().err


def test_a_run_whose_files_read_as_other_examples_is_not_resumed(own_task, monkeypatch, capsys):
    signal_in_step(monkeypatch, 1)
    folder = run("train", "run", *own_task(), status=143)
    folder.write_results(folder.read_results() | {"examples": {"train": 14}})
    assert "began with 14 training examples, and its files now read as 11" in refusal(
        capsys, "train", "resume=run"
    )
