"""An export is a checkpoint: it answers as its model does, and without PyTorch."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import bertlab
from bertlab.cli import main
from bertlab.tasks import Classification
from tests.running import ROOT, finish, refusal, run, start
from tests.serving.conftest import serving
from tests.stored.test_releases import assert_holds, assert_same_dev_results, assert_same_predictions
from tests.tiny import read_lines

pytestmark = pytest.mark.slow

TEXTS = ["gull barn", "heron heron jetty kelp north of the pier", "oak"]
INPUTS = {"multilabel": "multilabel", "choice": "choice", "tag": "tag", "rank": "rank", "embedding": "rank"}
WITHOUT_TORCH = """
import json, sys
from bertlab.cli import main
import bertlab.serving.app
for command in json.loads(sys.argv[1]):
    assert main(command.split()) == 0, command
assert not {"torch", "transformers", "pytorch_lightning", "pyarrow"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A release's runs and its two exports, and today's exports of the other families."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(ROOT / "tests/stored/2032647.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for name in INPUTS:
        assert main(["export", f"checkpoint={folder / name}", f"out={folder / name}_export"]) == 0
    return folder


@pytest.fixture(autouse=True)
def _beside_them(released, tmp_path):
    shutil.copytree(released, tmp_path, dirs_exist_ok=True)


def test_each_family_answers_as_its_run_does_without_pytorch():
    commands = {
        name: f"predict checkpoint={name}{{}} input=inputs/{file}.jsonl out={name}{{}}.jsonl"
        for name, file in INPUTS.items()
    }
    commands["ask"] = "ask checkpoint=student{} index=cache_int8 input=inputs/questions.txt out=ask{}.jsonl"
    commands["folder"] = "ask checkpoint=rank{} index=folder input=inputs/questions.txt out=folder{}.jsonl"
    commands["folder"] += " retriever=embedding{} candidates=2"
    Path("docs").mkdir()
    Path("docs/a.md").write_text("".join(f"# {text}\n" for text in TEXTS))
    others = [
        "predict checkpoint=export input=inputs/classify.jsonl out=again",
        "embed checkpoint=embedding_export input=inputs/passages.txt out=vectors",
        "index checkpoint=rank_export input=docs out=folder retriever=embedding_export",
    ]
    exported = [one.replace("{}", "_export") for one in commands.values()]
    status, output = finish(start("-c", WITHOUT_TORCH, json.dumps(others + exported)))
    assert status == 0, output
    for name, command in commands.items():
        assert main(command.replace("{}", "").split()) == 0
        assert_holds(*(read_lines(Path(f"{name}{end}.jsonl")) for end in ("_export", "")), name)
    assert_same_predictions("again", "predictions")
    expected = bertlab.embed("embedding", Path("inputs/passages.txt").read_text().splitlines())
    np.testing.assert_allclose(np.load("vectors/cls_emb.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "int8", "compressed"])
def test_a_run_and_its_export_share_their_caches(dtype):
    questions = "input=inputs/qa.jsonl"
    assert main(["predict", "checkpoint=student_export", questions, f"index=cache_{dtype}", "out=old"]) == 0
    assert_same_predictions("old", f"answers_{dtype}")

    indexing = ["index", "checkpoint=student_export", "input=inputs/passages.txt", f"dtype={dtype}"]
    assert main([*indexing, "out=new"]) == 0
    models = [bertlab.load(name, index="new") for name in ("student_export", "student")]
    assert_holds(*(one.ask("heron", top_k=None) for one in models))
    assert all(one.cache.misses == 0 < one.cache.hits for one in models)


def test_a_deletion_from_a_released_cache_takes_the_states_along(capsys):
    ((text,),) = rows_of_cache("SELECT text FROM passages WHERE id = '3'")
    before, remove = rows_of_cache("SELECT states FROM segments"), ["index", "out=cache_fp32", "remove=3"]
    assert "checkpoint=" in refusal(capsys, *remove)  # Only the model knows which states are that text's.
    assert main([*remove, "checkpoint=student"]) == 0
    gone = before - rows_of_cache("SELECT states FROM segments")
    content = b"".join(file.read_bytes() for file in Path("cache_fp32").rglob("*.*"))
    assert gone and not any(one in content for one in (text.encode(), *(one[:64] for (one,) in gone)))
    model = bertlab.load("student", index="cache_fp32")
    assert len(model.ask("heron", top_k=None)) == 15 and model.cache.misses == 0


def rows_of_cache(statement):
    with closing(sqlite3.connect("cache_fp32/passages.sqlite")) as database:
        return set(database.execute(statement))


@pytest.mark.parametrize("name", ["multilabel", "choice", "tag", "embedding"])
def test_eval_scores_an_export_as_it_scores_the_run(name):
    data = f"data.dev=inputs/{INPUTS[name]}.jsonl"
    scored = (run("eval", f"scored{end}", f"checkpoint={name}{end}", data).path for end in ("_export", ""))
    assert_same_dev_results(*scored)


def test_eval_finds_an_exports_classes_by_their_names():
    task = ["task=classify", "task.labels=[slack,ebb,flood]", "data.dev=inputs/classify.jsonl"]
    scored = run("eval", "scored", "checkpoint=export", *task)
    found, expected = map(read_lines, (scored.predictions_file("dev"), Path("predictions/predictions.jsonl")))
    assert_holds([one["scores"] for one in found], [one["scores"] for one in expected])


class Contrary(Classification):
    def per_row(self, logits, batch):
        return list(torch.neg(logits).numpy())


def test_a_family_of_ones_own_reads_the_graph_in_its_own_way():
    pair, model = [("gull barn", "moor gull elm")], bertlab.load("export")
    (usual,) = model.predict(pair)
    model.task = Contrary(**dict(model.task))
    assert model.predict(pair)[0]["prediction"] == min(usual["scores"], key=usual["scores"].get)


def test_a_served_export_answers_and_says_what_it_is():
    with serving("embedding_export") as server:
        vectors, info = server.post("/embed", json={"inputs": TEXTS}).json(), server.get("/info").json()
        raw = server.post("/embed", json={"inputs": TEXTS, "normalize": False})
        assert server.post("/tokenize", json={"inputs": "oak"}).json()[0][0]["text"] == "[CLS]"
    np.testing.assert_allclose(vectors, bertlab.embed("embedding", TEXTS), atol=1e-5)
    assert raw.status_code == 422 and "length 1" in raw.text
    assert info["runtime"] in ("onnxruntime", "openvino") and info["model_dtype"] == "fp32"
    with serving("export") as server:
        other = server.get("/info").json()
    assert other["labels"] == ["ebb", "flood", "slack"] and other["model_sha"] != info["model_sha"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("predict checkpoint=export input=inputs/classify.jsonl precision=bf16", "set when it was made"),
        ("predict checkpoint=export input=inputs/classify.jsonl accelerator=cuda", "runs on the CPU"),
        ("predict checkpoint=export input=inputs/classify.jsonl index=cache_fp32", "no separated layers"),
        ("embed checkpoint=export input=inputs/passages.txt out=new", "gives no vectors"),
        (
            "embed checkpoint=embedding_export input=inputs/passages.txt out=new tokens=true",
            "For tokens=true",
        ),
        ("embed checkpoint=embedding_export input=inputs/passages.txt out=new layer=1", "For layer=1"),
        ("eval checkpoint=export task=tag data.dev=inputs/tag.jsonl", "needs a tokens head"),
        ("export checkpoint=export out=new", "is an export"),
        ("train task=classify data.train=inputs/classify.jsonl model.pretrained=export", "is an export"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(command, cause, capsys):
    assert cause in refusal(capsys, *command.split())
