"""Sweeps that are written in YAML, and the folders that Hydra's keys give them."""

import json
from pathlib import Path

import pytest

from bertlab.cli import main
from tests.running import refusal, write_configs
from tests.sweep.sweeping import starts

GRID = """
study: rates
hydra.mode: MULTIRUN
hydra.sweeper.params: {lr: '0.25,0.5', seed: '1,2'}
hydra.sweep: {dir: 'sweeps/${study}', subdir: '${task.name}/lr-${lr}_${hydra.job.num}'}
"""
SEARCH = """
defaults: [override /hydra/launcher: joblib]
search: {trials: 1, workers: 2}
hydra.launcher.n_jobs: ${devices}
hydra.sweeper.params: {lr: 'interval(0.1,0.9)'}
"""


@pytest.fixture(autouse=True)
def _own_configs(sweeps):
    write_configs({"experiment/grid": GRID, "experiment/search": SEARCH})


@pytest.mark.slow
def test_a_config_sweeps_without_a_flag_into_the_folders_that_it_names(capsys):
    command = ["train", "-cd", "mine", "+experiment=grid", "task=mrpc", "seed=3"]
    assert main(command) == 0
    assert "2 of 2 jobs finished" in capsys.readouterr().out
    assert main([*command, "lr=0.5,0.75"]) == 0

    names = ["lr-0.25_0", "lr-0.5_1", "lr-0.75_2"]
    assert (
        starts()
        == sorted(file.parent.name for file in Path().glob("sweeps/rates/mrpc/*/results.json"))
        == names
    )
    (ranking,) = json.loads(Path("sweeps/rates/comparison.json").read_text())["rankings"]
    assert len(ranking["rows"]) == 3


@pytest.mark.slow
def test_a_config_brings_a_search_and_its_launcher(sweeps):
    assert "Trials: 1 finished" in sweeps.run("-cd", "mine", "experiment=search")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("experiment=grid hydra.sweep.subdir=${lr}", "would share 0.25"),
        ("experiment=grid hydra.sweep.subdir=../${hydra.job.num}", "within the sweep's"),
        ("experiment=grid hydra.sweep.dir=${seed}", "seed varies"),
        ("-m experiment=grid,search", "a sweep itself"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(capsys, arguments, message):
    assert message in refusal(capsys, "train", "-cd", "mine", *arguments.split())
    assert [path.name for path in Path().iterdir()] == ["mine"]


def test_params_without_a_mode_do_not_run_once_in_silence(capsys):
    assert "add -m" in refusal(capsys, "train", "-cd", "mine", "experiment=search", "lr=-1")
