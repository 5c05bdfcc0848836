import json
import random

import numpy as np
import pytest
from torchmetrics.functional.text import squad

from bertlab.data.tokenizer import Budgets, InputEncoder
from bertlab.tasks import Span
from bertlab.tasks.qa import metrics as squad_scoring
from bertlab.tasks.qa.reader import Answer, SpanExample
from bertlab.tasks.windows import owning_window, window_starts
from tests import tiny
from tests.running import run

PIECES = [*tiny.WORDS, "café", "cafe\u0301", "naïve", "😀", "北京", "中文", "(1999)", "U.S.", "x-ray"]


@pytest.mark.parametrize("seed", range(30))
def test_windows_cover_every_token_and_each_has_its_most_central_window(seed):
    rng = random.Random(seed)
    length, width, stride = rng.randint(0, 90), rng.randint(1, 30), rng.randint(1, 40)
    starts = window_starts(length, width, stride)
    windows = [range(start, min(start + width, length)) for start in starts]
    assert {token for window in windows for token in window} == set(range(length))
    assert [window.stop == length for window in windows] == [False] * (len(windows) - 1) + [True]
    for token, owner in enumerate(owning_window(length, width, starts)):
        context = [
            min(token - w.start, w.stop - 1 - token) + 0.01 * len(w) if token in w else -1 for w in windows
        ]
        assert owner == context.index(max(context))


def oracle_logits(row):
    """Sure of the row's target, and so of "no answer" where the window lacks it."""
    logits = np.zeros((len(row["input_ids"]), 2), dtype=np.float32)
    logits[row["target"], [0, 1]] = 10
    return logits


@pytest.mark.slow
@pytest.mark.parametrize("budgets", [None, Budgets(8, 28)])
@pytest.mark.parametrize("make_tokenizer", [tiny.wordpiece, tiny.byte_level])
def test_the_gold_tokens_decode_to_the_exact_gold_text(make_tokenizer, budgets):
    task, encoder = (
        Span(name="qa", doc_stride=4, unanswerable=True),
        InputEncoder(make_tokenizer(), 40, budgets),
    )
    rng = random.Random(0)
    for number in range(150):
        words = [rng.choice(PIECES) + rng.choice([" ", " ", "  ", "\n"]) for _ in range(rng.randint(1, 40))]
        chosen = rng.randrange(len(words))
        answer = Answer(words[chosen].strip(), len("".join(words[:chosen])))
        example = SpanExample(number, "what", "".join(words), (answer,), "")
        (encoded,) = task.encode([example], encoder)
        prediction = task.decode(encoded, list(map(oracle_logits, encoded.rows)))
        assert (prediction["prediction"], prediction["start"]) == (answer.text, answer.start)
        assert all(len(row["input_ids"]) <= 40 for row in encoded.rows)

        (blind,) = task.encode([SpanExample(number, "what", example.context, None, "")], encoder)
        assert [row["input_ids"] for row in blind.rows] == [row["input_ids"] for row in encoded.rows]
        noise = [np.random.default_rng(number).normal(size=(len(row["input_ids"]), 2)) for row in blind.rows]
        guess = task.but(unanswerable=False).decode(blind, noise)
        assert guess["prediction"]
        assert example.context[guess["start"] :].startswith(guess["prediction"])


def test_the_null_score_is_the_lowest_over_windows_and_the_threshold_decides():
    task = Span(name="qa", doc_stride=4, unanswerable=True, max_answer_length=2)
    (encoded,) = task.encode(
        [task.example_from(("what", "red green blue cat dog bird"), 0)], InputEncoder(tiny.wordpiece(), 8)
    )
    first, second = (np.zeros((len(row["input_ids"]), 2)) for row in encoded.rows)
    first[0], second[0] = 9, 4  # Null scores of 18 and 8.
    first[3, 0], first[4, 1], first[6, 1] = 3, 3, 4  # "red green" scores 6. The better end is too far.
    prediction = task.decode(encoded, [first, second])
    assert (prediction["prediction"], prediction["null_odds"]) == ("", 2)
    assert task.but(null_threshold=2).decode(encoded, [first, second])["prediction"] == "red green"


def random_answers(count):
    rng = random.Random(1)
    words = ["the", "a", "An", "Cat", "cat,", "dog's", "é", "—", "1,000", "..."]
    return [" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(count)]


def test_scores_equal_torchmetrics_on_answerable_questions():
    texts = [f"{text} x" if number % 4 else text for number, text in enumerate(random_answers(400))]
    cases = [(texts[n], texts[n + 1 : n + 3]) for n in range(0, 400, 4)] + [("a Cat x", ["cat x."])]
    ours = squad_scoring.summarise([squad_scoring.grade_answer(span, gold, None, 0) for span, gold in cases])
    theirs = squad(
        [{"id": str(n), "prediction_text": span} for n, (span, _) in enumerate(cases)],
        [{"id": str(n), "answers": {"text": gold}} for n, (_, gold) in enumerate(cases)],
    )
    assert ours == pytest.approx({name: float(value) / 100 for name, value in theirs.items()}, abs=1e-6)


def test_unanswerable_questions_and_the_best_threshold_against_trying_every_one():
    rng, texts = random.Random(2), random_answers(120)
    cases = [
        (f"{texts[n]} x", [f"{texts[n + 1]} x"] * (n % 5 > 1), rng.gauss(n % 5 < 2, 1))
        for n in range(0, 120, 2)
    ]

    def reference(threshold, part=cases):
        """torchmetrics follows 2.0 in giving full marks where both sides are empty."""
        scores = squad(
            [
                {"id": str(n), "prediction_text": "" if odds > threshold else span}
                for n, (span, _, odds) in enumerate(part)
            ],
            [{"id": str(n), "answers": {"text": gold or [""]}} for n, (_, gold, _) in enumerate(part)],
        )
        return {name: float(value) / 100 for name, value in scores.items()}

    ours = squad_scoring.summarise([squad_scoring.grade_answer(*case, threshold=0.3) for case in cases])
    parts = {
        "": cases,
        "has_answer_": [c for c in cases if c[1]],
        "no_answer_": [c for c in cases if not c[1]],
    }
    for name in ("exact_match", "f1"):
        for prefix, part in parts.items():
            assert ours[prefix + name] == pytest.approx(reference(0.3, part)[name], abs=1e-6)
        best = max(reference(threshold)[name] for threshold in [-99, *(odds for _, _, odds in cases)])
        assert ours[f"best_{name}"] == pytest.approx(best, abs=1e-6)
        assert reference(ours[f"best_{name}_threshold"])[name] == pytest.approx(best, abs=1e-6)


def test_every_question_is_in_the_official_files_even_with_an_empty_context(own_task, tmp_path):
    rows = tiny.examples("qa", 4)
    rows.append(
        {"id": "empty", "question": "what", "context": "", "answers": {"text": [], "answer_start": []}}
    )
    file = tiny.write_lines(tmp_path / "v2.jsonl", rows)
    folder = run("train", "run", *own_task("qa"), "task=squad_v2", f"data.train={file}", f"data.dev={file}")
    official = {
        name: json.loads((folder.predictions / f"{name}.json").read_text())
        for name in ("predictions", "nbest_predictions", "null_odds")
    }
    assert all(list(content) == [row["id"] for row in rows] for content in official.values())
    assert official["predictions"]["empty"] == ""
    assert sum(one["probability"] for one in official["nbest_predictions"]["q0"]) == pytest.approx(1)
    assert {"has_answer_f1", "no_answer_f1", "best_f1_threshold"} <= folder.read_results()["metrics"][
        "dev"
    ].keys()


@pytest.mark.parametrize(
    ("span", "gold", "context", "exact_match", "f1"),
    [
        ("图书", "市图书馆", None, 0, 2 * 2 / (2 + 4)),
        ("「東京タワー」", "東京タワー。", None, 1, 1),
        ("1990", "1990年", "他在1990年搬到这里。", 0, 2 * 1 / (1 + 2)),
        ("长", "长城", "The wall that runs along the north is called 长城 by those who live there.", 0, 0),
    ],
)
def test_scripts_without_spaces_are_scored_by_character(span, gold, context, exact_match, f1):
    scores = squad_scoring.grade_answer(span, [gold], None, 0, context).scores
    assert scores == {"exact_match": exact_match, "f1": pytest.approx(f1)}


def test_every_reference_is_scored_and_answers_beyond_the_length_limit_are_counted(own_task, tmp_path):
    words = tiny.WORDS[:6]
    references = [["elsewhere", words[0]], [" ".join(words[:2])], [" ".join(words[:3])]]
    rows = [{"question": "what", "context": " ".join(words), "answers": it} for it in references]
    dev = tiny.write_lines(tmp_path / "dev.jsonl", rows)
    folder = run("train", "run", *own_task("qa"), f"data.dev={dev}", "task.max_answer_length=2")
    assert tiny.read_lines(folder.predictions_file("dev"))[0]["answers"] == [words[0], "elsewhere"]
    assert "1 of 3 dev answers exceed task.max_answer_length=2" in folder.read_results()["warnings"][0]
