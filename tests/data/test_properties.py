"""Seeded random tables: whatever is written reads back equal, and damage is either harmless or named."""

import csv
import gzip
import io
import json
from functools import partial
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bertlab.data.labels import Labels
from bertlab.data.texts import read_texts
from bertlab.errors import UserError
from tests.data.workbook_files import ods_bytes, xlsx_bytes

LABELS = Labels(["0", "1"])
SENTENCES = {
    "cp1252": ["Le marché ouvre très tôt à l’aube", "Die Brücke über den Fluß ist schön"],
    "cp1250": ["Pociąg spóźnił się dziś o godzinę", "Książka leży na żółtym stole"],
    "cp1251": ["Поезд сегодня опоздал на час", "Книга лежит на жёлтом столе"],
    "cp1254": ["Tren bugün bir saat gecikmiş", "Kitap sarı masanın üstünde değil"],
    "gb18030": ["今天的火车晚点了一个小时", "那本书放在黄色的桌子上"],
    "cp932": ["今日は電車が一時間遅れました", "その本は黄色い机の上にあります"],
    "cp949": ["오늘 기차가 한 시간 늦었습니다", "그 책은 노란 책상 위에 있습니다"],
}
ANY_SCRIPT = [*(sentences[0] for sentences in SENTENCES.values()), "Fine 🙂", "plain"]
ENCODINGS = [*SENTENCES, "utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]


def random_table(rng, sentences):
    """Columns in any order, and texts with every character that some format treats specially."""
    names = rng.sample(["text", "label", "note"], 3)

    def record():
        # A cell with both a tab and a line break can look exactly like two rows of a TSV file.
        marks = rng.choices(' ",;|\\[{<&' + rng.choice("\t\n"), k=rng.randrange(5))
        text = rng.choice(sentences) + "".join(marks) + rng.choice(sentences)
        cells = {"text": text, "label": rng.randrange(2), "note": rng.choice(["", "seen"])}
        return {name: cells[name] for name in names}

    return [record() for _ in range(rng.randint(3, 8))]


def grid(records):
    return [list(records[0]), *(list(record.values()) for record in records)]


def delimited(delimiter, records, rng):
    out = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
    line_end = rng.choice(["\n", "\r\n"])
    csv.writer(out, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows(grid(records))
    return out.getvalue()


def parquet(records, _):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out, write_page_checksum=True)
    return out.getvalue()


dumps = partial(json.dumps, ensure_ascii=False)
TEXT_WRITERS = {
    "commas.csv": partial(delimited, ","),
    "semicolons.csv": partial(delimited, ";"),
    "bars.txt": partial(delimited, "|"),
    "tabs.tsv": partial(delimited, "\t"),
    "lines.jsonl": lambda records, _: "".join(dumps(record) + "\n" for record in records),
    "array.json": lambda records, rng: dumps(records, indent=rng.choice([None, 1])),
    "wrapped.json": lambda records, _: dumps({"data": records}),
}
WRITERS = TEXT_WRITERS | {
    "table.parquet": parquet,
    "book.xlsx": lambda records, _: xlsx_bytes({"One": grid(records)}),
    "book.ods": lambda records, _: ods_bytes({"One": grid(records)}),
    "packed.csv.gz": lambda records, rng: gzip.compress(delimited(",", records, rng).encode(), mtime=0),
}


def read(reader):
    return [(example.text, int(example.label)) for example in read_texts(reader, LABELS, pairs=False)]


def expected(records):
    return [(record["text"], record["label"]) for record in records]


@pytest.mark.parametrize("name", WRITERS)
def test_any_table_reads_back_equal(reader, name):
    rng = Random(name)
    for encoding in ENCODINGS * 3:
        records = random_table(rng, SENTENCES.get(encoding, ANY_SCRIPT))
        content = WRITERS[name](records, rng)
        content = content.encode(encoding) if name in TEXT_WRITERS else content
        assert read(reader(name, content)) == expected(records), encoding


def mutations(content, rng):
    """Each changes, adds or removes one byte."""
    for _ in range(120):
        place, byte = rng.randrange(len(content)), bytes([rng.choice(b'",;\t\n[]{}:0\xff\x00')])
        yield (
            content[:place]
            + rng.choice([byte, byte + content[place : place + 1], b""])
            + content[place + 1 :]
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_damaged_file_gives_the_same_rows_or_a_message(reader, name):
    """Without a checksum, a changed byte within a cell is just another text. It must not spread."""
    rng = Random(name)
    records = random_table(rng, ANY_SCRIPT)
    content, rows, refusals = WRITERS[name](records, rng), expected(records), 0
    for damaged in mutations(content.encode() if name in TEXT_WRITERS else content, rng):
        try:
            found = read(reader(name, damaged))
        except UserError as error:
            assert name in str(error)
            refusals += 1
        else:
            changed = sum(row != right for row, right in zip(found, rows, strict=True))
            assert changed <= (name in TEXT_WRITERS), damaged
    assert refusals > 10
