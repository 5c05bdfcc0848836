"""Ways to run bertlab from a test, and to read what it wrote."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
import yaml

from bertlab.cli import main
from bertlab.config.schema import put
from bertlab.runs.folder import RunFolder

ROOT = Path(__file__).parent.parent


def run(command, out, *overrides, status=0):
    """In this process, which spares ten seconds of imports."""
    assert main([command, "logger=csv", "accelerator=cpu", *map(str, overrides), f"out={out}"]) == status
    return RunFolder(Path(out))


def refusal(capsys, *arguments):
    """The message with which a command ends as a user's mistake."""
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 2
    message = capsys.readouterr().err
    assert "Traceback" not in message
    return message


def start(*arguments, env=(), **options):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **dict(env)}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options,
    )  # fmt: skip


def finish(process, timeout=300):
    """The exit status and the output, once the process and all that share its output have ended."""
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return process.returncode, output


def wait_for(path, process, timeout=300):
    deadline = time.monotonic() + timeout
    while not path.exists():
        assert process.poll() is None, finish(process)[1]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def checkpoint(folder):
    return torch.load(folder.last_checkpoint, weights_only=True)


def assert_same_weights(first, second):
    torch.testing.assert_close(
        checkpoint(first)["state_dict"], checkpoint(second)["state_dict"], rtol=0, atol=0
    )
    saved = [next(folder.model.glob("*.safetensors")).read_bytes() for folder in (first, second)]
    assert saved[0] == saved[1]


def write_configs(configs):
    """Overlays in the folder `mine`. A line's key may be dotted, as on the command line."""
    for name, text in configs.items():
        content = {}
        for key, value in yaml.safe_load(text).items():
            put(content, key, value)
        (file := Path(f"mine/{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("# @package _global_\n" + yaml.safe_dump(content, sort_keys=False))
