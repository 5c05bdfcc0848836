import logging
from pathlib import Path
from typing import Literal

from bertlab.commands import Command
from bertlab.config.schema import Files, Location, Settings, paths_of

log = logging.getLogger(__name__)


class CompareSettings(Settings):
    runs: Files
    out: Location | None
    format: Literal["table", "markdown", "csv", "json"]


def run(settings: CompareSettings) -> None:
    from bertlab.reports.comparison import REPORT_NAME, compare, render

    folders = paths_of(settings.runs)
    out = Path(settings.out) if settings.out else folders[0]
    print(render(compare(folders, out), settings.format))
    log.info("Report: %s", out / REPORT_NAME)


COMMAND = Command(CompareSettings, run, examples=["runs=outputs", "runs=[sweep1,sweep2] format=markdown"])
