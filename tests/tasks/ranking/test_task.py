"""Ranking, against trec_eval and sentence-transformers' CrossEncoder."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytrec_eval
import torch
import transformers
from safetensors.torch import load_file

import bertlab
from bertlab.cli import main
from bertlab.data.batch import Batch
from bertlab.runs.metrics import scorer
from bertlab.tasks import Rank
from bertlab.tasks.ranking.metrics import best_first, measures
from tests import tiny
from tests.running import refusal, run

TREC_NAMES = {"map": "map", "mrr": "recip_rank", "ndcg_at_10": "ndcg_cut_10", "recall_at_100": "recall_100"}


def trec_eval(judgements, ranking):
    found = pytrec_eval.RelevanceEvaluator(judgements, set(TREC_NAMES.values())).evaluate(ranking)
    return {own: np.mean([one[name] for one in found.values()]) for own, name in TREC_NAMES.items()}


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    kind = transformers.AutoModelForSequenceClassification
    return tiny.save_model(tmp_path_factory.mktemp("reranker"), "bert", kind, num_labels=1)


@pytest.fixture(scope="module")
def beir(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("beir"), random.Random(0)
    corpus = [{"_id": f"d{n}", "title": tiny.sentence(rng, 3), "text": tiny.sentence(rng)} for n in range(40)]
    tiny.write_lines(folder / "corpus.jsonl", corpus)
    queries = [{"_id": str(n), "text": f"{corpus[n]['title']} {n}"} for n in range(30)]
    tiny.write_lines(folder / "queries.jsonl", queries)
    lines = [f"{n}\td{n + ahead}\t{grade}" for n in range(20) for ahead, grade in ((0, 2), (9, 1), (5, 0))]
    (folder / "qrels").mkdir()
    (folder / "qrels/train.tsv").write_text("\r\n".join(["query-id\tcorpus-id\tscore", *lines]))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory, reranker, beir):
    keys = ["task=rank", f"data.train={beir}", "data.dev_share=0.4", "task.candidates=12", "epochs=1"]
    return run("train", tmp_path_factory.mktemp("rank") / "run", *keys, f"model.pretrained={reranker}")


@pytest.mark.parametrize("seed", range(20))
def test_measures_are_trec_evals_with_ties_grades_and_missed_passages(seed):
    rng = random.Random(seed)
    ids = rng.sample(range(200), rng.randint(1, 150))
    scores = np.array([rng.choice([1, 1 + 1e-10, rng.random()]) for _ in ids])
    relevant = {one: rng.randint(1, 3) for one in rng.sample(range(200), rng.randint(1, 40))}
    expected = trec_eval(
        {"q": {str(one): grade for one, grade in relevant.items()}},
        {"q": dict(zip(map(str, ids), scores.tolist(), strict=True))},
    )
    assert measures([ids[place] for place in best_first(ids, scores)], relevant) == pytest.approx(expected)


@pytest.mark.slow
def test_trec_eval_gives_the_written_run_the_same_scores(trained, beir):
    judgements = {}
    for query, passage, grade in map(str.split, (beir / "qrels/train.tsv").read_text().splitlines()[1:]):
        judgements.setdefault(query, {})[passage] = int(grade)
    with (trained.predictions / "dev.trec").open() as file:
        ranking = pytrec_eval.parse_run(file)
    results = trained.read_results()
    assert (results["examples"]["train"], len(ranking), *set(map(len, ranking.values()))) == (12, 8, 12)
    own = {name: results["metrics"]["dev"][name] for name in TREC_NAMES}
    assert own == pytest.approx(trec_eval(judgements, ranking))
    assert own["recall_at_100"] == results["metrics"]["dev"]["first_stage_recall_at_100"] < 1


def test_a_beir_folder_under_the_data_root_is_not_recorded_as_data_dir(trained, beir, tmp_path, monkeypatch):
    """A run with that setting could be neither resumed nor evaluated."""
    folder = shutil.copytree(beir, tmp_path / "data/beir")
    shutil.copy(folder / "qrels/train.tsv", folder / "qrels/dev.tsv")
    monkeypatch.setenv("BERTLAB_DATA", str(folder.parent))
    scored = run("eval", "out", f"checkpoint={trained.path}", f"data.train={folder}", "data.limit=2")
    assert scored.read_config()["data"]["dir"] is None
    assert "held_out_as" not in scored.read_results()["inputs"]["dev"]


def test_a_run_as_the_first_stage_is_scored_as_it_stands(trained, beir):
    ranking = trained.predictions / "dev.trec"
    queries = {line.split()[0] for line in ranking.read_text().splitlines()}
    judged = map(str.split, (beir / "qrels/train.tsv").read_text().splitlines())
    Path("qrels.txt").write_text("".join(f"{q} 0 {d} {grade}\n" for q, d, grade in judged if q in queries))
    files = [f"data.{name}={beir / name}.jsonl" for name in ("corpus", "queries")]
    again = run(
        "eval", "out", f"checkpoint={trained.path}", "data.dev=qrels.txt", f"data.run={ranking}", *files
    )
    before, after = (one.read_results()["metrics"]["dev"] for one in (trained, again))
    assert (
        after["first_stage_map"] == pytest.approx(before["map"]) == after["map"] != before["first_stage_map"]
    )


@pytest.mark.slow
def test_scores_are_cross_encoders_and_the_head_is_kept(trained, reranker, own_task):
    from sentence_transformers import CrossEncoder

    query, passages = "a red cat", ["the dog sleeps " * 60, "a red cat runs", "blue"]
    theirs = CrossEncoder(str(trained.model), device="cpu", max_length=130, activation_fn=torch.nn.Identity())
    expected = theirs.predict([(query, one) for one in passages])
    pair, ranked = trained_predictions = bertlab.load(trained.path).predict(
        [(query, passages[0]), (query, passages)]
    )
    assert [one["id"] for one in trained_predictions] == [0, 1]
    assert pair["prediction"] == pytest.approx(expected[0], abs=1e-5)
    assert ranked["scores"] == pytest.approx(expected[ranked["prediction"]], abs=1e-5)
    assert ranked["scores"] == sorted(ranked["scores"], reverse=True)
    for start in (reranker, trained.model):
        further = run(
            "train", start.name, *own_task("rank"), f"model.pretrained={start}", "task.name=b", "lr=0"
        )
        assert torch.equal(
            *(load_file(one / "model.safetensors")["classifier.weight"] for one in (start, further.model))
        )


def test_losses_are_the_textbooks():
    logits, teacher = torch.randn(2, 7, 1, generator=torch.Generator().manual_seed(0))
    batch = Batch(None, torch.tensor([2.0, 1, 0, 0, 0, 1, 0]), np.array([3, 2, 2]))
    lists, labels = logits[:, 0].split([3, 2, 2]), batch.targets.clamp(max=1).split([3, 2, 2])
    listwise = sum(torch.nn.functional.cross_entropy(one, torch.tensor(0)) for one in lists[::2])
    torch.testing.assert_close(Rank(name="rank").losses(logits, batch)["label"], listwise)
    pointwise = sum(map(torch.nn.functional.binary_cross_entropy_with_logits, lists, labels))
    torch.testing.assert_close(Rank(name="rank", loss="pointwise").losses(logits, batch)["label"], pointwise)
    taught = teacher[:, 0].split([3, 2, 2])
    margins = sum(
        ((a - a[:, None]) - (b - b[:, None])).square().mean() for a, b in zip(lists, taught, strict=True)
    )
    torch.testing.assert_close(Rank(name="rank").imitation_loss(logits, teacher, batch, 1), margins / 2)


@pytest.mark.slow
def test_training_learns_which_passage_is_relevant(tiny_bert):
    rng = random.Random(0)
    rows = [
        {"query": str(n), "positive": f"{rng.random():.1} cat", "negative": f"{rng.random():.1} dog"}
        for n in range(60)
    ]
    file = tiny.write_table(Path("triples.csv"), rows)
    folder = run(
        "train", "out", "task=rank", f"data.train={file}", f"model.pretrained={tiny_bert}", "lr=3e-3"
    )
    metrics = folder.read_results()["metrics"]["dev"]
    assert metrics["mrr"] == 1 > metrics["first_stage_mrr"]


def test_gaps_in_a_collection_count_as_in_trec_eval(reranker):
    """Query 2 has an absent passage, 3 has nothing relevant, 4 has no hits, and 5 neither hits nor text."""
    judgements = {"1": {"a": 1}, "2": {"b": 1, "z": 2}, "3": {"a": 0}, "4": {"b": 1}, "5": {"y": 1}}
    lines = {
        "corpus": [f"{own}\t{word} {word}" for own, word in zip("abc", tiny.WORDS, strict=False)],
        "queries": [f"{own}\ta cat" for own in judgements],
        "run": [f"{query} Q0 {own} 1 {score} x" for query in "123" for score, own in enumerate("abc")],
        "dev": [
            f"{query} 0 {own} {grade}" for query, some in judgements.items() for own, grade in some.items()
        ],
    }
    for key, own in lines.items():
        Path(f"{key}.txt").write_text("\n".join(own))
    keys = [
        "task=rank",
        "task.loss=pointwise",
        "data.train=dev.txt",
        *(f"data.{key}={key}.txt" for key in lines),
    ]
    folder = run("train", "out", *keys, f"model.pretrained={reranker}", "max_steps=2")
    with (folder.predictions / "dev.trec").open() as file:
        found = trec_eval(judgements, pytrec_eval.parse_run(file))
    results = folder.read_results()
    # pytrec_eval leaves out the queries without hits, where `trec_eval -c` gives them 0.
    assert {name: results["metrics"]["dev"][name] * 5 / 3 for name in found} == pytest.approx(found)
    assert results["inputs"]["dev"].items() >= {"absent_passages": 2, "queries_not_in_the_run": 2}.items()


def test_a_query_without_a_relevant_passage_is_ranked_and_not_scored(reranker):
    rows = tiny.examples("rank", 4)
    rows[0]["labels"] = [0] * len(rows[0]["labels"])
    folder = run(
        "eval",
        "out",
        "task=rank",
        f"checkpoint={reranker}",
        f"data.dev={tiny.write_lines(Path('d.jsonl'), rows)}",
    )
    results, lines = folder.read_results(), tiny.read_lines(folder.predictions_file("dev"))
    assert "1 of 4 dev queries have no relevant passage" in results["warnings"][0]
    assert results["metrics"]["dev"]["map"] == pytest.approx(np.mean([line["map"] for line in lines[1:]]))
    assert scorer(lines, "map")(np.ones((1, 4))) == pytest.approx([results["metrics"]["dev"]["map"]])


def test_ask_reads_its_passages_in_the_given_encoding(reranker, capsys):
    Path("passages.txt").write_bytes("the cat é\n".encode("cp437"))
    keys = ["passages=passages.txt", "question=cat", "data.encoding=cp437"]
    assert main(["ask", f"checkpoint={reranker}", *keys]) == 0
    assert "the cat é" in capsys.readouterr().out


@pytest.mark.slow
def test_one_command_without_labels_makes_a_cached_reranker(reranker, beir, capsys):
    data = [
        f"distill.unlabelled={beir}/queries.jsonl",
        f"data.corpus={beir}/corpus.jsonl",
        "task.candidates=6",
    ]
    student = run("train", "student", "task=rank", f"distill.teacher={reranker}", *data, "epochs=1")
    assert 1 / 6 <= student.read_results()["metrics"]["dev"]["agreement"] <= 1
    assert main(["index", "checkpoint=student", f"input={beir}/corpus.jsonl", "out=cache"]) == 0
    asking = ["ask", "checkpoint=student", f"input={beir}/queries.jsonl", "candidates=6", "top_k=6"]
    assert main([*asking, "index=cache", "out=cached.jsonl"]) == 0
    assert main([*asking, f"passages={beir}/corpus.jsonl", "out=plain.jsonl"]) == 0
    cached, plain = (
        {line["id"]: line["answers"] for line in tiny.read_lines(Path(f"{n}.jsonl"))}
        for n in ("cached", "plain")
    )
    assert len(cached) == 30
    for line in tiny.read_lines(student.predictions_file("dev")):
        for answers in (cached[line["id"]], plain[line["id"]]):
            assert [one["id"] for one in answers] == line["prediction"]
            assert [one["prediction"] for one in answers] == pytest.approx(line["scores"], abs=1e-5)
    capsys.readouterr()
    assert main(["ask", "checkpoint=student", "index=cache", "question=red cat, or dog?", "top_k=2"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2


@pytest.mark.slow
def test_predict_export_and_benchmark(trained, own_task):
    tiny.write_table(Path("new.csv"), [{"query": q, "passage": p} for q, p in ("ab", "cd", "ae")])
    assert main(["predict", f"checkpoint={trained.path}", "input=new.csv", "out=ranked.jsonl"]) == 0
    assert [sorted(line["prediction"]) for line in tiny.read_lines(Path("ranked.jsonl"))] == [[0, 2], [1]]
    assert main(["export", f"checkpoint={trained.path}", "out=served"]) == 0
    keys = [one for one in own_task("rank") if not one.startswith(("epochs", "data.train", "data.dev"))]
    timed = run(
        "benchmark", "timed", *keys, "synthetic=true", "steps=2", "warmup_steps=1", "scored_examples=2"
    )
    rates = timed.read_results()["throughput"]
    assert rates["tokens_per_second"] / rates["examples_per_second"] == pytest.approx(8 * 40)


def test_settings_that_would_do_nothing_are_refused(own_task, beir, capsys):
    assert "is for task=rank" in refusal(capsys, "train", *own_task(), f"data.corpus={beir}/corpus.jsonl")
    for key in ("corpus", "queries"):
        assert f"No split reads data.{key}" in refusal(
            capsys, "train", *own_task("rank"), f"data.{key}={beir}/{key}.jsonl"
        )
    assert "Leave out data.group" in refusal(capsys, "train", *own_task("rank"), "data.group=id")
    tiny.write_table(
        Path("lone.csv"), [{"query": word, "passage": word, "label": int(word < "m")} for word in tiny.WORDS]
    )
    assert "No query has two passages" in refusal(capsys, "train", *own_task("rank"), "data.train=lone.csv")


def test_a_cross_encoder_from_elsewhere_ranks_lists_and_scores_pairs(reranker):
    tiny.write_lines(Path("lists.jsonl"), [{"query": "a cat", "passages": ["red", "dog"]}])
    tiny.write_lines(Path("pairs.jsonl"), [{"query": "a cat", "passage": text} for text in ("red", "dog")])
    for name in ("lists", "pairs"):
        assert (
            main(["predict", f"checkpoint={reranker}", f"input={name}.jsonl", f"out={name}_out.jsonl"]) == 0
        )
    (ranked,), pairs = (tiny.read_lines(Path(f"{name}_out.jsonl")) for name in ("lists", "pairs"))
    assert ranked["scores"] == pytest.approx([pairs[number]["prediction"] for number in ranked["prediction"]])
    model = bertlab.load(reranker)
    for given in (("a cat", ["red", "dog"]), {"query": "a cat", "candidates": {0: "red", 1: "dog"}}):
        (own,) = model.predict([given])
        assert (own["prediction"], own["scores"]) == (ranked["prediction"], pytest.approx(ranked["scores"]))
    for pair in (("a cat", "red"), {"query": "a cat", "passage": "red"}):
        assert model.predict([pair])[0]["prediction"] == pytest.approx(pairs[0]["prediction"])
    with pytest.raises(bertlab.UserError, match=r"a string under text for this model, not \{'body'"):
        model.predict([{"body": "a cat"}])
