"""Unlabelled inputs, the student's own schedule, and the search for the number of separated layers."""

import csv
import json
from pathlib import Path

import pytest
import torch
import yaml

import bertlab
from bertlab.cli import main
from bertlab.distill.student import Student
from bertlab.models.packed.network import PackedNetwork
from bertlab.runs.folder import RunFolder
from tests.contract.test_contract import GRADIENTS, assert_same_gradients, curve, signal_in_step
from tests.distill.test_loss import weights
from tests.running import assert_same_weights, checkpoint, refusal, run
from tests.tiny import examples, read_lines, save_model, write_lines

KINDS = ["classify", "regress", "qa", "choice"]
LABELS = ("label", "answers", "answer")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, own_task):
    folder = tmp_path_factory.mktemp("teachers")
    return lambda kind: (
        RunFolder(folder / kind) if (folder / kind).exists() else run("train", folder / kind, *own_task(kind))
    )


def unlabelled(kind, count=20, seed=5):
    rows = [
        {key: value for key, value in row.items() if key not in LABELS} for row in examples(kind, count, seed)
    ]
    return write_lines(Path(f"unlabelled_{seed}.jsonl"), rows)


def without(arguments, *keys):
    return [one for one in arguments if one.partition("=")[0] not in keys]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_unlabelled_rows_reach_the_teachers_terms_and_not_the_labels(own_task, teacher, kind):
    common = [*own_task(kind), f"distill.teacher={teacher(kind).path}", *GRADIENTS, "batch_size=999"]
    alone = run("train", "alone", *common)
    mixed = run("train", "mixed", *common, f"distill.unlabelled={unlabelled(kind)}")
    assert mixed.read_results()["examples"] == {"train": 11, "unlabelled": 20, "dev": 7}
    rows = [curve(one)[-1] for one in (mixed, alone)]
    assert float(rows[0]["train/label_loss"]) == pytest.approx(float(rows[1]["train/label_loss"]), rel=1e-5)
    assert float(rows[0]["train/state_loss"]) != pytest.approx(float(rows[1]["train/state_loss"]), rel=1e-4)
    split = run("train", "split", *common, f"distill.unlabelled={unlabelled(kind)}", "micro_batch_size=1")
    assert_same_gradients(split, mixed)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sep_layers"), [*((kind, 2) for kind in KINDS), ("classify", 0)])
def test_a_teacher_and_a_file_without_labels_are_enough(teacher, kind, sep_layers):
    keys = [f"distill.teacher={teacher(kind).path}", f"distill.unlabelled={unlabelled(kind, 40)}"]
    student = run("train", "run", *keys, f"distill.sep_layers={sep_layers}", "data.dev_share=0.25", "lr=0")
    results, lines = student.read_results(), read_lines(student.predictions_file("dev"))
    assert results["examples"] == {"train": 30, "dev": 10}
    assert list(results["metrics"]["dev"]) == ["agreement"]
    assert student.read_config()["data"]["train"] is None
    if kind != "regress":
        assert results["objective"] == sum(line["prediction"] == line["teacher"] for line in lines) / 10
    if not sep_layers:  # It is its teacher.
        assert results["objective"] == results["distillation"]["retained"] == 1
    assert main(["compare", "runs=run"]) == 0
    assert len(bertlab.load("run").predict(read_lines(unlabelled(kind, 3)) if kind != "choice" else [])) in (
        0,
        3,
    )


def test_with_a_labelled_dev_file_such_a_student_gets_the_tasks_own_scores(own_task, teacher):
    keys = [f"distill.teacher={teacher('classify').path}", f"distill.unlabelled={unlabelled('classify')}"]
    results = run("train", "run", *without(own_task(), "data.train"), *keys).read_results()
    assert results["examples"] == {"train": 20, "dev": 7}
    assert results["distillation"]["teacher"]["objective"] == teacher("classify").read_results()["objective"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "qa", "choice"])
def test_logits_that_are_worked_out_once_teach_the_same(own_task, teacher, kind, monkeypatch):
    keys = [
        *own_task(kind),
        f"distill.teacher={teacher(kind).path}",
        f"distill.unlabelled={unlabelled(kind)}",
    ]
    keys += [*GRADIENTS, "distill.beta=0", "distill.epochs=3"]
    seen, forward = [], PackedNetwork.forward

    def counting(network, batch, *rest):
        seen.append(batch.token_count * (type(network) is PackedNetwork))  # The student is of a subclass.
        return forward(network, batch, *rest)

    monkeypatch.setattr(PackedNetwork, "forward", counting)
    monkeypatch.setattr(
        "bertlab.workflows.train.measured_speedup", lambda *_: 1.0
    )  # It runs the teacher too.
    once, tokens = run("train", "once", *keys), sum(seen)
    seen.clear()

    monkeypatch.setattr(Student, "_stand_in", lambda _, teacher, *rest, **keys: teacher.network)
    assert_same_gradients(once, run("train", "live", *keys))
    assert sum(seen) == 3 * tokens


@pytest.mark.slow
def test_a_student_can_have_its_own_schedule(own_task):
    def steps_and_rate(out, *overrides):
        folder = run("train", out, *without(own_task(), "lr", "epochs"), "schedule=constant", *overrides)
        return folder.read_results()["steps"], float(curve(folder)[-1]["train/lr"])

    assert steps_and_rate("default", "distill.sep_layers=2") == (9, 2e-5)
    assert steps_and_rate("own", "distill.epochs=2", "distill.lr=1e-3") == (6, 1e-3)
    assert len(list(Path("outputs/teachers").glob("*/results.json"))) == 1
    assert steps_and_rate("given", "distill.sep_layers=2", "epochs=1", "lr=1e-4") == (3, 1e-4)
    assert main(["train", "-cp", "own", "epochs=1", "out=repeated"]) == 0
    assert RunFolder(Path("repeated")).read_results()["steps"] == 3


def test_the_papers_recipes_keep_to_it(capsys):
    assert main(["train", "--cfg", "job", "experiment=deformer_squad_base"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["distill"]["join"] == "plain"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classify", "qa"])
def test_layouts_share_one_teacher(own_task, kind):
    for length in (4, 9):
        run("train", str(length), *own_task(kind), "distill.sep_layers=2", f"task.query_length={length}")
    assert len(list(Path("outputs/teachers").glob("*/results.json"))) == 1


@pytest.mark.slow
def test_auto_ends_as_the_chosen_run_with_a_table_and_a_plot_and_can_be_resumed(
    own_task, monkeypatch, capsys
):
    keys = [*own_task("qa"), "distill.sep_layers=auto", "distill.keep=50"]  # Out of reach, so it tries all.
    unbroken = run("train", "unbroken", *keys)
    assert "sep_layers-1" in capsys.readouterr().out
    results = unbroken.read_results()
    search = results["distillation"]["search"]
    with (unbroken.path / "sep_layers.csv").open() as file:
        assert [(row["sep_layers"], float(row["speedup"]) > 0) for row in csv.DictReader(file)] == [
            ("1", True),
            ("2", True),
        ]
    assert (unbroken.path / "sep_layers.png").read_bytes().startswith(b"\x89PNG")
    assert any("No distill.sep_layers keeps" in warning for warning in results["warnings"])
    layout = json.loads((unbroken.model / "config.json").read_text())["bertlab"]["decomposition"]
    assert layout["sep_layers"] == search["chosen"]
    assert len(list(Path("outputs/teachers").glob("*/results.json"))) == 1
    assert (
        run("eval", "again", "checkpoint=unbroken").read_results()["metrics"]["dev"]["f1"]
        == results["objective"]
    )

    with monkeypatch.context() as patch:
        signal_in_step(patch, 2)
        broken = run("train", "broken", *keys, status=143)
    assert checkpoint(broken.candidate("sep_layers-2"))["global_step"] == 2
    assert main(["train", "resume=broken"]) == 0
    for k in ("sep_layers-1", "sep_layers-2"):
        assert_same_weights(broken.candidate(k), unbroken.candidate(k))


def test_auto_stops_at_the_first_k_that_is_enough(own_task):
    folder = run("train", "run", *own_task(), "distill.sep_layers=auto", "distill.keep=0.01")
    assert [one["sep_layers"] for one in folder.read_results()["distillation"]["search"]["candidates"]] == [2]
    assert not torch.tensor(bertlab.load("run").predict([("a cat", "a dog")])[0]["scores"]["no"]).isnan()


def test_a_teacher_from_elsewhere_needs_its_task_named(teacher, capsys, tiny_bert):
    assert "task=classify" in refusal(
        capsys, "train", f"distill.teacher={tiny_bert}", "distill.unlabelled=x.csv"
    )


def test_the_joint_layers_of_a_matching_student_learn_faster(own_task, teacher):
    """Adam's first step moves each weight by its rate."""
    keys = [
        f"distill.teacher={teacher('classify').path}",
        "max_steps=1",
        "schedule=constant",
        "schedule.warmup=0",
    ]
    student = run("train", "run", *own_task(), *keys, "optim.weight_decay=0", "optim.eps=1e-12")
    own, taught = weights(student), weights(teacher("classify"))
    for layer, rate in enumerate([1e-3, 1e-3, 5e-3]):
        name = f"bert.encoder.layer.{layer}.output.dense.weight"
        assert (own[name] - taught[name]).abs().median() == pytest.approx(rate, rel=1e-2)


def test_half_the_layers_are_half_the_flops_and_the_speed_up_is_measured_beside_them(own_task, tmp_path):
    model = save_model(tmp_path / "two", num_hidden_layers=2)
    keys = [f"model.pretrained={model}", "distill.sep_layers=0", "model.num_hidden_layers=1"]
    figures = run("train", "run", *own_task(), *keys).read_results()["distillation"]
    assert figures["flop_speedup"] == pytest.approx(2)
    assert figures["speedup"] > 0


def test_a_decomposed_model_refuses_another_layout(own_task, capsys):
    keys = [*own_task("qa"), "distill=labels_only", "logger=csv"]
    run("train", "first", *keys, "distill.sep_layers=1", "task.query_length=4", "max_steps=1")
    further = ["train", *keys, "model.pretrained=first", "task.query_length=9"]
    assert "Give task.query_length=4" in refusal(capsys, *further)


def test_a_student_does_not_learn_from_the_texts_that_score_it(own_task, teacher):
    both = write_lines(
        Path("both.jsonl"),
        [*read_lines(unlabelled("classify", 7, seed=1)), *read_lines(unlabelled("classify"))],
    )
    keys = [f"distill.teacher={teacher('classify').path}", f"distill.unlabelled={both}", "data.dev_size=3"]
    assert run("train", "run", *own_task(), *keys).read_results()["examples"] == {
        "train": 11,
        "unlabelled": 20,
        "dev": 3,
    }
