"""Entities as annotation tools export them: spans of characters, in each tool's own record."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bertlab.data.rows import BrokenRow, Row, as_integer, shown
from bertlab.data.tokenizer import continues_a_word
from bertlab.tasks.tagging.tags import Entity

_ASTRAL, _LINE_BREAK = re.compile("[\U00010000-\U0010ffff]"), re.compile("\n")


class _Span(NamedTuple):
    entity: Entity
    quote: str | None  # What the export says that it covers.


def read_spans(items: Sequence[Any], text: str, *, is_from_cell: bool = False) -> list[Entity]:
    """In order, and without the blanks that an annotator's mouse took along."""
    marked = list(map(_span, items))
    # Browsers count an emoji as two characters, and some tools export their counts. Windows' line break in a
    # CSV cell was two as well, before it was read.
    for wide in (_ASTRAL, *[_LINE_BREAK] * is_from_cell):
        if marked and wide.search(text):
            marked = min(marked, _recounted(marked, text, wide), key=lambda spans: _doubts(spans, text))
    entities = sorted({_checked(one, text) for one in marked}, key=lambda entity: (entity.start, entity))
    for first, second in pairwise(entities):
        if second.start < first.end:
            both = " and ".join(f"{shown(text[one.start : one.end])} ({one.type})" for one in (first, second))
            raise BrokenRow(f"the entities {both} overlap, and a word can have only one tag")
    return entities


def with_label_studio_data(row: Row) -> list[Row]:
    """Label Studio keeps a task's columns under `data`."""
    data = row.cells.get("data")
    return [Row({**row.cells, **data}, row.where) if isinstance(data, dict) else row]


def label_studio_spans(annotations: Sequence[Any]) -> list[Any] | None:
    """Of the annotation marked as the ground truth, or else the last. None if all were cancelled."""
    kept = [one for one in annotations if isinstance(one, dict) and not one.get("was_cancelled")]
    if not kept:
        return None
    chosen = next((one for one in kept if one.get("ground_truth")), kept[-1])
    return list(_spans_among(chosen.get("result")))


def _spans_among(results: Any) -> Iterator[Any]:
    """Choices, ratings and relations stand among the results too."""
    if not isinstance(results, list):
        raise BrokenRow(f"an annotation's result should be a list, but is {shown(results)}")
    for result in results:
        value = result.get("value") if isinstance(result, dict) else None
        if isinstance(value, dict) and "labels" in value:
            yield value


def _span(item: Any) -> _Span:
    quote = None
    if isinstance(item, dict):
        start, end, name = (
            next((item[key] for key in keys if key in item), None)
            for keys in (("start", "start_offset"), ("end", "end_offset"), ("label", "labels", "type"))
        )
        quote = item["text"] if isinstance(item.get("text"), str) else None
    else:
        start, end, name = item if isinstance(item, list | tuple) and len(item) == 3 else [None] * 3
    name = name[0] if isinstance(name, list) and len(name) == 1 else name
    start, end = as_integer(start), as_integer(end)
    if start is None or end is None or not isinstance(name, str | int) or not str(name).strip():
        raise BrokenRow(f"an entity should have a start, an end and one type, but is {shown(item)}")
    return _Span(Entity(str(name).strip(), start, end), quote)


def _recounted(marked: Sequence[_Span], text: str, wide: re.Pattern[str]) -> list[_Span]:
    units = list(accumulate((1 + bool(wide.match(character)) for character in text), initial=0))
    return [
        _Span(Entity(name, bisect_left(units, start), bisect_left(units, end)), quote)
        for (name, start, end), quote in marked
    ]


def _doubts(marked: Sequence[_Span], text: str) -> tuple[int, int]:
    """How many entities are surely misplaced, and how many edges lie where people rarely put them."""
    wrong = odd = 0
    for (_, start, end), quote in marked:
        covered = text[start:end]
        wrong += end > len(text) or not covered or (quote is not None and quote.strip() != covered.strip())
        pairs = (text[max(edge - 1, 0) : edge + 1] for edge in (start, end))
        odd += sum(len(pair) == 2 and all(map(continues_a_word, pair)) for pair in pairs)
        odd += covered != covered.strip()
    return wrong, odd


def _checked(marked: _Span, text: str) -> Entity:
    (name, start, end), quote = marked
    if not 0 <= start < end <= len(text):
        raise BrokenRow(f"the entity from {start} to {end} does not lie in the text's {len(text)} characters")
    covered = text[start:end]
    if not covered.strip() or (quote is not None and quote.strip() != covered.strip()):
        instead = "" if quote is None else f", not {shown(quote)}"
        raise BrokenRow(f"the entity from {start} to {end} covers {shown(covered)}{instead}")
    return Entity(name, end - len(covered.lstrip()), start + len(covered.rstrip()))
