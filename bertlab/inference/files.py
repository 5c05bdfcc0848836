"""The predictor between files: what `bertlab predict`, `index` and `ask` do."""

import csv
import json
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bertlab.config.schema import paths_of
from bertlab.config.settings import InputSettings, LoadSettings
from bertlab.data.bm25 import Bm25
from bertlab.data.columns import Given, candidates, joined_name, plain
from bertlab.data.reader import Columns, SplitReader
from bertlab.data.sources import Source, open_files
from bertlab.errors import UserError, counted, did_you_mean
from bertlab.inference.cache.store import StateType
from bertlab.inference.loaded import LoadedModel
from bertlab.inference.predictor import Predictor, load
from bertlab.inference.transcriber import Transcriber
from bertlab.runs import atomic
from bertlab.runs.spreadsheet import as_text
from bertlab.tasks.ranking.collection import read_corpus, read_queries
from bertlab.tasks.ranking.reader import lists_candidates
from bertlab.tasks.splits import with_columns
from bertlab.training.runtime.process import tune_for_work

log = logging.getLogger(__name__)

Read = Callable[[SplitReader], Iterable[Any]]
Predict = Callable[[Iterable[Any]], Iterable[Mapping[str, Any]]]
Ask = Callable[[str], list[dict[str, Any]]]


def write_predictions(predictions: Iterable[Mapping[str, Any]], out: Path) -> int:
    """In the format of the suffix, whole or not at all. Returns their number."""
    count, is_csv = 0, out.suffix.lower() == ".csv"
    # The byte-order mark makes Excel read a CSV file as UTF-8.
    encoding = "utf-8-sig" if is_csv else "utf-8"
    with (
        atomic.atomic_path(out) as aside,
        aside.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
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
    columns = _columns(reader, read, keep)
    ahead, behind = tee(reader.traced(read))
    names: dict[str, str] | None = None
    for prediction, (_, _, row) in zip(predict(example for example, _, _ in ahead), behind, strict=True):
        names = names or _free_names(columns, prediction)
        cells = {name: _without_nan(row.cells.get(column)) for column, name in names.items()}
        yield {"id": prediction["id"], **cells, **prediction}


def _columns(reader: SplitReader, read: Read, keep: str | Sequence[str]) -> list[str]:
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
    reader = SplitReader(source, task.columns, labelled=False, needs_id=bool(data.id))
    model.task = task
    if model.may_be_reranker and lists_candidates(reader):
        model = model.as_reranker()
    model.task = task = model.task.fitted(reader)
    predictions = (
        with_kept_columns(reader, task.read, model.stream, keep) if keep else model.stream(task.read(reader))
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
    passages = task.read_passages(SplitReader(source, columns, labelled=False))
    added = predictor.index(tqdm(passages, "index", unit=" passages", leave=False, disable=None), out, dtype)
    cache = model.cache
    assert cache is not None and model.shortlist is not None
    model.shortlist.prepare()  # Now, so that a cache which is later read-only has it.
    log.info(
        "Added %s. The cache holds %s in %s: %.1f MB.",
        counted(added, "passage"), f"{len(cache):,}", cache.dtype, cache.size_in_bytes / 1e6,
    )  # fmt: skip


def asker(predictor: Predictor, passages: Source | None, candidates: int, **options: Any) -> Ask:
    """Over the predictor's cache, or else over a file of passages, which is held in memory."""
    if passages is None:
        return partial(predictor.ask, candidates=candidates, **options)
    corpus = [
        (n if own is None else own, text) for n, (own, text) in enumerate(read_corpus(SplitReader(passages)))
    ]
    index = Bm25.of(text for _, text in corpus)
    return lambda question: predictor.ask(
        question, [corpus[number] for number in index.best(question, candidates)], **options
    )


def answer_file(ask: Ask, questions: Source, data: InputSettings, out: Path) -> None:
    reader = SplitReader(questions, Columns().named(text=data.text, id=data.id), needs_id=bool(data.id))
    lines = ({"id": own, "question": text, "answers": ask(text)} for own, text in read_queries(reader))
    log.info("Answered %s questions.", f"{write_predictions(lines, out):,}")
