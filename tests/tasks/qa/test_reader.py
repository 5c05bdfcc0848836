import json

import pytest

from bertlab.errors import UserError
from bertlab.tasks.qa.reader import Answer, read_passages, read_questions
from tests.hub_standin import parquet_bytes

CONTEXT = " Zoë 🙂 started the art club in  Oslo. The art sold well."
ART, OSLO = Answer("art", CONTEXT.index(" art") + 1), Answer("Oslo", CONTEXT.index("Oslo"))
EXPECTED = [("q1", "Which club?", CONTEXT, (ART, OSLO)), ("q2", "Who paid?", CONTEXT, ())]

QAS = [
    {
        "id": "q1",
        "question": "Which club?",
        "answers": [{"text": it.text, "answer_start": it.start} for it in (ART, OSLO)],
    },
    {
        "id": "q2",
        "question": "Who paid?",
        "answers": [],
        "is_impossible": True,
        "plausible_answers": [{"text": "Zoë"}],
    },
]
PARAGRAPH = {"context": CONTEXT, "qas": QAS}
HUB_ROWS = [
    {
        "id": id,
        "context": context,
        "question": question,
        "answers": {"text": [it.text for it in answers], "answer_start": [it.start for it in answers]},
    }
    for id, question, context, answers in EXPECTED
]
LAYOUTS = {
    "nested.json": json.dumps({"version": "v2.0", "data": [{"title": "Club", "paragraphs": [PARAGRAPH]}]}),
    "bare.json": json.dumps({"data": [{"paragraphs": [PARAGRAPH]}]}),
    "paragraphs.jsonl": json.dumps(PARAGRAPH),
    "flat.json": json.dumps({"data": HUB_ROWS}),
    "hub.parquet": parquet_bytes(HUB_ROWS),
    "hub-export.csv": (
        "id,context,question,answers\n"
        f"q1,{CONTEXT},Which club?,\"{{'text': array(['art', 'Oslo'], dtype=object), "
        f"'answer_start': array([{ART.start}, {OSLO.start}], dtype=int32)}}\"\n"
        f"q2,{CONTEXT},Who paid?,\"{{'text': array([], dtype=object), 'answer_start': array([])}}\"\n"
    ),
}


def one_answer(answer, start):
    return f"question,context,answer,answer_start\nWhich?,{CONTEXT},{answer},{start}\n"


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_reads_the_same(reader, name):
    questions = reader(name, LAYOUTS[name])
    examples = read_questions(questions, unanswerable=True)
    assert [(it.id, it.question, it.context, it.answers) for it in examples] == EXPECTED
    assert not questions.notes
    assert {text for _, text in read_passages(questions)} == {CONTEXT}


@pytest.mark.parametrize(
    ("stated", "start", "repaired"),
    [
        (f"{ART.start}.0", ART.start, 0),
        ("", ART.start, 0),
        (0, ART.start, 1),  # Not the nearer "art" in "started".
        (999, CONTEXT.rindex("art"), 1),
        (CONTEXT.rindex("art") - len(CONTEXT), ART.start, 1),
    ],
)
def test_a_wrong_start_moves_to_the_nearest_whole_word(reader, stated, start, repaired):
    questions = reader("a.csv", one_answer("art", stated))
    assert next(read_questions(questions, unanswerable=False)).answers == (Answer("art", start),)
    assert questions.notes["repaired_answers"] == repaired


def only_question(reader, context, answers):
    record = {"question": "?", "context": context, "answers": [{"text": a, "start": b} for a, b in answers]}
    questions = reader("a.jsonl", json.dumps(record))
    (example,) = read_questions(questions, unanswerable=False)
    return example, questions.notes


@pytest.mark.parametrize(
    "context", ["山，很高。他们明天去爬山看日出。", "山 은 높다. 우리는 내일 山에 간다."]
)
def test_where_words_have_no_spaces_a_wrong_start_moves_to_the_nearest_place(reader, context):
    example, _ = only_question(reader, context, [("山", context.rindex("山") + 1)])
    assert example.answers == (Answer("山", context.rindex("山")),)


@pytest.mark.parametrize("start", [4, None])
@pytest.mark.parametrize(
    ("written", "given"), [("5\u00a0kg", "5 kg"), ("5\r\n kg", "5 kg"), ("5 kg", "5  kg")]
)
def test_an_answer_with_other_white_space_becomes_the_contexts_own_text(reader, written, given, start):
    example, notes = only_question(reader, f"Add {written} of sand.", [(given, start)])
    assert (example.answers, notes) == ((Answer(written, 4),), {"repaired_answers": 1})


def test_one_answer_in_the_context_is_enough(reader):
    example, notes = only_question(reader, CONTEXT, [("Norway's capital", -1), ("Oslo", OSLO.start)])
    assert (example.answers, example.paraphrases) == ((OSLO,), ("Norway's capital",))
    assert notes == {"answers_not_in_their_context": 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", one_answer("Bergen", 3), "line 2: the answer 'Bergen' does not stand in the context"),
        ("a.json", LAYOUTS["bare.json"], "paragraph 1, question 2: the question has no answer"),
        ("a.json", json.dumps(HUB_ROWS[:1] * 2), "record 2: an earlier question has the same id"),
        ("a.json", '{"context": "x", "qas": 3}', "'qas' should be a list"),
    ],
)
def test_broken_questions(reader, name, content, message):
    with pytest.raises(UserError, match=message):
        list(read_questions(reader(name, content), unanswerable=False))


@pytest.mark.parametrize("labelled", [None, False])
def test_an_unlabelled_question_is_kept_even_without_a_context(reader, labelled):
    (example,) = read_questions(
        reader("a.csv", "question,context\nWho?,\n", labelled=labelled), unanswerable=True
    )
    assert (example.context, example.answers) == ("", None)


@pytest.mark.parametrize(
    ("name", "content", "passage_id"),
    [
        ("a.txt", "Owls hunt, at night.\n", None),
        ("a.jsonl", '{"question": "do owls hunt", "passage": "Owls hunt, at night.", "idx": 4}', 4),
        ("1.txt", '{"id": "high1.txt", "article": "Owls hunt, at night.", "questions": []}', "high1.txt"),
        ("a.json", '{"data": [{"paragraphs": [{"context": "Owls hunt, at night.", "qas": []}]}]}', None),
    ],
)
def test_passages(reader, name, content, passage_id):
    assert list(read_passages(reader(name, content))) == [(passage_id, "Owls hunt, at night.")]


def test_an_id_has_one_passage(reader):
    assert len(list(read_passages(reader("a.csv", "id,text\n7,red\n7,red\n")))) == 2
    with pytest.raises(UserError, match="line 3: an earlier row has the id 7"):
        list(read_passages(reader("a.csv", "id,text\n7,red\n7,blue\n")))
