"""Which settings tell runs apart."""

from collections import defaultdict
from collections.abc import Sequence

from bertlab.reports.records import Run, Setting


def differing_settings(runs: Sequence[Run]) -> dict[str, str]:
    """The config keys that differ, the seed aside, by the label to show them under.

    A group chosen by name shows as `model` for `model.name`, without the keys that only repeat that choice.
    """
    # An evaluation has no learning rate, which does not make it a run with a different one.
    keys_of_command: dict[Setting, set[str]] = defaultdict(set)
    for run in runs:
        keys_of_command[run.settings["command"]].update(run.settings)

    labels = {}
    for key in dict.fromkeys(key for run in runs for key in run.settings):
        concerned = [run.settings for run in runs if key in keys_of_command[run.settings["command"]]]
        if key == "seed" or len({settings.get(key) for settings in concerned}) == 1:
            continue
        group = key.partition(".")[0]
        name = f"{group}.name"
        if key == name:
            labels[group] = key
        elif not all(_follows_from_model(settings, key) for settings in concerned):
            labels[key] = key
    return labels


def _follows_from_model(settings: dict[str, Setting], key: str) -> bool:
    is_usual_start = key == "model.pretrained" and settings.get(key) == settings.get("model.base")
    return is_usual_start or key in ("model.base", "model.default_lr")
