"""Configs that earlier releases stored, brought up to date so that they compare with today's as they are."""

from collections.abc import Mapping
from typing import Any

from bertlab.config.schema import Settings, flatten, merge
from bertlab.config.settings import BenchmarkSettings, CompressSettings, EvalSettings, TrainSettings

# Today's defaults that an earlier release did not have. Its runs and sweeps go on with what they began with.
CHANGED_DEFAULTS = {
    "precision": "auto",
    "distill.join": "by_task",
    "distill.sep_layers": "none",
    "select": "auto",
    "epochs": "auto",
    "fit_head": True,
    "data.out_of_fold": 3,
    "data.overlap": "avoid",
}


def migrate_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys that have been added since. `stored` may have dotted keys, which stay so.

    Such a key takes the default of its field, which is what runs did before there was a key. The default
    in `conf/` is for new runs, and may be another.
    """
    marks: dict[str, type[Settings]] = {
        "mode": BenchmarkSettings,
        "lr": TrainSettings,
        "time_budget": CompressSettings,
    }
    schema = next((own for key, own in marks.items() if key in stored), EvalSettings)
    config, flat = merge(_field_defaults(schema), stored), flatten(stored)
    distils = any(value is not None for key, value in flat.items() if key.startswith("distill."))
    if (
        distils and schema is not CompressSettings and "distill.join" not in flat
    ):  # The first release had no other join.
        config["distill"]["join"] = "plain"
    return config


def _field_defaults(schema: type[Settings]) -> dict[str, Any]:
    defaults = {}
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            defaults[name] = _field_defaults(field.annotation)
        elif not (field.is_required() or field.exclude):
            defaults[name] = field.get_default()
    return defaults
