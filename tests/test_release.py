"""What the first release stored, written by that release's own code."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch

import bertlab
from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from tests.running import ROOT, checkpoint, finish, run, start
from tests.tiny import examples, read_lines, write_lines

RELEASE = "849cf77"
# One process runs all commands. A key that ends in ! has it stopped in its second update.
SCRIPT = """
import json, os, signal, sys
import bertlab
from bertlab.cli import main
from bertlab.training.module import Learner
assert "release" in bertlab.__file__
step = Learner.training_step
for name, arguments in json.loads(sys.argv[1]).items():
    def stopping(learner, *rest):
        if name.endswith("!") and learner.progress.step == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        step(learner, *rest)
    Learner.training_step = stopping
    assert main([*arguments, "out=" + name.rstrip("!")]) == 143 * name.endswith("!"), name
"""

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release")]


@pytest.fixture(scope="module")
def stored(tmp_path_factory, own_task, tiny_bert):
    folder = tmp_path_factory.mktemp("stored")
    if subprocess.run(["git", "-C", ROOT, "archive", "-o", folder / "code.tar", RELEASE]).returncode:
        pytest.skip("needs the project's git history")
    with tarfile.open(folder / "code.tar") as archive:
        archive.extractall(folder / "release", filter="data")
    questions = write_lines(folder / "questions.jsonl", examples("qa", 4))
    keys = [*own_task("qa"), "logger=csv", "model.dropout=0", "task.query_length=9"]
    student = ["train", *keys, "distill.sep_layers=2"]
    corpus = [
        f"input={ROOT / 'data/samples/corpus/villages.txt'}",
        f"model.tokenizer={tiny_bert}",
        "max_length=32",
    ]
    commands = {
        "whole": student,
        "broken!": student,
        "cache": ["index", "checkpoint=whole", f"input={questions}", "data.text=context"],
        "answers": ["predict", "checkpoint=whole", f"input={questions}"],
        "shards": ["prepare", *corpus, "test_share=0.2"],
        "sweep": ["train", "-m", *keys, "distill.sep_layers=range(1,2)"],
    }
    release = {"PYTHONPATH": str(folder / "release"), "GLIBC_TUNABLES": ""}
    status, output = finish(start("-c", SCRIPT, json.dumps(commands), env=release, cwd=folder))
    assert status == 0, output
    return folder, keys


@pytest.fixture
def keys(stored, monkeypatch):
    monkeypatch.chdir(stored[0])
    return stored[1]


def test_its_run_scores_as_it_did(keys):
    scores = [
        one.read_results()["metrics"]["dev"]
        for one in (run("eval", "again", "checkpoint=whole"), RunFolder(Path("whole")))
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_its_interrupted_student_ends_as_it_would_have_with_the_same_teacher(keys):
    assert main(["train", "resume=broken"]) == 0
    weights = [checkpoint(RunFolder(Path(name)))["state_dict"] for name in ("broken", "whole")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert len(list(Path("outputs/teachers").glob("*/results.json"))) == 1


def test_its_passage_cache_answers(keys):
    model = bertlab.load("whole", index="cache")
    answers, expected = (
        model.predict(read_lines(Path("questions.jsonl"))),
        read_lines(Path("answers/predictions.jsonl")),
    )
    assert answers == [pytest.approx(one, abs=1e-5) for one in expected]
    assert model.cache.hits > 0 == model.cache.misses


def test_its_shards_train(keys, tiny_bert):
    folder = run(
        "pretrain",
        "masked",
        "data.dir=shards",
        f"model.pretrained={tiny_bert}",
        "max_steps=1",
        "batch_size=4",
        "data.limit=8",
    )
    assert folder.read_results()["metrics"]["dev"]["mlm_loss"] > 0


def test_its_sweep_goes_on_with_the_method_that_it_began_with(keys):
    (first,) = Path("sweep").glob("*/results.json")
    written = first.stat().st_mtime_ns
    assert main(["train", "-m", *keys, "distill.sep_layers=range(1,3)", "out=sweep"]) == 0
    assert first.stat().st_mtime_ns == written
    configs = [
        RunFolder(file.parent).read_config()["distill"] for file in Path("sweep").glob("*/results.json")
    ]
    assert sorted((one["sep_layers"], one.get("join", "plain")) for one in configs) == [
        (1, "plain"),
        (2, "plain"),
    ]
