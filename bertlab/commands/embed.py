"""`bertlab embed`: write a vector for each input."""

from typing import Literal

from bertlab.commands import Command
from bertlab.config.schema import Location
from bertlab.config.settings import InferenceSettings, InputSettings
from bertlab.runs.folder import new_folder


class EmbedSettings(InferenceSettings):
    data: InputSettings
    out: Location
    pooling: Literal["auto", "pooler", "mean", "first"]
    layer: int
    normalize: bool | None
    prompt_name: str | None
    tokens: bool
    preset: Literal["ernie"] | None


def run(settings: EmbedSettings) -> None:
    from bertlab.data.sources import open_files

    if settings.preset:
        pooling = "pooler" if settings.pooling == "auto" else settings.pooling
        settings = settings.but(pooling=pooling, tokens=True)
    data = settings.data
    with new_folder(settings.out) as folder:
        source = open_files(settings.input, split="test", encoding=data.encoding)

        from bertlab.inference.embedder import Embedder
        from bertlab.inference.files import embed_file, load_for_command

        options = settings.model_dump(include={"pooling", "layer", "normalize", "prompt_name"})
        embedder = load_for_command(Embedder, settings, max_length=data.max_length, **options)
        embed_file(embedder, source, data, folder, tokens=settings.tokens)
    print(settings.out)


COMMAND = Command(
    EmbedSettings,
    run,
    examples=[
        "checkpoint=ERNIE_stable-1.0.1 input=pairs.tsv out=vectors preset=ernie",
        "checkpoint=sentence-transformers/all-MiniLM-L6-v2 input=lines.txt out=vectors",
    ],
)
