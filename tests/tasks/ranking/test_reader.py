"""Ranking files in each layout, BM25, and the lists that training draws."""

import json
import math
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bertlab.data.bm25 import Bm25
from bertlab.data.columns import Columns
from bertlab.data.features import cached_features
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.data.tokenizer import InputEncoder
from bertlab.errors import UserError
from bertlab.tasks import Rank
from bertlab.tasks.ranking.collection import read_corpus
from bertlab.tasks.ranking.reader import Candidate, RankExample, read_rankings
from bertlab.tasks.ranking.sampler import CandidateLists
from tests import tiny

CORPUS = "7\tcats purr\n8\tdogs bark\n9\tfish swim\n"
QUERIES = "1\twhy do cats purr\n2\tdo dogs bark\n"
BY_IDS = {"corpus.tsv": CORPUS, "queries.tsv": QUERIES}


def read(files, depth=3, **options):
    """The first file is the split, and the others stand beside it under their stems."""
    for name, text in files.items():
        Path(name).write_text(text)
    split, *others = files
    source = replace(open_files(split), beside={Path(name).stem: open_files(name) for name in others})
    return list(read_rankings(SplitReader(source, **options), depth))


def with_labels_inside(form):
    """As MS MARCO has them, and as the Hub stores that."""
    passages = pd.DataFrame({"passage_text": ["cats purr", "dogs bark", "fish swim"], "url": "a"})
    return "\n".join(
        json.dumps({"query": query, "passages": passages.assign(is_selected=labels).to_dict(form)})
        for query, labels in [("why do cats purr", [1, 0, 0]), ("do dogs bark", [0, 1, 0])]
    )


def grades(examples):
    return {one.query: {each.text: each.grade for each in one.candidates} for one in examples}


@pytest.mark.parametrize(
    "files",
    [
        {
            "pairs.csv": "Question,Sentence,Label\n"
            "why do cats purr,cats purr,1\ndo dogs bark,dogs bark,TRUE\n"
            "why do cats purr,dogs bark,0\nwhy do cats purr,fish swim,no\ndo dogs bark,cats purr,0\n"
            "do dogs bark,fish swim,0.0\n"
        },
        {
            "triples.tsv": "query\tpositive\tnegative\nwhy do cats purr\tcats purr\tdogs bark\n"
            "why do cats purr\tcats purr\tfish swim\ndo dogs bark\tdogs bark\tcats purr\n"
            "do dogs bark\tdogs bark\tfish swim\n"
        },
        {
            "tuples.csv": "anchor,positive,negative_1,negative_2\n"
            "why do cats purr,cats purr,dogs bark,fish swim\n"
            "do dogs bark,dogs bark,cats purr,fish swim\n"
        },
        {
            "lists.jsonl": '{"query": "why do cats purr", "pos": ["cats purr"], '
            '"neg": ["dogs bark", "fish swim"]}\n'
            '{"query": "do dogs bark", "pos": [{"title": "dogs", "text": "bark"}], '
            '"neg": ["cats purr", "fish swim"]}'
        },
        {
            "positives.csv": "query,answer\nwhy do cats purr,cats purr\ndo dogs bark,dogs bark\n",
            "corpus.tsv": CORPUS,
        },
        {
            "all_right.csv": "query,passage,label\nwhy do cats purr,cats purr,1\ndo dogs bark,dogs bark,1\n",
            "corpus.tsv": CORPUS,
        },
        {
            "qrels.txt": "1 0 7 1\n2 0 8 1\n",
            "corpus.txt": CORPUS,
            "queries.txt": "topic_id\tquery\n" + QUERIES,
        },
        {
            "ids.jsonl": '{"query": "why do cats purr", "pos": [7]}\n{"query": "do dogs bark", "pos": [8]}',
            "corpus.csv": "doc_id,id,text,document\n"
            + "".join(f"a,{one},a.pdf\n" for one in CORPUS.replace("\t", ",").splitlines()),
        },
        {"qrels.txt": "1 0 7 1\n1 0 9 -2\n2 0 8 1\n", **BY_IDS},
        {"qrels.txt": "1 0 7 1\n2 0 8 1\n", **BY_IDS, "queries.tsv": QUERIES.replace("\n", "\t\n")},
        {
            "qrels.txt": "1 0 7 1\n2 0 8 1\n",
            **BY_IDS,
            "queries.tsv": '"1"\t"why do cats purr"\n"2"\t"do dogs bark"\n',
        },
        {
            "qrels.txt": "a 0 7 1\nb 0 8 1\n",
            **BY_IDS,
            "queries.tsv": QUERIES.replace("1", "a").replace("2", "b"),
        },
        {"qrels.txt": "1 0 7 1\n2 0 8 1\n", "corpus.csv": CORPUS.replace("\t", ";"), "queries.tsv": QUERIES},
        *({"nested.jsonl": with_labels_inside(form)} for form in ("records", "list")),
        {"qrels.tsv": "query-id\tcorpus-id\tscore\n1\t7\t1\n2\t8\t1\n", **BY_IDS},
        {
            "qrels.tsv": "1\t0\t7\t1\n2\t0\t8\t1\n",
            "run.txt": "".join(f"{q} Q0 {d} 1 0.5 x\n" for q in "12" for d in "789"),
            **BY_IDS,
        },
    ],
    ids=lambda files: "+".join(files),
)
def test_every_layout_reads_alike(files):
    assert grades(read(files)) == {
        "why do cats purr": {"cats purr": 1, "dogs bark": 0, "fish swim": 0},
        "do dogs bark": {"cats purr": 0, "dogs bark": 1, "fish swim": 0},
    }


@pytest.mark.parametrize(
    "run", ["1 Q0 7 1 0.1 x\n1 Q0 8 2 0.5 x\n1 Q0 9 3 0.5 x\n", "1\t9\t1\n1\t7\t10\n1\t8\t2\n"]
)
def test_a_run_is_cut_by_its_scores_or_else_its_ranks_and_what_it_misses_is_kept(run):
    (example,) = read({"qrels.txt": "1 0 7 2\n", "run.txt": run, **BY_IDS}, depth=2)
    assert [one.id for one in example.candidates] == [9, 8]
    assert example.missed == (Candidate(7, "cats purr", 2),)


@pytest.mark.parametrize("labelled", [True, False])
def test_triples_keep_their_own_passages_whether_or_not_the_labels_are_read(labelled):
    examples = read({"a.csv": "query,positive,negative\ncat,red,cat\ndog,dog,blue\n"}, labelled=labelled)
    assert [[one.text for one in each.candidates] for each in examples] == [["cat", "red"], ["dog", "blue"]]


def test_a_judged_passage_without_a_text_is_counted_and_its_query_kept(caplog):
    files = {"qrels.txt": "1 0 7 1\n1 0 5 2\n1 0 6 0\n", **BY_IDS, "corpus.tsv": CORPUS + "6\t\n"}
    (example,) = read(files, depth=9)
    assert [one.id for one in example.passages] == [7, 8, 9]
    assert example.absent == (Candidate(5, "", 2), Candidate(6, "", 0))
    assert "line 2: data.corpus has no text for the passage 5. It lacks 2 of the 3" in caplog.text


@pytest.mark.parametrize(("own", "text"), [("7", "cats purr"), ("q", "Cats! They purr")])
def test_a_run_loses_the_query_itself_and_keeps_its_depth(own, text):
    run = "".join(f"{own} Q0 {passage} 1 {score} x\n" for passage, score in [(own, 3), (8, 2), (9, 1)])
    corpus = CORPUS.replace("7\tcats purr", f"{own}\t{text}")
    files = {
        "qrels.txt": f"{own} 0 8 1\n",
        "run.txt": run,
        "corpus.tsv": corpus,
        "queries.tsv": f"{own}\tcats purr",
    }
    assert [one.id for one in read(files, depth=2)[0].candidates] == [8, 9]


def test_a_corpus_is_read_by_the_ids_that_are_named(reader):
    own = reader("a.csv", "id,sku,text\n1,a,red\n2,b,blue\n", columns=Columns(id="sku"), needs_id=True)
    assert list(read_corpus(own)) == [("a", "red"), ("b", "blue")]
    with pytest.raises(UserError, match="looked for 'sku'"):
        list(read_corpus(reader("a.csv", "text\nred\n", columns=Columns(id="sku"), needs_id=True)))


def test_a_query_is_not_its_own_candidate_but_may_share_an_id():
    files = {
        "qrels.txt": "7 0 9 1\n8 0 9 1\n",
        "corpus.tsv": CORPUS,
        "queries.tsv": "7\tcats purr\n8\tbarking\n",
    }
    assert [[one.id for one in example.candidates] for example in read(files)] == [[8, 9], [8, 7, 9]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "query,passage,label\na,b,good\n"}, "a.csv, line 2: its label 'good' should be a number"),
        ({"a.csv": "query,passage,label\na,b,1\na,c,\n"}, "line 3: its label is missing"),
        ({"a.csv": "qid,query,passage,label\n1,a,b,1\n1,z,c,0\n"}, "line 3: the query 1 has another text"),
        ({"a.csv": "query,positive,negative\na,b,c\na,c,d\n"}, "line 3: its query has this passage already"),
        ({"a.jsonl": '{"query": "a", "passages": ["b", "c"], "labels": [1]}'}, "2 passages and 1 labels"),
        ({"a.csv": "query,passage,verdict\na,b,1\na,c,0\n"}, "no column for the label"),
        ({"a.csv": "query,passage,label\na,b,1\n,c,0\n"}, "line 3: its query is empty"),
        ({"a.txt": "1 0 1 1\n", **BY_IDS, "corpus.tsv": "key\ttext\n" + CORPUS}, "has no column for those"),
        (
            {"a.txt": "1 0 7 1\n", **BY_IDS, "corpus.tsv": "7\ta\n7\tb\n"},
            "line 2: an earlier row has the id 7 too",
        ),
        ({"a.csv": "query,note\na,b\n"}, "no column for the passage"),
        ({"a.txt": "1 0 7 1\n", "corpus.tsv": CORPUS}, "data.queries=FILE"),
        ({"a.txt": "1 0 7 1\n", "queries.tsv": QUERIES}, "data.corpus=FILE"),
        (
            {"a.txt": "1 0 7 1\n1 0 5 1\n2 0 6 1\n", **BY_IDS},
            "line 2: .* lacks 2 of the 3 .* belong together",
        ),
        ({"a.txt": "1 0 7 1\n1 0 008 1\n", **BY_IDS}, "line 2: data.corpus spells the id '008' as 8"),
        (
            {"a.csv": "query,passage,score,judgement\na,b,9.5,0\na,c,3,1\n"},
            r"'score', 'judgement'.*data\.label",
        ),
        ({"a.csv": "query,passage,grade,relevant\na,b,2,no\n"}, r"'grade', 'relevant'.*data\.label"),
        ({"a.csv": "query,passage,score\na,b,9.5\na,c,3\n"}, r"every passage relevant.*data\.label=score"),
        ({"a.csv": "query,passage,label\na,b,0\na,,1\n"}, "line 3: it has an empty passage"),
        ({"a.csv": "query,positive,negative\na,,b\n"}, "line 2: its relevant passage .* is empty"),
        ({"a.csv": "query,passage,label\na,b,1\na,c,2\nTotal,,3\n"}, "line 4: it is a row of totals"),
        ({"a.txt": "2 0 7 1\n", **BY_IDS, "queries.tsv": "1\ta\n2\t\n"}, "the query 2 is empty"),
        (
            {"a.txt": "1 0 7 1\n", "run.txt": "1 7 1\n1 7 2\n", **BY_IDS},
            "line 2: an earlier line ranks the passage 7",
        ),
        ({"a.txt": "1 0 7 1\n2 0 8\n", **BY_IDS}, "line 2: it has 3 fields"),
        (
            {"a.txt": "1 0 7 1\n", **BY_IDS, "corpus.tsv": CORPUS + "7\tother\n"},
            "line 4: an earlier row has the id 7",
        ),
        (
            {"a.txt": "1 0 7 1\n", **BY_IDS, "queries.tsv": QUERIES + "1\tother\n"},
            "line 3: an earlier row has the id 1",
        ),
        ({"a.txt": "1 0 7 1\n", "run.txt": "1 7 1\n1 8 0.4\n", **BY_IDS}, "line 2: its rank 0.4 should be"),
        ({"a.txt": "1 0 7 1\n", "run.txt": "1 7 1\n1 8 0\n", **BY_IDS}, "line 2: its rank 0 should be"),
        ({"a.txt": "1 0 7 1\n", "run.txt": "1 7 2\n1 8 1\n", **BY_IDS}, "rank 1 in the first line"),
        (
            {"a.txt": "2 0 7 1\n", "run.txt": "1 Q0 7 1 1 x\n", **BY_IDS},
            "data.run has no line for the query 2",
        ),
    ],
)
def test_a_fault_is_named(files, message):
    with pytest.raises(UserError, match=message):
        read(files)


def test_bm25_follows_lucenes_formula_over_stems_and_chinese_characters():
    index = Bm25.of(["The cats jumped, jumping", "a dog", "北京大学", "", "cat dog"])
    terms, mean = [3, 1, 4, 1, 2], 11 / 5

    def weight(frequency, passage, holders):
        rarity = math.log(1 + (5 - holders + 0.5) / (holders + 0.5))
        return rarity * frequency / (frequency + 1.5 * (0.25 + 0.75 * terms[passage] / mean))

    expected = [weight(1, 0, 2) + weight(2, 0, 1), 0, weight(1, 2, 1), 0, weight(1, 4, 2)]
    assert index.scores("Cat jumps in 京") == pytest.approx(expected)
    assert index.best("dogs", 3) == [1, 4, 0]
    assert index.best("the", 9) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(5))
def test_each_list_has_one_query_and_is_led_by_its_best_passage(seed):
    rng, task, encoder = random.Random(seed), Rank(name="rank"), InputEncoder(tiny.wordpiece(), 32)
    examples = [
        RankExample(
            n, word, tuple(Candidate(m, str(m), rng.choice([0, 0, 1, 2])) for m in range(rng.randint(1, 9)))
        )
        for n, word in enumerate(tiny.WORDS)
    ]
    pairs = cached_features(["lists", seed], task.row_columns, lambda: [task.encode(examples, encoder)], {})
    lists = CandidateLists(pairs, 3, reads_grades=True, keeps_ungraded=False)
    drawn, leaders = [lists.draw(seed, epoch, 0, len(lists)) for epoch in (0, 0, 1)], Counter()
    for index in range(len(lists)):
        batch = drawn[0].collate([index])
        inputs = batch.inputs.host_tokens[0].reshape(-1, 5)  # [CLS] query [SEP] passage [SEP]
        assert len(set(inputs[:, 1])) == 1 < len(inputs) == len(set(inputs[:, 3])) <= 3
        assert (batch.targets[0] > batch.targets[1:]).all() and batch.token_count == drawn[0].lengths[index]
        leaders[tuple(inputs[0])] += 1
    own = [[one.grade for one in example.candidates] for example in examples]
    assert len(leaders) == leaders.total() == sum(grade > min(all_) for all_ in own for grade in all_)
    first, again, later = (rows.collate(np.arange(len(lists))).inputs.host_tokens.tolist() for rows in drawn)
    assert first == again != later


def test_a_long_list_in_a_cell_and_a_label_beside_a_score():
    passages = [f"{number} " * 999 for number in range(100)]
    tiny.write_table(Path("long.csv"), [{"query": "a", "passages": json.dumps(passages)}])
    (example,) = read_rankings(SplitReader(open_files("long.csv"), labelled=False), 3)
    assert [one.text for one in example.candidates] == [text.strip() for text in passages]
    assert grades(read({"a.csv": "query,positive,score,is_relevant\na,b,9.5,0\na,c,3,1\n"})) == {
        "a": {"b": 0, "c": 1}
    }


def test_a_query_without_candidates_has_no_ungraded_list():
    task, encoder = Rank(name="rank"), InputEncoder(tiny.wordpiece(), 32)
    found = (Candidate(0, "0"), Candidate(1, "1"))
    examples = [RankExample(0, "a", (), missed=found[:1]), RankExample(1, "b", found)]
    pairs = cached_features(["unfound"], task.row_columns, lambda: [task.encode(examples, encoder)], {})
    lists = CandidateLists(pairs, 3, reads_grades=False, keeps_ungraded=True)
    assert [sorted(members) for members in lists.draw(0, 0, 0, len(lists)).members] == [[1, 2]]
