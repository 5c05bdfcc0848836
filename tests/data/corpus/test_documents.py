import gzip
import json
from random import Random

import pandas as pd
import pytest

from bertlab.data.corpus import documents
from bertlab.data.corpus.rows import split_sentences
from bertlab.data.corpus.settings import CorpusSettings
from bertlab.errors import UserError
from tests.data.workbook_files import xlsx_bytes
from tests.hub_standin import HubStandin, parquet_bytes

EXPECTED = ["Café one.\nSecond line.", "Two."]
PLAIN = "Café one.\nSecond line.\n \n\nTwo.\n"
RECORDS = [{"id": number, "text": text} for number, text in enumerate(EXPECTED)]
JSON_LINES = "".join(f"{json.dumps(record)}\n" for record in RECORDS)
WIKI = '<doc id="1" title="A">\nCafé one.\n\nSecond line.\n</doc>\n<doc id="2" title="B">\nTwo.\n</doc>\n'


@pytest.fixture
def read(tmp_path):
    def read(files, location="in", **settings):
        for name, content in files.items():
            path = tmp_path / "in" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        out = str(tmp_path / "in" / "shards")
        return list(documents.Documents(CorpusSettings(input=str(tmp_path / location), out=out, **settings)))

    return read


FORMS = {
    "a.txt": PLAIN,
    "windows.txt": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "marked.txt": PLAIN.encode("utf-16"),
    "unmarked.txt": PLAIN.encode("utf-16-le"),
    "a.txt.gz": gzip.compress(PLAIN.encode()),
    "a.jsonl": JSON_LINES,
    "a.json": json.dumps(RECORDS),
    "a.parquet": parquet_bytes(RECORDS),
    "a.csv": pd.DataFrame(RECORDS).to_csv(index=False),
    "usual.tsv": pd.DataFrame(RECORDS).set_axis(["id", "Body"], axis=1).to_csv(sep="\t").encode("utf-16"),
    "AA/wiki_00": WIKI,
    "AA/wiki_01": JSON_LINES,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(read, name):
    assert read({name: FORMS[name]}) == EXPECTED


def test_a_document_per_line_or_file(read):
    assert read({"a.txt": PLAIN}, document_per="line") == ["Café one.", "Second line.", "Two."]
    assert read({"10.txt": "c", "2.txt": "a\n\nb"}, "in/[0-9]*", document_per="file") == ["a\nb", "c"]


def test_files_keep_the_order_that_stored_shards_were_made_in(read):
    assert read({"a10.txt": "c", "a2.txt": "b", "a.txt": "a"}) == ["a", "b", "c"]


def test_an_endless_document_is_parted_without_loss(read, monkeypatch):
    monkeypatch.setattr(documents, "LONGEST_DOCUMENT", 6)
    assert read({"a.txt": "one\ntwo\nthree\nfour\nfive"}) == ["one\ntwo", "three\nfour", "five"]


def test_stray_files_are_skipped_by_name(read, caplog):
    strays = {"noise.bin": Random(0).randbytes(5000), "a.pdf": "%PDF-1.4", "empty.txt": "", "README.md": "Hi"}
    assert read({"a.txt": PLAIN, "shards/ngrams.txt": "own output", **strays}) == EXPECTED
    assert [name for name in strays if name not in caplog.text] == []
    with pytest.raises(UserError, match=r"noise\.bin is not a text file"):
        read({}, "in/noise.bin")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', r"a\.jsonl, line 2: it is not valid JSON"),
        ("a.jsonl", '{"prose": "a"}\n', "columns are 'prose'. Name the right one with data.text="),
        ("a.jsonl", '{"text": ["a"]}\n', "line 1: 'text' should be one text"),
        ("a.txt", "é é é\nb".encode() + b"\xff", r"a\.txt, line 2: not valid utf-8.*data\.encoding="),
        ("a.gz", gzip.compress(PLAIN.encode())[:-12], "damaged gzip"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: it has 3 cells"),
    ],
    ids=["json", "column", "list", "bytes", "gzip", "table"],
)
def test_text_that_cannot_be_read_stops_the_command(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read({name: content})


def test_named_encoding_and_column(read):
    content = '{"body": "Совсем другой"}\n'.encode("cp1251")
    assert read({"a.jsonl": content}, encoding="cp1251", text_column="body") == ["Совсем другой"]


def test_a_detected_encoding_is_shown_once_for_all_its_files(read, caplog):
    texts = ["Совсем другой текст", "Вечером пошёл сильный дождь"]
    assert read({f"{number}.txt": text.encode("cp1251") for number, text in enumerate(texts)}) == texts
    (message,) = caplog.messages
    assert all(part in message for part in ("cp1251", texts[0], "set data.encoding"))


TICKETS = [["Café one.", "Second line."], ["", "Two."], ["", ""]]
NAMED = pd.DataFrame(TICKETS, columns=["Subject", "Details"])


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv", "Tickets, March\n\n" + NAMED.to_csv(index=False, sep=";"), {}),
        ("a.txt", NAMED.to_csv(index=False, sep="\t"), {}),
        ("a.csv", NAMED.to_csv(index=False, header=False), {"columns": ["subject", "details"]}),
        ("a.json", NAMED.to_json(orient="values"), {"columns": ["subject", "details"]}),
        ("a.xlsx", xlsx_bytes({"old": [["text"], ["x"]], "new": [[*NAMED], *TICKETS]}), {"sheet": "new"}),
    ],
    ids=["title", "text", "headless", "lists", "workbook"],
)
def test_the_columns_of_any_table_are_joined(read, name, content, settings):
    assert read({name: content}, text_column=["subject", "details"], **settings) == EXPECTED


def test_plain_text_has_no_column(read):
    with pytest.raises(UserError, match="text_column and sheet are for tables"):
        read({"a.txt": PLAIN}, text_column="body")


def test_a_hub_data_set(tmp_path, monkeypatch):
    with HubStandin(tmp_path / "hub") as hub:
        hub.connect(monkeypatch)
        hub.add_dataset("owner/texts", {"default/train": RECORDS})
        settings = CorpusSettings(input="hf://datasets/owner/texts", out=str(tmp_path))
        assert list(documents.Documents(settings)) == EXPECTED


def test_sentences():
    found = split_sentences("Title\nDr. Lee came. She sat down.\n你好。再见。", "en")
    assert found == ["Title", "Dr. Lee came.", "She sat down.", "你好。", "再见。"]
    assert split_sentences("A long line goes on. " * 9000, "en") == ["A long line goes on."] * 9000
