import numpy as np
import pytest
from scipy import stats

from bertlab.reports import bootstrap
from bertlab.reports.comparison import Comparison, render
from tests.reports.fake_runs import EXAMPLES, scored, write_run


def runner_up(folder):
    return Comparison.of([folder]).rankings[0].rows[1]


def test_the_interval_agrees_with_scipy_and_is_repeatable(tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "_WEIGHTS_AT_ONCE", 300 * EXAMPLES)  # Several blocks, the last short.
    write_run(tmp_path / "a", wrong=range(20))
    write_run(tmp_path / "b", wrong=range(10, 45), lr=1)
    correct = [~np.isin(np.arange(EXAMPLES), wrong) for wrong in (range(20), range(10, 45))]
    expected = stats.bootstrap([correct[0] * 1.0 - correct[1]], np.mean, method="percentile", rng=0)
    lead = runner_up(tmp_path).lead
    assert lead.size == pytest.approx(0.15)
    assert (lead.low, lead.high) == pytest.approx(expected.confidence_interval, abs=0.015)
    assert runner_up(tmp_path).lead == lead


@pytest.mark.parametrize(("wrong", "verdict"), [(range(38), "beyond noise"), (range(50, 88), "within noise")])
def test_pairing_tells_a_consistent_lead_from_a_lucky_one_of_the_same_size(tmp_path, wrong, verdict):
    write_run(tmp_path / "a", wrong=range(30))
    write_run(tmp_path / "b", wrong=wrong, lr=1)
    assert f"lead of 8.00 over the second row is {verdict}" in render(Comparison.of([tmp_path]), "table")


@pytest.mark.parametrize(("errors", "beyond_noise"), [((30, 30, 30), True), ((5, 5, 80), False)])
def test_a_lead_that_rests_on_one_seed_is_noise(tmp_path, errors, beyond_noise):
    for seed, count in enumerate(errors):
        write_run(tmp_path / f"a{seed}", wrong=range(10), seed=seed)
        write_run(tmp_path / f"b{seed}", wrong=range(count), seed=seed, lr=1)
    lead = runner_up(tmp_path).lead
    assert (lead.size, lead.beyond_noise) == (pytest.approx(0.2), beyond_noise)


def test_a_lower_score_leads_when_the_objective_is_minimised(tmp_path):
    for lr, loss in enumerate([2.0, 0.5]):
        folder = write_run(tmp_path / str(lr), lr=lr, results=scored("loss", loss, maximize=False))
        folder.write_predictions("dev", [{"id": index, "loss": loss} for index in range(5)])
    row = runner_up(tmp_path)
    assert (row.name, row.lead.size, row.lead.beyond_noise) == ("0", 1.5, True)


@pytest.mark.parametrize("damaged", ["a", "b"])
@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text.replace('"id": 7,', '"id": 700,'), "scored on different examples"),
        (lambda text: text.replace('"prediction": "0"', '"prediction": "1"'), "do not give its recorded"),
        (lambda text: text[:-9], "no readable dev predictions"),
        (lambda text: "", "no readable dev predictions"),
    ],
)
def test_unusable_predictions_give_a_reason_and_no_verdict(tmp_path, damaged, damage, reason):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", wrong=range(30), lr=1)
    file = tmp_path / damaged / "predictions/dev.jsonl"
    file.write_text(damage(file.read_text()))
    row = runner_up(tmp_path)
    assert row.lead is None
    assert reason in row.untested


def test_macro_f1_over_sets_of_labels_is_tested_from_the_saved_predictions(tmp_path):
    for lr, (guess, score) in enumerate([(["a", "b"], 1.0), (["a"], 0.5)]):
        folder = write_run(tmp_path / str(lr), lr=lr, results=scored("macro_f1", score))
        line = {"label": ["a", "b"], "prediction": guess, "scores": {"a": 0.9, "b": 0.5}}
        folder.write_predictions("dev", [{"id": index, **line} for index in range(5)])
    row = runner_up(tmp_path)
    assert row.untested is None
    assert (row.lead.size, row.lead.beyond_noise) == (0.5, True)
