"""The files that hold predictions and embeddings."""

import csv
import json
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from tqdm import tqdm

from bertlab.data.columns import candidates, joined_name, plain
from bertlab.data.reader import SplitReader
from bertlab.data.texts import TextExample
from bertlab.errors import UserError, did_you_mean
from bertlab.inference.embedder import EmbeddedText, Embedder
from bertlab.runs import atomic
from bertlab.runs.checksums import checksum_of
from bertlab.runs.spreadsheet import as_text

EMBEDDINGS_FORMAT = 1

Read = Callable[[SplitReader], Iterable[Any]]
Predict = Callable[[Iterable[Any]], Iterable[Mapping[str, Any]]]


def write_predictions(predictions: Iterable[Mapping[str, Any]], out: Path) -> int:
    """In the format of the suffix, whole or not at all. Returns their number."""
    count, is_csv = 0, out.suffix.lower() == ".csv"
    out.parent.mkdir(parents=True, exist_ok=True)
    # A file without a name is gone with its process, however that ends.
    with (
        atomic.writing_to(out),
        TemporaryFile("w+", encoding="utf-8", errors="backslashreplace", newline="", dir=out.parent) as file,
    ):
        if is_csv:
            file.write("\ufeff")  # It makes Excel read the file as UTF-8.
        table = csv.writer(file)
        for count, prediction in enumerate(
            tqdm(predictions, "predict", unit=" inputs", leave=False, disable=None), 1
        ):
            if not is_csv:
                file.write(_as_json(prediction) + "\n")
                continue
            values = _with_probability(prediction)
            if count == 1:
                table.writerow(map(as_text, values))
            table.writerow(map(_cell, values.values()))
        file.seek(0)
        with atomic.atomic_path(out) as aside, aside.open("w", encoding="utf-8", newline="") as named:
            shutil.copyfileobj(file, named)
    return count


def _with_probability(prediction: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where one class is predicted, its score gets a column to sort by."""
    values = dict(prediction)
    if isinstance(values.get("scores"), Mapping) and not isinstance(values["prediction"], list):
        scores = values.pop("scores")
        values |= {"probability": scores[values["prediction"]], "scores": scores}
    return values


def _cell(value: Any) -> Any:
    """Lists and scores would need columns that vary from row to row, so each is one cell of JSON."""
    if isinstance(value, list | tuple | Mapping):
        return _as_json(value)
    return as_text(value) if isinstance(value, str) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # Parquet has dates and decimals.


def with_kept_columns(
    reader: SplitReader, read: Read, predict: Predict, keep: str | Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Each prediction's `id`, then its row's cells, then the rest of it."""
    columns = _kept_columns(reader, read, keep)
    ahead, behind = tee(reader.traced(read))
    names: dict[str, str] | None = None
    for prediction, (_, _, row) in zip(predict(example for example, _, _ in ahead), behind, strict=True):
        names = names or _free_names(columns, prediction)
        cells = {name: _without_nan(row.cells.get(column)) for column, name in names.items()}
        yield {"id": prediction["id"], **cells, **prediction}


def _kept_columns(reader: SplitReader, read: Read, keep: str | Sequence[str]) -> list[str]:
    """This takes a pass of its own, as a table's header must hold a field that only its last record has."""
    joined = set(map(joined_name, reader.columns.parts().values()))
    wanted = None if keep == "all" else candidates(keep, ())

    def is_wanted(name: str) -> bool:
        return name not in joined and (wanted is None or plain(name) in map(plain, wanted))

    found: dict[str, Any] = {}
    known, id_columns = None, set()
    for _, header, row in reader.aside().traced(read):
        if header is not known:
            known = header
            id_columns.add(reader.id_column(header))
            for name, count in Counter(filter(is_wanted, header.names)).most_common(1):
                if count > 1:
                    raise UserError(
                        f"{header.path} has {count} columns named {name!r}, and only one could be kept. "
                        "Rename them, or name the others with keep=[NAME,...]."
                    )
        found.update(row.cells)
    for name in wanted or ():
        if plain(name) not in map(plain, found):
            hint = did_you_mean(name, found.keys() - joined)
            raise UserError(f"{reader.source.description} has no column {name!r} to keep. {hint}")
    is_the_id = id_columns == {"id"}  # Then the prediction has it already.
    return [name for name in found if is_wanted(name) and not (name == "id" and is_the_id)]


def _free_names(columns: Sequence[str], prediction: Mapping[str, Any]) -> dict[str, str]:
    """A column that is called like a part of the prediction becomes `input_NAME`."""
    reserved = {*prediction, "scores", "probability"}  # A CSV file derives the last from the one before.
    taken, names = {*reserved, *columns}, {}
    for column in columns:
        name = column
        while column in reserved and name in taken:
            name = f"input_{name}"
        names[column] = name
        taken.add(name)
    return names


def _without_nan(cell: Any) -> Any:
    """It means an empty cell, and JSON has no spelling for it."""
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def write_embeddings(
    embedder: Embedder, embedded: Iterable[tuple[EmbeddedText, TextExample]], folder: Path, tokens: bool
) -> tuple[int, int]:
    """Returns how many inputs there were, and how many of them were cut."""
    rows = token_count = truncated = 0
    with ExitStack() as stack:
        add_vector = stack.enter_context(_growing_array(folder / "cls_emb.npy", "<f4", embedder.width))
        origins = stack.enter_context((folder / "rows.jsonl").open("w", encoding="utf-8"))
        if tokens:
            add_tokens = stack.enter_context(
                _growing_array(folder / "top_layer_emb.npy", "<f4", embedder.token_width)
            )
            add_offset = stack.enter_context(_growing_array(folder / "offsets.npy", "<i8"))
            add_offset(np.array([0]))
        for embedding, example in tqdm(embedded, "embed", unit=" inputs", leave=False, disable=None):
            rows, truncated = rows + 1, truncated + embedding.truncated
            add_vector(embedding.vector[None])
            origin = {"id": example.id, "source": example.where, "truncated": embedding.truncated}
            origins.write(json.dumps(origin) + "\n")
            if embedding.tokens is not None:
                token_count += len(embedding.tokens)
                add_tokens(embedding.tokens)
                add_offset(np.array([token_count]))
    keys = ("checkpoint", "pooling", "layer", "normalize", "prompt", "max_length")
    about = {"format": EMBEDDINGS_FORMAT, **{key: getattr(embedder, key) for key in keys}}
    atomic.write_json(
        folder / "embeddings.json",
        about | {"rows": rows, "truncated": truncated, "crc32": checksums_in(folder)},
    )
    return rows, truncated


def checksums_in(folder: Path) -> dict[str, int]:
    """By file name, for whichever program reads these files later."""
    return {file.name: checksum_of(file) for file in sorted(folder.iterdir())}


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
