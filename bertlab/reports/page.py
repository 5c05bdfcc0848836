"""The HTML report: one file that needs no network, with where each ranking's best run goes wrong."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jinja2

from bertlab.reports.charts import Panel, draw_candidates, draw_coverage, draw_panels
from bertlab.reports.classes import CLASS_METRICS, Classes, are_exclusive, occurring, weakest_first
from bertlab.reports.frontier import frontier_table
from bertlab.reports.leaderboard import BASELINES, ranking_table
from bertlab.reports.ranking import Ranking
from bertlab.reports.tables import Cell, Table, printable
from bertlab.runs.scores import format_score, spelled

_MOST_CLASSES = 200
_CONFUSIONS = 3  # For each class.
_COVERAGE_HEADINGS = {
    "examples": "examples",
    "coverage": "coverage",
    "precision": "precision",
    "low": "interval from",
    "high": "to",
    "mean_confidence": "mean confidence",
}


def as_html(rankings: Sequence[Ranking], summaries: Sequence[Table], notes: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bertlab.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    return environment.get_template("report.html").render(
        run_count=len({run.name for ranking in rankings for run in ranking.runs}),
        summaries=summaries,
        sections=[
            (ranking, ranking_table(ranking), draw_panels(ranking), _diagnosis(ranking))
            for ranking in rankings
        ],
        notes=notes,
    )


def _diagnosis(ranking: Ranking) -> Iterator[tuple[Table, Panel | None]]:
    if ranking.objective is None or not ranking.ranked:
        return
    run, split = ranking.ranked[0].runs[0], ranking.objective.split
    which = "The best run" if len(ranking.ranked[0].runs) == 1 else "The first run of the best row"
    results, origin = run.folder.read_results(), f"{which}, {run.name}, on {split}."
    if compression := results.get("compression"):
        yield frontier_table(compression, with_commands=True), draw_candidates(compression)
    if any(split in own for own in (results.get("baselines") or {}).values()):
        yield _baselines(results, split, origin), None
    makers: dict[str, Callable[[Any, str], Table]] = {
        "classes": _classes,
        "coverage": _coverage,
        "mistakes": _mistakes,
    }
    for key, table in makers.items():
        if found := (results.get(key) or {}).get(split):
            yield table(found, origin), draw_coverage(found) if key == "coverage" else None


def _baselines(results: Mapping[str, Any], split: str, origin: str) -> Table:
    others = {
        BASELINES.get(name, name): own[split] for name, own in results["baselines"].items() if split in own
    }
    metrics = list(dict.fromkeys(name for own in others.values() for name in own))
    rows = [
        [
            Cell(name),
            *(Cell(format_score(one, own[one]), own[one]) if one in own else Cell() for one in metrics),
        ]
        for name, own in {"this model": results["metrics"][split], **others}.items()
    ]
    caption = f"{origin} Each baseline is a linear model, fitted to the same rows."
    return Table("Beside its baselines", caption, ["model", *metrics], rows, [])


def _classes(classes: Classes, origin: str) -> Table:
    names, has_confusions = weakest_first(occurring(classes)), are_exclusive(classes)
    header = ["class", "examples", *CLASS_METRICS] + ["mistaken for"] * has_confusions
    rows = []
    for name in names[:_MOST_CLASSES]:
        scores = classes[name]
        rows.append([Cell(name), _count(scores["examples"]), *(_share(scores[one]) for one in CLASS_METRICS)])
        if has_confusions:
            commonest = list(scores["mistaken_for"].items())[:_CONFUSIONS]
            rows[-1].append(Cell(", ".join(f"{other} ({count:,})" for other, count in commonest)))
    left_out = len(names) - len(rows)
    notes = [f"The run's results.json has {left_out:,} more classes."] if left_out else []
    return Table("Scores by class", f"{origin} The weakest class comes first.", header, rows, notes)


def _coverage(table: Sequence[Mapping[str, Any]], origin: str) -> Table:
    keys = [key for key in _COVERAGE_HEADINGS if key in table[0]]
    rows = [
        [Cell(f"{row['threshold']:.4g}", row["threshold"])]
        + [(_count if key == "examples" else _share)(row[key]) for key in keys]
        for row in table
    ]
    caption = f"{origin} Coverage is the share of examples kept, and precision the share of those right."
    header = ["confidence at least", *(_COVERAGE_HEADINGS[key] for key in keys)]
    return Table("Precision against coverage", caption, header, rows, [])


def _mistakes(mistakes: Sequence[Mapping[str, Any]], origin: str) -> Table:
    keys = [key for key in ("id", "label", "prediction", "text", "text_pair") if key in mistakes[0]]
    rows = [
        [Cell(f"{line['confidence']:.3f}", line["confidence"])]
        + [Cell(" ".join(spelled(line.get(key, "")).split())) for key in keys]
        for line in mistakes
    ]
    caption = f"{origin} Check the labels: a wrong one often stands here."
    return Table("Most confident mistakes", caption, ["confidence", *keys], rows, [])


def _count(count: int) -> Cell:
    return Cell(f"{count:,}", count)


def _share(share: float | None) -> Cell:
    return Cell(format_score("share", share), share)
