import os
from pathlib import Path

import pytest

# The data root is for the tests that ask for it; no other test may find a task's files by accident.
REAL_DATA = os.environ.pop("BERTLAB_DATA", None)
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture(scope="session")
def real_data():
    if REAL_DATA is None:
        if os.environ.get("BERTLAB_REQUIRE_DATA"):
            pytest.fail("BERTLAB_DATA must point at the public data sets")
        pytest.skip("set BERTLAB_DATA to the public data sets")
    return Path(REAL_DATA).resolve()
