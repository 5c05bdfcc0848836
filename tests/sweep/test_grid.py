import json
import shlex
import signal
from pathlib import Path

import pytest

from bertlab.cli import main
from tests.running import finish
from tests.sweep.stand_in import CRASHES, KILLED, REFUSED, WAITS
from tests.sweep.sweeping import TIMEOUT, jobs, release, starts, statuses, wait_for_end


@pytest.mark.slow
def test_every_combination_has_its_own_folder_and_process_and_the_sweep_a_report(sweeps):
    output = sweeps.run("lr=0.25,0.5", "seed=1,2")

    configs = {name: job.read_config() for name, job in jobs().items()}
    assert {name: (config["lr"], config["seed"]) for name, config in configs.items()} == {
        "0_lr=0.25_seed=1": (0.25, 1),
        "1_lr=0.25_seed=2": (0.25, 2),
        "2_lr=0.5_seed=1": (0.5, 1),
        "3_lr=0.5_seed=2": (0.5, 2),
    }
    assert len(set(starts("pid"))) == 4
    assert "Best: lr=0.5 (2 seeds), with dev/accuracy 100.00 ± 0.00." in output
    assert "4 of 4 jobs finished." in output
    assert "4 runs compared" in Path("sweep/report.html").read_text()


@pytest.mark.slow
def test_a_repeat_runs_only_new_settings_unless_it_overwrites(sweeps):
    sweeps.run("lr=0.5")
    assert "1 already finished" in sweeps.run("lr=0.25,0.5")
    assert starts() == ["0", "1_lr=0.25"]

    assert "1 job with other settings" in sweeps.run("lr=0.5", "overwrite=true")
    assert starts() == ["0", "1_lr=0.25", "0"]
    assert statuses() == ["finished", "finished"]


@pytest.mark.slow
def test_a_job_from_before_a_key_existed_is_the_job_with_that_keys_old_value(sweeps):
    sweeps.run("lr=0.5")
    state = json.loads((file := Path("sweep/sweep.json")).read_text())
    del state["jobs"]["0"]["schedule.from_start"]
    file.write_text(json.dumps(state))

    sweeps.run("lr=0.5", "schedule.from_start=true,false")
    assert starts() == ["0", "1_schedule.from_start=True"]
    file.write_text(json.dumps(state | {"format": 99}))
    assert "format 99" in sweeps.run("lr=0.5", status=2)


@pytest.mark.slow
def test_failed_jobs_are_recorded_and_the_rest_go_on(sweeps):
    output = sweeps.run(f"seed={REFUSED},{KILLED},{CRASHES},1", status=1)

    assert statuses() == ["failed", "failed", "failed", "finished"]
    assert [job.read_results().get("error") for job in jobs().values()] == [
        "There is no such data.\nGive another file.",
        "Killed by SIGKILL, which often means that the machine ran out of memory.",
        "ZeroDivisionError: a bug",
        None,
    ]
    assert "1 of 4 jobs finished." in output
    assert "Traceback" in Path(f"sweep/logs/2_seed={CRASHES}.log").read_text()
    (ranking,) = json.loads(Path("sweep/comparison.json").read_text())["rankings"]
    assert sum(len(row["runs"]) for row in ranking["rows"] if row["status"] == "failed") == 3


@pytest.mark.slow
def test_a_mistake_in_every_job_is_a_mistake_of_the_sweep_and_a_repeat_tries_again(sweeps):
    for _ in range(2):
        assert "There is no such data." in sweeps.run(f"seed={REFUSED}", status=2)
    assert starts() == ["0", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_sweep_skips_finished_jobs_and_resumes_the_unfinished(sweeps, number):
    grid, waiting = f"seed=1,{WAITS},2", f"1_seed={WAITS}"
    process = sweeps.start(grid, until=waiting)
    process.send_signal(number)
    status, output = finish(process, TIMEOUT)
    wait_for_end(waiting)
    assert statuses() == ["finished", "interrupted"]
    release()

    if number == signal.SIGINT:
        assert status == 128 + number
        assert main(shlex.split(output.splitlines()[-1])[1:]) == 0
    else:
        sweeps.run(grid)
    assert starts() == ["0_seed=1", waiting, waiting, "2_seed=2"]
    assert starts("resumed") == [False, False, True, False]
    assert statuses() == ["finished"] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lr=0.1,-1", "lr"),
        ("lrr=1,2", "Did you mean lr"),
        ("lr=0.1,1e-1", "the same settings"),
        ("lr=0.1 lr=0.2", "given twice"),
        ("seed=range(3,3)", "no job"),
        ("seed=1,2 resume=run", "out=ITS_FOLDER"),
        ("seed=1,2 overwrite=true,false", "takes one value"),
        ("seed=1,2 hydra.job.chdir=true", "relative paths"),
        ("seed=1,2 hydra/launcher=jobib", "Did you mean joblib"),
        ("seed=1,2 hydra/launcher=submitit_local hydra.launcher.tasks_per_node=2", "devices=N"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(sweeps, arguments, message):
    assert message in sweeps.run(*arguments.split(), status=2)
    assert not list(Path().iterdir())


def test_places_where_a_sweep_cannot_run(sweeps, monkeypatch):
    assert "cannot sweep" in sweeps.run("runs=a,b", command="compare", status=2)
    Path("config.yaml").write_text("lr: 1")
    assert "holds a single run" in sweeps.run("seed=1,2", out=".", status=2)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    assert "Start -m once" in sweeps.run("seed=1,2", status=2)


@pytest.mark.slow
def test_a_sweep_follows_wandbs_variables_and_keeps_its_finished_jobs(sweeps, monkeypatch):
    sweeps.run("seed=1", "resume=auto")
    for name, value in {"PROJECT": "theirs", "NAME": "try", "RUN_GROUP": "all", "RUN_ID": "one"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert "an id of its own" in sweeps.run("seed=1,2", "resume=auto")

    assert len(starts()) == 2
    logger = list(jobs().values())[-1].read_config()["logger"]
    assert (logger["project"], logger["run_name"], logger["group"]) == ("theirs", "try seed=2", "all")
