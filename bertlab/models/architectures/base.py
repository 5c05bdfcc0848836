"""Encoder layers for packed tokens.

Each adopts the submodules of a transformers layer under their own names, so the weights, their names
and the saved file are transformers' own. Only the order of the calls is written here.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from bertlab.models.packed.attention import Attention
from bertlab.models.packed.kernels import project


class PackedLayer(nn.Module):
    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.train(original.training)
        for name, child in original.named_children():
            self.add_module(name, child)

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        """[tokens, hidden] to [the rows that `attend` has queries for, hidden]."""
        raise NotImplementedError

    def _context(
        self, states: Tensor, attend: Attention, projections: Sequence[nn.Module], size: int, rate: float
    ) -> Tensor:
        """`projections` make the queries, keys and values, for heads of this `size`."""
        rate = rate if self.training else 0.0
        if attend.rows is None:
            return attend(project(states, *projections).unflatten(1, (3, -1, size)), None, rate)
        query = projections[0](attend.query_rows(states)).unflatten(1, (-1, size))
        return attend(query, project(states, *projections[1:]).unflatten(1, (2, -1, size)), rate)

    def _bert_context(self, states: Tensor, attend: Attention, heads: Any) -> Tensor:
        projections = heads.query, heads.key, heads.value
        return self._context(states, attend, projections, heads.attention_head_size, heads.dropout.p)


class PackedBertLayer(PackedLayer):
    attention: Any
    intermediate: nn.Module
    output: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        context = self._bert_context(states, attend, self.attention.self)
        attended = self.attention.output(context, attend.query_rows(states))
        return self.output(self.intermediate(attended), attended)


class PackedPreNormLayer(PackedLayer):
    attention: Any
    ln: nn.Module
    intermediate: nn.Module
    output: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        context = self._bert_context(self.attention.ln(states), attend, self.attention.self)
        attended = self.attention.output(context, attend.query_rows(states))
        return self.output(self.intermediate(self.ln(attended)), attended)


class PackedDistilBertLayer(PackedLayer):
    attention: Any
    sa_layer_norm: nn.Module
    ffn: nn.Module
    output_layer_norm: nn.Module

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        heads = self.attention
        projections = heads.q_lin, heads.k_lin, heads.v_lin
        context = self._context(states, attend, projections, heads.dim // heads.n_heads, heads.dropout.p)
        attended = self.sa_layer_norm(heads.out_lin(context) + attend.query_rows(states))
        return self.output_layer_norm(self.ffn(attended) + attended)
