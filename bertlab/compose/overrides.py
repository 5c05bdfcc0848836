"""What people type, in a form that Hydra's grammar accepts."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Quote, QuotedString
from hydra.core.override_parser.types import Override as Parsed
from hydra.errors import HydraException

from bertlab.config.schema import Settings
from bertlab.errors import UserError

_OVERRIDE = re.compile(r"(?P<prefix>\+\+|\+|~|)(?P<key>[\w./@-]+)(?:=(?P<value>.*))?", re.DOTALL | re.ASCII)

# Other names for what a key means exactly. A task's own length is only the default of `data.max_length`.
_ALIASES = {
    "task.max_length": "data.max_length",
    "trainer.accelerator": "accelerator",
    "trainer.strategy": "strategy",
    "trainer.gradient_clip_val": "optim.clip_norm",
    "trainer.val_check_interval": "validate_every",
    "trainer.log_every_n_steps": "log_every",
    "trainer.enable_progress_bar": "progress_bar",
    "hydra.run.dir": "out",
    "hydra.sweep.dir": "out",
}
# `prepare` has flat keys, and takes the other commands' names for them too.
_PREPARE_ALIASES = {
    **{f"data.{key}": key for key in ("max_length", "encoding", "seed", "columns", "sheet")},
    **{f"task.{key}": key for key in ("max_length", "masking", "mask_rate", "next_sentence")},
    "data.train": "input",
    "data.text": "text_column",
    "data.dev_share": "test_share",
    "data.workers": "processes",
}
# Their keys need no `+`.
_OPEN_NODES = ("trainer.", "callbacks.", "search.start.", "hydra.job.env_set.", "task.class_weights.")
_NEVER_SWEPT = ("out", "search.storage", "search.name")  # A comma in these is only a comma.
_COLUMN_KEYS = re.compile(
    r"(data|task\.columns)\.(text|text_pair|label|id|group|columns|sheet)|task\.labels|checkpoint_labels|keep"
)
_SPECIAL = re.compile(r"[\\()\[\]{}:=, \t]")  # In a key of a mapping, which cannot be quoted.
_OPENING = re.compile(r"(\\*)\$\{")  # Of an interpolation. Before it, and only there, a backslash escapes.


@dataclass(frozen=True)
class Override:
    prefix: str
    key: str
    text: str | None  # The value in Hydra's grammar.

    def __str__(self) -> str:
        return f"{self.prefix}{self.key}" + ("" if self.text is None else f"={self.text}")

    @property
    def top(self) -> str:
        """The top-level key or group."""
        return self.key.replace("/", ".").partition(".")[0]

    @property
    def parsed(self) -> Parsed:
        return _parse(str(self))

    @property
    def is_sweep(self) -> bool:
        return self.parsed.is_sweep_override()

    @property
    def is_interval(self) -> bool:
        return self.parsed.is_interval_sweep()

    def choices(self, groups: Mapping[str, list[str]]) -> list["Override"]:
        """One override for each value of a sweep that is no interval."""
        sweep = self.parsed.value()
        if isinstance(sweep, Glob):
            return [replace(self, text=option) for option in sweep.filter(groups.get(self.key, []))]
        return [replace(self, text=text) for text in self.parsed.sweep_string_iterator()]

    @property
    def value(self) -> Any:
        return _unescaped(self.parsed.value())


def read_override(argument: str, schema: type[Settings], *, multirun: bool) -> Override:
    match = _OVERRIDE.fullmatch(argument)
    if match is None or (match["value"] is None and match["prefix"] != "~"):
        raise UserError(
            f"{argument!r} is not a setting. Write key=value, with no space around the =, and put quotes "
            "around a value that has spaces."
        )
    prefix, key, value = match["prefix"], match["key"], match["value"]
    if key in _PREPARE_ALIASES and "text_column" in schema.model_fields:
        prefix, key = "", _PREPARE_ALIASES[key]
    elif key in _ALIASES:
        prefix, key = "", _ALIASES[key]
    elif key.startswith(_OPEN_NODES) and prefix != "~":
        prefix = "++"
    # What `${` may refer to. A column that is called ${seed} is not the seed.
    groups = ["data", "task"] if _COLUMN_KEYS.fullmatch(key) else [*schema.model_fields, "hydra", "search"]
    reference = re.compile(rf"\s*(\.|(oc\.\w+|now|hydra):|({'|'.join(groups)})\s*[.\[}}])")
    if value is not None and (key in _NEVER_SWEPT or _takes_text(schema, key)):
        value = _as_text(value, reference, multirun and key not in _NEVER_SWEPT)
    elif value is not None:
        value = _as_any(value, reference)
    override = Override(prefix, key, value)
    if override.is_sweep and not multirun:
        raise UserError(
            f"{argument} gives several values. Add -m to run them all, or write [a,b] for a list."
        )
    return override


def quoted(text: str) -> str:
    """`text` as a value that Hydra takes literally."""
    return QuotedString(_OPENING.sub(r"\1\1\\${", text), Quote.single).with_quotes()


def as_value(value: Any) -> str:
    """A Python value as it would be typed."""
    if isinstance(value, list):
        return f"[{','.join(map(as_value, value))}]"
    if isinstance(value, Mapping):
        items = (_SPECIAL.sub(r"\\\g<0>", str(key)) + f":{as_value(one)}" for key, one in value.items())
        return f"{{{','.join(items)}}}"
    return quoted(os.fspath(value)) if isinstance(value, str | os.PathLike) else json.dumps(value)


def _unescaped(value: Any) -> Any:
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    if isinstance(value, str):
        return _OPENING.sub(lambda found: "\\" * (len(found[1]) // 2) + "${", value)
    return value


def _with_only_references(value: str, reference: re.Pattern[str]) -> str:
    """Hydra's grammar, with each `${` escaped that names no key and no resolver."""
    return _OPENING.sub(
        lambda found: found[0] if found[1] or reference.match(value, found.end()) else "\\${", value
    )


def _as_any(value: str, reference: re.Pattern[str]) -> str:
    escaped = _with_only_references(value, reference)
    if _is_valid(escaped):
        return escaped
    return quoted(value) if escaped == value else _as_text(value, reference, multirun=False)


def _as_text(value: str, reference: re.Pattern[str], multirun: bool) -> str:
    """Paths and names stay as typed: `007` is no number, and `a (1).csv` no function call."""
    if _exists(value):
        return quoted(value)
    escaped = _with_only_references(value, reference)
    if value.lower() == "null" or (_is_valid(escaped) and escaped.startswith(("'", '"', "${", "choice("))):
        return escaped
    if value.startswith("[") and value.endswith("]"):
        items = value[1:-1]
        has_quotes = _is_valid(escaped) and (not items or any(quote in items for quote in "'\""))
        return escaped if has_quotes else f"[{','.join(quoted(item.strip()) for item in items.split(','))}]"
    return (
        ",".join(_as_text(item, reference, False) for item in value.split(",")) if multirun else quoted(value)
    )


def _exists(value: str) -> bool:
    try:
        return bool(value) and value != "null" and Path(value).exists()
    except OSError:
        return False


def _is_valid(value: str) -> bool:
    try:
        _parse(f"key={value}")
    except HydraException:
        return False
    return True


@cache
def _parse(override: str) -> Parsed:
    return OverridesParser.create().parse_overrides([override])[0]


def _takes_text(schema: Any, key: str) -> bool:
    for part in key.split("."):
        field = getattr(schema, "model_fields", {}).get(part)
        if field is None:
            return False
        schema = field.annotation
    return _admits_text(schema)


def _admits_text(annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is dict:
        return False
    return annotation is str or any(map(_admits_text, arguments[:1] if origin is Annotated else arguments))
