import filecmp
import shutil
from pathlib import Path

from bertlab.commands import Command
from bertlab.config.schema import Location, Settings
from bertlab.resources import SAMPLES
from bertlab.runs.folder import new_folder


class SamplesSettings(Settings):
    out: Location


def run(settings: SamplesSettings) -> None:
    files = sorted((SAMPLES / "helpdesk").iterdir())
    copies = {file: Path(settings.out, file.name) for file in files}
    if all(copy.is_file() and filecmp.cmp(file, copy, shallow=False) for file, copy in copies.items()):
        print(f"{settings.out} already has the samples.")
        return
    with new_folder(settings.out) as folder:
        for file in files:
            shutil.copyfile(file, folder / file.name)
    print(f"Wrote {', '.join(file.name for file in files)} to {settings.out}")


COMMAND = Command(SamplesSettings, run, examples=["", "out=tutorial"])
