from pathlib import Path

import pytest

from bertlab.reports.comparison import Comparison, render
from bertlab.reports.ranking import GLUE_TASKS
from bertlab.runs.folder import RunFolder
from tests.reports.fake_runs import scored, write_failed_run, write_run
from tests.running import run
from tests.tiny import examples, write_lines


def only_ranking(folder):
    (ranking,) = Comparison.of([folder]).rankings
    return ranking


def test_seeds_are_pooled_and_only_differing_settings_are_shown(tmp_path):
    for seed, errors in enumerate([10, 20, 30]):
        write_run(tmp_path / f"slow{seed}", wrong=range(errors + 5), seed=seed, lr=1e-5)
        write_run(tmp_path / f"fast{seed}", wrong=range(errors), seed=seed, lr=5e-5)
    best, second = only_ranking(tmp_path).rows
    assert (best.rank, best.settings, second.rank, second.settings) == (1, {"lr": 5e-5}, 2, {"lr": 1e-5})
    assert best.measures["dev/accuracy"] == pytest.approx((0.8, 0.1, 3))


def test_a_repeated_seed_is_not_pooled_and_equal_scores_share_a_rank(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "again")
    assert [(row.name, row.rank) for row in only_ranking(tmp_path).rows] == [("a", 1), ("again", 1)]


def test_a_model_shows_once_unless_a_key_varies_within_it(tmp_path):
    write_run(tmp_path / "a", model="bert_tiny")
    write_run(tmp_path / "b", model="minilm")
    assert only_ranking(tmp_path).settings == ["model"]
    folder = write_run(tmp_path / "c", model="minilm")
    folder.config_file.write_text(folder.config_file.read_text().replace("ed: hub/minilm", "ed: mine"))
    ranking = only_ranking(tmp_path)
    assert ranking.settings == ["model", "model.pretrained"]
    assert [run.model for run in ranking.runs] == ["bert_tiny", "minilm", "mine"]


def test_a_key_that_changes_along_with_its_group_is_shown(tmp_path):
    write_run(tmp_path / "a", optim={"name": "adamw", "weight_decay": 0.5})
    write_run(tmp_path / "b", optim={"name": "lamb", "weight_decay": 0.01})
    assert only_ranking(tmp_path).settings == ["optim", "optim.weight_decay"]


def test_a_key_that_one_run_adds_differs_but_one_that_evaluation_lacks_does_not(tmp_path):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", trainer={"plugins": ["x"]})
    folder = write_run(tmp_path / "c", checkpoint="a")
    folder.write_config({key: value for key, value in folder.read_config().items() if key != "lr"})
    assert only_ranking(tmp_path).settings == ["command", "trainer.plugins"]


def test_runs_without_a_final_score_are_listed_but_neither_ranked_nor_pooled(tmp_path):
    write_run(tmp_path / "finished")
    write_failed_run(tmp_path / "failed", seed=2)
    write_run(tmp_path / "pruned", wrong=[], seed=3, results={"status": "pruned"})
    write_run(tmp_path / "undefined", seed=4, results=scored("accuracy", None))
    write_run(tmp_path / "unfinished", seed=5).results_file.unlink()
    ranks = {row.name: row.rank for row in only_ranking(tmp_path).rows}
    assert ranks == {"finished": 1, "failed": None, "pruned": None, "undefined": None, "unfinished": None}


@pytest.mark.parametrize(
    "difference",
    [
        {"task": "qnli", "results": {"environment": {"data": {"dev": "rte"}}}},
        {"results": {"environment": {"data": {"dev": "edited"}}}},
        {"results": {"examples": {"dev": 10}}},
        {"results": scored("f1", 0.9)},
    ],
)
def test_other_tasks_data_or_objectives_are_ranked_apart(tmp_path, difference):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", wrong=range(5), **difference)
    assert [[row.rank for row in ranking.rows] for ranking in Comparison.of([tmp_path]).rankings] == [
        [1],
        [1],
    ]


def test_a_failed_run_is_listed_with_its_own_sweep(tmp_path):
    write_run(tmp_path / "full/0")
    write_run(tmp_path / "small/0", results={"examples": {"dev": 10}})
    write_failed_run(tmp_path / "small/1")
    listed = [[run.name for run in ranking.runs] for ranking in Comparison.of([tmp_path]).rankings]
    assert listed == [["full/0"], ["small/0", "small/1"]]


def write_glue_run(path, task, first, **options):
    metrics = {"dev": {"accuracy": first, "matthews": first, "f1": 0.9, "pearson": first, "spearman": 0.9}}
    metrics["dev_mismatched"] = {"accuracy": 0.9}
    write_run(
        path,
        task=task,
        results={"metrics": metrics, "objective": first} | options.pop("results", {}),
        **options,
    )


def test_the_glue_average_is_taken_within_tasks_then_across_them(tmp_path):
    for task in GLUE_TASKS:
        write_glue_run(tmp_path / task, task, 0.6)
    write_glue_run(tmp_path / "worse", "rte", 0.1, lr=1)
    write_glue_run(tmp_path / "few_examples", "cola", 1.0, results={"examples": {"dev": 4}})
    write_glue_run(tmp_path / "distilled", "rte", 0.99, distill={"alpha": 1.0})
    complete, partial = Comparison.of([tmp_path]).glue.rows
    assert (complete.model, complete.average) == ("bert_tiny", pytest.approx((5 * 0.6 + 4 * 0.75) / 9))
    assert (partial.model, partial.average) == ("bert_tiny, distilled", None)


def test_an_average_of_some_tasks_is_not_passed_off_as_the_glue_score(tmp_path):
    write_glue_run(tmp_path / "rte", "rte", 0.6)
    assert Comparison.of([tmp_path]).glue is None
    write_glue_run(tmp_path / "mrpc", "mrpc", 0.7)
    text = render(Comparison.of([tmp_path]), "table")
    assert "average of 2 tasks" in text
    assert "bert_tiny 90.0/70.0 60.0 70.0" in " ".join(text.split())
    assert "also needs CoLA, SST-2, STS-B, QQP, MNLI, QNLI, WNLI" in text


def test_a_glue_row_holds_one_method_and_is_maximised_only_over_what_was_tuned(tmp_path):
    for task in ("rte", "qnli"):
        write_glue_run(tmp_path / task, task, 0.6)
    write_glue_run(tmp_path / "lora", "rte", 0.9, lora={"rank": 8})
    for decay, score in {0.1: 0.5, 0.2: 0.7}.items():
        write_glue_run(tmp_path / f"sweep/{decay}", "qnli", score, optim={"weight_decay": decay})
    (tmp_path / "sweep/sweep.json").write_text("{}")
    rows = {row.model: row.average for row in Comparison.of([tmp_path]).glue.rows}
    assert rows == {"bert_tiny": pytest.approx(0.65), "bert_tiny, lora.rank=8": None}


def test_runs_on_other_training_data_meet_on_their_test_file_wherever_it_lies(own_task):
    rows = examples("classify", 30)
    files = {"old": rows[:20], "new": [*rows[:25], *({**row, "label": "third"} for row in rows[25:])]}
    keys = [key for key in own_task() if not key.startswith(("data.train", "data.dev"))]
    for name, own in files.items():
        Path(name).mkdir()
        test = write_lines(Path(name, "march.jsonl"), examples("classify", 9, seed=7))
        train = write_lines(Path(name, "train.jsonl"), own)
        run("train", f"runs/{name}", *keys, f"data.train={train}", f"data.test={test}", "max_steps=1")
    run("eval", "runs/again", "checkpoint=runs/old", f"data.test={test}")

    comparison = Comparison.of([Path("runs")])
    (shared,) = comparison.rankings
    assert {row.name: row.measures[shared.objective.key].mean for row in shared.ranked} == {
        name: RunFolder(Path("runs", name)).read_results()["metrics"]["test"]["macro_f1"]
        for name in ("old", "new", "again")
    }
    assert all(row.lead for row in shared.rows[1:])
    assert {row[2].text for row in comparison.tables[0].rows} == {"old/train.jsonl", "new/train.jsonl"}
    assert comparison.tables[0].title.endswith(" on march.jsonl")
    assert not {"data.test", "task.labels"} & set(shared.settings)


def test_runs_with_one_dev_set_are_not_ranked_on_test_nor_pooled_across_versions_of_a_file(tmp_path):
    for seed in (1, 2):
        results = {"metrics": {"dev": {"accuracy": 0.8}, "test": {"accuracy": seed / 10}}}
        results["environment"] = {"data": {"train": f"version {seed}", "dev": "rte"}}
        write_run(tmp_path / str(seed), seed=seed, results=results)
    ranking = only_ranking(tmp_path)
    assert (ranking.objective.split, len(ranking.rows)) == ("dev", 2)
