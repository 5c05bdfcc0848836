from dataclasses import replace
from functools import partial
from typing import Any

from bertlab.commands import Command
from bertlab.compose.request import Request
from bertlab.compose.training import training_config
from bertlab.config.settings import TrainSettings

_CHOOSING_DATA = {"data.dir", "data.train", "data.dev", "task", "experiment"}


def configure(request: Request) -> dict[str, Any]:
    """With no data named at all, the run is the demonstration on the bundled corpus."""
    names_a_run = request.value("resume") not in (None, "auto")
    if not (_CHOOSING_DATA & set(request.given) or names_a_run or request.config_path or request.config_name):
        request = replace(request, arguments=("experiment=pretrain_sample", *request.arguments))
    return training_config(request)


def run(settings: TrainSettings) -> None:
    from bertlab.reports.recording import run_and_report
    from bertlab.workflows.train import train

    run_and_report(partial(train, command="pretrain"), settings)


COMMAND = Command(
    TrainSettings,
    run,
    examples=[
        "",
        "model=bert_base data.dir=shards task.masking=word time_budget=8h",
        "experiment=domain_adaptation model=roberta_base data.dir=shards",
        "experiment=bert_24h data.dir=shards devices=8",
    ],
    configure=configure,
)
