"""`bertlab push`: upload a model to the Hugging Face Hub."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from bertlab.commands import Command
from bertlab.config.schema import Location, Settings


class PushSettings(Settings):
    checkpoint: Location
    repo: Annotated[str, Field(min_length=1)]
    private: bool
    overwrite: bool


def run(settings: PushSettings) -> None:
    from bertlab.interop.hub import push
    from bertlab.reports.model_card import public_card

    options = settings.model_dump(include={"private", "overwrite"})
    print(push(Path(settings.checkpoint), settings.repo, public_card, **options))


COMMAND = Command(PushSettings, run, examples=["checkpoint=outputs/RUN repo=OWNER/NAME"])
