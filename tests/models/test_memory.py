"""Separated layers that stay as they are, and the states that are remembered of them."""

import pytest
import torch

from bertlab.models.decomposed.memory import keep_separated_layers
from bertlab.models.io.load import build_network
from tests.models.test_frozen import DEBERTA_V3, texts
from tests.models.test_packed import layout, pack, stock


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "deberta-v2", "modernbert"])
def test_remembered_states_hold_after_an_update(model_type):
    changes = DEBERTA_V3 | {"norm_rel_ebd": "layer_norm"} if model_type == "deberta-v2" else {}
    model, tokenizer = stock(model_type, "sequence", **changes)
    network = build_network(model, tokenizer, "sequence", layout(1, 16).but(join="frozen"))
    keep_separated_layers(network, 2**20)
    batch = pack(tokenizer, texts())
    before = network(batch).logits
    before.sum().backward()
    torch.optim.Adam(network.parameters(), 0.1).step()

    remembered, network.store = network(batch).logits, None
    torch.testing.assert_close(remembered, network(batch).logits, atol=1e-4, rtol=0)
    assert not torch.allclose(remembered, before)
