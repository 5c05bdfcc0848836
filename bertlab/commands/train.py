from typing import Any

from bertlab.commands import Command
from bertlab.compose.from_run import (
    new_config,
    repeated_config,
    resumed_config,
    run_to_repeat,
    started_or_resumed,
)
from bertlab.compose.request import Request
from bertlab.config.settings import TrainSettings


def configure(request: Request) -> dict[str, Any]:
    if "resume" in request.given and request.given["resume"].value not in (None, "auto"):
        return resumed_config(request)
    earlier = run_to_repeat(request)
    config = repeated_config(request, earlier) if earlier else new_config(request)
    return started_or_resumed(request, config) if config.get("resume") == "auto" else config


def run(settings: TrainSettings) -> None:
    from bertlab.reports.recording import run_and_report
    from bertlab.workflows.train import train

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
        "task=mnli out=outputs/mnli resume=auto",
    ],
    configure=configure,
)
