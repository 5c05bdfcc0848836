"""Follows the Dockerfile in a fresh virtual environment, and uses a released export from there.

It needs no container engine, and nothing but Python.
"""

import json
import math
import os
import re
import shutil
import subprocess
import tarfile
import time
import venv
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parents[1]
MOST_MEGABYTES = 400


def build(source: Path, environment: dict[str, str]) -> list[str]:
    """Returns the command that the image would start."""
    command = []
    for instruction, rest in re.findall(r"^([A-Z]+) (.*)", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        if instruction == "COPY":
            *names, target = rest.split()
            for name in names:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / target)
        elif instruction == "RUN":
            subprocess.run(rest, shell=True, check=True, cwd=source, env=environment | {"PIP_QUIET": "1"})
        elif instruction in ("ENTRYPOINT", "CMD"):
            command += json.loads(rest)
    return command


def check_serving(command: list[str], stored: Path, environment: dict[str, str]) -> None:
    given, expected = (
        first_line(stored / name) for name in ("inputs/classify.jsonl", "predictions/predictions.jsonl")
    )
    started, here = time.perf_counter(), [f"checkpoint={stored / 'export'}", "host=127.0.0.1", "port=0"]
    with subprocess.Popen(
        [*command, *here],
        stderr=subprocess.PIPE,
        text=True,
        cwd=stored,
        env=environment | {"BERTLAB_API_KEY": "key"},
    ) as server:
        try:
            for line in server.stderr or ():
                print(line, end="")
                if address := re.search(r"http://[\d.:]+", line):
                    break
            else:
                raise SystemExit("The server did not start.")
            headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
            request = Request(f"{address[0]}/predictions", json.dumps({"inputs": [given]}).encode(), headers)
            (answer,) = json.load(build_opener(ProxyHandler({})).open(request, timeout=60))
            print(f"The first answer came {time.perf_counter() - started:.1f} s after the start.")
        finally:
            server.terminate()
    assert server.returncode == 0, server.returncode
    assert answer["prediction"] == expected["prediction"], answer
    assert math.isclose(answer["confidence"], expected["confidence"], abs_tol=1e-4), answer


def check_asking(stored: Path, environment: dict[str, str]) -> None:
    """BM25, the cache and the readers of files import their packages only when they are used."""
    (stored / "questions.csv").write_bytes("question\nwhere is the héron by the jetty\n".encode("cp1252"))
    ask = "bertlab ask checkpoint=student_export index=cache_compressed"
    for rest in ("question=heron", "input=questions.csv out=answers.jsonl"):
        subprocess.run([*ask.split(), *rest.split()], check=True, cwd=stored, env=environment)
    assert first_line(stored / "answers.jsonl")["answers"]


def first_line(file: Path) -> dict:
    return json.loads(file.read_bytes().splitlines()[0])


def main(folder: Path) -> None:
    packages, source, stored = folder / "venv", folder / "source", folder / "stored"
    venv.create(packages, with_pip=True)
    source.mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    environment["PATH"] = f"{packages / 'bin'}{os.pathsep}{environment['PATH']}"
    command = build(source, environment)
    megabytes = sum(file.lstat().st_size for file in packages.glob("lib/**/*")) / 1e6
    print(f"The packages take {megabytes:.0f} MB.")
    assert megabytes <= MOST_MEGABYTES
    with tarfile.open(ROOT / "tests/stored/2032647.tar.xz") as archive:
        archive.extractall(stored, filter="data")
    check_serving(command, stored, environment)
    check_asking(stored, environment)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
