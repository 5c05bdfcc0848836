from pathlib import Path

from bertlab.commands import Command
from bertlab.config.schema import Files, Location, Settings, paths_of


class SubmissionSettings(Settings):
    runs: Files
    out: Location
    overwrite: bool


def run(settings: SubmissionSettings) -> None:
    from bertlab.reports.submission import write_submission

    sources = write_submission(paths_of(settings.runs), Path(settings.out), overwrite=settings.overwrite)
    print(*(f"{name:<12} {source}" for name, source in sources.items()), f"Wrote {settings.out}", sep="\n")


COMMAND = Command(SubmissionSettings, run, examples=["runs=outputs/test-runs out=glue.zip"])
