"""Each command with each switch, against the plain path. A CPU runs all of it but the graphs themselves."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import bertlab
from bertlab.cli import main
from tests.contract.test_contract import signal_in_step
from tests.models.test_score_bias import CONFIGS as SCORE_BIAS
from tests.running import checkpoint, run
from tests.tiny import PACKED, examples, read_lines, save_model, write_lines

pytestmark = pytest.mark.slow

# With a rate of 0, Adam's first moment is a mean of the last gradients.
GRADIENTS = ["model.dropout=0", "lr=0", "max_steps=12", "validate_every=12", "optim.betas=[0.5,0.5]"]
GRADIENTS += ["optim.loss_scale.initial=256"]
SWITCHES = {
    "grouped": ["flash_attention=false"],
    "flash": ["flash_attention=true", "cuda_graphs=false"],
    "graphs": ["cuda_graphs=true"],
}
JOBS = {
    "classify": ("train", "classify", ["freeze_layers=1"]),
    "choice": ("train", "choice", ["micro_batch_size=2"]),
    "student": ("train", "qa", ["distill.sep_layers=2", "distill.join=match", "distill.start=pretrained"]),
    "tag": ("train", "tag", []),
    "multilabel": ("train", "multilabel", []),
    "rank": ("train", "rank", []),
    "embedding": ("train", "regress", ["task=embedding", "micro_batch_size=2"]),
    "lora": ("train", "classify", ["lora.rank=2"]),
    "mlm": ("pretrain", "mlm", ["task.masking=stored"]),
    "ngrams": ("pretrain", "mlm", ["task.masking=stored", "model.ngrams=ngrams.txt"]),
}


def fast_on(device):
    return [f"accelerator={device}", "precision=16"]  # A CPU falls back to 32.


def first_moments(folder):
    return torch.cat(
        [state["exp_avg"].flatten() for state in checkpoint(folder)["optimizer"]["state"].values()]
    )


@pytest.mark.parametrize("job", JOBS)
def test_every_switch_gives_the_gradients_and_scores_of_32_bits_on_a_cpu(device, flash_kernel, own_task, job):
    command, kind, overrides = JOBS[job]
    Path("ngrams.txt").write_text("red cat\nthe dog\nbird runs\nblue river\n")
    arguments = [*own_task(kind), *overrides, *GRADIENTS]
    plain = [] if job in ("student", "ngrams") else ["model.packed=false"]
    expected = run(command, "plain", *arguments, *plain, "flash_attention=false")
    exact, tolerance = first_moments(expected), 2e-2 if device.type == "cuda" else 1e-4
    for name, fast_paths in SWITCHES.items():
        folder = run(command, name, *arguments, *fast_on(device), *fast_paths)
        taken = folder.read_results()["environment"]  # The check would hide a wrong kernel from this test.
        assert (taken["flash_attention"], taken["cuda_graphs"]) == (name != "grouped", name == "graphs")
        assert (first_moments(folder) - exact).norm() < tolerance * exact.norm(), name
        losses = [one.read_results()["metrics"]["dev"]["loss"] for one in (folder, expected)]
        assert losses[0] == pytest.approx(losses[1], rel=tolerance), name


@pytest.mark.parametrize("model_type", [*PACKED[1:], "modernbert", *SCORE_BIAS])
def test_every_architecture_gives_the_gradients_of_32_bits_on_a_cpu(
    device, flash_kernel, own_task, model_type
):
    model = save_model("model", model_type, **SCORE_BIAS.get(model_type, {}))
    arguments = [*own_task(), f"model.pretrained={model}", *GRADIENTS]
    exact = first_moments(run("train", "plain", *arguments, "model.packed=false"))
    graphs = model_type not in SCORE_BIAS
    folder = run("train", "fast", *arguments, *fast_on(device), f"cuda_graphs={graphs}")
    assert folder.read_results()["environment"]["cuda_graphs"] == graphs
    assert (first_moments(folder) - exact).norm() < (2e-2 if device.type == "cuda" else 1e-4) * exact.norm()


def test_a_resumed_run_draws_the_dropout_of_an_unbroken_one(device, flash_kernel, own_task, monkeypatch):
    """After the break, passes run directly that the unbroken run replays."""
    arguments = [*own_task(), *GRADIENTS, "model.dropout=0.3", *fast_on(device), "cuda_graphs=true"]
    unbroken = first_moments(run("train", "unbroken", *arguments))
    with monkeypatch.context() as patch:
        signal_in_step(patch, 10)
        broken = run("train", "broken", *arguments, status=143)
    assert main(["train", "resume=broken"]) == 0
    assert (first_moments(broken) - unbroken).norm() <= 1e-3 * unbroken.norm()


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_benchmark_counts_flops_through_the_flash_kernel(device, flash_kernel, own_task, mode):
    options = [f"mode={mode}", "steps=6", "scored_examples=4", "distill.sep_layers=2", "cuda_graphs=true"]
    options.append("precision=auto")
    results = run("benchmark", "run", *own_task("qa"), *fast_on(device), *options).read_results()
    assert 1 <= results["benchmark"]["counted_flops_ratio"] < 3
    assert len(flash_kernel) <= 1, "some pass ran outside autocast"


@pytest.mark.gpu
def test_inference_commands_give_the_answers_of_a_cpu(own_task):
    student = run("train", "student", *own_task("regress"), "distill.sep_layers=2").path
    rows = examples("regress", 9)
    file, scores, vectors = write_lines(Path("input.jsonl"), rows), {}, {}
    for name in ("cpu", "cuda"):
        options = [f"checkpoint={student}", *fast_on(name)]
        assert main(["index", *options, f"input={file}", "data.text=text_pair", f"out=index_{name}"]) == 0
        assert main(["predict", *options, f"input={file}", f"index=index_{name}", f"out={name}"]) == 0
        assert main(["eval", *options, "logger=csv", f"out=eval_{name}"]) == 0
        scores[name] = [line["prediction"] for line in read_lines(Path(name, "predictions.jsonl"))]
        scores[name].append(
            json.loads(Path(f"eval_{name}/results.json").read_text())["metrics"]["dev"]["loss"]
        )
        vectors[name] = bertlab.embed(student, [row["text"] for row in rows], device=name, precision=16)
    assert scores["cuda"] == pytest.approx(scores["cpu"], rel=2e-2, abs=2e-2)
    np.testing.assert_allclose(vectors["cuda"], vectors["cpu"], atol=2e-2)


@pytest.mark.gpu
def test_32_bits_are_32_bits_in_convolutions_too_and_the_process_keeps_its_flags():
    from bertlab.training.runtime.precision import Precision

    signal, kernel = torch.randn(8, 256, 500, device="cuda"), torch.randn(256, 256, 11, device="cuda")
    exact, before = torch.conv1d(signal.double(), kernel.double()), torch.backends.cudnn.allow_tf32
    with Precision.choose("32", torch.device("cuda")).kernels():
        assert (torch.conv1d(signal, kernel) - exact).norm() < 1e-5 * exact.norm()
    assert torch.backends.cudnn.allow_tf32 == before
