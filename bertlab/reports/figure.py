"""A paper's figure: each row's score against its cost, with one panel for each task."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter
from matplotlib.transforms import Bbox

from bertlab.reports.charts import COLOURS, STYLE, scale
from bertlab.reports.paper import Column, PaperTable
from bertlab.reports.tables import printable
from bertlab.runs import atomic

_PANELS_IN_A_ROW = 3
_PDF: dict[Any, Any] = {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.
# Where a label may go, nearest first: the side of its point, and the height above it in points.
_PLACES = [(side, sign * rise) for rise, sign, side in product(range(7, 70, 11), (1, -1), (1, -1))]


def write_figure(table: PaperTable, stem: Path) -> None:
    """As STEM.pdf and STEM.png."""
    with matplotlib.rc_context(STYLE | _PDF):
        figure = draw_figure(table)
        for kind in ("pdf", "png"):
            with atomic.atomic_path(stem.with_suffix(f".{kind}")) as aside:
                figure.savefig(aside, format=kind, dpi=200)


def draw_figure(table: PaperTable) -> Figure:
    across = min(len(table.columns), _PANELS_IN_A_ROW)
    down = math.ceil(len(table.columns) / across)
    figure = Figure(figsize=(4.6 * across, 3.3 * down), layout="constrained")
    FigureCanvasAgg(figure)  # It measures the labels.
    panels = [figure.add_subplot(down, across, place + 1) for place in range(len(table.columns))]
    points = [_plot(axes, table, column) for axes, column in zip(panels, table.columns, strict=True)]
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # The labels are placed for this layout.
    for axes, own in zip(panels, points, strict=True):
        _label(axes, own)
    return figure


def _plot(axes: Axes, table: PaperTable, column: Column) -> list[tuple[str, float, float]]:
    points, factor = [], scale(column.metric.name)
    for row in table.rows:
        if (score := row.score(column)) and (cost := row.costs.get(column)):
            marker, colour = ("D", COLOURS[0]) if row.is_teacher else ("o", COLOURS[1])
            spread = score.std and factor * score.std
            axes.errorbar(cost, factor * score.mean, spread, fmt=marker, color=colour, ms=5, lw=1, capsize=2)
            points.append((row.name if row.is_teacher else table.describe(row), cost, factor * score.mean))
    costs = [cost for _, cost, _ in points]
    if costs and max(costs) >= 10 * min(costs):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.margins(0.2)
    axes.set_xlabel(table.cost.heading if table.cost else "")
    axes.set_ylabel(printable(f"{table.columns[column]} on {column.metric.split}") + ", %" * (factor == 100))
    return points


def _label(axes: Axes, points: Sequence[tuple[str, float, float]]) -> None:
    """Each label takes the nearest place in the panel where it covers no point and no other label."""
    centres = [axes.transData.transform(point[1:]) for point in points]
    taken = [Bbox([centre - 5, centre + 5]) for centre in centres]
    for name, x, y in points:
        label = axes.annotate(
            printable(name), (x, y), (0, 0), textcoords="offset points", va="center", size=8
        )

        def faults(place: tuple[int, int], label: Any = label) -> int:
            label.set(position=(5 * place[0], place[1]), ha="left" if place[0] > 0 else "right")
            box = label.get_window_extent()
            return box.count_overlaps(taken) + 4 - axes.bbox.count_contains(box.corners())

        faults(place := min(_PLACES, key=faults))
        taken.append(label.get_window_extent())
        if abs(place[1]) > _PLACES[0][1]:
            line = {"arrowstyle": "-", "color": COLOURS[-1], "lw": 0.5, "shrinkA": 0}
            axes.annotate("", (x, y), label.xyann, textcoords="offset points", arrowprops=line)
