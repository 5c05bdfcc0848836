"""`task=rank` with a folder of documents for a corpus, and with vectors in its first stage."""

from pathlib import Path

import numpy as np
import pytest
import transformers

import bertlab
from tests import tiny
from tests.running import refusal, run


def test_a_retriever_finds_what_shares_no_word_with_the_query(tiny_bert, save, capsys):
    texts = {f"docs/{word}.md#1": f"{word} sleeps" for word in tiny.WORDS[:6]}
    for own, text in texts.items():
        save(own.removesuffix("#1"), f"*{text}*")
    vectors = bertlab.embed(tiny_bert, ["the river", *texts.values()], normalize=True)
    nearest = [list(texts)[number] for number in np.argsort(-vectors[1:] @ vectors[0])]
    tiny.write_lines(Path("dev.jsonl"), [{"query": "the river", "positive": texts[nearest[1]]}])
    tiny.save_model("model", "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    keys = ["checkpoint=model", "data.dev=dev.jsonl", f"retriever={tiny_bert}"]
    scored = run("eval", "fused", "task=rank", *keys, "data.corpus=docs", "task.candidates=3")
    assert set(tiny.read_lines(scored.predictions_file("dev"))[0]["prediction"]) == set(nearest[:3])
    assert scored.read_results()["metrics"]["dev"]["first_stage_mrr"] == pytest.approx(1 / 2)
    assert "is for task=rank" in refusal(capsys, "eval", "task=regress", *keys)
