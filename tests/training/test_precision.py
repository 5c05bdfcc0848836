"""precision=auto, and bf16 on a CPU."""

import pytest
import torch

from bertlab.training.runtime import precision
from bertlab.training.runtime.precision import Precision
from tests.contract.test_contract import GRADIENTS
from tests.gpu.test_commands import first_moments
from tests.running import ROOT, finish, run, start


def with_units(monkeypatch, **units):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: units)
    precision._mention_once.cache_clear()


@pytest.mark.parametrize(
    ("units", "name"),
    [({}, "32-true"), ({"avx512_bf16": True}, "bf16-mixed"), ({"amx_bf16": True}, "bf16-mixed")],
)
def test_auto_on_a_cpu(monkeypatch, units, name):
    with_units(monkeypatch, **units)
    assert Precision.choose("auto", torch.device("cpu")).name == name


@pytest.mark.parametrize(
    ("generation", "name"), [((6, 1), "32-true"), ((7, 5), "16-mixed"), ((9, 0), "bf16-mixed")]
)
def test_auto_on_a_gpu(monkeypatch, generation, name):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: generation)
    assert Precision.choose("auto", torch.device("cuda")).name == name


@pytest.mark.parametrize("has_units", [False, True])
def test_a_32_bit_run_mentions_idle_units_once(own_task, monkeypatch, capsys, has_units):
    with_units(monkeypatch, avx512_bf16=has_units)
    run("train", "run", *own_task(), "distill.alpha=1")  # With its teacher, these are two runs.
    assert capsys.readouterr().err.count("precision=auto") == has_units


@pytest.mark.slow
@pytest.mark.parametrize(("command", "kind"), [("train", "qa"), ("pretrain", "mlm")])
def test_bf16_strays_from_32_bits_about_as_far_as_the_plain_path_does(own_task, monkeypatch, command, kind):
    with_units(monkeypatch, avx512_bf16=True)
    ways = {"exact": [], "plain": ["precision=auto", "model.packed=false"], "packed": ["precision=auto"]}
    exact, plain, packed = (
        first_moments(run(command, name, *own_task(kind), *GRADIENTS, *keys)) for name, keys in ways.items()
    )
    assert 0 < (packed - exact).norm() < 3 * (plain - exact).norm()


def test_a_host_script_runs_once(own_task):
    host = f"import runpy; print('the host'); runpy.run_path({str(ROOT / 'train.py')!r}, run_name='__main__')"
    status, output = finish(start("-u", "-c", host, "--cfg", "job"))
    assert (status, output.count("the host")) == (0, 1), output
