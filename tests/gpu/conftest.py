import sys
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from bertlab.training.runtime.precision import Precision


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """A test that takes this also runs on a CPU, so that its own code is known to work."""
    return torch.device(request.param)


def _flash_stand_in(
    query,
    key,
    value,
    query_ends,
    key_ends,
    most_queries,
    most_keys,
    rate,
    is_causal,
    _,
    *,
    window_size_left=None,
    window_size_right=None,
):
    """What PyTorch documents for the variable-length kernel, one sequence at a time."""
    assert query_ends.dtype == key_ends.dtype == torch.int32
    assert query_ends[0] == key_ends[0] == 0
    queries, keys = query_ends.diff().tolist(), key_ends.diff().tolist()
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key)), "other rows would stay unwritten"
    assert most_queries >= max(queries) and most_keys >= max(keys) and not is_causal
    assert query.dtype == key.dtype == value.dtype
    sequences = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)

    def is_key(queries, keys):
        """The kernel lines the last query up with the last key."""
        if window_size_left is None and window_size_right is None:
            return None
        ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
        return (-window_size_left <= ahead) & (ahead <= window_size_right)

    contexts = [
        scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), is_key(len(parts[0]), len(parts[1])), dropout_p=rate
        )
        for parts in sequences
        if len(parts[0])
    ]
    return torch.cat(contexts, 1).transpose(0, 1), *[torch.empty(0)] * 4


@contextmanager
def flash_on_a_cpu():
    """Yields the number formats that it has been given. The real kernel takes only 16 bits."""
    formats = set()

    def stand_in(query, *others, **window):
        formats.add(query.dtype)
        return _flash_stand_in(query, *others, **window)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(Precision, "suits_flash_attention", True),
    ):
        library.impl("_flash_attention_forward", stand_in, "AutogradCPU")
        yield formats


@pytest.fixture
def flash_kernel(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs an Ampere GPU or newer")
    with flash_on_a_cpu() if device.type == "cpu" else nullcontext(set()) as formats:
        yield formats


def pytest_runtest_logreport(report):
    """At once, because time on a card may run out before the summary."""
    if report.failed and "gpu" in report.keywords:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext[-1500:]}", file=sys.__stderr__, flush=True)
