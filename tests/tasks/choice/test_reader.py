import json
from dataclasses import replace

import pytest

from bertlab.data.reader import SplitReader
from bertlab.data.sources import Benchmark, find_split
from bertlab.errors import UserError
from bertlab.tasks.choice.reader import read_choices

OPTIONS = ["red", "green", "blue"]
RACE = Benchmark(
    "race", ["RACE"], {"dev": ["dev"]}, "ehovy/race", {"dev": ["high/validation", "middle/validation"]}
)


def in_columns(names, answers, options="red,green,blue"):
    return f"question,{names},answer\n" + "".join(f"Which?,{options},{answer}\n" for answer in answers)


def in_a_list(options, answers):
    return json.dumps([{"question": "Which?", "choices": options, "label": answer} for answer in answers])


def test_race_reads_the_same_from_its_folders_and_from_the_hub(save, hub, tmp_path, monkeypatch):
    rows = {}
    for group in ("middle", "high"):
        for number, answers in ((2, "BD"), (7, ""), (10, "A")):
            passage = {"id": f"{group}{number}.txt", "article": f"Story {number}.", "answers": list(answers)}
            passage |= {
                "questions": ["It is _ ."] * len(answers),
                "options": [[*OPTIONS, "grey"]] * len(answers),
            }
            save(f"local/race/dev/{group}/{number}.txt", json.dumps(passage))
            rows.setdefault(f"{group}/validation", []).extend(
                {"example_id": passage["id"], "article": passage["article"], "answer": answer}
                | {"question": "It is _ .", "options": [*OPTIONS, "grey"]}
                for answer in answers
            )
    hub.add_dataset("ehovy/race", rows)
    monkeypatch.setenv("BERTLAB_DATA", str(tmp_path / "nothing"))

    local, remote = (
        [replace(it, where="") for it in read_choices(SplitReader(find_split(RACE, "dev", directory)))]
        for directory in (str(tmp_path / "local"), None)
    )
    assert local == remote
    assert [(it.id, it.group, it.label) for it in local[1:4]] == [
        ("high2.txt-1", "high", 3),
        ("high10.txt-0", "high", 0),
        ("middle2.txt-0", "middle", 1),
    ]
    assert (local[0].context, local[0].option_names) == ("Story 2.", ("A", "B", "C", "D"))


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (in_columns("A,B,C", ["a", "(C)"]), "ABC"),
        (in_columns("Option A,Option B,Option C", ["Red", "blue"]), OPTIONS),
        (in_columns("ending0,ending1,ending2", [0, 2.0]), "012"),
        (in_columns("choice1,choice2,choice3", [0, 2]), "012"),
        (in_columns("choice1,choice2,choice3,choice4", [1, 3], "red,green,blue,"), "123"),
        (in_columns("options", "AC", "['red' 'green' 'blue']"), "ABC"),
        (in_a_list(OPTIONS, [1, 3]), "123"),
        (in_a_list({"text": OPTIONS, "label": ["A", "B", "C"]}, "AC"), "ABC"),
    ],
)
def test_own_layouts(reader, content, names):
    examples = list(read_choices(reader("own.txt", content)))
    assert [example.label for example in examples] == [0, 2]
    assert {(it.context, it.options, it.option_names) for it in examples} == {
        ("", tuple(OPTIONS), tuple(names))
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (in_columns("A,B,C", [1, 2]), "line 2: .*both numbers from 0 and numbers from 1"),
        (in_columns("A,B,C", [1, 3], "3,1,2"), "both numbers from 1 and the options' texts"),
        (in_columns("A,B,C", "ABE"), "line 4: the answer 'E' names none of the 3 options"),
        (in_columns("A,B,C", [0, 0, 3]), "line 4: .*read as numbers from 0"),
        (in_columns("x,y,z", "A"), "has no options"),
        (in_a_list(["red"], "A"), "needs 2 to 26 options"),
        (in_a_list("red or blue", "A"), "should be a list"),
        ('{"article": "x", "questions": ["q"], "options": [], "answers": ["A"]}', "lists of one length"),
    ],
)
def test_unclear_answers_and_options_are_refused(reader, content, message):
    with pytest.raises(UserError, match=message):
        list(read_choices(reader("own.txt", content)))


def test_a_test_split_may_hide_its_answers(reader):
    examples = read_choices(reader("own.csv", in_columns("A,B,C", [-1, ""]), labelled=None))
    assert [example.label for example in examples] == [None, None]


def test_options_nested_in_the_question_keep_their_own_marks(reader):
    def record(marks, answer):
        options = [{"label": mark, "text": text} for mark, text in zip(marks, ["oak", "ash"], strict=True)]
        return {"question": {"stem": "Which has acorns?", "choices": options}, "answerKey": answer}

    content = json.dumps([record("AB", "A"), record("12", "1"), record("BA", "B")])
    examples = read_choices(reader("a.json", content))
    assert [(it.question, it.options, it.label, "".join(it.option_names)) for it in examples] == [
        ("Which has acorns?", ("oak", "ash"), 0, marks) for marks in ("AB", "12", "BA")
    ]
