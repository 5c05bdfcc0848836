"""All of GLUE in its original layouts, from training to the submission."""

import random
import zipfile
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy import stats
from sklearn import metrics

from bertlab.cli import main
from bertlab.reports import submission
from tests import tiny
from tests.hub_standin import HubStandin
from tests.running import refusal, run

NLI = ["entailment", "not_entailment"]
MNLI = (
    "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse "
    "sentence1_parse sentence2_parse"
)
LAYOUTS = {  # Folder, columns before the label, the label's column, labels.
    "cola": ("CoLA", None, None, ["0", "1"]),
    "sst2": ("SST-2", ["sentence"], "label", ["0", "1"]),
    "mrpc": ("MRPC", ["#1 ID", "#2 ID", "#1 String", "#2 String"], "Quality", ["0", "1"]),
    "stsb": ("STS-B", ["index", "genre", "sentence1", "sentence2"], "score", ["0.400", "2.750", "5.000"]),
    "qqp": ("QQP", ["id", "qid1", "qid2", "question1", "question2"], "is_duplicate", ["0", "1"]),
    "mnli": (
        "MNLI",
        [*MNLI.split(), "sentence1", "sentence2", "label1"],
        "gold_label",
        ["neutral", "entailment", "contradiction"],
    ),
    "qnli": ("QNLI", ["index", "question", "sentence"], "label", NLI),
    "rte": ("RTE", ["index", "sentence1", "sentence2"], "label", NLI),
    "wnli": ("WNLI", ["index", "sentence1", "sentence2"], "label", ["0", "1"]),
}


def write_split(file, columns, label_column, labels, count):
    rng = random.Random(file.name)
    lines = [[*columns, label_column]] if columns else []
    for number in range(count):
        label = rng.choice(labels)
        cells = [
            str(number + 100) if name in ("index", "id") else f'"{tiny.sentence(rng)}'
            for name in columns or "x"
        ]
        lines.append([*cells, label] if columns else ["src", label, "", *cells])
    is_test = "test" in file.name or "diagnostic" in file.name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join("\t".join(line[:-1] if is_test else line) + "\n" for line in lines))


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_bert):
    root = tmp_path_factory.mktemp("glue")
    write_split(root / "glue/diagnostic/diagnostic.tsv", ["index", "sentence1", "sentence2"], "label", NLI, 5)
    trained = {}
    for task, (folder, columns, label_column, labels) in LAYOUTS.items():
        for part in ["_matched", "_mismatched"] if task == "mnli" else [""]:
            for name, count in [("train", 12), (f"dev{part}", 30), (f"test{part}", 5)]:
                own = ["index", "sentence"] if task == "cola" and name == "test" else columns
                write_split(root / "glue" / folder / f"{name}.tsv", own, label_column, labels, count)
        overrides = [
            f"task={task}",
            f"data.dir={root}",
            f"model.pretrained={tiny_bert}",
            "lr=3e-3",
            "epochs=6",
        ]
        trained[task] = run("train", root / "runs" / task, *overrides)
    return trained


@pytest.mark.slow
@pytest.mark.parametrize("task", LAYOUTS)
def test_metrics_equal_scikit_learn_and_the_tasks_own_selects(runs, task):
    results, lines = runs[task].read_results(), tiny.read_lines(runs[task].predictions_file("dev"))
    pair = [line["label"] for line in lines], [line["prediction"] for line in lines]
    references = {
        "accuracy": metrics.accuracy_score,
        "f1": lambda *pair: metrics.f1_score(*pair, pos_label="1"),
        "matthews": metrics.matthews_corrcoef,
        "pearson": lambda *pair: stats.pearsonr(*pair).statistic,
        "spearman": lambda *pair: stats.spearmanr(*pair).statistic,
    }
    names = {"cola": ["matthews", "accuracy"], "stsb": ["pearson", "spearman"]}.get(task, ["accuracy"])
    names = ["f1", "accuracy"] if task in ("mrpc", "qqp") else names
    scores = {name: value for name, value in results["metrics"]["dev"].items() if name != "loss"}
    assert scores == pytest.approx({name: references[name](*pair) for name in names}, abs=1e-5)
    assert len(lines) == 30
    assert list(results["metrics"]) == (["dev", "dev_mismatched"] if task == "mnli" else ["dev"])
    best, last = (results["selection"][which]["metrics"][names[0]] for which in ("best", "last"))
    assert results["objective"] == scores[names[0]] == best >= last


@pytest.mark.slow
def test_the_eleven_submission_files(runs, capsys, monkeypatch):
    run("eval", "tests/a_part", f"checkpoint={runs['mrpc'].path}", "split=test", "data.limit=3")
    assert "3 predictions, and GLUE's MRPC test set has 1,725" in refusal(capsys, "submission", "runs=tests")
    monkeypatch.setattr(submission, "TEST_SIZES", dict.fromkeys(submission.TEST_SIZES, 5))
    for task, folder in runs.items():
        if task == "mnli":
            assert "MNLI-m.tsv, MNLI-mm.tsv" in refusal(capsys, "submission", "runs=tests")
        run("eval", f"tests/{task}", f"checkpoint={folder.path}", "split=test")
    assert main(["submission", "runs=tests", "out=glue.zip"]) == 0
    allowed = {folder: labels for folder, _, _, labels in LAYOUTS.values()}
    with zipfile.ZipFile("glue.zip") as archive:
        assert len(archive.namelist()) == 11
        for name in archive.namelist():
            header, *rows = (line.split("\t") for line in archive.read(name).decode().splitlines())
            assert (header, [row[0] for row in rows]) == (["index", "prediction"], list("01234"))
            for _, answer in rows:
                if name == "STS-B.tsv":
                    assert 0 <= float(answer) <= 5
                else:
                    assert answer in allowed.get(name.removesuffix(".tsv"), allowed["MNLI"])


@pytest.mark.parametrize(
    ("source", "target", "is_reset"), [("mnli", "rte", True), ("qnli", "rte", True), ("rte", "rte", False)]
)
def test_another_tasks_head_is_reset_and_the_run_says_so(runs, capsys, source, target, is_reset):
    data = f"data.dir={runs[target].read_config()['data']['dir']}"
    folder = run(
        "train", "run", f"task={target}", data, f"model.pretrained={runs[source].path}", "lr=0", "epochs=1"
    )
    assert ("is reset" in capsys.readouterr().err) == is_reset
    heads = [
        load_file(one.model / "model.safetensors")["classifier.weight"][:2] for one in (folder, runs[source])
    ]
    assert torch.equal(*heads) != is_reset


def test_without_local_files_the_hub_serves_and_without_either_the_error_gives_both_ways(
    tiny_bert, monkeypatch, capsys
):
    rng = random.Random(0)
    rows = [
        {"sentence1": tiny.sentence(rng), "sentence2": tiny.sentence(rng), "label": n % 2, "idx": n}
        for n in range(9)
    ]
    keys = ["task=rte", f"model.pretrained={tiny_bert}", "logger=csv"]
    with HubStandin(Path("hub").absolute()) as hub:
        hub.connect(monkeypatch)
        output = refusal(capsys, "train", *keys, "out=run")
        assert all(part in output for part in ("data/glue/RTE", "data.dir=", "nyu-mll/glue"))
        assert not Path("run").exists()
        hub.add_dataset(
            "nyu-mll/glue", {"rte/train": rows, "rte/validation": rows[:4]}, class_names={"label": NLI}
        )
        run("train", "run", *keys)
    assert [line["label"] for line in tiny.read_lines(Path("run/predictions/dev.jsonl"))] == NLI * 2


def test_unnamed_outputs_are_not_taken_for_mnlis_labels(capsys):
    tiny.save_model(Path("unnamed"), "bert", transformers.AutoModelForSequenceClassification, num_labels=3)
    tiny.write_lines(Path("dev.jsonl"), [{"premise": "a cat", "hypothesis": "a dog", "label": 0}])
    assert "checkpoint_labels" in refusal(
        capsys, "eval", "task=mnli", "checkpoint=unnamed", "data.dev=dev.jsonl"
    )
