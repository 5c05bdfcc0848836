"""Scores by class and by confidence, and the worst mistakes, for any family that has them."""

import re
from html import unescape
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, precision_recall_curve

from bertlab.reports.classes import class_rows
from bertlab.reports.comparison import compare
from bertlab.reports.recording import Recording
from bertlab.reports.summary import summarise
from bertlab.runs.folder import RunFolder
from bertlab.runs.scores import most_confident_mistakes, precision_by_coverage
from bertlab.tasks.metrics import score_classes
from bertlab.training.criterion import Scores
from bertlab.training.runtime.world import World
from tests.reports.fake_runs import HOSTILE, write_run

PARIS = {"type": "LOC", "text": "Paris", "start": 0, "end": 5}
LINES = [
    {"id": 0, "text": "same", "label": ["a"], "prediction": ["a"], "confidence": 0.95},
    {"id": 1, "text": HOSTILE, "label": ["a", HOSTILE], "prediction": [], "confidence": 0.6},
    {"id": 2, "text": "judged", "label": [PARIS], "prediction": [{}], "confidence": 0.9, "correct": True},
    {
        "id": 3,
        "text": "x" * 9999,
        "label": [PARIS],
        "prediction": [PARIS],
        "confidence": 0.8,
        "correct": False,
    },
    {"id": 4, "text": "unlabelled", "prediction": [], "confidence": 1.0},
]
CLASSES = {name: {"precision": 0.5, "recall": 0.25, "f1": 1 / 3, "examples": 4} for name in ("a", HOSTILE)}


@pytest.mark.parametrize("metric", ["f1", "macro_f1"])
def test_a_family_without_a_confusion_matrix_is_recorded_summarised_and_reported(metric):
    folder = write_run(Path("runs/one"))
    about = {"command": "eval", "task": "tag", "model": "m", "classes": {}, "warnings": []}
    record = Recording(folder, World(torch.device("cpu")), folder.read_results() | about, None)
    record.add_scores("dev", Scores(LINES, {metric: 0.5, "accuracy": 0.5}, classes=CLASSES))
    folder.write_results(record.results)
    results = RunFolder(folder.path).read_results()

    assert [(line["id"], len(line["text"]) <= 1000) for line in results["mistakes"]["dev"]] == [
        (3, 1),
        (1, 1),
    ]
    assert not list(folder.predictions.glob("*.png"))
    summary = summarise(results, folder.path)
    assert re.search(r"a \(4\) +precision 50.00, recall 25.00, f1 33.33", summary)
    assert re.search(r"confidence >= 0.7 \(3\) +coverage 75.00, precision 66.67", summary)

    compare([Path("runs")], Path("report"))
    page = Path("report/report.html").read_text("utf-8")
    cells = [unescape(cell) for cell in re.findall(r"<td[^>]*>([^<]*)</td>", page)]
    assert {HOSTILE, f"a, {HOSTILE}", "(none)", "Paris (LOC)", "33.33", "66.67"} <= set(cells)
    assert "<img src=x" not in page
    assert "mistaken for" not in page


def test_precision_by_coverage_equals_scikit_learns_curve():
    rng = np.random.default_rng(0)
    confidence = rng.integers(4, 19, 500) / 20
    is_right = rng.random(500) < confidence
    lines = [
        {"id": n, "label": True, "prediction": right, "confidence": one}
        for n, (one, right) in enumerate(zip(confidence.tolist(), is_right.tolist(), strict=True))
    ]
    table = {row["threshold"]: row for row in precision_by_coverage(lines)}
    precisions, _, thresholds = precision_recall_curve(is_right, confidence)

    assert [table[one]["precision"] for one in thresholds] == pytest.approx(precisions[:-1])
    assert (table[0]["coverage"], max(table)) == (1, 0.9)
    worst = [line["confidence"] for line in most_confident_mistakes(lines)]
    assert worst == sorted(confidence[~is_right], reverse=True)[:20]


@pytest.mark.parametrize("classes", [5, 60])
def test_the_printed_rows_average_to_macro_f1(classes):
    rng = np.random.default_rng(0)
    true = rng.integers(classes - 2, size=300)  # One class is only predicted, and one does not occur.
    predicted = np.where(rng.random(300) < 0.6, true, rng.integers(classes - 1, size=300))
    lines = [
        {"prediction": f"c{one}", "label": f"c{label}"} for one, label in zip(predicted, true, strict=True)
    ]
    *rows, absent = class_rows(score_classes(lines, [f"c{n}" for n in range(classes)], "dev").classes)

    counts = [int(found[1]) if (found := re.search(r"other (\d+)", title)) else 1 for title, _ in rows]
    printed = fmean([float(text.split()[-1]) for _, text in rows], counts)
    assert printed == pytest.approx(100 * f1_score(true, predicted, average="macro"), abs=0.005)
    assert (len(rows) <= 11, absent[1].split(":")[0]) == (True, f"c{classes - 1}")
