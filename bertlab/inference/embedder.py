"""`bertlab.embed`: sentence and token vectors from any encoder."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor

from bertlab.data.batch import Batch, pad, starts_of
from bertlab.data.features import Encoded
from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.errors import UserError
from bertlab.inference.pipeline import Pipeline, each_input
from bertlab.interop.load import open_model
from bertlab.models.encoder import BareEncoder
from bertlab.models.io.load import longest_input
from bertlab.models.io.sentence_transformers import sentence_recipe
from bertlab.models.io.stored import StoredModel
from bertlab.models.pooling import pool
from bertlab.tasks.base import OutputKind, own_length
from bertlab.training.evaluation import Runner
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import choose_device

log = logging.getLogger(__name__)

Pooling = Literal["auto", "pooler", "mean", "first"]
Input = str | Sequence[str | None]  # A text, or a pair whose second text may be empty.

_USUAL_LENGTH = 512
# How many batches are sorted by length together. Token vectors wait in memory until all are done.
_BATCHES_PER_CHUNK, _BATCHES_PER_CHUNK_WITH_TOKENS = 32, 4


class Embedding(NamedTuple):
    vector: np.ndarray  # [width]
    tokens: np.ndarray | None  # [length, hidden], special tokens included
    truncated: bool


def embed(checkpoint: str | os.PathLike[str], inputs: Iterable[Input], **options: Any) -> np.ndarray:
    """One vector for each text or pair: float32, [inputs, width]. The options are those of `Embedder`."""
    return Embedder(checkpoint, **options).embed(inputs)


class Embedder:
    """An encoder, loaded once. `layer` counts from the embeddings at 0, or from the top at -1.

    With `pooling="auto"`, a sentence-transformers model brings its own pooling, `normalize` and `max_length`.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        pooling: Pooling = "auto",
        layer: int = -1,
        normalize: bool | None = None,
        max_length: int | None = None,
        batch_size: int = 32,
        device: str = "auto",
        precision: str | int = 32,
    ) -> None:
        if pooling not in get_args(Pooling):
            raise UserError(f"pooling={pooling} should be one of {', '.join(get_args(Pooling))}.")
        if batch_size < 1:
            raise UserError(f"batch_size={batch_size} should be at least 1.")
        self.checkpoint = os.path.expanduser(checkpoint)  # noqa: PTH111 (it may be a Hub id)
        stored = open_model(self.checkpoint)
        tokenizer, depth = stored.tokenizer(), stored.config.num_hidden_layers
        if not -depth - 1 <= layer <= depth:
            raise UserError(f"layer={layer}, but the model has the layers 0 (its embeddings) to {depth}.")
        self.layer, lower_case = layer % (depth + 1), False
        if pooling == "auto" and self.layer == depth and (own := sentence_recipe(stored)):
            pooling, lower_case = own.pooling, own.lower_case
            normalize = own.normalize if normalize is None else normalize
            if max_length is None:
                max_length = own_length(stored, own.max_length)
        number_format = Precision.choose(str(precision), choose_device(device))
        encoder = _input_encoder(stored, tokenizer, max_length)
        self.network = BareEncoder(stored, tokenizer, self.layer)
        self.network.to(number_format.device, number_format.weights)
        self.pooling, self.normalize = self._choose_pooling(pooling), bool(normalize)
        self.width: int = stored.config.hidden_size
        self.max_length = encoder.max_length

        head = partial(_vectors, self.pooling, self.network.pool, self.normalize)
        task = VectorTask(head, self.width, first_only=self.pooling != "mean", lower_case=lower_case)
        runner = Runner(partial(self.network, first_only=task.first_only), number_format, batch_size)
        self.pipeline = Pipeline(task, encoder, runner)
        self.pipeline.chunk_size = batch_size * _BATCHES_PER_CHUNK

    def embed(self, inputs: Iterable[Input]) -> np.ndarray:
        """float32, [inputs, width]. A lone text counts as a list of one."""
        vectors = [embedding.vector for embedding in self.stream(inputs)]
        self.pipeline.warn_of_cuts()
        return np.stack(vectors) if vectors else np.empty((0, self.width), np.float32)

    def stream(self, inputs: Iterable[Input], *, tokens: bool = False) -> Iterator[Embedding]:
        """Each input's vector and, if asked for, its token vectors: in order, and in bounded memory."""
        pipeline = self.pipeline
        if tokens:
            pipeline = copy(pipeline)
            pipeline.task = replace(pipeline.task, first_only=False, keeps_tokens=True)
            pipeline.runner = replace(pipeline.runner, network=partial(self.network, first_only=False))
            pipeline.chunk_size = pipeline.runner.batch_size * _BATCHES_PER_CHUNK_WITH_TOKENS
        task = pipeline.task
        return pipeline.results((task.example_from(one, n) for n, one in enumerate(each_input(inputs))), task)

    def _choose_pooling(self, pooling: Pooling) -> Pooling:
        if not self.network.has_pooler:
            obstacle = f"{self.checkpoint} has no pooler"
        elif not self.network.is_whole:
            obstacle = "The pooler reads only the top layer"
        else:
            return "pooler" if pooling == "auto" else pooling
        if pooling == "pooler":
            raise UserError(f"{obstacle}. Use pooling=mean or pooling=first.")
        if pooling == "auto":
            log.info("%s, so each input's vector is that of its first token.", obstacle)
        return "first" if pooling == "auto" else pooling


@dataclass(frozen=True)
class VectorTask:
    """Embedding as a pipeline's task: an example is two texts, and the network's logits are its states."""

    head: Callable[[Tensor, Tensor], Tensor]  # [inputs, length, hidden] and its mask to [inputs, width]
    width: int
    first_only: bool  # Whether the network gives only each input's first token.
    keeps_tokens: bool = False
    lower_case: bool = False
    output: OutputKind = "vectors"

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        return self

    def example_from(self, given: Any, number: int) -> tuple[str, str]:
        match given:
            case str(text) | [str(text), None]:
                second = ""
            case [str(text), str(second)]:
                pass
            case _:
                raise UserError(f"Input {number} should be a text or a pair of texts, not {given!r:.80}.")
        text, second = text.strip(), second.strip()
        return (text.lower(), second.lower()) if self.lower_case else (text, second)

    def input_count(self, example: tuple[str, str]) -> int:
        return 1

    def encode(self, examples: Sequence[tuple[str, str]], encoder: InputEncoder) -> list[Encoded]:
        firsts, seconds = (encoder.tokenize_starts(texts) for texts in zip(*examples, strict=True))
        encoded = []
        for first, second, (_, is_pair) in zip(firsts, seconds, examples, strict=True):
            kept = encoder.fit(len(first), len(second)) if is_pair else (encoder.room(pair=False), 0)
            tokens = encoder.join(first[: kept[0]], second[: kept[1]] if is_pair else None)
            is_cut = len(first) > kept[0] or len(second) > kept[1]
            encoded.append(Encoded({}, [{**tokens._asdict(), "target": 0}], is_cut))
        return encoded

    @torch.inference_mode()
    def per_row(self, logits: Tensor, batch: Batch) -> list[tuple[np.ndarray, np.ndarray | None]]:
        states, lengths = (
            logits.float(),
            np.ones(len(batch), int) if self.first_only else batch.inputs.lengths,
        )
        vectors = self.head(pad(states, lengths, 0), pad(states.new_ones(len(states)), lengths, 0))
        tokens = np.split(states.cpu().numpy(), starts_of(lengths)[1:]) if self.keeps_tokens else None
        return [(vector, tokens and tokens[n]) for n, vector in enumerate(vectors.cpu().numpy())]

    def decode(self, example: Encoded, outputs: Sequence[Any]) -> Embedding:
        ((vector, tokens),) = outputs
        return Embedding(vector, tokens, example.truncated)


def _vectors(pooling: Any, pooler: Any, normalize: bool, states: Tensor, mask: Tensor) -> Tensor:
    vectors = pooler(states[:, 0]) if pooling == "pooler" else pool(pooling, states, mask)
    return torch.nn.functional.normalize(vectors) if normalize else vectors


def _input_encoder(stored: StoredModel, tokenizer: Any, max_length: int | None) -> InputEncoder:
    if stored.recipe and (layout := stored.decomposition):
        if max_length not in (None, length := stored.recipe.max_length):
            raise UserError(f"A decomposed model keeps its layout: max_length must be {length}.")
        return InputEncoder(tokenizer, length, Budgets(layout.first_budget, layout.second_budget))
    limit = longest_input(stored.config)
    if max_length and limit and max_length > limit:
        raise UserError(f"max_length={max_length}, but this model takes at most {limit} tokens.")
    usual = min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    return InputEncoder(tokenizer, usual if max_length is None else max_length)
