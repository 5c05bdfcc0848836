"""Writes reference.md: keys and types from the settings, and defaults and meanings from conf/."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from bertlab.commands import SUMMARIES
from bertlab.compose.help import as_typed, comments_in, group_meanings, included_configs, search_defaults
from bertlab.compose.request import Request
from bertlab.config.schema import flatten
from bertlab.resources import CONF
from bertlab.sweep.settings import SearchSettings
from bertlab.tasks.registry import create_task

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """<!-- Written by `make docs`, from the settings classes and the comments in conf/. -->
# Reference of config keys

This page lists the keys of every command. You set a key on the command line, as in `bertlab train lr=3e-5`,
and [Configuration](config.md) explains the syntax. A key whose default is `null` may be left out, unless it
names the command's input. `bertlab COMMAND --help` prints the same keys.
"""
FAMILIES = ("classify", "multilabel", "regress", "tag", "qa", "choice", "rank", "embedding", "mlm", "asr")
# For each group, options that have all of its keys between them.
GROUPS = {
    "model": ["bert_base", "bert_tiny"],
    "optim": ["adamw"],
    "schedule": ["linear", "polynomial", "quadratic"],
    "distill": ["none"],
    "logger": ["wandb"],
}
# The configs that several commands include: the title of each one's section, and a command that has it.
SHARED = {
    "common/input": ("Input keys", "train"),
    "run": ("Run keys", "train"),
    "common/inference": ("Inference keys", "predict"),
}
_TYPES = {"string": "text", "boolean": "true, false", "array": "list", "object": "mapping"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def types_of(schema: type[BaseModel], prefix: str = "") -> dict[str, str]:
    whole = schema.model_json_schema()

    def walk(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
        for name, field in node["properties"].items():
            if "$ref" in field:
                yield from walk(whole["$defs"][field["$ref"].rpartition("/")[2]], f"{prefix}{name}.")
            else:
                yield prefix + name, ", ".join(dict.fromkeys(_in_words(field)))

    return dict(walk(whole, prefix))


def _is_alias(choice: str) -> bool:
    """Lightning's spellings of a precision, which would crowd the table."""
    return choice.endswith(("-true", "-mixed"))


def _in_words(field: Mapping[str, Any]) -> Iterator[str]:
    if "anyOf" in field:
        yield from (words for one in field["anyOf"] if one.get("type") != "null" for words in _in_words(one))
    elif "enum" in field or "const" in field:
        yield from (
            f"`{choice}`" for choice in field.get("enum") or [field["const"]] if not _is_alias(choice)
        )
    else:
        kind = field.get("type", "object")
        bounds = [
            f"{sign} {field[name]:g}" for name, sign in _BOUNDS.items() if field.get(name, 2**63) < 2**62
        ]
        yield f"{_TYPES.get(kind, kind)} {' and '.join(bounds)}".strip()


def table(
    title: str, meanings: Mapping[str, str], types: Mapping[str, str], values: Mapping[str, Any]
) -> str:
    rows = (
        f"| `{key}` | {types[key]} | `{as_typed(values.get(key, {}))}` | {text.replace('<doc>', '`<doc>`')} |"
        for key, text in meanings.items()
    )
    return "\n".join([title, "", "| Key | Values | Default | Meaning |", "|---|---|---|---|", *rows, ""])


def request_for(command: str, *overrides: str) -> Request:
    return Request(command, import_module(f"bertlab.commands.{command}").COMMAND.schema, overrides)


def names(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in dict.fromkeys(keys))


def also_taken(command: str) -> str:
    included = included_configs(command)[1:]
    if "train" in included:
        return " It also takes the keys of `train`."
    titles = [title.lower() for name, (title, _) in SHARED.items() if name in included]
    links = " and the ".join(f"[{title}](#{title.replace(' ', '-')})" for title in titles)
    return f" It also takes the {links}." if links else ""


def shared_sections() -> Iterator[str]:
    for name, (title, command) in SHARED.items():
        request = request_for(command)
        users = names(one for one in SUMMARIES if name in included_configs(one))
        meanings = comments_in(CONF / f"{name}.yaml")
        yield table(
            f"## {title}\n\nOf {users}.", meanings, types_of(request.schema), flatten(request.compose())
        )


def sections_of_tasks() -> Iterator[str]:
    """A key that several families have with one meaning stands once, with each family's default."""
    nodes = {family: request_for("train", f"task={family}").compose()["task"] for family in FAMILIES}
    types = {family: types_of(type(create_task(node)), "task.") for family, node in nodes.items()}
    families: dict[tuple[str, str], list[str]] = {}
    for family, node in nodes.items():
        for key_and_meaning in group_meanings("task", node).items():
            families.setdefault(key_and_meaning, []).append(family)

    rows = ["### task", "", "| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for (key, text), sharing in families.items():
        if len(sharing) > 1:
            by_default: dict[str, list[str]] = {}
            for family in sharing:
                by_default.setdefault(as_typed(flatten(nodes[family], "task.")[key]), []).append(family)
            defaults = "; ".join(f"`{value}` for {', '.join(some)}" for value, some in by_default.items())
            rows.append(f"| `{key}` | {types[sharing[0]][key]} | {defaults} | {text} |")
    yield "\n".join([*rows, ""])
    for family, node in nodes.items():
        own = {key: text for (key, text), sharing in families.items() if sharing == [family]}
        if own:
            yield table(f"### task={family}", own, types[family], flatten(node, "task."))


def sections_of_training() -> Iterator[str]:
    train = request_for("train", "task=classify")
    types = types_of(train.schema)
    title = f"## train and pretrain\n\nThe defaults are those of `task=classify`.{also_taken('train')}"
    yield table(title, comments_in(CONF / "train.yaml"), types, flatten(train.compose()))
    for group, options in GROUPS.items():
        node = ChainMap(*(request_for("train", f"{group}={one}").compose()[group] for one in options))
        title = f"### {group}\n\nThe options of this group are {names(train.groups[group])}."
        yield table(title, group_meanings(group, node), types, flatten(node, f"{group}."))
    yield from sections_of_tasks()
    title = "### search\n\nThese keys apply to a Bayesian [sweep](sweeps.md)."
    yield table(
        title, comments_in(CONF / "sweep.yaml"), types_of(SearchSettings, "search."), search_defaults()
    )


def section_of(command: str) -> str:
    request, own = request_for(command), comments_in(CONF / f"{command}.yaml")
    title = f"## {command}\n\nUse `bertlab {command}` to {SUMMARIES[command]}.{also_taken(command)}"
    return table(title, own, types_of(request.schema), flatten(request.compose()))


def page() -> str:
    others = (command for command in SUMMARIES if command not in ("train", "pretrain"))
    return "\n".join([INTRODUCTION, *shared_sections(), *sections_of_training(), *map(section_of, others)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
