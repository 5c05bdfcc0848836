import numpy as np
import pytest
from transformers import AutoTokenizer, BertTokenizer

from bertlab.data.corpus.dataset import Masking, Vocabulary, open_corpus
from bertlab.data.corpus.prepare import prepare
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.errors import UserError
from tests.data.corpus.material import load_all, original_ids

pytestmark = pytest.mark.real_data


@pytest.fixture(scope="module")
def bert(real_data):
    return AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "targets"), [("nsp", 2003), ("no-nsp", 1540)])
def test_older_shards_open_with_any_copy_of_their_vocabulary(real_data, bert, name, targets):
    vocabulary = Vocabulary.of(AutoTokenizer.from_pretrained("google/bert_uncased_L-2_H-128_A-2"))
    assert vocabulary.fingerprint == Vocabulary.of(bert).fingerprint
    corpus = open_corpus(str(real_data / "hdf5-legacy" / name), "test", vocabulary)
    assert len(load_all(corpus, Masking("stored")).targets) == targets
    assert corpus.has_pairs == (name == "nsp")


def test_ernie_demo(real_data, bert):
    folder = real_data / "ernie-demo"
    entries = [line.split("\t") for line in (folder / "vocab.txt").read_text("utf-8").split("\n") if line]
    vocabulary = Vocabulary.of(BertTokenizer(vocab={token: int(number) for token, number in entries}))
    batch = load_all(open_corpus(str(folder), "train", vocabulary), Masking("span"))
    assert (len(batch.next_sentence), batch.next_sentence.sum()) == (400, 252)
    assert len(open_corpus(str(folder), "test", vocabulary)) == 100
    with pytest.raises(UserError, match=r"demo_train_set\.gz, row 1: it does not start"):
        open_corpus(str(folder), "train", Vocabulary.of(bert))


def test_wikipedia_loses_no_token(real_data, bert, tmp_path):
    files = sorted((real_data / "corpus" / "wikipedia").glob("A[A-F]*"))
    prepare(CorpusSettings(input=list(map(str, files)), out=str(tmp_path), test_share=0), bert)
    ids = original_ids(load_all(open_corpus(str(tmp_path), "train", Vocabulary.of(bert)), Masking("stored")))
    expected = bert([file.read_text("utf-8") for file in files], add_special_tokens=False).input_ids
    is_text = ~np.isin(ids, [bert.cls_token_id, bert.sep_token_id])
    assert np.array_equal(np.sort(ids[is_text]), np.sort(np.concatenate(expected)))
