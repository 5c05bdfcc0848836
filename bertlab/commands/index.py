"""`bertlab index`: encode passages once, into a cache."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from bertlab.commands import Command
from bertlab.config.schema import Location, Settings
from bertlab.config.settings import InferenceSettings, Names


class PassageSettings(Settings):
    text: str | Names | None
    encoding: str | None
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    sheet: str | None = None


class IndexSettings(InferenceSettings):
    data: PassageSettings
    out: Location
    dtype: Literal["fp32", "fp16", "int8", "compressed"] | None


def run(settings: IndexSettings) -> None:
    from bertlab.data.sources import open_files

    data = settings.data
    source = open_files(settings.input, encoding=data.encoding).laid_out(data.columns, data.sheet)

    from bertlab.inference.files import index_file, load_for_command
    from bertlab.inference.predictor import load_text_model

    model = load_for_command(load_text_model, settings)
    index_file(model, source, data.text, Path(settings.out), settings.dtype)


COMMAND = Command(
    IndexSettings, run, examples=["checkpoint=outputs/RUN input=passages.txt out=passages dtype=fp16"]
)
