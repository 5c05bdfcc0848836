"""The confusion matrix as a picture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bertlab.runs import atomic

_MOST_CLASSES_WITH_COUNTS = 25
_MOST_CLASSES_WITH_NAMES = 100


def draw_confusion_matrix(classes: Mapping[str, Mapping[str, Any]], title: str, file: Path) -> None:
    """Colour shows the share of each true class, so that a rare class is as visible as a common one."""
    from matplotlib.figure import Figure

    counts = np.array([scores["predicted_as"] for scores in classes.values()])
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    side = min(3.5 + 0.4 * len(counts), 20)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.7
    )
    axes.set(xlabel="predicted", ylabel="true")
    axes.set_title(title, parse_math=False)
    if len(counts) <= _MOST_CLASSES_WITH_NAMES:
        names = [name if len(name) <= 24 else f"{name[:23]}…" for name in classes]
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
