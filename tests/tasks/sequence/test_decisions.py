"""Class weights, calibrated confidence, and windows over long texts."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from scipy.special import softmax
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_class_weight

import bertlab
from bertlab.cli import main
from bertlab.data.features import cached_features
from bertlab.data.texts import TextExample
from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.runs.scores import precision_by_coverage
from bertlab.tasks import Classification, Regression
from bertlab.tasks.calibration import TemperatureFit
from bertlab.tasks.registry import create_task
from bertlab.tasks.windows import MOST_TOKENS
from tests import tiny
from tests.contract.test_contract import GRADIENTS, assert_same_gradients, curve
from tests.running import refusal, run
from tests.test_docs import blocks

NAMES = ["a", "b c", "稀"]
LENGTH, OVERLAP = 14, 3


def features(task, labels):
    """Rows with distinct texts."""
    examples = [TextExample(n, str(name), None, label, "") for n, (name, label) in enumerate(labels.items())]
    encoded = task.encode(examples, InputEncoder(tiny.wordpiece(), 16))
    return cached_features([list(labels.items())], task.row_columns, lambda: [encoded], {})


def tickets(count, seed):
    """Lopsided classes, in texts of one to five windows."""
    rng = random.Random(seed)
    return [
        {"text": tiny.sentence(rng, 45), "label": NAMES[[0, 0, 1, 0, 0, 2, 1][n % 7]]} for n in range(count)
    ]


def window_logits(folder, texts):
    """The mean over the windows that the tokenizer itself makes, by transformers' own forward."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    cut = {"max_length": LENGTH, "stride": OVERLAP, "truncation": True, "return_overflowing_tokens": True}
    inputs = tokenizer(texts, padding=True, return_tensors="pt", **cut)
    owners = inputs.pop("overflow_to_sample_mapping")
    logits = model(**inputs).logits.detach()
    assert len(logits) > 2 * len(texts)
    return torch.stack([logits[owners == number].mean(0) for number in range(len(texts))])


@pytest.fixture(scope="module")
def keys(tmp_path_factory, tiny_bert):
    folder = tmp_path_factory.mktemp("tickets")
    files = [
        f"data.{split}={tiny.write_lines(folder / f'{split}.jsonl', tickets(14, seed))}"
        for seed, split in enumerate(["train", "dev", "test"])
    ]
    task = ["task=classify", "task.windows=true", "task.class_weights=balanced", "task.metrics=[accuracy]"]
    sizes = [f"data.max_length={LENGTH}", "batch_size=14", "epochs=1", "fit_head=false"]
    return [*task, *files, f"model.pretrained={tiny_bert}", *sizes, *GRADIENTS]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, keys):
    """Its weights stand still, so its model is the one that gave the training loss."""
    return run("train", tmp_path_factory.mktemp("decisions") / "run", *keys)


def test_the_loss_is_torchs_with_scikit_learns_weights_on_the_mean_of_the_windows(trained):
    texts, labels = zip(*(row.values() for row in tickets(14, 0)), strict=True)
    weights = compute_class_weight("balanced", classes=np.array(NAMES), y=labels)
    loss = torch.nn.CrossEntropyLoss(torch.tensor(weights).float())
    expected = loss(
        window_logits(trained.model, list(texts)), torch.tensor([NAMES.index(one) for one in labels])
    )

    assert float(curve(trained)[-1]["train/loss"]) == pytest.approx(expected.item(), rel=1e-5)
    assert trained.read_config()["task"]["class_weights"] == "balanced"
    assert trained.read_results()["inputs"]["train"]["truncated_share"] == 0


@pytest.mark.parametrize("student", [[], ["distill=labels_only", "distill.gamma=1"]])
def test_gradients_do_not_depend_on_the_batch_split_and_a_students_labels_are_weighted(
    keys, trained, student
):
    assert_same_gradients(run("train", "split", *keys, "micro_batch_size=3", *student), trained)


def test_a_student_imitates_the_mean_of_its_teachers_windows(keys, trained):
    taught = [f"distill.teacher={trained.path}", "distill.beta=0", "distill.gamma=0", "epochs=2"]
    student = run("train", "student", *keys, *taught, "micro_batch_size=3", "distill.start=teacher")
    assert float(curve(student)[-1]["train/loss"]) == pytest.approx(0, abs=1e-5)


def test_eval_and_predict_give_transformers_scores_and_the_stored_confidence(keys, trained):
    texts = [row["text"] for row in tickets(14, 2)]
    logits = window_logits(trained.model, texts).double().numpy()
    stored = json.loads((trained.model / "calibration.json").read_text("utf-8"))
    offsets = stored["weight_share"] * np.log([stored["class_weights"][name] for name in NAMES])
    confidence = softmax(logits / stored["temperature"] - offsets, 1)[range(14), logits.argmax(1)]
    again = run("eval", "again", f"checkpoint={trained.path}", "split=test", "batch_size=3")
    scored = [tiny.read_lines(one.predictions_file("test")) for one in (trained, again)]

    for lines in (*scored, bertlab.load(trained.path, batch_size=5).predict(texts)):
        scores = [list(line["scores"].values()) for line in lines]
        np.testing.assert_allclose(scores, softmax(logits, 1), atol=1e-5)
        np.testing.assert_allclose([line["confidence"] for line in lines], confidence, atol=1e-5)
    assert [line["text"] for line in scored[0]] == texts


@pytest.mark.slow
def test_the_documented_server_agrees_with_predict(trained, capsys):
    assert main(["export", f"checkpoint={trained.path}", "out=served"]) == 0
    assert "average their logits" not in capsys.readouterr().err
    server, text = {}, "the red cat runs near a blue river " * 5
    exec(blocks("docs/classification.md", "python")[-1], server)
    (expected,) = bertlab.load(trained.path).predict(text)
    assert server["classify"](text) == (
        expected["prediction"],
        pytest.approx(expected["confidence"], abs=1e-4),
    )


def test_windows_can_be_switched_in_eval(keys):
    plain = run("train", "plain", *keys, "task.windows=false")
    results = run("eval", "whole", "checkpoint=plain", "task.windows=true").read_results()
    assert results["inputs"]["dev"]["truncated_share"] == 0
    assert plain.read_config()["task"]["windows"] is None


@pytest.mark.parametrize("budgets", [None, Budgets(3, 8)])
@pytest.mark.parametrize("long_side", [0, 1])
def test_of_a_pair_the_long_text_has_windows_and_the_other_stands_in_each(budgets, long_side):
    tokenizer, cached = tiny.wordpiece(), ["first", "second"][long_side]
    task = Classification(name="c", labels=NAMES, windows=True, cached=cached)
    texts = ["what cat runs", " ".join(tiny.WORDS)][:: 1 if long_side else -1]
    encoder = InputEncoder(tokenizer, LENGTH, budgets if long_side or not budgets else Budgets(8, 3))
    (encoded,) = task.encode([task.example_from(texts, 0)], encoder)
    cut = {"truncation": f"only_{cached}", "max_length": LENGTH, "stride": 2}
    expected = tokenizer(*texts, return_overflowing_tokens=True, **cut).input_ids

    assert (len(expected), encoded.truncated) == (3, False)
    assert encoded.rows[0]["input_ids"] == [token for window in expected for token in window]
    if budgets:
        parts = task.cached_parts(encoder.tokenize([texts[long_side]])[0], encoder)
        assert parts == [window[5:-1] if long_side else window[1:-5] for window in expected]


@pytest.mark.parametrize("task", [Classification(name="c", labels=NAMES, windows=True), Regression(name="r")])
def test_a_huge_cell_is_counted_as_cut_and_an_empty_one_has_a_window(task):
    given = ["the cat " * 2_000_000, "", ("", ""), ("the cat", "")]
    huge, *empty = task.encode(
        [task.example_from(one, 0) for one in given], InputEncoder(tiny.wordpiece(), 64)
    )
    assert (huge.truncated, len(huge.record["text"]), huge.record["text"][-1]) == (True, 1000, "…")
    assert len(huge.rows[0]["input_ids"]) < 1.5 * MOST_TOKENS
    assert [(len(one.rows[0]["segment_lengths"]), one.truncated) for one in empty] == [(2, False)] * 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("{a:2,B_C:0.5}", {"a": 2, "b c": 0.5}),
        ("{稀: 3}", {"稀": 3}),
        (".a=4", {"a": 4}),
        ({"b c": np.float32(2)}, {"b c": 2}),
    ],
)
def test_weights_are_given_by_any_spelling_of_a_class(keys, given, expected):
    keys = [key for key in keys if "class_weights" not in key]
    if isinstance(given, str):
        folder = run("train", "run", *keys, f"task.class_weights{'=' * (given[0] == '{')}{given}").path
    else:
        folder = bertlab.train(*keys, "logger=csv", task={"class_weights": given}).path
    assert json.loads((folder / "model/calibration.json").read_text("utf-8"))["class_weights"] == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("{bc:2}", "Did you mean b c"),
        ("{a:1,A:2}", "more than once"),
        ("{a:0}", "greater than 0"),
        ("even", "'balanced'"),
    ],
)
def test_bad_weights_are_refused(keys, capsys, given, message):
    assert message in refusal(capsys, "train", *keys, "logger=csv", f"task.class_weights={given}")


def test_windows_that_are_off_or_unset_make_the_same_task():
    node = {"_target_": "bertlab.tasks.Classification", "name": "c"}
    assert create_task(node | {"windows": False}).as_node() == create_task(node).as_node()


def test_the_temperature_is_scikit_learns():
    rng = np.random.default_rng(0)
    true = rng.integers(4, size=4000)
    inputs = rng.normal(size=(4000, 20)) + np.eye(20)[true]
    model = LogisticRegression(C=100).fit(inputs[:100], true[:100])  # On so few, it is far too sure.
    theirs = CalibratedClassifierCV(FrozenEstimator(model), method="temperature").fit(inputs, true)
    logits = model.decision_function(inputs)
    temperature = TemperatureFit(list(logits), list(true), "abcd", {}).on(np.arange(100, 4000)).temperature
    assert temperature > 2
    np.testing.assert_allclose(softmax(logits / temperature, 1), theirs.predict_proba(inputs), atol=0.03)


@pytest.mark.parametrize("bias", [0.3, 1])
def test_confidence_is_calibrated_however_far_class_weights_have_biased_the_logits(bias):
    rng, shares = np.random.default_rng(0), np.array([0.9, 0.08, 0.02])
    true = rng.choice(3, 3000, p=shares)
    exact = 1.5 * (rng.normal(size=(3000, 3)) + 1.5 * np.eye(3)[true]) + np.log(shares)  # By Bayes' rule.
    weights = dict(zip(NAMES, 1 / (3 * shares), strict=True))
    logits = 2 * (exact + bias * np.log(list(weights.values())))
    task = Classification(name="c", labels=NAMES, class_weights=weights)
    scores = task.score(features(task, {n: NAMES[one] for n, one in enumerate(true)}), list(logits), "dev")

    truth = softmax(exact, 1)[range(3000), logits.argmax(1)]
    assert np.abs([line["confidence"] for line in scores.predictions] - truth).mean() < 0.015
    assert np.abs(softmax(logits, 1).max(1) - truth).mean() > 0.03
    for row in precision_by_coverage(scores.predictions)[:20]:
        assert row["precision"] == pytest.approx(row["mean_confidence"], abs=0.015)


def test_a_rows_own_label_never_decides_its_confidence():
    task, logits = Classification(name="c", labels=NAMES), list(3 * np.eye(3)[[0] * 20])
    right, wrong = (features(task, dict.fromkeys(range(20), "a") | {0: label}) for label in ("a", "稀"))
    fitted = task.score(wrong, logits, "dev").calibration
    other = features(task, dict.fromkeys(range(20, 40), "a"))

    def confidence(task, rows):
        return [line["confidence"] for line in task.score(rows, logits, "dev").predictions]

    assert confidence(task, right)[0] == confidence(task, wrong)[0] < 1
    assert confidence(task, right) != confidence(task, wrong) == confidence(task.calibrated(fitted), wrong)
    expected = softmax(logits[0] / fitted.temperature)[0]
    assert confidence(task.calibrated(fitted), other) == pytest.approx([expected] * 20)


@pytest.mark.parametrize(("logit", "predicted"), [(0, "a"), (-30, "b c"), (1e4, "a"), (np.nan, "a")])
def test_a_useless_model_is_still_scored(logit, predicted):
    task = Classification(name="c", labels=NAMES)
    scores = task.score(
        features(task, dict.fromkeys(range(9), "a")), [np.array([logit, 0.0, 0.0])] * 9, "dev"
    )
    is_right, coverage = predicted == "a", precision_by_coverage(scores.predictions)
    assert scores.metrics["accuracy"] == is_right
    assert 0 < scores.calibration.temperature < np.inf
    if np.isnan(logit):  # It has no confidence to keep rows by, and nothing to fit.
        assert (coverage, scores.metrics["loss"], scores.calibration.temperature) == ([], None, 1)
    else:
        assert (coverage[0]["examples"], coverage[0]["precision"]) == (9, is_right)
    json.dumps([scores.metrics, scores.calibration.model_dump(), coverage], allow_nan=False)


def test_a_warning_names_the_classes_that_have_examples_and_are_never_predicted():
    task = Classification(name="c", labels=[*NAMES, "d", "absent"])
    rows = features(task, dict(enumerate(["a", "b c", "稀", "d", "d"])))
    (warning,) = task.score(rows, list(np.eye(5)[[0, 1, 0, 0, 0]]), "dev").warnings
    assert "examples: 'd' (2), '稀' (1). Try task.class_weights=balanced" in warning
    assert task.score(rows, list(np.eye(5)[[0, 1, 2, 3, 0]]), "dev").warnings == []
