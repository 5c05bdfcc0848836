"""A loaded model between files: what `bertlab predict`, `index`, `ask` and `embed` do."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from bertlab.config.schema import paths_of
from bertlab.config.settings import InputSettings, LoadSettings
from bertlab.data.columns import Columns, Given
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source
from bertlab.data.texts import read_inputs
from bertlab.errors import UserError, counted
from bertlab.inference.cache.shortlist import PassageList
from bertlab.inference.cache.store import Entry, StateType
from bertlab.inference.embedder import Embedder
from bertlab.inference.predictor import Predictor, with_distinct_ids
from bertlab.inference.writers import with_kept_columns, write_embeddings, write_predictions
from bertlab.tasks.ranking.collection import read_corpus, read_queries
from bertlab.tasks.splits import with_columns
from bertlab.training.runtime.process import tune_for_work

if TYPE_CHECKING:
    from bertlab.inference.transcriber import Transcriber

log = logging.getLogger(__name__)

T = TypeVar("T")


def load_for_command(load: Callable[..., T], settings: LoadSettings, **options: Any) -> T:
    """`load` is `bertlab.load`, `Embedder`, or another that takes their common options."""
    tune_for_work()
    options |= {
        "device": settings.accelerator,
        "precision": settings.precision,
        "batch_size": settings.batch_size,
    }
    return load(settings.checkpoint, **options)


def predict_file(model: Predictor, source: Source, data: InputSettings, out: Path, keep: Given) -> None:
    task = with_columns(model.task, text=data.text, text_pair=data.text_pair, id=data.id)
    source = source.laid_out(data.columns, data.sheet)
    reader = SplitReader(source, task.columns, labelled=False, needs_id=bool(data.id))
    task = task.fitted(reader)
    predict = partial(model.results, task=task)
    predictions = with_kept_columns(reader, task.read, predict, keep) if keep else predict(task.read(reader))
    count = write_predictions(predictions, out)
    share = 100 * model.truncated / count
    log.info("Predicted %s, of which %.1f%% were truncated.", counted(count, "input"), share)
    if (cache := model.cache) is not None:
        log.info(
            "The cache had %s of %s passage windows.", f"{cache.hits:,}", f"{cache.hits + cache.misses:,}"
        )


def transcribe_files(model: Transcriber, files: str | list[str], data: InputSettings, out: Path) -> None:
    if data.columns or data.sheet:
        key = "columns" if data.columns else "sheet"
        raise UserError(f"data.{key} does not apply to speech input. Give a manifest with a header.")
    if isinstance(data.text, list):
        raise UserError("For speech, data.text names one column.")
    locations, columns = list(map(str, paths_of(files))), Columns(text=data.text, id=data.id)
    count = write_predictions(model.transcripts(locations, columns, data.encoding), out)
    log.info("Transcribed %s.", counted(count, "recording"))


def index_file(
    model: Predictor, source: Source, data: InputSettings, out: Path, dtype: StateType | None
) -> None:
    source = source.laid_out(data.columns, data.sheet)
    read = partial(model.task.passages_in, column=data.text or data.text_pair, id=data.id)
    # Reading is cheap, and input that is refused halfway should leave the cache as it was.
    count = sum(1 for _ in with_distinct_ids(read(source), source.description))

    def entries() -> Iterator[Entry]:
        if source.class_root:  # Each of its files is one text.
            yield from (Entry(*passage, source.class_root) for passage in read(source))
            return
        for file in source.files:
            with suppress(UserError):  # All have been read once, so it can only be that this one is empty.
                yield from (Entry(*passage, file) for passage in read(replace(source, files=(file,))))

    added = model.add(
        tqdm(entries(), "index", count, unit=" passages", leave=False, disable=None), out, dtype
    )
    cache = model.cache
    assert cache is not None and model.cached_passages is not None
    model.cached_passages.prepare()  # Now, so that a cache which is later read-only has its BM25 index.
    log.info(
        "Added %s. The cache holds %s in %s: %.1f MB.",
        counted(added, "passage"), f"{len(cache):,}", cache.dtype, cache.size_in_bytes / 1e6,
    )  # fmt: skip


def read_passages(source: Source, column: Given) -> PassageList:
    return PassageList(list(read_corpus(SplitReader(source, Columns().named(text=column)))))


def answer_file(ask: Callable[[str], Any], questions: Source, data: InputSettings, out: Path) -> None:
    columns = Columns().named(text=data.text, id=data.id)
    reader = SplitReader(questions.laid_out(data.columns, data.sheet), columns, needs_id=bool(data.id))
    lines = ({"id": own, "question": text, "answers": ask(text)} for own, text in read_queries(reader))
    log.info("Answered %s questions.", f"{write_predictions(lines, out):,}")


def embed_file(
    embedder: Embedder, source: Source, data: InputSettings, folder: Path, *, tokens: bool
) -> None:
    columns = Columns().named(text=data.text, text_pair=data.text_pair, id=data.id)
    reader = SplitReader(source.laid_out(data.columns, data.sheet), columns, labelled=False, needs_id=True)
    for _ in read_inputs(reader):  # Reading is cheap, and a broken last row should not cost hours.
        pass
    examples, ahead = tee(read_inputs(reader))
    embeddings = embedder.stream(((one.text, one.text_pair) for one in ahead), tokens=tokens)
    rows, truncated = write_embeddings(embedder, zip(embeddings, examples, strict=True), folder, tokens)
    log.info(
        "Embedded %s inputs (pooling: %s), of which %s were cut to %d tokens.",
        f"{rows:,}", embedder.pooling, f"{truncated:,}", embedder.max_length,
    )  # fmt: skip
