import os
import shutil
import subprocess
import time

import pytest

from bertlab.sweep.credentials import STORAGE_VARIABLE
from tests.running import free_port
from tests.sweep.sweeping import PASSWORD, TIMEOUT, Sweeps
from tests.sweep.wandb_files import NO_PROBES


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    """A sweep sets these two for its workers; naming them here restores them after the test."""
    for name, value in {STORAGE_VARIABLE: "", "PYTHONPATH": "", **NO_PROBES}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def sweeps(monkeypatch, capsys):
    with Sweeps(monkeypatch, capsys) as sweeps:
        yield sweeps


@pytest.fixture
def redis_url(tmp_path_factory):
    if not (program := shutil.which("redis-server")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs redis-server on PATH")
    port, folder = free_port(), tmp_path_factory.mktemp("redis")
    options = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", PASSWORD, "--save", ""]
    with subprocess.Popen([program, *options, "--logfile", "log"], cwd=folder) as server:
        try:
            log, deadline = folder / "log", time.monotonic() + TIMEOUT
            while not (log.exists() and "Ready to accept connections" in log.read_text()):
                assert server.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.02)
            yield f"redis://default:{PASSWORD}@127.0.0.1:{port}/0"
        finally:
            server.terminate()
