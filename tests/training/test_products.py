"""NumPy's products in place of PyTorch's."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bertlab.training import products
from tests.running import checkpoint, refusal, run


@pytest.fixture
def numpy_calls(monkeypatch):
    calls, matmul = [], np.matmul
    monkeypatch.setattr(np, "matmul", lambda *given, **options: calls.append(matmul(*given, **options)))
    monkeypatch.setattr(products, "_SMALLEST", 100)
    yield calls
    products._numpy_kernels()._destroy()
    products._numpy_kernels.cache_clear()


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_and_scale_gives_the_exact_product(numpy_calls, seed):
    products.use_products_of("numpy")
    torch.manual_seed(seed)
    rows, inner, columns = torch.randint(5, 30, (3,)).tolist()
    lefts = [torch.randn(rows, inner), torch.randn(inner, rows).T, torch.randn(rows, 2 * inner)[:, ::2]]
    right, bias = torch.randn(columns, inner).T, torch.randn(columns)
    for left in lefts:
        exact = (left[:, :, None] * right).sum(1)
        torch.testing.assert_close(left @ right, exact)
        torch.testing.assert_close(torch.addmm(bias, left, right), exact + bias)
        torch.testing.assert_close(torch.addmm(bias, left, right, beta=0, alpha=2), 2 * exact)
        torch.testing.assert_close((left.double() @ right.double()).float(), exact)
    assert len(numpy_calls) == 4


def test_pytorch_still_counts_the_products_and_may_free_their_factors(numpy_calls):
    products.use_products_of("numpy")
    layer = torch.nn.Linear(6, 7)
    with FlopCounterMode(display=False) as counter:
        layer(torch.ones(5, 6, requires_grad=True)).square().sum().backward()
    assert (len(numpy_calls), counter.get_total_flops()) == (3, 3 * 2 * 5 * 6 * 7)
    assert layer.weight.untyped_storage().resizable()


def test_a_run_has_the_same_gradients(numpy_calls, own_task, monkeypatch):
    moments = {}
    for library in ("torch", "numpy"):
        assert not numpy_calls
        monkeypatch.setenv("BERTLAB_BLAS", library)
        folder = run("train", library, *own_task("qa"), "lr=0", "optim.betas=[0.5,0.5]")
        assert folder.read_results()["environment"]["blas"] == library
        moments[library] = [state["exp_avg"] for state in checkpoint(folder)["optimizer"]["state"].values()]
    assert numpy_calls
    torch.testing.assert_close(moments["numpy"], moments["torch"], atol=1e-5, rtol=0)


def test_an_unknown_library_is_refused(own_task, monkeypatch, capsys):
    monkeypatch.setenv("BERTLAB_BLAS", "mkl")
    assert "numpy or torch" in refusal(capsys, "train", *own_task())
