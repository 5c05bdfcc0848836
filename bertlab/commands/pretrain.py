from dataclasses import replace
from functools import partial
from typing import Any

from bertlab.commands import Command
from bertlab.compose.probes import with_probes
from bertlab.compose.request import Request
from bertlab.compose.training import training_config
from bertlab.config.settings import TrainSettings

_CHOOSING_DATA = {"data.dir", "data.train", "data.dev", "data.mix", "task", "experiment"}


def configure(request: Request) -> dict[str, Any]:
    """With no data named at all, the run is the demonstration on the bundled corpus."""
    names_a_run = request.value("resume") not in (None, "auto")
    if not (_CHOOSING_DATA & request.chosen or names_a_run or request.config_path or request.config_name):
        request = replace(request, arguments=("experiment=pretrain_sample", *request.arguments))
    return with_probes(request, training_config(request))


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
        "'data.mix={wiki:0.7,news:0.3}' schedule=wsd max_steps=50000 'probes=[sst2,mrpc]'",
        "resume=RUN max_steps=100000",
        "experiment=bert_24h data.dir=shards devices=8",
    ],
    configure=configure,
    preview=lambda config: {key: value for key, value in config.items() if key != "probe_configs"},
)
