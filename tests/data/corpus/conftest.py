import pytest

from bertlab.data.corpus.dataset import Vocabulary
from bertlab.data.corpus.prepare import prepare
from bertlab.data.corpus.settings import CorpusSettings
from tests.data.corpus.material import byte_pair_tokenizer, invent_documents, wordpiece_tokenizer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def wordpiece():
    return wordpiece_tokenizer()


@pytest.fixture(scope="session")
def byte_pair():
    return byte_pair_tokenizer()


@pytest.fixture(scope="session", params=["wordpiece", "byte_pair"])
def either_tokenizer(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def vocabulary(wordpiece):
    return Vocabulary.of(wordpiece)


@pytest.fixture
def prepared(tmp_path, wordpiece):
    """Prepares documents, invented ones by default, and returns the folder of shards."""

    def prepared(documents=None, tokenizer=wordpiece, out="shards", **settings):
        text = tmp_path / "text.txt"
        text.write_text("\n\n".join(documents or invent_documents()), encoding="utf-8")
        prepare(CorpusSettings(input=str(text), out=str(tmp_path / out), **settings), tokenizer)
        return tmp_path / out

    return prepared
