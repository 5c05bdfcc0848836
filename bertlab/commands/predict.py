"""`bertlab predict`: label new input."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from bertlab.commands import Command
from bertlab.config.schema import Location, paths_of
from bertlab.config.settings import InferenceSettings, InputSettings, Names
from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder

_OTHER_TABLES = ("tsv", "txt", "json", "parquet", "xls", "xlsx", "ods", "gz")


class PredictSettings(InferenceSettings):
    data: InputSettings
    index: Location | None
    out: Location | None
    keep: str | Names | None = None
    format: Literal["jsonl", "csv"] | None
    overwrite: bool


def run(settings: PredictSettings) -> None:
    from bertlab.data.sources import check_present, open_files

    data, name = settings.data, f"predictions.{settings.format or 'jsonl'}"
    chosen = _chosen_file(settings, Path(settings.out).expanduser(), name) if settings.out else None
    check_present(settings.input)

    from bertlab.inference.files import load_for_command, predict_file, transcribe_files
    from bertlab.inference.predictor import Predictor, load

    model = load_for_command(load, settings, max_length=data.max_length, index=settings.index)
    with output_file(chosen, "predict", name) as file:
        if isinstance(model, Predictor):
            source = open_files(settings.input, split="test", encoding=data.encoding)
            predict_file(model, source, data, file, settings.keep)
        elif settings.keep:
            raise UserError("keep does not apply to speech input. Join the transcripts by their id.")
        else:
            transcribe_files(model, settings.input, data, file)


@contextmanager
def output_file(chosen: Path | None, command: str, name: str) -> Iterator[Path]:
    """The user's choice, or else `name` in a new folder under outputs/. Its path is printed on success."""
    file = chosen or RunFolder.new(command).path / name
    try:
        yield file
    finally:
        if not chosen:
            RunFolder(file.parent).remove_if_empty()
    print(file)


def _chosen_file(settings: PredictSettings, out: Path, name: str) -> Path:
    kind = "" if out.is_dir() else out.suffix.lower().removeprefix(".")
    if kind in _OTHER_TABLES:
        raise UserError(f"predict cannot write {out.name}. Give out= a .csv or .jsonl file, or a folder.")
    is_file = kind in ("csv", "jsonl")
    if is_file and settings.format not in (None, kind):
        raise UserError(f"format={settings.format} contradicts out={out.name}. Leave out format.")
    file = out if is_file else out / name
    if file.resolve() in (path.resolve() for path in paths_of(settings.input)):
        raise UserError(f"The predictions would replace their input, {file}. Choose another out=.")
    if file.exists() and not settings.overwrite:
        raise UserError(f"{file} is there already. Choose another out=, or add overwrite=true.")
    return file


COMMAND = Command(
    PredictSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN input=new.csv",
        "checkpoint=outputs/RUN input=new.csv out=labelled.csv keep=all",
        "checkpoint=outputs/RUN input=questions.jsonl index=passages",
    ],
)
