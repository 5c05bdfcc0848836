"""Whether a trained model may have seen the examples that it is scored on."""

from pathlib import Path
from typing import TYPE_CHECKING

from bertlab.models.stored import StoredModel
from bertlab.runs.folder import RunFolder

if TYPE_CHECKING:
    from bertlab.workflows.setups.job import NamedSplit


def leak_warnings(split: "NamedSplit", stored: StoredModel, role: str) -> list[str]:
    """A part of train is a fair test only if it is the very part that the model's own run held out."""
    held_out_as = split.describe().get("held_out_as")
    if held_out_as is None or stored.recipe is None:
        return []
    runs = map(RunFolder, Path(stored.location).absolute().parents[:2])  # Above model/, or a snapshot.
    recorded = [run.read_results()["inputs"].get(split.name, {}) for run in runs if run.status()]
    if not recorded or recorded[0].get("held_out_as") == held_out_as:
        return []
    return [
        f"These {split.name} examples are not those that the {role}'s run held out of train, because the "
        f"file or the data settings differ. The {role} may have been trained on some of them."
    ]
