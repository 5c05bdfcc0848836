"""`bertlab index`: bring a passage cache level with documents or tables."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

from bertlab.commands import Command
from bertlab.config.schema import Files, Location, as_list
from bertlab.config.settings import InputSettings, LoadSettings, Names

# A location is taken as typed, so false arrives as text.
RetrieverChoice = Annotated[
    Literal[False] | Location | None, BeforeValidator(lambda one: False if one in ("false", "False") else one)
]


class IndexSettings(LoadSettings):
    checkpoint: Location | None  # type: ignore[assignment]
    input: Files | None
    data: InputSettings
    out: Location
    retriever: RetrieverChoice
    remove: str | int | list[str | int] | None
    passage_length: PositiveInt | None
    keep: str | Names
    dtype: Literal["fp32", "fp16", "int8", "compressed"] | None

    @model_validator(mode="after")
    def _has_work(self) -> Self:
        if self.data.text and self.data.text_pair:
            raise ValueError("Name the passages' column with data.text or data.text_pair, not both.")
        if self.input is None and not as_list(self.remove) and self.retriever is None:
            raise ValueError("Give input=FOLDER or FILE to index, or 'remove=[...]' to delete.")
        if self.input is not None and self.checkpoint is None:
            raise ValueError(
                "Give checkpoint=MODEL, the reranker or question-answering model that will read it."
            )
        return self


def run(settings: IndexSettings) -> None:
    from bertlab.data.sources import check_present

    check_present(settings.input or [])

    from bertlab.inference.cache.database import Database
    from bertlab.inference.cache.indexer import Indexer, report
    from bertlab.inference.cache.inputs import Inputs
    from bertlab.inference.cache.retrievers import Retrievers
    from bertlab.inference.files import index_files, load_for_command
    from bertlab.inference.predictor import load_text_model

    data, out, remove = settings.data, Path(settings.out), as_list(settings.remove)
    if settings.input is None:
        Database(out)  # It must be there already.
    if settings.checkpoint is None:
        indexer = Indexer(None, Retrievers(settings.retriever, settings.accelerator, settings.batch_size))
        report(*indexer.index(Inputs(), out, settings.dtype, remove, prepares=True))
        return
    options = settings.model_dump(include={"dtype", "passage_length", "keep"})
    model = load_for_command(
        load_text_model, settings, max_length=data.max_length, retriever=settings.retriever
    )
    index_files(model, settings.input, data, out, remove=remove, **options)


COMMAND = Command(
    IndexSettings,
    run,
    examples=[
        "checkpoint=cross-encoder/ms-marco-MiniLM-L6-v2 input=handbook out=cache",
        "checkpoint=outputs/RUN input=faq.csv out=cache retriever=sentence-transformers/all-MiniLM-L6-v2",
        "out=cache 'remove=[handbook/salaries.md]'",
    ],
)
