"""A short way to the config that Hydra composes from bertlab's own files.

Nearly all of Hydra's time goes into reading and merging the files, which depends only on the chosen groups.
A sweep, a resume or a series of Python calls asks for the same groups many times, with other values.
"""

import pickle
from collections.abc import Sequence
from functools import lru_cache

from hydra.core.override_parser.types import Override as Parsed
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from bertlab.compose.application import Application
from bertlab.compose.overrides import parse
from bertlab.config.schema import as_list
from bertlab.resources import CONF


def compose_bundled(application: Application, overrides: Sequence[str]) -> DictConfig | None:
    """Without the `hydra` node. None leaves it to Hydra: a user's files, other overrides, and mistakes."""
    if application.root != CONF or application.folders:
        return None
    choices = [one for one in overrides if _chooses_files(parse(one))]
    values = [parse(one) for one in overrides if one not in choices]
    if not all(map(_sets_value, values)):
        return None
    edits = tuple(file.stat().st_mtime_ns for file in CONF.rglob("*.yaml"))  # A checkout's may be edited.
    config, groups = pickle.loads(_merged(application.config_name, tuple(choices), edits))
    if any(one.key_or_group in groups for one in values):  # Its options may come from a plugin.
        return None
    try:
        for one in values:
            OmegaConf.update(config, one.key_or_group, one.value(), force_add=one.is_force_add())
    except OmegaConfBaseException:
        return None
    return application.at_one_time(config)


def _chooses_files(override: Parsed) -> bool:
    if override.is_sweep_override() or not (group := CONF / override.key_or_group).is_dir():
        return False
    return override.is_delete() or all(
        isinstance(option, str) and (group / f"{option}.yaml").is_file()
        for option in as_list(override.value())
    )


def _sets_value(override: Parsed) -> bool:
    is_special = override.package or override.is_add() or override.is_delete() or override.is_sweep_override()
    return not (is_special or "/" in (key := override.key_or_group) or (CONF / key).is_dir())


@lru_cache(maxsize=256)
def _merged(config_name: str, choices: tuple[str, ...], _edits: tuple[int, ...]) -> bytes:
    """The config and the names of its groups. Unpickling is the fastest way to copy them."""
    config = Application(config_name, config_name).compose(choices)
    groups = set(config.hydra.runtime.choices)
    with open_dict(config):
        del config["hydra"]
    return pickle.dumps((config, groups))
