import json
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest

from bertlab.data.corpus import shards
from bertlab.data.corpus import validate as inspection
from bertlab.data.corpus.dataset import BlockShuffle, Masking, Vocabulary, open_corpus
from bertlab.data.sources import SplitNotFound
from bertlab.errors import UserError
from tests.data.corpus.material import (
    invent_documents,
    load_all,
    original_ids,
    split_rows,
    wordpiece_tokenizer,
)

FRESH = ["token", "word", "span"]


def write_older_shard(path, rows=60, **changes):
    """As the older tools write it: h5py's own chunks, and no attributes."""
    row = {
        "input_ids": [1, 3, 6, 2, 8, 2, 0, 0],
        "input_mask": [1, 1, 1, 1, 1, 1, 0, 0],
        "segment_ids": [0, 0, 0, 0, 1, 1, 0, 0],
        "masked_lm_positions": [1, 4, 0],
        "masked_lm_ids": [5, 7, 0],
        "next_sentence_labels": 1,
    } | changes
    with h5py.File(path, "w") as file:
        for name, value in row.items():
            if value is not None:
                file.create_dataset(name, data=np.array([value] * rows, dtype=np.int32), compression="gzip")
    return str(path)


@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_has_every_row_once_however_it_is_cut(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 40, size=random.integers(1, 200))
    whole = BlockShuffle(sizes).rows(seed, 3, 0, sizes.sum())
    assert sorted(whole) == list(range(sizes.sum()))
    cuts = [0, *sorted(random.integers(sizes.sum(), size=9)), sizes.sum() + 5]
    parts = [BlockShuffle(sizes).rows(seed, 3, cuts[part], cuts[part + 1]) for part in range(10)]
    assert np.array_equal(np.concatenate(parts), whole)
    assert (BlockShuffle(sizes).rows(seed, 4, 0, sizes.sum()) == whole).mean() < 0.1
    assert (BlockShuffle(sizes).rows(seed + 1, 3, 0, sizes.sum()) == whole).mean() < 0.1


def test_an_epoch_mixes_blocks_and_reads_each_once(prepared, vocabulary, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_ROWS", 16)
    corpus = open_corpus(str(prepared(max_length=12, shard_mb=0.02)), "train", vocabulary)
    reads, read = Counter(), shards.read_columns

    def counted(file, start, stop):
        reads[file.filename, start] += 1
        return read(file, start, stop)

    monkeypatch.setattr(shards, "read_columns", counted)
    for start in range(0, len(corpus), 50):
        corpus.load(corpus.epoch_rows(0, 0, start, start + 50), Masking("token"), 0, 0)
    assert len(reads) > 64
    assert set(reads.values()) == {1}
    assert {corpus.file_of(row) for row in corpus.epoch_rows(0, 0, 0, 200)} == set(range(len(corpus.files)))


@pytest.mark.slow
@pytest.mark.parametrize("mode", FRESH)
def test_masking_statistics(prepared, either_tokenizer, mode):
    vocabulary = Vocabulary.of(either_tokenizer)
    corpus = open_corpus(str(prepared(invent_documents(300), either_tokenizer)), "train", vocabulary)
    batch = load_all(corpus, Masking(mode, rate=0.2))
    shown = batch.tokens[0, batch.positions]
    assert (shown == vocabulary.mask_id).mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == batch.targets).mean() == pytest.approx(0.1, abs=0.012)
    assert np.isin(batch.targets, vocabulary.ordinary_ids).all()
    assert np.isin(shown[shown != vocabulary.mask_id], vocabulary.ordinary_ids).all()
    assert np.array_equal(original_ids(batch), original_ids(load_all(corpus, Masking("stored"))))

    predicted = np.isin(np.arange(batch.tokens.shape[1]), batch.positions)
    rows = split_rows(predicted, batch)
    assert all(map(any, rows))
    long_rows = [row[1:-1] for row in rows if len(row) > 60]  # One span can exceed a short row's quota.
    assert np.concatenate(long_rows).mean() == pytest.approx(0.2, abs=0.004)
    assert np.mean([row[:10] for row in long_rows]) == pytest.approx(0.2, abs=0.03)
    is_start = vocabulary.word_starts(original_ids(batch))
    cuts_a_word = (predicted[1:] != predicted[:-1]) & ~is_start[1:]
    assert cuts_a_word.any() == (mode == "token")
    words = predicted[is_start]
    assert (words[1:][words[:-1]].mean() > 0.5) == (mode == "span")


def test_word_starts(either_tokenizer):
    ids = np.array(either_tokenizer(" walking(rivers), old").input_ids)
    starts = np.flatnonzero(Vocabulary.of(either_tokenizer).word_starts(ids))
    words = [either_tokenizer.decode(word).strip() for word in np.split(ids, starts[1:])[1:-1]]
    assert words == ["walking", "(", "rivers", ")", ",", "old"]


@pytest.mark.parametrize("mode", FRESH)
def test_masks_follow_from_seed_epoch_and_row_alone(prepared, vocabulary, mode):
    corpus = open_corpus(str(prepared(shard_mb=0.01, next_sentence=True)), "train", vocabulary)

    def masked(corpus, rows, seed=1, epoch=2):
        batch = corpus.load(rows, Masking(mode), seed, epoch)
        assert np.array_equal(corpus.lengths(rows), batch.segment_lengths.sum(axis=1))
        return split_rows(batch.tokens[0], batch)

    rows = corpus.epoch_rows(0, 0, 0, 30)
    together, copy = masked(corpus, rows), pickle.loads(pickle.dumps(corpus))
    assert together == [masked(copy, [row])[0] for row in rows]
    assert masked(corpus, rows, epoch=3) != together != masked(corpus, rows, seed=2)


def test_an_older_shard(tmp_path, vocabulary):
    write_older_shard(tmp_path / "pretraining_training_0.hdf5", rows=3)
    with pytest.raises(SplitNotFound, match="no test shards"):
        open_corpus(str(tmp_path), "test", vocabulary)
    write_older_shard(tmp_path / "pretraining_test_0.hdf5", rows=2)
    assert len(open_corpus(str(tmp_path / "*.hdf5"), "train", vocabulary)) == 3
    batch = load_all(open_corpus(str(tmp_path), "test", vocabulary), Masking("stored"))
    assert batch.tokens.tolist() == [[1, 3, 6, 2, 8, 2] * 2, [0, 0, 0, 0, 1, 1] * 2]
    assert (batch.positions.tolist(), batch.targets.tolist()) == ([1, 4, 7, 10], [5, 7, 5, 7])
    assert (batch.segment_lengths.tolist(), batch.next_sentence.tolist()) == ([[4, 2]] * 2, [1, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input_ids": [9, 3, 6, 2, 8, 2, 0, 0]}, r"row 1: it does not start with the \[CLS\]"),
        ({"input_ids": [1, 3, 6, 2, 8, 9, 0, 0]}, r"does not end with the \[SEP\]"),
        ({"input_ids": [1, 9, 6, 2, 8, 2, 0, 0]}, r"not masked with the \[MASK\]"),
        ({"masked_lm_ids": [5, 9000, 0]}, "an id is not among"),
        ({"masked_lm_positions": [1, 7, 0]}, "outside the row"),
        ({"input_mask": [1, 1, 0, 1, 1, 1, 0, 0]}, "input_mask is not ones"),
        ({"segment_ids": [0, 1, 0, 0, 1, 1, 0, 0]}, "goes back"),
        ({"segment_ids": [0, 0]}, "segment_ids holds"),
        ({"next_sentence_labels": 2}, "neither 0 nor 1"),
        ({"masked_lm_ids": None}, "no dataset masked_lm_ids"),
        ({"next_sentence_labels": None}, "differ in their next-sentence labels"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, vocabulary, changes, message):
    write_older_shard(tmp_path / "train_shard_0.hdf5")
    write_older_shard(tmp_path / "train_shard_1.hdf5", **changes)
    with pytest.raises(UserError, match=rf"train_shard_1\.hdf5.*{message}"):
        open_corpus(str(tmp_path), "train", vocabulary)


def test_damage_inside_a_shard_is_found_even_after_a_clean_check(prepared, vocabulary, cache, monkeypatch):
    monkeypatch.setattr(inspection, "_REMEMBER_FROM_BYTES", 0)
    path = prepared() / "train_shard_0.hdf5"
    assert len({open_corpus(str(path), "train", vocabulary).digest for _ in range(2)}) == 1
    assert len(list(cache.rglob("*.json"))) == 1
    with h5py.File(path) as file:
        chunk = file["input_ids"].id.get_chunk_info(0)
    with path.open("r+b") as file:
        file.seek(chunk.byte_offset + chunk.size // 2)
        file.write(b"damage")
    with pytest.raises(UserError, match=r"train_shard_0\.hdf5 is damaged"):
        open_corpus(str(path), "train", vocabulary)


def test_a_wrong_tokenizer_or_format_is_named(prepared, tmp_path, vocabulary):
    folder, other = prepared(), Vocabulary.of(wordpiece_tokenizer(["[unused0]"]))
    with pytest.raises(UserError, match="whose vocabulary is not that of"):
        open_corpus(str(folder), "train", other)
    with pytest.raises(UserError, match=r"\[unused\] placeholders"):
        open_corpus(write_older_shard(tmp_path / "older.hdf5"), "train", other)
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="needs a newer bertlab"):
        open_corpus(str(folder), "train", vocabulary)
