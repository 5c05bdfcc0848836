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

    @property
    def file_name(self) -> str:
        return f"predictions.{self.format or 'jsonl'}"


def run(settings: PredictSettings) -> None:
    from bertlab.data.sources import check_present

    chosen = _chosen_file(settings, Path(settings.out).expanduser()) if settings.out else None
    check_present(settings.input)

    from bertlab.inference.files import load_for_command, predict_files

    predictor = load_for_command(settings, max_length=settings.data.max_length, index=settings.index)
    file = chosen or RunFolder.new("predict").path / settings.file_name
    try:
        predict_files(predictor, settings.input, settings.data, file, settings.keep)
    finally:
        if not chosen:
            RunFolder(file.parent).remove_if_empty()
    print(file)


def _chosen_file(settings: PredictSettings, out: Path) -> Path:
    kind = "" if out.is_dir() else out.suffix.lower().removeprefix(".")
    if kind in _OTHER_TABLES:
        raise UserError(f"predict cannot write {out.name}. Give out= a .csv or .jsonl file, or a folder.")
    is_file = kind in ("csv", "jsonl")
    if is_file and settings.format not in (None, kind):
        raise UserError(f"format={settings.format} contradicts out={out.name}. Leave out format.")
    file = out if is_file else out / settings.file_name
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
