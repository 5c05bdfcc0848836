"""A classifier on the mean of all tokens, in a shape that transformers loads and runs unchanged.

A sentence encoder's knowledge lies in the mean of its states, and transformers' classifiers read the first
token. So the model gets one more ordinary layer whose attention is uniform: its first token is the mean.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from bertlab.models.network import layer_stack

# Their layers are six linear maps with norms after the sums, and their heads a dense layer, tanh and output.
MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "mpnet")

MEAN_LAYER = (
    "mean_layer"  # In the config: its number from 1, which a model that is cut shorter does not reach.
)

_MEAN_GAIN = 100.0  # Beside it, the token's own state in the residual sum hardly counts.
_DENSE_GAIN = 0.05  # Small enough that the tanh after it is nearly linear.


@torch.no_grad()
def add_mean_layer(model: Any) -> None:
    """If it has one already, only the dense layer of its head is set again."""
    layers = layer_stack(model)
    if not has_mean_layer(model.config):
        layers.append(deepcopy(layers[-1]))
        model.config.num_hidden_layers += 1
        setattr(model.config, MEAN_LAYER, model.config.num_hidden_layers)
    for norm in _of_type(nn.LayerNorm, layers[-1]):
        norm.reset_parameters()
    *_, dense, _ = _of_type(nn.Linear, model)
    query, key, value, output, widen, narrow = _of_type(nn.Linear, layers[-1])
    gains = {query: 0, key: 0, value: 1, output: _MEAN_GAIN, widen: 0, narrow: 0, dense: _DENSE_GAIN}
    for linear, gain in gains.items():
        nn.init.eye_(linear.weight).mul_(gain)
        linear.bias.zero_()


def has_mean_layer(config: Any) -> bool:
    return getattr(config, MEAN_LAYER, 0) == getattr(config, "num_hidden_layers", None)


def freeze_mean_layer(model: Any) -> None:
    """Its weights are arithmetic and not knowledge, so they take neither updates nor dropout."""
    last, (*_, dense, _) = layer_stack(model)[-1], _of_type(nn.Linear, model)
    last.requires_grad_(False)
    dense.requires_grad_(False)
    for dropout in _of_type(nn.Dropout, last):
        dropout.p = 0.0


def _of_type(kind: type, module: nn.Module) -> list[Any]:
    return [one for one in module.modules() if isinstance(one, kind)]
