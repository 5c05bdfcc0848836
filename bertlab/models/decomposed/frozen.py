"""The frozen join: above the separated layers only the live text is updated, and it reads the cached one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bertlab.data.batch import PackedBatch, counts_per_run, starts_of
from bertlab.models.decomposed.matching import Pairs
from bertlab.models.decomposed.network import DecomposedNetwork, DecomposedPlanner
from bertlab.models.decomposed.overlap import centre_of, overlap
from bertlab.models.packed.absorbed import AbsorbedAttention, absorbing_saves
from bertlab.models.packed.attention import Attention
from bertlab.models.packed.plans import Plan, TokenIds, repeating_last, spans_of


@dataclass(frozen=True, kw_only=True)
class _FrozenPlanner(DecomposedPlanner):
    absorbed_size: int | None  # The hidden size, if the layers' keys and values can be absorbed.

    def upper(self, batch: PackedBatch, tokens: TokenIds) -> Plan:
        live, last = self.rows(batch, is_last=False), self.rows(batch, is_last=True)
        averaged = spans_of(counts_per_run(last, batch.lengths)) if self.averages else None
        return Plan(tokens, self._attention(batch, live), self._attention(batch, last), averaged=averaged)

    def rows(self, batch: PackedBatch, *, is_last: bool) -> np.ndarray:
        """The tokens that a layer updates: the live text's, and the very first, which a head reads."""
        firsts = starts_of(batch.lengths)
        if is_last and not self.averages:
            return firsts
        is_live = np.tile([self.layout.live == "first", self.layout.live == "second"], len(firsts))
        return np.union1d(firsts, np.flatnonzero(is_live.repeat(batch.segment_lengths.ravel())))

    def saving(self, lengths: np.ndarray, query_counts: np.ndarray) -> float:
        """The operations that a layer spares by absorbing. It does so only if there are any."""
        size, heads = self.absorbed_size, self.plan_attention.heads
        return max(0.0, absorbing_saves(lengths, query_counts, size, heads)) if size else 0.0

    def _attention(self, batch: PackedBatch, rows: np.ndarray) -> Attention:
        computed = repeating_last(rows)
        if not self.saving(batch.lengths, counts_per_run(rows, batch.lengths)):
            return self.attention(batch.lengths, computed)
        counts = counts_per_run(computed, batch.lengths)
        return AbsorbedAttention(computed, None, tuple(batch.lengths.tolist()), tuple(counts.tolist()))


class FrozenNetwork(DecomposedNetwork):
    @property
    def planner(self) -> _FrozenPlanner:
        # Relative positions need each token's key, and an adapted layer has no one matrix to absorb.
        is_plain = not (self.architecture.has_relative_positions or hasattr(self.model, "peft_config"))
        absorbs = is_plain and self.model.device.type == "cpu"
        return _FrozenPlanner(
            **self._planning,
            layout=self.layout,
            special_ids=self.special_ids,
            absorbed_size=self.model.config.hidden_size if absorbs else None,
        )

    def updated_rows(self, batch: PackedBatch, layer: int) -> np.ndarray:
        return self.planner.rows(batch, is_last=layer == len(self.layers) - 1)

    def flops(self, segment_lengths: np.ndarray, cached: bool = False) -> float:
        live, upper = self._live_lengths(segment_lengths), range(self.layout.sep_layers, len(self.layers))
        joined = self._layer_flops(upper, segment_lengths.sum(1), live)
        return self._lower_flops(segment_lengths, cached) + joined

    def _upper_flops(self, batch: PackedBatch) -> float:
        total = 0.0
        for number in range(self.layout.sep_layers, len(self.layers)):
            sizes = batch.lengths, counts_per_run(self.updated_rows(batch, number), batch.lengths)
            total += self.architecture.layer_flops(number, *sizes) - self.planner.saving(*sizes)
        return total

    def _compared(self, states: Tensor, pairs: Pairs) -> Tensor:
        is_first, words = self.layout.live == "first", self.word_vectors
        live, cached = pairs.ids if is_first else pairs.ids[::-1]
        with torch.autocast(states.device.type, enabled=False):  # The bands are narrow, and counts are large.
            features = overlap(live, cached, words, centre_of(words))
        return pad(features, (0, 0, 0, cached.shape[1]) if is_first else (0, 0, cached.shape[1], 0))

    def _finish(
        self, states: Tensor, first_layer: int, plan: Plan, keep_states: Sequence[int]
    ) -> list[Tensor]:
        """In the states that it keeps, a token that a layer does not update is as it came in."""
        last, kept = len(self.layers) - 1, {}
        for number in range(first_layer, last):
            outputs = self._call(self.layers[number], states, plan.attention)
            kept[number] = states = _merged(states, plan.attention, outputs)
        assert plan.last_attention is not None
        outputs = self._call(self.layers[last], states, plan.last_attention)
        outputs = self.architecture.final_norm(self.model, outputs)
        if last in keep_states:
            kept[last] = _merged(states, plan.last_attention, outputs)
        return [*self._logits(outputs, plan), *(kept[number] for number in keep_states)]


def _merged(states: Tensor, attention: Attention, outputs: Tensor) -> Tensor:
    """`states`, with the `outputs` in the attention's rows. Of a row that filler repeats, one counts."""
    rows, count = attention.rows, len(outputs)
    assert rows is not None
    places = torch.arange(count + len(states), device=states.device)
    sources = places[count:].scatter_reduce(0, rows, places[:count], "amin")
    return torch.cat([outputs.to(states.dtype), states]).index_select(0, sources)
