"""What a Jasper is made of, and NVIDIA's TOML files that say so."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from bertlab import resources
from bertlab.config.schema import Probability, Settings, validate
from bertlab.data.speech.spectrogram import FeatureConfig, Input
from bertlab.errors import UserError, did_you_mean

# NVIDIA's training never reads the first two. bertlab pads only inside a convolution.
_WITHOUT_EFFECT = ("trim_silence", "normalize_transcripts", "pad_to")
_ENCODER = {"activation": "relu", "convmask": True}


def _odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise ValueError("should be odd")
    return kernel


_Size = Annotated[
    PositiveInt, BeforeValidator(lambda one: one[0] if isinstance(one, list) and len(one) == 1 else one)
]


class Block(Settings):
    filters: PositiveInt
    repeat: PositiveInt
    kernel: Annotated[_Size, AfterValidator(_odd)]
    stride: _Size
    dilation: _Size
    dropout: Probability
    residual: bool
    residual_dense: bool = False  # Whether it also takes the inputs of the dense blocks before it.

    @model_validator(mode="after")
    def _keeps_its_length(self) -> Self:
        if self.residual and self.stride > 1:
            raise ValueError("a residual block cannot have a stride")
        return self


class Blueprint(Settings):
    input: Input
    jasper: list[Block] = Field(min_length=1)
    labels: list[Annotated[str, Field(min_length=1, max_length=1)]] = Field(
        min_length=1
    )  # Without the blank.

    @property
    def alphabet(self) -> str:
        return "".join(self.labels)

    def output_frames(self, frames: int) -> int:
        for block in self.jasper:
            frames = -(-frames // block.stride**block.repeat)
        return frames


def read_blueprint(name: str) -> Blueprint:
    """From a TOML file, or by the name of one that comes with bertlab."""
    bundled = {file.stem: file for file in (resources.CONF / "jasper").glob("*.toml")}
    path = bundled.get(name, Path(name))
    if not path.is_file():
        raise UserError(f"model.config={name} is no TOML file. {did_you_mean(name, bundled)}")
    try:
        tables: dict[str, Any] = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        training, evaluation = (
            {key: value for key, value in tables.pop(table, {}).items() if key not in _WITHOUT_EFFECT}
            for table in ("input", "input_eval")
        )
        encoder, labels = _ENCODER | tables.pop("encoder", {}), tables.pop("labels", {}).get("labels")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, AttributeError, TypeError) as error:
        raise UserError(f"{path} is not a Jasper model file: {error}") from error
    tables.pop("model", None)
    if encoder != _ENCODER:
        raise UserError(f'{path}: [encoder] must have activation = "relu" and convmask = true.')
    blueprint = validate(Blueprint, tables | {"input": training, "labels": labels}, prefix=f"{path}: ")
    for key in evaluation.keys() & FeatureConfig.model_fields.keys():
        if evaluation[key] != getattr(blueprint.input, key):
            raise UserError(f"{path}: {key} differs between [input] and [input_eval]. Make them agree.")
    return blueprint
