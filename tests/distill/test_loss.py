"""The loss, the student's start, and the shared teacher."""

import csv
import json
import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.data.features import collate
from bertlab.data.tokenizer import InputEncoder
from bertlab.distill.loss import Distillation, LossWeights
from bertlab.models.io.load import build_network
from bertlab.tasks import Classification, Regression
from tests import tiny
from tests.running import assert_same_weights, checkpoint, refusal, run


@pytest.mark.parametrize("task", [Classification(name="c", labels=["a", "b", "c"]), Regression(name="r")])
def test_the_terms_follow_their_definitions(task):
    config, tokenizer = tiny.config_and_tokenizer("bert", num_labels=len(task.head.labels) or 1)
    models = [transformers.BertForSequenceClassification(config).eval() for _ in range(2)]
    student, teacher = (build_network(deepcopy(model), tokenizer, "sequence") for model in models)
    texts = ["the cat", "a dog runs near the river", "red"]
    encoded = task.encode([task.example_from(text, 0) for text in texts], InputEncoder(tokenizer, 32))
    batch = collate([example.rows[0] for example in encoded])
    criterion = Distillation(task, LossWeights(1.0, 1.0, 1.0, 3.0), student, teacher, first_layer=1).train()
    terms = criterion(student(batch.inputs, criterion.keep_states), batch)
    means = {term: total / criterion.counts(batch)[term] for term, total in terms.items()}

    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    own, taught = (model(**inputs, output_hidden_states=True) for model in models)
    p, q = (taught.logits / 3).softmax(1), (own.logits / 3).softmax(1)
    logit = (
        9 * (p * (p / q).log()).sum(1).mean()
        if task.has_classes
        else (own.logits - taught.logits).square().mean()
    )
    differences = torch.stack(own.hidden_states[2:]) - torch.stack(taught.hidden_states[2:])
    torch.testing.assert_close(means["logit"], logit)
    torch.testing.assert_close(
        means["state"], differences[:, inputs["attention_mask"].bool()].square().mean()
    )
    assert not teacher.training
    assert not list(criterion.parameters())


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, own_task):
    return run("train", tmp_path_factory.mktemp("teacher"), *own_task(), "epochs=3")


def weights(folder):
    return load_file(next(folder.model.glob("*.safetensors")))


@pytest.mark.slow
def test_the_loss_is_the_weighted_sum_and_the_results_compare_both(own_task, teacher, capsys):
    folder = run(
        "train", "run", *own_task(), f"distill.teacher={teacher.path}", "distill.gamma=0", "log_every=1"
    )
    assert "alpha=1.1, beta=4.0, gamma=0.0, temperature=2.0, sep_layers=2" in capsys.readouterr().err
    with folder.metrics_file.open() as file:
        row = {key: float(value) for key, value in list(csv.DictReader(file))[-1].items()}
    assert row["train/label_loss"] > 0.1
    assert row["train/loss"] == pytest.approx(1.1 * row["train/logit_loss"] + 4 * row["train/state_loss"])
    results = folder.read_results()
    comparison = results["distillation"]
    assert comparison["retained"] == pytest.approx(results["objective"] / teacher.read_results()["objective"])
    assert (
        comparison["student"]["cached_flops_per_example"] < comparison["teacher"]["flops_per_example"] / 1.5
    )
    added = checkpoint(folder)["state_dict"].keys() ^ checkpoint(teacher)["state_dict"].keys()
    assert added == {"network.model.bert.matching.vectors"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "copied"),
    [
        ("teacher", {"embeddings", "0", "1", "2", "pooler", "classifier"}),
        ("upper", {"2"}),
        ("pretrained", set()),
    ],
)
def test_where_the_student_starts(own_task, teacher, start, copied):
    student = run(
        "train", "run", *own_task(), f"distill.teacher={teacher.path}", f"distill.start={start}", "lr=0"
    )
    own, taught = weights(student), weights(teacher)
    same = [
        name.removeprefix("bert.").removeprefix("encoder.layer.")
        for name in own
        if name in taught and torch.equal(own[name], taught[name])
    ]
    assert {name.partition(".")[0] for name in same} == copied


def test_a_shallower_student_takes_evenly_spaced_layers(own_task, teacher):
    shallow = ["distill.sep_layers=0", "model.num_hidden_layers=2", "lr=0"]
    student = run("train", "run", *own_task(), f"distill.teacher={teacher.path}", *shallow)
    name = "bert.encoder.layer.{}.output.dense.weight"
    for own, taught in [(0, 1), (1, 2)]:
        assert torch.equal(weights(student)[name.format(own)], weights(teacher)[name.format(taught)])
    assert (
        transformers.AutoModelForSequenceClassification.from_pretrained(
            student.model
        ).config.num_hidden_layers
        == 2
    )


def test_a_student_takes_its_teachers_architecture_unless_told_otherwise(own_task, teacher):
    overrides = [one for one in own_task() if not one.startswith("model.")]
    student = run("train", "run", *overrides, f"distill.teacher={teacher.path}")
    assert student.read_config()["model"]["pretrained"] == teacher.read_config()["model"]["pretrained"]


@pytest.mark.slow
def test_one_teacher_serves_runs_with_the_same_data_and_settings(own_task):
    teachers = Path("outputs/teachers")
    run("train", "labels_only", *own_task(), "distill.alpha=0", "distill.beta=0")
    assert not teachers.exists()
    first = run("train", "first", *own_task(), "distill.alpha=0.5")
    (results,) = teachers.glob("*/results.json")
    written = results.stat().st_mtime_ns
    assert_same_weights(run("train", "again", *own_task(), "distill.alpha=0.5"), first)
    run(
        "train",
        "other_weights",
        *own_task(),
        "distill.alpha=1.1",
        "distill.sep_layers=1",
        "micro_batch_size=2",
    )
    assert [file.stat().st_mtime_ns for file in teachers.glob("*/results.json")] == [written]
    run("train", "other_split", *own_task(), "distill.alpha=0.5", "data.holdout=0.3")
    assert sorted(
        json.loads(file.read_text())["examples"]["train"] for file in teachers.glob("*/results.json")
    ) == [8, 11]


def test_a_decomposed_model_does_not_load_as_an_ordinary_one(own_task, capsys):
    folder = run("train", "run", *own_task(), "distill=labels_only")
    with pytest.raises(ValueError, match="bertlab-decomposed"):
        transformers.AutoModelForSequenceClassification.from_pretrained(folder.model)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.BertForSequenceClassification.from_pretrained(folder.model)
    assert "is a decomposed model" in refusal(capsys, "train", *own_task(), "model.pretrained=run")
    assert "itself decomposed" in refusal(capsys, "train", *own_task(), "distill.teacher=run")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["distill.sep_layers=3"], "must meet"),
        (["distill.alpha=0", "distill.beta=0", "distill.gamma=0"], "nothing to learn"),
        (["distill.sep_layers=0", "distill.positions=restart"], "sep_layers is 0"),
        (["distill.sep_layers=1", "data.text=text"], "has one text"),
        (["distill.sep_layers=1", "model.packed=false"], "need the packed path"),
        (["distill.sep_layers=0", "distill.join=match"], "sep_layers is 0"),
        (["distill.teacher=any", "distill.epochs=1", "max_steps=2"], "only one of them"),
        (["distill.keep=0.9"], "sep_layers=auto"),
        (["distill=labels_only", "distill.sep_layers=auto"], "auto needs a teacher"),
        (["distill=labels_only", "distill.unlabelled=more.csv"], "unlabelled needs a teacher"),
        (["distill.unlabelled=missing.csv"], "missing.csv"),
        (["data.train=null", "distill.unlabelled=more.csv"], "Give distill.teacher"),
        (["distill.alpha=-1"], "distill.alpha=-1"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_teacher_is_trained(
    own_task, capsys, overrides, message
):
    assert message in refusal(capsys, "train", *own_task(), *overrides)
    assert not Path("outputs/teachers").exists()


@pytest.mark.parametrize(
    ("model_type", "labels", "message"),
    [
        ("roberta", ["maybe", "no", "yes"], "only its logits can teach"),
        ("bert", ["bad", "fair", "good"], "has the labels bad"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(own_task, capsys, model_type, labels, message):
    tiny.save_model(
        "other", model_type, transformers.AutoModelForSequenceClassification, id2label=dict(enumerate(labels))
    )
    assert message in refusal(capsys, "train", *own_task(), "distill.teacher=other", "distill.beta=1")


def test_a_decomposed_model_trains_further_from_its_own_weights_and_layout(own_task, teacher, capsys):
    first = run(
        "train",
        "first",
        *own_task(),
        "distill=labels_only",
        "distill.sep_layers=1",
        "distill.positions=restart",
        "task.cached=first",
        "task.query_length=9",
    )
    further = [*own_task(), "data.max_length=null", f"model.pretrained={first.path}", "lr=0"]
    assert "distill.teacher=" in refusal(capsys, "train", *further, "distill.alpha=1")
    second = run("train", "second", *further, f"distill.teacher={teacher.path}")
    torch.testing.assert_close(weights(second), weights(first), atol=0, rtol=0)
    assert second.read_results()["metrics"] == first.read_results()["metrics"]


def test_a_narrower_student_gets_a_pretrained_teacher_of_full_size(own_task, tiny_bert):
    narrow = [f"model.base={tiny_bert}", "model.pretrained=null", "model.hidden_size=8"]
    run("train", "run", *own_task(), *narrow, "distill.sep_layers=0", "lr=0")
    (taught,) = Path("outputs/teachers").glob("*/model")
    words = [
        transformers.AutoModel.from_pretrained(folder).get_input_embeddings().weight
        for folder in (taught, tiny_bert)
    ]
    assert torch.equal(*words)


def test_weights_that_the_user_chose_are_not_replaced_by_the_teachers(own_task, teacher):
    adapted = run("train", "adapted", *own_task(), "seed=1")
    student = run(
        "train", "run", *own_task(), "model.pretrained=adapted", f"distill.teacher={teacher.path}", "lr=0"
    )
    own = weights(student)
    assert not own.pop("bert.matching.vectors").any()
    torch.testing.assert_close(own, weights(adapted), atol=0, rtol=0)


def test_a_recipe_that_names_no_model_leaves_the_student_its_teachers(teacher, tiny_bert, capsys):
    assert main(["train", "--cfg", "job", "experiment=fsdp", f"distill.teacher={teacher.path}"]) == 0
    assert f"pretrained: {tiny_bert}" in capsys.readouterr().out


@pytest.mark.parametrize(("share", "is_flagged"), [(0.5, True), (0.95, False)])
def test_a_student_that_falls_far_behind_is_flagged(own_task, teacher, share, is_flagged):
    overrides = [*own_task(), f"distill.teacher={shutil.copytree(teacher.path, 'teacher')}"]
    score = run("train", "first", *overrides).read_results()["objective"]
    results = teacher.read_results()
    results["metrics"]["dev"]["macro_f1"] = score / share
    Path("teacher/results.json").write_text(json.dumps(results))
    warnings = run("train", "second", *overrides).read_results()["warnings"]
    assert any("keeps only 50%" in warning for warning in warnings) == is_flagged
    assert any("fewer distill.sep_layers" in warning for warning in warnings) == is_flagged
