import pytest

from bertlab.data.labels import Labels
from bertlab.data.reader import Columns, SplitReader
from bertlab.data.sources import open_files
from bertlab.data.texts import has_pairs, read_inputs, read_texts, survey
from bertlab.data.tokenizer import unknown_token_warnings
from bertlab.errors import UserError

MOODS = Labels(["bad", "good"])


def labelled(*labels):
    return "text;label\n" + "".join(f"some words;{label}\n" for label in labels)


def labels_of(reader, labels):
    return [example.label for example in read_texts(reader, labels, pairs=False)]


@pytest.mark.parametrize("value", [1, 1.0, True, "1", "1.0", "1,0", " TRUE ", "Is Same", "is_same"])
def test_spellings_of_a_label(value):
    assert Labels(["0", "1"], {"1": ["is_same"]}).find(value) == "1"


def test_a_name_beats_a_looser_match_and_an_alias():
    labels = Labels(["us", "US", "1"], {"us": ["1"]})
    assert [labels.find(it) for it in ("US", "us", 1, "1.5", None)] == ["US", "us", "1", None, None]


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["good", "Bad", "Good ", "good", "none"], ("Bad", "good", "none")),
        (["billing.", "billing", "U.S.", "."], (".", "billing", "U.S.")),
        (["+", "-", "?"], ("+", "-", "?")),
        (["FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE"], ("FOOD#PRICE", "FOOD#TASTE", "WINE#PRICE")),
        (["10", "2.0", "-1", "2"], ("-1", "2", "10")),
        (["cre\u0300me", "crème", "te\u200ba", "tea", "\ufefftea", "ｔｅａ", "tea"], ("crème", "tea")),
        (["1", "1,000", "1,0", "20"], ("1", "1,000", "20")),
        (["1E+00", "1.2E+01", "012"], ("1", "12")),
        (["#happy", "#sad"], ("#happy", "#sad")),
        (["1", "1,5", "5", "2,5", "2"], ("1", "1,5", "2", "2,5", "5")),
        (
            ["arts, crafts", "arts", "war", "film", "war film"],
            ("arts", "arts, crafts", "film", "war", "war film"),
        ),
        (["['up']", "['down']"], ("down", "up")),
        (["1", "NA", "0", "?"], ("0", "1")),
    ],
)
def test_survey_merges_spellings_whatever_the_row_order(reader, labels, names):
    assert survey(reader("a.csv", labelled(*labels))).labels.names == names
    assert survey(reader("a.csv", labelled(*labels[::-1]))).labels.names == names


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["good", "Good"], "needs two classes"),
        ([number % 20 / 8 for number in range(100)], r"task=regress.*task\.labels"),
        (["0", "1", "2", "0,2"], "line 5: '0,2' .* task=multilabel"),
        (["rain|wind", "rain", "wind|fog", "fog|rain"], "line 2: .* task=multilabel"),
        (["rain", "wind", "fog", "rain fog", "fog wind"], "line 5: .* task=multilabel"),
        (["rain", "fog", "fog#rain"], "line 4: .* task=multilabel"),
        *((["good", gap, "bad"], r"line 3: .* missing label .*task\.labels") for gap in ("NA", "null", "-")),
        (["['rain']", "['rain', 'fog']"], "line 3: .* task=multilabel"),
        (["['B-PER', 'O']"], "line 2: .* task=tag"),
        (["[3, 3]"], "line 2: .* task=tag"),
        (["[[0, 4, 'PER']]"], "line 2: .* task=tag"),
        (["O B-PER", "O O"], "line 2: .* task=tag"),
        *(
            (["good", "bad", gap], "line 4: its label .* is missing")
            for gap in ("#N/A", "#REF!", "<NA>", "[]")
        ),
        ([f"user{number}" for number in range(30)], "ids or free text"),
    ],
)
def test_survey_refuses_what_is_no_set_of_classes(reader, labels, message):
    with pytest.raises(UserError, match=message):
        survey(reader("a.csv", labelled(*labels)))


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        (labelled("007", "7", "8"), ["'007' and '7'", "task.labels"]),
        (labelled("IT", "it", "HR"), ["'IT' and 'it'", "task.labels"]),
        ("text,body,label,category\na,x,1,u\nb,y,1.0,v\nc,z,2,w\n", []),
    ],
)
def test_a_doubtful_choice_is_reported_once(reader, caplog, content, parts):
    own = reader("a.csv", content)
    labels_of(own, survey(own).labels)
    assert len(caplog.messages) == bool(parts)
    assert all(part in caplog.text for part in parts)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("text,category,sentiment", r"'category', 'sentiment'.*data\.label"),
        ("text,label,label2", r"'label', 'label2'.*data\.label"),
        ("body,comment,label", r"'comment', 'body'.*data\.text"),
    ],
)
def test_two_likely_columns_are_both_named(reader, header, message):
    content = f"{header}\na,x,1\nb,y,2\n"
    with pytest.raises(UserError, match=message):
        survey(reader("a.csv", content))
    text, _, label = header.split(",")
    assert survey(reader("a.csv", content, columns=Columns(text, label=label))).labels.names == ("1", "2")


def test_known_classes_tell_two_likely_columns_apart(reader):
    assert labels_of(reader("a.csv", "text,category,sentiment\na,toys,good\n"), MOODS) == ["good"]


def test_what_may_be_a_gap_is_skipped_or_listed(reader):
    content = labelled("EU", "NA", "AS")
    skipping = reader("a.csv", content, skip_broken=True)
    assert (labels_of(skipping, survey(skipping).labels), skipping.notes) == (
        ["EU", "AS"],
        {"skipped_rows": 1},
    )
    assert labels_of(reader("a.csv", content), Labels(["AS", "EU", "NA"])) == ["EU", "NA", "AS"]


def test_the_ids_that_a_model_remembers_give_way_to_numbers_only_if_no_column_could_hold_them(save):
    def ids(content, columns):
        source = open_files(save("a.csv", content), split="test")
        return [one.id for one in read_inputs(SplitReader(source, columns, labelled=False))]

    remembered = Columns(id="ticket")
    with pytest.raises(UserError, match=r"no column 'ticket'.*'number' with data\.id"):
        ids("number,text\n7,a\n", remembered)
    assert ids("text\na\n", remembered) == ids("number,text\n7,a\n", remembered.named(id="")) == [0]


def test_listed_classes_stay_apart_and_may_look_like_anything(reader):
    names = ["IT", "it", "[0, 5]", "a,b"]
    assert labels_of(reader("a.csv", labelled("IT", " it", *names[2:])), Labels(names)) == names


def test_a_folder_for_each_class(save):
    texts = {"bad/1.txt": "Late, again.\nAnd wet.", "good/2.txt": "text,label", "good/may/3.txt": "Fine."}
    paths = [save(f"own/{name}", text + "\n") for name, text in texts.items()]
    source = open_files("own")
    examples = read_texts(SplitReader(source), survey(SplitReader(source)).labels, pairs=False)
    assert [(it.id, it.text, it.label) for it in examples] == [
        (name, text, name.partition("/")[0]) for name, text in texts.items()
    ]
    digest = source.fingerprint()
    paths[1].rename("own/bad/2.txt")
    assert open_files("own").fingerprint() != digest

    save("own/good/4.txt", ""), save("own/links.txt", "Not of any class.")
    skipping = SplitReader(open_files("own"), skip_broken=True)
    assert (labels_of(skipping, MOODS), skipping.notes) == (["bad", "bad", "good"], {"skipped_rows": 2})


def test_tables_in_several_folders_are_still_tables(save):
    save("own/may/a.txt", labelled("good", "bad")), save("own/june/a.txt", labelled("bad"))
    assert labels_of(SplitReader(open_files("own")), MOODS) == ["bad", "good", "bad"]


@pytest.mark.parametrize("scores", [["0,5", "2.750"], ["3", "2.750", "0,5"]])
def test_a_point_among_decimal_commas_is_refused_with_both_readings(reader, scores):
    with pytest.raises(UserError, match=r"line 3: .* 2\.75 or 2750"):
        labels_of(reader("a.csv", labelled(*scores)), None)


def test_columns_by_usual_and_by_given_names(reader):
    content = "ID,Premise,Hypothesis,note,Gold Label\n007,It rains.,It is wet.,brief,good\n8,a,b,c,bad\n"
    assert has_pairs(reader("a.csv", content))
    first, second = read_texts(reader("a.csv", content), MOODS, pairs=True)
    assert (first.id, first.text, first.text_pair, first.label) == ("007", "It rains.", "It is wet.", "good")
    assert second.id == 8
    assert second.where.endswith("a.csv, line 3")

    given = reader("a.csv", content, columns=Columns(text="note"))
    assert not has_pairs(given)
    assert next(read_texts(given, MOODS, pairs=False)).text == "brief"


def test_a_mistyped_column_does_not_fall_back_to_a_usual_one(reader):
    with pytest.raises(UserError, match=r"'txet'.*'text', 'label'.*data\.text=NAME"):
        labels_of(reader("a.csv", labelled("good"), columns=Columns(text="txet")), MOODS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (labelled("good"), "no column for the second text"),
        ("text1,text2,label\na,,good\n", "'text2'. is empty"),
    ],
)
def test_a_pair_needs_its_second_text(reader, content, message):
    with pytest.raises(UserError, match=message):
        list(read_texts(reader("a.csv", content), MOODS, pairs=True))


@pytest.mark.parametrize(
    ("label", "message"),
    [("meh", "'meh' was not seen in training"), ("", "is missing"), ("NaN", "is missing")],
)
def test_a_broken_row_stops_the_reading_or_is_counted(reader, label, message):
    content = labelled("good", label, "bad")
    with pytest.raises(UserError, match=rf"line 3: .*{message}.*data\.skip_broken=true"):
        labels_of(reader("a.csv", content), MOODS)
    skipping = reader("a.csv", content, skip_broken=True)
    assert [example.id for example in read_texts(skipping, MOODS, pairs=False)] == [0, 2]
    assert skipping.notes == {"skipped_rows": 1}


def test_a_survey_counts_no_skipped_rows(reader):
    skipping = reader("a.csv", labelled("good", "", "bad"), skip_broken=True)
    assert labels_of(skipping, survey(skipping).labels) == ["good", "bad"]
    assert skipping.notes == {"skipped_rows": 1}


def test_skipping_every_row_is_an_error(reader):
    with pytest.raises(UserError, match=r"Every row .* line 2"):
        labels_of(reader("a.csv", labelled("meh"), skip_broken=True), MOODS)


def test_test_rows_may_lack_a_label_or_a_text(reader):
    content = labelled("good", "-1", "") + ";bad\n"
    assert labels_of(reader("a.csv", content, labelled=None), MOODS) == ["good", None, None, "bad"]
    assert labels_of(reader("a.csv", labelled("meh"), labelled=False), MOODS) == [None]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (["2,500", "0,25", "1e-1"], [2.5, 0.25, 0.1]),
        (["-1", "0.5"], [-1, 0.5]),
        (["-1.0", "-1"], [None, None]),
    ],
)
def test_scores(reader, scores, expected):
    assert labels_of(reader("a.csv", labelled(*scores), labelled=None), None) == expected


@pytest.mark.parametrize(
    ("score", "message"),
    [("inf", "not a finite"), ("1e999", "not a finite"), ("2,500", "decimals or thousands")],
)
def test_unclear_scores_are_refused(reader, score, message):
    with pytest.raises(UserError, match=f"line 3: .*{message}"):
        labels_of(reader("a.csv", labelled("3", score)), None)


def test_plain_lines_are_texts_or_pairs(reader):
    options = {"labelled": False, "columns": Columns("headline", "story")}
    singles = read_texts(reader("a.txt", '"Well, no\n\n[sic] yes\n', **options), MOODS, pairs=False)
    assert [(it.id, it.text) for it in singles] == [(0, '"Well, no'), (1, "[sic] yes")]
    pairs = read_texts(reader("a.txt", "one\ttwo\nthree\n", **options), MOODS, pairs=True)
    assert next(pairs).text_pair == "two"
    with pytest.raises(UserError, match="line 2: it should hold 2 texts"):
        next(pairs)


@pytest.mark.parametrize("rows", ["Well, no\nyes\n", '"Well, no"\nyes\n'])
def test_a_single_column_keeps_its_commas(reader, rows):
    examples = read_texts(reader("a.csv", "text\n" + rows, labelled=False), MOODS, pairs=False)
    assert [example.text for example in examples] == ["Well, no", "yes"]


def test_an_empty_text_in_quotes_is_a_row_and_a_blank_line_is_not(reader):
    inputs = read_inputs(reader("texts.csv", 'text\nfirst\n""\n\nlast\n', labelled=False))
    assert [example.text for example in inputs] == ["first", "", "last"]


@pytest.mark.parametrize(
    ("unknown", "total", "warns"), [(2, 39, False), (3, 4, True), (40, 1000, False), (80, 1000, True)]
)
def test_a_few_unknown_tokens_in_a_short_text_are_no_warning(unknown, total, warns):
    assert bool(unknown_token_warnings({"unknown_tokens": unknown, "text_tokens": total}, "train")) == warns
