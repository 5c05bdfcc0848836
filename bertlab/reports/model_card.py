"""The README.md of a saved model: its data, settings and scores. Users' text is never read as markup."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bertlab.config.roles import NOT_LEARNT, keys_with
from bertlab.config.schema import flatten, is_within
from bertlab.config.settings import TrainSettings
from bertlab.reports.tables import Cell, Table, as_markdown
from bertlab.resources import VERSION
from bertlab.runs import atomic
from bertlab.runs.scores import format_score

_FILE_NAME = "README.md"
_LONGEST_CELL = 300  # A list of n-grams or labels can have thousands of entries.


def write_training_card(
    folder: Path,
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
    step: int,
    scores: Mapping[str, Mapping[str, float | None]],
) -> None:
    """For the weights after `step` updates. `scores` has their metrics on each split."""
    environment = results["environment"]
    about = {"task": results["task"], "model": results["model"], "updates": step}
    about |= {key: environment[key] for key in ("device", "precision", "commit") if environment.get(key)}
    data = [(split, f"{n:,}", environment["data"][split]) for split, n in results["examples"].items()]
    scored = [
        (split, name, format_score(name, value))
        for split, metrics in scores.items()
        for name, value in metrics.items()
    ]
    tables = [
        _table("Model", ["key", "value"], about.items()),
        _table("Data", ["split", "examples", "hash"], data),
        _table("Scores", ["split", "metric", "value"], scored or [("not scored at this step", "", "")]),
        _settings_table(settings),
    ]
    _write(folder, _opening("Trained"), tables)


def write_conversion_card(folder: Path, origin: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    caption = "Conversion trains and scores nothing. The data, scores and licence are the original's."
    tables = [_table("Origin", ["key", "value"], origin.items(), caption), _settings_table(config)]
    _write(folder, _opening("Converted"), tables)


def write_export_card(folder: Path, about: Mapping[str, Any], model_folder: Path) -> None:
    """The exported model's own card, where it is on this machine, and how the graphs were made."""
    card = model_folder / _FILE_NAME
    opening = card.read_text("utf-8", "replace").rstrip() if card.is_file() else _opening("Exported")
    caption = "Export trains and scores nothing. The data, scores and licence are the checkpoint's."
    keys = ("checkpoint", "graphs", "weights", "largest_difference", "labels", "max_length")
    _write(folder, opening, [_table("ONNX export", ["key", "value"], [(k, about[k]) for k in keys], caption)])


def _settings_table(settings: Mapping[str, Any]) -> Table:
    idle = (*keys_with(TrainSettings, NOT_LEARNT), "task.source", "task.submission")
    kept = [
        (key, value)
        for key, value in flatten(settings).items()
        if value is not None and not is_within(key, idle)
    ]
    return _table("Settings", ["key", "value"], kept)


def _table(title: str, header: list[str], rows: Iterable[Sequence[Any]], caption: str = "") -> Table:
    def cell(text: str) -> Cell:
        return Cell(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")

    return Table(title, caption, header, [[cell(str(value)) for value in row] for row in rows], [])


def _opening(made: str) -> str:
    # The front matter is for the Hugging Face Hub, and holds no text of the user's.
    return f"---\ntags: [bertlab]\n---\n\n# Model card\n\n{made} with bertlab {VERSION}."


def _write(folder: Path, opening: str, tables: Sequence[Table]) -> None:
    atomic.write_text(folder / _FILE_NAME, f"{opening}\n\n{as_markdown(tables, [])}")
