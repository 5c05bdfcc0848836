import json
import shutil
from pathlib import Path

import pytest
from sklearn.metrics import confusion_matrix, f1_score

from bertlab.cli import main
from bertlab.tasks import Classification
from tests import tiny
from tests.data.workbook_files import xlsx_bytes
from tests.running import assert_same_weights, refusal, run

REVIEWS = [
    {"Review": f"{row['text']} {row['text_pair']}", "Mood": row["label"]}
    for row in tiny.examples("classify", 60)
]


@pytest.fixture
def table(tmp_path):
    return tiny.write_table(tmp_path / "my reviews (é) [v=2].csv", REVIEWS)


@pytest.fixture
def classify(table, tiny_bert):
    columns = ["data.text=review", "data.label=mood", "data.max_length=16"]
    return ["task=classify", f"data.train={table.name}", *columns, f"model.pretrained={tiny_bert}", "lr=3e-3"]


def test_a_lone_file_gets_a_stratified_dev_split_and_a_full_report(classify, table, capsys):
    folder = run("train", "run", *classify, "data.dev_share=0.25")
    results, lines = folder.read_results(), tiny.read_lines(folder.predictions_file("dev"))
    pair = [line["label"] for line in lines], [line["prediction"] for line in lines]
    assert "held out of train" in capsys.readouterr().err
    assert results["examples"] == {"train": 45, "dev": 15}
    assert results["objective"] == pytest.approx(f1_score(*pair, average="macro"))
    classes = results["classes"]["dev"].values()
    assert [scores["examples"] for scores in classes] == [5, 5, 5]
    assert [scores["f1"] for scores in classes] == pytest.approx(f1_score(*pair, average=None))
    assert [scores["predicted_as"] for scores in classes] == confusion_matrix(*pair).tolist()
    assert (folder.predictions / "dev_confusion.png").read_bytes().startswith(b"\x89PNG")
    too_long = [len(REVIEWS[line["id"]]["Review"].split()) > 14 for line in lines]
    assert results["inputs"]["dev"]["truncated_share"] == pytest.approx(sum(too_long) / 15)
    assert run("eval", "again", "checkpoint=run").read_results()["metrics"]["dev"] == pytest.approx(
        results["metrics"]["dev"]
    )


def test_a_holdout_selects_and_is_apart_from_dev_and_from_the_subsample(classify):
    folder = run("train", "run", *classify, "data.holdout=0.2", "data.train_size=0.5")
    results = folder.read_results()
    assert results["examples"] == {"train": 22, "holdout": 11, "dev": 6}
    assert results["objective"] == results["metrics"]["holdout"]["macro_f1"]
    ids = [
        {line["id"] for line in tiny.read_lines(folder.predictions_file(name))} for name in ("dev", "holdout")
    ]
    assert not ids[0] & ids[1]


@pytest.mark.slow
def test_a_spreadsheets_export_trains_the_same_weights(classify, table):
    untidy = "Reviews, March\r\n\r\n" + table.read_text().replace(",", ";").replace("\n", "\r\n;\r\n")
    Path("untidy.csv").write_text(untidy, encoding="utf-16", newline="")
    assert_same_weights(
        run("train", "untidy", *classify, "data.train=untidy.csv"), run("train", "clean", *classify)
    )


@pytest.mark.slow
def test_every_command_reads_the_named_sheet_under_the_given_names(tiny_bert):
    rows = [(row["label"], row["text"], row["text_pair"]) for row in tiny.examples("classify", 9)]
    Path("book.xlsx").write_bytes(xlsx_bytes({"Old": rows[:2], "New": rows}))
    layout = ["data.sheet=New", "data.columns=[label,question,passage]"]
    data = ["task=classify", "data.train=book.xlsx", "data.dev=book.xlsx", "data.max_length=40", *layout]
    model = [f"model.pretrained={tiny_bert}", "distill=labels_only", "distill.sep_layers=1", "max_steps=1"]
    assert run("train", "run", *data, *model).read_results()["examples"] == {"train": 9, "dev": 9}
    assert run("eval", "old", "checkpoint=run", "data.sheet=Old").read_results()["examples"] == {"dev": 2}
    for command, checkpoint in {"predict": "run", "index": "run", "embed": tiny_bert}.items():
        assert main([command, f"checkpoint={checkpoint}", "input=book.xlsx", f"out={command}", *layout]) == 0
    assert len(tiny.read_lines(Path("predict/predictions.jsonl"))) == 9
    assert len(tiny.read_lines(Path("embed/rows.jsonl"))) == 9


def test_a_broken_row_is_named_or_counted_but_a_test_row_is_never_skipped(classify, table, capsys):
    table.write_text(table.read_text() + "one,cell,too many\n")
    assert f"{table.name}, line 62" in refusal(capsys, "train", *classify)
    results = run("train", "run", *classify, "data.skip_broken=true").read_results()
    assert results["inputs"]["train"]["skipped_rows"] == 1
    assert "line 62" in refusal(capsys, "eval", "checkpoint=run", "split=test", f"data.test={table}")


@pytest.mark.slow
def test_features_are_cached_by_content_tokenizer_and_settings(classify, table, monkeypatch, tmp_path):
    monkeypatch.setenv("BERTLAB_CACHE", str(tmp_path / "cache"))
    calls, encode = [], Classification.encode
    monkeypatch.setattr(Classification, "encode", lambda *arguments: calls.append(1) or encode(*arguments))

    def tokenizes(*overrides):
        calls.clear()
        run("train", "run", *classify, "max_steps=1", "overwrite=true", "task.metrics=[accuracy]", *overrides)
        return bool(calls)

    assert tokenizes()
    assert not tokenizes(f"data.train={shutil.copy(table, 'copy.csv')}", "lr=0.1")
    assert tokenizes("data.max_length=20")
    assert tokenizes(f"model.pretrained={tiny.save_model(tmp_path / 'other', 'roberta')}")
    table.write_text(table.read_text().replace("cat", "dog"))
    assert tokenizes()


def test_race_is_scored_overall_and_by_level(tmp_path, tiny_bert):
    for split in ("train", "dev"):
        for number, row in enumerate(tiny.examples("choice", 9)):
            level = "middle" if number < 3 else "high"
            file = tmp_path / "RACE" / split / level / f"{number}.txt"
            file.parent.mkdir(parents=True, exist_ok=True)
            record = {
                "questions": [row["question"]],
                "options": [tiny.WORDS[:4]],
                "answers": ["ABCD"[number % 4]],
            }
            file.write_text(json.dumps({"id": f"{level}{number}.txt", "article": row["article"], **record}))
    folder = run("train", "run", "task=race", f"data.dir={tmp_path}", f"model.pretrained={tiny_bert}")
    scores, lines = folder.read_results()["metrics"]["dev"], tiny.read_lines(folder.predictions_file("dev"))
    for name, prefix, count in [
        ("accuracy", "", 9),
        ("accuracy_middle", "middle", 3),
        ("accuracy_high", "high", 6),
    ]:
        assert (
            scores[name]
            == sum(one["prediction"] == one["label"] for one in lines if one["id"].startswith(prefix)) / count
        )


@pytest.mark.slow
def test_a_limit_moves_no_example_into_dev(classify):
    held_out = [
        line["id"] for line in tiny.read_lines(run("train", "run", *classify).predictions_file("dev"))
    ]
    limited = run("eval", "limited", "checkpoint=run", "data.limit=4")
    assert [line["id"] for line in tiny.read_lines(limited.predictions_file("dev"))] == held_out[:4]


def test_a_test_file_is_scored_whole_whatever_limit_training_had(classify, table):
    run("train", "run", *classify, "data.limit=5")
    assert run("eval", "test", "checkpoint=run", f"data.test={table}").read_results()["examples"] == {
        "test": 60
    }


@pytest.mark.parametrize(
    ("words", "override", "length", "cut"),
    [
        (20, "seed=1", 128, 0),
        (200, "seed=1", 256, 0),
        (400, "seed=1", 300, 0.5),  # The model's limit.
        (200, "task.windows=true", 128, 0),
        (200, "data.max_length=128", 128, 0.5),
    ],
)
def test_the_length_comes_from_the_data(tmp_path, words, override, length, cut):
    model = tiny.save_model(tmp_path / "long", max_position_embeddings=300)
    file = tiny.write_lines(
        tmp_path / "a.jsonl", [{"text": "cat " * words, "label": "a"}, {"text": "dog", "label": "b"}]
    )
    keys = [f"data.train={file}", f"data.dev={file}", f"model.pretrained={model}", "max_steps=1", override]
    folder = run("train", "run", "task=classify", *keys)
    assert folder.read_config()["data"]["max_length"] == length
    assert folder.read_results()["inputs"]["train"]["truncated_share"] == cut
