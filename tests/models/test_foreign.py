"""Models that were made elsewhere, and what their files do and do not say."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertlab
from bertlab.cli import main
from bertlab.models.io.stored import StoredModel
from tests import tiny
from tests.models.model_hub import ModelHub
from tests.running import refusal, run

CLASSIFIER = transformers.AutoModelForSequenceClassification
LONG = "the red cat runs " * 40 + "under a hill"


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@pytest.mark.parametrize(("stated", "is_kept"), [(None, True), (True, False)])
def test_a_bare_cased_vocabulary_keeps_the_case(caplog, stated, is_kept):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "polish", "Polish", "Zoë"]
    folder = tiny.save_model(Path("model"))
    for file in folder.glob("tokenizer*"):
        file.unlink()
    (folder / "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    if stated:
        write_json(folder / "tokenizer_config.json", {"do_lower_case": stated})
    caplog.set_level("INFO", "bertlab")
    tokenizer = StoredModel.open("model").tokenizer()
    assert "do_lower_case" in caplog.text
    tokenizer.save_pretrained("saved")
    for one in (tokenizer, transformers.AutoTokenizer.from_pretrained("saved")):
        assert one("polish Polish Zoë").input_ids[1:-1] == ([6, 7, 8] if is_kept else [6, 6, 1])


def heads_before_and_after(own_task, *overrides):
    folder = run("train", "run", *own_task(), "model.pretrained=start", "lr=0", *overrides)
    return [
        load_file(one / "model.safetensors")["classifier.weight"] for one in (Path("start"), folder.model)
    ]


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_a_taggers_head_is_reset(own_task, capsys, model_type):
    tiny.save_model(Path("start"), model_type, transformers.AutoModelForTokenClassification, num_labels=3)
    assert not torch.equal(*heads_before_and_after(own_task))
    assert "is reset: it is a tokens head" in capsys.readouterr().err


def test_a_head_with_unnamed_outputs_is_kept_for_numbered_classes(own_task, capsys):
    tiny.save_model(Path("start"), "bert", CLASSIFIER, num_labels=3)
    rows = [row | {"label": number % 3} for number, row in enumerate(tiny.examples("classify", 6))]
    file = tiny.write_lines(Path("numbered.jsonl"), rows)
    data = [f"data.train={file}", f"data.dev={file}", "task.labels=[2,0,1]"]
    before, after = heads_before_and_after(own_task, *data)
    assert torch.equal(before[[2, 0, 1]], after)
    assert "is kept" in capsys.readouterr().err


def test_the_stated_limit_is_the_longest_input_that_runs():
    tiny.save_model("model", "mpnet", max_position_embeddings=34)
    with pytest.raises(bertlab.UserError, match="at most 32 tokens"):
        bertlab.embed("model", LONG, max_length=33)
    (embedding,) = bertlab.Embedder("model").stream(LONG, tokens=True)
    assert len(embedding.tokens) == 32


@pytest.mark.parametrize(
    ("config", "function"),
    [
        ({}, torch.clone),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, torch.clone),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, torch.sigmoid),
    ],
)
def test_a_cross_encoder_has_its_own_length_and_activation(config, function):
    tiny.save_model("model", "bert", CLASSIFIER, num_labels=1, max_position_embeddings=200, **config)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model", model_max_length=150)
    tokenizer.save_pretrained("model")
    logits = CLASSIFIER.from_pretrained("model")(
        **tokenizer("what", LONG, truncation=True, return_tensors="pt")
    )
    (prediction,) = bertlab.load("model").predict([("what", LONG)])
    assert prediction["prediction"] == pytest.approx(function(logits.logits).item(), abs=1e-5)
    assert prediction["truncated"]


def sentence_model(pooling, *further):
    folder = tiny.save_model(Path("model"))
    kinds = ["Transformer", "Pooling", *further]
    modules = [
        {"path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 20})
    inputs = tiny.wordpiece()(LONG, truncation=True, max_length=20, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(folder).requires_grad_(False)(**inputs).last_hidden_state


def test_a_sentence_model_gives_its_own_vectors_unless_told_otherwise():
    states = sentence_model({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, "Normalize")
    for options, expected in [
        ({}, torch.nn.functional.normalize(states.mean(1))),
        ({"normalize": False}, states.mean(1)),
        ({"pooling": "first", "max_length": 20}, states[:, 0]),
    ]:
        np.testing.assert_allclose(bertlab.embed("model", LONG, **options), expected, atol=1e-5)
    states = sentence_model({"pooling_mode": "cls"})
    np.testing.assert_allclose(bertlab.embed("model", LONG), states[:, 0], atol=1e-5)


def test_unknown_tokens_are_told_of_once(tiny_bert, caplog):
    embedder = bertlab.Embedder(tiny_bert)
    for text in ("a cat", "кошка и a собака", "собака"):
        embedder.embed(text)
    (message,) = (one for one in caplog.messages if "unknown" in one)
    assert message.startswith("75% of the tokens in these inputs (3 of 4)")


def test_a_revision_is_pinned_and_the_run_records_its_commit(own_task, monkeypatch, capsys, tmp_path):
    folders = {
        "v1": tiny.save_model(Path("old")),
        "main": tiny.save_model(Path("new"), initializer_range=0.3),
    }
    with ModelHub(tmp_path / "hub") as hub:
        hub.connect(monkeypatch)
        commits = {
            revision: hub.add_model("me/bert", folder, revision) for revision, folder in folders.items()
        }
        for suffix, revision in {"": "main", "@v1": "v1", f"@{commits['v1']}": "v1"}.items():
            name = f"me/bert{suffix}"
            folder = run("train", f"run{suffix}", *own_task(), f"model.pretrained={name}", "lr=0")
            assert folder.read_results()["environment"]["hub_commits"] == {name: commits[revision]}
            started = load_file(folders[revision] / "model.safetensors")["pooler.dense.weight"]
            assert torch.equal(
                load_file(folder.model / "model.safetensors")["bert.pooler.dense.weight"], started
            )
        assert "me/bert@v2" in refusal(capsys, "train", *own_task(), "model.pretrained=me/bert@v2")

        hub.add_model("me/bert", folders["v1"], "main")
        Path("run/results.json").unlink()  # As if it had been killed after its last checkpoint.
        resumed = run("train", "run", "resume=run").read_results()
        assert resumed["environment"]["hub_commits"] == {"me/bert": commits["main"]}


def test_unknown_tokens_are_a_warning_in_the_results(own_task):
    rows = [{"text": "кошка и a собака", "label": label} for label in "xyxy"]
    file = tiny.write_lines(Path("russian.jsonl"), rows)
    data = [f"data.train={file}", "data.dev=null", "data.dev_share=0.25", "data.overlap=allow"]
    warnings = run("train", "run", *own_task(), *data).read_results()["warnings"]
    assert warnings[0].startswith("75% of the tokens in train (9 of 12) are unknown")
    assert warnings[1].startswith("75% of the tokens in dev (3 of 4) are unknown")


def test_the_embed_command_normalises_as_the_model_does():
    sentence_model({"pooling_mode": "mean"}, "Normalize")
    Path("lines.txt").write_text("a cat")
    assert main(["embed", "checkpoint=model", "input=lines.txt", "out=vectors"]) == 0
    assert np.linalg.norm(np.load("vectors/cls_emb.npy")) == pytest.approx(1, abs=1e-5)
