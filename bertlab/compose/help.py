"""What each config key means, for --help and the manual. A key's meaning is the comment behind it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from bertlab.compose.request import Request
from bertlab.config.schema import flatten
from bertlab.config.settings import TrainSettings
from bertlab.resources import CONF
from bertlab.runs.trust import TARGET

_FLAGS = """flags, of which --hydra-help lists all:
  -m                 sweep over values, as in lr=2e-5,5e-5
  --cfg job          print the config instead of running
  --config-dir DIR   add your own groups
  --config-path DIR  take the root config from there, such as a run"""


def comments_in(file: Path, group: str = "") -> dict[str, str]:
    """By the keys' full names. `group` is where Hydra puts a file that names no package of its own."""
    text = file.read_text("utf-8")
    lines = text.splitlines()
    package = own[1] if (own := re.match(r"# @package (\S+)", text)) else group

    def walk(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, str]]:
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            line, end = key.start_mark.line, value.end_mark
            if end.line == line and (comment := lines[line][end.column :].partition("#")[2].strip()):
                yield prefix + key.value, comment
            yield from walk(value, f"{prefix}{key.value}.")

    return dict(
        walk(yaml.compose(text, yaml.SafeLoader), "" if package in ("", "_global_") else f"{package}.")
    )


def included_configs(name: str) -> list[str]:
    """A config, then those that its defaults list includes, at any depth. Groups are left out."""
    defaults = yaml.safe_load((CONF / f"{name}.yaml").read_bytes()).get("defaults", [])
    included = (entry for entry in defaults if isinstance(entry, str) and entry != "_self_")
    return [name, *(one for entry in included for one in included_configs(entry))]


def root_meanings(command: str) -> dict[str, str]:
    """Of the keys that belong to no group. The command's own come first."""
    meanings: dict[str, str] = {}
    for name in included_configs(command):
        for key, text in comments_in(CONF / f"{name}.yaml").items():
            meanings.setdefault(key, text)
    return meanings


def group_meanings(group: str, node: Mapping[str, Any], roots: Sequence[Path] = ()) -> dict[str, str]:
    """Of the keys that the chosen option has. Task families share some names, but not their meanings."""
    files = [file for root in (CONF, *roots) for file in sorted(root.glob(f"{group}/**/*.yaml"))]
    if group == "task":
        files = [file for file in files if f"{TARGET}: {node.get(TARGET)}\n" in file.read_text("utf-8")]
    meanings: dict[str, str] = {}
    for file in files:
        meanings = comments_in(file, group) | meanings
    return {key: meanings[key] for key in flatten(node, f"{group}.") if key in meanings}


def defaults_of_nulls(request: Request, config: Mapping[str, Any]) -> dict[str, str]:
    """For each key whose null stands for a value that the run works out, the rule."""
    meanings = root_meanings(request.command)
    for group in (group for group in request.groups if isinstance(config.get(group), dict)):
        meanings |= group_meanings(group, config[group])
    rules = {
        key: re.search(r"\b(default|null): .*|(?<=; )default .*", text) for key, text in meanings.items()
    }
    return {key: rule[0] for key, rule in rules.items() if rule and flatten(config).get(key, "") is None}


def as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(as_typed, value))}]"
    return value if isinstance(value, str) else json.dumps(value)


def search_defaults() -> dict[str, Any]:
    keys = yaml.safe_load((CONF / "sweep.yaml").read_bytes())["search"] | {"storage": None}
    return {f"search.{key}": value for key, value in keys.items()}


def describe(request: Request, summary: str, examples: Sequence[str]) -> str:
    """Every key of a command, with the value that it has under the groups on the command line."""
    chosen = [] if request.multirun else [one for one in request.overrides if one.key in request.groups]
    config = request.compose(chosen)
    values = flatten(config) | search_defaults()

    def listed(title: str, meanings: Mapping[str, str]) -> str:
        rows = (
            f"  {f'{key}={as_typed(values.get(key, {}))}':<32} # {text}" for key, text in meanings.items()
        )
        return "\n".join([title, *rows])

    name = f"bertlab {request.command}"
    sections = [
        f"usage: {name} [key=value ...]\n\n{summary[0].upper()}{summary[1:]}.",
        "\n".join(["examples:", *(f"  {name} {example}".rstrip() for example in examples)]),
        _FLAGS,
        listed("keys:", root_meanings(request.command)),
    ]
    for group, options in request.groups.items():
        if group != "search":
            node = config[group] if isinstance(config.get(group), dict) else {}
            meanings = group_meanings(group, node, request.search_path)
            sections.append(listed(f"group {group}: {', '.join(options)}", meanings))
        elif issubclass(request.schema, TrainSettings):
            sections.append(
                listed(f"group search, with -m: {', '.join(options)}", comments_in(CONF / "sweep.yaml"))
            )
    if "task" in request.groups:
        sections.append(f"Another option brings other keys: bertlab {request.command} task=tag --help")
    return "\n\n".join(sections)
