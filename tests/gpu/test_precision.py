"""What only a CUDA device can show."""

import pytest
import torch

from tests.running import checkpoint, run

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("precision", "name", "tolerance"),
    [("32", "32-true", 1e-4), ("tf32", "tf32", 2e-2), ("16", "16-mixed", 2e-2), ("bf16", "bf16-mixed", 1e-1)],
)
@pytest.mark.parametrize("kind", ["classify", "qa", "choice"])
def test_training_follows_the_cpu(own_task, kind, precision, name, tolerance):
    if precision in ("tf32", "bf16") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or newer")
    # With a rate of 0, Adam's first moment is a mean of the last gradients.
    overrides = [*own_task(kind), "model.dropout=0", "lr=0", "max_steps=30", "optim.betas=[0.5,0.5]"]
    overrides += ["optim.clip_norm=null", "optim.loss_scale.initial=1024"]
    expected = run("train", "cpu", *overrides)
    folder = run("train", "gpu", *overrides, "accelerator=cuda", f"precision={precision}")
    assert folder.read_results()["environment"]["precision"] == name
    assert bool(checkpoint(folder)["scaler"]) == (precision == "16")
    own, exact = (
        torch.cat([state["exp_avg"].flatten() for state in checkpoint(one)["optimizer"]["state"].values()])
        for one in (folder, expected)
    )
    assert (own - exact).norm() < tolerance * exact.norm()
