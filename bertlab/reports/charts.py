"""The report's charts, drawn by matplotlib as SVG. Importing this module takes about a second."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from bertlab.reports.frontier import draw_frontier
from bertlab.reports.leaderboard import describe, format_setting
from bertlab.reports.ranking import Entry, Ranking
from bertlab.reports.tables import printable
from bertlab.runs.scores import is_percentage

COLOURS = ("#e0701a", "#1f6fb2", "#2a9d6f", "#c2418c", "#7b5cb8", "#5d6b7a")  # The first is the best row's.
_SPREAD_COLOUR = "#9aa5b1"
_BAND_COLOUR = "#cfe0f0"
_CROWD = 50  # With more points than this, a chart leaves out their spread.
_MAX_SETTINGS = 12
_MAX_TICKS = 6
_LABEL_LENGTH = 22
_CURVE_POINTS = 200
_FURTHER_CURVES = re.compile(
    r"probe/.+|dev/.+/mlm_loss"
)  # Of pretraining: each probe, and each corpus of a mix.
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A dollar sign in a name is a dollar sign.
    "text.usetex": False,
    "svg.fonttype": "none",  # The browser draws the text, in whichever of its fonts has the script.
    "svg.hashsalt": "bertlab",  # The same runs give the same file.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e9edf1",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@dataclass(frozen=True)
class Chart:
    title: str
    url: str


@dataclass(frozen=True)
class Panel:
    """Charts that share a heading and a legend of colours and labels."""

    title: str
    charts: list[Chart]
    legend: list[tuple[str, str]] = field(default_factory=list)


def draw_panels(ranking: Ranking) -> list[Panel]:
    with _styled():
        return [panel for panel in _panels(ranking) if panel.charts]


def draw_coverage(table: Sequence[Mapping[str, float]]) -> Panel:
    """From the rows of a run's `coverage`. Those of an earlier release have no interval."""
    rows, legend = sorted(table, key=lambda row: row["coverage"]), [(COLOURS[1], "precision")]
    coverage = [100 * row["coverage"] for row in rows]
    with _styled():
        axes = _axes("precision")
        axes.plot(coverage, [100 * row["precision"] for row in rows], "o-", color=COLOURS[1], ms=3, lw=1.2)
        if all("low" in row for row in rows):
            low, high = ([100 * row[end] for row in rows] for end in ("low", "high"))
            axes.fill_between(coverage, low, high, color=_BAND_COLOUR, linewidth=1)
            legend.append((_BAND_COLOUR, "its confidence interval"))
        axes.set_xlim(0, 102)
        return Panel("", [_finish(axes, "precision", "coverage (%)")], legend)


def draw_candidates(compression: Mapping[str, Any]) -> Panel:
    with _styled():
        (axes,) = draw_frontier(compression).axes
        return Panel("", [_finish(axes, "score", axes.get_xlabel())])


@contextmanager
def _styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # Its fonts only measure the text.
        yield


def _panels(ranking: Ranking) -> Iterator[Panel]:
    metric = ranking.objective.key if ranking.objective else None
    shown = list(zip(COLOURS, ranking.rows, strict=False))
    logged = (name for _, row in shown for run in row.runs for name in run.curve_names())
    keys = ["train/loss", metric, *filter(_FURTHER_CURVES.fullmatch, logged)]
    curves = [_curves(shown, key) for key in dict.fromkeys(keys) if key]
    title = "Training curves" + (f" of the first {len(shown)} rows" if len(shown) < len(ranking.rows) else "")
    if any(len(row.runs) > 1 for _, row in shown):
        title += ", one line for each run"
    yield Panel(title, list(filter(None, curves)), [(colour, describe(row)) for colour, row in shown])
    if metric is None:
        return

    ranked = ranking.ranked
    legend = [(COLOURS[0], "best row"), (COLOURS[1], "other ranked rows")]
    if len(ranked) <= _CROWD and any(row.measures[metric].std for row in ranked):
        over = "folds" if ranking.is_cross_validation else "seeds"
        legend.append((_SPREAD_COLOUR, f"vertical line: ± one standard deviation between {over}"))
    swept = [label for label in ranking.settings if len({row.settings[label] for row in ranked}) > 1]
    charts = [_against_setting(ranked, label, metric) for label in swept[:_MAX_SETTINGS]]
    which = (
        "each setting that differs" if len(swept) <= _MAX_SETTINGS else f"the first {_MAX_SETTINGS} settings"
    )
    yield Panel(f"Score against {which}", charts, legend)
    if any("flop_speedup" in row.measures for row in ranked):
        legend = [*legend, (COLOURS[-1], "teacher (diamond)")]
        yield Panel("Score against speedup over the teacher", [_against_speed(ranked, metric)], legend)


def _curves(rows: Sequence[tuple[str, Entry]], key: str) -> Chart | None:
    curves = [(colour, points) for colour, row in rows for run in row.runs if (points := run.read_curve(key))]
    if not curves:
        return None
    axes = _axes(key)
    for colour, points in reversed(curves):  # The best is drawn last, on top.
        # Averaging neighbours keeps a long run's curve readable and the file small.
        pieces = np.array_split(np.array(points), min(len(points), _CURVE_POINTS))
        steps, values = np.transpose([piece.mean(axis=0) for piece in pieces])
        marker = "o" if len(points) <= 20 else ""
        axes.plot(steps, values * scale(key), color=colour, linewidth=1.2, marker=marker, ms=3, alpha=0.85)
    axes.xaxis.set_major_locator(MaxNLocator(_MAX_TICKS - 1, integer=True))
    return _finish(axes, key, "training step")


def _against_setting(rows: Sequence[Entry], label: str, metric: str) -> Chart:
    axes = _axes(metric)
    values = [row.settings[label] for row in rows]
    numbers = [float(value) for value in values if not isinstance(value, str | bool | None)]
    if len(numbers) == len(values):
        _scatter(axes, numbers, rows, metric)
        _mark_numbers(axes, sorted(set(numbers)))
    else:
        places = {value: place for place, value in enumerate(dict.fromkeys(values))}
        _scatter(axes, [places[value] for value in values], rows, metric)
        labelled = list(places)[:: -(-len(places) // (2 * _MAX_TICKS))]
        names = [_shorten(format_setting(value)) for value in labelled]
        axes.set_xticks([places[value] for value in labelled], names)
        axes.set_xlim(-0.5, len(places) - 0.5)
        if len(names) * max(map(len, names)) > 2 * _LABEL_LENGTH:
            axes.set_xticklabels(names, rotation=30, ha="right", fontsize=7)
            axes.figure.subplots_adjust(left=0.22, bottom=0.38)
    return _finish(axes, metric, label)


def _mark_numbers(axes: Axes, values: Sequence[float]) -> None:
    """A grid's few values are the ticks. A search's can lie too close together for their labels."""
    places = np.array(values)
    if values[0] > 0 and (span := values[-1] / values[0]) >= 10:
        places = np.log(places)
        axes.set_xscale("log")
        if span < 1000:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_minor_locator(NullLocator())
    if all(np.diff(places) > np.ptp(places) / _MAX_TICKS):
        axes.set_xticks(values)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.3g}"))


def _against_speed(rows: Sequence[Entry], metric: str) -> Chart:
    axes = _axes(metric)
    rows = [row for row in rows if "flop_speedup" in row.measures]
    teachers = sorted({score.mean for row in rows if (score := row.measures.get("teacher_objective"))})
    axes.plot([1] * len(teachers), np.multiply(teachers, scale(metric)), "D", color=COLOURS[-1])
    _scatter(axes, [row.measures["flop_speedup"].mean for row in rows], rows, metric)
    return _finish(axes, metric, "speedup in FLOPs over the teacher")


def _scatter(axes: Axes, places: Sequence[float], rows: Sequence[Entry], metric: str) -> None:
    x, best = np.array(places), np.array([row.rank == 1 for row in rows])
    y = np.array([row.measures[metric].mean for row in rows]) * scale(metric)
    crowded = len(rows) > _CROWD
    if not crowded:
        std = np.array([row.measures[metric].std or 0 for row in rows]) * scale(metric)
        axes.vlines(x, y - std, y + std, color=_SPREAD_COLOUR, linewidth=1)
    size, alpha = (3, 0.4) if crowded else (5, 0.85)
    axes.plot(x[~best], y[~best], "o", color=COLOURS[1], markersize=size, alpha=alpha, markeredgewidth=0)
    axes.plot(x[best], y[best], "o", color=COLOURS[0], markersize=7, markeredgecolor="white")


def scale(metric: str) -> int:
    return 100 if is_percentage(metric) else 1


def _shorten(text: str) -> str:
    """Keep the end, which is where paths differ."""
    text = printable(text)
    return text if len(text) <= _LABEL_LENGTH else f"…{text[1 - _LABEL_LENGTH :]}"


def _axes(metric: str) -> Axes:
    # Fixed margins, because an automatic layout draws every figure twice.
    axes = Figure(figsize=(4.2, 2.8)).add_subplot()
    axes.figure.subplots_adjust(left=0.15, right=0.96, bottom=0.16, top=0.96)
    axes.locator_params(nbins=_MAX_TICKS - 1)
    axes.set_ylabel(printable(metric) + (" (%)" if is_percentage(metric) else ""))
    return axes


def _finish(axes: Axes, metric: str, against: str) -> Chart:
    axes.set_xlabel(printable(against))
    svg = io.BytesIO()
    axes.figure.canvas.print_figure(svg, format="svg", metadata={"Date": None})
    url = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
    return Chart(f"{metric} against {against}", url)
