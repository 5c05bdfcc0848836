"""What to tell a user whose key or option does not exist, or only resembles one."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from omegaconf.errors import InterpolationResolutionError

from bertlab.compose.application import Application
from bertlab.compose.overrides import Override
from bertlab.config.schema import Settings, flatten
from bertlab.config.settings import RunSettings
from bertlab.errors import UserError, did_you_mean, first_line

log = logging.getLogger(__name__)

_RUN_GLUE_NAMES = {
    "learning_rate": "lr",
    "num_train_epochs": "epochs",
    "max_seq_length": "max_length",
    "model_name_or_path": "pretrained",
    "output_dir": "out",
    "per_device_train_batch_size": "batch_size",
    "train_file": "train",
    "validation_file": "dev",
}
_LAUNCHERS = {"joblib": "joblib", "submitit_local": "submitit", "submitit_slurm": "submitit"}
_OF_OTHER_RUNS = ("checkpoint", "mode")  # A stored config that has one is an evaluation's or a benchmark's.
_A_TYPO, _ALIKE = 0.82, 0.75  # Similarities. `notes` and `nodes` have 0.8.


def no_such_key(
    command: str, schema: type[Settings], key: str, keys: Collection[str], groups: Iterable[str]
) -> UserError:
    meant = _with_same_ending(key, keys)
    hint = f"Did you mean {' or '.join(meant)}?" if meant else did_you_mean(key, {*keys, *groups})
    if "." not in key and issubclass(schema, RunSettings):
        hint = "--help lists the keys." if hint.startswith("Choose") else hint
        hint += f" To add a key of your own, write +{key}=VALUE."
    return UserError(f"bertlab {command} has no key {key}. {hint}")


def no_such_option(group: str, option: str, options: Iterable[str]) -> UserError:
    other = f" For a Hub id or a folder, use model.pretrained={option}." if group == "model" else ""
    return UserError(f"There is no {group} {option}. {did_you_mean(option, options)}{other}")


def hydras_refusal(error: Exception, overrides: Sequence[Override], application: Application) -> UserError:
    for override in (one for one in overrides if isinstance(one.value, str) and one.prefix != "~"):
        with application.opened() as hydra:
            options = hydra.config_loader.get_group_options(override.key)
        if options and override.value not in options:
            if override.key == "hydra/launcher" and (package := _LAUNCHERS.get(override.value)):
                return UserError(f"{override} needs a package: pip install hydra-{package}-launcher")
            return no_such_option(override.key, override.value, options)
    if isinstance(error, InterpolationResolutionError):
        return UserError(f"{first_line(error)}.")
    cause = f" {error.__cause__}" if error.__cause__ and len(str(error).splitlines()) < 2 else ""
    return UserError(f"{error}{cause}".strip().partition("\n\nConfig search path")[0])


def check_own_keys(
    config: Mapping[str, Any], schema: type[Settings], added: Collection[str], in_files: Collection[str]
) -> None:
    """A file cannot mark a key as new with a +, so one that is nearly bertlab's counts as mistyped."""
    known = {key: config.get(key) for key in schema.model_fields}
    for key in (key for key in config if key not in known and (key in added or key in in_files)):
        if key in _OF_OTHER_RUNS:
            raise UserError(f"{key} is a key of another command, so yours needs another name.")
        typo = get_close_matches(_RUN_GLUE_NAMES.get(key, key), known, 1, _A_TYPO)
        if typo and key not in added:
            raise UserError(f"A config sets {key}. Did you mean {typo[0]}? If not, give it another name.")
        if meant := _with_same_ending(key, flatten(known)) or get_close_matches(key, known, 1, _ALIKE):
            log.warning(
                "%s is your own key, which bertlab only records. Its own is %s.", key, " or ".join(meant)
            )


def _with_same_ending(key: str, keys: Collection[str]) -> list[str]:
    """People often give a key without its group, as in max_length=64."""
    ending = key.rpartition(".")[2]
    ending = _RUN_GLUE_NAMES.get(ending, ending)
    return (
        [ending]
        if "." not in key and ending in keys
        else [name for name in keys if name.rpartition(".")[2] == ending]
    )
