"""A folder from someone else runs no code, and replaces nothing."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import transformers

import bertlab
from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from tests.running import ROOT, refusal, run
from tests.tiny import write_table

OWN_TASK = "from pathlib import Path\nfrom bertlab.tasks import Classification as Own\nPath('ran').touch()\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory, own_task):
    return run("train", tmp_path_factory.mktemp("original"), *own_task())


@pytest.fixture
def received(original):
    yield RunFolder(shutil.copytree(original.path, Path("received").absolute()))
    sys.modules.pop("their_task", None)


def name_task(folder, target):
    config, stored = folder.read_config(), json.loads((folder.model / "config.json").read_text())
    config["task"]["_target_"] = stored["bertlab"]["task"]["_target_"] = target
    folder.write_config(config, "train")
    (folder.model / "config.json").write_text(json.dumps(stored))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("place", "target", "message"),
    [
        ("received/model", "their_task.Own", "inside that folder"),
        ("received", "their_task.Own", "inside that folder"),
        (".", "their_task.Own", "working directory"),
        (".", "this.Own", "standard library"),
        (".", "pip.__main__.Own", "is a program"),
    ],
)
def test_a_stored_task_is_not_imported_from_just_anywhere(
    received, monkeypatch, capsys, place, target, message
):
    Path(place, "their_task.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(Path(place).absolute())
    name_task(received, target)
    with pytest.raises(bertlab.UserError, match=message):
        bertlab.load(received.model)
    for command in (
        ["eval", "checkpoint=received"],
        ["train", "resume=received"],
        ["train", "-cp", "received"],
    ):
        assert message in refusal(capsys, *command)
    assert not Path("ran").exists()
    assert "this" not in sys.modules


@pytest.mark.parametrize("place", ["mine", "."])
def test_a_task_on_pythonpath_loads(received, monkeypatch, place):
    Path(place).mkdir(exist_ok=True)
    Path(place, "their_task.py").write_text(OWN_TASK)
    monkeypatch.syspath_prepend(Path(place).absolute())
    monkeypatch.setenv("PYTHONPATH", place)
    name_task(received, "their_task.Own")
    assert bertlab.load("received").predict([("a cat", "a dog")])[0]["prediction"] in ("no", "maybe", "yes")


@pytest.mark.slow
@pytest.mark.parametrize("group", ["callbacks", "logger", "optim", "trainer"])
def test_a_stored_config_cannot_vouch_for_itself(received, capsys, group):
    config, part = received.read_config(), {"_target_": "os.mkdir", "path": "ran"}
    config[group] |= {"callbacks": {"a": part}, "trainer": {"plugins": [part]}}.get(group, part)
    received.write_config(config | {"trust_code": True}, "train")
    for command in (
        ["resume=received"],
        ["-cp", "received"],
        ["resume=auto", "out=received", "-cp", "received"],
    ):
        assert "trust_code=true" in refusal(capsys, "train", *command)
    received.write_config(config | {"defaults": ["_self_"]})
    assert "not as a run writes it" in refusal(capsys, "train", "-cp", "received")
    assert not Path("ran").exists()


def test_a_stored_out_replaces_no_other_run(received, original):
    mine = RunFolder(shutil.copytree(original.path, Path("mine")))
    written = mine.results_file.stat().st_mtime_ns
    received.write_config(
        received.read_config() | {"out": "mine", "overwrite": True, "resume": "mine"}, "train"
    )
    assert main(["train", "-cp", "received"]) == 0
    assert mine.results_file.stat().st_mtime_ns == written
    assert len(list(Path("outputs").iterdir())) == 1


@pytest.mark.slow
def test_the_example_family_trains_distils_and_loads_with_its_own_head(tiny_bert, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/ordinal")
    rows = [{"text": "a cat", "text_pair": "red " * n + "dog " * (5 - n), "label": n} for n in range(1, 6)]
    file = write_table(Path("ratings.csv"), rows)
    keys = ["-cd", ROOT / "examples/ordinal/conf", "task=ratings", f"data.train={file}", f"data.dev={file}"]
    keys += [
        f"model.pretrained={tiny_bert}",
        "lr=2e-3",
        "max_steps=40",
        "validate_every=40",
        "model.dropout=0",
    ]
    packed, plain = run("train", "packed", *keys), run("train", "plain", *keys, "model.packed=false")
    scores = [one.read_results()["metrics"]["dev"] for one in (packed, plain)]
    assert scores[0]["within_one"] == 1
    assert scores[0] == pytest.approx(scores[1], rel=1e-2)
    student = run("train", "student", *keys, "distill.teacher=packed", "max_steps=1")
    assert list(bertlab.load(student.path).predict(rows)[0]["scores"]) == list("12345")
    with pytest.raises(ValueError, match="bertlab-head"):
        transformers.AutoModelForSequenceClassification.from_pretrained(packed.model)


def test_no_way_of_naming_a_run_has_hydra_compose_it(received, capsys):
    config = received.read_config() | {"callbacks": {"a": {"_target_": "os.mkdir", "path": "ran"}}}
    scored = run("eval", "scored", "checkpoint=received")
    received.write_config(config, "train")
    assert "trust_code=true" in refusal(capsys, "train", "-cp", "received", "-cn", "config.yaml")
    received.write_config(config, "eval")
    assert "only that command" in refusal(capsys, "train", "-cp", "received")
    scored.write_config(scored.read_config() | {"logger": config["callbacks"]["a"]}, "eval")
    assert "trust_code=true" in refusal(capsys, "eval", "-cp", "scored", "checkpoint=received")
    assert not Path("ran").exists()
