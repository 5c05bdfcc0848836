"""Encoder layers for packed tokens.

Each adopts the submodules of a transformers layer under their own names, so the weights, their names
and the saved file are transformers' own. Only the order of the calls is written here.
"""

from typing import Any

from torch import Tensor, nn

from bertlab.models.attention import Attention


class PackedLayer(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.train(original.training)
        for name, child in original.named_children():
            self.add_module(name, child)

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        """[tokens, hidden] to [the rows that `attend` has queries for, hidden]."""
        raise NotImplementedError


class PackedBertLayer(PackedLayer):
    attention: Any
    intermediate: nn.Module
    output: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        heads, rows = self.attention.self, attend.query_rows(states)
        rate = heads.dropout.p if self.training else 0.0
        context = attend(heads.query(rows), heads.key(states), heads.value(states), rate)
        attended = self.attention.output(context, rows)
        return self.output(self.intermediate(attended), attended)


class PackedPreNormLayer(PackedLayer):
    attention: Any
    ln: nn.Module
    intermediate: nn.Module
    output: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        heads, normed = self.attention.self, self.attention.ln(states)
        rate = heads.dropout.p if self.training else 0.0
        context = attend(heads.query(attend.query_rows(normed)), heads.key(normed), heads.value(normed), rate)
        attended = self.attention.output(context, attend.query_rows(states))
        return self.output(self.intermediate(self.ln(attended)), attended)


class PackedDistilBertLayer(PackedLayer):
    attention: Any
    sa_layer_norm: nn.Module
    ffn: nn.Module
    output_layer_norm: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        heads, rows = self.attention, attend.query_rows(states)
        rate = heads.dropout.p if self.training else 0.0
        context = attend(heads.q_lin(rows), heads.k_lin(states), heads.v_lin(states), rate)
        attended = self.sa_layer_norm(heads.out_lin(context) + rows)
        return self.output_layer_norm(self.ffn(attended) + attended)
