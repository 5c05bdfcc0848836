import gc
import os
from collections import Counter
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

# The data root is for the tests that ask for it; no other test may find a task's files by accident.
REAL_DATA = os.environ.get("BERTLAB_TEST_DATA") or os.environ.pop("BERTLAB_DATA", "")
os.environ["BERTLAB_TEST_DATA"] = REAL_DATA = str(Path(REAL_DATA).resolve()) if REAL_DATA else ""
# One thread, so that tests can run side by side and sums come out the same in every process.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
# Without bf16 units, so that precision=auto gives the same numbers on any processor.
os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX512_CORE_VNNI"
# W&B would otherwise ask a cloud provider's metadata service about the machine.
os.environ.update(WANDB_X_DISABLE_STATS="true", WANDB_X_DISABLE_MACHINE_INFO="true")
# Both runtimes report to their makers by default, and some tests import them without bertlab.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
os.environ["BERTLAB_RUNTIME"] = "onnxruntime"  # Or a timing would choose.
# As in the commands: by default the collector searches the libraries' objects again and again.
gc.set_threshold(20_000)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Workers take whole files in this order. With the short ones last, they end together."""
    sizes = Counter(item.path for item in items)
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in slow, -sizes[item.path], item.path))
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["BERTLAB_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _each_confusion_matrix_drawn_once():
    """Drawing is a third of a tiny run's time, so a run with known classes gets the earlier picture."""
    from bertlab.reports import recording

    draw, pictures = recording.draw_confusion_matrix, {}

    def draw_once(classes, title, file):
        if (key := tuple(classes)) in pictures:
            file.write_bytes(pictures[key])
        else:
            draw(classes, title, file)
            pictures[key] = file.read_bytes()

    with patch.object(recording, "draw_confusion_matrix", draw_once):
        yield


@pytest.fixture(scope="session", autouse=True)
def _installation_described_once():
    """For each run, Lightning reads the entry points of all packages, and bertlab their versions."""
    from lightning_fabric.utilities import registry

    from bertlab.reports import recording

    with (
        patch.object(registry, "entry_points", cache(registry.entry_points)),
        patch.object(recording, "describe_environment", cache(recording.describe_environment)),
    ):
        yield


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    if not REAL_DATA:
        if os.environ.get("BERTLAB_REQUIRE_DATA"):
            pytest.fail("BERTLAB_DATA must point at the public data sets")
        pytest.skip("set BERTLAB_DATA to the public data sets")
    return Path(REAL_DATA)


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    from tests.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny_bert"))


@pytest.fixture(scope="session")
def own_task(tmp_path_factory, tiny_bert):
    """The overrides for a short run of an own-data task: 11 examples, in updates of 5, 5 and 1."""
    from tests.tiny import JASPER, examples, write_lines, write_recordings, write_shard

    folder = tmp_path_factory.mktemp("own_task")
    shards = write_shard(folder / "train.hdf5", 11), write_shard(folder / "dev.hdf5", 7, seed=1)

    def overrides(kind="classify"):
        if kind == "asr":
            train, dev = folder / "asr_train.jsonl", folder / "asr_dev.jsonl"
            if not train.exists():
                write_recordings(train, 11), write_recordings(dev, 7, seed=1)
                (folder / "jasper.toml").write_text(JASPER)
            data = ["task=asr", f"data.train={train}", f"data.dev={dev}"]
            return [*data, f"model.config={folder / 'jasper.toml'}", "batch_size=5", "epochs=1"]
        if kind == "mlm":
            train, dev = shards
        else:
            train = write_lines(folder / f"{kind}_train.jsonl", examples(kind, 11))
            dev = write_lines(folder / f"{kind}_dev.jsonl", examples(kind, 7, seed=1))
        data = [f"task={kind}", f"data.train={train}", f"data.dev={dev}", "data.max_length=40"]
        return [
            *data,
            f"model.pretrained={tiny_bert}",
            "batch_size=5",
            "epochs=1",
            "lr=1e-3",
            "fit_head=false",
        ]

    return overrides


@pytest.fixture
def save(tmp_path):
    """Writes text or bytes under the test's folder, exactly as given."""

    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def reader(save):
    """A reader of one new file."""
    from bertlab.data.reader import SplitReader
    from bertlab.data.sources import open_files

    def reader(name, content, encoding=None, names=None, sheet=None, **options):
        source = open_files(str(save(name, content)), encoding=encoding)
        return SplitReader(source.laid_out(names, sheet), **options)

    return reader


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.hub_standin import HubStandin

    with HubStandin(tmp_path / "hub-cache") as standin:
        standin.connect(monkeypatch)
        yield standin
