"""Runs side by side: the entry points behind `bertlab compare` and the end of a sweep."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from bertlab.errors import UserError, did_you_mean
from bertlab.reports.exports import as_csv, as_json
from bertlab.reports.glue import Glue, glue_table
from bertlab.reports.page import as_html
from bertlab.reports.ranking import Ranking, rank
from bertlab.reports.records import find_runs
from bertlab.reports.tables import Table, glue_scores_table, ranking_table
from bertlab.reports.text import as_markdown, as_terminal
from bertlab.runs import atomic

Format = Literal["table", "markdown", "csv", "json"]

REPORT_NAME = "report.html"


@dataclass(frozen=True)
class Comparison:
    rankings: list[Ranking]
    glue: Glue | None
    skipped: dict[str, str]  # Why each unreadable folder was left out, by its name.

    @classmethod
    def of(cls, folders: Sequence[Path]) -> "Comparison":
        runs, skipped = find_runs(folders)
        rankings = rank(runs)
        return cls(rankings, glue_table(rankings), skipped)

    @property
    def tables(self) -> list[Table]:
        tables = [ranking_table(ranking) for ranking in self.rankings]
        return [*tables, glue_scores_table(self.glue)] if self.glue else tables

    @property
    def notes(self) -> list[str]:
        return [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]


def compare(folders: Sequence[Path], out: Path) -> Comparison:
    """Compare the runs in or under `folders`, and write the tables and the HTML report into `out`."""
    comparison = Comparison.of(folders)
    files = {
        "comparison.md": render(comparison, "markdown"),
        "comparison.csv": render(comparison, "csv"),
        "comparison.json": render(comparison, "json"),
        REPORT_NAME: as_html(comparison.rankings, comparison.glue, comparison.notes),
    }
    try:
        for name, text in files.items():
            atomic.write_text(out / name, text)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Choose another folder with out=."
        ) from error
    return comparison


def render(comparison: Comparison, format: Format) -> str:
    """Plain text with no final newline, to be printed as it is: it holds no colour codes or rich markup."""
    match format:
        case "table":
            return as_terminal(comparison.tables, comparison.notes)
        case "markdown":
            return as_markdown(comparison.tables, comparison.notes)
        case "csv":
            return as_csv(comparison.rankings, comparison.skipped)
        case "json":
            return as_json(comparison.rankings, comparison.glue, comparison.skipped)
    raise UserError(f"There is no format={format}. {did_you_mean(str(format), get_args(Format))}")
