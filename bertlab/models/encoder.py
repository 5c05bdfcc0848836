"""An encoder without its task head, and the states of any of its layers."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from bertlab.data.batch import PackedBatch, starts_of, to_device
from bertlab.errors import UserError
from bertlab.models.architectures.base import OWN_HEAD
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.heads import Head, for_head, has_head
from bertlab.models.io.load import build_network, load_weights
from bertlab.models.io.stored import StoredModel
from bertlab.models.network import Output
from bertlab.models.ngrams import NGRAM_MODULE
from bertlab.models.packed.network import PackedNetwork


class BareEncoder(nn.Module):
    """A stored model's lowest `depth` layers, run as the model itself runs them."""

    def __init__(self, stored: StoredModel, tokenizer: Any, depth: int) -> None:
        super().__init__()
        model, self.pooler = load_encoder(stored)
        self.network = build_network(model, tokenizer, "tokens", stored.decomposition)
        self.is_whole = depth == stored.config.num_hidden_layers
        self._kept_layer = depth - 1
        if isinstance(self.network, PackedNetwork) and not self.is_whole:
            self._skip_upper_layers(self.network, depth)

    def forward(self, batch: PackedBatch, *, first_only: bool) -> Output:
        """Its logits are the states: [tokens, hidden], or [sequences, hidden] with `first_only`."""
        if self.is_whole:
            self.network.head = "sequence" if first_only else "tokens"  # It says which rows are computed.
            return self.network(batch)
        (states,) = self.network(batch, [self._kept_layer]).states
        return Output(
            states[to_device(starts_of(batch.lengths), states.device)] if first_only else states, []
        )

    def _skip_upper_layers(self, network: PackedNetwork, depth: int) -> None:
        """They hand the states on, up to where any network can keep them. One more takes the final norm."""
        count = len(network.layers)
        del network.layers[depth:]
        network.layers.extend(_Skipped() for _ in range(depth, count + 1))
        self._kept_layer = count - 1
        if isinstance(network, DecomposedNetwork) and depth <= network.layout.sep_layers:
            network.layout = network.layout.but(join="plain")  # The texts have not met yet.
        if ngram_encoder := getattr(network.model.base_model, NGRAM_MODULE, None):
            del ngram_encoder.stack[depth:]


class _Skipped(nn.Module):
    def forward(self, states: Tensor, *_: Any) -> Tensor:
        return states


def load_encoder(stored: StoredModel) -> tuple[Any, nn.Module | None]:
    """A transformers model whose head hands on the top layer's states, and its pooler if that is trained.

    The pooler is a copy, for first tokens: [inputs, hidden] to the same.
    """
    if getattr(stored.config, "is_encoder_decoder", False):
        raise UserError(f"{stored.location} is an encoder-decoder model. Give an encoder.")
    # Of all the classes, the multiple-choice ones most often keep the pooler.
    head = Head("choice" if has_head(stored.config, "choice") else "sequence", "embed", module=nn.Identity)
    model, new_weights = load_weights(stored, for_head(stored.config, head), head, shortened=False)
    model.base_model.add_module(OWN_HEAD, nn.Identity())
    base = model.eval().base_model
    if getattr(base, "pooler", None) is None or any(".pooler." in name for name in new_weights):
        return model, None
    if isinstance(base.pooler, nn.Linear):  # ALBERT keeps the activation apart.
        return model, nn.Sequential(deepcopy(base.pooler), base.pooler_activation)
    return model, nn.Sequential(nn.Unflatten(1, (1, -1)), deepcopy(base.pooler))
