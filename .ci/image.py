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
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

ROOT = Path(__file__).resolve().parents[1]
MOST_MEGABYTES = 400


def lines_of(file: Path) -> list[str]:
    return [line for line in file.read_text().splitlines() if line.strip() and not line.startswith("#")]


def copied_files(root: Path, name: str) -> list[Path]:
    """What a COPY of `name` takes. A deleted folder may linger with only its __pycache__, and has none."""
    rules = lines_of(root / ".dockerignore")

    def is_sent(file: Path) -> bool:  # The last rule that matches it or a folder above it decides.
        places = [file.as_posix(), *(one.as_posix() for one in file.parents[:-1])]
        matching = [rule for rule in rules if any(fnmatchcase(one, rule.lstrip("!")) for one in places)]
        return not matching or matching[-1].startswith("!")

    found = (one.relative_to(root) for one in (root / name, *(root / name).rglob("*")) if one.is_file())
    if not (files := list(filter(is_sent, found))):
        raise SystemExit(f"The Dockerfile copies {name}, which is missing or left out by .dockerignore.")
    return files


def build(root: Path, source: Path, environment: dict[str, str]) -> list[str]:
    """Returns the command that the image would start."""
    command = []
    building = environment | {"PIP_QUIET": "1", "CC": "false", "CXX": "false"}  # The image has no compiler.
    for line in lines_of(root / "Dockerfile"):
        instruction, _, rest = line.partition(" ")
        if instruction == "COPY":
            *names, target = rest.split()
            for name in names:
                for file in copied_files(root, name):
                    copy = source / target / (file.name if file == Path(name) else file.relative_to(name))
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(root / file, copy)
        elif instruction == "RUN":
            subprocess.run(rest, shell=True, check=True, cwd=source, env=building)
        elif instruction in ("ENTRYPOINT", "CMD"):
            command += json.loads(rest)
        elif instruction not in ("FROM", "WORKDIR", "USER", "ENV", "EXPOSE", "HEALTHCHECK"):
            raise SystemExit(f"This check cannot follow the Dockerfile's line: {line}")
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
    command = build(ROOT, source, environment)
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
