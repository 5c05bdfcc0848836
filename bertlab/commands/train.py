from bertlab.commands import Command
from bertlab.compose.training import training_config
from bertlab.config.settings import TrainSettings
from bertlab.workflows.preview import preview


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
    configure=training_config,
    preview=preview,
)
