"""Tagging, against seqeval and transformers' pipeline."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from seqeval.metrics import classification_report

import bertlab
from bertlab.cli import main
from bertlab.data.tokenizer import InputEncoder
from bertlab.runs.metrics import scorer
from bertlab.tasks import Tag
from bertlab.tasks.tagging.tags import Entity
from tests.running import refusal, run
from tests.tiny import WORDS, byte_level, examples, read_lines, save_model, sentence, wordpiece, write_lines

TAGS = ["I-PET", "O", "B-LOC", "B-PET", "I-LOC"]
RAW = ["  The cat's river-hill, (near) Oslo!", "北京 dog中文", "naïve\u200b bird\n\nsings 😀", "?"]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """A random tagger, whose tags are in no order and follow each other in every way."""
    auto_class, names = transformers.AutoModelForTokenClassification, dict(enumerate(TAGS))
    return save_model(tmp_path_factory.mktemp("tagger"), "bert", auto_class, id2label=names)


def assert_like_the_pipeline(folder, texts):
    pipeline = transformers.pipeline("ner", str(folder), aggregation_strategy="first", device="cpu")
    found = [line["prediction"] for line in bertlab.load(folder).predict(texts)]
    assert sum(map(len, found)) > 3
    for text, own, theirs in zip(texts, found, pipeline(texts), strict=True):
        assert own == [
            {
                "type": one["entity_group"],
                "text": text[one["start"] : one["end"]],
                "start": one["start"],
                "end": one["end"],
                "score": pytest.approx(one["score"], abs=1e-5),
            }
            for one in theirs
        ]


def test_raw_text_gets_the_pipelines_entities(foreign):
    assert_like_the_pipeline(foreign, RAW)
    assert bertlab.load(foreign).predict([""])[0]["prediction"] == []


def test_scores_are_seqevals_for_the_models_own_tags_of_first_pieces(foreign):
    rng = random.Random(0)
    sentences = [rng.choices([*WORDS, "@oslo", "x-ray", "it's"], k=rng.randint(1, 9)) for _ in range(60)]
    true = [rng.choices(TAGS, k=len(words)) for words in sentences]
    numbering = sorted(TAGS)
    rows = [
        {"tokens": w, "ner_tags": list(map(numbering.index, t))} for w, t in zip(sentences, true, strict=True)
    ]
    data = f"data.dev={write_lines(Path('dev.jsonl'), rows)}"
    folder = run(
        "eval", "out", f"checkpoint={foreign}", "task=tag", f"task.labels=[{','.join(numbering)}]", data
    )

    model = transformers.AutoModelForTokenClassification.from_pretrained(foreign)
    inputs = wordpiece()(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
    best = model(**inputs).logits.argmax(2)
    predicted = [
        [TAGS[best[row, inputs.word_to_tokens(row, word).start]] for word in range(len(words))]
        for row, words in enumerate(sentences)
    ]
    report, results = classification_report(true, predicted, output_dict=True), folder.read_results()
    assert report["micro avg"]["f1-score"] > 0
    for name, own in {"micro avg": results["metrics"]["dev"], **results["classes"]["dev"]}.items():
        expected = [report[name][key] for key in ("precision", "recall", "f1-score")]
        assert [own["precision"], own["recall"], own["f1"]] == pytest.approx(expected)
    resampled = scorer(read_lines(folder.predictions_file("dev")), "f1")
    half = classification_report(true[:30], predicted[:30], output_dict=True)["micro avg"]["f1-score"]
    assert resampled(np.repeat([[1.0, 0.0]], 30, axis=1)) == pytest.approx([half])


@pytest.mark.parametrize("tokenizer", [wordpiece, byte_level])
def test_windows_read_every_word_once_and_perfect_logits_give_the_entities(tokenizer):
    rng, task = random.Random(0), Tag(name="tag", labels=TAGS)
    for _ in range(60):
        words = rng.choices([*WORDS, "\u200b", "é😀", "a.b", "z" * 30], k=rng.randint(1, 50))
        example = task.example_from(words, 0)
        marked = sorted(rng.sample(range(len(words)), len(words) // 3))
        entities = [Entity("PET", *example.words[n]) for n in marked]
        encoder = InputEncoder(tokenizer(), rng.randint(6, 40))
        (encoded,) = task.encode([replace(example, entities=entities)], encoder)
        assert max(len(row["input_ids"]) for row in encoded.rows) <= encoder.max_length
        edges = np.concatenate([row["edges"] for row in encoded.rows]).reshape(-1, 2)
        assert [example.text[start:end] for start, end in edges] == words
        logits = [np.eye(len(TAGS))[row["token_targets"].clip(0)] for row in encoded.rows]
        found = task.decode(encoded, logits)["prediction"]
        assert [(one["type"], one["start"], one["end"]) for one in found] == entities


@pytest.mark.slow
def test_a_trained_tagger_works_on_long_texts_in_the_pipeline_and_as_a_teacher(tiny_bert):
    rows = examples("tag", 60)
    settings = {"model": {"pretrained": tiny_bert}, "lr": 5e-3, "batch_size": 10, "logger": "none"}
    trained = bertlab.train(task="tag", data={"train": rows, "max_length": 24}, epochs=8, **settings)
    assert trained.metrics["dev"]["f1"] > 0.8
    assert_like_the_pipeline(trained.path / "model", ["the cat sleeps near a dog", "river, dog"])
    text = "the house sings near a dog " * 50
    assert [one["text"] for one in trained.load().predict([text])[0]["prediction"]] == ["dog"] * 50

    Path("raw.txt").write_text("\n".join(sentence(random.Random(n)) for n in range(40)))
    student = run(
        "train", "student", f"distill.teacher={trained.path}", "distill.unlabelled=raw.txt", "epochs=1"
    )
    assert student.read_results()["metrics"]["dev"]["agreement"] > 0.7


@pytest.mark.slow
def test_export_and_benchmark(foreign):
    assert main(["export", f"checkpoint={foreign}", "out=served"]) == 0
    about = json.loads(Path("served/export.json").read_text())
    assert (about["head"], about["labels"]) == ("tokens", TAGS)
    assert about["largest_difference"] < 1e-4
    timed = run(
        "benchmark",
        "timed",
        "task=tag",
        f"model.pretrained={foreign}",
        "synthetic=true",
        "steps=1",
        "batch_size=2",
    )
    rates = timed.read_results()["throughput"]
    assert rates["tokens_per_second"] / rates["examples_per_second"] == pytest.approx(130)


@pytest.mark.parametrize(
    ("tags", "message"), [(["B-ORG"], "line 1: the model has no tag for 'ORG'"), ([1], "task.labels=")]
)
def test_tags_are_matched_by_name_or_refused(foreign, capsys, tags, message):
    file = write_lines(Path("dev.jsonl"), [{"tokens": ["a"], "ner_tags": tags}] * 2)
    assert message in refusal(capsys, "eval", f"checkpoint={foreign}", f"data.dev={file}")
