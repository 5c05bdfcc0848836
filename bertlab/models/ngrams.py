"""T-DNA (Diao et al., 2021): a second, small encoder over a text's n-grams, added into its tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from bertlab.data.corpus.ngrams import NgramMatcher
from bertlab.data.packing import PackedBatch, starts_of, to_device
from bertlab.errors import UserError
from bertlab.models.families import Family, HeadKind
from bertlab.models.network import Output, PackedNetwork, layer_stack

NGRAM_MODULE = "ngram_encoder"  # Its name under the transformers base model.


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


class NgramNetwork(PackedNetwork):
    """N-grams are matched in the ids that the model is shown, so none can give a masked token away."""

    def __init__(
        self, model: Any, head: HeadKind, reads_types: bool, family: Family, matcher: NgramMatcher
    ) -> None:
        super().__init__(model, head, reads_types, family)
        self._matcher = matcher
        stack = self._encoder.stack
        for number, layer in enumerate(stack):
            stack[number] = family.layer(layer)

    @property
    def _encoder(self) -> NgramEncoder:
        return getattr(self.model.base_model, NGRAM_MODULE)

    def forward(self, batch: PackedBatch, keep_states: Sequence[int] = ()) -> Output:
        device, (token_ids, type_ids) = batch.input_ids.device, batch.host_tokens
        ids, counts, spans = self._matcher.match(token_ids, batch.lengths, batch.predicted)
        # A last n-gram that covers no token: every process then has a gradient for every weight.
        ids, counts = np.append(ids, 0), np.append(counts[counts > 0], 1)
        starts, sizes = np.append(spans[:, 0], 0), np.append(spans[:, 1] - spans[:, 0], 0)
        owners = to_device(np.repeat(np.arange(len(ids)), sizes), device)
        covered = to_device(np.repeat(starts - starts_of(sizes), sizes) + np.arange(sizes.sum()), device)

        ngrams = self._encoder.embed(to_device(ids, device), to_device(type_ids[starts], device))
        states = self._embed(batch)
        among_tokens, among_ngrams = self._attention(batch.lengths, device), self._attention(counts, device)
        kept = []
        for number, (token_layer, ngram_layer) in enumerate(
            zip(self.layers, self._encoder.stack, strict=False)
        ):
            ngrams = self._call(ngram_layer, ngrams, among_ngrams)
            states = self._call(token_layer, states, among_tokens)
            states = states.index_add(0, covered, ngrams.index_select(0, owners).to(states.dtype))
            kept += [states] if number in keep_states else []
        depth = len(self._encoder.stack)
        logits, upper = self._finish(
            states, depth, batch, [number for number in keep_states if number >= depth]
        )
        return Output(logits, kept + upper)
