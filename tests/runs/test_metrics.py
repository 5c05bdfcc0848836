import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from bertlab.runs.metrics import scorer

ORACLES = {
    "accuracy": metrics.accuracy_score,
    "f1": lambda labels, predicted: metrics.f1_score(labels, predicted, labels=["b"], average="macro"),
    "macro_f1": lambda labels, predicted: metrics.f1_score(labels, predicted, average="macro"),
    "matthews": metrics.matthews_corrcoef,
    "pearson": lambda labels, predicted: stats.pearsonr(labels, predicted).statistic,
    "spearman": lambda labels, predicted: stats.spearmanr(labels, predicted).statistic,
}


@pytest.mark.parametrize("name", ORACLES)
def test_weighted_scores_equal_the_reference_on_the_drawn_examples(name):
    random = np.random.default_rng(0)
    if name in ("pearson", "spearman"):
        labels = random.integers(6, size=40).astype(float)
        predicted = (labels + random.normal(size=40)).round()  # Both have ties.
    else:
        labels = np.array([*random.choice(["a", "b", "c"], 39), "rare"])  # Some resamples lack a class.
        predicted = np.where(random.random(40) < 0.6, labels, random.choice(["a", "b"], 40))
    rows = [{"prediction": p, "label": label} for p, label in zip(predicted, labels, strict=True)]
    draws = random.integers(40, size=(12, 40))
    weights = np.array([np.bincount(draw, minlength=40) for draw in draws], dtype=float)
    scores = scorer(rows, name, positive="b")(weights)
    assert scores == pytest.approx([ORACLES[name](labels[draw], predicted[draw]) for draw in draws])


def test_a_span_f1_is_the_mean_of_the_examples_own_scores():
    rows = [{"prediction": "x", "answers": ["x y"], "f1": f1} for f1 in (1.0, 0.4, 0.0)]
    score = scorer(rows, "f1")
    assert score(np.array([[1.0, 2.0, 0.0]])) == pytest.approx([0.6])


@pytest.mark.parametrize("name", ["f1", "matthews", "pearson", "spearman"])
def test_a_constant_prediction_scores_zero(name):
    rows = [{"prediction": 0, "label": label} for label in (0, 1, 0)]
    assert scorer(rows, name)(np.ones((1, 3))) == [0]


@pytest.mark.parametrize("average", ["micro", "macro"])
def test_f1_over_sets_of_labels_equals_scikit_learn_on_the_drawn_examples(average):
    random, names = np.random.default_rng(0), np.array(["a", "b", "c", "never"])
    true, predicted = random.random((2, 30, 4)) < [0.5, 0.3, 0.05, 0]
    lines = [
        {"prediction": names[one].tolist(), "label": names[label].tolist(), "scores": dict.fromkeys(names)}
        for one, label in zip(predicted, true, strict=True)
    ]
    weights = random.multinomial(30, np.ones(30) / 30, size=8).astype(float)
    expected = [
        metrics.f1_score(true, predicted, average=average, sample_weight=row, zero_division=0)
        for row in weights
    ]
    assert scorer(lines, f"{average}_f1")(weights) == pytest.approx(expected)


def test_a_metric_that_the_lines_do_not_give_has_no_scorer():
    assert scorer([{"prediction": "a", "label": "a"}], "within_one") is None
