"""Every way to give a text several labels."""

import json

import pytest

from bertlab.data.columns import Columns
from bertlab.data.labels import Labels
from bertlab.errors import UserError
from bertlab.tasks.sequence.label_sets import read_label_sets, survey_labels

SETS = [["fog"], ["fog", "rain"], [], ["rain", "wind"], ["rain"], ["wind"]]
NAMES = ["fog", "rain", "wind"]


def table(cell, heading="labels"):
    return f"text\t{heading}\n" + "".join(f"day {n}\t{cell(names)}\n" for n, names in enumerate(SETS))


def flags(names, marks="01"):
    return [marks[name in names] for name in NAMES]


def sets(reader, names=None):
    labels = Labels(names or survey_labels(reader, pairs=False))
    return list(labels.names), [one.label for one in read_label_sets(reader, labels, pairs=False)]


FORMS = {
    **{f"joined by {mark!r}": table(mark.join) for mark in (",", ", ", ";", "|", " | ", " ", "#")},
    "json": table(json.dumps),
    "python": table(str),
    "tuples": table(lambda names: str(tuple(names))),
    "sets": table(lambda names: str(set(names))),
    "bare list": table(lambda names: f"[{', '.join(names)}]"),
    "columns": table(lambda names: "\t".join(flags(names)), "\t".join(NAMES)),
    "ticked": table(lambda names: "\t".join(["Oslo", *flags(names, ["", "x"])]), "\t".join(["town", *NAMES])),
    "shares": table(lambda names: "\t".join(flags(names, ["0,25", "0.5"])), "\t".join(NAMES)),
    "confidence": table(lambda names: "\t".join([*flags(names), "0.9"]), "\t".join([*NAMES, "sure"])),
    "numbered": table(lambda names: "\t".join([*names, "", ""][:2]), "label\tlabel2"),
    "lines": "\n".join(json.dumps({"text": "day", "tags": names[::-1]}) for names in SETS),
    "cats": "\n".join(
        json.dumps({"text": "a", "cats": {n: float(n in names) for n in NAMES}}) for names in SETS
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels(reader, form):
    assert sets(reader("a.tsv", FORMS[form])) == (NAMES, SETS)


@pytest.mark.parametrize("mark", [", ", " "])
def test_a_vector_has_a_place_for_each_label(reader, mark):
    content = table(lambda names: f"[{mark.join(flags(names))}]")
    assert sets(reader("a.tsv", content), NAMES)[1] == SETS
    assert sets(reader("a.tsv", content))[0] == ["0", "1", "2"]


def test_a_stray_cell_in_a_label_column_is_named(reader):
    with pytest.raises(UserError, match=r"line 2.*'fog' should be 0 or 1, but is '\?'"):
        sets(reader("a.tsv", FORMS["columns"].replace("day 0\t1", "day 0\t?")))


def test_numbers_between_commas_are_no_decimals(reader):
    content = "text\tlabels\na\t1,0\nb\t2\nc\t2,0\nd\t10,2\n"
    assert sets(reader("a.tsv", content)) == (
        ["0", "1", "2", "10"],
        [["0", "1"], ["2"], ["0", "2"], ["2", "10"]],
    )


def test_a_name_may_hold_a_weaker_mark(reader):
    content = "text\tlabels\na\tArts, crafts|Board games\nb\tBoard games\nc\tarts, crafts\n"
    assert sets(reader("a.tsv", content))[1] == [
        ["Arts, crafts", "Board games"],
        ["Board games"],
        ["Arts, crafts"],
    ]


def test_a_hash_joins_labels_and_may_also_be_part_of_one(reader):
    cells = ["C#", "#news", "Go", "C##Go", "#news#C#", "Go##news"]
    names, found = sets(reader("a.csv", "text,label\n" + "".join(f"a,{cell}\n" for cell in cells)))
    assert (names, found[3:]) == (["#news", "C#", "Go"], [["C#", "Go"], ["#news", "C#"], ["#news", "Go"]])


@pytest.mark.parametrize(("name", "marks"), [("seen", ["no", "yes"]), ("is_read", "01"), ("done", "11")])
def test_a_column_unlike_the_labels_is_not_taken_for_one(reader, name, marks):
    content = table(
        lambda names: "\t".join([*flags(names), marks[len(names) % 2]]), "\t".join([*NAMES, name])
    )
    with pytest.raises(UserError, match=rf"'wind', '{name}'.*data\.label=\["):
        sets(reader("a.tsv", content))


def test_how_shares_are_read_is_said(reader, caplog):
    sets(reader("a.tsv", FORMS["shares"]))
    assert "line 2: '0.5' under 'fog' is read as a share" in caplog.text


def test_a_label_that_may_be_two_is_pointed_out(reader, caplog):
    assert sets(reader("a.csv", "text,labels\na,war\nb,film\nc,war film\n"))[0] == ["film", "war", "war film"]
    assert "line 4: 'war film' is read as one label" in caplog.text and "task.labels" in caplog.text


def test_named_columns_are_the_only_labels(reader):
    chosen = Columns().named(label=["wind", "fog"])
    names, found = sets(reader("a.tsv", FORMS["columns"], columns=chosen))
    assert (names, found[:4]) == (["wind", "fog"], [["fog"], ["fog"], [], ["wind"]])


def test_a_test_file_with_an_empty_column_has_no_labels(reader):
    assert sets(reader("a.csv", "text,labels\na,\nb,\n", labelled=None), NAMES)[1] == [None, None]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text\tlabels\na\tfog|snow\n", "line 2: the label 'snow' was not seen"),
        ("text\tlabels\na\t[0, 1, 1, 0]\n", "line 2: its vector has 4 places"),
        ("text\tfog\train\twind\na\t1\t2\t0\n", "line 2: 'rain' should be 0 or 1"),
        ("text\tfog\train\na\t1\t0\n", "looked for 'wind'"),
        ('{"text": "a", "labels": []}\n{"text": "b"}', "line 2: it has no 'labels'"),
    ],
)
def test_faults_are_named(reader, content, message):
    with pytest.raises(UserError, match=message):
        sets(reader("a.tsv", content), NAMES)


def test_a_vector_needs_no_brackets(reader):
    assert sets(reader("a.tsv", table(lambda names: ",".join(flags(names)))), NAMES) == (NAMES, SETS)
