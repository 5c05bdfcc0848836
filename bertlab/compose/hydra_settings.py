"""What bertlab makes of the settings under `hydra`, and of the keys that a user adds."""

import logging
from dataclasses import replace
from typing import Any

from bertlab.compose import hints
from bertlab.compose.request import Request
from bertlab.config.schema import is_within
from bertlab.errors import UserError

log = logging.getLogger(__name__)

_OF_SWEEPS = ("hydra/launcher", "hydra.launcher", "hydra.sweeper")
_UNUSED = (
    "hydra.verbose",
    "hydra.job_logging",
    "hydra.hydra_logging",
    "hydra/job_logging",
    "hydra/hydra_logging",
)


def is_sweep(request: Request) -> bool:
    """By -m, or by `hydra.mode` in a config."""
    if request.multirun:
        return True
    sweeping = replace(request, multirun=True)  # Until this is decided, a key may have several values.
    return sweeping.value("resume") in (None, "auto") and sweeping.hydra_setting("mode") == "MULTIRUN"


def check_supported(request: Request) -> None:
    if request.hydra_setting("job.chdir"):
        raise UserError("hydra.job.chdir would change what relative paths mean. Leave it out.")
    if request.hydra_setting("callbacks"):
        raise UserError("bertlab calls no hydra.callbacks. Use Lightning's, under callbacks.")
    has_own_sweeper = {"hydra/sweeper", "hydra.sweeper._target_"} & request.chosen
    if has_own_sweeper and not request.outline.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise UserError("bertlab searches with Optuna itself. Leave out hydra/sweeper, and see search.*.")
    for key in (key for key in request.given if is_within(key, _UNUSED)):
        log.warning("%s has no effect: all messages are in the run's run.log.", key)


def check_runs_once(request: Request) -> None:
    for key in (key for key in request.given if is_within(key, _OF_SWEEPS)):
        raise UserError(f"{key} is a setting of sweeps. Add -m.")
    if request.hydra_setting("sweeper.params") and not {"hydra.mode", "resume"} & request.given.keys():
        log.warning(
            "This runs once. To sweep over hydra.sweeper.params, add -m or set hydra.mode to MULTIRUN."
        )


def check_own_keys(request: Request, config: dict[str, Any]) -> None:
    added = {one.top for one in request.overrides if "+" in one.prefix} | request.groups.keys()
    hints.check_own_keys(config, request.schema, added, {key.partition(".")[0] for key in request.chosen})


def with_run_dir(request: Request, config: dict[str, Any]) -> dict[str, Any]:
    """`hydra.run.dir` is the default of `out`."""
    folder = request.hydra_setting("run.dir")
    if not folder or config.get("out", True) or config.get("resume") not in (None, "auto"):
        return config
    return config | {"out": str(request.interpolated(folder, config))}


def environment(request: Request, config: dict[str, Any]) -> dict[str, str]:
    variables = request.hydra_setting("job.env_set") or {}
    return {name: str(request.interpolated(value, config)) for name, value in variables.items()}
