"""Score against cost, from real runs."""

from itertools import combinations
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoModelForSequenceClassification

from bertlab.cli import main
from bertlab.reports.comparison import Comparison
from bertlab.reports.figure import draw_figure
from bertlab.reports.paper import Cost
from tests.reports.fake_runs import write_run
from tests.running import refusal, run


def test_teacher_and_students_are_measured_and_drawn(own_task, capsys):
    keys = [*own_task(), "max_steps=1"]
    teacher = run("train", "teacher", *keys)
    keys.append("distill.teacher=teacher")
    models = [teacher, run("train", "runs/shallow", *keys, "model.num_hidden_layers=1")]
    models.append(separated := run("train", "runs/separated", *keys))
    compare = ["compare", "runs=runs", "by=distill.sep_layers"]

    assert main([*compare, "figure=parameters"]) == 0
    counts = [
        AutoModelForSequenceClassification.from_pretrained(one.model).num_parameters() for one in models[:2]
    ]
    table = pd.read_csv("runs/table.csv").filter(like="parameters").squeeze()
    assert list(table[:2] * 1e6) == pytest.approx(counts)
    assert main([*compare, "figure=latency"]) == 0
    assert list(pd.read_csv("runs/table.csv").filter(like="latency").squeeze() > 0) == [True] * 3
    assert Path("runs/score_against_latency.pdf").read_bytes().startswith(b"%PDF")
    assert Path("runs/score_against_parameters.png").read_bytes().startswith(b"\x89PNG")

    config = separated.read_config()
    config["task"]["_target_"] = "this.Task"
    separated.write_config(config, "train")
    assert "is not imported" in refusal(capsys, *compare, "figure=latency")


def test_points_are_the_tables_and_crowded_labels_keep_apart():
    for rank in range(6):
        write_run(Path(f"runs/{rank}"), wrong=range(50 if rank == 5 else 10), rank=rank)
    table = Comparison.of([Path("runs")], ["rank"], {"rank": "r", "5": "$large$"}).paper
    (axes,) = draw_figure(table.with_cost(Cost("ms", lambda _: [1, 1, 1, 1.01, 1.01, 5]))).axes
    labels = [label for label in axes.texts if label.get_text()]
    assert [(label.get_text(), label.xy) for label in labels[4:]] == [
        ("r 4", (1.01, 90)),
        ("$large$", (5, 50)),
    ]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("ms", "RTE (accuracy) on dev, %")
    assert not any(a.get_window_extent().overlaps(b.get_window_extent()) for a, b in combinations(labels, 2))
