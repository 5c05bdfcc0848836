import os
import shutil
import subprocess
import time

import pytest

from bertlab.sweep.settings import STORAGE_VARIABLE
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


class RedisServer:
    def __init__(self, program, folder):
        self._program, self._folder, self._port = program, folder, free_port()
        self.url = f"redis://default:{PASSWORD}@127.0.0.1:{self._port}/0"

    def start(self):
        log, deadline = self._folder / "log", time.monotonic() + TIMEOUT
        log.write_text("")
        options = ["--bind", "127.0.0.1", "--port", str(self._port), "--requirepass", PASSWORD]
        self._process = subprocess.Popen([self._program, *options, "--logfile", "log"], cwd=self._folder)
        while "Ready to accept connections" not in log.read_text():
            assert self._process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def stop(self, *, saving):
        self._process.terminate() if saving else self._process.kill()
        self._process.wait()


@pytest.fixture
def redis_server(tmp_path_factory):
    if not (program := shutil.which("redis-server")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs redis-server on PATH")
    server = RedisServer(program, tmp_path_factory.mktemp("redis"))
    try:
        server.start()
        yield server
    finally:
        server.stop(saving=False)


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url
