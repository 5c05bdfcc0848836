import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.running import refusal, run

CLASSIFIER = transformers.AutoModelForSequenceClassification


def stock_scores(folder):
    model, tokenizer = CLASSIFIER.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    rows = tiny.examples("classify", 7, seed=1)
    inputs = tokenizer(
        [r["text"] for r in rows], [r["text_pair"] for r in rows], padding=True, return_tensors="pt"
    )
    logits = (
        model(inputs["input_ids"], inputs["attention_mask"]).logits
        if not hasattr(model.config, "type_vocab_size")
        else model(**inputs).logits
    )
    return [dict(zip(model.config.id2label.values(), row, strict=True)) for row in logits.softmax(1).tolist()]


def assert_scores(folder, expected):
    lines = tiny.read_lines(folder.predictions_file("dev"))
    assert [line["scores"] for line in lines] == [pytest.approx(scores, abs=1e-5) for scores in expected]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", [*tiny.PACKED, "modernbert", "electra"])
def test_the_saved_model_gives_the_same_scores_in_stock_transformers(own_task, capsys, model_type):
    start = tiny.save_model(Path("start"), model_type)
    folder = run("train", "run", *own_task(), f"model.pretrained={start}", "data.max_length=128", "epochs=2")
    assert ("plain path" in capsys.readouterr().err) == (model_type == "electra")
    assert_scores(folder, stock_scores(folder.model))


def test_labels_are_matched_by_name_not_by_position(own_task, capsys):
    start = tiny.save_model(Path("start"), "roberta", CLASSIFIER, id2label={0: "YES", 1: "maybe", 2: "No"})
    expected = [{name.lower(): score for name, score in row.items()} for row in stock_scores(start)]
    data = [*own_task()[:3], "data.max_length=128", "task.labels=[maybe,no,yes]"]
    assert_scores(run("eval", "scored", *data, "checkpoint=start"), expected)
    assert_scores(run("train", "kept", *data, "model.pretrained=start", "lr=0"), expected)

    tiny.save_model(start, "roberta", CLASSIFIER, num_labels=3)
    assert "checkpoint_labels" in refusal(capsys, "eval", *data, "checkpoint=start")
    assert_scores(
        run("eval", "named", *data, "checkpoint=start", "checkpoint_labels=[yes,maybe,no]"), expected
    )


NAME = "encoder.layer.1.output.dense.weight"


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda weights: weights.pop(NAME), f"missing: bert.{NAME}"),
        (lambda weights: weights.update({NAME: torch.zeros(2, 2)}), f"another shape: bert.{NAME}"),
        (lambda weights: weights.update({NAME.replace("1", "7"): torch.zeros(2)}), "encoder.layer.7.output"),
    ],
)
def test_an_encoder_weight_that_does_not_load_is_named(own_task, capsys, edit, named):
    file = tiny.save_model(Path("start")) / "model.safetensors"
    weights = load_file(file)
    edit(weights)
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    assert named in refusal(capsys, "train", *own_task(), "model.pretrained=start")


def test_half_precision_weights_are_trained_in_32_bits(own_task):
    start = tiny.save_model(Path("start"))
    transformers.AutoModel.from_pretrained(start).half().save_pretrained(start)
    folder = run("train", "run", *own_task(), "model.pretrained=start")
    assert {weight.dtype for weight in load_file(folder.model / "model.safetensors").values()} == {
        torch.float32
    }


def test_a_folder_without_a_tokenizer_or_a_head_is_refused(own_task, capsys, tiny_bert):
    assert "no task head" in refusal(capsys, "eval", *own_task()[:3], f"checkpoint={tiny_bert}")
    for file in tiny.save_model(Path("start")).glob("tokenizer*"):
        file.unlink()
    assert "model.tokenizer=" in refusal(capsys, "train", *own_task(), "model.pretrained=start")
    assert (
        run("train", "run", *own_task(), "model.pretrained=start", f"model.tokenizer={tiny_bert}").status()
        == "finished"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 4}, "Upgrade"), ({"task": {"_target_": "os.mkdir", "path": "x"}}, "not a subclass")],
)
def test_a_models_own_files_are_not_trusted(own_task, capsys, change, message):
    file = run("train", "run", *own_task()).model / "config.json"
    config = json.loads(file.read_text())
    config["bertlab"] |= change
    file.write_text(json.dumps(config))
    Path("input.txt").write_text("a\tb\n")
    assert message in refusal(capsys, "predict", "checkpoint=run", "input=input.txt")
    assert not Path("x").exists()


def test_weights_that_would_load_and_mean_something_else_are_refused(own_task, capsys):
    assert "attention heads" in refusal(capsys, "train", *own_task(), "model.num_attention_heads=1")
    tiny.save_model("topics", "bert", CLASSIFIER, problem_type="multi_label_classification")
    task = [one for one in own_task() if one.startswith(("task", "data.dev"))]
    assert "several labels" in refusal(capsys, "eval", "checkpoint=topics", *task, "logger=csv")
