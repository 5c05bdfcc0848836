"""An encoder without its head, and the states of any of its layers."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from bertlab.data.batch import PackedBatch, pad, starts_of, to_device, unpad
from bertlab.errors import UserError
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.heads import Head, has_head
from bertlab.models.io.load import build_network, load_weights
from bertlab.models.io.stored import StoredModel
from bertlab.models.ngrams import NGRAM_MODULE
from bertlab.models.packed.attention import Attention
from bertlab.models.packed.network import PackedNetwork


class BareEncoder(nn.Module):
    """A stored model's lowest `depth` layers, run as the model itself runs them."""

    def __init__(self, stored: StoredModel, tokenizer: Any, depth: int) -> None:
        super().__init__()
        config = stored.config
        if getattr(config, "is_encoder_decoder", False):
            raise UserError(f"{stored.location} is an encoder-decoder model. Give an encoder.")
        # The head is never called. Of all the classes, the multiple-choice ones most often keep the pooler.
        head = Head("choice" if has_head(config, "choice") else "sequence", "embed")
        model, new_weights = load_weights(stored, config, head, shortened=False)
        self._network = build_network(model.eval(), tokenizer, head.kind, stored.decomposition)
        self._depth, self.is_whole = depth, depth == config.num_hidden_layers
        self.has_pooler = getattr(model.base_model, "pooler", None) is not None and not any(
            ".pooler." in name for name in new_weights
        )
        if isinstance(self._network, PackedNetwork):
            self._strip(self._network)

    def forward(self, batch: PackedBatch, *, first_only: bool) -> Tensor:
        """[tokens, hidden], or [sequences, hidden] with `first_only`."""
        if isinstance(self._network, PackedNetwork):
            self._network.head = "sequence" if first_only else "span"  # It says which rows are read.
            return self._network(batch).logits
        states = self._plain_states(batch)
        return states[to_device(starts_of(batch.lengths), states.device)] if first_only else states

    def pool(self, first: Tensor) -> Tensor:
        """The pooler's output for the top layer's first tokens, [sequences, hidden]."""
        base = self._network.model.base_model
        if isinstance(base.pooler, nn.Linear):  # ALBERT keeps the activation apart.
            return base.pooler_activation(base.pooler(first.to(base.dtype)))
        return base.pooler(first[:, None].to(base.dtype))

    def _strip(self, network: PackedNetwork) -> None:
        """Make all that lies above the wanted states hand them on unchanged."""
        family, layers = network.family, network.layers
        final_norm = family.final_norm if self.is_whole else _unchanged
        heads = dict.fromkeys(family.heads, _unchanged)
        network.family = replace(family, heads=heads, final_norm=final_norm, averaging_heads=())
        for number in range(self._depth, len(layers)):
            layers[number] = _Skipped()
        if isinstance(network, DecomposedNetwork) and self._depth <= network.layout.sep_layers:
            network.layout = network.layout.but(join="plain")  # The texts have not met yet.
        if ngram_encoder := getattr(network.model.base_model, NGRAM_MODULE, None):
            del ngram_encoder.stack[self._depth :]

    def _plain_states(self, batch: PackedBatch) -> Tensor:
        base, lengths = self._network.model.base_model, batch.lengths
        output = base(
            input_ids=pad(batch.input_ids, lengths, base.config.pad_token_id or 0),
            attention_mask=pad(batch.input_ids.new_ones(batch.token_count), lengths, 0),
            output_hidden_states=not self.is_whole,
            **({"token_type_ids": pad(batch.type_ids, lengths, 0)} if self._network.reads_types else {}),
        )
        return unpad(
            output.last_hidden_state if self.is_whole else output.hidden_states[self._depth], lengths
        )


class _Skipped(nn.Module):
    def forward(self, states: Tensor, attend: Attention) -> Tensor:
        return attend.query_rows(states)


def _unchanged(_model: Any, states: Tensor) -> Tensor:
    return states
