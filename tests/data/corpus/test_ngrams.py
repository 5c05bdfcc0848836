from random import Random

import numpy as np
import pytest

from bertlab.data.corpus.dataset import Masking, Vocabulary, open_corpus
from bertlab.data.corpus.ngrams import NgramMatcher, mine_ngrams, read_ngrams
from bertlab.errors import UserError
from tests.data.corpus.material import WORDS, datasets, load_all, original_ids

NGRAMS = ["new york", "new york city", "river", "old walking"]


def test_matches_are_whole_words_within_one_row(either_tokenizer):
    lines = ["new york city, new yorker, renew york", "old walking river new", " york"]
    rows = either_tokenizer(lines, add_special_tokens=False).input_ids
    ids, lengths = np.concatenate(rows), list(map(len, rows))
    found = NgramMatcher(NGRAMS, either_tokenizer).match(ids, lengths)
    assert (found.ids.tolist(), found.counts.tolist()) == ([0, 1, 3, 2], [2, 2, 0])
    spelled = [either_tokenizer.decode(ids[start:stop]).strip() for start, stop in found.spans]
    assert spelled == [NGRAMS[number] for number in found.ids]
    assert NgramMatcher(NGRAMS, either_tokenizer, limit=1).match(ids, lengths).ids.tolist() == [0, 3]


def test_matches_do_not_depend_on_hidden_tokens(either_tokenizer):
    matcher, random = NgramMatcher(NGRAMS, either_tokenizer, limit=1000), np.random.default_rng(0)
    ids = np.array(either_tokenizer(" new york city rivers old walking river" * 50).input_ids)
    hidden = np.flatnonzero(random.random(len(ids)) < 0.2)
    other = ids.copy()
    other[hidden] = random.permutation(ids[hidden])
    found = matcher.match(ids, [len(ids)], hidden)
    assert len(found.ids) > 50
    assert all(map(np.array_equal, found, matcher.match(other, [len(ids)], hidden)))


def test_unknown_words_match_nothing(wordpiece):
    matcher, ids = NgramMatcher(["新", "river", "River"], wordpiece), wordpiece("旧").input_ids
    assert matcher.unmatchable == ["新", "River"]
    assert matcher.match(ids, [len(ids)]).counts.tolist() == [0]


def test_shards_with_ngrams(prepared, tmp_path, either_tokenizer):
    (tmp_path / "list.txt").write_text("\n".join(NGRAMS))
    folder = prepared(tokenizer=either_tokenizer, ngrams={"file": str(tmp_path / "list.txt")})
    corpus = open_corpus(str(folder), "train", Vocabulary.of(either_tokenizer))
    assert corpus.ngrams == NGRAMS == read_ngrams(folder / "ngrams.txt")
    matcher = NgramMatcher(corpus.ngrams, either_tokenizer, corpus.ngram_limit)
    for mode in ("token", "word", "stored"):
        batch = load_all(corpus, Masking(mode))
        ids, predicted = original_ids(batch), set(batch.positions)
        found = matcher.match(batch.tokens[0], batch.segment_lengths.sum(axis=1), batch.positions)
        assert {0, 2, 3} <= set(found.ids)
        for number, (start, stop) in zip(found.ids, found.spans, strict=True):
            assert either_tokenizer.decode(ids[start:stop]).strip() == NGRAMS[number]
            assert predicted.isdisjoint(range(start, stop))

    shard = datasets(folder / "train_shard_0.hdf5")
    is_filled = shard["Ngram_attention_mask"] == 1
    assert np.array_equal(shard["input_Ngram_ids"][is_filled], found.ids)
    row_starts = np.cumsum([0, *batch.segment_lengths.sum(axis=1)])
    rows, _, columns = np.nonzero(shard["Ngram_position_matrix"].transpose(0, 2, 1))
    assert np.array_equal(row_starts[rows] + columns, np.concatenate([range(*it) for it in found.spans]))


def test_mining_finds_the_planted_phrases():
    random = Random(0)
    phrases = ["Heart Rate"] * 40 + ["blood cell count"] * 20 + ["rare pair"] * 3 + ["kept, apart"] * 30
    documents = [" ".join([*random.choices(WORDS, k=30), it, *random.choices(WORDS, k=9)]) for it in phrases]
    found = mine_ngrams(documents, min_count=6, min_pmi=2, normalize=str.lower)
    assert found == ["heart rate", "blood cell count"]


def test_a_blank_line_would_shift_the_ids(tmp_path):
    (tmp_path / "list.txt").write_text("a b\n\nc\n\n")
    with pytest.raises(UserError, match="line 2: blank"):
        read_ngrams(tmp_path / "list.txt")
