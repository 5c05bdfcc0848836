import logging
from typing import Any

from bertlab.commands import Command
from bertlab.compose.request import Request
from bertlab.compose.training import training_config
from bertlab.config.schema import is_within
from bertlab.config.settings import BenchmarkSettings
from bertlab.errors import UserError

log = logging.getLogger(__name__)


def configure(request: Request) -> dict[str, Any]:
    for key in request.given:
        if is_within(key, ("select", "patience", "validate_every", "checkpoints")):
            raise UserError(f"A benchmark neither validates nor saves, so it has no use for {key}.")
        if key in ("epochs", "max_steps", "time_budget"):  # No error, so that a run's command can be timed.
            log.warning("%s has no effect on a benchmark, whose length is steps=N.", key)
    return training_config(request)


def run(settings: BenchmarkSettings) -> None:
    from bertlab.reports.recording import run_and_report
    from bertlab.workflows.benchmark import benchmark

    run_and_report(benchmark, settings)


COMMAND = Command(
    BenchmarkSettings,
    run,
    examples=[
        "task=squad model=bert_base mode=train",
        "task=squad mode=eval distill.sep_layers=9",
        "task=librispeech synthetic=true trainer.benchmark=true",
        "-m task=mrpc precision=32,16 batch_size=16,32 devices=1,2",
    ],
    configure=configure,
)
