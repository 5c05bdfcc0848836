"""Opening and running exports: the formats of all releases, the streams and the runtimes."""

import json
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import bertlab
from bertlab.errors import UserError
from bertlab.interop.onnx import streams
from bertlab.interop.onnx.manifest import Manifest, migrate_export
from bertlab.interop.onnx.reading import outputs_of, word_vectors_of
from bertlab.interop.onnx.runner import GraphRunner
from bertlab.interop.onnx.runtimes import RUNTIMES, open_session
from bertlab.tasks import Choice, Classification, MultiLabel, Rank, Regression, Span, Tag
from bertlab.tasks.registry import create_task
from tests.running import ROOT

ROWS = [
    {
        "input_ids": [2, 9, 10, 3, *(5 + k % 8 for k in range(n)), 3],
        "type_ids": [0] * 4 + [1] * (n + 1),
        "segment_lengths": [4, n + 1],
    }
    for n in (3, 9, 1, 17, 5, 12, 2, 20, 7)
]


def stored(name, release="2032647"):
    with tarfile.open(ROOT / f"tests/stored/{release}.tar.xz") as archive:
        archive.extractall(members=[one for one in archive if one.name.startswith(f"{name}/")], filter="data")
    return Path(name)


def change(folder, **values):
    file = folder / "export.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | values))


@pytest.mark.parametrize("release", ["849cf77", "2032647"])
@pytest.mark.parametrize(("name", "family"), [("export", Classification), ("student_export", Span)])
def test_stored_exports_give_a_row_the_same_however_it_is_run(release, name, family):
    about = Manifest.read(stored(name, release))
    assert type(create_task(about.task)) is family
    alone = GraphRunner(name, about, runtime="onnxruntime", threads=1)
    expected = np.concatenate([alone.outputs([row])[0] for row in ROWS] * 4)
    for runtime in RUNTIMES:
        runner = GraphRunner(name, about, batch_size=4, runtime=runtime, threads=2)
        np.testing.assert_allclose(runner.outputs(ROWS[:1])[0], alone.outputs(ROWS)[0], atol=1e-5)
        with ThreadPoolExecutor(3) as callers:
            for found in callers.map(runner.outputs, [ROWS * 4] * 3):
                np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)


@pytest.mark.parametrize("family", [Classification, MultiLabel, Regression, Rank, Span, Choice, Tag])
def test_an_earlier_format_is_known_by_its_keys(family):
    task = family(name="any").model_dump(mode="json")
    values = {"format": 1, "head": family.head_kind, "task": task, "max_length": 32}
    assert type(create_task(migrate_export(values, stored("export"))["task"])) is family


def test_an_earlier_export_of_an_embedding_model_gives_its_vectors():
    """Its export.json said nothing of them. A classifier's graph stands in for its own."""
    folder = stored("export")
    model = onnx.load(folder / "model.onnx")
    model.graph.node.append(onnx.helper.make_node("LpNormalization", ["logits"], ["sentence_embedding"]))
    model.graph.output[0].name = "sentence_embedding"
    onnx.save(model, folder / "model.onnx")
    change(folder, head="embedding", labels=[], task={"name": "embedding", "loss": "listwise"})
    vectors = bertlab.embed(folder, ["gull barn", "oak"])
    assert vectors.shape == (2, 3)
    assert bertlab.load(folder).predict([("gull barn", "oak")])[0]["prediction"] == pytest.approx(
        vectors[0] @ vectors[1]
    )


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_graph_reads_no_weights_from_outside_its_folder(runtime):
    graph = stored("export") / "model.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights")
    open_session(graph, runtime, 1)
    model = onnx.load(graph, load_external_data=False)
    for entry in (entry for one in model.graph.initializer for entry in one.external_data):
        entry.value = entry.value.replace("weights", "../weights")
    graph.write_bytes(model.SerializeToString())
    graph.with_name("weights").rename("weights")
    with pytest.raises(UserError, match="cannot open"):
        open_session(graph, runtime, 1)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_graph_is_read_as_the_onnx_package_reads_it(is_external):
    model = onnx.load(stored("student_export") / "passage.onnx")
    (table,) = (one for one in model.graph.initializer if "word_embeddings" in one.name)
    expected = onnx.numpy_helper.to_array(table)
    onnx.save(model, "copy.onnx", save_as_external_data=is_external, location="copy.onnx.data")
    np.testing.assert_array_equal(word_vectors_of(Path("copy.onnx")), expected)
    assert outputs_of(Path("copy.onnx")) == {"passage_states": expected.shape[1] + 4}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"format": 5}, "Upgrade bertlab"),
        ({"crc32": {"model.onnx": 1}}, "model.onnx is not as it was exported"),
        ({"graphs": ["../other.onnx"]}, "graphs should be"),
        ({"task": None}, "not what bertlab export writes"),
    ],
)
def test_a_bad_export_is_refused(values, complaint):
    change(folder := stored("export"), **values)
    with pytest.raises(UserError, match=complaint):
        Manifest.read(folder)


def batch_shapes(monkeypatch, about):
    shapes = []

    def session(feed):
        shapes.append(feed["input_ids"].shape)
        return [np.zeros((len(feed["input_ids"]), 3))]

    monkeypatch.setattr(streams, "open_session", lambda *_: session)
    rows = [{"input_ids": [5] * n, "type_ids": [0] * n, "segment_lengths": [n, 0]} for n in (9, 200, 8, 10)]
    GraphRunner("export", about, runtime="onnxruntime", threads=1).outputs(rows)
    return shapes


def test_short_rows_are_not_padded_to_a_long_one_and_dynamic_int8_rows_run_alone(monkeypatch):
    about = Manifest.read(stored("export"))
    assert batch_shapes(monkeypatch, about) == [(1, 200), (3, 10)]
    assert batch_shapes(monkeypatch, about.but(weights="int8")) == [(1, 200), (1, 10), (1, 9), (1, 8)]


@pytest.mark.parametrize(("seconds", "chosen"), [(0.5, "openvino"), (0.95, "onnxruntime")])
def test_the_faster_runtime_is_chosen_and_remembered(monkeypatch, tmp_path, seconds, chosen):
    monkeypatch.setenv("BERTLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("BERTLAB_RUNTIME", raising=False)
    about, timed, times = (
        Manifest.read(stored("export")),
        GraphRunner._seconds,
        {"onnxruntime": 1, "openvino": seconds},
    )
    monkeypatch.setattr(GraphRunner, "_seconds", lambda self, name: timed(self, name) and times.pop(name))
    assert [GraphRunner("export", about).runtime for _ in range(2)] == [chosen] * 2
    monkeypatch.setenv("BERTLAB_RUNTIME", "tensorrt")
    with pytest.raises(UserError, match="should be auto"):
        GraphRunner("export", about)


# The guards stop the program before a runtime could send anything, so a failure reaches no network either.
WATCHED = """
import os, sys
SWITCHES = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}

class Guard:
    def find_spec(self, name, *_):
        if name in SWITCHES and os.environ.get(SWITCHES[name]) != "1":
            os._exit(3)

sys.meta_path.insert(0, Guard())
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(4))
from bertlab.interop.onnx.runner import GraphRunner, Manifest
for name in SWITCHES:
    GraphRunner("export", Manifest.read("export"), runtime=name).outputs(%r)
assert not {"torch", "transformers", "onnx"} & set(sys.modules)
"""


def test_the_runtimes_start_without_telemetry(tmp_path):
    """With it, each would leave an identifier of this machine in the home folder."""
    stored("export")
    (home := tmp_path / "home").mkdir()
    kept = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "SYSTEMROOT") if name in os.environ}
    subprocess.run([sys.executable, "-c", WATCHED % ROWS], env=kept | {"HOME": str(home)}, check=True)
    assert not list(home.iterdir())


SIGNALLED = """
import gc, signal
from bertlab.interop.onnx.runtimes import open_session
sessions = [open_session("export/model.onnx", "openvino", threads=1) for _ in range(2)]
while sessions:
    del sessions[0]
    gc.collect()
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
signal.raise_signal(signal.SIGTERM)
"""


def test_a_program_that_has_let_go_of_its_openvino_models_can_still_be_signalled():
    stored("export")
    ended = subprocess.run([sys.executable, "-c", SIGNALLED], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (0, "handled\n")
