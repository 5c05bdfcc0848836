"""Runs side by side, for people and as JSON, CSV or LaTeX: `bertlab compare`, and the end of a sweep."""

import csv
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from bertlab.errors import UserError, did_you_mean
from bertlab.reports.leaderboard import glue_scores_table, ranking_table
from bertlab.reports.paper import PaperTable
from bertlab.reports.ranking import Entry, Glue, Ranking, glue_table, rank
from bertlab.reports.records import find_runs
from bertlab.reports.tables import Table, as_latex, as_markdown, as_terminal, printable
from bertlab.runs import atomic
from bertlab.runs.spreadsheet import as_text

COMPARISON_FORMAT = 1
Format = Literal["table", "markdown", "latex", "csv", "json"]

REPORT_NAME = "report.html"
_SUFFIXES: dict[Format, str] = {"markdown": "md", "latex": "tex", "csv": "csv"}


@dataclass(frozen=True)
class Comparison:
    rankings: list[Ranking]
    glue: Glue | None
    skipped: dict[str, str]  # Why each unreadable folder was left out, by its name.
    paper: PaperTable | None = None  # It is then what `render` shows.

    @classmethod
    def of(
        cls,
        folders: Sequence[Path],
        by: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        split: str | None = None,
    ) -> "Comparison":
        runs, skipped = find_runs(folders)
        paper = PaperTable.of(runs, by, labels or {}, split) if by else None
        rankings = rank(runs)
        return cls(rankings, glue_table(rankings), skipped, paper)

    @property
    def tables(self) -> list[Table]:
        if self.paper:
            return self.paper.tables
        tables = [ranking_table(ranking) for ranking in self.rankings]
        return [*tables, glue_scores_table(self.glue)] if self.glue else tables

    @property
    def notes(self) -> list[str]:
        return [f"Skipped {name}: {reason}" for name, reason in self.skipped.items()]


def compare(folders: Sequence[Path], out: Path) -> Comparison:
    """Compare the runs in or under `folders`, and write the tables and the HTML report into `out`."""
    write(comparison := Comparison.of(folders), out)
    return comparison


def write(comparison: Comparison, out: Path) -> None:
    from bertlab.reports.page import as_html  # With matplotlib, which takes a second to import.

    rankings, paper = replace(comparison, paper=None), comparison.paper
    summaries = [*(paper.tables if paper else ()), *rankings.tables[len(rankings.rankings) :]]
    files = {
        "comparison.json": render(comparison, "json"),
        REPORT_NAME: as_html(comparison.rankings, summaries, comparison.notes),
    }
    for format, suffix in _SUFFIXES.items():
        files[f"comparison.{suffix}"] = render(rankings, format)
        if paper:
            files[f"table.{suffix}"] = render(comparison, format)
    try:
        for name, text in files.items():
            atomic.write_text(out / name, text)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Choose another folder with out=."
        ) from error


def render(comparison: Comparison, format: Format) -> str:
    """Plain text with no final newline, to be printed as it is: it holds no colour codes or rich markup."""
    match format:
        case "table":
            return as_terminal(comparison.tables, comparison.notes)
        case "markdown":
            return as_markdown(comparison.tables, comparison.notes)
        case "latex":
            return as_latex(comparison.tables, comparison.notes)
        case "csv" if comparison.paper:
            records = list(comparison.paper.records())
            return _as_csv(list(records[0]), records)
        case "csv":
            return _rankings_as_csv(comparison.rankings, comparison.skipped)
        case "json":
            return _as_json(comparison)
    raise UserError(f"There is no format={format}. {did_you_mean(str(format), get_args(Format))}")


def _as_json(comparison: Comparison) -> str:
    document = {
        "format": COMPARISON_FORMAT,
        "rankings": [
            {
                "task": ranking.task,
                "objective": ranking.objective._asdict() if ranking.objective else None,
                "examples": ranking.scored_on[0] or None,
                "data": ranking.scored_on[1] or None,
                "file": ranking.file_name or None,
                "settings": ranking.settings,
                "rows": [_json_row(row) for row in ranking.rows],
            }
            for ranking in comparison.rankings
        ],
        "glue": asdict(comparison.glue) if comparison.glue else None,
        "table": list(comparison.paper.records()) if comparison.paper else None,
        "skipped": comparison.skipped,
    }
    return json.dumps(document, indent=2, allow_nan=False)


def _rankings_as_csv(rankings: Sequence[Ranking], skipped: Mapping[str, str]) -> str:
    """One table for all rankings. A row's rank holds within its `ranking` only."""
    records: list[dict[str, Any]] = [
        {"ranking": number, "task": ranking.task, **_csv_record(row)}
        for number, ranking in enumerate(rankings, start=1)
        for row in ranking.rows
    ]
    records += [{"status": "unreadable", "runs": name, "notes": reason} for name, reason in skipped.items()]
    first = ["ranking", "task", "rank", "status", "runs", "seeds"]
    first += [label for ranking in rankings for label in ranking.settings]
    last = ["lead", "lead_low", "lead_high", "beyond_noise", "notes"]
    measures = [key for record in records for key in record if key not in last]
    return _as_csv(list(dict.fromkeys([*first, *measures, *last])), records)


def _as_csv(header: list[str], records: Sequence[Mapping[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    rows: list[list[Any]] = [header, *([record.get(key) for key in header] for record in records)]
    for values in rows:
        writer.writerow(as_text(printable(value)) if isinstance(value, str) else value for value in values)
    return text.getvalue().removesuffix("\n")


def _json_row(row: Entry) -> dict[str, Any]:
    return {
        "rank": row.rank,
        "status": row.status,
        "settings": row.settings,
        "measures": {key: spread._asdict() for key, spread in row.measures.items()},
        "lead": {**asdict(row.lead), "beyond_noise": row.lead.beyond_noise} if row.lead else None,
        "untested": row.untested,
        "runs": [
            {"name": run.name, "seed": run.settings.get("seed"), "objective": run.score, "notes": run.notes}
            | ({"fold": run.fold.number} if run.fold else {})
            for run in row.runs
        ],
    }


def _csv_record(row: Entry) -> dict[str, Any]:
    record: dict[str, Any] = {
        "rank": row.rank,
        "status": row.status,
        "runs": " | ".join(run.name for run in row.runs),
        "seeds": row.seeds,
        "notes": " | ".join(dict.fromkeys(note for run in row.runs for note in run.notes)),
        **row.settings,
    }
    if fold := row.runs[0].fold:
        record["folds"] = fold.of - len(row.missing_folds)
    for key, spread in row.measures.items():
        record |= {key: spread.mean, f"{key}_std": spread.std}
    if lead := row.lead:
        record.update(lead=lead.size, lead_low=lead.low, lead_high=lead.high, beyond_noise=lead.beyond_noise)
    return record
