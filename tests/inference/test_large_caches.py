"""What lets a cache grow: compressed states, and BM25 in front of the model."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import bertlab
from bertlab.cli import main
from bertlab.inference.cache.compression import Compression
from tests import tiny
from tests.running import refusal, run


@pytest.fixture(scope="module")
def student(tmp_path_factory, own_task):
    out = tmp_path_factory.mktemp("student") / "run"
    return run("train", out, *own_task("rank"), "distill=labels_only", "distill.sep_layers=2").path


def test_the_error_is_near_the_bound_for_its_bits():
    generator = torch.Generator().manual_seed(0)
    words, noise = torch.randn(2, 8000, 95, generator=generator)
    rotation, spreads = torch.linalg.qr(torch.randn(95, 95, generator=generator))[0], 0.95 ** torch.arange(95)
    states = 5 + 3 * torch.nn.functional.layer_norm(words, [95]).flip(1) + noise * spreads @ rotation
    states, words, spreads = states.numpy(), words.numpy(), spreads.numpy()
    compression = Compression.from_bytes(Compression.fit(states[:6000], words[:6000]).to_bytes())
    stored = compression.encode(states[6000:], words[6000:])
    assert 19 * len(stored) == states[6000:].nbytes
    error = np.square(compression.decode(stored, words[6000:]) - states[6000:]).sum(1).mean()

    # Shannon's reverse water-filling: no code of this length does better on a Gaussian.
    variances, bits = spreads**2, 8 * len(stored) / 2000
    level = next(
        one for one in np.geomspace(1e-4, 1, 999) if np.log2(variances / one).clip(min=0).sum() / 2 <= bits
    )
    bound = variances.clip(max=level).sum()
    assert bound < error < 2.5 * bound


def test_a_stored_code_keeps_its_own_rate(monkeypatch):
    states, words = torch.randn(2, 1000, 90, generator=torch.Generator().manual_seed(0)).numpy()
    with monkeypatch.context() as earlier:
        earlier.setattr("bertlab.inference.cache.compression.RATIO", 18)
        code = Compression.fit(states, words)
        stored = code.encode(states, words)
        decoded = code.decode(stored, words)
    reopened = Compression.from_bytes(code.to_bytes())
    assert reopened.encode(states, words) == stored and 18 * len(stored) == states.nbytes
    assert np.array_equal(reopened.decode(stored, words), decoded)


def test_a_compressed_cache_answers_nearly_as_an_exact_one(student):
    rng, model = random.Random(0), bertlab.load(student)
    passages = list(dict.fromkeys(tiny.sentence(rng, 20) for _ in range(400)))
    pairs = [("a red cat", text) for text in passages]
    exact = [one["prediction"] for one in model.predict(pairs)]
    with pytest.raises(bertlab.UserError, match="needs 320 tokens"):
        model.index(passages[:2], "cache", "compressed")
    assert not Path("cache").exists()
    assert model.index(passages, "cache", "compressed") == len(passages)
    model = bertlab.load(student, index="cache")
    assert 0.9 < np.corrcoef(exact, [one["prediction"] for one in model.predict(pairs)])[0, 1] < 1 - 1e-6
    with closing(sqlite3.connect("cache/passages.sqlite")) as database, database:
        database.execute("UPDATE compression SET checksum = 0")
    with pytest.raises(bertlab.UserError, match="is damaged"):
        bertlab.load(student, index="cache").predict(pairs[:1])


def texts_in_cache(student):
    return {one["passage"] for one in bertlab.load(student, index="cache").ask("what", top_k=None)}


def index(student, name):
    assert main(["index", f"checkpoint={student}", f"input={name}", "out=cache"]) == 0


def test_no_passage_is_lost_to_an_id(student, capsys):
    model = bertlab.load(student)
    model.index([("a", "red"), ("b", "dog"), ("a", "red")], "cache")
    with pytest.raises(bertlab.UserError, match="two passages with the id 'c'"):
        model.index([("c", "hill"), ("b", "dog"), ("c", "blue")], "cache")
    with pytest.raises(bertlab.UserError, match="others without"):
        model.index(["hill", (2, "blue")], "cache")
    for name, text in (("x.csv", "hill"), ("y.csv", "blue")):
        tiny.write_table(Path(name), [{"id": "c", "text": text}])
    command = ["index", f"checkpoint={student}", "out=cache", "batch_size=1"]
    assert "'c'" in refusal(capsys, *command, "input=[x.csv,y.csv]")
    assert "'key'" in refusal(capsys, *command, "input=x.csv", "data.id=key")
    assert texts_in_cache(student) == {"red", "dog"}


def test_an_edited_file_replaces_its_own_passages_and_no_others(student, save):
    bertlab.load(student).index(["green hill"], "cache")
    save("texts/a.txt", "red cat\nblue dog\ngreen hill\nthe river\n")
    save("texts/b.txt", "blue dog\n")
    index(student, "texts/*.txt")
    save("texts/a.txt", "red bird\nthe river\n")
    index(student, "texts/a.txt")
    assert texts_in_cache(student) == {"red bird", "blue dog", "green hill", "the river"}
    assert bertlab.load(student, index="cache").ask("cat", candidates=5) == []


def test_only_passages_that_share_a_word_are_candidates(student):
    model, passages = bertlab.load(student), ["red cat", "blue dog", "green bird"]
    model.index(passages, "cache")
    for given in (None, passages):
        assert model.ask("zebra", given, candidates=2) == []
        assert [one["passage"] for one in model.ask("birds", given, candidates=2)] == ["green bird"]


def test_a_damaged_keyword_index_is_built_again_and_its_size_ignores_the_ids(student):
    model = bertlab.load(student)
    model.index({"a" * 100_000: "red cat", 7: "blue dog", "c": "green bird"}, "cache")
    model.ask("dogs", candidates=1)
    files = sorted(Path("cache").glob("bm25-*/*"))
    assert 0 < sum(file.stat().st_size for file in files) < 10_000
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:])
        assert [one["id"] for one in bertlab.load(student, index="cache").ask("dogs", candidates=1)] == [7]
        assert file.read_bytes() == whole or file.name == "checksums.json"


def test_candidates_follow_the_passages_as_they_change(student):
    writer = bertlab.load(student)
    writer.index({"a": "red cat", 7: "blue dog", "c": "green bird"}, "cache")
    reader = bertlab.load(student, index="cache")

    def found(question):
        return [one["id"] for one in reader.ask(question, candidates=1)]

    assert (found("dogs"), found("birds")) == ([7], ["c"])
    writer.index({"c": "river"}, "cache")
    assert found("river") == ["c"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [("index=c", "question="), ("question=a", "index=CACHE"), ("question=a index=c out=b.csv", "input=FILE")],
)
def test_ask_names_what_is_missing(capsys, keys, message):
    assert message in refusal(capsys, "ask", "checkpoint=any", *keys.split())
