"""How the states of an input's tokens become its one vector.

An embedding model that bertlab trains is a bare encoder whose config names a pooling. Its network gives the
pooled vectors. A `SentenceHead` can also follow the longer chains of sentence-transformers.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from bertlab.models.kinds import POOLING, Measure, Pooling
from bertlab.runs import atomic

SENTENCE_SETTINGS = "embedding_settings"  # The config's key.
Mode = Literal[Pooling, "last", "max", "weighted_mean", "mean_sqrt_length"]


def pooling_of(config: Any) -> Pooling | None:
    return getattr(config, POOLING, None)


def pooled_vectors(_model: Any, pooled: Tensor) -> Tensor:
    """The network's head: only a change to at least 32 bits."""
    return pooled if pooled.element_size() > 2 else pooled.float()


def mean(states: Tensor, weights: Tensor) -> Tensor:
    """[..., tokens, hidden] and [..., means, tokens] to [..., means, hidden], for packed or padded tokens.

    Unlike a scatter-add, a product is deterministic.
    """
    weights = weights.to(torch.promote_types(states.dtype, torch.float32))
    return (weights / weights.sum(-1, keepdim=True)).to(states.dtype) @ states


def pool(mode: Mode, states: Tensor, mask: Tensor) -> Tensor:
    """[inputs, length, hidden] to [inputs, hidden], over the tokens that `mask`, [inputs, length], has."""
    mask, places = mask.float(), torch.arange(1, mask.shape[1] + 1, device=mask.device)
    if mode == "max":
        return states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)
    if mode in ("first", "last"):
        chosen = (mask if mode == "first" else mask * places).argmax(1)
        return states.gather(1, chosen[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
    means = mean(states, (mask * places if mode == "weighted_mean" else mask)[:, None])[:, 0]
    return means * mask.sum(1, keepdim=True).sqrt() if mode == "mean_sqrt_length" else means


def similarities(measure: Measure, firsts: Tensor, seconds: Tensor) -> Tensor:
    """[..., m, width] and [..., n, width] to [..., m, n]. For the cosine, the vectors must have length 1."""
    if measure in ("cosine", "dot"):
        return firsts @ seconds.mT
    return -torch.cdist(firsts, seconds, 2 if measure == "euclidean" else 1, "donot_use_mm_for_euclid_dist")


def from_padded(model: Any, states: Tensor, mask: Tensor) -> Tensor:
    return pooled_vectors(model, pool(getattr(model.config, POOLING), states, mask))


class SentenceHead(nn.Module):
    """The poolings of `modes` side by side, and then layers that work on that vector."""

    def __init__(self, modes: Sequence[Mode], hidden_size: int) -> None:
        super().__init__()
        self.modes, self.width = tuple(modes), len(modes) * hidden_size
        self.layers = nn.Sequential()

    def append(self, layer: nn.Module) -> None:
        self.layers.append(layer)
        if isinstance(layer, Dense | Truncate):
            self.width = layer.width

    @property
    def normalizes(self) -> bool:
        """Whether its last step scales the vectors to length 1."""
        return len(self.layers) > 0 and isinstance(self.layers[-1], Normalize)

    def set_normalizing(self, wanted: bool) -> None:
        if wanted and not self.normalizes:
            self.append(Normalize())
        elif self.normalizes and not wanted:
            del self.layers[-1]

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        """[inputs, length, hidden] and [inputs, length] to [inputs, width]."""
        return self.layers(torch.cat([pool(mode, states, mask) for mode in self.modes], 1))


class Dense(nn.Module):
    """Its weights have the names that sentence-transformers stores, and are empty until they are loaded."""

    def __init__(self, inputs: int, width: int, activation: nn.Module, *, bias: bool, residual: bool) -> None:
        super().__init__()
        self.width, self.activation = width, activation
        self.linear = nn.Linear(inputs, width, bias, device="meta")
        self.residual: nn.Module | None = None
        if residual:
            self.residual = (
                nn.Identity() if inputs == width else nn.Linear(inputs, width, False, device="meta")
            )

    def forward(self, vectors: Tensor) -> Tensor:
        output = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return normalize(vectors)


class Truncate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def forward(self, vectors: Tensor) -> Tensor:
        return vectors[:, : self.width]


class SentenceSettings(NamedTuple):
    """What a trained model says beside its pooling. A config holds it only if it is not this default."""

    prompts: Mapping[str, str] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Measure = "cosine"
    truncate_dim: int | None = None
    normalize: bool = True
    lower_case: bool = False

    def store_in(self, config: Any) -> None:
        vars(config).pop(SENTENCE_SETTINGS, None)
        if self != SentenceSettings():
            setattr(config, SENTENCE_SETTINGS, self._asdict())


def write_sentence_files(folder: Path, config: Any, max_length: int) -> None:
    """For sentence-transformers, in the older of its two forms, which text-embeddings-inference needs."""
    settings = SentenceSettings(**getattr(config, SENTENCE_SETTINGS, {}))._asdict()
    normalizes, lower_case = settings.pop("normalize"), settings.pop("lower_case")
    paths = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalizes else {})
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    pooling = {
        "word_embedding_dimension": config.hidden_size,
        "pooling_mode_cls_token": pooling_of(config) == "first",
        "pooling_mode_mean_tokens": pooling_of(config) == "mean",
    }
    atomic.write_json(folder / "modules.json", modules)
    atomic.write_json(
        folder / "sentence_bert_config.json", {"max_seq_length": max_length, "do_lower_case": lower_case}
    )
    if hasattr(config, SENTENCE_SETTINGS):
        atomic.write_json(folder / "config_sentence_transformers.json", settings)
    atomic.write_json(folder / "1_Pooling/config.json", pooling)
