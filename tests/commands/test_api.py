"""bertlab.train and bertlab.evaluate."""

import logging
import signal
from pathlib import Path

import datasets
import hydra
import pandas as pd
import pytest
import torch
import wandb
from omegaconf import OmegaConf

import bertlab
from bertlab.runs.folder import RunFolder
from tests.contract.test_contract import signal_in_step
from tests.running import ROOT, assert_same_weights, run
from tests.test_docs import blocks
from tests.tiny import examples, read_lines

ROWS, OTHERS = examples("classify", 11), examples("classify", 7, seed=1)


@pytest.fixture
def keys(tiny_bert):
    return {
        "task": "classify",
        "model": {"pretrained": tiny_bert},
        "batch_size": 5,
        "epochs": 1,
        "lr": 1e-3,
        "fit_head": False,
    }


def with_named_classes(rows):
    return datasets.Dataset.from_list(rows).class_encode_column("label")


@pytest.mark.slow
@pytest.mark.parametrize("table", [list, pd.DataFrame, with_named_classes])
def test_any_table_gives_the_commands_weights(own_task, keys, table):
    data = {"train": table(ROWS), "dev": table(OTHERS), "max_length": 40}
    trained, typed = bertlab.train("logger=csv", data=data, **keys), run("train", "typed", *own_task())
    assert_same_weights(RunFolder(trained.path), typed)
    assert trained.metrics == typed.read_results()["metrics"]

    expected = [line["prediction"] for line in read_lines(typed.predictions_file("dev"))]
    assert [one["prediction"] for one in trained.load().predict(OTHERS)] == expected
    scored = bertlab.evaluate(checkpoint=trained, data={"test": table(OTHERS), "workers": 1}, logger="csv")
    assert scored.metrics["test"] == pytest.approx(trained.metrics["dev"])
    assert scored.load().predict(OTHERS[0])[0]["prediction"] == expected[0]


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in ("", "bertlab", "pytorch_lightning.utilities.rank_zero")]
    return (
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        [(one.level, one.propagate, list(one.handlers)) for one in loggers],
        (
            torch.backends.cudnn.benchmark,
            torch.backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
        ),
        torch.get_deterministic_debug_mode(),
        torch.get_rng_state().tolist(),
        wandb.run,
    )


def test_calls_leave_the_process_and_its_wandb_run_alone(keys):
    with wandb.init(mode="offline", dir=Path.cwd()) as own:
        before = state_of_the_process()
        for seed in (1, 2):
            trained = bertlab.train(data={"train": ROWS}, seed=seed, trainer={"benchmark": True}, **keys)
        with pytest.raises(bertlab.UserError, match=r"missing\.csv"):
            bertlab.train(data={"train": "missing.csv"}, **keys)
        assert state_of_the_process() == before
        own.log({"still": 1})
    assert "Training" in (trained.path / "run.log").read_text()
    wandb.teardown()


def test_a_hydra_application_passes_its_own_config_and_keeps_its_hydra(keys):
    Path("app.yaml").write_text("optim: {betas: [0.8, 0.9]}\ntask: {name: classify, aliases: {'yes': [aye]}}")
    with hydra.initialize_config_dir(str(Path.cwd()), version_base="1.2"):
        trained = bertlab.train(data={"train": ROWS}, logger=False, **keys | dict(hydra.compose("app")))
        assert hydra.compose("app") == OmegaConf.load("app.yaml")
        assert str(hydra.version.getbase()) == "1.2"
    assert RunFolder(trained.path).read_config()["optim"]["betas"] == [0.8, 0.9]


def test_a_keywords_value_arrives_as_it_is_and_an_override_can_refer_to_it(keys):
    aliases = {"very good (5)": ["yes"], "2.5": ["maybe"], "no": ["nay"]}
    keys["task"] = {"name": "classify", "labels": list(aliases), "aliases": aliases}
    keys["task"]["class_weights"] = {"very good (5)": 2}
    rows = [{"${lr}": row["text"], "label": row["label"]} for row in ROWS]
    data = {"train": rows, "text": "${lr}"}
    trained = bertlab.train("max_steps=${batch_size}", data=data, logger=None, **keys)
    config = RunFolder(trained.path).read_config()
    assert (config["task"]["aliases"], config["task"]["class_weights"]) == (aliases, {"very good (5)": 2})
    assert (config["data"]["text"], config["max_steps"]) == ("${lr}", 5)


def test_config_dir_brings_the_users_own_groups(keys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/ordinal")
    rows = [{"text": "a cat", "label": 1 + number % 5} for number in range(10)]
    keys |= {"task": "ratings", "data": {"train": rows, "dev": rows}, "logger": "csv"}
    assert "within_one" in bertlab.train(config_dir=ROOT / "examples/ordinal/conf", **keys).metrics["dev"]


def test_ctrl_c_saves_the_run(own_task, monkeypatch):
    with monkeypatch.context() as patch:
        signal_in_step(patch, 2, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            bertlab.train(*own_task(), logger="csv", out="run")
    assert_same_weights(RunFolder(bertlab.train(resume="run").path), run("train", "whole", *own_task()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": object()}}, "list of dicts"),
        ({"data": {"train": pd.DataFrame([[1, 2]], columns=["a", "a"])}}, "several columns"),
        ({"optim": {"_target_": torch.optim.SGD}}, "_target_ cannot be"),
        ({"optim": lambda groups: None}, "should make a torch.optim.Optimizer"),
        ({"lr": object()}, "lr cannot be"),
        ({"batch_size": True}, "not a switch"),
        ({"epoch": 2}, "Did you mean epochs"),
        ({"devices": 2}, "torchrun"),
    ],
)
def test_mistakes_are_named(keys, changes, message):
    with pytest.raises(bertlab.UserError, match=message):
        bertlab.train(**{"data": {"train": ROWS}} | keys | changes)


@pytest.mark.slow
def test_the_manuals_example_runs():
    *lines, last = blocks("docs/python.md", "python")[0].splitlines()
    exec("\n".join(lines), names := {})
    assert eval(last, names).keys() == {"macro_f1", "accuracy", "loss"}
