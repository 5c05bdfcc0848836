"""Passwords and tokens among the arguments of a user's parts, and among their own keys. None is kept."""

import re
from collections.abc import Mapping
from typing import Any

from bertlab.config.settings import BenchmarkSettings, EvalSettings

WITHHELD = "<withheld>"

_OPEN_GROUPS = {"logger", "callbacks", "trainer"}
_PLAIN = {*BenchmarkSettings.model_fields, *EvalSettings.model_fields, "search"} - _OPEN_GROUPS
_NAME = (
    r"(?!(?:bos|eos|cls|sep|pad|unk|mask)_token)"  # These are a tokenizer's.
    r"(?:\w*(?:password|passwd|pwd|secret|token|credentials?|webhook(?:_?url)?"
    r"|(?:api|access|secret|private)_?key)|(?:\w*_)?auth(?:orization)?)"
)
# A user with a password or, on the web, a token alone. Azure has its container's name there.
_IN_URL = re.compile(r"(?<=://)[^/\s:@]*:(?!\d+/)\S+(?=@)|(?:(?<=http://)|(?<=https://))[^/\s]+(?=@)")
# In a command line, a header, or the query of an address.
_ASSIGNED = re.compile(
    rf"(?i)(\b{_NAME}\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|\[[^]]*]|{{[^}}]*}}|(?:bearer |basic )?[^\s,&}}]+)"
)


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _without_secrets(key, value) for key, value in config.items()}


def masked(text: str) -> str:
    """For an argument, an address or a message."""
    return _ASSIGNED.sub(rf"\1{WITHHELD}", _IN_URL.sub(WITHHELD, text))


def _without_secrets(key: str, value: Any) -> Any:
    if key in ("distill", "probing") and isinstance(value, Mapping):  # They hold open groups.
        return {name: _without_secrets(f"{key}.{name}", one) for name, one in value.items()}
    key = key.removeprefix("probing.")
    is_plain = key.partition(".")[0] in _PLAIN and not key.startswith("distill.losses")
    return value if is_plain else _withheld(key, value)


def _withheld(name: str, value: Any) -> Any:
    is_part = isinstance(value, Mapping) and {"_target_", "_object_"} & value.keys()  # Named by its user.
    if (
        value
        and value is not True
        and not is_part
        and re.fullmatch(_NAME, name.replace("-", "_"), re.IGNORECASE)
    ):
        return WITHHELD
    if isinstance(value, Mapping):
        return {key: _withheld(str(key), one) for key, one in value.items()}
    if isinstance(value, list):
        return [_withheld("", one) for one in value]
    return masked(value) if isinstance(value, str) else value
