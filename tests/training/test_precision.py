"""The default precision, what a run keeps of it, and bf16 on a CPU."""

import json

import pytest
import torch

import bertlab
from bertlab.cli import main
from bertlab.training.runtime.precision import Precision
from tests.contract.test_contract import GRADIENTS, signal_in_step
from tests.gpu.test_commands import first_moments
from tests.running import ROOT, checkpoint, finish, run, start
from tests.tiny import examples, read_lines


def with_units(monkeypatch, **units):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)


@pytest.mark.parametrize(
    ("units", "name"),
    [({}, "32-true"), ({"avx512_bf16": True}, "bf16-mixed"), ({"amx_bf16": True}, "bf16-mixed")],
)
def test_auto_on_a_cpu(monkeypatch, units, name):
    with_units(monkeypatch, **units)
    assert Precision.choose("auto", torch.device("cpu")).name == name
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert Precision.choose("auto", torch.device("cpu")).name == "32-true"


@pytest.mark.parametrize(
    ("generation", "name"), [((6, 1), "32-true"), ((7, 5), "16-mixed"), ((9, 0), "bf16-mixed")]
)
def test_auto_on_a_gpu(monkeypatch, generation, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: generation)
    assert Precision.choose("auto", torch.device("cuda")).name == name


@pytest.mark.parametrize(("has_units", "name"), [(False, "32"), (True, "bf16")])
def test_fp16_on_a_cpu_is_replaced_with_one_line(own_task, monkeypatch, capsys, has_units, name):
    with_units(monkeypatch, avx512_bf16=has_units)
    folder = run("train", "run", *own_task(), "distill.alpha=1", "precision=16")  # Two runs, with a teacher.
    said = capsys.readouterr().err
    assert (said.count("emulate"), said.count(f"so {name} is used")) == (1, 1)
    assert folder.read_results()["environment"]["precision"].startswith(name)


def test_a_default_run_trains_in_bf16_and_reports_what_prediction_gives(own_task, monkeypatch, capsys):
    with_units(monkeypatch, avx512_bf16=True)
    folder = run("train", "run", *own_task("regress"))
    results = folder.read_results()
    assert results["environment"]["precision"] == "bf16-mixed"
    assert "precision" not in capsys.readouterr().err
    reported = [line["prediction"] for line in read_lines(folder.predictions / "dev.jsonl")]
    predicted = [
        line["prediction"] for line in bertlab.load(folder.path).predict(examples("regress", 7, seed=1))
    ]
    assert reported == pytest.approx(predicted, abs=1e-5)
    again = run("eval", "again", f"checkpoint={folder.path}").read_results()
    assert again["environment"]["precision"] == "32-true"
    assert again["metrics"]["dev"] == pytest.approx(results["metrics"]["dev"], abs=1e-5)


@pytest.mark.parametrize(
    ("first", "stored", "resuming"),
    [
        ([], None, ["resume=broken"]),
        (["precision=16"], None, ["resume=broken", "precision=16"]),
        (["precision=32"], None, None),  # The command of a release whose default that was.
        (["precision=16"], "16", ["resume=broken"]),  # Such a release stored the request.
        ([], "auto", ["resume=broken"]),
    ],
)
def test_a_run_resumes_in_its_precision_on_a_faster_cpu(own_task, monkeypatch, first, stored, resuming):
    with_units(monkeypatch)
    unbroken = run("train", "unbroken", *own_task())
    with monkeypatch.context() as patch:
        signal_in_step(patch, 1)
        broken = run("train", "broken", *own_task(), *first, status=143)
    if stored:
        broken.write_config(broken.read_config() | {"precision": stored}, "train")
    if stored == "16":
        broken.results_file.unlink()  # As after a kill.
    with_units(monkeypatch, avx512_bf16=True)
    if resuming:
        assert main(["train", *resuming]) == 0
    else:
        run("train", "broken", *own_task(), "resume=auto")
    torch.testing.assert_close(*(checkpoint(one)["state_dict"] for one in (broken, unbroken)), atol=0, rtol=0)


def test_passes_follow_a_program_that_has_enabled_tf32_and_leave_it_as_it_was():
    script = """
import json, torch
from bertlab.training.runtime.precision import Precision
torch.backends.fp32_precision = "tf32"
seen, matmul = [], torch.backends.cuda.matmul
with Precision("32-true", torch.device("cuda")).kernels():
    seen += [matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision]
seen.append(matmul.fp32_precision)
torch.backends.fp32_precision = "ieee"
print(json.dumps([*seen, matmul.fp32_precision]))
"""
    status, output = finish(start("-c", script))
    assert status == 0, output
    assert json.loads(output.splitlines()[-1]) == ["ieee", "ieee", "tf32", "ieee"]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "kind"), [("train", "qa"), ("pretrain", "mlm")])
def test_bf16_strays_from_32_bits_about_as_far_as_the_plain_path_does(own_task, monkeypatch, command, kind):
    with_units(monkeypatch, avx512_bf16=True)
    ways = {
        "exact": ["precision=32"],
        "plain": ["precision=auto", "model.packed=false"],
        "packed": ["precision=auto"],
    }
    exact, plain, packed = (
        first_moments(run(command, name, *own_task(kind), *GRADIENTS, *keys)) for name, keys in ways.items()
    )
    assert 0 < (packed - exact).norm() < 3 * (plain - exact).norm()


def test_a_host_script_runs_once(own_task):
    host = f"import runpy; print('the host'); runpy.run_path({str(ROOT / 'train.py')!r}, run_name='__main__')"
    status, output = finish(start("-u", "-c", host, "--cfg", "job"))
    assert (status, output.count("the host")) == (0, 1), output
