"""The embedder between files: what `bertlab embed` does."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import tee
from pathlib import Path

import numpy as np
from tqdm import tqdm

from bertlab.data.reading import Reading
from bertlab.data.texts import read_inputs
from bertlab.inference.embedding import Embedder
from bertlab.runs import atomic

log = logging.getLogger(__name__)

EMBEDDINGS_FORMAT = 1


def embed_file(embedder: Embedder, reading: Reading, folder: Path, *, tokens: bool) -> None:
    for _ in read_inputs(reading):  # Reading is cheap, and a broken last row should not cost hours.
        pass
    examples, ahead = tee(read_inputs(reading))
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
