"""The configs of the fine-tunings that `probes` asks for, each as `bertlab train` would compose it."""

from dataclasses import replace
from typing import Any

from bertlab.compose.request import Request
from bertlab.compose.training import training_config
from bertlab.config.roles import Role, keys_with
from bertlab.config.schema import as_list, flatten, put, validate
from bertlab.config.settings import TrainSettings
from bertlab.errors import UserError

_UPDATES = 300
_DECIDED = ("task", "model", "model.pretrained", "out", "resume", "devices", "nodes", "accelerator")


def with_probes(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """They are composed anew on resume, so a stored run names no code through them."""
    names, keys = as_list(config.get("probes")), flatten(config.get("probing") or {})
    if keys and not names:
        raise UserError(f"probing.{min(keys)} applies to probes. Name their tasks, as in probes=[sst2,mrpc].")
    for key in keys.keys() & _DECIDED:
        raise UserError(f"A probe has the {key} that `probes` and the run give it. Leave out probing.{key}.")
    configs = {}
    for name in map(str, names):
        if "/" in name:  # It could lead Hydra to any file, and the probe to any folder.
            raise UserError(f"probes takes the names of tasks, and {name} is a path.")
        try:
            settings = _probe(request, name, config["model"], keys)
        except UserError as error:
            raise UserError(f"In the probe {name}: {error}") from None
        configs[name] = settings.model_dump(mode="json")
        for key in keys.keys() & keys_with(TrainSettings, Role.DATA):  # Absolute now, to hold on resume.
            put(config["probing"], key, flatten(configs[name])[key])
    return config | {"probes": list(configs) or None, "probe_configs": configs}


def _probe(request: Request, task: str, model: dict[str, Any], keys: dict[str, Any]) -> TrainSettings:
    """Only the last weights are scored, so that dev chooses nothing."""
    quick: dict[str, Any] = {"select": "last", "progress_bar": False}
    if not keys.keys() & {"epochs", "time_budget"}:
        quick |= dict.fromkeys(["max_steps", "validate_every"], keys.get("max_steps", _UPDATES))
    quick |= {f"model.{key}": model[key] for key in ("name", "base", "packed")}
    rate = [f"++model.default_lr={model['default_lr']}"] if model.get("default_lr") else []
    arguments = (f"task={task}", "logger=none", *rate)
    fresh = replace(request.with_bundled_root(), command="train", arguments=arguments, keywords=quick | keys)
    return validate(TrainSettings, training_config(fresh))
