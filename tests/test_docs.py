"""What the manual shows must be what the program takes."""

import csv
import json
import os
import random
import re
import shlex
from pathlib import Path

import pytest
import transformers

import bertlab
from benchmarks import figures
from bertlab.cli import main
from bertlab.commands import SUMMARIES
from bertlab.config.schema import flatten
from bertlab.runs.folder import RunFolder
from bertlab.sweep import direction
from bertlab.sweep.launcher import Launcher
from docs import make_reference
from tests import tiny
from tests.running import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
COMMAND = re.compile(r"^(?:bertlab (\w+)|python (\w+)\.py)\b(.*)$", re.MULTILINE)
NEEDS_A_RUN = re.compile(r"-m|resume=(?!auto).*|distill\.teacher=RUN")


def blocks(page, language):
    text = (ROOT / page).read_text("utf-8").replace("\\\n", " ")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(*pages):
    return [
        [name or script, *shlex.split(rest, comments=True)]
        for page in pages
        for block in blocks(page, "sh")
        for name, script, rest in COMMAND.findall(block)
    ]


# These read the config of a run that is not there.
@pytest.mark.parametrize(
    "words",
    [one for one in commands(*PAGES) if not any(map(NEEDS_A_RUN.fullmatch, one))],
    ids=" ".join,
)
def test_a_documented_command_composes(words):
    assert main([*words, "--cfg", "job"]) == 0


class Planned(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("words", [one for one in commands(*PAGES) if "-m" in one], ids=" ".join)
def test_a_documented_sweep_is_planned(words, monkeypatch):
    def launch(*_):
        raise Planned

    monkeypatch.setattr(Launcher, "launch", launch)
    monkeypatch.setattr(direction, "is_maximized", lambda task: True)  # It would start a process.
    monkeypatch.setattr(os, "environ", os.environ.copy())  # A sweep sets variables for its workers.
    with pytest.raises(Planned):
        main(words)


@pytest.fixture
def follow(tiny_bert):
    """Runs a documented command. Training is cut short, and RUN is the last run that was trained."""
    trained = []

    def follow(command, *words, data=()):
        if command not in ("train", "pretrain"):
            words = [re.sub(r"(outputs/)?RUN", str(trained[-1].path), word) for word in words]
            assert main([command, *words]) == 0, words
            return None
        trained.append(RunFolder(Path(f"run_{len(trained)}")))
        short = [f"model.pretrained={tiny_bert}", "max_steps=2", "data.limit=8", f"out={trained[-1].path}"]
        assert main([command, *words, *data, *short, "logger=csv"]) == 0, words
        return trained[-1]

    return follow


def run_python(page, run):
    """Runs a page's Python examples, and returns the value of their last line."""
    *lines, last = "".join(blocks(page, "python")).replace("outputs/RUN", str(run.path)).splitlines()
    names = {}
    exec("\n".join(lines), names)
    return eval(last, names)


def test_the_page_on_predicting_runs(follow):
    rng = random.Random(0)
    reviews = [{"review": tiny.sentence(rng), "label": "ab"[number % 2]} for number in range(20)]
    tiny.write_table(Path("reviews.csv"), reviews)
    tiny.write_table(Path("new.csv"), [{"review": "a red cat"}, {"review": "the dog"}])
    classifier = follow("train", "task=classify", "data.train=reviews.csv")
    for words in commands("docs/predict.md"):
        follow(*words)
    with Path("labelled.csv").open(encoding="utf-8-sig") as file:
        assert [row["review"] for row in csv.DictReader(file)] == ["a red cat", "the dog"]
    texts = ["A fine film.", "Two hours too long."]
    expected = transformers.pipeline("text-classification", str(classifier.model), device="cpu")(texts)
    answers = run_python("docs/predict.md", classifier)
    assert [one["prediction"] for one in answers] == [one["label"] for one in expected]
    scores = [one["scores"][one["prediction"]] for one in answers]
    assert scores == pytest.approx([one["score"] for one in expected], abs=1e-5)


def test_the_page_on_distillation_runs(follow):
    train, index, predict, *_ = commands("docs/distillation.md")
    questions = tiny.examples("qa", 8)
    file = tiny.write_lines(Path("questions.jsonl"), questions)
    Path("passages.txt").write_text("\n".join(one["context"] for one in questions))
    student = follow(*train, data=[f"data.train={file}", f"data.dev={file}", "distill.sep_layers=2"])
    follow(*index)
    follow(*predict)
    (answer,) = run_python("docs/search.md", student)
    passages = [one["context"] for one in questions]
    passages += ["The Nile flows north.", "The Alps span eight countries."]
    uncached = bertlab.load(student.path).predict(("Which way does the Nile flow?", one) for one in passages)
    best = max(uncached, key=lambda one: one["score"])
    assert (answer["passage"], answer["prediction"]) == (passages[best["id"]], best["prediction"])
    assert answer["score"] == pytest.approx(best["score"], abs=1e-2)  # The cache is in fp16.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    assert make_reference.PAGE.read_text("utf-8") == make_reference.page(), "Run `make docs`."


@pytest.mark.parametrize("command", SUMMARIES)
def test_every_typed_key_is_explained_in_help_and_in_the_reference(command, capsys):
    assert main([command, "--help"]) == 0
    explained = set(re.findall(r"^  ([\w.]+)=.* # \S", capsys.readouterr().out, re.MULTILINE))
    request = make_reference.request_for(command)
    keys = {*make_reference.types_of(request.schema)} & {*flatten(request.compose())}
    assert {key for key in keys if key.removesuffix(".name") not in request.groups} <= explained
    assert explained <= set(
        re.findall(r"^\| `([\w.]+)`", make_reference.PAGE.read_text("utf-8"), re.MULTILINE)
    )


def test_the_tables_of_figures_are_the_measured_ones():
    page, measured = figures.PAGE.read_text("utf-8"), json.loads(figures.MEASURED.read_bytes())
    assert figures.with_tables(page, measured) == page
    assert all(f"`{name}` |" in page for name in figures.MEASUREMENTS)
