"""Ordinary files that hold more than the task needs. What cannot be the text or the label is no rival."""

import json

import pandas as pd
import pytest

from bertlab.data.labels import Labels
from bertlab.data.texts import read_texts, survey
from bertlab.errors import UserError
from bertlab.tasks.ranking.reader import read_rankings
from bertlab.tasks.sequence.label_sets import read_label_sets, survey_labels
from bertlab.tasks.tagging.reader import read_entities

TEXTS = ["thick fog today", "rain all night", "fog and rain"]
FLAGS = {"fog": [1, 0, 1], "rain": [0, 1, 1]}
SETS = [["fog"], ["rain"], ["fog", "rain"]]


def table(**columns):
    return pd.DataFrame(columns).to_csv(index=False)


def label_sets(reader):
    return [one.label for one in read_label_sets(reader, Labels(survey_labels(reader, False)), pairs=False)]


def entities(reader):
    return [one.text[it.start : it.end] for one in read_entities(reader, None, ()) for it in one.entities]


@pytest.mark.parametrize(
    "spare",
    [{"score": [0.0, 0.25, 0.9]}, {"answer": [f"We expect {it}." for it in TEXTS]}, {"query": "NO_QUERY"}],
)
def test_a_column_of_another_kind_is_passed_over(reader, caplog, spare):
    file = reader("a.csv", table(**spare, tweet=TEXTS, target=[0, 1, 0]))
    examples = list(read_texts(file, survey(file).labels, pairs=False))
    assert [one.text for one in examples] == TEXTS and [one.label for one in examples] == ["0", "1", "0"]
    assert not caplog.records


def test_words_are_no_rival_of_a_score(reader):
    file = reader("a.csv", table(text=TEXTS, target=[0.5, 0, 1], rating="approved"))
    assert [one.label for one in read_texts(file, None, pairs=False)] == [0.5, 0, 1]


def test_its_kind_never_makes_a_rival_the_choice(reader):
    with pytest.raises(UserError, match="could be the text: 'review', 'content'"):
        survey(reader("a.csv", table(review=["good", "bad", "fine"], content=TEXTS, label=[0, 1, 0])))


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({**FLAGS, "model_score": [0.0, 0.7, 0.3]}, SETS),
        ({"tags": ["fog", "rain", "fog|rain"], "category": "sky"}, SETS),
        ({"tags": ["fog", "rain", "fog|rain"], "seen": [0, 1, 0], "paid": [1, 1, 0]}, SETS),
        ({"tags": ["#fog", "#rain", "#fog,#rain"]}, [["#fog"], ["#rain"], ["#fog", "#rain"]]),
        ({"target": [0, 0.2, 0.8], "fog": [0.6, 0, 1]}, [["fog"], [], ["target", "fog"]]),
    ],
)
def test_several_labels_beside_other_columns(reader, columns, expected):
    assert label_sets(reader("a.csv", table(text=TEXTS, **columns))) == expected


def test_a_category_does_not_beat_a_column_for_each_label(reader):
    with pytest.raises(UserError, match="in 'category', or in the yes-or-no columns 'fog', 'rain'"):
        label_sets(reader("a.csv", table(text=TEXTS, category=["sea", "land", "sea"], **FLAGS)))


@pytest.mark.parametrize("spare", [{"rank": [1, 2, 3]}, {"year": 2020}, {"user_id": [1, 1, 2]}])
def test_only_grades_rival_a_score_of_whole_grades(reader, spare):
    file = reader("a.csv", table(query="fog", passage=TEXTS, score=[1, 0, 2], **spare))
    assert [one.grade for one in next(read_rankings(file, 3)).candidates] == [1, 0, 2]
    with pytest.raises(UserError, match="could be the label"):
        next(read_rankings(reader("b.csv", table(query="fog", passage=TEXTS, score=[7.5, 0, 2], **spare)), 3))


def test_a_span_that_prodigy_rejects_is_no_entity(reader):
    spans = [
        {"start": 0, "end": 3, "label": "SKY", "answer": "accept"},
        {"start": 4, "end": 7, "label": "SKY", "answer": "reject"},
    ]
    file = reader("a.jsonl", json.dumps({"text": TEXTS[2], "spans": spans, "answer": "accept"}))
    assert entities(file) == ["fog"]


def test_one_stray_tag_does_not_make_the_nested_entities_the_outer_ones(reader):
    lines = "1\tUni\tB-ORG\tO\n2\tKiel\tI-ORG\tB-LOC\n3\tist\tO\tO\n4\tda\tO\t{}\n\n"
    assert entities(reader("a.tsv", lines.format("O") * 2 + lines.format("B-LOC"))) == ["Uni Kiel"] * 3


def test_the_last_column_of_conll_u_is_no_tag(reader):
    lines = (
        "1\tFog\tfog\tNOUN\tNN\t_\t2\tnsubj\t_\t_\n2\tlifts\tlift\tVERB\tVBZ\t_\t0\troot\t_\tSpaceAfter=No\n"
    )
    with pytest.raises(UserError, match="no column for the tags"):
        entities(reader("a.conll", lines))
