"""A classifier's scores, and what they cost with many classes."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torchmetrics.functional import classification as reference

from bertlab.cli import main
from bertlab.data.features import cached_features
from bertlab.data.texts import TextExample
from bertlab.data.tokenizer import InputEncoder
from bertlab.runs.metrics import scorer
from bertlab.tasks import Classification
from bertlab.tasks.metrics import score_classes
from tests import tiny
from tests.running import refusal, run


@pytest.mark.parametrize(("classes", "examples"), [(2, 872), (3, 9815), (77, 60), (150, 1000)])
def test_scores_equal_torchmetrics_to_the_bit(classes, examples):
    rng = np.random.default_rng(classes)
    true = rng.integers(classes, size=examples)
    predicted = np.where(rng.random(examples) < 0.6, true, rng.integers(classes, size=examples))
    lines = [
        {"prediction": str(one), "label": str(label)} for one, label in zip(predicted, true, strict=True)
    ]
    scores = score_classes(lines, list(map(str, range(classes))), "dev")
    pair = torch.tensor(predicted), torch.tensor(true), classes
    metrics, by_class = scores.metrics, scores.classes.values()

    assert metrics["accuracy"] == reference.multiclass_accuracy(*pair, average="micro").item()
    assert metrics["macro_f1"] == reference.multiclass_f1_score(*pair, average="macro").item()
    assert metrics["matthews"] == reference.multiclass_matthews_corrcoef(*pair).item()
    for name, function in {"precision": "precision", "recall": "recall", "f1": "f1_score"}.items():
        expected = getattr(reference, f"multiclass_{function}")(*pair, average=None)
        assert [one[name] for one in by_class] == expected.tolist()
    assert [one["mistaken_for"] for one in by_class] == [
        {str(column): count for column, count in enumerate(row) if count and column != own}
        for own, row in enumerate(reference.multiclass_confusion_matrix(*pair).tolist())
    ]


@pytest.mark.slow
def test_scoring_and_comparing_hold_no_table_with_a_cell_for_each_class():
    classes, examples = 4000, 500
    task = Classification(name="many", labels=[f"c{number}" for number in range(classes)])
    given = [TextExample(n, "a cat", None, f"c{8 * n}", "") for n in range(examples)]
    encoded = task.encode(given, InputEncoder(tiny.wordpiece(), 8))
    rows = cached_features("many classes", task.row_columns, lambda: [encoded], {})
    outputs = list(np.random.default_rng(0).normal(size=(examples, classes)).astype(np.float32))
    task.score(rows.select(np.arange(2)), outputs, "dev")  # Imports would count too.
    tracemalloc.start()
    try:
        scores = task.score(rows, outputs, "dev")
        resampled = scorer(scores.predictions, "macro_f1")(np.ones((1, examples)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * classes * examples
    assert resampled == pytest.approx([scores.metrics["macro_f1"]])


@pytest.mark.slow
def test_results_grow_with_the_classes_and_compare_reads_both_formats(tiny_bert, capsys):
    for classes in (3, 200):
        rows = [{"text": tiny.WORDS[n % 7], "label": f"c{n % classes}"} for n in range(2 * classes)]
        file = tiny.write_lines(Path(f"{classes}.jsonl"), rows)
        data = ["task=classify", f"data.train={file}", f"data.dev={file}", "data.limit=60"]
        folder = run("train", f"runs/{classes}", *data, f"model.pretrained={tiny_bert}", "max_steps=1")
        results = folder.read_results()
        is_small = classes == 3
        assert (results["format"] == 1) == ("predicted_as" in results["classes"]["dev"]["c0"]) == is_small
        line = tiny.read_lines(folder.predictions_file("dev"))[0]
        assert (len(line["scores"]), sum(line["scores"].values())) == (classes, pytest.approx(1))
        assert (folder.predictions / "dev_confusion.png").is_file()
    assert folder.results_file.stat().st_size < 200 * classes
    capsys.readouterr()
    assert main(["compare", "runs=runs", "format=csv"]) == 0
    assert capsys.readouterr().out.count("finished") == 2


@pytest.mark.parametrize("labels", ["[no,maybe,yes,no]", "[no,maybe,yes,1,'1']"])
def test_a_label_is_named_once(own_task, capsys, labels):
    assert "more than once" in refusal(capsys, "train", *own_task(), f"task.labels={labels}")
