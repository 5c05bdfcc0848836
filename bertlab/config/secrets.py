"""Passwords and tokens among the arguments of a user's logger and callbacks. None is stored or shown."""

import re
from collections.abc import Mapping
from typing import Any

WITHHELD = "<withheld>"

_GROUPS = ("logger", "callbacks", "trainer")
_NAME = (
    r"(?:\w*_)?(?:password|passwd|pwd|secret|token|credentials?|authorization|webhook(?:_url)?"
    r"|(?:api|access|secret|private)_?key)"
)
_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
# In a command line, or in the query of an address.
_ASSIGNED = re.compile(rf"(?i)(\b{_NAME}\s*[=:]\s*)(?:'[^']*'|\"[^\"]*\"|[^\s,&}}]+)")


def without_secrets(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _withheld(key, value) if key in _GROUPS else value for key, value in config.items()}


def masked(text: str) -> str:
    """For an argument, an address or a message."""
    return _ASSIGNED.sub(rf"\1{WITHHELD}", _IN_URL.sub(WITHHELD, text))


def _withheld(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _withheld(str(key), one) for key, one in value.items()}
    if isinstance(value, list):
        return [_withheld(name, one) for one in value]
    if (
        value is not None
        and not isinstance(value, bool)
        and re.fullmatch(_NAME, name.replace("-", "_"), re.I)
    ):
        return WITHHELD
    return masked(value) if isinstance(value, str) else value
