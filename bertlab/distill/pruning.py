"""`distill.start=pruned`: a model cut down to the layers and feed-forward neurons that matter on its data.

All layers keep one width, since transformers loads no other shape.
"""

import logging
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bertlab.data.batch import PackedBatch
from bertlab.data.features import Features, chunked
from bertlab.errors import UserError
from bertlab.models.architectures.registry import architecture_of, known_architectures
from bertlab.models.heads import Head
from bertlab.models.io.initialise import StartingPoint
from bertlab.models.io.load import build_network
from bertlab.models.mean_layer import MEAN_LAYER, has_mean_layer
from bertlab.models.network import Network, layer_stack

log = logging.getLogger(__name__)

_TOKENS, _TOKENS_PER_BATCH = 4096, 1024
_RIDGE = 1e-2  # Of the mean variance. It keeps a refit on few tokens near the weights that it had.


@dataclass(frozen=True)
class PrunedStart(StartingPoint):
    batches: Sequence[PackedBatch]

    @classmethod
    def measured_on(cls, rows: Features, start: StartingPoint) -> Self:
        sizes = start.settings.sizes
        if start.stored is None or start.decomposition or getattr(start.config, "ngrams", None):
            raise UserError(
                "distill.start=pruned cuts an ordinary trained model. Give one as model.pretrained."
            )
        if architecture_of(start.config) is None:
            raise UserError(f"distill.start=pruned knows the layers of {', '.join(known_architectures())}.")
        if not sizes or sizes.keys() - {"num_hidden_layers", "intermediate_size"}:
            raise UserError(
                "distill.start=pruned takes model.num_hidden_layers, model.intermediate_size or both, and "
                "no other size."
            )
        order, lengths = np.random.default_rng(0).permutation(len(rows)), rows.lengths
        sample = order[: 1 + np.searchsorted(np.cumsum(lengths[order]), _TOKENS)]
        batches = [rows.collate(some).inputs for some in chunked(sample, _TOKENS_PER_BATCH, lengths.item)]
        return cls(start.settings, start.stored, start.config, start.tokenizer, batches)

    def model(self, head: Head) -> Any:
        whole = self.settings.but(num_hidden_layers=None, intermediate_size=None)
        model = StartingPoint.of(whole).model(head)
        has = depth_of(model.config), width_of(model.config)
        depth, width = self.settings.num_hidden_layers or has[0], self.settings.intermediate_size or has[1]
        if depth > has[0] or width > has[1]:
            raise UserError(
                f"{self.settings.pretrained} has {has[0]} layers with {has[1]} feed-forward neurons each, "
                "and distill.start=pruned can only take some away."
            )

        def copy() -> Network:
            return build_network(deepcopy(model), self.tokenizer, head.kind).eval().requires_grad_(False)

        if depth < has[0]:
            kept = sorted(np.argsort(-layer_importance(copy(), self.batches), kind="stable")[:depth].tolist())
            log.info("Keeping the layers %s of %d.", ", ".join(str(number + 1) for number in kept), has[0])
            _keep_layers(model, kept)
        if width < has[1]:
            for layer, activations in zip(
                layer_stack(model), _activations(copy(), self.batches), strict=True
            ):
                keep_neurons(*_feed_forward(layer), activations, width)
            setattr(model.config, _width_key(model.config), width)
        model.name_or_path = ""  # No stored model has these weights, for an adapter to name.
        return model


def depth_of(config: Any) -> int:
    """A mean layer is arithmetic, and always stays."""
    return config.num_hidden_layers - has_mean_layer(config)


def width_of(config: Any) -> int:
    return getattr(config, _width_key(config), 4 * config.hidden_size)


def layer_importance(network: Network, batches: Sequence[PackedBatch]) -> np.ndarray:
    """To first order, the squared change of the logits if a token skipped that layer, summed over tokens.

    A random projection of the logits has that as its expectation, so one backward pass measures all layers.
    The first and the last are indispensable: they alone fit the embeddings and the head.
    """
    importance, changes = np.zeros(depth_of(network.model.config)), []
    generator = torch.Generator().manual_seed(0)

    def record(_: nn.Module, inputs: Sequence[Tensor], output: Tensor) -> None:
        changes.append((output.requires_grad_(), (output - inputs[0]).detach()))

    for layer in network.layers[1 : len(importance) - 1]:
        layer.register_forward_hook(record)
    for batch in batches if len(importance) > 2 else ():
        logits = network(batch).logits
        outputs, steps = zip(*changes, strict=True)
        gradients = torch.autograd.grad(logits, outputs, torch.randn(logits.shape, generator=generator))
        importance[1:-1] += np.array(
            [(a * b).sum(1).square().sum().item() for a, b in zip(gradients, steps, strict=True)]
        )
        changes.clear()
    importance[[0, -1]] = np.inf
    return importance


@torch.no_grad()
def keep_neurons(widen: nn.Linear, narrow: nn.Linear, activations: Tensor, count: int) -> None:
    """Keep those that vary the output most, and let them stand in for the others by least squares.

    `activations` are [tokens, neurons], as `narrow` gets them.
    """
    mean = activations.mean(0) * (narrow.bias is not None)  # Without a bias, nothing can take up a constant.
    centred, weight = activations - mean, narrow.weight
    variance = centred.square().mean(0)
    kept = (variance * weight.square().sum(0)).argsort(descending=True, stable=True)[:count].sort().values
    inputs = centred[:, kept]
    lost = centred @ weight.T - inputs @ weight[:, kept].T  # [tokens, hidden]
    ridge = (_RIDGE * len(inputs) * variance.mean()).clamp(min=1e-9) * torch.eye(count)
    refitted = weight[:, kept] + torch.linalg.solve(inputs.T @ inputs + ridge, inputs.T @ lost).T
    if narrow.bias is not None:
        narrow.bias.add_(weight @ mean - refitted @ mean[kept])
    # A gated layer has a second row for each neuron.
    rows = torch.cat([kept + start for start in range(0, widen.out_features, narrow.in_features)])
    narrow.weight, narrow.in_features = nn.Parameter(refitted.contiguous()), count
    widen.weight, widen.out_features = nn.Parameter(widen.weight[rows]), len(rows)
    if widen.bias is not None:
        widen.bias = nn.Parameter(widen.bias[rows])


def _keep_layers(model: Any, kept: list[int]) -> None:
    config, layers = model.config, layer_stack(model)
    if has_mean_layer(config):
        kept = [*kept, len(layers) - 1]
        setattr(config, MEAN_LAYER, len(kept))
    for number in sorted(set(range(len(layers))) - set(kept), reverse=True):
        del layers[number]
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[number] for number in kept]
    config.num_hidden_layers = len(kept)


def _activations(network: Network, batches: Sequence[PackedBatch]) -> list[Tensor]:
    """For each layer, [tokens, neurons]. A last layer has only the tokens that the head reads."""
    found: dict[nn.Module, list[Tensor]] = {_feed_forward(layer)[1]: [] for layer in network.layers}
    for narrow in found:
        narrow.register_forward_pre_hook(lambda module, inputs: found[module].append(inputs[0]))
    for batch in batches:
        network(batch)
    return list(map(torch.cat, found.values()))


def _feed_forward(layer: nn.Module) -> tuple[nn.Linear, nn.Linear]:
    *_, widen, narrow = (one for one in layer.modules() if isinstance(one, nn.Linear))
    return widen, narrow


def _width_key(config: Any) -> str:
    return "hidden_dim" if hasattr(config, "hidden_dim") else "intermediate_size"
