from typing import Any

from bertlab.commands import Command
from bertlab.composition.inheritance import repeated_config, resumed_config, student_config
from bertlab.composition.request import Request
from bertlab.runs.folder import RunFolder
from bertlab.settings import TrainSettings


def configure(request: Request) -> dict[str, Any]:
    if "resume" in request.given and request.given["resume"].value is not None:
        return resumed_config(request)
    if request.config_path and request.config_name in (None, "config"):
        run = RunFolder(request.config_path)
        if run.exists() and "defaults" not in run.read_config() and "lr" in run.read_config():
            return repeated_config(request, run)
    return student_config(request)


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
