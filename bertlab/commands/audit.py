from typing import Any

from pydantic import PositiveInt

from bertlab.commands import Command
from bertlab.compose.request import Request
from bertlab.config.schema import Files, Location, Settings, merge, validate
from bertlab.config.settings import Accelerator, InputSettings, ModelSettings, Names, TrainSettings
from bertlab.errors import UserError
from bertlab.runs.folder import RunFolder, folder_at

FILE_NAME = "suspects.csv"


class LabelledInput(InputSettings):
    train: Files
    label: str | Names | None
    group: str | None
    skip_broken: bool


class AuditSettings(Settings):
    data: LabelledInput
    task: dict[str, Any]
    model: ModelSettings
    batch_size: PositiveInt
    accelerator: Accelerator
    out: Location | None
    overwrite: bool


def configure(request: Request) -> dict[str, Any]:
    config = request.compose()
    config["data"].pop("out_of_fold", None)  # A task brings it for training.
    if (model := config["model"])["name"] == "auto" and model["pretrained"] != model["base"]:
        model["name"] = "minilm"  # There is no encoder left to choose.
    return config


def run(settings: AuditSettings) -> None:
    from bertlab.reports.tables import printable
    from bertlab.training.runtime.world import launch
    from bertlab.workflows.own_data.audit import audit, describe, write_suspects

    if settings.out and (file := folder_at(settings.out) / FILE_NAME).exists() and not settings.overwrite:
        raise UserError(
            f"{file} exists, and may hold your corrections. Choose another out=, or add overwrite=true."
        )
    usual: dict[str, Any] = Request("train", TrainSettings, ()).compose() | {"task": {}}
    training = validate(TrainSettings, merge(usual, settings.model_dump(mode="json")))
    with launch(training) as world:
        suspects = audit(training, world)
    file = (folder_at(settings.out) if settings.out else RunFolder.new("audit").path) / FILE_NAME
    write_suspects(suspects, file)
    print("\n".join(map(printable, [*describe(suspects), f"All rows, worst first: {file}"])))


COMMAND = Command(
    AuditSettings,
    run,
    examples=["data.train=tickets.csv out=audit", "task=multilabel data.train=comments.csv model=mpnet"],
    configure=configure,
)
