"""Large matrix products on a CPU through NumPy's BLAS, in place of PyTorch's."""

import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from bertlab.errors import UserError

# In multiply-adds. Below this, waking another pool of threads costs more than it gains.
_SMALLEST = 2**26


def use_products_of(library: str) -> None:
    if library not in ("numpy", "torch"):
        raise UserError(f"BERTLAB_BLAS={library} should be numpy or torch.")
    if library == "numpy":
        threadpool_limits(torch.get_num_threads(), user_api="blas")
        _numpy_kernels()


@cache  # The kernels stay registered for as long as the library object lives.
def _numpy_kernels() -> torch.library.Library:
    """Below autograd, so that backward passes, hooks, FSDP and the FLOP counter need no change."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # That these replace PyTorch's own kernels.
        library.impl("mm", _mm, "CPU")
        library.impl("addmm", _addmm, "CPU")
    return library


def _mm(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_numpy(left, right):
        return torch.mm(left, right, out=left.new_empty(0))  # With `out`, it is PyTorch's kernel.
    product = left.new_empty(len(left), right.shape[1])
    # Tensor.numpy() would fix a weight's storage for good, which FSDP must be able to free.
    with np.errstate(all="ignore"):
        np.matmul(np.from_dlpack(left.detach()), np.from_dlpack(right.detach()), out=product.numpy())
    return product


def _addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    if scales or not _suits_numpy(left, right):
        return torch.addmm(bias, left, right, **scales, out=left.new_empty(0))
    return _mm(left, right).add_(bias)


def _suits_numpy(left: Tensor, right: Tensor) -> bool:
    return left.numel() * right.shape[-1] >= _SMALLEST and all(
        factor.dtype == torch.float32
        and factor.ndim == 2
        and (factor.is_contiguous() or factor.T.is_contiguous())
        for factor in (left, right)
    )
