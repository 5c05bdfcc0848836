"""`bertlab push`, through the real client to a stand-in on loopback."""

import base64
import json
import shutil
import tarfile
from pathlib import Path

import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st

from bertlab.cli import main
from tests.hub_standin import Handler, HubStandin
from tests.running import refusal, run
from tests.stored.make import FOLDER, HERE
from tests.stored.test_releases import RELEASES

PUSH = ["push", "checkpoint=run", "repo=team/tickets"]


class Receiver(Handler):
    def do_GET(self):
        hub = self.server.hub
        siblings = [{"rfilename": name} for name in hub.files]
        about = {"id": "team/tickets", "sha": "0" * 40, "private": hub.is_private, "siblings": siblings}
        self._json(about, 401 if hub.is_private is None else 200)

    def do_POST(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.failures:
            self._json({}, hub.failures.pop())
        elif self.path == "/api/repos/create":
            if hub.is_private is None:
                hub.is_private = json.loads(body)["visibility"] == "private"
            self._json({"url": f"{hub.endpoint}/team/tickets"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self._json({"files": [one | mode for one in json.loads(body)["files"]]})
        elif "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
            self._json({"commitUrl": f"{hub.endpoint}/team/tickets/commit/1", "commitOid": "1" * 40})
        else:
            self._json({})

    def _json(self, content, status=200):
        self._reply(status, json.dumps(content).encode(), {"Content-Type": "application/json"})


@pytest.fixture(scope="module")
def trained(tmp_path_factory, own_task):
    return run("train", tmp_path_factory.mktemp("pushed") / "run", *own_task())


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    shutil.copytree(trained.path, "run")
    with HubStandin(tmp_path / "hf", Receiver) as hub:
        hub.files, hub.is_private = {}, None
        hub.connect(monkeypatch)
        yield hub


def test_the_model_and_its_card_arrive_whole_and_private_and_nothing_else_does(hub, capsys):
    expected = {file.name: file.read_bytes() for file in Path("run/model").iterdir()}
    config = json.loads(expected.pop("config.json"))
    config["bertlab"]["model"] = Path(config["bertlab"]["model"]).name
    del expected["checksums.json"]  # The Hub has its own.
    Path("run/model/customers.csv").write_text("secret")
    assert main(PUSH) == 0
    assert json.loads(hub.files.pop("config.json")) == config
    assert (hub.files, hub.is_private) == (expected, True)
    assert {"README.md", "calibration.json"} < expected.keys()
    assert "customers.csv" in capsys.readouterr().err


def test_an_earlier_model_is_replaced_only_on_request_and_leaves_nothing_behind(hub, capsys):
    old = ["model.decomposed.safetensors", "onnx/model.onnx", "pytorch_model.bin", "2_Dense/config.json"]
    old += ["config_sentence_transformers.json"]
    hub.files, hub.is_private = dict.fromkeys(old, b"old") | {"LICENSE": b"MIT"}, True
    assert "overwrite=true" in refusal(capsys, *PUSH)
    assert main([*PUSH, "overwrite=true"]) == 0
    assert hub.files.keys() ^ {file.name for file in Path("run/model").iterdir()} == {
        "LICENSE",
        "checksums.json",
    }


def test_a_sentence_model_arrives_with_its_modules(hub, tiny_bert, save):
    modules = [st.Transformer(str(tiny_bert)), st.Pooling(32), st.Dense(32, 8)]
    model = SentenceTransformer(modules=modules, prompts={"query": "where "}, device="cpu")
    model.save("model", create_model_card=False)
    save("model/2_Dense/notes.txt", "secret")
    assert main([*PUSH, "checkpoint=model"]) == 0
    assert "2_Dense/notes.txt" not in hub.files
    for name, content in hub.files.items():
        save(f"pulled/{name}", content)
    assert (
        SentenceTransformer("pulled", device="cpu").encode_query("cat") == model.encode_query("cat")
    ).all()


def test_no_local_path_is_published(hub, tmp_path_factory):
    assert main(PUSH) == 0
    for content in hub.files.values():
        assert tmp_path_factory.getbasetemp().name.encode() not in content.replace(b"\\", b"")


@pytest.mark.parametrize("release", RELEASES)
def test_nor_one_that_a_release_wrote(hub, release):
    with tarfile.open(FOLDER / f"{release}.tar.xz") as archive:
        archive.extractall(members=[one for one in archive if "classify/model/" in one.name], filter="data")
    assert HERE in Path("classify/model/README.md").read_text()
    assert main([*PUSH, "checkpoint=classify/model"]) == 0
    assert not [name for name, content in hub.files.items() if HERE.encode() in content]
    assert b"| lr " in hub.files["README.md"]


def test_it_is_public_only_on_request(hub, capsys):
    hub.is_private = False
    assert "is public already" in refusal(capsys, *PUSH)
    assert not hub.files
    hub.is_private = None
    assert main([*PUSH, "private=false"]) == 0
    assert hub.is_private is False


def test_mistakes_are_named(hub, capsys):
    hub.failures = [401]
    assert "hf auth login" in refusal(capsys, *PUSH)
    assert "OWNER/NAME" in refusal(capsys, *PUSH, "repo=a/b/c")
    Path("run/model/vocab.txt").symlink_to(Path("run/run.log").absolute())
    assert "is a link" in refusal(capsys, *PUSH)
    Path("run/model/model.safetensors").unlink()
    assert "no weights" in refusal(capsys, *PUSH)
    assert not hub.files
