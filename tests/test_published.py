"""Public checkpoints on real data, against figures that stock transformers gives."""

import pytest

from tests.running import run

pytestmark = pytest.mark.real_data


def test_distilbert_gets_794_of_872_on_sst2(real_data):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    results = run("eval", "run", "task=sst2", f"checkpoint={model}", f"data.dir={real_data}").read_results()
    assert results["examples"]["dev"] == 872
    assert round(results["objective"] * 872) == 794


def test_distilbert_on_xquad(real_data):
    model, file = "distilbert/distilbert-base-cased-distilled-squad", real_data / "squad/xquad/xquad.en.json"
    scores = run("eval", "run", "task=squad", f"checkpoint={model}", f"data.dev={file}").read_results()[
        "metrics"
    ]["dev"]
    assert (scores["exact_match"], scores["f1"]) == pytest.approx((0.700, 0.815), abs=0.003)


def test_bert_tiny_on_mrpc_is_level_with_the_trainer(real_data):
    results = run("train", "run", "task=mrpc", "model=bert_tiny", f"data.dir={real_data}").read_results()
    assert results["metrics"]["dev"]["accuracy"] > 0.70  # Always answering 1 gives 0.684 and 0.812.
    assert results["metrics"]["dev"]["f1"] > 0.815


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        ("no-nsp", {"mlm_loss": 2.2712, "mlm_accuracy": 0.6032}),
        ("nsp", {"mlm_loss": 2.3632, "mlm_accuracy": 0.5781, "nsp_accuracy": 104 / 107}),
    ],
)
def test_bert_base_on_the_older_tools_shards(real_data, shards, expected):
    arguments = ["checkpoint=google-bert/bert-base-uncased", f"data.dir={real_data / 'hdf5-legacy' / shards}"]
    scores = run("eval", "run", "task=mlm", *arguments).read_results()["metrics"]["dev"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-3)
