"""What `prepare` can be told. `conf/prepare.yaml` explains the keys and repeats these defaults."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bertlab.config.schema import Files, Location, Probability, Settings, Share


class NgramSettings(Settings):
    file: Location | None = None
    per_row: PositiveInt = 32
    mine: PositiveInt | None = None
    min_count: PositiveInt = 6
    min_pmi: float = 1.0
    sample_mb: PositiveFloat = 50

    @model_validator(mode="after")
    def _ignores_nothing(self) -> Self:
        if self.file and self.mine:
            raise ValueError("give either ngrams.file or ngrams.mine")
        changed = {name for name, value in self if value != type(self).model_fields[name].default}
        if not self.mine and (idle := changed - ({"file", "per_row"} if self.file else set())):
            raise ValueError(f"ngrams.{min(idle)} does nothing without ngrams.mine=COUNT")
        return self


class CorpusSettings(Settings):
    input: Files
    out: Location
    overwrite: bool = False

    document_per: Literal["auto", "line", "file"] = "auto"
    text_column: str | Annotated[list[str], Field(min_length=1)] = "text"
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    sheet: str | None = None
    encoding: str | None = None
    language: Annotated[str, Field(pattern="^[a-z]{2,3}$")] = "en"
    test_share: Probability = 0.02

    max_length: Annotated[int, Field(ge=8, le=65536)] = 128
    short_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    next_sentence: bool = False
    duplicates: PositiveInt = 1
    masking: Literal["token", "word", "span"] = "token"
    mask_rate: Share = 0.15
    max_predictions: PositiveInt | None = None
    seed: NonNegativeInt = 42
    ngrams: NgramSettings = NgramSettings()

    shard_mb: PositiveFloat = 8
    processes: PositiveInt | None = None
    machine: NonNegativeInt = 0
    machines: PositiveInt = 1
    progress_bar: bool = True

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.machine >= self.machines:
            raise ValueError(f"machine={self.machine} must be below machines={self.machines}; the first is 0")
        if self.predictions > self.max_length:
            raise ValueError(f"max_predictions={self.predictions} is above max_length={self.max_length}")
        return self

    @property
    def predictions(self) -> int:
        return self.max_predictions or math.ceil(self.mask_rate * self.max_length)
