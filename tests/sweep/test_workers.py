"""Several workers on one study."""

import signal
from pathlib import Path

import optuna
import pytest
from optuna.exceptions import StorageInternalError

from bertlab.sweep import study, worker
from bertlab.sweep.settings import STORAGE_VARIABLE, without_credentials
from tests.running import finish, free_port
from tests.sweep.stand_in import WAITS
from tests.sweep.sweeping import PASSWORD, TIMEOUT, jobs, release, starts, statuses, wait_for_end

pytestmark = pytest.mark.slow

SEARCH = ["lr=interval(0.0,1.0)", f"seed={WAITS}"]


@pytest.fixture(params=["file", "redis"])
def folders(request, monkeypatch):
    """Of two workers. Those that share a server stand for two machines with a disk each."""
    if request.param == "file":
        return "sweep", "sweep"
    monkeypatch.setenv(STORAGE_VARIABLE, request.getfixturevalue("redis_url"))
    return "here", "there"


def test_two_workers_share_one_budget(sweeps, folders):
    search = [*SEARCH, "search.trials=4", f"search.grace={TIMEOUT}"]
    first = sweeps.start(*search, out=folders[0], until="trial_000")
    second = sweeps.start(*search, out=folders[1], until="trial_001")
    release()

    for status, output in (finish(first, TIMEOUT), finish(second, TIMEOUT)):
        assert status == 0, output
        assert "Trials: 4 finished, 0 pruned, 0 failed." in output
    assert len(starts()) == len(set(starts())) == 4
    configs = [job.read_config() for job in (jobs(folders[0]) | jobs(folders[1])).values()]
    assert len({config["lr"] for config in configs}) == 4
    assert len({config["logger"]["group"] for config in configs}) == 1


def test_the_trial_of_a_killed_worker_is_finished_by_another(sweeps, folders):
    search = [*SEARCH, "search.trials=2", "search.grace=1"]
    killed = sweeps.start(*search, out=folders[0], until="trial_000")
    killed.kill()
    finish(killed, TIMEOUT)
    orphan = jobs(folders[0])["trial_000"]
    wait_for_end("trial_000", out=folders[0])
    release()

    assert "Trials: 2 finished, 0 pruned, 0 failed." in sweeps.run(*search, out=folders[1])
    assert statuses(folders[1]) == ["finished", "finished"]
    assert jobs(folders[1])["trial_000"].read_config()["lr"] == orphan.read_config()["lr"]
    assert sorted(starts()) == ["trial_000", "trial_000", "trial_001"]
    assert any(starts("resumed")) == (folders[0] == folders[1])


def test_an_interruption_does_not_change_what_a_search_tries(sweeps):
    search = [*SEARCH, "search.trials=2", "search.random_trials=1"]
    process = sweeps.start(*search, until="trial_000")
    process.send_signal(signal.SIGINT)
    assert finish(process, TIMEOUT)[0] == 128 + signal.SIGINT
    release()

    for out in ("sweep", "unbroken"):
        sweeps.run(*search, "search.prune=false", out=out)
    broken, unbroken = (
        [job.read_config()["lr"] for job in jobs(out).values()] for out in ("sweep", "unbroken")
    )
    assert broken == unbroken


@pytest.mark.parametrize("saving", [True, False])
def test_a_search_outlasts_a_restart_of_redis_that_keeps_its_data(sweeps, redis_server, saving):
    search = [*SEARCH, "search.trials=1", "search.grace=1", f"search.storage={redis_server.url}"]
    process = sweeps.start(*search, until="trial_000")
    redis_server.stop(saving=saving)
    assert any("does not answer" in line for line in process.stdout)
    redis_server.start()
    release()

    status, output = finish(process, TIMEOUT)
    assert (status == 0, "has lost the study" not in output) == (saving, saving), output
    assert starts() == ["trial_000"]
    assert "Traceback" not in output


def test_a_trial_outlasts_a_heartbeat_that_an_sql_server_misses(sweeps, monkeypatch):
    def beat(_trial):
        monkeypatch.setattr(worker, "beat", study.beat)
        raise StorageInternalError

    monkeypatch.setattr(worker, "beat", beat)
    assert "1 finished" in sweeps.run("lr=interval(0.0,1.0)", "search.trials=1")


def test_an_sql_url_holds_the_study(sweeps):
    search = ["lr=interval(0.0,1.0)", "search.trials=1", "search.storage=sqlite:///study.db"]
    sweeps.run(*search, "search.name=shared", out="here")

    assert "Best: trial_000" in sweeps.run(*search, "search.name=shared", out="there")
    assert starts() == ["trial_000"]
    assert "Choose another search.name" in sweeps.run(*search, "search.name=shared", "seed=7", status=2)


def test_a_new_machine_joins_a_study_from_before_the_default_precision_was_auto(sweeps):
    search = ["lr=interval(0.0,1.0)", "search.storage=sqlite:///study.db"]
    earlier_defaults = ["precision=32", "select=best", "data.overlap=allow"]
    sweeps.run(*search, *earlier_defaults, "search.trials=1", out="here")
    optuna.load_study(study_name=None, storage="sqlite:///study.db").set_user_attr("format", 1)

    output = sweeps.run(*search, "search.trials=2", out="there")
    assert starts() == ["trial_000", "trial_001"]
    assert jobs("there")["trial_001"].read_config()["precision"] == "32"
    assert "precision=32" in output.partition("Repeat it with:")[2]


def test_a_password_reaches_no_file_message_or_job(sweeps, redis_url):
    search = [*SEARCH, "search.trials=1", f"search.storage={redis_url}", "hydra/launcher=submitit_local"]
    process = sweeps.start(*search, until="trial_000")
    process.terminate()
    status, interrupted = finish(process, TIMEOUT)
    release()
    finished = sweeps.run(*search)

    assert status == 128 + signal.SIGTERM
    assert f"the storage URL in ${STORAGE_VARIABLE}" in interrupted
    assert without_credentials(redis_url) in finished
    assert PASSWORD not in interrupted + finished
    assert starts("storage_urls") == [[], []]  # W&B runs in the job, and cannot record what that never has.
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert {".pkl", ".yaml", ".json", ".log", ".html"} <= {path.suffix for path in files}
    assert [path for path in files if PASSWORD.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    "url",
    [
        "redis://:{password}@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}?password={password}",
        "postgresql+psycopg://me:{password}@127.0.0.1:{port}/study",
        "nosuch://me:{password}@127.0.0.1:{port}",
        "me:{password}@127.0.0.1",
    ],
)
def test_a_storage_that_cannot_be_opened_is_named_without_its_password(sweeps, url):
    storage = url.format(password=PASSWORD, port=free_port())
    output = sweeps.run(*SEARCH, f"search.storage={storage}", status=2)

    assert "Cannot open" in output or "is not a URL" in output
    assert PASSWORD not in output
    assert not [path for path in Path().rglob("*.json") if PASSWORD in path.read_text()]
