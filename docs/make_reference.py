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

[Configuration](config.md) explains the syntax, and `bertlab COMMAND --help` prints the same keys. An empty
default is `null`: the key may be left out, unless it names the command's input.
A switch is `true` or `false`.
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
_TYPES = {"string": "text", "boolean": "switch", "array": "list", "object": "mapping"}
_HEADER = "\n| Key | Values | Default | Meaning |\n|---|---|---|---|"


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
        choices = (
            str(one).lower() if isinstance(one, bool) else one
            for one in field.get("enum") or [field["const"]]
        )
        yield from (f"`{choice}`" for choice in choices if not _is_alias(choice))
    else:
        kind = field.get("type", "object")
        yield _TYPES.get(kind, kind) + _range_of(field)


def _range_of(field: Mapping[str, Any]) -> str:
    low, opening = (field["minimum"], "[") if "minimum" in field else (field.get("exclusiveMinimum"), "(")
    high, closing = (field["maximum"], "]") if "maximum" in field else (field.get("exclusiveMaximum"), ")")
    if low is None:
        return ""
    if high is None or high > 2**62:  # A seed's limit is of no interest.
        return f" {'≥' if opening == '[' else '>'}{low:g}"
    return f" {opening}{low:g},{high:g}{closing}"


def row(key: str, kind: str, default: str, meaning: str) -> str:
    return f"| `{key}` | {kind} | {default} | {meaning.replace('<doc>', '`<doc>`')} |"


def shown(value: Any) -> str:
    return "" if value is None else f"`{as_typed(value)}`"


def table(
    title: str, meanings: Mapping[str, str], types: Mapping[str, str], values: Mapping[str, Any]
) -> str:
    rows = (row(key, types[key], shown(values.get(key, {})), text) for key, text in meanings.items())
    return "\n".join([title, _HEADER, *rows, ""])


def request_for(command: str, *overrides: str) -> Request:
    return Request(command, import_module(f"bertlab.commands.{command}").COMMAND.schema, overrides)


def names(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in dict.fromkeys(keys))


def also_taken(command: str) -> str:
    included = included_configs(command)[1:]
    if "train" in included:
        return " Also takes the keys of `train`."
    shared = [title.split()[0].lower() for name, (title, _) in SHARED.items() if name in included]
    links = " and ".join(f"[{name}](#{name}-keys)" for name in shared)
    return f" Also takes the {links} keys." if links else ""


def shared_sections() -> Iterator[str]:
    for name, (title, command) in SHARED.items():
        request, meanings = request_for(command), comments_in(CONF / f"{name}.yaml")
        yield table(f"## {title}", meanings, types_of(request.schema), flatten(request.compose()))


def with_families(default: tuple[str, list[str]]) -> str:
    value, families = default
    return f"{'/'.join(families)} {value}".strip()


def section_of_tasks() -> str:
    """A key stands once for all the families in which it has one meaning."""
    kinds: dict[tuple[str, str], str] = {}
    defaults: dict[tuple[str, str], dict[str, list[str]]] = {}
    for family in FAMILIES:
        node = request_for("train", f"task={family}").compose()["task"]
        types, values = types_of(type(create_task(node)), "task."), flatten(node, "task.")
        for key, text in group_meanings("task", node).items():
            kinds.setdefault((key, text), types[key])
            defaults.setdefault((key, text), {}).setdefault(shown(values[key]), []).append(family)
    rows = (
        row(key, kind, "; ".join(map(with_families, defaults[key, text].items())), text)
        for (key, text), kind in kinds.items()
    )
    return "\n".join(["### task\n\nThe default names the families that have the key.", _HEADER, *rows, ""])


def sections_of_training() -> Iterator[str]:
    train = request_for("train", "task=classify")
    types = types_of(train.schema)
    title = f"## train and pretrain\n\nThe defaults are those of `task=classify`.{also_taken('train')}"
    yield table(title, comments_in(CONF / "train.yaml"), types, flatten(train.compose()))
    pretrain = request_for("pretrain")
    yield table(
        "### Only in pretrain", comments_in(CONF / "pretrain.yaml"), types, flatten(pretrain.compose())
    )
    for group, options in GROUPS.items():
        node = ChainMap(*(request_for("train", f"{group}={one}").compose()[group] for one in options))
        title = f"### {group}\n\nOptions: {names(train.groups[group])}."
        yield table(title, group_meanings(group, node), types, flatten(node, f"{group}."))
    yield section_of_tasks()
    title = "### search\n\nFor a Bayesian [sweep](sweeps.md)."
    yield table(
        title, comments_in(CONF / "sweep.yaml"), types_of(SearchSettings, "search."), search_defaults()
    )


def section_of(command: str) -> str:
    request, own = request_for(command), comments_in(CONF / f"{command}.yaml")
    title = f"## {command}\n\nTo {SUMMARIES[command]}.{also_taken(command)}"
    return table(title, own, types_of(request.schema), flatten(request.compose()))


def page() -> str:
    others = (command for command in SUMMARIES if command not in ("train", "pretrain"))
    return "\n".join([INTRODUCTION, *shared_sections(), *sections_of_training(), *map(section_of, others)])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
