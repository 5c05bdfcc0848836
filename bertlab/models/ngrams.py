"""T-DNA (Diao et al., 2021): a second, small encoder over a text's n-grams, added into its tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from bertlab.data.batch import PackedBatch, bucket, filled, positions_in
from bertlab.data.corpus.ngrams import NgramMatcher
from bertlab.errors import UserError
from bertlab.models.architectures.base import Architecture, HeadKind
from bertlab.models.network import layer_stack
from bertlab.models.packed.attention import Attention, Indices
from bertlab.models.packed.network import PackedNetwork
from bertlab.models.packed.plans import PackedPlanner, Plan

NGRAM_MODULE = "ngram_encoder"  # Its name under the transformers base model.

_LINKS_STEP = 256  # A link costs little, and each size may cost a CUDA graph.


class NgramEncoder(nn.Module):
    """For `config.ngrams`, with `config.ngram_layers` layers of the token encoder's own kind."""

    def __init__(self, config: Any, token_layer: nn.Module) -> None:
        super().__init__()
        self.vectors = nn.Embedding(len(config.ngrams), config.hidden_size)
        self.types = nn.Embedding(2, config.hidden_size)
        self.norm = nn.LayerNorm(config.hidden_size, getattr(config, "layer_norm_eps", 1e-12))
        self.dropout = nn.Dropout(getattr(config, "hidden_dropout_prob", getattr(config, "dropout", 0.0)))
        self.stack = nn.ModuleList(type(token_layer)(config) for _ in range(config.ngram_layers))
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.initializer_range)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def embed(self, ids: Tensor, types: Tensor) -> Tensor:
        return self.dropout(self.norm(self.vectors(ids) + self.types(types)))


def attach_ngram_encoder(model: Any, weights: Mapping[str, Tensor] | None = None) -> None:
    encoder = NgramEncoder(model.config, layer_stack(model)[0]).train(model.training)
    if weights is not None:
        try:
            encoder.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"The n-gram encoder's weights do not load: {error}") from error
    model.base_model.add_module(NGRAM_MODULE, encoder)


@dataclass(frozen=True)
class _Ngrams:
    ids: Indices
    types: Indices
    attention: Attention
    # [links]: each token that an n-gram covers, that n-gram, and 0 for a link that is only filler.
    covered: Indices
    owners: Indices
    is_real: Indices


@dataclass(frozen=True)
class _NgramPlanner(PackedPlanner):
    """N-grams are matched in the ids that the model is shown, so none can give a masked token away."""

    matcher: NgramMatcher = field(compare=False)
    identity: int  # Of the matcher, in a form that survives the way to a loader's worker and back.

    def plan(self, batch: PackedBatch) -> Plan:
        token_ids, type_ids = batch.host_tokens
        ids, counts, spans = self.matcher.match(token_ids, batch.lengths, batch.predicted)
        starts, sizes = spans[:, 0], spans[:, 1] - spans[:, 0]
        owners = np.repeat(np.arange(len(ids)), sizes)
        links = starts[owners] + positions_in(sizes), owners, np.ones_like(owners)
        below = _Ngrams(
            filled(ids, bucket(len(ids))),
            filled(type_ids[starts], bucket(len(ids))),
            self.attention(counts),
            *(filled(column, bucket(len(owners), _LINKS_STEP)) for column in links),
        )
        return replace(super().plan(batch), below=below)


class NgramNetwork(PackedNetwork):
    def __init__(
        self, model: Any, head: HeadKind, reads_types: bool, architecture: Architecture, matcher: NgramMatcher
    ) -> None:
        super().__init__(model, head, reads_types, architecture)
        self._matcher, self._identity = matcher, hash(matcher.to_json())
        stack = self._encoder.stack
        for number, layer in enumerate(stack):
            stack[number] = architecture.layer(layer, model.base_model)

    @property
    def planner(self) -> PackedPlanner:
        return _NgramPlanner(**self._planning, matcher=self._matcher, identity=self._identity)

    @property
    def _encoder(self) -> NgramEncoder:
        return getattr(self.model.base_model, NGRAM_MODULE)

    def compute(self, plan: Plan, keep_states: Sequence[int]) -> list[Tensor]:
        found: _Ngrams = plan.below
        states, ngrams, kept = self._embed(plan.tokens), self._encoder.embed(found.ids, found.types), []
        for number, ngram_layer in enumerate(self._encoder.stack):
            ngrams = self._call(ngram_layer, ngrams, found.attention)
            states = self._call(self.layers[number], states, plan.attention)
            added = ngrams.index_select(0, found.owners) * found.is_real[:, None]
            states = states.index_add(0, found.covered, added.to(states.dtype))
            kept += [states] if number in keep_states else []
        depth = len(self._encoder.stack)
        upper = [number for number in keep_states if number >= depth]
        outputs = self._finish(states, depth, plan, upper)
        heads = len(outputs) - len(upper)
        return [*outputs[:heads], *kept, *outputs[heads:]]
