import gzip

import numpy as np
import pytest

from bertlab.data.corpus.dataset import Masking, open_corpus
from bertlab.errors import UserError
from tests.data.corpus.material import load_all, split_rows, texts


def line(first=(5, 6, 7), second=(8, 9, 10), label=1):
    """Each text is made of spans of three tokens."""
    ids = [1, *first, 2, *second, 2]
    types = [0] * (len(first) + 2) + [1] * (len(second) + 1)
    spans = [-1, *[0, 1, 1] * (len(first) // 3), -1, *[0, 1, 1] * (len(second) // 3), -1]
    return ";".join(" ".join(map(str, field)) for field in (ids, types, range(len(ids)), spans, [label]))


@pytest.fixture
def listed(tmp_path, vocabulary):
    def listed(*files, probability=1.1, **options):
        for number, lines in enumerate(files):
            (tmp_path / f"part{number}.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
        entries = (f"part{number}.gz\t{probability}\n" for number in range(len(files)))
        (tmp_path / "train_filelist").write_text("".join(entries))
        return open_corpus(str(tmp_path), "train", vocabulary, **options)

    return listed


def test_rows_and_reversed_labels(listed):
    corpus = listed([line(label=1)] * 600 + [line([11] * 9, label=0)])
    batch = corpus.load([0, 600], Masking("span"), 0, 0)
    assert texts(batch) == [([5, 6, 7], [8, 9, 10]), ([11] * 9, [8, 9, 10])]
    assert batch.next_sentence.tolist() == [0, 1]
    assert [file.name for file in corpus.files] == ["part0.gz"]


def test_a_file_is_converted_once_for_each_content(listed, cache):
    listed([line()])
    (shard,) = cache.rglob("*.hdf5")
    inode = shard.stat().st_ino
    assert len(listed([line()], [line(), line()])) == 3
    assert shard.stat().st_ino == inode


def test_each_file_and_epoch_is_masked_by_span_or_by_token(listed):
    corpus = listed([line()] * 20, [line()] * 20, probability=0.3)
    by_span = []
    for epoch in range(200):
        batch = load_all(corpus, Masking("span"), epoch=epoch)
        sizes = np.bincount(batch.positions // 9).reshape(2, 20)  # One unit per row: a span, or a token.
        assert (sizes == sizes[:, :1]).all()
        by_span.append(sizes[:, 0] == 3)
    assert np.mean(by_span) == pytest.approx(0.3, abs=0.07)
    assert np.all(by_span, axis=1).mean() == pytest.approx(0.09, abs=0.06)


def test_generated_negatives(listed, vocabulary):
    pairs = [([n] * 3 * (1 + n % 2), [n] * 3 * (1 + n % 3)) for n in range(5, 150)]
    corpus, masking = listed([line(*pair) for pair in pairs]), Masking("span", negatives=True)
    batch = load_all(corpus, masking, 1, 2)
    for (first, second), pair, is_random in zip(texts(batch), pairs, batch.next_sentence, strict=True):
        assert first == pair[0]
        assert second == pairs[second[0] - 5][1]
        assert (second != pair[1]) == is_random
    assert batch.next_sentence.mean() == pytest.approx(0.5, abs=0.12)
    rows = split_rows(batch.tokens[0], batch)
    assert rows == [corpus.load([row], masking, 1, 2).tokens[0].tolist() for row in range(len(corpus))]
    assert corpus.lengths(np.arange(len(corpus)), masking, 1, 2).tolist() == list(map(len, rows))


def test_a_negative_is_cut_to_the_longest_row(listed):
    corpus = listed([line([5] * 9, [5] * 3), line([6] * 3, [6] * 9)])
    batches = [corpus.load([0], Masking("token", negatives=True), 0, epoch) for epoch in range(20)]
    assert {tuple(texts(batch)[0][1]) for batch in batches} == {(5, 5, 5), (6, 6, 6)}
    assert {batch.tokens[0, -1] for batch in batches} == {2}


def test_maskings_that_the_data_cannot_serve(listed):
    corpus = listed([line(), line(label=0)])
    with pytest.raises(UserError, match="stores no masks"):
        corpus.check(Masking("stored"))
    with pytest.raises(UserError, match=r"1 of the 2 in .*part0\.gz are negatives already"):
        corpus.check(Masking("span", negatives=True))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("1 5 2;0 0 1", "ERNIE's data has 5 fields"),
        (line().replace("5 6", "5"), "the first four fields must be equally long"),
        (line().replace("5 6", "5 x"), "the first four fields must be equally long lists of integers"),
        (line(label=2), "the label is '2'"),
        (line().replace(";0 0 0", ";0 1 0"), "the sentence ids"),
        (line([5] * 30), "36 tokens, but the limit is 32"),
    ],
)
def test_a_bad_line_is_named(listed, bad, message):
    with pytest.raises(UserError, match=rf"part0\.gz, line 3: {message}"):
        listed([line(), "", bad, line()], max_length=32)


def test_a_bad_list_is_named(tmp_path, vocabulary):
    for entry, message in [("part.gz", "PATH<TAB>MASK_WORD_PROB"), ("absent.gz\t1", "no file absent")]:
        (tmp_path / "list").write_text(entry)
        with pytest.raises(UserError, match=f"list, line 1: .*{message}"):
            open_corpus(str(tmp_path / "list"), "train", vocabulary)
