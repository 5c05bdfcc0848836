"""A file as people save it reads like a clean one, or is refused with its cause."""

import csv
import gzip
import io
import json
import random
import re
import tracemalloc
from unittest.mock import patch

import pytest

from bertlab.data.formats.text import MAX_LINE
from bertlab.data.labels import Labels
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.data.texts import read_texts, survey
from bertlab.errors import UserError
from tests.data.workbook_files import ods_bytes, xlsx_bytes
from tests.hub_standin import parquet_bytes

LABELS = Labels(["0", "1"])
ROWS = [("The café’s soup, at last", "1"), ('She said "never"; he left', "0"), ("NA", "0"), ("null", "1")]
RECORDS = [{"text": text, "label": int(label)} for text, label in ROWS]


def table(rows=ROWS, header=("text", "label"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return out.getvalue()


def read(reader):
    return [(example.text, example.label) for example in read_texts(reader, LABELS, pairs=False)]


JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
SAVED = {
    "clean.csv": table(),
    "bom-crlf.csv": "\ufeff" + table(lineterminator="\r\n"),
    "old-mac.csv": table(lineterminator="\r"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "unmarked-utf16.csv": table().encode("utf-16-be"),
    "windows.csv": table().encode("cp1252"),
    "semicolons.csv": "sep=;\n" + table([(text, f"{label},0") for text, label in ROWS], delimiter=";"),
    "header-case.csv": table(header=(" Text ", "LABEL")),
    "title.csv": "Reviews of May,\nBy the shop, for us\n\n" + table(),
    "blank-rows.csv": table().replace("\nNA", "\n\n,\nNA") + "\n\n",
    "padded.csv": table(lineterminator=",,\n"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "joined-case.csv": table(ROWS[:2]) + table(ROWS[2:], header=("TEXT", " Label")),
    "joined-order.csv": table(ROWS[:2]) + table([row[::-1] for row in ROWS[2:]], header=("Label", "text")),
    "rows-padded.csv": table(lineterminator=",\n").replace("label,", "label"),
    "book.xlsx": xlsx_bytes({"One": [["Reviews"], [], ["text", "label"], *map(dict.values, RECORDS)]}),
    "book.ods": ods_bytes({"One": [["text", "label"], *map(dict.values, RECORDS)]}),
    "misnamed.xls": table(delimiter="\t"),
    "fasttext.txt": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "fasttext-last.txt": "".join(f"{text}\t__label__{label}\n" for text, label in ROWS),
    "listed-labels.jsonl": "".join(json.dumps({"text": a, "label": [b]}) + "\n" for a, b in ROWS),
    "all-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "excel.tsv": table(delimiter="\t"),
    "literal.tsv": "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS),
    "booleans.csv": table([(text, label == "1") for text, label in ROWS]),
    "packed.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "lines.jsonl.gz": gzip.compress(JSON_LINES.encode()),
    "array.json": json.dumps(RECORDS, indent=2),
    "last-comma.json": json.dumps(RECORDS)[:-1] + ",\n]\n",
    "nan.json": json.dumps([record | {"note": float("nan")} for record in RECORDS]),
    "array.jsonl": json.dumps(RECORDS),
    "pretty-objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "by-id.json": json.dumps(dict(enumerate(RECORDS))),
    "lists.json": json.dumps({key: [it[key] for it in RECORDS] for key in RECORDS[0]}),
    "columns.json": json.dumps({key: dict(enumerate(it[key] for it in RECORDS)) for key in RECORDS[0]}),
    "split.json": json.dumps({"columns": ["text", "label"], "data": ROWS}),
    "table.parquet": parquet_bytes(RECORDS),
    "table.parquet.gz": gzip.compress(parquet_bytes(RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_reads_the_same(reader, name):
    assert read(reader(name, SAVED[name])) == ROWS


REFUSED = {
    "nothing.csv": (" \n", "is empty"),
    "header-only.csv": ("text,label\n", "has no examples"),
    "no-records.json": ("[]", "has no examples"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    "page.json": ("\n<!DOCTYPE html><html><body>Not found</body></html>", "HTML page"),
    "book.csv": (b"PK\x03\x04rest", "Excel workbook"),
    "picture.csv": (random.Random(0).randbytes(2000), "not a text file"),
    "damaged.csv": ("text,label\nééé,1\n".encode() + b"caf\xe9,0\n", "line 3: not valid utf-8"),
    "damaged.json": (
        json.dumps(RECORDS[:1] * 3, ensure_ascii=False).encode().replace(b"\xc3", b"e", 1),
        "not valid utf-8",
    ),
    "cut.csv.gz": (gzip.compress(table().encode())[:-9], "damaged gzip"),
    "cut.parquet": (parquet_bytes(RECORDS)[:-9], "damaged Parquet"),
    "cut.json": (json.dumps(RECORDS, indent=0)[:-2], "line 17: not valid JSON .it is cut short"),
    "bad-line.jsonl": (JSON_LINES + "{oops}\n", "line 5: it is not valid JSON"),
    "half-a-character.jsonl": ('{"text": "\\ud83d", "label": 1}', "line 1: 'text' holds bytes"),
    "many-labels.jsonl": ('{"text": "a", "label": [0, 1]}', "line 1: .* task=multilabel"),
    "two-labels.txt": ("__label__0 __label__1 both\n", "line 1: .* task=multilabel"),
    "unquoted-comma.csv": ("text,label\nfine,1\nwell, no,0\n", "line 3: it has 3 cells for 2 columns"),
    "open-quote.csv": ('text,label\n"fine,1\nbad,0\n', "line 2: a quote is opened and does not close"),
    "no-header.csv": ("fine,1\nbad,0\ntext,1\nmore,0\n", "no column for the text.*'fine'"),
    "twice.csv": ("text,text,label\na,b,1\n", "2 columns named 'text'"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "deep.jsonl": ('{"text": ' + "[" * 9999 + "]" * 9999 + "}", "nested too deeply"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(reader, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=message) as error:
        read(reader(name, content))
    assert name in str(error.value)


def test_an_endless_line_is_refused(reader):
    with pytest.raises(UserError, match="longer than the limit"):
        read(reader("long.csv", "text,label\n" + "a" * (MAX_LINE + 1)))


def test_an_encoding_can_be_named(reader):
    content = "text,label\nочень хорошо,1\n".encode("cp1251")
    assert read(reader("a.csv", content, encoding="cp1251")) == [("очень хорошо", "1")]
    with pytest.raises(UserError, match=r"data\.encoding=klingon is unknown"):
        read(reader("a.csv", content, encoding="klingon"))


@pytest.mark.parametrize(
    "texts",
    [
        ['" It opens here', "and goes on", 'until here . "'],
        ['"Wholly quoted."', "Not quoted."],
        ['"Yes," he said', '"Quoted, with a comma"'],
        ['He said "no"', '"Quoted, with a comma"'],
        ['"Quoted, with a comma"', "Bare, with a comma"],
    ],
)
def test_quotes_in_a_glue_style_file_are_text(reader, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read(reader("own.tsv", content)) == [(text, "1") for text in texts]


def test_quotes_that_pair_up_across_cells_are_text(reader):
    content = 'text\tnote\tlabel\n" Go , now\the said . "\t1\n'
    assert read(reader("own.tsv", content)) == [('" Go , now', "1")]


@pytest.mark.parametrize(
    ("cells", "texts", "doubt"),
    [
        (['"a ""b"""', '"c ""d"""', '5" disk'], ['a "b"', 'c "d"', '5" disk'], None),
        (['"a ""b"""', '5" disk'], ['"a ""b"""', '5" disk'], "line 3: .* are kept"),
        (['"a ""b"""', '"plain"', "c"], ['a "b"', "plain", "c"], None),
        (['"a, b"', '"c, d"', '"e, f"', "g"], ["a, b", "c, d", "e, f", "g"], None),
        (['"a, b"', "c"], ["a, b", "c"], "line 2: .* are removed"),
        (['"a\nb"', 'a 5" disk'], ["a\nb", 'a 5" disk'], None),
    ],
)
def test_quotes_in_a_tsv_go_by_most_cells_and_a_close_call_is_pointed_out(
    reader, caplog, cells, texts, doubt
):
    content = "text\tlabel\n" + "".join(f"{cell}\t1\n" for cell in cells)
    assert read(reader("a.tsv", content)) == [(text, "1") for text in texts]
    assert re.search(doubt, caplog.text) if doubt else not caplog.text


def test_a_stray_quote_is_skipped_only_if_it_takes_no_other_row_with_it(reader):
    own = reader("a.csv", 'text,label\n"No" he said,1\nkept,0\n', skip_broken=True)
    assert (read(own), own.notes) == ([("kept", "0")], {"skipped_rows": 1})
    with pytest.raises(UserError, match="line 2: a quote is opened"):
        read(reader("a.csv", 'text,label\n"stray,1\nlost,0\n"also, lost",1\n', skip_broken=True))


def test_spaces_around_quoted_cells_go_and_those_within_stay(reader):
    content = 'text,label\n "one, ""two"" \n, """" ,three" , "1" \n'
    assert read(reader("a.csv", content)) == [('one, "two" \n, "" ,three', "1")]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-8", ROWS[0][0]),
        ("cp1252", ROWS[0][0]),
        ("cp1250", "Pociąg spóźnił się o godzinę, a obsługa była bardzo miła"),
        ("cp1251", "Поезд сегодня опоздал на час"),
    ],
)
def test_an_accent_after_a_long_plain_stretch_decides_the_encoding(reader, encoding, text):
    content = table([("plain words " * 50, "0")] * 1000 + [(text, "1")]).encode(encoding)
    assert read(reader("a.csv", content))[-1] == (text, "1")


def test_a_json_file_is_parsed_once_for_a_survey_and_its_reading(reader):
    own = reader("a.json", json.dumps({"train": RECORDS[:2], "test": RECORDS[2:]}))
    with patch.object(
        json.JSONDecoder, "raw_decode", autospec=True, side_effect=json.JSONDecoder.raw_decode
    ) as parse:
        assert (survey(own).labels.names, read(own)) == (LABELS.names, ROWS[:2])
    assert parse.call_count == 1


def test_only_a_last_row_of_sums_is_one_of_totals(reader):
    rows = [("Total", "4"), ("fine", "2"), ("total", "1")]
    assert [one.label for one in read_texts(reader("a.csv", table(rows)), None, pairs=False)] == [4, 2, 1]
    with pytest.raises(UserError, match="line 5: it is a row of totals"):
        list(read_texts(reader("a.csv", table([*rows, ("Total", "7"), ()])), None, pairs=False))


def test_damaged_utf8_breaks_only_its_row_once_the_encoding_is_named(reader):
    own = reader("a.csv", REFUSED["damaged.csv"][0], encoding="utf-8", skip_broken=True)
    assert (read(own), own.notes) == ([("ééé", "1")], {"skipped_rows": 1})


@pytest.mark.parametrize(("encoding", "notices"), [("cp1250", 1), ("utf-8", 0), ("utf-8-sig", 0)])
def test_another_encoding_than_utf8_is_shown_once_with_a_line(reader, caplog, encoding, notices):
    rows = [("OK", "1"), ("Pociąg spóźnił się o godzinę", "0"), ("Obsługa była bardzo miła", "1")]
    own = reader("a.csv", table(rows).encode(encoding))
    assert read(own) == read(own) == rows
    assert len(caplog.messages) == notices
    assert all(part in it for it in caplog.messages for part in (encoding, rows[1][0], "data.encoding"))


@pytest.mark.parametrize(
    "content",
    [
        "text,label,note\nfine,1,\nslow,0,1,\n",
        "text,label,note,seen\nfine,1,a,\nslow,0,1,,\n",
        "text,label,note,,\nfine,1,,,\nslow,0,1,,,\n",
        "text,label\nfine,1\nslow, 0,\n",
    ],
)
def test_a_row_that_an_unquoted_comma_shifted_is_not_taken_for_a_padded_one(reader, content):
    with pytest.raises(UserError, match=r"line 3: .* needs quotes"):
        read(reader("a.csv", content))


def test_a_sheet_is_chosen_by_its_header_or_by_name(reader):
    may, june = [("text", "label"), *ROWS[:2]], [("text", "label"), *ROWS[2:]]
    assert read(reader("a.xlsx", xlsx_bytes({"About": [["Notes"]], "May": may}))) == ROWS[:2]
    with pytest.raises(UserError, match=r"May, Juni.*data\.sheet"):
        read(reader("a.xlsx", xlsx_bytes({"May": may, "Juni": [("Satz", "Klasse"), *ROWS]})))
    both = xlsx_bytes({"May": may, "June": [*june, (), ("no label",)]})
    with pytest.raises(UserError, match=r"May, June.*data\.sheet"):
        read(reader("a.xlsx", both))
    with pytest.raises(UserError, match="Did you mean June"):
        read(reader("a.xlsx", both, sheet="june"))
    with pytest.raises(UserError, match="sheet 'June', row 5: its label"):
        read(reader("a.xlsx", both, sheet="June"))


NAMELESS = {
    "a.csv": table(ROWS[1:], header=ROWS[0]),
    "a.txt": table(ROWS[1:], header=ROWS[0], delimiter="\t"),
    "a.json": json.dumps(ROWS),
    "a.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
    "wrapped.json": json.dumps({"data": ROWS}),
    "splits.json": json.dumps({"valid": ROWS[:1], "train": ROWS}),
    "a.xlsx": xlsx_bytes({"One": ROWS}),
}


@pytest.mark.parametrize("name", NAMELESS)
def test_columns_without_names_get_them_from_the_settings(reader, name):
    with pytest.raises(UserError, match=r"data\.columns"):
        read(reader(name, NAMELESS[name]))
    assert read(reader(name, NAMELESS[name], names=["text", "label"])) == ROWS
    with pytest.raises(UserError, match=r"data\.columns names 3"):
        read(reader(name, NAMELESS[name], names=["id", "text", "label"]))


@pytest.mark.parametrize("name", ["clean.csv", "lines.jsonl", "table.parquet"])
def test_settings_that_do_not_apply_to_a_file_are_reported(reader, caplog, name):
    assert read(reader(name, SAVED[name], names=["label", "text"], sheet="May")) == ROWS
    assert "data.columns does not apply" in caplog.text
    assert "data.sheet does not apply" in caplog.text


def test_a_file_of_several_splits_gives_each_its_own_rows_and_digest(save):
    path = str(save("a.json", json.dumps({"train": RECORDS[:2], "validation": RECORDS[2:]})))
    train, dev, test = (open_files(path, split=split) for split in ("train", "dev", "test"))
    assert (read(SplitReader(train)), read(SplitReader(dev))) == (ROWS[:2], ROWS[2:])
    assert train.fingerprint() != dev.fingerprint()
    with pytest.raises(UserError, match=r"no test split\. It has train, validation"):
        read(SplitReader(test))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["big.tsv", "big.jsonl"])
def test_a_file_of_lines_is_not_held_in_memory(reader, name):
    rows = [('a "long" text ' * 200, "1")] * 5000
    lines = "".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows)
    content = lines if name.endswith("jsonl") else table(rows, delimiter="\t")
    examples = read_texts(reader(name, content, encoding="utf-8"), LABELS, pairs=False)
    tracemalloc.start()
    try:
        assert sum(1 for _ in examples) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < len(content) / 4
    finally:
        tracemalloc.stop()
