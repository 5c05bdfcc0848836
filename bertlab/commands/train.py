from typing import Any

from bertlab.commands import Command
from bertlab.composition.inheritance import resumed_config, student_config
from bertlab.composition.request import Request
from bertlab.settings import TrainSettings


def configure(request: Request) -> dict[str, Any]:
    is_resumed = "resume" in request.given and request.given["resume"].value is not None
    return resumed_config(request) if is_resumed else student_config(request)


def run(settings: TrainSettings) -> None:
    from bertlab.workflows.recording import run_and_report
    from bertlab.workflows.training import train

    run_and_report(train, settings)


COMMAND = Command(
    TrainSettings,
    run,
    examples=[
        "",
        "task=mrpc model=bert_large precision=16",
        "task=classify data.train=reviews.csv model=minilm",
        "task=squad model=bert_base distill.sep_layers=9",
        "-m lr=2e-5,5e-5 seed=1,2,3",
        "resume=outputs/RUN",
    ],
    configure=configure,
)
