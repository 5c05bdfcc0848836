"""Prediction and the passage cache, from the command line and from Python."""

import csv
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import transformers

import bertlab
from bertlab.cli import main
from bertlab.inference.cache.store import FILE_NAME
from tests import tiny
from tests.running import finish, refusal, run, start

KINDS = ["classify", "regress", "qa", "choice"]
DEV = {kind: tiny.examples(kind, 7, seed=1) for kind in KINDS}
PASSAGE = {"classify": "text_pair", "regress": "text_pair", "qa": "context", "choice": "article"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, own_task):
    root = tmp_path_factory.mktemp("trained")

    def train(kind, *overrides):
        out = root / "_".join([kind, *overrides])
        if not out.exists():
            run("train", out, *own_task(kind), *overrides)
        return out

    return train


def as_inputs(kind):
    return [row | {"context": row[PASSAGE[kind]]} for row in DEV[kind]]


def without_checksums(then=""):
    """Make the folder `cache` one of format 1."""
    with closing(sqlite3.connect(Path("cache") / FILE_NAME)) as database:
        database.executescript(f"""
            ALTER TABLE segments DROP COLUMN checksum;
            ALTER TABLE passages DROP COLUMN checksum;
            UPDATE about SET settings = json_set(settings, '$.format', 1);
            {then}
        """)


def assert_same(predictions, expected, tolerance=1e-5):
    assert len(predictions) == len(expected)
    for prediction, line in zip(predictions, expected, strict=True):
        # On the rows that fitted the temperature, a scored line's confidence comes from the other rows.
        for key in prediction.keys() - {"id", *["confidence"] * ("label" in line)}:
            assert prediction[key] == pytest.approx(line[key], abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_predict_and_the_api_agree_with_evaluation(trained, kind):
    expected = tiny.read_lines(trained(kind) / "predictions/dev.jsonl")
    unlabelled = [
        {key: value for key, value in row.items() if key not in ("label", "answer", "answers")}
        for row in DEV[kind]
    ]
    tiny.write_lines(Path("new.jsonl"), unlabelled)
    assert main(["predict", f"checkpoint={trained(kind)}", "input=new.jsonl", "out=out", "batch_size=2"]) == 0
    lines = tiny.read_lines(Path("out/predictions.jsonl"))
    assert [line["id"] for line in lines] == [line["id"] for line in expected]
    assert_same(lines, expected)
    assert_same(bertlab.load(trained(kind)).predict(as_inputs(kind)), expected)


def test_a_model_from_elsewhere_labels_plain_lines_and_csv_stays_text(capsys):
    labels = {0: "=1+1", 1: "@cmd"}
    tiny.save_model("model", "bert", transformers.AutoModelForSequenceClassification, id2label=labels)
    Path("lines.txt").write_text("the cat\na dog, running\n")
    assert main(["predict", "checkpoint=model", "input=lines.txt", "out=out", "format=csv"]) == 0
    with Path("out/predictions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    expected = bertlab.load("model").predict(["the cat", "a dog, running"])
    assert [row["prediction"] for row in rows] == [f"'{one['prediction']}" for one in expected]
    assert "overwrite=true" in refusal(
        capsys, "predict", "checkpoint=model", "input=lines.txt", "out=out", "format=csv"
    )


def test_input_of_the_wrong_shape_is_explained(trained):
    with pytest.raises(bertlab.UserError, match=r"Input 1 should be a \(text, text_pair\)"):
        bertlab.load(trained("classify")).predict([("a", "b"), "alone"])


@pytest.mark.slow
@pytest.mark.parametrize("positions", ["restart", "offset"])
@pytest.mark.parametrize("kind", KINDS)
def test_cached_answers_equal_uncached_ones_and_what_is_missing_is_computed(trained, capsys, kind, positions):
    model = trained(kind, "distill=labels_only", f"distill.positions={positions}")
    expected = tiny.read_lines(model / "predictions/dev.jsonl")
    tiny.write_lines(Path("all.jsonl"), DEV[kind])
    for count, added in [(2, 1), (7, 3)]:
        tiny.write_lines(Path("some.jsonl"), DEV[kind][:count])
        assert main(["index", f"checkpoint={model}", "input=some.jsonl", "out=cache"]) == 0
        assert f"Added {added} passage" in capsys.readouterr().err
        assert main(["predict", f"checkpoint={model}", "input=all.jsonl", "index=cache", f"out={count}"]) == 0
        assert_same(tiny.read_lines(Path(f"{count}/predictions.jsonl")), expected)

    predictor = bertlab.load(model, index="cache")
    predictor.predict(as_inputs(kind))
    assert predictor.cache.misses == 0 < predictor.cache.hits
    without_checksums("UPDATE segments SET states = zeroblob(length(states))")
    with pytest.raises(AssertionError):  # The stored states are what is used.
        assert_same(bertlab.load(model, index="cache").predict(as_inputs(kind)), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("fp16", 1e-3), ("int8", 2e-2)])
def test_smaller_states_give_nearly_the_same_scores(trained, dtype, tolerance):
    model = bertlab.load(trained("regress", "distill=labels_only"))
    expected = model.predict(as_inputs("regress"))
    model.index([row["text_pair"] for row in DEV["regress"]], "cache", dtype)
    cached = model.predict(as_inputs("regress"))
    assert cached != expected
    assert_same(cached, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("qa", {}), ("regress", {}), ("classify", {"label": "yes"})])
def test_one_question_to_many_passages(trained, kind, options):
    model = bertlab.load(trained(kind, "distill=labels_only"))
    passages = {f"p{number}": row[PASSAGE[kind]] for number, row in enumerate(DEV[kind][::2])}
    singly = model.predict([("what runs", text) for text in passages.values()])
    merits = [one["scores"]["yes"] if options else one.get("score", one["prediction"]) for one in singly]
    ranked = [name for _, name in sorted(zip(merits, passages, strict=True), reverse=True)]

    assert model.index(passages.items(), "cache") == 4
    assert_same(
        model.ask("red cat", passages, candidates=2, **options), model.ask("red cat", candidates=2, **options)
    )
    answers = model.ask("what runs", top_k=3, **options)
    assert [(one["id"], one["passage"]) for one in answers] == [(name, passages[name]) for name in ranked[:3]]
    assert [one["id"] for one in model.ask("what runs", ids=ranked[:1:-1], **options)] == ranked[2:]


@pytest.mark.slow
def test_a_cache_refuses_another_model_and_what_it_cannot_apply(trained, capsys):
    own, other = trained("qa", "distill=labels_only"), trained("qa", "distill=labels_only", "seed=1")
    tiny.write_lines(Path("in.jsonl"), DEV["qa"])
    assert main(["index", f"checkpoint={own}", "input=in.jsonl", "out=cache"]) == 0
    assert "another model" in refusal(
        capsys, "predict", f"checkpoint={other}", "input=in.jsonl", "index=cache"
    )
    assert "another model" in refusal(capsys, "index", f"checkpoint={other}", "input=in.jsonl", "out=cache")
    assert "holds fp32" in refusal(
        capsys, "index", f"checkpoint={own}", "input=in.jsonl", "out=cache", "dtype=fp16"
    )
    plain = ["index", f"checkpoint={trained('qa')}", "input=in.jsonl"]
    assert "another model" in refusal(capsys, *plain, "out=cache")
    assert "separated layers" in refusal(capsys, *plain, "out=new", "dtype=fp16")


@pytest.mark.slow
def test_a_cache_survives_a_kill_in_the_middle_of_a_write(trained):
    model = trained("qa", "distill=labels_only")
    script = f"""
import itertools, os, bertlab
from bertlab.inference.cache import store
calls, serialised = itertools.count(), store._serialised
store._serialised = lambda *a: os.kill(os.getpid(), 9) if next(calls) == 2500 else serialised(*a)
bertlab.load({str(model)!r}, batch_size=1000).index((f"the cat {{n}} runs" for n in range(3000)), "cache")
"""
    assert finish(start("-c", script))[0] == -9
    predictor = bertlab.load(model, index="cache")
    assert predictor.index((f"the cat {n} runs" for n in range(3000)), "cache") == 1000
    inputs = [("what", f"the cat {n} runs") for n in (0, 2400, 2999)]
    assert_same(predictor.predict(inputs), bertlab.load(model).predict(inputs))


def test_an_id_names_one_passage_however_the_cache_is_extended(trained):
    checkpoint = trained("qa", "distill=labels_only")
    for number, text in enumerate(["the red cat", "a blue dog"]):
        Path(f"{number}.txt").write_text(text)
        assert main(["index", f"checkpoint={checkpoint}", f"input={number}.txt", "out=cache"]) == 0
    model = bertlab.load(checkpoint)
    assert model.index({"a": "the hill", "b": "the hill", np.int64(7): "a house"}, "cache") == 2
    assert model.index([("a", "the river")], "cache") == 1
    texts = {0: "the red cat", 1: "a blue dog", "a": "the river", "b": "the hill", 7: "a house"}
    for ids in (None, texts):
        assert {one["id"]: one["passage"] for one in model.ask("what", ids=ids, top_k=None)} == texts


def test_the_passages_column_is_the_second_text_in_ask_and_index(trained, capsys):
    checkpoint = f"checkpoint={trained('regress', 'distill=labels_only')}"
    tiny.write_lines(Path("passages.jsonl"), [{"text": "a dog", "summary": "the red cat", "key": "k"}])
    column = "data.text_pair=summary"
    assert main(["index", checkpoint, "input=passages.jsonl", "out=cache", column, "data.id=key"]) == 0
    for source, own in ((["index=cache"], "k"), (["passages=passages.jsonl", column], 0)):
        assert main(["ask", checkpoint, "question=cat", *source]) == 0
        assert capsys.readouterr().out.endswith(f"[{own}] the red cat\n")


def test_an_input_keeps_its_id_and_a_whole_table_is_no_input(trained):
    model = bertlab.load(trained("classify"))
    predictions = model.predict([{"id": "x7", "text": "a cat", "text_pair": "a dog"}, ("a cat", "a dog")])
    assert [one["id"] for one in predictions] == ["x7", 1]
    with pytest.raises(bertlab.UserError, match="one of its columns"):
        model.predict(pyarrow.table({"text": ["a cat"]}))


def flip_a_bit_in_the_cache(table, column):
    file = Path("cache") / FILE_NAME
    with closing(sqlite3.connect(file)) as database:
        (value,) = database.execute(f"SELECT CAST({column} AS BLOB) FROM {table}").fetchone()
    content = bytearray(file.read_bytes())
    content[content.index(value) + 3] ^= 1
    file.write_bytes(content)


def test_damaged_states_are_computed_and_stored_again(trained, caplog):
    checkpoint, inputs = trained("regress", "distill=labels_only"), as_inputs("regress")
    model = bertlab.load(checkpoint)
    expected = model.predict(inputs)
    model.index([row["text_pair"] for row in inputs], "cache")
    flip_a_bit_in_the_cache("segments", "states")
    for misses in (1, 0):
        model = bertlab.load(checkpoint, index="cache")
        assert_same(model.predict(inputs), expected)
        assert model.cache.misses == misses
    assert caplog.text.count("1 damaged window") == 1


@pytest.mark.parametrize(
    ("table", "column"), [("passages", "text"), ("passages", "id"), ("about", "settings")]
)
def test_damage_to_what_cannot_be_computed_is_named(trained, table, column):
    checkpoint = trained("regress", "distill=labels_only")
    bertlab.load(checkpoint).index({"first passage": "the red cat"}, "cache")
    flip_a_bit_in_the_cache(table, column)
    with pytest.raises(bertlab.UserError, match="cache is damaged"):
        bertlab.load(checkpoint, index="cache").ask("what")


def test_a_cache_of_format_1_is_read_and_extended(trained):
    checkpoint = trained("regress", "distill=labels_only")
    bertlab.load(checkpoint).index(["the red cat"], "cache")
    without_checksums()
    model = bertlab.load(checkpoint)
    expected = model.ask("what", ["the red cat", "a blue dog"])
    assert model.index(["the red cat", "a blue dog"], "cache") == 1
    assert_same(model.ask("what"), expected)
    assert (model.cache.hits, model.cache.misses) == (2, 0)


def test_a_lone_surrogate_is_a_users_mistake(trained):
    model = bertlab.load(trained("qa", "distill=labels_only"))
    model.index(["a cat ?"], "cache")
    with pytest.raises(bertlab.UserError, match="lone surrogate"):
        model.predict([("what", "a cat \ud83d")])
    with pytest.raises(bertlab.UserError, match="lone surrogate"):
        model.index({"same hash": "a cat \ud83d"}, "cache")


@pytest.fixture
def cross_encoder():
    sigmoid = {"activation_fn": "torch.nn.modules.activation.Sigmoid"}
    kind = transformers.AutoModelForSequenceClassification
    return bertlab.load(tiny.save_model("model", "bert", kind, num_labels=1, sentence_transformers=sigmoid))


def test_a_score_is_the_same_in_any_form_and_beside_any_other_input(cross_encoder):
    pair = {"text": "a cat", "text_pair": "the dog"}
    expected = transformers.pipeline("text-classification", "model")(pair)["score"]
    (alone,) = cross_encoder.predict([pair])
    beside, listed = cross_encoder.predict([pair, ("a cat", ["the dog"])])
    tiny.write_lines(Path("lists.jsonl"), [{"query": "a cat", "passages": ["the dog", "the dog"]}])
    assert main(["predict", "checkpoint=model", "input=lists.jsonl", "out=out.jsonl"]) == 0
    from_file = tiny.read_lines(Path("out.jsonl"))[0]["scores"][0]
    found = [alone["prediction"], beside["prediction"], *listed["scores"], from_file]
    assert found == pytest.approx([expected] * 4, abs=1e-5)


def test_a_lone_tuple_is_one_input_unless_it_could_be_two(cross_encoder, trained):
    assert cross_encoder.predict(("cat", ["a", "b"])) == cross_encoder.predict([("cat", ["a", "b"])])
    with pytest.raises(bertlab.UserError, match="both texts and pairs"):
        cross_encoder.predict(("cat", "dog"))
    model = bertlab.load(trained("classify"))
    assert len(model.predict(("cat", "dog"))) == 1
    assert len(model.predict((("cat", "dog"), ("red", "hill")))) == 2


def test_nothing_is_cut_in_silence(trained, caplog):
    model, passages = bertlab.load(trained("regress", "distill=labels_only")), ["a cat", "a cat " * 30]
    caplog.clear()
    assert [one["truncated"] for one in model.predict([("cat", text) for text in passages])] == [False, True]
    model.index(passages[:1], "cache")
    assert not [one for one in caplog.records if one.levelname == "WARNING"]
    model.index(passages, "cache")
    assert "only the start of 1 long passage," in caplog.text
    assert {one["id"]: one["truncated"] for one in model.ask("cat")} == {0: False, 1: True}
