"""No score is of a text that trained the model, and a finished run stands only for the data that it had."""

import random
import shutil
from pathlib import Path

import pytest

from bertlab.cli import main
from bertlab.workflows.history import refuse_changed_data
from tests.contract.test_contract import signal_in_step
from tests.running import ROOT, refusal, run
from tests.tiny import WORDS, read_lines, write_lines


def tickets(count, first=0):
    """Distinct texts, each of which begins with its number."""
    return [
        {"id": n, "text": f"{n} {' '.join(random.Random(n).choices(WORDS, k=4))}", "label": "ab"[n % 2]}
        for n in range(first, first + count)
    ]


def dev_ids(folder, split="dev"):
    return {line["id"] for line in read_lines(folder.predictions_file(split))}


def leaks(folder):
    return [warning for warning in folder.read_results()["warnings"] if "also stands in train" in warning]


@pytest.fixture
def keys(tiny_bert):
    write_lines(Path("tickets.jsonl"), tickets(60))
    return [
        "task=classify",
        "data.train=tickets.jsonl",
        f"model.pretrained={tiny_bert}",
        "max_steps=2",
        "fit_head=false",
    ]


def test_equal_texts_stay_on_one_side_however_they_are_written(keys):
    copies = [
        row | {"id": row["id"] + 100, "text": row["text"].upper().replace(" ", "  ")} for row in tickets(50)
    ]
    write_lines(Path("tickets.jsonl"), tickets(50) + copies)
    folder = run("train", "run", *keys)
    assert folder.read_results()["examples"] == {"train": 90, "dev": 10}
    assert len({one % 100 for one in dev_ids(folder)}) == 5
    assert not leaks(folder)

    earlier = run("train", "earlier", *keys, "data.overlap=allow")
    config = earlier.read_config()  # As a release stored it.
    del config["data"]["overlap"]
    earlier.write_config(config, "train")
    earlier.history_file.unlink()
    again = run("eval", "again", "checkpoint=earlier")
    assert dev_ids(again) == dev_ids(earlier) != dev_ids(folder)
    assert leaks(again) == leaks(earlier) != []


@pytest.mark.parametrize(
    ("override", "select", "split"),
    [("seed=1", "last", "dev"), ("select=best", "best", "holdout"), ("patience=1", "best", "holdout")],
)
def test_a_scored_fold_selects_nothing(keys, override, select, split):
    results = run("train", "run", *keys, "data.folds=3", "data.fold=1", override).read_results()
    assert (results["selection"]["select"], results["objective_metric"]["split"]) == (select, split)
    assert results["examples"]["dev"] == 20


@pytest.mark.parametrize("source", ["model.pretrained=first/model", "distill.teacher=first"])
def test_what_trained_an_earlier_run_is_not_held_out(keys, source, monkeypatch):
    trained = set(range(60)) - dev_ids(run("train", "first", *keys))
    write_lines(Path("tickets.jsonl"), tickets(100))
    with monkeypatch.context() as patch:
        signal_in_step(patch, 1)
        second = run("train", "second", *keys, source, status=143)
    Path("first/trained_on.npz").write_bytes(b"")  # The second run has what it needs.
    assert main(["train", "resume=second"]) == 0
    assert len(dev_ids(second)) == 10
    assert not dev_ids(second) & trained
    assert dev_ids(run("eval", "again", "checkpoint=second")) == dev_ids(second)
    assert dev_ids(run("train", "third", *keys, "model.pretrained=second", "data.seed=5")) == dev_ids(second)


def test_a_run_without_a_record_has_its_train_split_read_again_or_is_refused(keys, capsys):
    first = run("train", "first", *keys)
    first.history_file.unlink()
    keys += [f"data.train={write_lines(Path('more.jsonl'), tickets(100))}", "model.pretrained=first"]
    assert dev_ids(run("train", "second", *keys)) <= dev_ids(first) | set(range(60, 100))
    write_lines(Path("tickets.jsonl"), tickets(70))
    assert "data.dev=FILE" in refusal(capsys, "train", *keys, "logger=csv")
    assert "data.dev=FILE" in refusal(capsys, "eval", "checkpoint=first", "logger=csv")


def test_a_teacher_that_has_seen_all_of_a_holdout_is_refused(keys, capsys):
    run("train", "teacher", *keys)
    keys += ["data.holdout=0.2", "logger=csv"]
    assert "trained on 54 of these 54" in refusal(capsys, "train", *keys, "distill.teacher=teacher")
    wary = run("train", "wary", *keys)
    student = run("train", "student", *keys, "distill.teacher=wary")
    assert dev_ids(student, "holdout") == dev_ids(wary, "holdout")


def test_eval_counts_the_texts_that_trained_the_model_and_holds_none_of_them_out(keys):
    trained = set(range(60)) - dev_ids(run("train", "run", *keys))
    write_lines(Path("tickets.jsonl"), tickets(100))
    assert not dev_ids(run("eval", "grown", "checkpoint=run")) & trained
    write_lines(Path("test.jsonl"), tickets(30, first=50))
    scored = run("eval", "test", "checkpoint=run", "data.test=test.jsonl")
    assert scored.read_results()["inputs"]["test"]["texts_also_in_train"] == len(trained - set(range(50)))
    assert leaks(scored)


def test_a_finished_run_does_not_stand_for_edited_data(keys, capsys):
    command = ["train", *keys, "logger=csv", "out=run", "resume=auto"]
    assert main(command) == main(command) == 0
    write_lines(Path("tickets.jsonl"), tickets(61))
    assert "data changed since" in refusal(capsys, *command)
    Path("tickets.jsonl").unlink()
    assert main(["train", "resume=run"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mlm", "asr", "rank"])
def test_the_same_data_is_never_taken_for_changed(own_task, kind):
    command = "pretrain" if kind == "mlm" else "train"
    first = run(command, "run", *own_task(kind), "data.limit=6")
    assert main([command, "resume=run"]) == 0
    refuse_changed_data(run("eval", "scored", f"checkpoint={first.path}"), "")


@pytest.mark.slow
def test_a_finished_grid_does_not_stand_for_edited_data(keys, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = ["train", "-m", *keys, "logger=csv", "seed=range(1)", "out=grid"]
    assert main(command) == main(command) == 0
    write_lines(Path("tickets.jsonl"), tickets(61))
    assert "overwrite=true" in refusal(capsys, *command)


def test_a_grid_with_nothing_to_learn_in_a_corner_starts_no_job(keys, capsys):
    weights = [f"distill.{name}=1,0" for name in ("alpha", "beta", "gamma")]
    assert "nothing to learn from" in refusal(capsys, "train", "-m", *keys, *weights, "out=grid")
    assert not Path("grid").exists()


def test_a_teacher_of_another_task_and_keys_that_nothing_reads_are_refused(keys, capsys):
    run("train", "teacher", *keys, "task.name=moods")
    keys += ["logger=csv"]
    assert "add task.name=moods" in refusal(capsys, "train", *keys, "distill.teacher=teacher")
    run("train", "student", *keys, "distill.teacher=teacher", "task.name=moods")
    shutil.copy("tickets.jsonl", "dev.jsonl")
    assert "data.holdout" in refusal(capsys, "train", *keys, "data.dev=dev.jsonl", "data.dev_share=0.2")
    assert "distill.alpha" in refusal(capsys, "train", *keys, "distill.alpha=0", "distill.temperature=3")


def test_a_search_does_not_go_on_with_edited_data(keys, capsys):
    run("train", "search/trial_000", *keys)
    write_lines(Path("tickets.jsonl"), tickets(61))
    search = ["train", "-m", *keys, "logger=csv", "lr=interval(1e-5,1e-3)", "out=search"]
    assert "data changed since" in refusal(capsys, *search)
