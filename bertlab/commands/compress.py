"""`bertlab compress`: the fastest model that keeps a share of the score."""

from typing import Any

from bertlab.commands import Command
from bertlab.commands.export import check_exporters
from bertlab.compose.from_run import compression_config
from bertlab.compose.request import Request
from bertlab.config.settings import CompressSettings, TrainSettings
from bertlab.runs.folder import RunFolder


def workflow(settings: CompressSettings, world: Any) -> RunFolder:
    from bertlab.workflows.compress.workflow import compress

    return compress(settings, world, usual=Request("train", TrainSettings, ("~task",)).compose())


def run(settings: CompressSettings) -> None:
    check_exporters()
    from bertlab.reports.recording import run_and_report

    run_and_report(workflow, settings)


COMMAND = Command(
    CompressSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN keep=0.98 time_budget=30m out=small",
        "checkpoint=dslim/bert-base-NER data.train=texts.txt keep=0.95",
        "checkpoint=distilbert/distilbert-base-uncased-finetuned-sst-2-english task=sst2",
        "resume=small",
    ],
    configure=compression_config,
)
