"""What each release stored opens whole. `make.py` made the archives, with that release's own code."""

import hashlib
import json
import os
import sqlite3
import sys
import tarfile
from collections import Counter
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.data.features import Features
from bertlab.runs.folder import RunFolder
from tests.running import refusal, run
from tests.stored.make import FIRST_RELEASE, FOLDER, HERE, commands
from tests.tiny import read_lines

RELEASES = [FIRST_RELEASE, "2032647"]
TOLERANCE = 1e-4  # Kernels may change the order of a sum.

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason=f"the stored configs name their files under {HERE}"),
]
each_release = pytest.mark.parametrize("release", RELEASES)


def each_stored(*patterns):
    """Parametrises `release` and `name` by the stored folders that match."""
    cases = [
        (one, name) for one in RELEASES for name in commands(one) if any(map(Path(name).match, patterns))
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(autouse=True)
def _unpacked(release, tmp_path):
    with tarfile.open(FOLDER / f"{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with patch.dict(os.environ, BERTLAB_CACHE=str(tmp_path / "cache")):  # A sweep sets variables too.
        yield


@pytest.fixture
def cpu_with_bf16(monkeypatch):
    """Where today's default precision is not the 32 bits that the releases trained in."""
    capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)


def repeat(name, *overrides, out="again"):
    """Give today's code the command that wrote the folder `name`."""
    assert main([*read_json("commands.json")[name], *overrides, f"out={HERE}/{out}"]) == 0
    return Path(out)


def read_json(file):
    return json.loads(Path(file).read_bytes())


def assert_holds(today, stored, where=""):
    """Today's value has all of the stored one. A later release may add keys."""
    if isinstance(stored, dict):
        assert stored.keys() <= today.keys(), where
        for key, value in stored.items():
            assert_holds(today[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        assert len(today) == len(stored), where
        for index, pair in enumerate(zip(today, stored, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(stored, float):
        assert today == pytest.approx(stored, abs=TOLERANCE, rel=TOLERANCE), where
    else:
        assert today == stored, where


def assert_same_dev_results(today, stored):
    assert_holds(*(read_json(Path(one, "results.json"))["metrics"]["dev"] for one in (today, stored)))
    assert_holds(*(read_lines(Path(one, "predictions/dev.jsonl")) for one in (today, stored)))


def assert_same_predictions(today, stored):
    assert_holds(*(read_lines(Path(one, "predictions.jsonl")) for one in (today, stored)))


def weights_of(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def query(file, *statement):
    with closing(sqlite3.connect(file)) as cache:
        return cache.execute(*statement).fetchone()[0]


def about_cache(file):
    return json.loads(query(file, "SELECT * FROM about"))


def write_times(folder):
    """Of each finished run under `folder`."""
    return {file.parent.name: file.stat().st_mtime_ns for file in Path(folder).glob("*/results.json")}


@each_release
def test_the_archives_hold_every_version_of_every_format(release):
    def formats(pattern, read=lambda file: read_json(file)["format"]):
        return set(map(read, Path().glob(pattern)))

    is_first = release == FIRST_RELEASE
    both = {1} if is_first else {1, 2}
    assert formats("*/results.json") == both
    assert formats("*/checkpoints/last.ckpt", lambda file: torch.load(file)["format"]) == both
    assert formats("[!i]*/model/config.json", lambda file: read_json(file)["bertlab"]["format"]) == both
    assert formats("*/export.json") == both
    assert formats("*/passages.sqlite", lambda file: about_cache(file)["format"]) == {1 if is_first else 2}
    assert formats("*/model/calibration.json") == (set() if is_first else {1})
    for name in ("manifest", "sweep", "comparison", "embeddings"):
        assert formats(f"*/{name}.json") == {1}


@each_stored(
    "student", "classify", "many_classes", "regress", "choice", "tag", "multilabel", "rank", "embedding",
    "lora", "mlm", "asr",
)  # fmt: skip
def test_a_run_holds_out_the_same_rows_and_predicts_as_it_did(name):
    assert_same_dev_results(run("eval", "again", f"checkpoint={name}").path, name)


@each_stored("student", "classify", "tag", "embedding", "lora", "mlm", "asr")
def test_a_finished_run_finds_its_data_unchanged(name):
    assert main([read_json("commands.json")[name][0], f"resume={name}"]) == 0


@each_release
def test_results_say_what_each_class_was_mistaken_for():
    lines = read_lines(Path("classify/predictions/dev.jsonl"))
    mistakes = Counter(
        (one["label"], one["prediction"]) for one in lines if one["label"] != one["prediction"]
    )
    classes = RunFolder(Path("classify")).read_results()["classes"]["dev"]
    assert mistakes
    assert mistakes == {
        (name, other): count for name, one in classes.items() for other, count in one["mistaken_for"].items()
    }


@each_stored("*_stopped")
def test_an_interrupted_run_ends_as_it_would_have(name, cpu_with_bf16):
    unbroken, teachers = name.removesuffix("_stopped"), write_times("teachers")
    assert RunFolder(Path(name)).read_results()["steps"] == 2
    assert main([read_json("commands.json")[name][0], f"resume={name}"]) == 0
    states = [torch.load(f"{one}/checkpoints/last.ckpt")["state_dict"] for one in (name, unbroken)]
    torch.testing.assert_close(*states, atol=TOLERANCE, rtol=0)
    assert_same_dev_results(name, unbroken)
    assert RunFolder(Path(name)).read_config()["precision"] == "32"
    assert write_times("teachers") == teachers


@pytest.mark.parametrize(("release", "name"), [("2032647", "student_stopped"), ("2032647", "lora_stopped")])
def test_a_requeued_job_script_continues_its_run(name, cpu_with_bf16, capsys):
    repeat(name, "resume=auto", out=name)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert_same_dev_results(name, name.removesuffix("_stopped"))
    assert RunFolder(Path(name)).read_config()["precision"] == "32"


@each_stored("student", "lora", "mlm")
def test_a_checkpoint_is_a_model_that_scores_as_in_the_last_validation(name):
    scored = run("eval", "again", f"checkpoint={name}/checkpoints/last.ckpt").read_results()
    assert_holds(scored["metrics"]["dev"], read_json(f"{name}/results.json")["selection"]["last"]["metrics"])


@each_release
def test_a_new_student_shares_the_stored_teacher(capsys):
    teachers = write_times("teachers")
    repeat("student", "distill.alpha=0.5", "precision=32")
    assert "Reusing the teacher" in capsys.readouterr().err
    assert write_times("teachers") == teachers


@each_stored("predictions", "answers_*")
def test_a_model_and_its_passage_cache_answer_as_they_did(name):
    """A rounded cache gives scores of its own, so this also fails if the stored states are passed over."""
    assert_same_predictions(repeat(name), name)


@each_stored("hits.jsonl")
def test_a_caches_keyword_index_finds_what_it_found(name):
    assert_holds(read_lines(repeat(name, out="again.jsonl")), read_lines(Path(name)))


@each_release
def test_the_rounded_caches_scores_differ_from_the_exact_ones():
    rounded, exact = (read_lines(Path(f"answers_{one}/predictions.jsonl")) for one in ("int8", "fp32"))
    assert max(abs(a["score"] - b["score"]) for a, b in zip(rounded, exact, strict=True)) > 2 * TOLERANCE


@each_stored("cache_int8", "cache_compressed")
def test_a_passage_cache_can_be_extended(name):
    Path("more.txt").write_text("a gull on the north pier\n")
    repeat(name, "input=more.txt", out=name)
    assert query(f"{name}/passages.sqlite", "SELECT count(*) FROM passages") == 17
    answers = name.replace("cache", "answers")
    assert_same_predictions(repeat(answers), answers)


@each_release
def test_shards_train_to_the_same_weights():
    again = repeat("mlm", "precision=32")
    torch.testing.assert_close(weights_of(again / "model"), weights_of("mlm/model"), atol=TOLERANCE, rtol=0)


@each_release
def test_the_feature_cache_gives_the_tokens_of_its_texts():
    tokenizer = transformers.AutoTokenizer.from_pretrained("inputs/model")
    expected = [
        token
        for row in read_lines(Path("inputs/regress.jsonl"))
        for token in tokenizer(row["text"], row["text_pair"], truncation=True, max_length=32).input_ids
    ]
    entries = [Features.open(file.parent) for file in Path("cache").glob("features-1/*/rows.arrow")]
    short = [entry.collate(range(16)) for entry in entries if len(entry) == 16]
    assert expected in [batch.inputs.input_ids.tolist() for batch in short]


@each_stored("grid", "search")
def test_a_finished_sweep_runs_nothing_again(name, cpu_with_bf16):
    jobs, teachers = write_times(name), write_times("teachers")
    repeat(name, out=name)
    assert len(jobs) == 2
    assert (write_times(name), write_times("teachers")) == (jobs, teachers)


@pytest.mark.parametrize("release", [FIRST_RELEASE])
def test_a_grid_goes_on_with_the_method_and_the_teacher_that_it_began_with():
    jobs, teachers = write_times("grid"), write_times("teachers")
    command = [one for one in read_json("commands.json")["grid"] if "sep_layers" not in one]
    assert main([*command, "distill.sep_layers=2", "distill.alpha=1.1,null", f"out={HERE}/grid"]) == 0
    (new,) = write_times("grid").keys() - jobs.keys()
    assert write_times("grid").items() > jobs.items()
    assert write_times("teachers") == teachers
    assert_same_dev_results(f"grid/{new}", "student")  # 1.1 was the default, and the join was plain.


@pytest.mark.parametrize("release", [FIRST_RELEASE])
def test_a_search_goes_on_after_its_trials():
    trials = write_times("search")
    command = [one for one in read_json("commands.json")["search"] if "search.trials" not in one]
    assert main([*command, "search.trials=3", "search.prune=false", f"out={HERE}/search"]) == 0
    assert write_times("search").items() > trials.items()
    assert sorted(write_times("search")) == ["trial_000", "trial_001", "trial_002"]


@each_release
def test_stored_runs_compare_as_they_did():
    def rows(folder):
        return {
            (ranking["task"], *sorted(one["name"] for one in row["runs"])): row["measures"]
            for ranking in read_json(folder / "comparison.json")["rankings"]
            for row in ranking["rows"]
        }

    stored = rows(Path("comparison"))
    assert len(stored) >= 3
    assert_holds(rows(repeat("comparison", out="comparison")), stored)


@each_release
def test_stored_embeddings_go_with_new_ones():
    about = read_json("embeddings/embeddings.json")
    again = repeat("embeddings", "tokens=true", *(f"{key}={about[key]}" for key in ("pooling", "layer")))
    assert_holds(read_json(again / "embeddings.json"), about)
    assert_holds(*(read_lines(one / "rows.jsonl") for one in (again, Path("embeddings"))))
    for name in ("cls_emb.npy", "top_layer_emb.npy", "offsets.npy"):
        np.testing.assert_allclose(np.load(again / name), np.load(f"embeddings/{name}"), atol=TOLERANCE)


def run_graph(file, **inputs):
    session = onnxruntime.InferenceSession(file)
    return session.run(None, {one.name: np.array(inputs[one.name]) for one in session.get_inputs()})


@each_release
def test_an_export_gives_the_probabilities_that_its_model_gives_today():
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    row = read_lines(Path("inputs/classify.jsonl"))[-1]
    (logits,) = run_graph("export/model.onnx", **tokenizer([row["text"]], [row["text_pair"]]))
    probabilities = torch.from_numpy(logits[0]).softmax(0).tolist()
    scores = read_lines(repeat("predictions") / "predictions.jsonl")[-1]["scores"]
    assert_holds(scores, dict(zip(read_json("export/export.json")["labels"], probabilities, strict=True)))


@each_release
def test_a_decomposed_export_can_read_a_cache_that_is_filled_today():
    """As docs/export.md tells a server to."""
    about = read_json("student_export/export.json")
    layout, tokenizer = about["decomposition"], transformers.AutoTokenizer.from_pretrained("student_export")
    side = layout[layout["cached"]]
    Path("one.txt").write_text(passage := "amber heron north of the jetty")
    ids = np.array([side["before"] + tokenizer.encode(passage, add_special_tokens=False) + side["after"]])
    types = np.full_like(ids, side["type_id"])
    inputs = {"input_ids": ids, "token_type_ids": types, "attention_mask": np.ones_like(ids)}
    (expected,) = run_graph("student_export/passage.onnx", **inputs)
    cache = repeat("cache_fp32", "input=one.txt") / "passages.sqlite"
    assert about_cache(cache)["model"] == about["cache_model"]
    key = hashlib.sha256(ids.tobytes() + types.tobytes()).digest()
    stored = query(cache, "SELECT states FROM segments WHERE digest = ?", [key])
    states = np.frombuffer(stored, "<f4").reshape(*ids.shape, -1)
    np.testing.assert_allclose(states, expected[..., : states.shape[-1]], atol=TOLERANCE)


@pytest.mark.parametrize("release", ["2032647"])
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("classify/results.json", "train resume=classify"),
        ("classify/model/config.json", "eval checkpoint=classify"),
        ("classify/model/calibration.json", "eval checkpoint=classify"),
        ("shards/manifest.json", "pretrain resume=mlm_stopped"),
        ("lora_stopped/checkpoints/last.ckpt", "train resume=lora_stopped"),
        ("lora_stopped/checkpoints/last.ckpt", "convert input=lora_stopped out=converted"),
    ],
)
def test_a_newer_format_is_refused_by_its_number(file, command, capsys):
    if file.endswith(".ckpt"):
        torch.save(torch.load(file) | {"format": 99}, file)
    else:
        content = read_json(file)
        content.get("bertlab", content)["format"] = 99
        Path(file).write_text(json.dumps(content))
    assert "format 99" in refusal(capsys, *command.split())
