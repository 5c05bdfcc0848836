"""The exports of annotation tools, for classes, several labels and entities."""

import json

import pandas as pd
import pytest

from bertlab.data.columns import Columns
from bertlab.data.labels import Labels
from bertlab.data.texts import read_texts, survey
from bertlab.errors import UserError
from bertlab.tasks.sequence.label_sets import read_label_sets, survey_labels
from bertlab.tasks.tagging.reader import read_entities

NAMES = ["fog, thick", "rain"]


def studio_task(number, *results, **annotation):
    results = [{"from_name": name, "value": value} for name, value in results]
    return {
        "data": {"text": f"day {number}", "label": "old"},
        "annotations": [{"result": results, **annotation}],
    }


def studio_short(number, chosen):
    cell = {"label": chosen[0] if len(chosen) == 1 else {"choices": chosen}} if chosen else {}
    return {"text": f"day {number}", "annotator": 1, "annotation_id": number, **cell}


def prodigy(number, answer="accept", **fields):
    return {"text": f"day {number}", "_task_hash": number, "answer": answer, **fields}


EXPORTS = {
    "doccano": lambda n, chosen: {"id": n, "text": f"day {n}", "label": chosen, "Comments": []},
    "older doccano": lambda n, chosen: {"id": n, "data": f"day {n}", "label": chosen},
    "studio": lambda n, chosen: studio_task(n, *([("sky", {"choices": chosen})] if chosen else [])),
    "studio taxonomy": lambda n, chosen: studio_task(n, ("sky", {"taxonomy": [[one] for one in chosen]})),
    "studio short": studio_short,
    "prodigy": lambda n, chosen: prodigy(n, accept=chosen),
    "prodigy by number": lambda n, chosen: prodigy(
        n,
        accept=list(map(NAMES.index, chosen)),
        options=[{"id": i, "text": it} for i, it in enumerate(NAMES)],
    ),
    "spacy": lambda n, chosen: [f"day {n}", {"cats": {name: float(name in chosen) for name in NAMES}}],
}


def classes(reader):
    return [(one.id, one.label) for one in read_texts(reader, survey(reader).labels, pairs=False)]


def label_sets(reader):
    return [one.label for one in read_label_sets(reader, Labels(survey_labels(reader, False)), pairs=False)]


@pytest.mark.parametrize("tool", EXPORTS)
def test_every_export_gives_the_same_labels(reader, caplog, tool):
    def export(sets):
        return reader("a.json", json.dumps([EXPORTS[tool](*pair) for pair in enumerate(sets)]))

    sets = [NAMES, NAMES[:1], [], NAMES[1:]]
    assert label_sets(export(sets)) == sets
    assert classes(export([NAMES[1:], NAMES[:1]])) == [(0, NAMES[1]), (1, NAMES[0])]
    with pytest.raises(UserError, match=r"record 1: .* task=multilabel"):
        classes(export(sets))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_label_studios_csv_tells_no_label_from_no_annotation(reader):
    rows = [
        studio_short(1, NAMES) | {"label": json.dumps({"choices": NAMES})},
        studio_short(2, []),
        {"text": "new"},
    ]
    own = reader("a.csv", pd.DataFrame(rows).to_csv(index=False))
    assert (label_sets(own), own.notes) == ([NAMES, []], {"rejected_or_ignored_rows": 1})


@pytest.mark.parametrize(
    "rows",
    [
        [prodigy(0, label="a"), prodigy(1, "reject", label="a"), prodigy(2, "ignore"), prodigy(3, label="b")],
        [
            studio_task(0, ("sky", {"choices": ["a"]})),
            studio_task(1, ("sky", {"choices": ["a"]}), was_cancelled=True),
            {"data": {"text": "new"}, "annotations": []},
            studio_task(3, ("sky", {"choices": ["b"]})),
        ],
    ],
)
def test_what_nobody_accepted_is_left_out_of_training_and_unlabelled_in_a_test(reader, rows):
    train, test = (reader("a.json", json.dumps(rows), labelled=labelled) for labelled in (True, None))
    assert (classes(train), train.notes) == ([(0, "a"), (3, "b")], {"rejected_or_ignored_rows": 2})
    assert [one.label for one in read_texts(test, Labels("ab"), pairs=False)] == ["a", None, None, "b"]
    assert label_sets(train) == [["a"], ["b"]]


def test_prodigys_answer_can_be_the_label(reader):
    rows = [prodigy(n, answer, label="spam") for n, answer in enumerate(["accept", "ignore", "reject"])]
    own = reader("a.json", json.dumps(rows), columns=Columns(label="answer"))
    assert classes(own) == [(0, "accept"), (2, "reject")]


def test_one_of_several_questions_must_be_chosen(reader):
    rows = [studio_task(n, ("sky", {"choices": ["ab"[n]]}), ("stars", {"rating": n + 4})) for n in range(2)]
    with pytest.raises(UserError, match=r"'sky', 'stars'.*data\.label"):
        classes(reader("a.json", json.dumps(rows)))
    own = reader("a.json", json.dumps(rows), columns=Columns(label="stars"))
    assert [one.label for one in read_texts(own, None, pairs=False)] == [4, 5]


def test_an_accepted_text_without_spans_has_no_entity(reader):
    spans = [{"start": 0, "end": 3, "label": "TIME"}]
    rows = [*map(prodigy, range(200)), prodigy(200, "reject", spans=spans), prodigy(201, spans=spans)]
    own = reader("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [one.entities for one in read_entities(own, None, ())] == [[]] * 200 + [[("TIME", 0, 3)]]
    assert own.notes == {"rejected_or_ignored_rows": 1}


def test_fields_that_only_look_like_a_tools_change_nothing(reader):
    rows = [
        {"text": name, "label": name, "data": {"label": "other"}, "annotation_id": 1} for name in ("a;b", "a")
    ]
    assert label_sets(reader("a.json", json.dumps(rows))) == [["a", "b"], ["a"]]
