"""The README's first runs and the tutorials, as they are written, but with little training."""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import Mock, patch

import nbformat
import pytest
from nbclient import NotebookClient

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.sweep import job, template
from tests.running import ROOT, refusal
from tests.serving.conftest import serving
from tests.test_docs import blocks

DEMO = (ROOT / "examples/demo.sh").read_text("utf-8").partition("set -e\n")[2]
SMALL = ["max_steps=2", "data.limit=12"]


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with patch.dict(os.environ):  # A sweep sets variables for its jobs.
        yield


def small(line):
    if "resume=" in line:  # It makes a run longer.
        return ["max_steps=3"]
    return [*SMALL, *(f"probing.{key}" for key in SMALL if "probes=" in line)]


def follow(script, in_full=None):
    """Returns the reply to the script's last curl. A training with the key `in_full` is not cut short."""
    reply = None
    with ExitStack() as stack:
        for line in script.replace("\\\n", " ").splitlines():
            match shlex.split(line):
                case ["bertlab", "serve", checkpoint, *keys]:
                    client = stack.enter_context(serving(checkpoint.removeprefix("checkpoint="), *keys))
                case ["curl", address, "--json", body]:
                    route = address.removeprefix("localhost:8080") or "/"
                    reply = client.post(route, json=json.loads(body)).raise_for_status().json()
                case ["bertlab", command, *keys]:
                    is_cut = command.endswith("train") and in_full not in keys
                    assert main([command, *keys, *(small(line) if is_cut else [])]) == 0, line
                case ["wandb", "sync", runs]:  # It needs an account.
                    assert list(Path().glob(runs))
                case ["wandb", "login"]:
                    pass
                case _:
                    subprocess.run(line, shell=True, check=True)
    return reply


def job_in_this_process(command, *_):
    assert main(command[len(template.PROGRAM) :]) == 0
    return nullcontext(Mock(returncode=0, poll=lambda: 0))


def shape(value):
    if isinstance(value, dict):
        return {key: "mapping" if isinstance(one, dict) else shape(one) for key, one in value.items()}
    return [shape(one) for one in value[:1]] if isinstance(value, list) else type(value)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda page: page.stem)
def test_a_tutorial_ends_with_the_kind_of_reply_that_it_shows(page, monkeypatch):
    if page.stem == "pretraining":  # Six jobs would each import PyTorch. tests/sweep starts real ones.
        monkeypatch.setattr(job, "_process", job_in_this_process)
    # In two updates at its own rate, the tagger would only learn to find nothing.
    reply = follow("".join(blocks(page, "sh")).replace("lr=3e-4", "lr=0").replace("seed=1,2,3", "seed=1,2"))
    if table := page.read_text("utf-8").partition("```latex\n")[2].partition("```")[0]:
        made = next(Path().rglob("table.tex")).read_text("utf-8")
        assert re.sub("&.*", "", made) == re.sub("&.*", "", table)  # All but the scores.
    else:
        assert shape(reply) == shape(json.loads(blocks(page, "json")[-1]))


def test_the_samples_can_be_written_twice_but_replace_no_changed_file(capsys):
    assert main(["samples"]) == main(["samples"]) == 0
    Path("helpdesk/tickets.csv").write_text("mine")
    assert "already exists" in refusal(capsys, "samples")
    assert Path("helpdesk/tickets.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("train learning_rate=1e-3", "Did you mean lr"),
        ("train --epochs 3", "has no flag --epochs"),
        ("ask question=Can I wash it", "put quotes around"),
        ("predict checkpoint=sweep input=helpdesk/new_tickets.csv", "sweep is a sweep"),
        (
            "train task=classify data.train=helpdesk/tickets.csv data.label=queue data.text=subject,body",
            "'data.text=[subject,body]'",
        ),
    ],
)
def test_a_newcomers_mistake_gets_advice(capsys, command, advice):
    main(["samples"])
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text("{}")
    assert advice in refusal(capsys, *command.split())


def test_make_demo_runs_what_the_readme_shows():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert all(command in readme for command in re.split(r"(?<!\\)\n", DEMO))


@pytest.mark.slow
def test_the_demo_answers_from_its_cache(capsys):
    follow(DEMO, in_full="task=rank")
    assert "[winter-storage]" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.slow
def test_the_notebook_runs():
    notebook = nbformat.read(ROOT / "docs/tutorials/tickets.ipynb", 4)
    for cell in notebook.cells:
        cell.source = cell.source.replace('logger="csv"', 'logger="csv", model="bert_tiny", max_steps=2')
    NotebookClient(notebook, timeout=300).execute()
    (printed,) = notebook.cells[-1].outputs
    assert RunFolder(Path(printed.text.strip().partition("=")[2])).read_results()["status"] == "finished"
