import csv
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import wandb
from pytorch_lightning import Callback
from pytorch_lightning.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForSequenceClassification

from bertlab.cli import main
from bertlab.config.settings import LoggerSettings
from bertlab.errors import Interrupted, RunError
from bertlab.runs.folder import RunFolder
from bertlab.training import wandb_logger
from bertlab.training.callbacks import Snapshots
from bertlab.training.loggers import Loggers
from tests.contract.test_contract import signal_in_step
from tests.running import refusal, run
from tests.sweep.wandb_files import NO_PROBES, offline_runs
from tests.sweep.wandb_server import wandb_server

WANDB = ["logger=wandb", "log_every=1"]


@pytest.fixture(autouse=True)
def _own_wandb(monkeypatch, tmp_path):
    """W&B reads its variables once, and keeps them until it is torn down."""
    homes = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(tmp_path / "home"))
    for name, value in {**NO_PROBES, **homes, "NETRC": str(tmp_path / "netrc")}.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def server(monkeypatch):
    """Logged in to a stand-in, which is also the proxy, so that no request can leave this machine."""
    with wandb_server() as server:
        monkeypatch.delenv("WANDB_MODE")
        for name in ("WANDB_BASE_URL", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, server.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server


@pytest.fixture
def after_step_2(monkeypatch):
    def arrange(action):
        def hook(_callback, _trainer, learner, *_):
            if learner.progress.step == 2:
                action()

        monkeypatch.setattr(Snapshots, "on_train_batch_end", hook)

    return arrange


def raising(error):
    def action():
        raise error

    return action


def curve(folder, key="train/loss"):
    with folder.metrics_file.open(newline="") as file:
        return {int(row["step"]): float(row[key]) for row in csv.DictReader(file) if row[key]}


def losses(logged):
    return {row["step"]: row["train/loss"] for row in logged.history if "train/loss" in row}


def test_wandb_holds_the_flat_config_the_curve_and_the_summary(own_task):
    folder = run("train", "first", *own_task(), *WANDB, "logger.group=mine", "logger.texts=true")

    (logged,), results = offline_runs("first"), folder.read_results()
    assert (logged.name, logged.group, logged.job_type, logged.exit_code) == ("first", "mine", "train", 0)
    assert (logged.config["lr"], logged.config["data.max_length"]) == (1e-3, 40)
    assert losses(logged) == curve(folder)
    assert list(losses(logged)) == [1, 2, 3]
    expected = {
        **{key: results[key] for key in ("status", "steps", "objective", "peak_memory_mb")},
        **{f"dev/{name}": value for name, value in results["metrics"]["dev"].items()},
        **results["throughput"],
    }
    assert expected.items() <= logged.summary.items()
    classes, coverage, mistakes = (
        pd.read_json(file, orient="split")
        for name in ("classes", "coverage", "mistakes")
        for file in Path("first").glob(f"wandb/offline-run-*/files/media/table/dev/{name}_*")
    )
    assert list(classes["class"]) == list(results["classes"]["dev"])
    assert list(coverage["examples"]) == [row["examples"] for row in results["coverage"]["dev"]]
    assert list(mistakes["text"]) == [line["text"] for line in results["mistakes"]["dev"]] != []


def test_students_stand_beside_one_run_of_their_teacher_in_each_group(own_task):
    keys = [*own_task(), *WANDB, "logger.dir=all", "model.num_hidden_layers=1", "distill.alpha=1"]
    keys += ["logger.tags=[kd,2]", "logger.notes='One layer'"]
    students = [
        run("train", f"run{n}", *keys, f"logger.group={group}", "distill.beta=0").read_results()
        for n, group in enumerate("aab")
    ]
    logged = {one.name: one for one in offline_runs("all")}["run0"]
    figures = students[0]["distillation"]
    taught = RunFolder(Path(figures["teacher"]["name"]))
    own, teachers = (
        AutoModelForSequenceClassification.from_pretrained(model).num_parameters()
        for model in ("run0/model", taught.model)
    )
    expected = {key: figures[key] for key in ("retained", "speedup", "flop_speedup")}
    expected |= {"teacher_objective": taught.read_results()["objective"]}
    assert (expected | {"parameters": own, "teacher_parameters": teachers}).items() <= logged.summary.items()
    assert None not in (*logged.config.values(), *logged.summary.values())
    assert (logged.tags, logged.notes) == (["kd", "2"], "One layer")

    copies = [one for one in offline_runs("all") if one.job_type == "teacher"]
    assert sorted(one.group for one in copies) == ["a", "b"] and copies[0].id != copies[1].id
    assert losses(copies[0]) == curve(taught)
    assert (copies[0].summary["parameters"], copies[0].config["lr"]) == (teachers, 1e-3)
    assert copies[0].summary["dev/macro_f1"] == expected["teacher_objective"]


def test_a_teacher_that_is_in_the_group_already_is_not_copied(own_task):
    run("train", "teacher", *own_task(), *WANDB, "max_steps=1")
    run("train", "run", *own_task(), *WANDB, "max_steps=1", "distill.teacher=teacher")
    assert [one.job_type for one in offline_runs("run")] == ["train"]


def test_baselines_are_in_the_summary():
    loggers = Loggers.open(RunFolder(Path("run")), LoggerSettings(name="wandb"), {}, "train")
    loggers.close({"status": "finished", "baselines": {"tfidf": {"dev": {"accuracy": 0.7}}}})
    assert offline_runs("run")[0].summary["baselines/tfidf/dev/accuracy"] == 0.7


class Counter(Callback):
    """Logs the number of the update in each way that there is."""

    def on_train_batch_end(self, trainer, module, *_):
        step = trainer.global_step
        module.log("by/module", float(step))
        trainer.logger.log_metrics({"by/logger": torch.tensor(step)})
        trainer.logger.log_metrics({"by/step": step}, step=step)
        trainer.logger.experiment.summary["seen"] = step

    def on_train_epoch_end(self, trainer, module):
        module.log("by/epoch", float(trainer.global_step))

    def on_validation_epoch_end(self, trainer, module):
        module.log_dict({"by/validation": float(trainer.global_step)})


def test_a_callbacks_metrics_reach_every_logger_at_their_own_step(own_task):
    keys = ["logger=wandb", "log_every=2", "max_steps=6", "validate_every=3"]
    folder = run("train", "run", *own_task(), *keys, f"++callbacks.own._target_={__name__}.Counter")
    (logged,) = offline_runs("run")
    steps = {
        "module": [2, 4, 6],
        "logger": range(1, 7),
        "step": range(1, 7),
        "epoch": [3, 6],
        "validation": [3, 6],
    }
    for way, expected in steps.items():
        key = f"by/{way}"
        sent = [(row["step"], row[key]) for row in logged.history if key in row]
        assert sent == list(curve(folder, key).items()) == [(step, step) for step in expected]
    assert logged.summary["seen"] == 6


def files_with(content, folder="."):
    return [
        file for file in Path(folder).rglob("*") if file.is_file() and content.encode() in file.read_bytes()
    ]


def test_wandb_gets_no_text_unless_asked_and_the_name_of_the_model_that_ran(own_task, tiny_bert):
    results = run("train", "run", *own_task(), *WANDB).read_results()
    longest = max((line["text_pair"] for line in results["mistakes"]["dev"]), key=len)
    assert files_with(longest, "run") and not files_with(longest, "run/wandb")
    (logged,) = offline_runs("run")
    assert logged.config["model.name"] == str(tiny_bert)


class Tracker(CSVLogger):
    given = []

    def __init__(self, api_token, address):
        super().__init__("tracked")
        self.given.append((api_token, address))


class Notifier(Callback):
    def __init__(self, password):
        assert password == "sesame-3"


def test_secrets_reach_their_parts_and_no_file_and_a_resume_asks_for_them(own_task, monkeypatch, capsys):
    address = "https://me:sesame-2@127.0.0.1/runs"
    secrets = [
        "++logger.api_token=sesame-1",
        f"++logger.address='{address}'",
        "++callbacks.mail.password=sesame-3",
    ]
    parts = [f"++logger._target_={__name__}.Tracker", f"++callbacks.mail._target_={__name__}.Notifier"]
    for name, resuming in [
        ("one", ["resume=one", *parts]),
        ("two", [*own_task(), *parts, "out=two", "resume=auto"]),
    ]:
        with monkeypatch.context() as patch:
            signal_in_step(patch, 1)
            assert main(["train", *own_task(), *parts, *secrets, f"out={name}"]) == 143
        if name == "one":
            assert "Give it again, as logger." in refusal(capsys, "train", "resume=one", "trust_code=true")
        assert main(["train", *resuming, *secrets]) == 0
    assert set(Tracker.given) == {("sesame-1", address)}
    assert not files_with("sesame") and "sesame" not in capsys.readouterr().err


def test_wandb_is_not_sent_a_command_line_with_a_secret(own_task, monkeypatch):
    keys = [f"++callbacks.mail._target_={__name__}.Notifier", "++callbacks.mail.password=sesame-3"]
    monkeypatch.setattr(sys, "argv", ["train.py", *keys])
    monkeypatch.delenv("WANDB_X_DISABLE_META", raising=False)
    run("train", "run", *own_task(), *WANDB, *keys)
    assert offline_runs("run") and not files_with("sesame")


def test_a_failed_run_is_closed_and_the_next_is_its_own(own_task, after_step_2):
    after_step_2(raising(RunError("It broke.")))
    run("train", "failed", *own_task(), *WANDB, status=1)
    run("train", "next", *own_task(), *WANDB, "max_steps=1")

    (failed,), (following,) = offline_runs("failed"), offline_runs("next")
    assert (failed.exit_code, failed.summary["status"], list(losses(failed))) == (1, "failed", [1, 2])
    assert (following.exit_code, list(losses(following))) == (0, [1])
    assert failed.id != following.id


def test_a_resumed_run_continues_its_wandb_run(own_task, after_step_2):
    after_step_2(raising(Interrupted(signal.SIGTERM)))
    folder = run("train", "run", *own_task(), *WANDB, "checkpoints.every=2", status=128 + signal.SIGTERM)
    assert main(["train", "resume=run"]) == 0

    before, after = offline_runs("run")
    assert before.id == after.id
    assert (before.summary["status"], after.summary["status"]) == ("interrupted", "finished")
    assert (list(losses(before)), list(losses(after))) == ([1, 2], [3])
    assert losses(before) | losses(after) == curve(folder)


@pytest.mark.parametrize("keys_given", [False, True])
def test_wandbs_variables_give_way_only_to_keys(own_task, monkeypatch, keys_given):
    for name, value in {"PROJECT": "theirs", "NAME": "theirs", "DIR": "theirs", "RUN_ID": "abc123"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    keys = [f"logger.{key}=mine" for key in ("project", "run_name", "dir")] if keys_given else []
    run("train", "run", *own_task(), *WANDB, *keys)

    expected = "mine" if keys_given else "theirs"
    (logged,) = offline_runs(expected)
    assert (logged.project, logged.name, logged.id) == (expected, expected, "abc123")


def test_a_project_name_that_wandb_refuses_stops_the_run_at_once(own_task, capsys):
    assert "logger.entity" in refusal(capsys, "train", *own_task(), "logger.project=team/proj", "out=run")
    assert "1 to 64" in refusal(capsys, "train", *own_task(), f"logger.tags=[{'x' * 65}]", "out=run")
    assert not Path("run").exists()


def test_a_pruned_trial_is_no_failure_in_wandb():
    folder = RunFolder(Path("trial"))
    loggers = Loggers.open(folder, LoggerSettings(name="wandb"), {}, "train")
    folder.prune_request.touch()
    loggers.close({"status": "interrupted"})

    (logged,) = offline_runs("trial")
    assert (logged.summary["status"], logged.exit_code) == ("pruned", 0)


@pytest.mark.parametrize("mode", ["", "online"])
def test_without_a_login_wandb_is_offline(own_task, server, monkeypatch, mode):
    monkeypatch.delenv("WANDB_API_KEY")
    if mode:
        monkeypatch.setenv("WANDB_MODE", mode)
    run("train", "run", *own_task(), *WANDB)

    assert [logged.exit_code for logged in offline_runs("run")] == [0]
    assert server.requests == []


@pytest.mark.slow
@pytest.mark.parametrize("opted_out", [False, True])
def test_what_wandbs_own_commands_store_is_followed(server, monkeypatch, opted_out):
    monkeypatch.delenv("WANDB_API_KEY")
    Path("netrc").write_text(f"machine {server.url.removeprefix('http://')} login user password {'0' * 40}")
    if opted_out:
        Path("home").mkdir(exist_ok=True)
        Path("home/settings").write_text("[default]\nmode = offline\n")
    monkeypatch.setattr(wandb_logger, "_start_wandb", lambda mode, _: modes.append(mode))
    modes = []
    Loggers.open(RunFolder(Path("run")), LoggerSettings(name="wandb"), {}, "train")
    assert modes == ["offline" if opted_out else "online"]


@pytest.mark.slow
def test_an_outage_at_the_start_keeps_the_run_offline(own_task, server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    server.is_down = True
    folder = run("train", "run", *own_task(), *WANDB)

    assert "W&B failed to start online" in capsys.readouterr().err
    assert [losses(logged) for logged in offline_runs("run")] == [curve(folder)]


@pytest.mark.slow
def test_an_outage_during_training_does_not_end_it(own_task, server, after_step_2, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "900")
    monkeypatch.setenv("WANDB_FINISH_TIMEOUT", "1")
    after_step_2(lambda: setattr(server, "is_down", True))
    folder = run("train", "run", *own_task(), *WANDB)

    run_id = (folder.path / "wandb/run-id").read_bytes().strip()
    assert any(run_id in request for request in server.requests)
    assert "W&B failed to finish" in capsys.readouterr().err
    assert (folder.status(), list(curve(folder))) == ("finished", [1, 2, 3])


def test_an_error_in_wandb_is_told_once_and_training_goes_on(own_task, monkeypatch, capsys):
    monkeypatch.setattr(wandb.Run, "log", lambda *_: 1 / 0)
    folder = run("train", "run", *own_task(), *WANDB)

    assert capsys.readouterr().err.count("W&B failed to log") == 1
    assert (folder.status(), list(curve(folder))) == ("finished", [1, 2, 3])


@pytest.mark.parametrize(("given", "place"), [("null", "run/tensorboard"), ("boards", "boards/run")])
def test_tensorboard_holds_the_curves(own_task, given, place):
    folder = run("train", "run", *own_task(), "logger=tensorboard", f"logger.dir={given}", "log_every=1")

    events = EventAccumulator(place).Reload()
    for key in ("train/loss", "dev/accuracy"):
        assert {one.step: one.value for one in events.Scalars(key)} == pytest.approx(curve(folder, key))


def test_tensorboard_without_its_package_says_what_to_install(own_task, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refusal(capsys, "train", *own_task(), "logger=tensorboard")
