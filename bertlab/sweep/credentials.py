"""A storage URL may hold a password. It travels in the environment, and is shown only without it."""

import re

STORAGE_VARIABLE = "BERTLAB_STORAGE"

_LOGIN = re.compile(r"(?<=://)\S*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")


def without_credentials(text: str) -> str:
    """Drop the login and the query, which can hold a password too, from every URL in `text`."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text))
