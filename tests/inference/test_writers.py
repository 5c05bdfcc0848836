"""What `predict` writes, as pandas reads it back."""

import datetime
import json
from pathlib import Path

import pandas as pd
import pytest
import transformers

import bertlab
from bertlab.cli import main
from bertlab.inference.writers import write_predictions
from tests import tiny
from tests.running import refusal


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    kind = transformers.AutoModelForSequenceClassification
    return tiny.save_model(tmp_path_factory.mktemp("model"), "bert", kind, id2label={0: "no", 1: "yes"})


def predict(model, *keys):
    assert main(["predict", f"checkpoint={model}", *keys]) == 0


def read_csv(file):
    return pd.read_csv(file, dtype=str, keep_default_na=False)


def test_every_cell_stays_in_the_row_of_its_prediction(model):
    texts = [one["text"] for one in tiny.examples("classify", 40)]
    table = pd.DataFrame({"text": texts, "zip": "007", "note": 'NA, "or"\nnot', "id": range(100, 140)})
    table = table.assign(prediction="old", input_prediction="older", probability="0.5")
    table.loc[7, "text"] = ""
    table.to_csv("new.csv", index=False)
    predict(model, "input=new.csv", "out=deep/labelled.csv", "keep=all", "batch_size=1")  # In three chunks.
    written = read_csv("deep/labelled.csv")
    own = ["prediction", "confidence", "abstain", "truncated", "probability", "scores"]
    renamed = {"input_input_prediction": "prediction", "input_probability": "probability"}
    kept = written.drop(columns=own).rename(columns=renamed)
    pd.testing.assert_frame_equal(kept, read_csv("new.csv"), check_like=True)
    expected = [pytest.approx(one["scores"], abs=1e-5) for one in bertlab.load(model).predict(table["text"])]
    assert written["scores"].map(json.loads).tolist() == expected


def test_chosen_columns_are_kept_and_formulas_stay_text(model):
    rows = [{"key": "k", "id": "7", "text": "=cmd() cat", "@team": "+a", "other": 1}]
    tiny.write_table(Path("new.csv"), rows)
    predict(model, "input=new.csv", "out=labelled.csv", "keep=[ID,text,@team]", "data.id=key")
    (row,) = read_csv("labelled.csv").iloc[:, :-6].to_dict("records")
    assert row == {"id": "k", "input_id": "7", "text": "'=cmd() cat", "'@team": "'+a"}


def test_files_may_differ_in_their_columns_and_a_field_may_come_late(model):
    tiny.write_lines(Path("a.jsonl"), [{"text": "cat"}] * 150 + [{"text": "dog", "tags": ["x", "é"]}])
    pd.DataFrame({"text": ["bird"], "day": [datetime.date(2024, 5, 1)]}).to_parquet("b.parquet")
    for name in ("all.csv", "all.jsonl"):
        predict(model, "input=[a.jsonl,b.parquet]", f"out={name}", "keep=all")
    cells = read_csv("all.csv")[["text", "tags", "day"]][-2:].to_numpy().tolist()
    assert cells == [["dog", '["x", "é"]', ""], ["bird", "", "2024-05-01"]]
    lines = tiny.read_lines(Path("all.jsonl"))[-2:]
    assert [(line["tags"], line["day"]) for line in lines] == [(["x", "é"], None), (None, "2024-05-01")]


@pytest.mark.parametrize(
    "predictions",
    [
        [{"prediction": one, "scores": {"joy": 0.9, "=x": 0.6}} for one in ([], ["=x", "joy"])],
        [{"prediction": one} for one in ([{"type": "place", "text": "Łódź, PL", "start": 0}], [])],
    ],
)
def test_a_list_is_one_cell_of_json(predictions):
    write_predictions(predictions, Path("lists.csv"))
    assert read_csv("lists.csv").map(json.loads).to_dict("records") == predictions


def test_predictions_under_way_have_no_file_that_a_kill_could_leave():
    def predictions():
        yield {"prediction": "é"}
        assert not list(Path().iterdir())
        yield {"prediction": "b"}

    write_predictions(predictions(), Path("out.csv"))
    assert Path("out.csv").read_bytes() == "prediction\r\né\r\nb\r\n".encode("utf-8-sig")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("keep=[txt]", "no column 'txt' to keep. Did you mean text?"),
        ("keep=all", "2 columns named 'note'"),
        ("out=new.csv overwrite=true", "would replace their input"),
        ("out=old.csv", "overwrite=true"),
        ("out=labelled.xlsx", "cannot write labelled.xlsx"),
        ("out=labelled.csv format=jsonl", "contradicts"),
    ],
)
def test_nothing_is_lost_or_ignored(model, capsys, keys, message):
    Path("new.csv").write_text("text,note,note\na cat,1,2\n")
    Path("old.csv").touch()
    assert message in refusal(capsys, "predict", f"checkpoint={model}", "input=new.csv", *keys.split())
