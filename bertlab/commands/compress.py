"""`bertlab compress`: the fastest model that keeps a share of the score."""

from functools import partial

from bertlab.commands import Command
from bertlab.commands.export import check_exporters
from bertlab.compose.from_run import compression_config
from bertlab.compose.request import Request
from bertlab.config.settings import CompressSettings, TrainSettings


def run(settings: CompressSettings) -> None:
    check_exporters()
    from bertlab.reports.recording import run_and_report
    from bertlab.workflows.compress.workflow import compress

    usual = Request("train", TrainSettings, ("~task",)).compose()
    run_and_report(partial(compress, usual=usual), settings)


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
