"""An embedding model as a first stage, for `task=rank` and for the passage cache."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from bertlab import resources
from bertlab.data.features import Row, chunked, collate
from bertlab.data.vectors import VectorIndex
from bertlab.errors import UserError
from bertlab.interop.exported import ExportedModel
from bertlab.interop.load import open_checkpoint
from bertlab.models.io.stored import StoredModel
from bertlab.runs import atomic
from bertlab.runs.publishing import public_name
from bertlab.tasks.ranking.embedding import Embedding
from bertlab.tasks.setup import own_length, stored_input_encoder

if TYPE_CHECKING:
    from bertlab.training.runtime.precision import Precision

# These models were trained with prompts, which only their cards state.
_E5 = re.compile(r"\be5-(small|base|large)(?!.*instruct)", re.IGNORECASE)
_E5_PROMPTS = {"query": "query: ", "document": "passage: "}
_PROBE = "Which of these passages was written in 1998, and why does the river freeze?"
_BATCHES_PER_CHUNK = 16


class _LoneTexts(Embedding):
    """For a query or a passage by itself."""

    @property
    def compares_by_dot_product(self) -> bool:
        return self._measure in ("cosine", "dot")

    def prompted(self, text: str, *, is_query: bool) -> str:
        text = self._query_and_passage_prompts[not is_query] + text
        return text.lower() if self.lower_case else text


class Retriever:
    """Its task is always bertlab's own, whichever its files name: a cache from anyone may lead to them."""

    def __init__(self, location: str, device: str = "auto", batch_size: int = 32) -> None:
        self.location, self.batch_size = location, batch_size
        stored = open_checkpoint(location)
        if stored.head is not None or stored.is_for_speech:
            raise UserError(
                f"retriever={location} has a task head. It should be an embedding model, such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        export = stored.manifest if isinstance(stored, ExportedModel) else None
        task = _LoneTexts(name="embedding", max_length=_length_of(stored)).for_model(stored)
        is_e5 = _E5.search(export.checkpoint if export else "" if stored.recipe else public_name(location))
        self._task = task.but(prompts=_E5_PROMPTS) if is_e5 and not task.prompts else task
        if not self._task.compares_by_dot_product:
            raise UserError(f"retriever={location} compares its vectors by distance. Use one with a cosine.")
        tokenizer = stored.tokenizer()
        self._encoder = stored_input_encoder(self._task, stored, tokenizer, None)
        self.is_quantised = export is not None and export.weights == "int8"
        self._outputs: Callable[[Sequence[Row]], list[np.ndarray]]
        if isinstance(stored, ExportedModel):
            graphs = stored.graphs(batch_size)
            self._outputs = lambda rows: list(map(self._task.row_output, graphs.outputs(rows)))
        else:
            from bertlab.training.evaluation import Runner

            precision = _full_precision(device)
            network = stored.network(self._task.head, tokenizer).to(precision.device)
            runner = Runner(network, precision, batch_size)
            self._outputs = lambda rows: runner.outputs(
                np.array([len(row["input_ids"]) for row in rows]),
                lambda some: collate([rows[number] for number in some]),
                self._task.per_row,
            )

    @cached_property
    def probe(self) -> np.ndarray:
        """[2, width]: one text as a query and as a passage. It tells whether two models' vectors can mix."""
        return np.vstack([self.query_vector(_PROBE), self.passage_vectors([_PROBE])])

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.probe.tobytes() + self._encoder.fingerprint.encode()).hexdigest()[:24]

    def spare_tokens(self, passage: str) -> int:
        """Negative if the model would cut it."""
        (tokens,) = self._encoder.tokenize([self._task.prompted(passage, is_query=False)])
        return self._encoder.room(pair=False) - len(tokens)

    def query_vector(self, query: str) -> np.ndarray:
        return self._vectors([query], is_query=True)[0]

    def passage_vectors(self, passages: Sequence[str]) -> np.ndarray:
        """[passages, width]"""
        return self._vectors(passages, is_query=False)

    def corpus_vectors(self, passages: Sequence[str]) -> np.ndarray:
        """As `passage_vectors`, for any number, and in fp16."""
        texts = tqdm(passages, "retriever", unit=" passages", leave=False, disable=None)
        chunks = chunked(texts, self.batch_size * _BATCHES_PER_CHUNK)
        return np.vstack([self.passage_vectors(chunk).astype(np.float16) for chunk in chunks])

    def index_of(self, passages: Sequence[str]) -> VectorIndex:
        """The vectors are kept, since each split, a teacher and the next run search the same corpus."""
        digest = hashlib.sha256(self.fingerprint.encode())
        for text in passages:
            digest.update(hashlib.sha256(text.encode()).digest())
        file = resources.cache_root() / "vectors" / f"{digest.hexdigest()[:24]}.npz"
        with FileLock(file.with_suffix(".lock")):
            if not file.is_file():
                vectors = self.corpus_vectors(passages)
                with atomic.atomic_path(file) as aside, aside.open("wb") as content:
                    np.savez(content, vectors=vectors)
        try:
            with np.load(file) as kept:  # Unlike a bare array, it has a checksum.
                vectors = kept["vectors"]
        except Exception as error:  # Damaged headers give errors of many types.
            raise UserError(f"The vectors in {file} are damaged ({error}). Delete that file.") from None
        return VectorIndex.of(vectors)

    def _vectors(self, texts: Sequence[str], *, is_query: bool) -> np.ndarray:
        encoder, room = self._encoder, self._encoder.room(pair=False)
        starts = encoder.tokenize_starts([self._task.prompted(text, is_query=is_query) for text in texts])
        rows = [{**encoder.join(one[:room])._asdict(), "target": 0} for one in starts]
        return np.concatenate(self._outputs(rows))


def _length_of(stored: StoredModel) -> int:
    if stored.recipe:
        return stored.recipe.max_length
    from bertlab.models.io.sentence_transformers import sentence_recipe

    own = sentence_recipe(stored)
    return own_length(stored, own.max_length if own else None)


def _full_precision(device: str) -> Precision:
    from bertlab.training.runtime.precision import Precision
    from bertlab.training.runtime.world import choose_device

    return Precision.choose("32", choose_device(device))
