import json
import os
from collections import Counter

import h5py
import numpy as np
import pytest
import yaml

from bertlab.cli import main
from bertlab.data.corpus.dataset import Masking, Vocabulary, open_corpus
from bertlab.data.corpus.prepare import run_all
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.data.corpus.writer import ShardWriter
from bertlab.errors import RunError, UserError
from bertlab.resources import CONF, SAMPLES
from tests.data.corpus.material import datasets, invent_documents, load_all, texts, wordpiece_tokenizer


def rows_of(folder, tokenizer, split="train"):
    return load_all(open_corpus(str(folder), split, Vocabulary.of(tokenizer)), Masking("stored"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def numbered(count, sentences):
    """A tokenizer, and documents in which no word repeats, so that an id tells where it came from."""
    words = [[[f"w{d}x{s}x{w}" for w in range(2 + s % 5)] for s in range(sentences)] for d in range(count)]
    tokenizer = wordpiece_tokenizer([word for lines in words for line in lines for word in line])
    return tokenizer, ["\n".join(map(" ".join, lines)) for lines in words]


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "max_length"), [(0, 8), (1, 33), (2, 128)])
def test_no_text_is_lost_or_repeated(prepared, either_tokenizer, seed, max_length):
    documents = [*invent_documents(seed=seed), "x" * 90, "A [SEP] or </s> is only text."]
    folder = prepared(documents, either_tokenizer, max_length=max_length, seed=seed, shard_mb=0.02)
    rows = [row for split in ("train", "test") for row, _ in texts(rows_of(folder, either_tokenizer, split))]
    spaced = [f" {document}" for document in documents]
    expected = either_tokenizer(spaced, add_special_tokens=False, split_special_tokens=True).input_ids
    assert Counter(np.concatenate(rows).tolist()) == Counter(np.concatenate(expected).tolist())
    assert max(map(len, rows)) == max_length - 2


@pytest.mark.parametrize("seed", range(3))
def test_pairs_cover_the_text_and_carry_true_labels(prepared, seed):
    tokenizer, documents = numbered(40, 30)
    folder = prepared(documents, tokenizer, next_sentence=True, max_length=24, test_share=0, seed=seed)
    batch = rows_of(folder, tokenizer)
    own = []
    for (first, second), is_random in zip(texts(batch), batch.next_sentence, strict=True):
        own += first if is_random else first + second
        sources = {token.partition("x")[0] for token in tokenizer.convert_ids_to_tokens(first + second)}
        assert len(sources) == 1 + is_random
        assert is_random or second[0] == first[-1] + 1
    assert sorted(own) == tokenizer(" ".join(documents), add_special_tokens=False).input_ids
    assert 0.45 < batch.next_sentence.mean() < 0.6


def test_pairs_from_a_single_document_of_long_sentences(prepared, wordpiece):
    document = " ".join(invent_documents(10))
    batch = rows_of(prepared([document], next_sentence=True, max_length=16, test_share=0), wordpiece)
    assert batch.segment_lengths.sum(axis=1).max() == 16
    assert all(first and second for first, second in texts(batch))


def test_the_split_is_by_document_and_follows_the_seed(prepared):
    tokenizer, documents = numbered(200, 2)

    def sources(folder, split):
        rows = texts(rows_of(folder, tokenizer, split))
        return {tokenizer.convert_ids_to_tokens(row[0]).partition("x")[0] for row, _ in rows}

    one, other = (
        prepared(documents, tokenizer, str(n), test_share=0.25, seed=n, max_length=8) for n in (1, 2)
    )
    assert not sources(one, "train") & sources(one, "test")
    assert 30 < len(sources(one, "test")) < 70
    assert sources(one, "test") != sources(other, "test")


@pytest.mark.parametrize("share", [0.0001, 0.9999])
def test_a_small_corpus_fills_both_splits(prepared, share):
    manifest = json.loads((prepared(["One.", "Two."], test_share=share) / "manifest.json").read_text())
    assert [counts["documents"] for counts in manifest["counts"].values()] == [1, 1]


def test_the_established_schema(prepared, vocabulary):
    folder = prepared(next_sentence=True, max_length=64)
    shard = datasets(folder / "train_shard_0.hdf5")
    rows = len(shard["input_ids"])
    assert {name: (str(values.dtype), values.shape) for name, values in shard.items()} == {
        "input_ids": ("int32", (rows, 64)),
        "input_mask": ("int8", (rows, 64)),
        "segment_ids": ("int8", (rows, 64)),
        "masked_lm_positions": ("int32", (rows, 10)),
        "masked_lm_ids": ("int32", (rows, 10)),
        "next_sentence_labels": ("int8", (rows,)),
    }
    with h5py.File(folder / "train_shard_0.hdf5") as file:
        assert file["input_ids"].chunks[1] == 64
    assert (
        shard["segment_ids"].argmax(axis=1) == (shard["input_ids"] == vocabulary.sep_id).argmax(1) + 1
    ).all()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["tokenizer"]["fingerprint"] == vocabulary.fingerprint
    assert manifest["counts"]["train"]["rows"] == rows
    assert manifest["counts"]["train"]["tokens"] == shard["input_mask"].sum()


def test_settings_shape_the_rows(prepared):
    def shard(out, number=0, **settings):
        return datasets(prepared(out=out, **settings) / f"train_shard_{number}.hdf5")

    assert len(shard("short", short_share=1)["input_ids"]) > 1.15 * len(
        shard("full", short_share=0)["input_ids"]
    )
    capped = shard("capped", max_predictions=3)
    places = capped["masked_lm_positions"] / capped["input_mask"].sum(axis=1, keepdims=True)
    assert places.shape[1] == 3
    assert places[places > 0].mean() == pytest.approx(0.5, abs=0.05)
    heavy = shard("heavy", mask_rate=0.4)
    assert (heavy["masked_lm_positions"] > 0).sum() / heavy["input_mask"].sum() == pytest.approx(
        0.39, abs=0.01
    )
    copies = [shard("twice", number, duplicates=2)["masked_lm_positions"] for number in (0, 1)]
    assert not np.array_equal(*copies)


def test_a_cased_tokenizer_keeps_case(prepared):
    tokenizer = wordpiece_tokenizer(["New"], do_lower_case=False)
    ((row, _),) = texts(rows_of(prepared(["New new"], tokenizer, test_share=0), tokenizer))
    assert tokenizer.convert_ids_to_tokens(row) == ["New", "new"]


@pytest.mark.slow
def test_the_same_bytes_from_any_number_of_processes_or_machines(prepared, vocabulary):
    settings = {
        "shard_mb": 0.01,
        "duplicates": 2,
        "next_sentence": True,
        "ngrams": {"mine": 5, "min_count": 2},
    }
    documents = [f"{document} Tower Bridge." for document in invent_documents()]
    expected = contents(prepared(documents, out="one", processes=1, **settings))
    assert len(expected) > 10
    assert contents(prepared(documents, out="two", processes=2, **settings)) == expected
    for machine in (2, 0):
        folder = prepared(documents, out="many", machine=machine, machines=3, **settings)
    with pytest.raises(UserError, match=r"lacks \d+ of its train shards"):
        open_corpus(str(folder), "train", vocabulary)
    assert contents(prepared(documents, out="many", machine=1, machines=3, **settings)) == expected


def test_a_rerun_writes_only_what_is_missing_or_broken(prepared):
    folder = prepared(shard_mb=0.01)
    expected, before = contents(folder), {path: path.stat().st_ino for path in folder.glob("*.hdf5")}
    os.truncate(folder / "train_shard_1.hdf5", 100)
    (folder / "train_shard_2.hdf5").rename(folder.parent / "moved")
    assert contents(prepared(shard_mb=0.01)) == expected
    rewritten = {path.name for path, inode in before.items() if path.stat().st_ino != inode}
    assert rewritten == {"train_shard_1.hdf5", "train_shard_2.hdf5"}


def test_other_shards_are_replaced_only_when_asked(prepared):
    prepared(shard_mb=0.01)
    with pytest.raises(UserError, match="prepared with other shard_mb, text"):
        prepared(invent_documents(seed=1))
    assert contents(prepared(overwrite=True)) == contents(prepared(out="fresh"))


def test_a_failure_leaves_no_part_of_a_shard(prepared, tmp_path, monkeypatch):
    monkeypatch.setattr(ShardWriter, "_columns", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        prepared(processes=1)
    assert list(contents(tmp_path / "shards")) == ["manifest.json"]


def test_a_worker_that_fails_or_dies_fails_the_whole():
    with pytest.raises(ZeroDivisionError):
        list(run_all(divmod, [(1, 1), (1, 0), (1, 1)], processes=2))
    with pytest.raises(RunError, match="worker process died"):
        list(run_all(os._exit, [(1,)], processes=2))


def test_impossible_requests(prepared, byte_pair):
    with pytest.raises(UserError, match="BERT's pair layout"):
        prepared(tokenizer=byte_pair, next_sentence=True)
    with pytest.raises(UserError, match="is a single document"):
        prepared(["Only one."])


def test_the_config_file_repeats_the_defaults():
    config = yaml.safe_load((CONF / "prepare.yaml").read_text()) | {"input": "in", "out": "out"}
    del config["defaults"]
    assert config == CorpusSettings(input="in", out="out").model_dump() | {"input": "in", "out": "out"}


def test_the_command(tmp_path, wordpiece, vocabulary, capsys):
    wordpiece.save_pretrained(tmp_path / "tokenizer")
    command = ["prepare", f"input={SAMPLES / 'corpus'}", f"out={tmp_path / 'out'}"]
    assert main([*command, f"model.tokenizer={tmp_path / 'tokenizer'}"]) == 0
    assert (
        f"train: {len(open_corpus(str(tmp_path / 'out'), 'train', vocabulary)):,} rows"
        in capsys.readouterr().out
    )
    for share, warned in [(0.004, True), (0.2, False)]:
        keys = [f"model.tokenizer={tmp_path / 'tokenizer'}", f"test_share={share}", "overwrite=true"]
        assert main([*command, *keys]) == 0
        assert ("Raise test_share" in capsys.readouterr().err) == warned
    for mistake, message in [("machine=1", "must be below machines"), ("ngrams.min_pmi=2", "does nothing")]:
        assert main([*command, mistake]) == 2
        assert message in capsys.readouterr().err


def test_shards_that_would_teach_little_get_a_warning(prepared, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "bertlab.data.corpus.prepare.log.warning", lambda text, share: warnings.append(text % share)
    )
    prepared(next_sentence=True)
    assert not warnings
    prepared([f"\N{SNOWMAN}{n}" for n in range(50)], out="odd", next_sentence=True)
    assert "of the tokens are unknown" in warnings[0]
    assert "100% of the pairs are random" in warnings[1]


def test_a_word_within_a_word_names_no_split(prepared, wordpiece):
    folder = prepared()
    (folder / "manifest.json").unlink()
    renamed = (folder / "train_shard_0.hdf5").rename(folder / "train_enwiki-latest_0.hdf5")
    assert open_corpus(str(folder), "train", Vocabulary.of(wordpiece)).files == [renamed]
