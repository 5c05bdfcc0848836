"""`bertlab compress`, from the command to the folder that it leaves."""

import csv
import json
import random
import shlex
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import transformers
from scipy.stats import bootstrap
from sklearn.metrics import f1_score

import bertlab
from bertlab.cli import main
from bertlab.distill.search import Ladder, climb, separations
from bertlab.errors import RunError
from bertlab.runs.folder import RunFolder
from bertlab.tasks import Classification, Tag
from bertlab.training.objective import Scores
from bertlab.workflows.compress import search
from bertlab.workflows.compress.candidates import Candidates
from bertlab.workflows.compress.judge import share_kept
from bertlab.workflows.compress.speed import Stopwatch
from tests import tiny
from tests.contract.test_contract import signal_in_step
from tests.running import refusal, run
from tests.sweep.wandb_files import offline_runs
from tests.tiny import examples, read_lines, write_lines

QUICK = ["model.pretrained=null", "progress_bar=false"]


def pets(count, seed):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        label = ["cat", "dog"][number % 2]
        words = [*rng.choices(tiny.WORDS[5:], k=rng.randint(3, 8)), label]
        rows.append({"text": " ".join(rng.sample(words, len(words))), "label": label})
    return rows


@pytest.fixture
def timed_by_size(monkeypatch):
    """No test may depend on a clock. Here a smaller graph is a faster one."""

    def speedup(self, export):
        measured(self, export)
        return 1e6 / sum(file.stat().st_size for file in export.glob("*.onnx*")), 100.0

    measured = Stopwatch.speedup
    monkeypatch.setattr(Stopwatch, "speedup", speedup)
    monkeypatch.setattr("bertlab.workflows.compress.speed._ROUNDS", 1)
    monkeypatch.setattr("bertlab.workflows.compress.speed._MOST_EXAMPLES", 4)


@pytest.fixture(scope="module")
def original(tmp_path_factory, tiny_bert):
    folder = tmp_path_factory.mktemp("original")
    data = [
        f"data.{name}={write_lines(folder / f'{name}.jsonl', pets(240, name))}" for name in ("train", "dev")
    ]
    keys = ["task=classify", f"model.pretrained={tiny_bert}", "lr=3e-3", "epochs=8", "data.max_length=16"]
    return run("train", folder / "run", *keys, *data)


@pytest.mark.slow
def test_the_chosen_student_is_what_the_folder_serves_after_an_interruption(
    original, timed_by_size, monkeypatch, capsys
):
    monkeypatch.setattr("bertlab.workflows.compress.students._GAINS", (2,))
    keys = [f"checkpoint={original.path}", "keep=0.9", *QUICK]
    with monkeypatch.context() as patch:
        signal_in_step(patch, 5)
        run("compress", "begun", *keys, status=143)
    folder = RunFolder(Path("begun").rename("small"))
    assert "bertlab compress resume=" in refusal(
        capsys, "predict", "checkpoint=small", f"input={original.path.parent}/dev.jsonl"
    )
    assert "keep: 0.9 -> 0.5" in refusal(
        capsys, "compress", *keys, "keep=0.5", "accelerator=cpu", "out=small"
    )
    exported = (folder.candidate("int8").export / "model.onnx").stat().st_mtime_ns
    run("compress", "small", *keys)
    assert (folder.candidate("int8").export / "model.onnx").stat().st_mtime_ns == exported

    results = folder.read_results()
    found = results["compression"]
    *_, student = found["candidates"]
    assert [one["name"] for one in found["candidates"]] == ["original", "int8", found["chosen"]]
    assert found["interval"][0] < found["kept"] < found["interval"][1]
    assert found["kept"] == pytest.approx(results["objective"] / found["original"]["macro_f1"])
    assert found["kept"] > 0.9

    # The rows of the report are none that a candidate was scored on.
    own = folder.candidate(found["chosen"])
    reported, chosen_on = (
        {line["id"] for line in read_lines(one.predictions_file("dev"))} for one in (folder, own)
    )
    assert (len(reported), len(chosen_on), len(reported | chosen_on)) == (120, 120, 240)

    texts = [row["text"] for row in pets(20, "new")]
    served = bertlab.load("small").predict(texts)
    assert bertlab.load("small").runner.describe()["model_dtype"] == "int8"
    assert transformers.AutoConfig.from_pretrained(folder.model).num_hidden_layers == 2
    by_transformers = transformers.pipeline("text-classification", str(folder.model))(texts)
    assert [one["prediction"] for one in served] == [one["label"] for one in by_transformers]
    assert "familiar" in json.loads((folder.export / "calibration.json").read_text())  # As the original has.
    assert run("eval", "scored", "checkpoint=small").read_results()["examples"] == {"dev": 240}

    with (folder.path / "compression.csv").open() as file:
        assert [row["command"] for row in csv.DictReader(file)] == [
            one["command"] for one in found["candidates"]
        ]
    assert (folder.path / "compression.png").read_bytes().startswith(b"\x89PNG")
    assert "distill.start=pruned" in (folder.path / "report.html").read_text()
    for command in (found["candidates"][1]["command"], student["command"].partition(" && ")[0]):
        assert main(shlex.split(command)[1:]) == 0
    assert RunFolder(Path(student["name"])).read_config() == own.read_config()
    assert "holds a finished run" in refusal(capsys, "compress", *keys, "out=small")


def test_a_few_rows_are_said_to_be_few_and_train_no_student(original, timed_by_size):
    Path("texts.txt").write_text("\n".join(row["text"] for row in pets(60, "few")))
    compressed = bertlab.compress(*QUICK, checkpoint=original.model, data={"train": "texts.txt"})
    folder, results = RunFolder(compressed.path), compressed.results
    assert compressed.load().stored.location == str(folder.export)
    assert main(["compare", f"runs=[{folder.path},{original.path}]"]) == 0
    (logged,) = offline_runs(folder.path)
    assert logged.summary["compression/kept"] == results["compression"]["kept"]
    assert {file.suffix for file in folder.path.glob("wandb/*run-*/files/media/**/compression/*")} == {
        ".json",
        ".png",
    }
    assert [one["name"] for one in results["compression"]["candidates"]] == ["original", "int8"]
    assert results["compression"]["metric"] == "agreement"
    assert any("too few to tell 98% from 95%" in warning for warning in results["warnings"])
    assert (folder.model / "model.safetensors").read_bytes() == (
        original.model / "model.safetensors"
    ).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["multilabel", "regress", "tag", "rank", "qa", "embedding"])
def test_each_family_gets_students_without_labels(kind, own_task, timed_by_size, monkeypatch):
    """One export is the costly part, so the graphs of int8 are left to their own tests."""
    monkeypatch.setattr("bertlab.workflows.compress.students._GAINS", (1.5,))
    monkeypatch.setattr("bertlab.workflows.compress.students._MOST_EPOCHS", 1)
    monkeypatch.setattr(Candidates, "_quantise", Mock(side_effect=RunError("It does not bear int8.")))
    rows = "rank" if kind == "embedding" else kind
    prompts = ["task.prompts={query: 'what '}"] * (kind == "embedding")
    run("train", "original", *own_task(rows), f"task={kind}", *prompts)
    unlabelled = [
        {key: value for key, value in row.items() if key not in ("label", "labels", "answers", "ner_tags")}
        for row in examples(rows, 40, seed=3)
    ]
    if rows == "rank":
        unlabelled = [{"text": row["passages"][1]} for row in unlabelled]
    write_lines(Path("new.jsonl"), unlabelled)
    data = ["data.train=new.jsonl"]
    if kind == "rank":  # The queries are made up.
        monkeypatch.setattr("bertlab.distill.defaults._MADE_UP_QUERIES", 40)
        data = ["data.train=null", "data.dev=null", "data.corpus=new.jsonl"]
    keys = ["checkpoint=original", *data, "keep=0.01", f"cache={kind == 'rank'}", *QUICK]
    monkeypatch.setattr(search, "separations", lambda depth, attempt: separations(min(depth, 2), attempt))
    found = run("compress", "small", *keys).read_results()["compression"]
    _, int8, *students = found["candidates"]
    assert (int8["verdict"], found["metric"]) == ("failed", "agreement")
    assert [one["name"].partition("-")[0] for one in students] == ["separated"] * (kind == "rank") + [
        "pruned"
    ]
    assert all(one["error"] is None and one["kept"] is not None for one in students)


def test_what_cannot_be_compressed_is_refused_and_nothing_is_lost(original, tiny_bert, capsys):
    tiny.save_model("plain", auto_class=transformers.AutoModelForSequenceClassification)
    assert "data.train=FILE" in refusal(capsys, "compress", "checkpoint=plain")
    assert "absent.txt" in refusal(capsys, "compress", "checkpoint=plain", "data.train=absent.txt")
    assert "no task head" in refusal(capsys, "compress", f"checkpoint={tiny_bert}")
    assert "one process" in refusal(capsys, "compress", "checkpoint=plain", "devices=2")
    assert "would replace" in refusal(
        capsys, "compress", f"checkpoint={original.path}", f"out={original.path}", "overwrite=true"
    )
    Path("mine/export").mkdir(parents=True)
    assert "already holds export" in refusal(capsys, "compress", f"checkpoint={original.path}", "out=mine")
    broken = write_lines(Path("broken.jsonl"), [*pets(9, 0), {"text": "a bird", "label": ""}])
    assert "line 10" in refusal(capsys, "compress", f"checkpoint={original.path}", f"data.train={broken}")
    assert not list(Path().glob("outputs/*"))


def scores_of(predictions, labels):
    lines = [{"prediction": own, "label": label} for own, label in zip(predictions, labels, strict=True)]
    return Scores(lines, {"accuracy": float(np.mean(np.equal(predictions, labels)))})


def test_the_interval_is_that_of_a_paired_bootstrap_and_never_collapses():
    task, rng = Classification(name="c", labels=["a", "b"], metrics=["accuracy"]), np.random.default_rng(0)
    labels = rng.choice(["a", "b"], 1500)
    theirs = np.where(rng.random(1500) < 0.8, labels, "b")
    ours = np.where(rng.random(1500) < 0.85, theirs, "a")
    kept = share_kept(task, scores_of(ours, labels), scores_of(theirs, labels))
    right = ours == labels, theirs == labels
    expected = bootstrap(
        right, lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, n_resamples=2000, rng=0
    )
    assert kept.share == pytest.approx(right[0].mean() / right[1].mean())
    assert kept.interval == pytest.approx(tuple(expected.confidence_interval), abs=0.003)

    verdicts = [share_kept(task, *[scores_of(labels[:n], labels[:n])] * 2).verdict(0.98) for n in (50, 70)]
    assert verdicts == ["too few rows", "keeps"]


def test_texts_without_entities_do_not_flatter_a_taggers_agreement():
    paris, rome = ({"type": "LOC", "start": start, "end": start + 4} for start in (0, 9))
    own, taught = (
        Scores([{"prediction": one} for one in [first, *[[]] * 99]]) for first in ([paris], [paris, rome])
    )
    assert share_kept(Tag(name="tag"), own, taught).share == pytest.approx(2 / 3)


def test_a_student_that_only_knows_the_commonest_class_does_not_agree():
    task, taught = Classification(name="c", labels=["ok", "spam"]), ["spam"] * 15 + ["ok"] * 985
    constant, same, original = (
        Scores([{"prediction": one} for one in own]) for own in (["ok"] * 1000, taught, taught)
    )
    assert share_kept(task, constant, original).share == pytest.approx(
        f1_score(taught, ["ok"] * 1000, average="macro")
    )
    assert share_kept(task, same, original).verdict(0.98) == "too few rows"
    assert share_kept(task, constant, constant).verdict(0.5) == "too few rows"


@pytest.mark.parametrize("depth", [2, 3, 6, 12, 24])
def test_a_ladder_ends_on_the_last_rung_that_keeps_the_score(depth):
    for limit in range(depth):
        tried = []
        climb(ladder := separations(depth, lambda k: tried.append(k) or k <= limit))  # noqa: B023
        assert ladder.passed + 1 == limit
        assert len(tried) == len(set(tried)) <= max(depth // 4, depth.bit_length() + 2)


def test_ladders_take_turns_until_the_time_is_over():
    tried = []

    def attempt(rung):
        return tried.append(rung) or len(tried) < 4 or None

    climb(Ladder("abcd", attempt, 1), Ladder("wxyz", attempt, 0))
    assert tried == list("bwcxd")
