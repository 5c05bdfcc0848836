"""What an architecture says of itself in order to run on packed tokens.

Its layers adopt the submodules of transformers' layers under their own names, so the weights, their names
and the saved file are transformers' own. Only the order of the calls is written anew.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor, nn

from bertlab.models.architectures.grid import GridAttention
from bertlab.models.kinds import OWN_HEAD, HeadKind
from bertlab.models.kinds import PER_TOKEN as PER_TOKEN
from bertlab.models.packed.absorbed import AbsorbedAttention
from bertlab.models.packed.attention import Attention, AttentionPlanner, Grouping, ScoreBias
from bertlab.models.packed.kernels import project

# From a transformers model and the rows that its head reads, [rows, hidden], to logits.
HeadCall = Callable[[Any, Tensor], Tensor]


class MaskedLogits(NamedTuple):
    tokens: Tensor  # [predicted tokens, vocabulary]
    pairs: Tensor | None  # [sequences, 2], for next-sentence prediction


class PackedLayer(nn.Module):
    def __init__(self, original: Any, base_model: Any) -> None:
        """`base_model` is for a layer that reads weights which all layers share."""
        super().__init__()
        self.train(original.training)
        for name, child in original.named_children():
            self.add_module(name, child)

    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        """[tokens, hidden] to [the rows that `attend` has queries for, hidden]."""
        raise NotImplementedError

    def freeze(self) -> None:
        """Before an export: work out what depends on the weights alone."""

    def context(
        self,
        states: Tensor,
        attend: Attention,
        projections: Sequence[nn.Module],
        size: int,
        rate: float,
        bias: ScoreBias | None = None,
    ) -> Tensor:
        """`projections` make the queries, keys and values, for heads of this `size`."""
        if isinstance(attend, GridAttention):
            return attend.context(states, projections, size, bias)
        rate = rate if self.training else 0.0
        if isinstance(attend, AbsorbedAttention):
            return attend.context(states, projections, size, rate)
        if attend.rows is None:
            return attend(project(states, *projections).unflatten(1, (3, -1, size)), None, rate, bias)
        query = projections[0](attend.query_rows(states)).unflatten(1, (-1, size))
        return attend(query, project(states, *projections[1:]).unflatten(1, (2, -1, size)), rate, bias)


@dataclass(frozen=True)
class Architecture:
    """A subclass in any module of this package is found by its `model_types`. The defaults are BERT's."""

    model_types: ClassVar[tuple[str, ...]]
    has_absolute_positions: ClassVar[bool] = True
    has_relative_positions: ClassVar[bool] = False  # In its layers.
    has_score_bias: ClassVar[bool] = False  # The flash kernel takes none.
    has_growing_states: ClassVar[bool] = False  # By orders of magnitude, from layer to layer.
    is_proven_on_gpu: ClassVar[bool] = False  # Whether flash attention and graphs have passed on a card.

    config: Any
    layer: type[PackedLayer]
    heads: Mapping[HeadKind, HeadCall]  # Under "masked_pairs" stands only the next-sentence part.
    final_norm: HeadCall = lambda model, states: states
    averaging_heads: tuple[HeadKind, ...] = ()  # They read the mean of an input's tokens, not its first.

    @classmethod
    def of(cls, config: Any) -> Self | None:
        """None for a variant that the packed loop would not reproduce."""
        raise NotImplementedError

    def complete_sizes(self) -> None:
        """After the user has changed the config's sizes: set what follows from them, or refuse them."""

    def keys_for_other_runtimes(self) -> dict[str, Any]:
        """What a saved config needs beside transformers' own keys."""
        return {}

    @property
    def first_position(self) -> int:
        return 0

    def embed(self, model: Any, ids: Tensor, positions: Tensor, types: Tensor | None) -> Tensor:
        """[batch, length] to [batch, length, hidden]. `positions` count from 0."""
        inputs = {"position_ids": positions + self.first_position} if self.has_absolute_positions else {}
        inputs |= {} if types is None else {"token_type_ids": types}
        return model.base_model.embeddings(input_ids=ids, **inputs)

    def attention_planner(self, grouping: Grouping | None) -> AttentionPlanner:
        return AttentionPlanner(self.config.num_attention_heads, grouping)

    def layer_flops(self, number: int, keys: np.ndarray, queries: np.ndarray) -> float:
        """For sequences with so many keys and queries each."""
        return usual_layer_flops(self.config, keys, queries)

    def graph_attention(self, grid: GridAttention) -> Attention:
        """What its layers get in an exported graph."""
        return grid


def usual_layer_flops(config: Any, keys: np.ndarray, queries: np.ndarray) -> float:
    hidden = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or getattr(config, "hidden_dim", 4 * hidden)
    per_query = 4 * hidden * (hidden + inner + keys.astype(float))
    return float((4 * hidden**2 * keys + per_query * queries).sum())


def encoder_prefix(model: Any) -> str:
    """What the names of the encoder's modules start with."""
    return "" if model is model.base_model else f"{model.base_model_prefix}."


def own_head(model: Any, rows: Tensor) -> Tensor:
    return getattr(model.base_model, OWN_HEAD)(rows)
