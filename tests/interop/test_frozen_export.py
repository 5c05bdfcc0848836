"""A model with the frozen join, from its run to its export, and from each kind of cache."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

import bertlab
from tests.interop.test_export import Server
from tests.running import refusal, run
from tests.tiny import save_model, sentence

pytestmark = pytest.mark.slow

FROZEN = "distill=labels_only", "distill.join=frozen", "distill.sep_layers=1", "select=last"


def scores(model, passages):
    return [one["prediction"] for one in model.predict([("what red cat", text) for text in passages])]


def test_a_reranker_answers_alike_from_its_run_its_export_and_their_cache(own_task):
    folder, rng = run("train", "run", *own_task("rank"), *FROZEN), random.Random(0)
    passages = [sentence(rng, 16) for _ in range(60)]
    model, server = bertlab.load(folder.path), Server(folder.path)
    expected = scores(model, passages)
    # Releases that know only the other joins refuse these numbers.
    assert json.loads((folder.model / "config.json").read_bytes())["bertlab"]["format"] == 3
    assert server.about["format"] == 4

    model.index(passages, "cache")
    for cached in (model, bertlab.load("served", index="cache")):
        np.testing.assert_allclose(scores(cached, passages), expected, atol=1e-5)
        assert cached.cache.hits and not cached.cache.misses
    model.index(passages, "small", "compressed")
    small = scores(model, passages)
    assert small != expected
    np.testing.assert_allclose(scores(bertlab.load("served", index="small"), passages), small, atol=1e-5)

    def encoded(text, side, start):
        segment = server.segment(text, side)
        positions = start + np.arange(segment["input_ids"].shape[1])[None]
        return segment | {"states": server.run("separated.onnx", **segment, position_ids=positions)[0]}

    passage = encoded(passages[0], "second", server.about["decomposition"]["second_position"])
    (logits,) = server.run(
        "joint.onnx",
        **encoded("what red cat", "first", 0),
        passage_ids=passage["input_ids"],
        passage_mask=passage["attention_mask"],
        passage_states=passage["states"],
    )
    assert logits[0, 0] == pytest.approx(expected[0], abs=1e-5)


def test_a_classifier_that_caches_its_first_text_and_reads_the_mean(own_task):
    start = f"model.pretrained={save_model(Path('start'), 'modernbert')}"
    overrides = [one for one in own_task("classify") if not one.startswith("model.")]
    folder = run("train", "run", *overrides, start, *FROZEN, "task.cached=first")
    assert Server(folder.path).about["largest_difference"] < 1e-4


def test_extractive_answers_are_refused(own_task, capsys):
    assert "Use distill.join=match" in refusal(capsys, "train", *own_task("qa"), *FROZEN, "logger=csv")
