"""The paper's table, against pandas on the same scores."""

import csv
import json
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bertlab.cli import main
from bertlab.reports.comparison import Comparison, render
from bertlab.reports.tables import Cell, Table, as_latex
from tests.reports.fake_runs import write_failed_run, write_run
from tests.running import refusal


def scores(dev, test=None, task="rte"):
    metrics = {"dev": {"accuracy": dev}} | ({} if test is None else {"test": {"accuracy": test}})
    return {
        "metrics": metrics,
        "objective": dev,
        "examples": dict.fromkeys(metrics, 100),
        "environment": {"data": {split: f"{task} {split}" for split in metrics}},
    }


def write_evaluation(path, checkpoint, test, examples=100):
    results = scores(None, test) | {"objective": test, "examples": {"test": examples}}
    results["environment"]["data"].pop("dev")
    results["objective_metric"] = {"split": "test", "name": "accuracy", "maximize": True}
    write_run(path, results=results, command="eval", checkpoint=str(Path(checkpoint).absolute()))


def lines(*by, **options):
    text = render(Comparison.of([Path("runs")], by, **options), "table")
    return [" ".join(line.split()) for line in text.splitlines()]


def test_cells_are_test_scores_of_the_settings_with_the_best_mean_on_dev(capsys):
    rng, runs = np.random.default_rng(0), []
    for task, alpha, lr, seed in product(["rte", "mrpc"], [10.0, 0.5], [1e-5, 3e-5, 5e-5], [1, 2, 3]):
        dev, test = rng.random(2)
        runs.append({"task": task, "alpha": alpha, "lr": lr, "seed": seed, "dev": dev, "test": test})
        settings = {"lr": lr, "seed": seed, "distill": {"alpha": alpha}, "micro_batch_size": seed}
        write_run(Path(f"runs/{len(runs)}"), task=task, results=scores(dev, test, task), **settings)
    write_failed_run(Path("runs/failed"))
    frame = pd.DataFrame(runs)
    best = frame.groupby(["task", "alpha", "lr"]).dev.mean().groupby(["task", "alpha"]).idxmax()
    chosen = frame.set_index(["task", "alpha", "lr"]).loc[list(best)].reset_index()
    averages = chosen.groupby(["alpha", "seed"]).test.mean().groupby("alpha")

    assert main(["compare", "runs=runs", "by=[distill.alpha]", "format=latex"]) == 0
    table = pd.read_csv("runs/table.csv", index_col="distill.alpha")
    assert list(table.index) == [0.5, 10]
    for task, heading in {"rte": "RTE (accuracy)", "mrpc": "MRPC (accuracy)"}.items():
        own = chosen[chosen.task == task].groupby("alpha")
        assert list(table[heading]) == pytest.approx(list(own.test.mean()))
        assert list(table[f"{heading} std"]) == pytest.approx(list(own.test.std()))
        assert list(table[f"{heading} settings"]) == [f"lr={lr}" for lr in own.lr.first()]
        assert list(table[f"{heading} seeds"]) == [3, 3]
    assert list(table["average"]) == pytest.approx(list(averages.mean()))
    assert list(table["average std"]) == pytest.approx(list(averages.std()))

    printed, winner = capsys.readouterr().out, averages.mean().idxmax()
    assert printed == Path("runs/table.tex").read_text()
    assert (
        rf"\textbf{{{100 * averages.mean()[winner]:.2f} $\pm$ {100 * averages.std()[winner]:.2f}}}" in printed
    )
    assert "% Left out, for lack of a final score: failed." in printed
    assert "optimistic" not in printed
    assert "Settings chosen on dev" in Path("runs/report.html").read_text()
    assert len(json.loads(Path("runs/comparison.json").read_text())["table"]) == 2
    assert "optimistic" in lines("distill.alpha", split="dev")[1]


def test_a_repeated_seed_or_a_small_dev_set_cannot_win_and_a_missing_task_leaves_no_average():
    for seed, dev in enumerate([0.5, 0.7]):
        write_run(Path(f"runs/a{seed}"), seed=seed, results=scores(dev))
    write_run(Path("runs/repeat"), seed=1, results=scores(0.9))
    write_run(Path("runs/other"), task="qnli", results=scores(0.8, task="qnli"))
    write_run(Path("runs/minilm"), model="minilm", results=scores(0.65))
    assert lines("model")[3:7:2] == [
        "model QNLI (accuracy) RTE (accuracy) average seeds",
        "bert_tiny 80.00 60.00 ± 14.14 70.00 1 to 2",
    ]
    assert lines("model")[6] == "minilm 65.00 1"
    assert "repeat: left out for a0 and 1 more, which had the same settings." in lines("model")
    write_run(Path("runs/trial"), lr=1, results=scores(1.0) | {"examples": {"dev": 4}})
    assert "bert_tiny 80.00 100.00 60.00 ± 14.14" in lines("model")[5]


def test_an_evaluation_adds_its_test_score_to_the_run_that_dev_chose(capsys):
    for lr, dev in {1: 0.6, 2: 0.7}.items():
        write_run(Path(f"runs/{lr}"), lr=lr, results=scores(dev))
    write_evaluation(Path("runs/test1"), "runs/1", 0.99)
    assert "bertlab eval" in refusal(capsys, "compare", "runs=runs", "by=model", "split=test")
    write_evaluation(Path("runs/test2"), "runs/2/model", 0.5)
    assert lines("model")[5] == "bert_tiny 50.00 1"
    write_run(Path("runs/qnli"), task="qnli")
    assert lines("model")[3] == "model QNLI (accuracy, dev) RTE (accuracy, test) average seeds"
    write_evaluation(Path("runs/trial"), "runs/2", 1.0, examples=4)
    assert "different test data" in refusal(capsys, "compare", "runs=runs", "by=model")


def test_an_evaluation_on_another_dev_set_shows_its_own_score():
    for seed, score in enumerate([0.2, 0.4]):
        run = write_run(Path(f"trained/{seed}"), seed=seed, results=scores(0.9))
        results, checkpoint = scores(score, task="shifted"), str(run.path.absolute())
        write_run(Path(f"runs/{seed}"), results=results, command="eval", checkpoint=checkpoint)
    assert lines("model")[5:] == ["bert_tiny 30.00 ± 14.14 2"]


@pytest.mark.parametrize(("rival", "row"), [(0.8, "bert_tiny 70.00 ± 20.00 3"), (0.95, "bert_tiny 95.00 1")])
def test_settings_with_fewer_seeds_are_compared_on_those_seeds(rival, row):
    for seed, dev in enumerate([0.9, 0.7, 0.5]):
        write_run(Path(f"runs/{seed}"), lr=1, seed=seed, results=scores(dev))
    write_run(Path("runs/rival"), lr=2, seed=0, results=scores(rival))
    assert lines("model")[5] == row


def test_samples_of_the_training_data_are_averaged_and_not_chosen_among():
    for sample, dev in enumerate([0.5, 0.7]):
        results = scores(dev)
        results["environment"]["data"]["train"] = sample
        write_run(Path(f"runs/{sample}"), data={"seed": sample}, note=f"try {sample}", results=results)
    assert lines("model")[5:] == ["bert_tiny 60.00 ± 14.14 2"]


def test_nothing_is_chosen_on_test(capsys):
    for name in "ab":
        write_evaluation(Path(f"runs/{name}"), f"gone/{name}", 0.5)
    assert "to by=: checkpoint" in refusal(capsys, "compare", "runs=runs", "by=model")
    assert lines("checkpoint")[5:] == ["a 50.00 1", "b 50.00 1"]


def test_labels_name_keys_values_tasks_and_metrics(capsys):
    for lr, mix in {1e-5: {"/data/wiki": 0.7, "/data/news": 0.3}, 1.0: None}.items():
        write_run(Path(f"runs/{lr}"), lr=lr, epochs=1, data={"mix": mix})
    keys = ["compare", "runs=runs", "by=[lr,epochs,data.mix]"]
    labels = "labels={lr:'=Rate',1e-5:slow,epochs/1:once,unset:web,rte:Entailment,accuracy:Acc.}"
    assert main([*keys, labels]) == 0
    with Path("runs/table.csv").open() as file:
        assert [row[:4] for row in csv.reader(file)] == [
            ["'=Rate", "epochs", "data.mix", "Entailment (Acc.)"],
            ["slow", "once", "wiki 0.7, news 0.3", "0.8"],
            ["1", "once", "web", "0.8"],
        ]
    assert lines("lr", labels={"1": "fast", "1e-05": "slow"})[5:] == ["fast 80.00 1", "slow 80.00 1"]
    assert "Did you mean epochs" in refusal(capsys, *keys, "labels={epocs:E}")
    assert "Did you mean epochs" in refusal(capsys, *keys[:2], "by=[epocs]")
    assert "by=[model]" in refusal(capsys, *keys[:2], "labels={lr:Rate}")


def test_teachers_get_a_row_and_count_once_each():
    for alpha, (seed, score) in product([0.5, 1.1], {1: 0.9, 2: 0.8}.items()):
        teacher = {"name": f"teachers/{seed}", "objective": score, "metrics": {"accuracy": score}}
        results = {"distillation": {"teacher": teacher}}
        write_run(Path(f"runs/{alpha}_{seed}"), seed=seed, distill={"alpha": alpha}, results=results)
    assert lines("distill.alpha")[5:] == [
        "teacher 85.00 ± 7.07 2",
        *(f"{a} 80.00 ± 0.00 2" for a in (0.5, 1.1)),
    ]


@pytest.mark.parametrize(
    ("text", "escaped"),
    [
        ("a_b & 5% of $x #1", r"a\_b \& 5\% of \$x \#1"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("[1]*--x", "{[}1]{*}-{}-x"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("λ<1\n", r"$\lambda$\textless{}1\textbackslash{}n"),
    ],
)
def test_latex_keeps_names_as_text(text, escaped):
    page = as_latex([Table(text, "", [text], [[Cell(text)]], ["a\nb ^^M"])], []).splitlines()
    assert page.count(rf"{escaped} \\") == 2
    assert rf"\caption{{{escaped}. }}" in page
    assert page[-1] == r"% a\nb ^ ^M"
