"""`bertlab index`: encode passages once, into a cache."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from bertlab.commands import Command
from bertlab.config.schema import Location
from bertlab.config.settings import InferenceSettings, InputSettings


class IndexSettings(InferenceSettings):
    data: InputSettings
    out: Location
    dtype: Literal["fp32", "fp16", "int8", "compressed"] | None

    @model_validator(mode="after")
    def _names_one_column(self) -> Self:
        if self.data.text and self.data.text_pair:
            raise ValueError("Name the passages' column with data.text or data.text_pair, not both.")
        return self


def run(settings: IndexSettings) -> None:
    from bertlab.data.sources import open_files

    data = settings.data
    source = open_files(settings.input, encoding=data.encoding)

    from bertlab.inference.files import index_file, load_for_command
    from bertlab.inference.predictor import load_text_model

    model = load_for_command(load_text_model, settings, max_length=data.max_length)
    index_file(model, source, data, Path(settings.out), settings.dtype)


COMMAND = Command(
    IndexSettings, run, examples=["checkpoint=outputs/RUN input=passages.txt out=passages dtype=fp16"]
)
