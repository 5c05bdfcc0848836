from bertlab.commands import Command
from bertlab.compose.from_run import evaluation_config
from bertlab.config.settings import EvalSettings


def run(settings: EvalSettings) -> None:
    from bertlab.reports.recording import run_and_report
    from bertlab.workflows.evaluate import evaluate

    run_and_report(evaluate, settings)


COMMAND = Command(
    EvalSettings,
    run,
    examples=[
        "checkpoint=outputs/RUN",
        "checkpoint=outputs/RUN split=test",
        "checkpoint=distilbert/distilbert-base-uncased-finetuned-sst-2-english task=sst2",
    ],
    configure=evaluation_config,
)
