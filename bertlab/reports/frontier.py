"""Score against measured speed for the candidates of a search: the `compression` of a run's results."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bertlab.reports.tables import Cell, Table
from bertlab.runs import atomic
from bertlab.runs.spreadsheet import as_text

Compression = Mapping[str, Any]

_CHOSEN, _KEEPING, _OTHERS = "#e0701a", "#1f6fb2", "#9aa5b1"


def frontier_table(compression: Compression, *, with_commands: bool = False) -> Table:
    header, rows = ["candidate", "kept", "95% interval", "speed", "verdict"], []
    for one in compression["candidates"]:
        kept, speedup = one["kept"], one["speedup"]
        rows.append(
            [
                Cell(one["name"]),
                Cell() if kept is None else Cell(f"{kept:.1%}", kept),
                Cell(describe_interval(one.get("interval"))),
                Cell() if speedup is None else Cell(f"{speedup:.1f}x", speedup),
                Cell("chosen" if one["name"] == compression["chosen"] else one["verdict"]),
            ]
        )
    caption = (
        f"The share of the original's {compression['metric']} on the {compression['chosen_on']:,} examples "
        f"that chose, and the speed against {compression['reference']}."
    )
    notes = [f"{one['name']}: {one['error']}" for one in compression["candidates"] if one.get("error")]
    if with_commands:
        notes += [
            f"{one['name']}: {one['command']}" for one in compression["candidates"] if one.get("command")
        ]
    return Table("Candidates", caption, header, rows, notes)


def describe_interval(interval: Sequence[float] | None) -> str:
    return f"{100 * interval[0]:.1f} to {100 * interval[1]:.1f}" if interval else ""


def write_table(rows: Sequence[Mapping[str, Any]], file: Path) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: as_text(one) if isinstance(one, str) else one for key, one in row.items()})
    atomic.write_text(file, text.getvalue())


def write_plot(compression: Compression, title: str, file: Path) -> None:
    figure = draw_frontier(compression)
    figure.suptitle(title, parse_math=False, fontsize=10)
    with atomic.atomic_path(file) as aside:
        figure.savefig(aside, dpi=130, format="png")


def draw_frontier(compression: Compression) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes, keep = figure.subplots(), compression["keep"]
    axes.axhline(keep, linestyle="--", linewidth=1, color="grey", label=f"keep={keep}")
    measured = [one for one in compression["candidates"] if None not in (one["kept"], one["speedup"])]
    for number, one in enumerate(sorted(measured, key=lambda one: one["speedup"])):
        point, is_chosen = (one["speedup"], one["kept"]), one["name"] == compression["chosen"]
        colour = _CHOSEN if is_chosen else _KEEPING if one["verdict"] == "keeps" else _OTHERS
        if interval := one.get("interval"):
            axes.vlines(point[0], *interval, color=colour, linewidth=1, alpha=0.6)
        axes.plot(*point, "o", color=colour, markersize=9 if is_chosen else 6, label="chosen" * is_chosen)
        offset = 5, -12 if number % 2 else 6  # Neighbours' names take turns above and below.
        axes.annotate(one["name"], point, offset, textcoords="offset points", fontsize=8, parse_math=False)
    axes.set_xlabel(f"measured speed against {compression['reference']}", parse_math=False)
    axes.set_ylabel(f"share of the original's {compression['metric']}", parse_math=False)
    axes.set_xlim(0, 1.3 * max((one["speedup"] for one in measured), default=1))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.4g}%")
    axes.margins(y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left", frameon=False)
    return figure
