"""Hydra's flags, and those of them that print something and run nothing."""

import argparse
import os
import re
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from bertlab.compose.application import OUTPUT, get_args_parser
from bertlab.compose.help import defaults_of_nulls
from bertlab.compose.request import Request
from bertlab.config.schema import Settings
from bertlab.config.secrets import without_secrets
from bertlab.errors import UserError, did_you_mean
from bertlab.resources import VERSION


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bertlab",
        parents=[get_args_parser()],
        conflict_handler="resolve",
        add_help=False,
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.usage = "bertlab COMMAND [key=value ...]"
    add = parser.add_argument
    add("--version", action="version", version=f"bertlab {VERSION}", help="Show bertlab's version and exit")
    add(
        "--config-dir",
        "-cd",
        action="append",
        default=[],
        help="A folder of your own groups; may be repeated",
    )
    add("--config-path", "-cp", help="The folder of your own root config, or a run to repeat")
    add("--experimental-rerun", help="Refused, as a pickle can run code. Use --config-path RUN")
    return parser


def read_flags(
    command: str, schema: type[Settings], arguments: list[str]
) -> tuple[argparse.Namespace, Request]:
    try:
        flags, unknown = _parser().parse_known_intermixed_args(arguments)
    except argparse.ArgumentError as error:
        raise UserError(f"{error}. --hydra-help lists the flags.") from None
    if unknown:
        raise UserError(
            f"bertlab {command} has no flag {unknown[0]}. Settings are written as key=value, and "
            f"`bertlab {command} --help` lists them."
        )
    if flags.experimental_rerun:
        raise UserError("--experimental-rerun would load a pickle. Repeat a run with --config-path RUN.")
    if flags.package and not flags.cfg:
        raise UserError("--package chooses what --cfg prints. Add --cfg job.")
    if flags.multirun and (flags.cfg or flags.info or flags.run):
        raise UserError("--cfg, --info and --run are for one config, and a sweep has many. Leave out -m.")
    return flags, Request(
        command,
        schema,
        tuple(flags.overrides),
        config_dirs=tuple(Path(folder).absolute() for folder in flags.config_dir),
        config_path=flags.config_path and Path(flags.config_path).absolute(),
        config_name=flags.config_name,
        multirun=flags.multirun,
    )


def show_hydra_help(request: Request) -> None:
    with request.for_hydra([]), request.application.opened() as hydra:
        hydra.hydra_help(None, _parser(), argparse.Namespace(overrides=[]))


def show_info(request: Request, topic: str) -> None:
    with (
        request.for_hydra(request.overrides) as typed,
        request.application.opened() as hydra,
        redirect_stdout(StringIO()) as output,
    ):
        hydra.show_info(topic, request.application.config_name, [OUTPUT, *typed])
    info, heading, config = output.getvalue().partition("Config\n******\n")
    shown = OmegaConf.to_yaml(without_secrets(yaml.safe_load(config))) if config else ""
    print(info, heading, shown, sep="", end="")


def show_config(request: Request, flags: argparse.Namespace, config: Mapping[str, Any]) -> None:
    """As Hydra would, but of the finished config, which composing alone does not give."""
    shown: Any = {} if flags.cfg == "hydra" else without_secrets(config)
    if flags.cfg != "job":
        with request.for_hydra([]):
            node = request.with_hydra_node(config).hydra
            if flags.resolve:
                OmegaConf.resolve(node)
            settings: Any = OmegaConf.to_container(node, enum_to_str=True)
        settings = {key: one for key, one in settings.items() if "help" not in key}
        shown = without_secrets({"hydra": settings}) | shown
    package = "" if flags.package in (None, "_global_") else flags.package
    for part in filter(None, package.split(".")):
        if not isinstance(shown, dict) or part not in shown:
            hint = did_you_mean(part, shown) if isinstance(shown, dict) else ""
            raise UserError(f"--cfg {flags.cfg} has no package {package}. {hint}")
        shown = shown[part]
    if package and isinstance(shown, dict | list):
        print(f"# @package {package}")
    rules, path = defaults_of_nulls(request, config), [*filter(None, [package])]
    text = yaml.safe_dump(shown, sort_keys=False, allow_unicode=True).removesuffix("...\n")
    for line in text.splitlines():
        if entry := re.match(r"( *)(\w+):", line):
            path[bool(package) + len(entry[1]) // 2 :] = [entry[2]]
        rule = line.endswith(": null") and rules.get(".".join(path))
        print(f"{line} # {rule}" if rule else line)


def complete(request: Request, line: str) -> None:
    """`-sc`: have Hydra install tab completion, or continue `line`, the arguments that are typed so far."""
    actions = list(request.arguments)
    if not any(action.startswith("query=") for action in actions):
        with request.application.opened() as hydra:
            try:
                hydra.shell_completion(None, actions)
            except ValueError as error:
                raise UserError(f"{error}\nFor example: bertlab -sc install=bash") from None
        return
    *words, last = re.split(r"\s+", line)
    with suppress(UserError):  # An unfinished command may well be wrong, and then has no continuation.
        typed = replace(read_flags(request.command, request.schema, [*filter(None, words)])[1], multirun=True)
        # Hydra would take the flags for overrides, and stop at one that only bertlab's grammar allows.
        choices = [one for one in typed.overrides if one.key in typed.groups and not one.is_sweep]
        with typed.for_hydra([one for one in choices if one.key != "search"]) as earlier:
            os.environ["COMP_LINE"] = " ".join(["bertlab", *earlier, last])
            with typed.application.opened() as hydra:
                if not last.startswith("-"):
                    hydra.shell_completion(typed.application.config_name, actions)
