"""The default run on a few labelled rows, and what a team does with it next."""

import csv
import json
import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression

import bertlab
from bertlab.cli import main
from bertlab.models.mean_layer import MODEL_TYPES, add_mean_layer
from bertlab.runs.scores import wilson_interval
from bertlab.tasks.abstention import Familiar, least_confidence, precision_steps
from bertlab.tasks.sequence.linear import Problem
from tests import tiny
from tests.running import assert_same_weights, refusal, run

TOPICS = {
    "colour": ["red", "green", "blue"],
    "animal": ["cat", "dog", "bird"],
    "place": ["river", "hill", "house"],
    "deed": ["runs", "sleeps", "sings"],
}
OLD = list(TOPICS)[:3]
STRANGERS = [" ".join(random.Random(n).choices("0123456789+%", k=9)) for n in range(30)]


def rows(topics, each, seed=0):
    rng = random.Random(seed)
    return [
        {"text": " ".join(rng.choices(TOPICS[topic] * 3 + ["the", "a", "near"], k=9)), "label": topic}
        for _ in range(each)
        for topic in topics
    ]


def texts(examples):
    return [one["text"] for one in examples]


def accuracy(checkpoint, examples):
    answers = bertlab.load(checkpoint).predict(texts(examples))
    return np.mean([one["prediction"] == row["label"] for one, row in zip(answers, examples, strict=True)])


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A sentence encoder, whose first token knows little, as its attention is weak."""
    folder = tiny.save_model(tmp_path_factory.mktemp("encoder"), initializer_range=0.02)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    return folder


@pytest.fixture(scope="module")
def keys(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    train, test = (tiny.write_table(folder / f"{n}.csv", rows(OLD, 20, seed=n)) for n in range(2))
    return ["task=classify", f"data.train={train}", f"data.test={test}", f"model.pretrained={encoder}"]


@pytest.fixture(scope="module")
def trained(keys, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("trained"), *keys)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_first_token_of_the_added_layer_is_the_mean_in_transformers_own_forward(model_type):
    config, tokenizer = tiny.config_and_tokenizer(model_type)
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    if model_type == "mpnet":  # Its bias by distance would weigh the tokens.
        torch.nn.init.zeros_(model.base_model.encoder.relative_attention_bias.weight)
    batch = tokenizer(["the cat", "a red dog runs near the hill"], padding=True, return_tensors="pt")
    mask = batch["attention_mask"][..., None]
    states = model.base_model(**batch)[0]
    mean = (states * mask).sum(1) / mask.sum(1) + states[:, 0] / 100  # The residual keeps a trace of its own.
    add_mean_layer(model)
    first = model.base_model(**batch)[0][:, 0]
    torch.testing.assert_close(first, torch.layer_norm(mean, mean.shape[1:]), atol=1e-3, rtol=0)


def test_no_row_is_wasted_and_the_model_is_as_good_as_a_probe_made_with_other_libraries(trained, encoder):
    results, train, test = trained.read_results(), rows(OLD, 20), rows(OLD, 20, seed=1)
    assert results["examples"] == {"train": 60, "dev": 60, "test": 60}
    assert [line["text"] for line in tiny.read_lines(trained.predictions_file("dev"))] == texts(train)
    extract = transformers.pipeline("feature-extraction", str(encoder))
    fitted, scored = (
        np.array([np.mean(one[0], 0) for one in extract(texts(part))]) for part in (train, test)
    )
    labels = [row["label"] for row in train], [row["label"] for row in test]
    probe = LogisticRegression().fit(fitted, labels[0]).score(scored, labels[1])
    assert results["baselines"]["probe"]["test"]["accuracy"] == pytest.approx(probe, abs=0.04)
    assert results["metrics"]["test"]["accuracy"] >= probe - 0.02 > 0.9
    assert results["baselines"]["tfidf"]["dev"]["accuracy"] > 0.9
    assert results["learned"] and not results["warnings"]
    assert "no update of its layers" in results["recipe"]  # The head alone gets every fold right.


def test_transformers_pipeline_gives_the_same_answers(trained):
    inputs = texts(rows(OLD, 2, seed=2))
    theirs = transformers.pipeline("text-classification", str(trained.model), top_k=None)(
        inputs, batch_size=3
    )
    for own, scores in zip(bertlab.load(trained.path).predict(inputs), theirs, strict=True):
        assert own["scores"] == pytest.approx({one["label"]: one["score"] for one in scores}, abs=1e-4)


def test_with_random_labels_dev_shows_that_nothing_was_learnt_and_the_run_says_so_first(
    keys, tmp_path, capsys
):
    rng = random.Random(0)
    noise = [{"text": tiny.sentence(rng), "label": rng.choice(OLD)} for _ in range(36)]
    file = tiny.write_table(tmp_path / "noise.csv", noise)
    learnt_by_heart = run("train", "run", keys[0], keys[3], f"data.train={file}", "lr=3e-3", "epochs=15")
    assert accuracy(learnt_by_heart.path, noise) > 0.7 > 0.55 > learnt_by_heart.read_results()["objective"]
    assert "did not learn" in capsys.readouterr().out.strip().splitlines()[1]


def test_eval_gives_the_out_of_fold_answers_again_and_of_a_longer_file_scores_what_is_new(trained):
    again = run("eval", "again", f"checkpoint={trained.path}")
    own, theirs = (tiny.read_lines(one.predictions_file("dev")) for one in (again, trained))
    assert own == theirs
    longer = tiny.write_table(again.path / "longer.csv", rows(OLD, 20) + rows(OLD, 2, seed=3))
    new = run("eval", "new", f"checkpoint={trained.path}", f"data.train={longer}")
    assert texts(tiny.read_lines(new.predictions_file("dev"))) == texts(rows(OLD, 2, seed=3))


def test_a_resumed_run_keeps_its_folds_and_ends_the_same(trained, tmp_path, caplog):
    copy = type(trained)(shutil.copytree(trained.path, tmp_path / "copy"))
    for lost in (copy.results_file, copy.last_checkpoint, copy.model / "calibration.json"):
        lost.unlink()
    assert main(["train", f"resume={copy.path}"]) == 0
    assert "Fold 1" not in copy.log_file.read_text().rpartition("Recipe")[0].rpartition("Recipe")[2]
    assert_same_weights(copy, trained)
    assert copy.read_results()["metrics"] == trained.read_results()["metrics"]
    assert (copy.model / "calibration.json").read_bytes() == (trained.model / "calibration.json").read_bytes()


def test_the_layers_are_trained_where_that_helps_the_folds(keys, tmp_path):
    rng = random.Random(0)  # The mean of the words' vectors does not tell which of two came first.
    orders = [rng.sample(["cat", "dog"], 2) for _ in range(60)]
    examples = [
        {"text": " ".join([*own, *rng.choices(tiny.WORDS[6:], k=3)]), "label": own[0]} for own in orders
    ]
    file = tiny.write_table(tmp_path / "orders.csv", examples)
    results = run(
        "train", "run", keys[0], keys[3], f"data.train={file}", "lr=3e-3", "batch_size=16"
    ).read_results()
    assert results["steps"] == 40
    assert results["objective"] > results["baselines"]["probe"]["dev"]["macro_f1"] + 0.1


def test_a_key_that_the_user_sets_wins(keys):
    chosen = run("train", "run", *keys, "epochs=1", "lr=1e-5", "data.dev_share=0.2")
    assert (chosen.read_results()["examples"]["dev"], chosen.read_results()["steps"]) == (12, 2)
    assert (chosen.read_config()["lr"], chosen.read_config()["freeze_layers"]) == (1e-5, None)


@pytest.mark.parametrize("form", ["run", "export"])
def test_it_abstains_on_strange_texts_and_answers_most_real_ones(trained, form):
    checkpoint = trained.path if form == "run" else "export"
    assert form == "run" or main(["export", f"checkpoint={trained.path}", "out=export"]) == 0
    test, model = rows(OLD, 20, seed=1), bertlab.load(checkpoint)
    real = [one["abstain"] for one in model.predict(texts(test))]
    assert np.mean(real) < 0.2
    assert real == [line["abstain"] for line in tiny.read_lines(trained.predictions_file("test"))]
    assert all(one["abstain"] and one["prediction"] in OLD for one in model.predict(STRANGERS))


def test_no_row_can_be_worked_out_from_what_a_model_keeps():
    states = np.random.default_rng(0).normal(size=(15, 64)).astype(np.float32)
    familiar = Familiar.of({"lone": states[:1], "pair": states[1:3], "many": states[3:]})
    assert list(familiar.sizes) == ["pair", "many"]
    assert familiar.familiarity(states).max() < 0.95
    assert familiar.familiarity(states[3:].mean(0, keepdims=True)) == pytest.approx(1, abs=1e-3)


def test_a_wanted_precision_holds_on_new_rows_most_of_the_time():
    rng, held = np.random.default_rng(0), []
    for _ in range(100):
        confidence = rng.uniform(0.5, 1, 400)
        least = least_confidence(precision_steps(confidence, rng.random(400) < confidence), 0.85)
        held.append((least + 1) / 2)  # The true precision above that confidence.
    assert np.mean(np.array(held) >= 0.85) > 0.75 and np.median(held) < 0.89
    theirs = binomtest(37, 40).proportion_ci(method="wilson")
    assert wilson_interval(37, 40) == pytest.approx((theirs.low, theirs.high), abs=1e-4)


def test_a_precision_that_too_few_rows_vouch_for_makes_it_abstain(trained):
    strict = run("eval", "strict", f"checkpoint={trained.path}", "split=test", "task.min_precision=0.999")
    assert strict.read_results()["answered"]["test"]["coverage"] == 0


def test_a_model_learns_a_new_class_from_its_rows_alone_and_keeps_the_old_ones(trained, tmp_path):
    file = tiny.write_table(tmp_path / "new.csv", rows(["deed"], 20))
    later = run("train", "later", "task=classify", f"data.train={file}", f"model.pretrained={trained.path}")
    for topic in TOPICS:
        assert accuracy(later.path, rows([topic], 20, seed=1)) >= 0.9
    assert (
        np.mean([one["abstain"] for one in bertlab.load(later.path).predict(texts(rows(OLD, 20, 1)))]) < 0.4
    )


def test_eval_counts_a_label_that_the_model_lacks_as_wrong(trained, tmp_path, capsys):
    known, unknown = rows(OLD, 20, seed=1), rows(["deed"], 15)
    file = tiny.write_table(tmp_path / "both.csv", known + unknown)
    results = run("eval", "eval", f"checkpoint={trained.path}", f"data.test={file}").read_results()
    assert results["metrics"]["test"]["accuracy"] == pytest.approx(accuracy(trained.path, known) * 60 / 75)
    assert "15 rows of test, with 'deed'" in results["warnings"][0]
    only = tiny.write_table(tmp_path / "only.csv", unknown)
    assert "No label of test" in refusal(capsys, "eval", f"checkpoint={trained.path}", f"data.test={only}")


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_labels_and_scores_start_from_their_probe_too(task, encoder, tmp_path):
    rng = random.Random(0)
    words = [rng.choices(["red", "cat", "the", "a", "hill"], k=5) for _ in range(48)]
    label = {
        "multilabel": lambda own: sorted({*own} & {"red", "cat"}),
        "regress": lambda own: 1e4 * own.count("red"),
    }
    examples = [{"text": " ".join(own), "label": label[task](own)} for own in words]
    file = tiny.write_lines(tmp_path / "rows.jsonl", examples)
    folder = run(
        "train", "run", f"task={task}", f"data.train={file}", f"model.pretrained={encoder}", "epochs=1"
    )
    results = folder.read_results()
    probe = results["baselines"]["probe"]["dev"][results["objective_metric"]["name"]]
    assert results["objective"] > probe - 0.05 > 0.8
    assert all(one["abstain"] for one in bertlab.load(folder.path).predict(STRANGERS))


def test_a_tagger_gets_enough_updates(own_task, capsys):
    given = [key for key in own_task("tag") if not key.startswith(("epochs", "batch_size"))]
    assert run("train", "run", *given).read_results()["steps"] == 30  # As many epochs as it may have.


def test_a_probe_has_a_logit_for_a_class_without_rows():
    vectors = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    for classes in ([0, 3], [0, 1, 3]):
        targets = np.array(classes)[vectors[:, : len(classes)].argmax(1)]
        answers = Problem(targets, 4, np.ones(40)).probe(vectors)(vectors).argmax(1)
        assert set(answers) == set(classes) and np.mean(answers == targets) > 0.85


def test_audit_puts_flipped_labels_first_and_names_conflicting_copies(encoder, tmp_path, capsys):
    examples = [row | {"id": f"r{number}"} for number, row in enumerate(rows(OLD, 20))]
    for number in (4, 17, 30):
        examples[number]["label"] = OLD[(number + 1) % 3]
    examples.append({"text": examples[0]["text"].upper(), "label": "place", "id": "=copy"})
    file = tiny.write_table(tmp_path / "rows.csv", examples)
    command = "audit", f"data.train={file}", "data.id=id", f"model.pretrained={encoder}", "out=audit"
    assert main(list(command)) == 0
    with (tmp_path / "audit/suspects.csv").open(encoding="utf-8-sig", newline="") as opened:
        found = {row["id"]: row for row in csv.DictReader(opened)}
    assert set(list(found)[:4]) == {"r4", "r17", "r30", "'=copy"} and len(found) == 61
    assert (found["r4"]["label"], found["r4"]["suggested"]) == ("place", "animal")
    assert [name for name, row in found.items() if row["conflicts_with"]] == ["'=copy", "r0"]
    assert "=copy (place) against r0" in capsys.readouterr().out
    assert "may hold your corrections" in refusal(capsys, *command)


def test_a_few_new_rows_leave_abstention_on_and_own_epochs_forget_no_class(trained, tmp_path):
    file = tiny.write_table(tmp_path / "new.csv", rows(["deed"], 8))
    keys = "task=classify", f"data.train={file}", f"model.pretrained={trained.path}", "epochs=3", "lr=2e-3"
    later = run("train", "later", *keys)
    assert accuracy(later.path, rows(OLD, 20, seed=1)) >= 0.9
    assert all(one["abstain"] for one in bertlab.load(later.path).predict(STRANGERS))


def test_a_run_names_the_classes_that_it_cannot_keep(trained, tmp_path):
    file = tiny.write_table(tmp_path / "new.csv", rows(["deed", "colour"], 6, seed=4))
    keys = f"data.train={file}", f"model.pretrained={trained.path}", "model.num_hidden_layers=2", "epochs=1"
    shorter = run("train", "shorter", "task=classify", *keys, "data.dev_share=0.25")
    assert any("starting model's animal, place" in one for one in shorter.read_results()["warnings"])
    assert accuracy(shorter.path, rows(["deed", "colour"], 10, seed=1)) >= 0.9


def test_a_student_gets_its_teachers_mean_layer_and_a_tagger_loses_it(trained, keys, own_task, tmp_path):
    dev = tiny.write_table(tmp_path / "dev.csv", rows(OLD, 5, seed=5))
    student = run("train", "student", *keys[:2], f"data.dev={dev}", f"distill.teacher={trained.path}", "lr=0")
    own, taught = (load_file(one.model / "model.safetensors") for one in (student, trained))
    torch.testing.assert_close(own, taught)
    tagger = run("train", "tagger", *own_task("tag"), f"model.pretrained={trained.path}")
    assert (
        transformers.AutoConfig.from_pretrained(tagger.model).num_hidden_layers
        == tiny.SIZES["num_hidden_layers"]
    )


def test_out_of_fold_answers_stand_only_for_the_inputs_that_they_came_from(trained, capsys):
    assert "trained on all" in refusal(capsys, "eval", f"checkpoint={trained.path}", "data.max_length=5")


def test_a_text_that_all_groups_share_does_not_score_itself(keys, tmp_path):
    examples = [row | {"who": n % 6} for n, row in enumerate(rows(OLD, 6))]
    examples += [{"text": "runs sings sleeps", "label": "deed", "who": n} for n in range(6)]
    file = tiny.write_table(tmp_path / "groups.csv", examples)
    folder = run("train", "run", keys[0], keys[3], f"data.train={file}", "data.group=who", "epochs=1")
    assert folder.read_results()["classes"]["dev"]["deed"]["recall"] == 0
    assert "deed" not in json.loads((folder.model / "calibration.json").read_text())["familiar"]["sizes"]
