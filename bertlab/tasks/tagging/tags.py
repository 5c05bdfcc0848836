"""Tags such as B-PER, in any of the usual schemes, and the entities that they spell."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

OUTSIDE = "O"

_UNNAMED = "entity"  # The type of a tag that is only a prefix.
_PREFIXED = re.compile(r"(?s)([BIESLUM])[-_](.+)")
_SUFFIXED = re.compile(r"(?s)(?:(.+)[-_])?([BIESLUM])")
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}  # Of BILOU and BMES.


class Tag(NamedTuple):
    prefix: str  # B, I, E, S or O.
    type: str


class Entity(NamedTuple):
    type: str
    start: int
    end: int  # One past its last word or character.


def is_prefixed(tag: str) -> bool:
    return _PREFIXED.fullmatch(tag) is not None


def is_tag(cell: str) -> bool:
    """Rather than a word, or several tags. A type may hold spaces."""
    first, *others = cell.split() or [""]
    if cell == OUTSIDE or not (is_prefixed(first) or _SUFFIXED.fullmatch(cell)):
        return cell == OUTSIDE
    return not others or not any(map(is_tag, others if is_prefixed(first) else [first]))


def prefixed(tags: Sequence[str]) -> list[str]:
    """With B as B-entity and PER-B as B-PER, if that is how all are written. L alone is rather a type."""
    inside = [tag for tag in tags if tag != OUTSIDE]
    found = {tag: match for tag in inside if (match := _SUFFIXED.fullmatch(tag))}
    if len(found) < len(set(inside)) or all(map(is_prefixed, inside)) or found.keys() <= set("ELM"):
        return list(tags)
    return [f"{found[tag][2]}-{found[tag][1] or _UNNAMED}" if tag in found else tag for tag in tags]


@lru_cache(maxsize=4096)
def parse_tag(tag: str) -> Tag:
    """A type without a prefix continues an entity, as in the IO scheme."""
    if found := _PREFIXED.fullmatch(tag):
        return Tag(_SYNONYMS.get(found[1], found[1]), found[2])
    return Tag(OUTSIDE, "") if tag == OUTSIDE else Tag("I", tag)


def entities_in(tags: Iterable[str]) -> Iterator[Entity]:
    """Over word numbers, by conlleval's rule: I- opens an entity where it cannot continue one.

    So one rule reads IOB1, IOB2 and BIOES, and any sequence of tags spells well-formed entities.
    """
    start, before = 0, parse_tag(OUTSIDE)
    for number, tag in enumerate(map(parse_tag, [*tags, OUTSIDE])):
        if not (before.prefix in "BI" and tag.prefix in "IE" and tag.type == before.type):
            if before.type:
                yield Entity(before.type, start, number)
            start = number
        before = tag


def iob2_tags(types: Iterable[str]) -> list[str]:
    return [OUTSIDE, *(f"{prefix}-{name}" for name in sorted(types) for prefix in "BI")]


class Scheme:
    """The tags of a model, in the order of its outputs."""

    def __init__(self, tags: Sequence[str]) -> None:
        self._numbers = {parse_tag(tag): number for number, tag in enumerate(prefixed(tags))}
        self.types = list(dict.fromkeys(tag.type for tag in self._numbers if tag.type))
        self.outside = self._numbers.get(parse_tag(OUTSIDE), 0)

    def spell(self, entity_type: str, words: int) -> list[int]:
        """The outputs for an entity of so many words, each with the best prefix that the model has."""
        wishes = ["SBIE"] if words == 1 else ["BISE", *["IBES"] * (words - 2), "EIBS"]
        tags = ([Tag(prefix, entity_type) for prefix in prefixes] for prefixes in wishes)
        return [next(self._numbers[tag] for tag in ranked if tag in self._numbers) for ranked in tags]
