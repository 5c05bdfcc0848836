"""Sweeps of the real commands. Each job pays for importing PyTorch, so there are few."""

from pathlib import Path

import pytest

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from tests.running import ROOT, finish, run, start
from tests.sweep.sweeping import TIMEOUT, jobs, load_study
from tests.sweep.wandb_files import offline_runs

pytestmark = pytest.mark.slow


def teachers():
    return [RunFolder(file.parent) for file in Path("outputs/teachers").glob("*/config.yaml")]


def test_a_grid_on_two_devices_shares_one_teacher_and_one_wandb_group(own_task):
    arguments = ["-m", "distill.alpha=0.5,1.1", *own_task(), "devices=2", "accelerator=cpu"]
    status, output = finish(start(ROOT / "train.py", *arguments), TIMEOUT)

    assert status == 0, output
    (sweep,) = Path("outputs").glob("*_sweep*")  # A second process of a job starts no sweep of its own.
    (teacher,) = teachers()
    logged = [one for one in offline_runs(sweep) if one.job_type != "teacher"]
    assert [one.group for one in offline_runs(sweep) if one.job_type == "teacher"] == [sweep.name]
    assert [one.name for one in logged] == ["distill.alpha=0.5", "distill.alpha=1.1"]
    assert len({one.id for one in logged}) == 2
    assert logged[0].summary.keys() == logged[1].summary.keys()
    for alpha, job, one in zip([0.5, 1.1], jobs(sweep).values(), logged, strict=True):
        results = job.read_results()
        assert (results["environment"]["processes"], results["examples"]["dev"]) == (2, 7)
        assert Path(results["distillation"]["teacher"]["name"]).samefile(teacher.path)
        assert (one.group, one.config["distill.alpha"], one.exit_code) == (sweep.name, alpha, 0)
        assert not any(isinstance(value, dict) for value in one.config.values())
        assert one.summary["objective"] == results["objective"]
        assert one.summary["dev/loss"] == results["metrics"]["dev"]["loss"]
    assert "Score against speed" in (sweep / "report.html").read_text()


def test_a_search_is_scored_on_examples_that_its_teacher_never_saw(own_task, sweeps):
    sweeps.run(*own_task(), "search=distill", "search.trials=1", "logger=csv")
    assert main(["train", "--config-path=sweep/trial_000", "out=trial"]) == 0  # The stand-in only pretended.

    student, (teacher,) = RunFolder(Path("trial")).read_results(), map(RunFolder.read_results, teachers())
    assert student["objective_metric"]["split"] == teacher["objective_metric"]["split"] == "holdout"
    assert student["environment"]["data"]["holdout"] == teacher["environment"]["data"]["holdout"]
    assert teacher["examples"]["train"] + teacher["examples"]["holdout"] == 11


def test_pretraining_is_searched_for_the_lowest_loss_on_its_dev_shards(own_task, capsys):
    fixed = [one for one in own_task("mlm") if not one.startswith("lr=")]
    search = ["lr=interval(1e-4,1e-3)", "search.trials=1", "logger=csv", "out=sweep"]
    assert main(["pretrain", "-m", *fixed, *search]) == 0

    assert "Best: trial_000, with dev/mlm_loss" in capsys.readouterr().out
    assert load_study().direction.name == "MINIMIZE"


def test_an_evaluation_runs_in_a_grid_but_not_in_a_search(own_task, capsys):
    run("train", "trained", *own_task())
    assert main(["eval", "-m", "checkpoint=trained", "split=choice(train)", "logger=csv", "out=sweep"]) == 0

    results = jobs()["0_split=train"].read_results()
    assert (results["command"], results["examples"]) == ("eval", {"train": 11})
    assert main(["eval", "-m", "checkpoint=trained", "batch_size=interval(1,8)"]) == 2
    assert "trains nothing" in capsys.readouterr().err
