"""Overrides: what people type, in a form that Hydra's grammar accepts, and values from Python."""

import re
from collections.abc import Iterable, Mapping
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

_ALIASES = {"task.max_length": "data.max_length"}  # The task's own length is only the default of that key.
_HYDRA_FOLDERS = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
# `prepare` has flat keys, and takes the other commands' names for them too.
_PREPARE_ALIASES = {
    **{f"data.{key}": key for key in ("max_length", "encoding", "seed", "columns", "sheet")},
    **{f"task.{key}": key for key in ("masking", "mask_rate", "next_sentence")},
    "data.train": "input",
    "data.text": "text_column",
    "data.dev_share": "test_share",
    "data.workers": "processes",
}
# Their keys need no `+`.
_OPEN_NODES = (
    "trainer.",
    "callbacks.",
    "distill.losses.",
    "probing.",
    "search.start.",
    "hydra.job.env_set.",
    "task.class_weights.",
)
_NEVER_SWEPT = ("out", "search.storage", "search.name")  # A comma in these is only a comma.
_COLUMN_KEYS = re.compile(
    r"(data|task\.columns)\.(text|text_pair|label|id|group|columns|sheet)|task\.labels|checkpoint_labels|keep"
)
_OPENING = re.compile(r"(\\*)\$\{")  # Of an interpolation. Before it, and only there, a backslash escapes.
_COMMA = re.compile(r",(?![^{]*})")  # Outside an interpolation.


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
        return parse(str(self))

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

    @property
    def interpolates(self) -> bool:
        return any(len(found[1]) % 2 == 0 for found in _OPENING.finditer(self.text or ""))


@dataclass(frozen=True)
class Assignment(Override):
    """An override from Python. Its value is never text in Hydra's grammar."""

    assigned: Any

    @classmethod
    def of(cls, key: str, value: Any, schema: type[Settings]) -> "Assignment":
        # A task's class checks its own keys, of which its YAML file need list only some.
        return cls(*_prefix_and_key("++" * key.startswith("task."), key, schema), None, value)

    @property
    def value(self) -> Any:
        return self.assigned


def read_override(
    argument: str, schema: type[Settings], multirun: bool, own_keys: Iterable[str] = ()
) -> Override:
    match = _OVERRIDE.fullmatch(argument)
    if match is None or (match["value"] is None and match["prefix"] != "~"):
        raise UserError(
            f"{argument!r} is not a setting. Write key=value, with no space around the =, and put quotes "
            "around a value that has spaces."
        )
    (prefix, key), value = _prefix_and_key(match["prefix"], match["key"], schema), match["value"]
    # What `${` may refer to. A column that is called ${seed} is not the seed.
    names = [*schema.model_fields, *map(re.escape, own_keys), "hydra", "search"]
    groups = ["data", "task"] if _COLUMN_KEYS.fullmatch(key) else names
    reference = re.compile(rf"\s*(\.|(oc\.\w+|now|hydra):|({'|'.join(groups)})\s*[.\[}}])")
    if value and key in _HYDRA_FOLDERS:  # Here every `${` is an interpolation, as in any Hydra application.
        value = value if value[0] in "'\"" and _is_valid(value) else in_quotes(value)
    elif value is not None and (key in _NEVER_SWEPT or _takes_text(schema, key)):
        value = _as_text(value, reference, multirun and key not in _NEVER_SWEPT)
    elif value is not None:
        value = _as_any(value, reference)
    override = Override(prefix, key, value)
    if override.is_sweep and not multirun:
        raise UserError(
            f"{argument} gives several values. Add -m to run them all, or write [a,b] for a list."
        )
    return override


def _prefix_and_key(prefix: str, key: str, schema: type[Settings]) -> tuple[str, str]:
    aliases = _PREPARE_ALIASES if "text_column" in schema.model_fields else _ALIASES
    if key in ("retriever", "task.retriever") and "task" in schema.model_fields:  # As `index` spells it.
        return "", "data.retriever"
    if key in aliases:
        return "", aliases[key]
    return "++" if key.startswith(_OPEN_NODES) and prefix != "~" else prefix, key


def quoted(text: str) -> str:
    """`text` as a value that Hydra takes literally."""
    return in_quotes(escaped(text))


def in_quotes(text: str) -> str:
    """`text` as one value, whose interpolations still work."""
    return QuotedString(text, Quote.single).with_quotes()


def escaped(value: Any) -> Any:
    """`value`, with nothing in it that OmegaConf would interpolate."""
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    return _OPENING.sub(r"\1\1\\${", value) if isinstance(value, str) else value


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
    text = _with_only_references(value, reference)
    if _is_valid(text):
        return text
    return quoted(value) if text == value else _as_text(value, reference, multirun=False)


def _as_text(value: str, reference: re.Pattern[str], multirun: bool) -> str:
    """Paths and names stay as typed: `007` is no number, and `a (1).csv` no function call."""
    if _exists(value):
        return quoted(value)
    text = _with_only_references(value, reference)
    if value.lower() == "null" or (_is_valid(text) and text.startswith(("'", '"', "${", "choice("))):
        return text
    if value.startswith("[") and value.endswith("]"):
        items = value[1:-1]
        has_quotes = _is_valid(text) and (not items or any(quote in items for quote in "'\""))
        return text if has_quotes else f"[{','.join(quoted(item.strip()) for item in items.split(','))}]"
    if multirun and _COMMA.search(value):
        return ",".join(_as_text(item, reference, False) for item in _COMMA.split(value))
    refers = any(reference.match(value, found.end()) for found in _OPENING.finditer(value) if not found[1])
    return in_quotes(text) if refers else quoted(value)


def _exists(value: str) -> bool:
    try:
        return bool(value) and value != "null" and Path(value).exists()
    except OSError:
        return False


def _is_valid(value: str) -> bool:
    try:
        parse(f"key={value}")
    except HydraException:
        return False
    return True


@cache
def parse(override: str) -> Parsed:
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
