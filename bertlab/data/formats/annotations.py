"""What annotation tools export, as ordinary rows and cells: doccano, Label Studio, Prodigy and spaCy."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from bertlab.data.columns import Header, Table
from bertlab.data.rows import BrokenRow, Row, as_integer, parse_nested, shown, shown_all
from bertlab.errors import UserError

Annotation = Literal["labels", "spans"]  # What a family takes: a text's labels, or spans within it.

_PRODIGY_ANSWERS = ("accept", "reject", "ignore")
_PRODIGY_FIELDS = ("_task_hash", "_input_hash", "accept", "label", "spans")
_SPAN_FIELDS = (
    ("start", "start_offset", "startOffset", "start_idx", "begin"),
    ("end", "end_offset", "endOffset", "end_idx"),
    ("label", "labels", "type", "entity_type", "entity_group", "entity"),
)
_ROWS_THAT_TELL = 100


class Span(NamedTuple):
    type: str
    start: int
    end: int
    quote: str | None  # What the export says that it covers.


def as_plain_table(table: Table, wanted: Annotation | None, label: object) -> Table:
    """The table with a tool's nested fields as columns. `label` is the column that the user named.

    If nothing is `wanted`, only the texts are looked for, and every row stays as it is.
    """
    header, rows = table
    top = list(islice(rows, _ROWS_THAT_TELL))
    rows, first = chain(top, rows), next((row.cells for row in top if not row.problem), {})
    if _is_label_studio_task(first):
        rows = _label_studio_tasks(rows, wanted, label)
    elif wanted and "annotation_id" in header.names and "annotator" in header.names:
        # Label Studio's JSON-MIN and CSV.
        rows = (replace(row, is_rejected=row.value("annotation_id") is None) for row in rows)
    elif wanted and _is_prodigy(header, top):
        rows = (_prodigy_task(row, wanted, is_answer_the_label=label == "answer") for row in rows)
    elif set(first) - {"id"} == {"data", "label"}:  # doccano 1.4 to 1.6.
        rows = (replace(row, cells={"text": row.cells.get("data"), **row.cells}) for row in rows)
    else:
        return header, rows
    top = list(islice(rows, _ROWS_THAT_TELL))
    names = dict.fromkeys(chain(header.names, *(row.cells for row in top)))
    return replace(header, names=list(names)), chain(top, rows)


def is_annotated(row: Row) -> bool:
    """Label Studio's short forms leave out the field of an annotation that marks nothing."""
    return "annotator" in row.cells and row.value("annotation_id") is not None


def unwrapped_labels(cell: Any) -> Any:
    """The list in Label Studio's choices or taxonomy, or spaCy's scores by name; else the cell itself."""
    match cell:
        case {"choices": list(choices)}:
            return choices
        case {"taxonomy": list(paths)} | [{"taxonomy": list(paths)}]:
            return [" > ".join(map(str, path)) if isinstance(path, list) else path for path in paths]
        case {"cats": dict(scores)}:
            return scores
    return cell


def split_at_hashes(cell: str, is_label: Callable[[str], object]) -> list[str]:
    """doccano's CSV joins labels with #. One may also end a label, as in C#, or begin one, as in #news."""
    first, *rest = re.split(r"(?<=[^\s#,;|])(#+)(?=[^\s#,;|/.+)-])", cell)
    labels = [first]
    for marks, label in zip(rest[::2], rest[1::2], strict=True):
        spare = marks[1:]
        is_hashtag = is_label(f"#{label}") and not is_label(label)
        begins_next = bool(is_hashtag or (spare and labels[-1].startswith("#") and not is_label(label)))
        labels[-1] += spare[begins_next:]
        labels.append("#" * begins_next + label)
    return labels


def listed_spans(cell: Any) -> Any:
    """The list in spaCy's `entities`, or that of spans kept by type and text; else the cell itself."""
    if not isinstance(cell, dict) or "entities" in cell:
        return cell["entities"] if isinstance(cell, dict) else cell
    spans = []
    for name, found in cell.items():
        for quote, places in found.items() if isinstance(found, dict) else [(None, found or [])]:
            if not (isinstance(places, list) and all(isinstance(it, list) and len(it) == 2 for it in places)):
                return cell
            spans += [{"start": start, "end": end, "label": name, "text": quote} for start, end in places]
    return spans


def span_in(item: Any) -> Span:
    """From [start, end, type], or from a record with any tool's names for those."""
    quote = None
    if isinstance(item, dict):
        keys = [next((key for key in keys if key in item), None) for keys in _SPAN_FIELDS]
        start, end, name = map(item.get, keys)
        quotes = (item.get(key) for key in ("text", "entity") if key not in keys)
        quote = next((text for text in quotes if isinstance(text, str)), None)
    else:
        start, end, name = item if isinstance(item, list | tuple) and len(item) == 3 else [None] * 3
    name = name[0] if isinstance(name, list) and len(name) == 1 else name
    start, end = as_integer(start), as_integer(end)
    if start is None or end is None or not isinstance(name, str | int) or not str(name).strip():
        raise BrokenRow(f"an entity should have a start, an end and one type, but is {shown(item)}")
    return Span(str(name).strip(), start, end, quote)


def from_spacy_pair(record: Any) -> Any:
    """A record with named fields from [text, {"cats": ...}] or [text, {"entities": ...}]."""
    match record:
        case [str(text), dict(fields)] if fields.keys() & {"cats", "entities"}:
            return {"text": text, **fields}
    return record


def _is_label_studio_task(cells: Mapping[str, Any]) -> bool:
    is_exported = any(key in cells for key in ("annotations", "completions", "predictions"))
    return isinstance(cells.get("data"), dict) and (is_exported or cells.keys() <= {"id", "data", "meta"})


def _is_prodigy(header: Header, top: list[Row]) -> bool:
    answers = [row.cells.get("answer") for row in top if not row.problem]
    has_fields = any(name in header.names for name in _PRODIGY_FIELDS)
    return has_fields and 2 * sum(answer in _PRODIGY_ANSWERS for answer in answers) > len(answers)


def _prodigy_task(row: Row, wanted: Annotation, *, is_answer_the_label: bool) -> Row:
    """Only what was accepted is right. A choice is under `accept`, and a text without spans lacks the key."""
    answer, cells = row.cells.get("answer"), dict(row.cells)
    if wanted == "spans" and answer == "accept":
        spans = parse_nested(row.value("spans"))
        # Where the answers about one text were merged, each span has its own.
        refused = [it for it in _records(spans) if it.get("answer") in ("reject", "ignore")]
        cells["spans"] = [it for it in spans if it not in refused] if refused else row.value("spans") or []
    elif "accept" in cells:
        chosen, options = parse_nested(row.value("accept")), parse_nested(row.value("options"))
        names = {it.get("id"): it.get("text") for it in _records(options)}
        if isinstance(chosen, list):
            chosen = [names.get(one, one) if isinstance(one, int) else one for one in chosen]
        cells["label"] = chosen
    is_rejected = answer == "ignore" or (answer == "reject" and not is_answer_the_label)
    return replace(row, cells=cells, is_rejected=is_rejected)


def _label_studio_tasks(tasks: Iterator[Row], wanted: Annotation | None, label: object) -> Iterator[Row]:
    """The full JSON: a task's columns are under `data`, and each control gives one more."""
    rows = [(task, _results(task, wanted) if wanted else None) for task in tasks]
    controls = list(dict.fromkeys(name for _, results in rows for name in results or ()))
    if len(controls) > 1 and wanted == "labels" and not label:
        raise UserError(
            f"{rows[0][0].where}: the annotations answer {len(controls)} questions, {shown_all(controls)}. "
            "Choose one with data.label=NAME."
        )
    for task, results in rows:
        data = task.cells.get("data")
        cells = {**task.cells, **(data if isinstance(data, dict) else {})}
        is_export = bool(wanted) and not task.cells.keys().isdisjoint(("annotations", "completions"))
        if is_export:
            found = {name: (results or {}).get(name, []) for name in controls}
            if not label:  # What was imported with the text may be a label too, and the annotation is newer.
                found["label" if wanted == "labels" else "entities"] = list(chain(*found.values()))
            cells |= found
        yield replace(task, cells=cells, is_rejected=is_export and results is None)


def _results(task: Row, wanted: Annotation) -> dict[str, list[Any]] | None:
    """By control, of the annotation that is the ground truth, or else the last. None if none was given."""
    annotations = _records(task.cells.get("annotations", task.cells.get("completions")))
    if not (kept := [one for one in annotations if not one.get("was_cancelled")]):
        return None
    results: dict[str, list[Any]] = {}
    for result in _records(next((one for one in kept if one.get("ground_truth")), kept[-1]).get("result")):
        match wanted, value := result.get("value"):
            case "spans", {"labels": _}:
                found = [value]
            case "labels", {"start": _}:  # An answer about one span.
                continue
            case "labels", {"choices": list()} | {"taxonomy": list()}:
                found = unwrapped_labels(value)
            case "labels", {"rating": number} | {"number": number}:
                found = [number]
            case _:
                continue
        results.setdefault(str(result.get("from_name", "label")), []).extend(found)
    return results


def _records(cell: Any) -> list[Mapping[str, Any]]:
    return [one for one in cell if isinstance(one, dict)] if isinstance(cell, list) else []
