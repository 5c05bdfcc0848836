"""Probes, against a run without them and against fine-tuning a snapshot by hand."""

import csv
import signal
import time
from pathlib import Path

import pytest
import yaml

from bertlab.cli import main
from bertlab.training.module import Learner
from tests.running import assert_same_weights, checkpoint, refusal, run


@pytest.fixture
def fine_tuning(own_task):
    data = [one for one in own_task("regress") if one.startswith("data.")]
    return [*data, "max_steps=2", "batch_size=5", "lr=1e-3"]


@pytest.fixture
def probes(fine_tuning):
    return ["probes=[regress]", *(f"probing.{key}" for key in fine_tuning)]


def scores(folder):
    return {one["step"]: one["score"] for one in folder.read_results()["probes"]["regress"]["scores"]}


def test_probes_score_each_snapshot_and_change_nothing_even_when_interrupted(
    own_task, probes, fine_tuning, monkeypatch
):
    def signalled(learner, *arguments):
        step(learner, *arguments)
        if learner.settings.model.pretrained.endswith("step-2"):
            signal.raise_signal(signal.SIGTERM)

    step, arguments = Learner.training_step, [*own_task("mlm"), "checkpoints.snapshot_every=2"]
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "training_step", signalled)
        probed = run("pretrain", "probed", *arguments, *probes, status=128 + signal.SIGTERM)
    first = probed.probe("regress", 0).results_file.stat().st_mtime_ns
    assert main(["pretrain", "resume=probed"]) == 0
    assert probed.probe("regress", 0).results_file.stat().st_mtime_ns == first
    assert_same_weights(probed, run("pretrain", "plain", *arguments))

    assert list(scores(probed)) == [0, 2, 3]
    start = f"model.pretrained={probed.snapshot(2)}"
    by_hand = run("train", "by hand", "task=regress", start, *fine_tuning, "select=last").read_results()
    assert scores(probed)[2] == by_hand["objective"] != scores(probed)[0]
    column = f"probe/regress/{by_hand['objective_metric']['name']}"
    with probed.metrics_file.open() as file:
        logged = {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row[column]}
    assert logged == scores(probed)
    assert not list(probed.path.glob("probes/**/*.safetensors"))


def test_probes_neither_count_against_a_time_budget_nor_end_the_run_by_diverging(
    own_task, probes, monkeypatch
):
    def slow_and_diverging(learner, *arguments):
        if learner.settings.task["name"] == "regress":
            lost.append(3600)
            learner.network.model.get_input_embeddings().weight.data.fill_(float("nan"))
        step(learner, *arguments)

    step, clock, lost = Learner.training_step, time.perf_counter, []
    monkeypatch.setattr(Learner, "training_step", slow_and_diverging)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    folder = run("pretrain", "run", *own_task("mlm"), *probes, "time_budget=1h", "max_steps=4")
    assert checkpoint(folder)["progress"]["step"] == 4
    assert [warning.split(" failed")[0][-6:] for warning in folder.read_results()["warnings"]] == [
        f"step {step}" for step in (0, 3, 4)
    ]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["probes=[sst3]"], "sst2"),
        (["probes=[sst2]", "probing.learning_rate=1"], "In the probe sst2"),
        (["probing.lr=1"], "applies to probes"),
        (["probes=[classify]", "probing.data.train=nowhere.csv"], "nowhere.csv"),
    ],
)
def test_a_probe_that_cannot_run_is_refused_before_the_first_update(own_task, capsys, overrides, reason):
    assert reason in refusal(capsys, "pretrain", *own_task("mlm"), "logger=csv", "out=run", *overrides)
    assert not Path("run/checkpoints").exists()


def test_an_experiment_can_name_probes_of_own_tasks_and_a_mix(save, capsys):
    save("mine/task/stars.yaml", "# @package _global_\ndefaults: [family/regression]\ntask: {name: stars}\n")
    save("mine/experiment/mine.yaml", "# @package _global_\nprobes: [stars]\ndata: {mix: {'a,b': 2}}\n")
    assert main(["pretrain", "--config-dir", "mine", "experiment=mine", "--cfg", "job"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["probes"], config["data"]["mix"]) == (["stars"], {"a,b": 2})
