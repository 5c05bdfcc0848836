"""`bertlab.embed`: sentence and token vectors from any encoder."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast, get_args

import numpy as np

from bertlab.data.batch import Batch, pad, starts_of, to_device
from bertlab.data.features import Encoded
from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.errors import UserError, counted, did_you_mean
from bertlab.inference.pipeline import Pipeline, each_input
from bertlab.inference.runners import ExportRunner, precision_for
from bertlab.interop.exported import ExportedModel, VectorRecipe
from bertlab.interop.load import open_checkpoint
from bertlab.models.io.stored import StoredModel
from bertlab.tasks.base import OutputKind
from bertlab.tasks.setup import own_length

if TYPE_CHECKING:
    from torch import Tensor

    from bertlab.models.io.sentence_transformers import SentenceRecipe
    from bertlab.models.pooling import SentenceHead
    from bertlab.training.runtime.precision import Precision

log = logging.getLogger(__name__)

Pooling = Literal["auto", "pooler", "mean", "first"]
Input = str | Sequence[str | None]  # A text, or a pair whose second text may be empty.

_USUAL_LENGTH = 512
# How many batches are sorted by length together. Token vectors wait in memory until all are done.
_BATCHES_PER_CHUNK, _BATCHES_PER_CHUNK_WITH_TOKENS = 32, 4


class EmbeddedText(NamedTuple):
    vector: np.ndarray  # [width]
    tokens: np.ndarray | None  # [length, hidden], special tokens included
    truncated: bool


def embed(checkpoint: str | os.PathLike[str], inputs: Iterable[Input], **options: Any) -> np.ndarray:
    """One vector for each text or pair: float32, [inputs, width]. The options are those of `Embedder`."""
    return Embedder(checkpoint, **options).embed(inputs)


class Embedder:
    """An encoder, loaded once. `layer` counts from the embeddings at 0, or from the top at -1.

    With `pooling="auto"`, a sentence-transformers model brings its own modules, prompts and `max_length`,
    and any other gives the mean.
    """

    def __init__(
        self,
        checkpoint: str | os.PathLike[str],
        *,
        pooling: Pooling = "auto",
        layer: int = -1,
        normalize: bool | None = None,
        prompt_name: str | None = None,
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
        stored = open_checkpoint(self.checkpoint)
        number_format = precision_for(stored, device, precision)
        if isinstance(stored, ExportedModel):
            self._open_export(stored, pooling, layer, normalize, max_length, batch_size)
        else:
            assert number_format is not None
            self._open_network(stored, pooling, layer, normalize, max_length, batch_size, number_format)
        self.pipeline.task = task = self.pipeline.task.with_prompt(prompt_name)
        self.pipeline.chunk_size = batch_size * _BATCHES_PER_CHUNK
        self.prompt, self.width, self.max_length = task.prompt, task.width, self.pipeline.encoder.max_length

    def _open_export(
        self,
        stored: ExportedModel,
        pooling: Pooling,
        layer: int,
        normalize: bool | None,
        max_length: int | None,
        batch_size: int,
    ) -> None:
        own, tokenizer = stored.vector_recipe, stored.tokenizer()
        if pooling != "auto" or layer != -1:
            raise _not_in_graph(f"layer={layer}" if pooling == "auto" else f"pooling={pooling}")
        if normalize is False and own.normalizes:
            raise _not_in_graph("normalize=false")
        encoder = _input_encoder(stored, tokenizer, max_length or stored.manifest.input_length)
        self.pooling, self.layer, self.normalize = "auto", layer, bool(normalize or own.normalizes)
        self.token_width = 0  # Its graph gives no token vectors.
        task = VectorTask(None, own, own.width, is_unit=self.normalize)
        self.pipeline = Pipeline(task, tokenizer, encoder, ExportRunner(stored, batch_size))

    def _open_network(
        self,
        stored: StoredModel,
        pooling: Pooling,
        layer: int,
        normalize: bool | None,
        max_length: int | None,
        batch_size: int,
        number_format: Precision,
    ) -> None:
        import torch

        from bertlab.inference.network_runner import NetworkRunner
        from bertlab.models.encoder import BareEncoder
        from bertlab.models.io.sentence_transformers import add_lower_casing, sentence_recipe

        tokenizer, depth = stored.tokenizer(), stored.config.num_hidden_layers
        if not -depth - 1 <= layer <= depth:
            raise UserError(f"layer={layer}, but the model has the layers 0 (its embeddings) to {depth}.")
        self.layer = layer % (depth + 1)
        own = sentence_recipe(stored) if pooling == "auto" and self.layer == depth else None
        if own and own.lower_case:
            add_lower_casing(tokenizer)
        if own and max_length is None:
            max_length = own_length(stored, own.max_length)
        encoder = _input_encoder(stored, tokenizer, max_length)
        self.network = BareEncoder(stored, tokenizer, self.layer)
        self.network.to(number_format.device, number_format.weights)

        head = own.head if own else self._plain_head(pooling, stored.config.hidden_size)
        if normalize is not None:
            head.set_normalizing(normalize)
        head.to(number_format.device, torch.float32).eval()
        task = VectorTask(head, own, head.width, is_unit=head.normalizes)
        network = partial(self.network, first_only=task.first_only)
        runner = NetworkRunner(network, number_format, batch_size, module=self.network.network)
        self.pipeline = Pipeline(task, tokenizer, encoder, runner)
        self.pooling = "pooler" if self.network.pooler in list(head.layers) else "+".join(head.modes)
        self.normalize, self.token_width = head.normalizes, stored.config.hidden_size

    def embed(self, inputs: Iterable[Input], *, prompt_name: str | None = None) -> np.ndarray:
        """float32, [inputs, width]. A lone text counts as a list of one."""
        is_first_cut = not self.pipeline.truncated
        vectors = [embedding.vector for embedding in self.stream(inputs, prompt_name=prompt_name)]
        if is_first_cut and (count := self.pipeline.truncated):  # An array has no place to say so.
            log.warning("Cut %s to the limit of %d tokens.", counted(count, "input"), self.max_length)
        return np.array(vectors) if vectors else np.empty((0, self.width), np.float32)

    def stream(
        self, inputs: Iterable[Input], *, tokens: bool = False, prompt_name: str | None = None
    ) -> Iterator[EmbeddedText]:
        """Each input's vector and, if asked for, its token vectors: in order, and in bounded memory."""
        pipeline = self.pipeline
        if tokens:
            if isinstance(runner := pipeline.runner, ExportRunner):
                raise _not_in_graph("tokens=true")
            pipeline = copy(pipeline)
            pipeline.task = replace(pipeline.task, keeps_tokens=True)
            pipeline.runner = replace(cast(Any, runner), network=partial(self.network, first_only=False))
            pipeline.chunk_size = pipeline.runner.batch_size * _BATCHES_PER_CHUNK_WITH_TOKENS
        task = pipeline.task.with_prompt(prompt_name)
        return pipeline.results((task.example_from(one, n) for n, one in enumerate(each_input(inputs))), task)

    def _plain_head(self, pooling: Pooling, hidden_size: int) -> SentenceHead:
        """Not the pooler by default: unless a task has tuned it, it only says which sentence comes next."""
        from bertlab.models.pooling import SentenceHead

        head = SentenceHead(["first" if pooling in ("first", "pooler") else "mean"], hidden_size)
        if pooling == "pooler":
            if self.network.pooler is None:
                raise UserError(f"{self.checkpoint} has no pooler. Use pooling=mean or pooling=first.")
            if not self.network.is_whole:
                raise UserError("The pooler reads only the top layer. Use pooling=mean or pooling=first.")
            head.append(self.network.pooler)
        return head


@dataclass(frozen=True)
class VectorTask:
    """Embedding as a pipeline's task. An example is two texts, and the network's logits are its states.

    A row's target, and its `unpooled`, is the number of its leading tokens that the pooling leaves out.
    """

    head: SentenceHead | None  # None for an export, whose graph gives the vectors.
    recipe: SentenceRecipe | VectorRecipe | None
    width: int
    is_unit: bool  # Whether the vectors have length 1.
    prompt_name: str | None = None
    keeps_tokens: bool = False
    output: OutputKind = "vectors"

    @property
    def prompt(self) -> str:
        name = self.prompt_name or (self.recipe and self.recipe.default_prompt)
        return self.recipe.prompts[name] if self.recipe and name else ""

    @property
    def pools_prompt(self) -> bool:
        return self.recipe is None or self.recipe.pools_prompt

    @property
    def first_only(self) -> bool:
        """Whether the network need give only each input's first token."""
        return (
            self.head is not None
            and self.head.modes == ("first",)
            and self.pools_prompt
            and not self.keeps_tokens
        )

    def with_prompt(self, name: str | None) -> Self:
        prompts = self.recipe.prompts if self.recipe else {}
        if name is not None and name not in prompts:
            hint = did_you_mean(name, prompts) if prompts else "It has none, or is run with another pooling."
            raise UserError(f"prompt_name={name} is not a prompt of this model. {hint}")
        return self if name is None else replace(self, prompt_name=name)

    def unpooled_tokens(self, encoder: InputEncoder) -> int:
        """How many of an input's first tokens the pooling leaves out."""
        if self.pools_prompt or not self.prompt:
            return 0
        return encoder.leading_specials + len(encoder.tokenize([self.prompt])[0])

    def for_inputs(self, inputs: Sequence[Any]) -> Self:
        return self

    def example_from(self, given: Any, number: int) -> tuple[str, str]:
        match given:
            case str(text) | [str(text), None]:
                return self.prompt + text.strip(), ""
            case [str(text), str(second)]:
                return self.prompt + text.strip(), second.strip()
        raise UserError(f"Input {number} should be a text or a pair of texts, not {given!r:.80}.")

    def input_count(self, example: tuple[str, str]) -> int:
        return 1

    def encode(self, examples: Sequence[tuple[str, str]], encoder: InputEncoder) -> list[Encoded]:
        firsts, seconds = (encoder.tokenize_starts(texts) for texts in zip(*examples, strict=True))
        encoded, unpooled = [], self.unpooled_tokens(encoder)
        for first, second, (_, is_pair) in zip(firsts, seconds, examples, strict=True):
            kept = encoder.fit(len(first), len(second)) if is_pair else (encoder.room(pair=False), 0)
            tokens = encoder.join(first[: kept[0]], second[: kept[1]] if is_pair else None)
            is_cut = len(first) > kept[0] or len(second) > kept[1]
            skipped = min(unpooled, len(tokens.input_ids) - 1)  # One is left, also after a cut.
            encoded.append(
                Encoded({}, [{**tokens._asdict(), "target": skipped, "unpooled": skipped}], is_cut)
            )
        return encoded

    def vectors(self, states: Tensor, batch: Batch) -> Tensor:
        """[tokens, hidden], or [inputs, hidden] with `first_only`, to [inputs, width]."""
        import torch

        lengths = np.ones(len(batch), int) if self.first_only else batch.inputs.lengths
        places = np.arange(lengths.max())
        mask = (places >= batch.targets.numpy()[:, None]) & (places < lengths[:, None])
        assert self.head is not None
        with torch.inference_mode():
            return self.head(pad(states.float(), lengths, 0), to_device(mask, states.device))

    def per_row(self, logits: Tensor, batch: Batch) -> list[tuple[np.ndarray, np.ndarray | None]]:
        vectors = self.vectors(logits, batch).cpu().numpy()
        if not self.keeps_tokens:
            return [(vector, None) for vector in vectors]
        tokens = np.split(logits.float().cpu().numpy(), starts_of(batch.inputs.lengths)[1:])
        return list(zip(vectors, tokens, strict=True))

    def row_output(self, logits: np.ndarray) -> tuple[np.ndarray, None]:
        (vector,) = logits
        return vector / max(float(vector.dot(vector)) ** 0.5, 1e-12) if self.is_unit else vector, None

    def decode(self, example: Encoded, outputs: Sequence[Any]) -> EmbeddedText:
        ((vector, tokens),) = outputs
        return EmbeddedText(vector, tokens, example.truncated)


def _not_in_graph(option: str) -> UserError:
    return UserError(
        f"An export gives only the vectors that its graph makes. For {option}, use the model that it was "
        "made from."
    )


def _input_encoder(stored: StoredModel, tokenizer: Any, max_length: int | None) -> InputEncoder:
    if stored.recipe and (layout := stored.decomposition):
        if max_length not in (None, length := stored.recipe.max_length):
            raise UserError(f"A decomposed model keeps its layout: max_length must be {length}.")
        return InputEncoder(tokenizer, length, Budgets(layout.first_budget, layout.second_budget))
    limit = stored.longest_input
    if max_length and limit and max_length > limit:
        raise UserError(f"max_length={max_length}, but this model takes at most {limit} tokens.")
    usual = min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    return InputEncoder(tokenizer, usual if max_length is None else max_length)
