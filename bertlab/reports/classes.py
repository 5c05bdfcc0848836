"""A split's scores by class, as a table and as a confusion matrix."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from bertlab.runs import atomic
from bertlab.runs.scores import describe_metrics, first_few

Classes = Mapping[str, Mapping[str, Any]]

CLASS_METRICS = ("precision", "recall", "f1")
_MOST_CLASSES = 20
_WEAKEST = 10  # Of more classes, so many are listed.
_MOST_CLASSES_WITH_COUNTS = 25
_MOST_CLASSES_DRAWN = 100
_EXCERPT = 25  # Of more classes, so many are drawn.


def are_exclusive(classes: Classes) -> bool:
    """Whether each example has exactly one class, so that there is a confusion matrix."""
    return all("mistaken_for" in scores for scores in classes.values())


def is_by_class(metrics: Mapping[str, Any]) -> bool:
    """Whether a classifier is judged class by class. A benchmark that asks only for accuracy is not."""
    return "macro_f1" in metrics


def occurring(classes: Classes) -> Classes:
    """A classifier's macro F1 leaves out a class that is neither true nor predicted for any example."""
    if not are_exclusive(classes):
        return classes
    predicted = {name for scores in classes.values() for name in scores["mistaken_for"]}
    return {name: scores for name, scores in classes.items() if scores["examples"] or name in predicted}


def weakest_first(classes: Classes) -> list[str]:
    return sorted(classes, key=lambda name: (classes[name]["f1"] or 0, -classes[name]["examples"]))


def class_rows(classes: Classes) -> Iterator[tuple[str, str]]:
    """For the closing summary."""
    scored = occurring(classes)
    listed, others = list(scored), []
    if len(scored) > _MOST_CLASSES:
        order = weakest_first(scored)
        listed, others = order[:_WEAKEST], [scored[name] for name in order[_WEAKEST:]]
    for name in listed:
        shown = {metric: scored[name][metric] for metric in CLASS_METRICS}
        yield f"  {name:.30} ({scored[name]['examples']:,})", describe_metrics(shown)
    if others:
        means = {metric: fmean(one[metric] or 0 for one in others) for metric in CLASS_METRICS}
        examples = sum(one["examples"] for one in others)
        yield f"  mean of the other {len(others):,} ({examples:,})", describe_metrics(means)
    if absent := [name for name in classes if name not in scored]:
        names = first_few([f"{name:.30}" for name in absent], 3)
        yield "  not in macro_f1", f"{names}: neither true nor predicted for any example"


def draw_confusion_matrix(classes: Classes, title: str, file: Path) -> None:
    """Colour shows the share of each true class, so that a rare class is as visible as a common one."""
    from matplotlib.figure import Figure

    shown = list(classes)
    if len(shown) > _MOST_CLASSES_DRAWN:
        shown, title = _most_confused(classes), f"{title}: the {_EXCERPT} most confused of {len(shown):,}"
    counts = np.array([[classes[true]["mistaken_for"].get(name, 0) for name in shown] for true in shown])
    totals = np.array([classes[true]["examples"] for true in shown])
    np.fill_diagonal(counts, totals - [sum(classes[true]["mistaken_for"].values()) for true in shown])
    shares = counts / np.maximum(totals, 1)[:, None]
    side = min(3.5 + 0.4 * len(counts), 20)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7
    )
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(title, parse_math=False)
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name in shown]
    axes.set_xticks(
        range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False
    )
    axes.set_yticks(range(len(names)), names, parse_math=False)
    if len(counts) <= _MOST_CLASSES_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)
    with atomic.atomic_path(file) as aside:
        figure.savefig(aside, format="png", dpi=110)


def _most_confused(classes: Classes) -> list[str]:
    """Both sides of the commonest mistakes."""
    mistakes = Counter(
        {
            (true, other): count
            for true, one in classes.items()
            for other, count in one["mistaken_for"].items()
        }
    )
    involved = [name for pair, _ in mistakes.most_common() for name in pair]
    return list(dict.fromkeys([*involved, *classes]))[:_EXCERPT]
