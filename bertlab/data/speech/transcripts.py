"""A transcript as a model's alphabet can spell it."""

import re
import unicodedata
from functools import cache
from typing import Any

from bertlab.data.speech.audio import extra

_ABBREVIATIONS = {"mr": "mister", "mrs": "missus", "dr": "doctor", "jr": "junior", "capt": "captain"}
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.")
_NUMBER = re.compile(r"[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?|[0-9]+(\.[0-9]+|st\b|nd\b|rd\b|th\b)?")
_SIGNS = {"&": " and ", "%": " percent ", "+": " plus ", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
_MOST_DIGITS_IN_A_NUMBER = 15


def spelled(text: str, alphabet: str) -> tuple[str, int]:
    """The text in lower case and without punctuation, and how many letters had no place in the alphabet.

    Numbers and a few abbreviations and signs are written out in English, unless the alphabet has them.
    """
    text = unicodedata.normalize("NFC", text).lower()
    if set(text).issubset(alphabet):
        return " ".join(text.split()), 0
    text = _ABBREVIATION.sub(lambda found: _ABBREVIATIONS[found[1]] + " ", text)
    if "0" not in alphabet:
        text = _NUMBER.sub(lambda found: f" {_in_words(found[0])} ", text)
    text = "".join(one if one in alphabet else _SIGNS.get(one) or _without_accent(one) for one in text)
    lost = sum(one.isalnum() and one not in alphabet for one in text)
    kept = "".join(one if one in alphabet else "" if one.isalnum() else " " for one in text)
    return (" " if " " in alphabet else "").join(kept.split()), lost


def _without_accent(character: str) -> str:
    parts = unicodedata.normalize("NFKD", character.casefold())
    return "".join(part for part in parts if not unicodedata.combining(part))


def _in_words(number: str) -> str:
    digit_by_digit = len(number) > _MOST_DIGITS_IN_A_NUMBER or re.match("0[0-9]", number)
    return _english().number_to_words(number, andword="", group=1 if digit_by_digit else 0)


@cache
def _english() -> Any:
    return extra("inflect").engine()
