"""`bertlab ask`: put questions to a passage cache, or to files."""

import logging
from functools import partial
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveInt, model_validator

from bertlab.commands import Command
from bertlab.commands.index import RetrieverChoice
from bertlab.commands.predict import output_file
from bertlab.config.schema import Files, Location
from bertlab.config.settings import InputSettings, LoadSettings
from bertlab.errors import UserError

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 200


class AskSettings(LoadSettings):
    index: Location | None
    passages: Files | None
    retriever: RetrieverChoice
    question: str | None
    input: Files | None
    data: InputSettings
    out: Location | None
    candidates: PositiveInt
    top_k: PositiveInt
    label: str | None

    @model_validator(mode="after")
    def _asks_one_thing(self) -> Self:
        if (self.question is None) == (self.input is None):
            raise ValueError('Give either question="..." or input=FILE.')
        if (self.index is None) == (self.passages is None):
            raise ValueError(
                "Give either index=CACHE or, to search without a cache, passages=FOLDER or FILE."
            )
        applies = {"max_length", "encoding", "text_pair"} if self.passages else {"max_length"}
        if self.input is None and (self.out or self.data.model_dump(exclude_none=True, exclude=applies)):
            raise ValueError("out and the columns in data.* are for a file of questions, input=FILE.")
        if self.data.text_pair and not self.passages:
            raise ValueError("data.text_pair names the column of passages=FILE, and a cache has no columns.")
        return self


def run(settings: AskSettings) -> None:
    from bertlab.data.sources import check_present, open_files

    data = settings.data
    questions = settings.input and open_files(settings.input, split="test", encoding=data.encoding)
    check_present(settings.passages or [])
    chosen = Path(settings.out).expanduser() if settings.out else None
    if chosen and (chosen.suffix.lower() not in (".csv", ".jsonl") or chosen.exists()):
        raise UserError(f"out={chosen} should be a .csv or .jsonl file that is not there yet.")

    from bertlab.inference.files import answer_file, load_for_command, read_passages
    from bertlab.inference.predictor import load_text_model

    sources = settings.model_dump(include={"index", "retriever"})
    model = load_for_command(load_text_model, settings, max_length=data.max_length, **sources)
    options = settings.model_dump(include={"candidates", "top_k", "label"})
    if settings.passages:
        options["passages"] = read_passages(model, settings.passages, data)
    ask = partial(model.ask, **options)
    if questions:
        with output_file(chosen, "ask", "answers.jsonl") as file:
            answer_file(ask, questions, data, file)
    elif answers := ask(question=str(settings.question)):
        print(*map(_answer_line, answers), sep="\n")
    else:
        log.info("No passage shares a word with the question.")


def _answer_line(answer: dict[str, Any]) -> str:
    from bertlab.reports.tables import printable

    found = answer["prediction"]
    found = f"{found:.3f}" if isinstance(found, float) else repr(found)
    lead, _, body = answer["passage"].partition("\n")
    is_headed = body and answer["heading"] and lead.endswith(str(answer["heading"]))
    passage = " ".join((f"{lead}: {body}" if is_headed else answer["passage"]).split())
    ending = "..." * (len(passage) > _SHOWN_CHARACTERS)
    mark = " (truncated)" if answer["truncated"] else ""
    source = answer["source"]
    place = f"{source} " if source and not str(answer["id"]).startswith(source) else ""
    return printable(f"{found}{mark}  {place}[{answer['id']}] {passage[:_SHOWN_CHARACTERS]}{ending}")


COMMAND = Command(
    AskSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN index=passages question='Does aspirin prevent strokes?'",
        "checkpoint=outputs/RUN index=passages input=questions.txt out=answers.jsonl top_k=10",
        "checkpoint=cross-encoder/ms-marco-MiniLM-L6-v2 passages=handbook input=questions.txt",
    ],
)
