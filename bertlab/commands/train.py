from typing import Any

from bertlab.commands import Command
from bertlab.compose.request import Request
from bertlab.compose.training import training_config
from bertlab.config.schema import flatten, is_within
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError
from bertlab.workflows.preview import preview


def configure(request: Request) -> dict[str, Any]:
    config = training_config(request)
    for key, value in flatten(config).items():
        if value and is_within(key, ("probes", "probing", "data.mix")):
            raise UserError(f"{key} is a key of `bertlab pretrain`.")
    return config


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
    preview=preview,
)
