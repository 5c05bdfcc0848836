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
    root = SAMPLES / "helpdesk"
    files = [file for file in root.rglob("*") if file.is_file()]
    copies = {file: Path(settings.out, file.relative_to(root)) for file in files}
    if all(copy.is_file() and filecmp.cmp(file, copy, shallow=False) for file, copy in copies.items()):
        print(f"{settings.out} already has the samples.")
        return
    with new_folder(settings.out) as folder:
        for file in files:
            (copy := folder / file.relative_to(root)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    print(f"Wrote {', '.join(sorted(one.name for one in root.iterdir()))} to {settings.out}")


COMMAND = Command(SamplesSettings, run, examples=["", "out=tutorial"])
