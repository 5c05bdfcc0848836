"""Every way to write down entities, against seqeval's reading of tags and against the text itself."""

import json
import random

import datasets
import pandas as pd
import pytest
from seqeval.metrics.sequence_labeling import get_entities

from bertlab.data.columns import Columns
from bertlab.errors import UserError
from bertlab.tasks.tagging.reader import read_entities, survey_types
from bertlab.tasks.tagging.tags import Scheme, entities_in, iob2_tags
from tests.data.workbook_files import xlsx_bytes

TEXT = "Ada Byron saw New York Oslo"
FOUND = [("PER", "Ada Byron"), ("LOC", "New York"), ("LOC", "Oslo")]
SPANS = [[0, 9, "PER"], [14, 22, "LOC"], [23, 27, "LOC"]]
IOB2 = ["B-PER", "I-PER", "O", "B-LOC", "I-LOC", "B-LOC"]
NUMBERING = ["O", "B-LOC", "I-LOC", "B-PER", "I-PER"]


def columns(tags, form="{word}\t{tag}"):
    pairs = enumerate(zip(TEXT.split(), tags.split() if isinstance(tags, str) else tags, strict=True), 1)
    return "".join(form.format(n=n, word=word, tag=tag) + "\n" for n, (word, tag) in pairs)


def studio(text, spans, /, **more):
    values = [{"start": a, "end": b, "labels": [name], **more} for a, b, name in spans]
    results = [{"value": value} for value in [*values, {"choices": ["fine"]}]]
    return json.dumps(
        [{"data": {"text": text}, "annotations": [{"result": results}, {"was_cancelled": True}]}]
    )


def found(reader, numbering=NUMBERING):
    examples = read_entities(reader, None, numbering)
    return [[(name, one.text[start:end]) for name, start, end in one.entities] for one in examples]


FORMS = {
    "iob2.conll": columns(IOB2),
    "word a row.csv": "tokens,ner_tags\n" + columns(IOB2, "{word},{tag}"),
    "multiconer.conll": "# id 7\tdomain=en\n" + columns(IOB2, "{word} _ _ {tag}"),
    "iob1.txt": "-DOCSTART- -X- O O\n\n" + columns("I-PER I-PER O I-LOC I-LOC B-LOC", "{word} NN B-NP {tag}"),
    "bioes.tsv": "word\ttag\n" + columns("B-PER E-PER O B-LOC E-LOC S-LOC") + "\t\n",
    "bilou.train": "\ufeff" + columns("B-PER L-PER O B-LOC L-LOC U-LOC").replace("\n", " \r\n"),
    "numbered.iob2": "# text = Ada\n" + columns(IOB2, "{n}\t{word}\t{tag}\t-"),
    "suffixes.txt": columns("PER-B PER-I O LOC-B LOC-I LOC-B"),
    "newdoc.conll": "# newdoc\n# from the news\n#begin document (a)\n" + columns(IOB2, "{word} {tag}"),
    "source.tsv": "#\tthe news\t[May]\n" + columns(IOB2, "{n}\t{word}\t{tag}"),
    "note.conll": "# checked\n" + columns(IOB2, "{word} {tag}"),
    "nested.tsv": columns([f"{tag}\t{'B-GIVEN' if tag == 'B-PER' else 'O'}" for tag in IOB2]),
    "tags-first.txt": columns(IOB2, "{tag}\t{word}"),
    "quoted.tsv": columns(IOB2, '"{word}"\t"{tag}"'),
    "by-type.jsonl": json.dumps(
        {
            "text": TEXT,
            "label": {"PER": {"Ada Byron": [[0, 8]]}, "LOC": {"Oslo": [[23, 26]], "New York": [[14, 22]]}},
        }
    ),
    "inclusive.jsonl": json.dumps(
        {
            "text": TEXT,
            "entities": [
                {"start_idx": a, "end_idx": b - 1, "type": c, "entity": TEXT[a:b]} for a, b, c in SPANS
            ],
        }
    ),
    "names.jsonl": json.dumps({"tokens": TEXT.split(), "ner_tags": IOB2}),
    "numbers.jsonl": json.dumps({"tokens": TEXT.split(), "ner_tags": [3, 4, 0, 1, 2, 1]}),
    "pandas.csv": f'tokens,ner_tags\n"{TEXT.split()}","{IOB2}"\n',
    "words.tsv": f"text\ttags\n{TEXT}\t{' '.join(IOB2)}\n",
    "doccano.jsonl": json.dumps({"text": TEXT, "label": [[0, 10, "PER"], *SPANS[:0:-1]]}),
    "relations.jsonl": json.dumps(
        {"text": TEXT, "entities": [{"start_offset": a, "end_offset": b, "label": c} for a, b, c in SPANS]}
    ),
    "spacy.json": json.dumps([[TEXT, {"entities": SPANS}]]),
    "studio.json": studio(TEXT, SPANS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_entities(reader, name):
    assert found(reader(name, FORMS[name])) == [FOUND]
    assert [one.text for one in read_entities(reader(name, FORMS[name], labelled=False), None, ())] == [TEXT]


def test_a_data_set_names_its_own_numbers(reader, tmp_path):
    tags = datasets.List(datasets.ClassLabel(names=NUMBERING))
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), ner_tags=tags)
    rows = {"tokens": [TEXT.split()], "ner_tags": [[3, 4, 0, 1, 2, 1]]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "saved")
    assert found(reader("train.parquet", (tmp_path / "saved").read_bytes()), NUMBERING[::-1]) == [FOUND]


def test_marks_and_odd_blanks_are_words(reader):
    (one,) = read_entities(reader("a.txt", '# O\n" O\n\u3000 O\n\u200b O\nx B-X\n'), None, ())
    assert [one.text[slice(*edge)] for edge in one.words] == ["#", '"', "\u3000", "\u200b", "x"]


def test_chinese_is_joined_without_spaces(reader):
    content = "在\tO\n北\tB-LOC\n京\tI-LOC\n1\tO\n0\tO\n天\tO\n"
    assert [one.text for one in read_entities(reader("a.txt", content), None, ())] == ["在北京10天"]
    assert found(reader("a.csv", "text,tags\n在北京,O B-LOC I-LOC\n")) == [[("LOC", "北京")]]


@pytest.mark.parametrize("quote", [{}, {"text": "Oslo"}])
@pytest.mark.parametrize("start", [6, 8])
def test_offsets_may_count_an_emoji_twice(reader, start, quote):
    content = studio("😀😀 in Oslo tonight", [[start, start + 4, "LOC"]], **quote)
    assert found(reader("a.json", content)) == [[("LOC", "Oslo")]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a\tO\nb\tO\n\nc\tO\nd\n", "line 5: it has 1 columns"),
        ("a.conll", "a\tB-X\nb\tO\n\nc\tO\nd\tX\n", "line 4: the tag of 'd' is 'X'"),
        ("a.csv", "text,tags,tags2\na b,B-X O,O B-Y\n", r"'tags', 'tags2'.*data\.label"),
        ("a.csv", "word,outer,inner\na,B-X,B-Y\nb,I-X,O\nc,O,O\n", r"'outer', 'inner'.*data\.label"),
        ("a.conll", "a\tO\nb\tO\n", "has no entity"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1.*2 words and 1 tags"),
        ("a.jsonl", '{"tokens": ["a"], "tags": [1]}', "is a number.*task.labels"),
        (
            "a.jsonl",
            '{"text": "ab cd", "label": [[0, 5, "X"], [3, 5, "Y"]]}',
            "'ab cd' .X. and 'cd' .Y. overlap",
        ),
        ("a.jsonl", '{"text": "ab", "label": [[1, 3, "X"]]}', "does not lie in the text's 2"),
        ("a.json", studio("ab cd", [[0, 2, "X"]], text="cd"), "covers 'ab', not 'cd'"),
        ("a.json", '[{"data": {"text": "a"}, "annotations": []}]', "No row .* has an annotation"),
    ],
)
def test_faults_are_named(reader, name, content, message):
    with pytest.raises(UserError, match=message):
        survey_types(reader(name, content))


def test_any_sequence_of_tags_is_read_as_seqeval_reads_it():
    rng, tags = random.Random(0), ["O", *(f"{prefix}-{name}" for prefix in "BIES" for name in ("A", "B-C"))]
    for _ in range(2000):
        sequence = rng.choices(tags, k=rng.randint(0, 8))
        assert [(name, start, end - 1) for name, start, end in entities_in(sequence)] == get_entities(
            sequence
        )


@pytest.mark.parametrize(
    ("prefixes", "spelled"), [("IB", "B BII"), ("I", "I III"), ("BIES", "S BIE"), ("BILU", "U BIL")]
)
def test_entities_are_spelled_in_the_models_own_scheme(prefixes, spelled):
    scheme = Scheme([*(f"{prefix}-X" for prefix in prefixes), "O"])
    assert ["".join(prefixes[n] for n in scheme.spell("X", size)) for size in (1, 3)] == spelled.split()


@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.tsv", "\t")])
def test_a_column_may_say_where_each_sentence_begins(reader, name, mark):
    rows = ["Sentence #|Word|Tag", "Sentence: 1|New|B-LOC", "|York|I-LOC", '|","|O', "Sentence: 2|Oslo|I-LOC"]
    examples = read_entities(reader(name, "\n".join(rows).replace("|", mark)), None, ())
    assert [(one.text, one.entities) for one in examples] == [
        ("New York ,", [("LOC", 0, 8)]),
        ("Oslo", [("LOC", 0, 4)]),
    ]


WORD_ROWS = [[0, "New", "B-LOC"], [0, "York", "I-LOC"], [0, '"', "O"], [1, "Oslo", "I-LOC"], [1, ",", "O"]]
WORD_TABLE = pd.DataFrame(WORD_ROWS, columns=["sentence_id", "words", "labels"])
WORD_TABLES = {
    "plain.csv": WORD_TABLE.to_csv(index=False),
    "semicolons.csv": WORD_TABLE.to_csv(index=False, sep=";"),
    "tabs.txt": WORD_TABLE.to_csv(index=False, sep="\t"),
    "reversed.tsv": WORD_TABLE.iloc[:, ::-1].to_csv(index=False, sep="\t"),
    "title.csv": "Places of May\n\n" + WORD_TABLE.to_csv(index=False),
    "index.csv": WORD_TABLE.to_csv(),
    "blank-line.csv": 'word,tag\nNew,B-LOC\nYork,I-LOC\n"""",O\n,\nOslo,I-LOC\n",",O\n',
    "lines.jsonl": WORD_TABLE.to_json(orient="records", lines=True),
    "book.xlsx": xlsx_bytes({"One": [[*WORD_TABLE], *WORD_ROWS]}),
}


@pytest.mark.parametrize("name", WORD_TABLES)
def test_a_word_on_each_row_of_any_table(reader, name):
    examples = read_entities(reader(name, WORD_TABLES[name]), None, ())
    assert [(one.text, one.entities) for one in examples] == [
        ('New York "', [("LOC", 0, 8)]),
        ("Oslo ,", [("LOC", 0, 4)]),
    ]


def test_texts_without_spaces_are_not_taken_for_words(reader):
    content = "text,tags,source\n在北京,O B-LOC I-LOC,S-1\n上海,B-LOC I-LOC,S-2\n"
    assert found(reader("a.csv", content)) == [[("LOC", "北京")], [("LOC", "上海")]]


def test_the_column_of_tags_can_be_named(reader):
    content = "word,outer,inner\nOslo,B-ORG,B-LOC\nUniversity,I-ORG,O\n"
    assert found(reader("a.csv", content, columns=Columns(label="outer"))) == [[("ORG", "Oslo University")]]


def test_a_broken_word_takes_its_sentence_with_it(reader):
    content = WORD_TABLES["plain.csv"].replace("York", "York,NY")
    assert found(reader("a.csv", content, skip_broken=True)) == [[("LOC", "Oslo")]]


@pytest.mark.parametrize("tags", ["B I O B I B", "B E O B E S", "X-B X-I O Y-B Y-I Y-B"])
def test_prefixes_alone_or_last_are_read_as_seqeval_reads_them(reader, tags):
    words, theirs = TEXT.split(), get_entities(tags.split(), suffix="-" in tags)
    expected = [(name.replace("_", "entity"), " ".join(words[a : b + 1])) for name, a, b in theirs]
    assert found(reader("a.txt", columns(tags, "{word} {tag}"))) == [expected]


def test_a_model_with_plain_prefixes_has_one_type():
    scheme = Scheme(["B", "I", "O"])
    assert (scheme.types, scheme.spell("entity", 3), scheme.outside) == (["entity"], [0, 1, 1], 2)


def test_a_letter_is_a_type_for_a_model_that_has_it_as_one(reader):
    (one,) = read_entities(reader("a.conll", "cystic B\nfibrosis I\n"), ["B", "I"], ())
    assert [entity.type for entity in one.entities] == ["B", "I"]


def test_the_spellings_of_a_type_are_one_type(reader):
    own = reader("a.conll", "a B-Café\nb i-CAFÉ\nc o\n\nd B-Cafe\u0301.\n\ne B-Café\n")
    assert survey_types(own) == {"Café"}
    assert [one.entities for one in read_entities(own, {"Café"}, ())][:2] == [
        [("Café", 0, 3)],
        [("Café", 0, 1)],
    ]


def test_a_type_may_hold_a_space_or_a_line_break(reader):
    content = "In -X- _ O\nNew -X- _ B-Place name\nYork -X- _ I-Place name\n"
    assert found(reader("a.conll", content)) == [[("Place name", "New York")]]
    own = reader("a.jsonl", json.dumps({"text": "Oslo", "label": [[0, 4, "Place\nname"]]}))
    types = Scheme(iob2_tags(survey_types(own))).types
    assert [one.entities for one in read_entities(own, types, ())] == [[("Place name", 0, 4)]]


def test_a_hash_or_a_hashtag_may_begin_a_sentence(reader):
    examples = read_entities(reader("a.conll", "# O\na O\n\n#Oslo B-LOC\nb O\n"), None, ())
    assert [one.text for one in examples] == ["# a", "#Oslo b"]


@pytest.mark.parametrize(
    ("form", "warns"),
    [("{word} B-NP {tag}", False), ("{word} {tag} B-NP", False), ("{word} {tag} {tag}", True)],
)
def test_only_a_second_column_of_entities_is_pointed_out(reader, caplog, form, warns):
    assert found(reader("a.conll", columns(IOB2, form))) == [FOUND]
    assert ("columns 2, 3 hold entities" in caplog.text) == warns


def test_offsets_hold_after_accents_were_parted_from_their_letters(reader):
    row = {"text": "Zoe\u0308 saw Oslo", "label": [[0, 3, "PER"], [8, 12, "LOC"]]}
    assert found(reader("a.jsonl", json.dumps(row))) == [[("PER", "Zoe\u0308"), ("LOC", "Oslo")]]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_offsets_hold_after_a_line_break_in_a_cell(reader, end):
    text = f"Hi{end}there{end}in Oslo now"
    spans = [[text.index("Oslo"), text.index(" now"), "LOC"]]
    content = f'text,label{end}"{text}","{spans}"{end}'
    assert found(reader("a.csv", content)) == [[("LOC", "Oslo")]]
