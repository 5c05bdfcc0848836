"""Sentence and token vectors from any encoder, in memory or between files."""

import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import tee
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from tqdm import tqdm

from bertlab.data.batch import PackedBatch
from bertlab.data.features import chunked
from bertlab.data.reader import SplitReader
from bertlab.data.texts import read_inputs
from bertlab.data.tokenizer import Budgets, InputEncoder, Tokens
from bertlab.errors import UserError
from bertlab.inference.inputs import InputWatch, each_input
from bertlab.interop.load import open_model
from bertlab.models.encoder import BareEncoder
from bertlab.models.io.load import longest_input
from bertlab.models.io.sentence_transformers import sentence_recipe
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.tasks.base import own_length
from bertlab.training.runtime.memory import explaining_out_of_memory
from bertlab.training.runtime.precision import Precision
from bertlab.training.runtime.world import choose_device

log = logging.getLogger(__name__)

Pooling = Literal["auto", "pooler", "mean", "first"]
Input = str | Sequence[str | None]  # A text, or a pair whose second text may be empty.

_USUAL_LENGTH = 512
# How many batches are sorted by length together. Token vectors wait in memory until all are done.
_BATCHES_PER_CHUNK, _BATCHES_PER_CHUNK_WITH_TOKENS = 32, 4
EMBEDDINGS_FORMAT = 1


class Embedding(NamedTuple):
    vector: np.ndarray  # [hidden]
    tokens: np.ndarray | None  # [length, hidden], special tokens included
    truncated: bool


def embed(checkpoint: str | os.PathLike[str], inputs: Iterable[Input], **options: Any) -> np.ndarray:
    """One vector for each text or pair: float32, [inputs, hidden]. The options are those of `Embedder`."""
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
        self.layer, self._batch_size, self._lower_case = layer % (depth + 1), batch_size, False
        if pooling == "auto" and self.layer == depth and (own := sentence_recipe(stored)):
            pooling, self._lower_case = own.pooling, own.lower_case
            normalize = own.normalize if normalize is None else normalize
            if max_length is None:
                max_length = own_length(stored, own.max_length)
        self.normalize = bool(normalize)
        self._precision = Precision.choose(str(precision), choose_device(device))
        self._encoder = _input_encoder(stored, tokenizer, max_length)
        self._watch = InputWatch(self._encoder)
        self._network = BareEncoder(stored, tokenizer, self.layer)
        self._network.to(self._precision.device, self._precision.weights)
        self.pooling = self._choose_pooling(pooling)
        self.width: int = stored.config.hidden_size
        self.max_length = self._encoder.max_length

    def embed(self, inputs: Iterable[Input]) -> np.ndarray:
        """float32, [inputs, hidden]. A lone text counts as a list of one."""
        embeddings = list(self.stream(inputs))
        self._watch.note_cuts(sum(embedding.truncated for embedding in embeddings))
        vectors = [embedding.vector for embedding in embeddings]
        return np.stack(vectors) if vectors else np.empty((0, self.width), np.float32)

    def stream(self, inputs: Iterable[Input], *, tokens: bool = False) -> Iterator[Embedding]:
        """Each input's vector and, if asked for, its token vectors: in order, and in bounded memory."""
        batches = _BATCHES_PER_CHUNK_WITH_TOKENS if tokens else _BATCHES_PER_CHUNK
        for chunk in chunked(each_input(inputs), self._batch_size * batches):
            rows = self._rows(chunk)
            self._watch.note_tokens(row.input_ids for row, _ in rows)
            order = sorted(range(len(rows)), key=lambda index: -len(rows[index][0].input_ids))
            done = {}
            for indices in chunked(order, self._batch_size):
                batch = PackedBatch.of([rows[index][0]._asdict() for index in indices])
                for index, vector, states in zip(indices, *self._compute(batch, tokens), strict=True):
                    done[index] = Embedding(vector, states, truncated=rows[index][1])
            yield from (done.pop(index) for index in range(len(rows)))

    def _rows(self, inputs: Sequence[Input]) -> list[tuple[Tokens, bool]]:
        texts = list(map(_texts_of, inputs))
        if self._lower_case:
            texts = [(first.lower(), second.lower()) for first, second in texts]
        firsts, seconds = (self._encoder.tokenize_starts(side) for side in zip(*texts, strict=True))
        return [
            self._fitted(first, second if text else None)
            for first, second, (_, text) in zip(firsts, seconds, texts, strict=True)
        ]

    def _fitted(self, first: list[int], second: list[int] | None) -> tuple[Tokens, bool]:
        """The model's input, and whether it was cut."""
        if second is None:
            room = self._encoder.room(pair=False)
            return self._encoder.join(first[:room]), len(first) > room
        kept = self._encoder.fit(len(first), len(second))
        return self._encoder.join(first[: kept[0]], second[: kept[1]]), kept != (len(first), len(second))

    def _compute(self, batch: PackedBatch, tokens: bool) -> tuple[np.ndarray, Sequence[np.ndarray | None]]:
        first_only = self.pooling != "mean" and not tokens
        with (
            explaining_out_of_memory(self._batch_size, "batch_size"),
            torch.inference_mode(),
            self._precision.autocast(),
        ):
            states = self._network(batch.to(self._precision.device), first_only=first_only)
            per_input = states.split(1 if first_only else batch.lengths.tolist())
            if self.pooling == "mean":
                vectors = torch.stack([one.float().mean(0) for one in per_input])
            else:
                vectors = torch.stack([one[0] for one in per_input])
            if self.pooling == "pooler":
                vectors = self._network.pool(vectors)
            vectors = torch.nn.functional.normalize(vectors.float()) if self.normalize else vectors.float()
        if not tokens:
            return vectors.cpu().numpy(), [None] * len(vectors)
        return vectors.cpu().numpy(), np.split(states.float().cpu().numpy(), np.cumsum(batch.lengths)[:-1])

    def _choose_pooling(self, pooling: Pooling) -> Pooling:
        if not self._network.has_pooler:
            obstacle = f"{self.checkpoint} has no pooler"
        elif not self._network.is_whole:
            obstacle = "The pooler reads only the top layer"
        else:
            return "pooler" if pooling == "auto" else pooling
        if pooling == "pooler":
            raise UserError(f"{obstacle}. Use pooling=mean or pooling=first.")
        if pooling == "auto":
            log.info("%s, so each input's vector is that of its first token.", obstacle)
        return "first" if pooling == "auto" else pooling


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


def _texts_of(given: Input) -> tuple[str, str]:
    match given:
        case str(text) | [str(text), None]:
            return text.strip(), ""
        case [str(text), str(second)]:
            return text.strip(), second.strip()
    raise UserError(f"An input should be a text or a pair of texts, not {given!r:.80}.")


def embed_file(embedder: Embedder, reader: SplitReader, folder: Path, *, tokens: bool) -> None:
    for _ in read_inputs(reader):  # Reading is cheap, and a broken last row should not cost hours.
        pass
    examples, ahead = tee(read_inputs(reader))
    embeddings = embedder.stream(((one.text, one.text_pair) for one in ahead), tokens=tokens)
    rows = token_count = truncated = 0
    with ExitStack() as stack:
        add_vector = stack.enter_context(_growing_array(folder / "cls_emb.npy", "<f4", embedder.width))
        origins = stack.enter_context((folder / "rows.jsonl").open("w", encoding="utf-8"))
        if tokens:
            add_tokens = stack.enter_context(
                _growing_array(folder / "top_layer_emb.npy", "<f4", embedder.width)
            )
            add_offset = stack.enter_context(_growing_array(folder / "offsets.npy", "<i8"))
            add_offset(np.array([0]))
        progress = tqdm(embeddings, "embed", unit=" inputs", leave=False, disable=None)
        for embedding, example in zip(progress, examples, strict=True):
            rows, truncated = rows + 1, truncated + embedding.truncated
            add_vector(embedding.vector[None])
            origin = {"id": example.id, "source": example.where, "truncated": embedding.truncated}
            origins.write(json.dumps(origin) + "\n")
            if embedding.tokens is not None:
                token_count += len(embedding.tokens)
                add_tokens(embedding.tokens)
                add_offset(np.array([token_count]))
    keys = ("checkpoint", "pooling", "layer", "normalize", "max_length")
    about = {"format": EMBEDDINGS_FORMAT, **{key: getattr(embedder, key) for key in keys}}
    atomic.write_json(folder / "embeddings.json", about | {"rows": rows, "truncated": truncated})
    log.info(
        "Embedded %s inputs (pooling: %s), of which %s were cut to %d tokens.",
        f"{rows:,}", embedder.pooling, f"{truncated:,}", embedder.max_length,
    )  # fmt: skip


@contextmanager
def _growing_array(path: Path, dtype: str, *row_shape: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends rows to a .npy file. NumPy's header has room for any row count."""
    count = 0

    def write_header() -> None:
        header = {"descr": dtype, "fortran_order": False, "shape": (count, *row_shape)}
        np.lib.format.write_array_header_1_0(file, header)

    def append(rows: np.ndarray) -> None:
        nonlocal count
        file.write(np.ascontiguousarray(rows, dtype).data)
        count += len(rows)

    with path.open("wb") as file:
        write_header()
        yield append
        file.seek(0)
        write_header()
