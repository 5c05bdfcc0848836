"""A loaded model between files: what `bertlab predict`, `index`, `ask` and `embed` do."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from bertlab.config.schema import paths_of
from bertlab.config.settings import InputSettings, LoadSettings
from bertlab.data.columns import Columns, Given
from bertlab.data.reader import SplitReader
from bertlab.data.sources import Source
from bertlab.data.texts import read_inputs
from bertlab.errors import UserError, counted
from bertlab.inference.cache.database import StateType
from bertlab.inference.cache.indexer import report
from bertlab.inference.cache.inputs import Inputs
from bertlab.inference.cache.shortlist import PassageList
from bertlab.inference.embedder import Embedder
from bertlab.inference.predictor import Predictor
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
    if model.cache is not None and model.stored.decomposition is None:
        raise UserError(f"{model.stored.location} has no separated layers, so index= would spare it no work.")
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


def index_files(
    model: Predictor,
    given: str | list[str] | None,
    data: InputSettings,
    out: Path,
    *,
    dtype: StateType | None,
    remove: Sequence[str | int],
    passage_length: int | None,
    keep: Given,
) -> None:
    model.require_passages()
    inputs = Inputs()
    if given:
        reader = model.input_reader(data, model.indexer.retriever_for(out), passage_length, keep)
        inputs = reader.read(given, out)
    report(*model.indexer.index(inputs, out, dtype, remove, prepares=True))
    model.warn_of_long(inputs)


def read_passages(model: Predictor, given: str | list[str], data: InputSettings) -> PassageList:
    """As a new cache would have them. The other keys of `data` are for the questions."""
    retriever = model.indexer.retrievers.chosen()
    columns = Columns().named(text=data.text_pair)
    reader = replace(
        model.input_reader(InputSettings(encoding=data.encoding), retriever, None),
        passages_in=lambda table: read_corpus(SplitReader(table, columns)),
    )
    passages, places = [], Counter[str]()
    for number, entry in enumerate(reader.read(given).entries):
        places[source := entry.file.name if entry.file else ""] += 1
        name = f"{source}#{places[source]}" if entry.is_named_by_file else number
        passages += [
            (name if entry.id is None else entry.id, one, source, entry.details) for one in entry.texts
        ]
    return PassageList(passages, retriever)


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
