"""The predictor between files: what `bertlab predict` and `bertlab index` do."""

import logging
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bertlab.data.columns import Given
from bertlab.data.judgements import lists_candidates
from bertlab.data.reading import Columns, Reading
from bertlab.data.sources import Source, open_files
from bertlab.errors import UserError, counted
from bertlab.inference.keeping import with_kept_columns
from bertlab.inference.loaded import LoadedModel
from bertlab.inference.passage_cache import StateType
from bertlab.inference.predictor import Predictor, load
from bertlab.inference.transcriber import Transcriber
from bertlab.inference.writing import write_predictions
from bertlab.schema import paths_of
from bertlab.settings import InputSettings, LoadSettings
from bertlab.tasks.splits import with_columns
from bertlab.training.process import tune_for_work

log = logging.getLogger(__name__)


def load_for_command(settings: LoadSettings, **options: Any) -> Predictor | Transcriber:
    tune_for_work()
    return load(
        settings.checkpoint,
        device=settings.accelerator,
        precision=settings.precision,
        batch_size=settings.batch_size,
        **options,
    )


def text_model(model: Predictor | Transcriber) -> Predictor:
    if isinstance(model, Transcriber):
        raise UserError("This command is for text models, and the checkpoint is a speech model.")
    return model


def predict_files(
    model: Predictor | Transcriber, files: str | list[str], data: InputSettings, out: Path, keep: Given = None
) -> None:
    """Write `out` in the format of its suffix, whole or not at all."""
    if isinstance(model, Transcriber):
        if data.columns or data.sheet:
            key = "columns" if data.columns else "sheet"
            raise UserError(f"data.{key} does not apply to speech input. Give a manifest with a header.")
        if keep:
            raise UserError("keep does not apply to speech input. Join the transcripts by their id.")
        if isinstance(data.text, list):
            raise UserError("For speech, data.text names one column.")
        columns = Columns(text=data.text, id=data.id)
        count = write_predictions(model._stream(list(map(str, paths_of(files))), columns, data.encoding), out)
        log.info("Transcribed %s recordings.", f"{count:,}")
    else:
        source = open_files(files, split="test", encoding=data.encoding)
        _predict_texts(model._model, source.laid_out(data.columns, data.sheet), data, out, keep)


def _predict_texts(model: LoadedModel, source: Source, data: InputSettings, out: Path, keep: Given) -> None:
    task = with_columns(model.task, text=data.text, text_pair=data.text_pair, id=data.id)
    reading = Reading(source, task.columns, labelled=False, needs_id=bool(data.id))
    model.task = task
    if model.may_be_reranker and lists_candidates(reading):
        model = model.as_reranker()
    model.task = task = model.task.fitted(reading)
    predictions = (
        with_kept_columns(reading, task.read, model.stream, keep)
        if keep
        else model.stream(task.read(reading))
    )
    count = write_predictions(predictions, out)
    log.info(
        "Predicted %s, of which %.1f%% were truncated.",
        counted(count, "input"),
        100 * model.truncated / count,
    )
    if (cache := model.cache) is not None:
        log.info(
            "The cache had %s of %s passage windows.", f"{cache.hits:,}", f"{cache.hits + cache.misses:,}"
        )


def index_file(
    predictor: Predictor, source: Source, column: Given, out: Path, dtype: StateType | None
) -> None:
    model = predictor._model
    task = model.task
    parts = task.columns.text_parts if task.cached == "first" else task.columns.text_pair_parts
    columns = Columns(text=task.cached_columns()).named(text=column or parts)
    passages = task.read_passages(Reading(source, columns, labelled=False))
    added = predictor.index(tqdm(passages, "index", unit=" passages", leave=False, disable=None), out, dtype)
    cache = model.cache
    assert cache is not None and model.shortlist is not None
    model.shortlist.prepare()  # Now, so that a cache which is later read-only has it.
    log.info(
        "Added %s. The cache holds %s in %s: %.1f MB.",
        counted(added, "passage"), f"{len(cache):,}", cache.dtype, cache.size_in_bytes / 1e6,
    )  # fmt: skip
