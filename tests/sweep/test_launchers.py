import signal
from pathlib import Path

import pytest

# Its import closes all logging handlers, and under capsys TensorBoard's would close pytest's own stream.
import submitit  # noqa: F401

from tests.running import finish, wait_for
from tests.sweep.stand_in import REFUSED, WAITS
from tests.sweep.sweeping import TIMEOUT, statuses

pytestmark = pytest.mark.slow


def test_joblib_runs_jobs_side_by_side_and_a_signal_reaches_them_all(sweeps):
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    process = sweeps.start(*launcher, "lr=0.25,0.5", f"seed={WAITS}", until="0_lr=0.25")
    wait_for(Path("sweep/1_lr=0.5/metrics.csv"), process, TIMEOUT)
    process.terminate()

    assert finish(process, TIMEOUT)[0] == 128 + signal.SIGTERM
    assert statuses() == ["interrupted", "interrupted"]


def test_submitit_runs_a_grid_and_reports_its_failures(sweeps):
    output = sweeps.run("hydra/launcher=submitit_local", f"seed={REFUSED},1", status=1)

    assert statuses() == ["failed", "finished"]
    assert f"[0_seed={REFUSED}] There is no such data." in output
    assert len(list(Path("sweep/.submitit").glob("*/*_result.pkl"))) == 2
