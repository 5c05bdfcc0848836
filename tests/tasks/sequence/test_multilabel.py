"""Multi-label classification, against scikit-learn and transformers' pipeline."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

import bertlab
from bertlab.cli import main
from bertlab.runs.metrics import scorer
from bertlab.tasks import MultiLabel
from bertlab.tasks.calibration import fit_thresholds
from tests.running import run
from tests.tiny import read_lines, sentence, write_lines

LABELS = ["bird", "cat", "dog"]


def rows(count, seed):
    rng = random.Random(seed)
    texts = [f"{sentence(rng, 8)} {seed} {number}" for number in range(count)]
    noisy = ([name for name in LABELS if (name in text) != (rng.random() < 0.2)] for text in texts)
    return [{"text": text, "labels": labels} for text, labels in zip(texts, noisy, strict=True)]


def indicators(lines, key):
    return np.array([[name in line[key] for name in LABELS] for line in lines])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_bert):
    folder = tmp_path_factory.mktemp("multilabel")
    splits = enumerate(["train", "dev", "test"])
    data = [f"data.{name}={write_lines(folder / f'{name}.jsonl', rows(100, seed))}" for seed, name in splits]
    return run(
        "train",
        folder / "run",
        "task=multilabel",
        f"model.pretrained={tiny_bert}",
        "lr=3e-3",
        "batch_size=10",
        "epochs=12",
        "select=last",
        "model.dropout=0",
        *data,
    )


def thresholds_of(trained):
    return json.loads((trained.model / "calibration.json").read_text())["thresholds"]


def decided(lines, thresholds):
    return [[name for name in LABELS if line["scores"][name] >= thresholds[name]] for line in lines]


@pytest.mark.slow
@pytest.mark.parametrize("average", ["micro", "macro"])
def test_f1_is_scikit_learns(trained, average):
    lines, metric = read_lines(trained.predictions_file("dev")), f"{average}_f1"
    both = indicators(lines, "label"), indicators(lines, "prediction")
    assert (
        0
        < trained.read_results()["metrics"]["dev"][metric]
        == pytest.approx(f1_score(*both, average=average))
    )
    weights = np.arange(100.0) % 3
    expected = f1_score(*both, average=average, sample_weight=weights)
    assert scorer(lines, metric)(weights[None]) == pytest.approx([expected])


@pytest.mark.slow
def test_stored_thresholds_decide_in_test_predict_and_export(trained):
    thresholds, lines = thresholds_of(trained), read_lines(trained.predictions_file("test"))
    assert [line["prediction"] for line in lines] == decided(lines, thresholds)
    assert decided(lines, thresholds) != decided(lines, dict.fromkeys(LABELS, 0.5))
    predicted = bertlab.load(trained.path).predict([row["text"] for row in rows(100, 2)])
    assert [line["prediction"] for line in predicted] == decided(lines, thresholds)
    assert main(["export", f"checkpoint={trained.path}", "out=served"]) == 0
    assert json.loads(Path("served/export.json").read_text())["thresholds"] == thresholds


def test_no_row_is_scored_with_thresholds_that_it_fitted(trained):
    lines = read_lines(trained.predictions_file("dev"))
    assert [line["prediction"] for line in lines] != decided(lines, thresholds_of(trained))
    shuffled = write_lines(Path("again.jsonl"), rows(100, 1)[::-1])
    again = read_lines(
        run("eval", "out", f"checkpoint={trained.path}", f"data.dev={shuffled}").predictions_file("dev")
    )
    assert [line["prediction"] for line in again] != decided(again, thresholds_of(trained))


def test_a_given_threshold_replaces_the_fitted_ones(trained):
    lines = read_lines(
        run("eval", "out", f"checkpoint={trained.path}", "task.threshold=0.3").predictions_file("dev")
    )
    assert [line["prediction"] for line in lines] == decided(lines, dict.fromkeys(LABELS, 0.3))


def test_the_pipeline_gives_the_same_scores(trained):
    (theirs,) = transformers.pipeline("text-classification", str(trained.model), top_k=None)(["a red cat"])
    (own,) = bertlab.load(trained.path).predict("a red cat")
    assert own["scores"] == pytest.approx({one["label"]: one["score"] for one in theirs}, abs=1e-5)


@pytest.mark.slow
def test_a_student_without_labels_inherits_the_thresholds(trained):
    Path("raw.txt").write_text("\n".join(row["text"] for row in rows(40, 3)))
    student = run("train", "out", f"distill.teacher={trained.path}", "distill.unlabelled=raw.txt", "lr=0")
    assert thresholds_of(student) == thresholds_of(trained)
    assert student.read_results()["metrics"]["dev"]["agreement"] == 1


def test_thresholds_reach_the_best_f1_of_a_search():
    rng = np.random.default_rng(0)
    chances = rng.beta([1, 1], [2, 12], (4000, 2))
    truth = rng.random(chances.shape) < chances
    fitted = f1_score(truth, chances >= fit_thresholds(chances, truth, "macro_f1"), average=None)
    searched = np.max([f1_score(truth, chances >= one, average=None) for one in np.arange(1, 20) / 20], 0)
    assert (fitted > searched - 0.005).all()


def test_imitation_is_each_labels_kl_divergence():
    own, taught = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    coins = (torch.distributions.Bernoulli(logits=one / 2) for one in (taught, own))
    expected = 4 * torch.distributions.kl_divergence(*coins).mean(1).sum()
    torch.testing.assert_close(MultiLabel(name="multilabel").imitation_loss(own, taught, None, 2.0), expected)
