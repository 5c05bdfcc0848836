"""The README.md of a saved model: its data, settings and scores.

Users' text is never read as markup, and since a card is for others to read, it has no local path.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from bertlab.config.roles import NOT_LEARNT, Role, keys_with
from bertlab.config.schema import as_list, flatten, is_within
from bertlab.config.settings import TrainSettings
from bertlab.interop.onnx.manifest import Manifest
from bertlab.reports.tables import Cell, Table, as_markdown
from bertlab.resources import VERSION
from bertlab.runs import atomic
from bertlab.runs.publishing import hub_id, public_name, without_paths
from bertlab.runs.scores import BASELINES, format_score

_FILE_NAME = "README.md"
_LONGEST_CELL = 300  # A list of n-grams or labels can have thousands of entries.
_OWN_CARD = re.compile(r"---\n(.*?)\n---\n\n(# Model card\n\n\w+ with bertlab .*)", re.DOTALL)
_RELEASED_FRONT_MATTER = "tags: [bertlab]"
_MODEL_KEYS, _DATA_KEYS = (
    (*keys_with(TrainSettings, Role.MODEL), "model.base"),
    keys_with(TrainSettings, Role.DATA),
)
_PIPELINES = {  # The Hub's names for tasks, by how an architecture's name ends.
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMultipleChoice": "multiple-choice",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
}


def write_training_card(
    folder: Path,
    settings: Mapping[str, Any],
    results: Mapping[str, Any],
    step: int,
    scores: Mapping[str, Mapping[str, float | None]],
) -> None:
    """For the weights after `step` updates. `scores` has their metrics on each split."""
    environment = results["environment"]
    about = {"task": results["task"], "model": public_name(results["model"]), "updates": step}
    about |= {key: environment[key] for key in ("device", "precision", "commit") if environment.get(key)}
    about |= {"recipe": results["recipe"]} if "recipe" in results else {}
    data = [(split, f"{n:,}", environment["data"][split]) for split, n in results["examples"].items()]
    scored = [
        (split, name, format_score(name, value))
        for split, metrics in scores.items()
        for name, value in metrics.items()
    ]
    scored += [
        (split, f"{name} of the {BASELINES[baseline]} baseline", format_score(name, value))
        for baseline, splits in results.get("baselines", {}).items()
        for split in scores
        for name, value in splits.get(split, {}).items()
    ]
    tables = [
        _table("Model", ["key", "value"], about.items()),
        _table("Data", ["split", "examples", "hash"], data),
        _table("Scores", ["split", "metric", "value"], scored or [("not scored at this step", "", "")]),
        _settings_table(settings),
    ]
    _write(folder, _front_matter(folder, settings["model"]["pretrained"]), _opening("Trained"), tables)


def write_conversion_card(folder: Path, origin: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    caption = "Conversion trains and scores nothing. The data, scores and licence are the original's."
    tables = [
        _table("Origin", ["key", "value"], origin.items(), caption),
        _settings_table(without_paths(config)),
    ]
    _write(folder, _front_matter(folder, None), _opening("Converted"), tables)


def write_export_card(folder: Path, about: Manifest, model_folder: Path) -> None:
    """The exported model's own card, if bertlab wrote one, and how the graphs were made."""
    own = _OWN_CARD.fullmatch(public_card(model_folder) or "")
    front, opening = (yaml.safe_load(own[1]), own[2].rstrip()) if own else ({}, _opening("Exported"))
    front |= {"library_name": "onnx", "tags": ["bertlab"]}
    if base := hub_id(about.checkpoint):
        front["base_model"] = base
    caption = "Export trains nothing. The data, scores and licence are the checkpoint's."
    keys = ("checkpoint", "graphs", "weights", "largest_difference", "labels", "max_length")
    tables = [_table("ONNX export", ["key", "value"], [(key, getattr(about, key)) for key in keys], caption)]
    if gate := about.gate:
        rows = [
            (key, f"{one:.4f}" if isinstance(one, float) else one) for key, one in gate if one is not None
        ]
        caption = "The int8 graph against the float one, on other texts than those that calibrated it."
        tables.append(_table("int8 gate", ["key", "value"], rows, caption))
    _write(folder, front, opening, tables)


def public_card(folder: Path) -> str | None:
    """A model's card, if it has one. Those of earlier releases lose the rows that could hold a path."""
    if not (file := folder / _FILE_NAME).is_file():
        return None
    card = file.read_text("utf-8", "replace")
    if not card.startswith(f"---\n{_RELEASED_FRONT_MATTER}\n"):
        return card
    places = {"model", "checkpoint", "bertlab.model", "_name_or_path", *_MODEL_KEYS, *_DATA_KEYS}

    def is_private(line: str) -> bool:
        cells = [cell.strip().replace("\\", "") for cell in line.split("|")[1:3]]
        return len(cells) == 2 and (cells[0] in places or cells[1].startswith("/"))

    return "\n".join(line for line in card.split("\n") if not is_private(line))


def _front_matter(folder: Path, start: str | None) -> dict[str, Any]:
    """The Hub files a model by this, and chooses the code that it offers for loading it."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = (config.get("architectures") or [""])[0]
    library = "transformers"
    pipeline = next((name for ending, name in _PIPELINES.items() if architecture.endswith(ending)), None)
    if (folder / "modules.json").is_file():
        library, pipeline = "sentence-transformers", "sentence-similarity"
    elif config.get("bertlab", {}).get("task", {}).get("_target_") == "bertlab.tasks.Rank":
        pipeline = "text-ranking"
    if config["model_type"] == "jasper":
        library, pipeline = "bertlab", "automatic-speech-recognition"
    elif config["model_type"].startswith("bertlab-"):  # No other library runs it.
        library = "bertlab"
    front = {"library_name": library, "pipeline_tag": pipeline, "base_model": start and hub_id(start)}
    return {key: value for key, value in front.items() if value} | {"tags": ["bertlab"]}


def _public_value(key: str, value: Any) -> Any:
    """None for data of this machine, which its hash stands for."""
    if key in _DATA_KEYS:
        return value if all(one.startswith("hf://") for one in as_list(value)) else None
    is_path = isinstance(value, str) and (key in _MODEL_KEYS or Path(value).is_absolute())
    return public_name(value) if is_path else value


def _settings_table(settings: Mapping[str, Any]) -> Table:
    idle = (*keys_with(TrainSettings, NOT_LEARNT), "task.source", "task.submission")
    if mix := settings.get("data", {}).get("mix"):  # Its keys are paths.
        named = ", ".join(f"{public_name(folder)} {weight:g}" for folder, weight in mix.items())
        settings = {**settings, "data": {**settings["data"], "mix": None, "mix_weights": named}}
    kept = [
        (key, shown)
        for key, value in flatten(settings).items()
        if value is not None and not is_within(key, idle) and (shown := _public_value(key, value)) is not None
    ]
    return _table("Settings", ["key", "value"], kept)


def _table(title: str, header: list[str], rows: Iterable[Sequence[Any]], caption: str = "") -> Table:
    def cell(text: str) -> Cell:
        return Cell(text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}...")

    return Table(title, caption, header, [[cell(str(value)) for value in row] for row in rows], [])


def _opening(made: str) -> str:
    return f"# Model card\n\n{made} with bertlab {VERSION}."


def _write(folder: Path, front: Mapping[str, Any], opening: str, tables: Sequence[Table]) -> None:
    text = f"---\n{yaml.safe_dump(dict(front))}---\n\n{opening}\n\n{as_markdown(tables, [])}"
    atomic.write_text(folder / _FILE_NAME, text)
