"""Entities as spans of characters, checked against their text, however the offsets were counted."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from bertlab.data.formats.annotations import Span, span_in
from bertlab.data.rows import BrokenRow, shown
from bertlab.data.tokenizer import continues_a_word
from bertlab.tasks.tagging.tags import Entity

# What an export may have counted otherwise, and as how many characters.
_EMOJI = re.compile("[\U00010000-\U0010ffff]"), 2  # In browsers.
_ACCENTS = re.compile("[\u0300-\u036f]"), 0  # Before they were parted from their letters.
_LINE_BREAKS = re.compile("\n"), 2  # Those of Windows in a CSV cell, before it was read.


def read_spans(items: Sequence[Any], text: str, *, is_from_cell: bool = False) -> list[Entity]:
    """In order, and without the blanks that an annotator's mouse took along."""
    marked = [_with_exclusive_end(span_in(item), text) for item in items]
    for kind, width in (_EMOJI, _ACCENTS, *[_LINE_BREAKS] * is_from_cell):
        if marked and kind.search(text):
            marked = min(
                marked, _recounted(marked, text, kind, width), key=lambda spans: _doubts(spans, text)
            )
    entities = sorted({_checked(one, text) for one in marked}, key=lambda entity: (entity.start, entity))
    for first, second in pairwise(entities):
        if second.start < first.end:
            both = " and ".join(f"{shown(text[one.start : one.end])} ({one.type})" for one in (first, second))
            raise BrokenRow(f"the entities {both} overlap, and a word can have only one tag")
    return entities


def _with_exclusive_end(span: Span, text: str) -> Span:
    """Some data sets give an entity's last character as its end, which its quoted text shows."""
    quote, covered = (span.quote or "").strip(), text[span.start : span.end]
    is_inclusive = quote != covered.strip() and quote == text[span.start : span.end + 1]
    return span._replace(end=span.end + 1) if quote and is_inclusive else span


def _recounted(marked: Sequence[Span], text: str, kind: re.Pattern[str], width: int) -> list[Span]:
    units = list(accumulate((width if kind.match(character) else 1 for character in text), initial=0))

    def place(offset: int) -> int:
        return bisect_right(units, offset) - (offset <= units[-1])

    return [one._replace(start=place(one.start), end=place(one.end)) for one in marked]


def _doubts(marked: Sequence[Span], text: str) -> tuple[int, int]:
    """How many entities are surely misplaced, and how many edges lie where people rarely put them."""
    wrong = odd = 0
    for _, start, end, quote in marked:
        covered = text[start:end]
        wrong += end > len(text) or not covered or (quote is not None and quote.strip() != covered.strip())
        pairs = (text[max(edge - 1, 0) : edge + 1] for edge in (start, end))
        odd += sum(len(pair) == 2 and all(map(continues_a_word, pair)) for pair in pairs)
        odd += covered != covered.strip()
        wrong += any(_ACCENTS[0].match(text, edge) for edge in (start, end))
    return wrong, odd


def _checked(marked: Span, text: str) -> Entity:
    name, start, end, quote = marked
    if not 0 <= start < end <= len(text):
        raise BrokenRow(f"the entity from {start} to {end} does not lie in the text's {len(text)} characters")
    covered = text[start:end]
    if not covered.strip() or (quote is not None and quote.strip() != covered.strip()):
        instead = "" if quote is None else f", not {shown(quote)}"
        raise BrokenRow(f"the entity from {start} to {end} covers {shown(covered)}{instead}")
    return Entity(name, end - len(covered.lstrip()), start + len(covered.rstrip()))
