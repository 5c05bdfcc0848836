"""Queries made up from a corpus, and the cheap training of a frozen student on them."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.config.settings import DataSettings
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.decomposed.network import DecomposedNetwork
from bertlab.models.packed.network import PackedNetwork
from bertlab.sweep.folder import migrate_sweep
from bertlab.tasks import Rank
from bertlab.tasks.ranking.made_up import make_queries
from bertlab.tasks.ranking.sampler import spread_ranks
from bertlab.tasks.splits import Splits
from tests.running import assert_same_weights, refusal, run
from tests.tiny import read_lines, save_model, sentence, write_lines

TEXTS = [
    "Guide > Paying bills\nWe charge your card monthly. An invoice follows within three days!",
    "Tides of the North Sea. The moon pulls the water twice a day, and storms add to that.",
]


def test_queries_are_distinct_and_mostly_of_one_passages_words():
    queries = make_queries(TEXTS, 40, random.Random(0))
    assert len(set(queries)) == 40 and queries[:9] == make_queries(TEXTS, 9, random.Random(0))
    for words in map(str.split, queries):
        strangers = min(sum(word not in text.split() for word in words) for text in TEXTS)
        assert len(words) >= 3 and strangers <= min(2, len(words) // 4) and ">" not in words
    assert {"Guide Paying bills", "We charge your card monthly."} & set(queries)


def test_a_small_corpus_runs_out_of_queries_and_chinese_needs_no_spaces():
    assert sorted(make_queries(["one", "two"], 50, random.Random(0))) == ["one", "two"]
    queries = make_queries(["北京是中国的首都。它有很多人口和公园。"] * 2, 5, random.Random(0))
    assert len(queries) == 5 and all(" " not in one and len(one) >= 6 for one in queries)


def test_a_sentence_keeps_its_spaces_in_a_text_without_them():
    queries = make_queries(
        ["北京是中国的首都。它有很多人口和公园。\nrun the setup"] * 2, 40, random.Random(0)
    )
    assert "run the setup" in queries and "runthesetup" not in queries


def test_ranks_are_spread_from_the_top():
    assert spread_ranks(100, 8).tolist() == [0, 1, 2, 5, 9, 17, 31, 55]
    for count in range(1, 20):
        ranks = spread_ranks(count, 8).tolist()
        assert ranks == sorted(set(ranks) & set(range(count))) and len(ranks) == min(count, 8)


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTLAB_CACHE", str(tmp_path / "cache"))
    teacher = save_model(
        Path("teacher"), "bert", transformers.AutoModelForSequenceClassification, num_labels=1
    )
    rng = random.Random(0)
    write_lines(Path("corpus.jsonl"), [{"id": n, "text": f"{sentence(rng)} {n}"} for n in range(12)])
    data = "task=rank", "data.corpus=corpus.jsonl", "task.negatives=2", "data.max_length=40"
    return *data, f"distill.teacher={teacher}", "epochs=2"


def test_a_corpus_alone_trains_a_student_and_nothing_is_worked_out_twice(keys, monkeypatch):
    monkeypatch.setattr("bertlab.distill.defaults._MADE_UP_QUERIES", 20)
    monkeypatch.setattr("bertlab.workflows.train.measured_speedup", lambda *_: 1.0)
    taught, encoded, forward, encode = [], Counter(), PackedNetwork.forward, DecomposedNetwork.encode
    monkeypatch.setattr(
        PackedNetwork,
        "forward",
        lambda own, batch, *more: taught.append(len(batch.lengths)) or forward(own, batch, *more),
    )
    monkeypatch.setattr(
        DecomposedNetwork, "encode", lambda own, some: encoded.update(some) or encode(own, some)
    )
    first = run("train", "first", *keys)
    results = first.read_results()
    assert results["examples"] == {"train": 18, "dev": 2} and 0 < results["metrics"]["dev"]["agreement"] <= 1
    assert (first.read_config()["distill"]["join"], results["selection"]["select"]) == ("frozen", "last")
    assert sum(taught) == 20 * 3 and set(encoded.values()) == {1}

    own, teachers = load_file(next(first.model.glob("*.safetensors"))), load_file("teacher/model.safetensors")
    changed = {name for name in teachers if not torch.equal(own[name], teachers[name])}
    assert any("layer.2" in name for name in changed)
    assert not any(part in name for name in changed for part in ("embeddings", "layer.0", "layer.1"))

    taught.clear()
    assert_same_weights(first, run("train", "again", *keys))
    assert sum(taught) == 2 * 3  # Only dev.


def test_they_join_real_queries_but_are_never_held_out(keys):
    Path("queries.txt").write_text("".join(f"red cat {n}\n" for n in range(10)))
    more = (
        "distill.unlabelled=queries.txt",
        "data.made_up=7",
        "distill.train_separated=true",
        "distill.beta=1",
    )
    folder = run("train", "run", *keys, *more)
    assert folder.read_results()["steps"] == 2 * (9 + 7) // 4
    assert [line["query"][:7] for line in read_lines(folder.path / "predictions/dev.jsonl")] == ["red cat"]
    assert "made_up" in folder.read_results()["environment"]["data"]
    run("train", "run", f"resume={folder.path}")


def test_they_add_no_query_of_dev_and_the_keys_of_that_file_do_not_apply(keys, tiny_bert):
    write_lines(Path("corpus.jsonl"), [{"text": word} for word in ("red", "green", "blue")])
    write_lines(Path("dev.jsonl"), [{"q": "Red", "passages": ["red", "blue"], "labels": [1, 0]}])
    Path("queries.txt").write_text("cat\n")
    data = dict.fromkeys(DataSettings.model_fields) | {"skip_broken": False, "seed": 0, "workers": 0}
    data |= {"corpus": "corpus.jsonl", "dev": "dev.jsonl", "text": "q", "made_up": 9, "overlap": "avoid"}
    task, data = Rank(name="rank"), DataSettings.model_validate(data)
    encoder = InputEncoder(transformers.AutoTokenizer.from_pretrained(tiny_bert), 40)

    def queries(split):
        return {one.record["query"] for one in split.rows.examples()}

    assert queries(*Splits(task, data, "queries.txt").further(encoder)) == {"green", "blue"}
    assert queries(Splits(task, data).load("train", encoder)) == {"red", "green", "blue"}


def test_what_they_need(keys, own_task, capsys):
    def message(*arguments):
        return refusal(capsys, "train", "logger=csv", *arguments)

    assert "need a teacher" in message("task=rank", "data.corpus=corpus.jsonl", "model.pretrained=teacher")
    assert "data.corpus=FILE" in message("task=rank", "data.made_up=5", "distill.teacher=teacher")
    assert "data.made_up is for task=rank" in message(*own_task("classify"), "data.made_up=5")
    assert "alpha and beta are 0" in message(*keys, "distill=labels_only")
    assert "data.queries has no effect" in message(*keys, "data.queries=corpus.jsonl")
    Path("corpus.jsonl").write_text('{"text": "alone"}\n')
    assert "has 1 passage, too few" in message(*keys)


def test_a_sweep_of_the_last_release_keeps_its_join(keys, monkeypatch):
    monkeypatch.setattr("bertlab.workflows.train.measured_speedup", lambda *_: 1.0)
    kept = migrate_sweep({"format": 1})["defaults"]["distill.join"]
    student = run("train", "student", *keys, "data.made_up=20", "max_steps=1", f"distill.join={kept}")
    assert student.read_config()["distill"]["join"] == "match"
