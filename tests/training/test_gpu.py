"""What only a CUDA device can show."""

import pytest
import torch

from tests.running import checkpoint, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "name", "tolerance"),
    [("32", "32-true", 1e-4), ("tf32", "tf32", 1e-2), ("16", "16-mixed", 1e-2), ("bf16", "bf16-mixed", 5e-2)],
)
@pytest.mark.parametrize("kind", ["classify", "qa", "choice"])
def test_training_follows_the_cpu(own_task, kind, precision, name, tolerance):
    if precision in ("tf32", "bf16") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or newer")
    overrides = [*own_task(kind), "model.dropout=0", "lr=1e-5", "max_steps=12", "select=last"]
    expected = run("train", "cpu", *overrides).read_results()
    folder = run("train", "gpu", *overrides, "accelerator=cuda", f"precision={precision}")
    results = folder.read_results()
    assert results["environment"]["precision"] == name
    assert bool(checkpoint(folder)["scaler"]) == (precision == "16")
    assert results["skipped_updates"] < results["steps"]
    assert results["metrics"]["dev"]["loss"] == pytest.approx(
        expected["metrics"]["dev"]["loss"], rel=tolerance
    )
