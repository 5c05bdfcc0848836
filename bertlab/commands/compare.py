import logging
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from bertlab.commands import Command
from bertlab.config.schema import Files, Location, Settings, as_list, paths_of
from bertlab.config.settings import Names

log = logging.getLogger(__name__)


class CompareSettings(Settings):
    runs: Files
    out: Location | None
    format: Literal["table", "markdown", "latex", "csv", "json"]
    by: str | Names | None
    labels: dict[str, str] | None
    split: str | None

    @field_validator("labels", mode="before")
    @classmethod
    def _as_the_table_spells_them(cls, labels: Any) -> Any:
        """Hydra reads 1e-5 as a number, and true as a switch."""
        if not isinstance(labels, dict):
            return labels
        from bertlab.reports.leaderboard import format_setting

        return {format_setting(name): label for name, label in labels.items()}

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        for key in ("labels", "split"):
            if getattr(self, key) and not self.by:
                raise ValueError(f"{key} is for a paper's table. Say what makes a row, as in by=[model].")
        return self


def run(settings: CompareSettings) -> None:
    from bertlab.reports.comparison import REPORT_NAME, Comparison, render, write

    folders, by = paths_of(settings.runs), list(dict.fromkeys(as_list(settings.by)))
    out = Path(settings.out) if settings.out else folders[0]
    comparison = Comparison.of(folders, by, settings.labels, settings.split)
    write(comparison, out)
    print(render(comparison, settings.format))
    if by:
        log.info("Table: %s, .md and .csv", out / "table.tex")
    log.info("Report: %s", out / REPORT_NAME)


COMMAND = Command(
    CompareSettings,
    run,
    examples=[
        "runs=outputs",
        "runs=[sweep1,sweep2] format=markdown",
        "runs=SWEEP by=[model,distill.alpha] format=latex",
    ],
)
