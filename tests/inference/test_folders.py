"""A cache that follows a folder: sources, deletion, vectors, and a server that looks on."""

import json
import random
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import transformers

import bertlab
from bertlab.cli import main
from bertlab.errors import UserError
from bertlab.inference.cache.database import Database
from bertlab.inference.cache.indexer import Indexer, LowerLayers
from bertlab.inference.cache.inputs import Inputs
from bertlab.inference.cache.store import PassageCache
from bertlab.tasks.ranking.retriever import Retriever
from tests import tiny
from tests.running import refusal, run
from tests.serving.conftest import serving


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    kind = transformers.AutoModelForSequenceClassification
    return tiny.save_model(tmp_path_factory.mktemp("stock"), "bert", kind, num_labels=1)


@pytest.fixture(scope="module")
def student(tmp_path_factory, own_task):
    out = tmp_path_factory.mktemp("student") / "run"
    return run("train", out, *own_task("rank"), "distill=labels_only", "max_steps=1").path


@pytest.fixture(autouse=True)
def _docs(save):
    save("docs/cats.md", "# cat\n\nthe cat sleeps\n\n## red\n\nthe red cat runs\n")
    save("docs/more/dogs.html", "<h1>dog</h1><p>a blue dog")
    save("docs/README.txt", "the river\nruns\n")


def index(model, *keys, given="docs"):
    assert main(["index", f"checkpoint={model}", f"input={given}", "out=cache", *keys]) == 0


def held(folder="cache"):
    return {one.id: one.text for _, one in PassageCache(Path(folder)).by_row()}


def query(statement):
    with closing(sqlite3.connect("cache/passages.sqlite")) as database:
        return [one for (one,) in database.execute(statement)]


def on_disk():
    return b"".join(file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())


def test_answers_have_their_source_heading_and_columns(stock, save, caplog):
    save("docs/faq.csv", "title,text,url,source\nbird,a bird sings,=x,web\n")
    save("docs/.draft.md", "hidden")
    save("docs/package.json", '{"name": "site"}')
    Path("docs/image.md").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    Path("docs/more/loop").symlink_to("..")
    index(stock)
    assert "image.md is not a text file" in caplog.text
    model = bertlab.load(stock, index="cache")
    answers = {one.pop("id"): one for one in model.ask("cat", top_k=None)}
    for one in answers.values():
        assert one.pop("prediction") == pytest.approx(
            model.predict([("cat", one["passage"])])[0]["prediction"], abs=1e-5
        )
        assert not one.pop("truncated") and not one.pop("abstain")
    assert {own: [*one.values()] for own, one in answers.items()} == {
        "docs/cats.md#1": ["docs/cats.md", "cat", "cat\nthe cat sleeps", "cat"],
        "docs/cats.md#2": ["docs/cats.md", "red", "cat > red\nthe red cat runs", "cat"],
        "docs/more/dogs.html#1": ["docs/more/dogs.html", "dog", "dog\na blue dog", "dog"],
        "docs/README.txt#1": ["docs/README.txt", None, "the river runs"],
        "docs/faq.csv#1": ["docs/faq.csv", "bird", "bird a bird sings", "bird", "=x", "web"],
    }
    assert [*answers["docs/faq.csv#1"]] == ["source", "heading", "passage", "title", "url", "input_source"]


def test_neither_model_cuts_a_document_and_a_long_row_answers_once(student, save):
    words = " ".join(f"{number} cat" for number in range(150))
    save("long/a.md", f"# hill\n{words}")
    save("long/rows.jsonl", json.dumps({"id": "row", "text": words.replace("cat", "dog")}))
    retriever = tiny.save_model("short", max_position_embeddings=20)
    index(student, f"retriever={retriever}", given="long")
    answers = bertlab.load(student, index="cache").ask("what", top_k=None)
    assert not any(one["truncated"] for one in answers) and [one["id"] for one in answers].count("row") == 1
    texts = query("SELECT text FROM passages WHERE source = 'long/a.md' ORDER BY rowid")
    assert " ".join(text.split("hill\n")[1] for text in texts) == words
    assert max(map(len, tiny.wordpiece()(texts).input_ids)) <= 20
    assert " ".join(query("SELECT text FROM passages WHERE source LIKE '%rows%'")) == words.replace(
        "cat", "dog"
    )


def test_only_what_changed_is_encoded_and_what_is_gone_leaves_the_disk(student, tiny_bert, save, monkeypatch):
    rng = random.Random(0)
    for number in range(40):  # Enough for rows to move between pages.
        save(f"docs/{number}.md", f"---\nowner: name{number}x\n---\nsecret{number}x {tiny.sentence(rng)}")
    index(student, f"retriever={tiny_bert}")
    stored = "SELECT states FROM segments UNION ALL SELECT vector FROM vectors"
    before, encoded, states, vectors = query(stored), [], LowerLayers.states, Retriever.passage_vectors
    monkeypatch.setattr(
        LowerLayers, "states", lambda own, some: states(own, encoded.extend(some := [*some]) or some)
    )
    monkeypatch.setattr(
        Retriever, "passage_vectors", lambda own, some: vectors(own, encoded.extend(some) or some)
    )
    for number in range(0, 40, 2):
        Path(f"docs/{number}.md").unlink()
    Path("docs/1.md").rename("docs/moved.md")
    save("docs/cats.md", "# cat\n\n## blue\n\nthe house\n\n## red\n\nthe red cat runs\n")
    index(student, "remove=[docs/3.md,docs/5.md#1]")

    assert [one for one in encoded if isinstance(one, str) and "1998" not in one] == ["cat > blue\nthe house"]
    assert sum(not isinstance(one, str) for one in encoded) == 1
    content, gone = on_disk(), set(before) - set(query(stored))
    for number in range(40):
        is_kept = number % 2 == 1 and number not in (3, 5)
        assert [f"{word}{number}x".encode() in content for word in ("secret", "name")] == [is_kept] * 2
    assert len(gone) >= 2 * 23 and not any(one[-64:] in content for one in gone)
    assert b"docs/0.md" not in content and b"the cat sleeps" not in content
    model = bertlab.load(student, index="cache")
    model.ask("what")
    assert model.cache.misses == 0 < model.cache.hits


def test_a_folder_removes_only_its_own_and_only_what_is_surely_gone(stock, save, capsys):
    save("other/docs/cats.md", "another cat")
    save("docs2/a.md", "a hill")
    save("docs/.named.md", "a house")
    save("drive/b.md", "a bird")
    Path("docs/drive").symlink_to("../drive")
    for given in ("other/docs", "docs2", "docs/.named.md", "docs"):
        index(stock, given=given)
    bertlab.load(stock).index({7: "green"}, "cache")
    before = held()
    Path("drive").rename("unmounted")
    Path("docs/cats.md").write_bytes(b"\0\1\2\3\xff" * 50)
    Path("docs/README.txt").unlink()
    index(stock)
    del before["docs/README.txt#1"]
    assert held() == before and len(before) == 8

    command = ["index", f"checkpoint={stock}", "out=cache", "input=docs2"]
    save("docs2/a.md", "")
    assert "has no passages" in refusal(capsys, *command)
    shutil.rmtree("docs2")
    assert "No file matches" in refusal(capsys, *command)
    assert "Did you mean docs/cats.md" in refusal(capsys, "index", "out=cache", "remove=[docs2,docs/cat.md]")
    assert "Did you mean docs2/a.md" in refusal(capsys, "index", "out=cache", "remove=a.md")
    assert "no source '.'" in refusal(capsys, "index", "out=cache", "remove=.")
    assert held() == before
    assert main(["index", "out=cache", "remove=[docs,other/docs/cats.md,7]"]) == 0
    assert held() == {"docs2/a.md#1": "a hill"}


def test_folders_of_one_name_stay_apart_and_may_move_with_their_cache(stock, save, monkeypatch):
    for name in ("a", "b"):
        save(f"project/{name}/docs/x.md", f"the {name}")
    Path("here").mkdir()
    model = bertlab.load(stock)
    monkeypatch.chdir("here")
    for name in ("a", "b"):
        model.index(Path(f"../project/{name}/docs"), "../project/cache")
    moved = Path("../project").rename("../moved")
    assert model.index(moved / "b/docs", moved / "cache") == 0
    (moved / "b/docs/x.md").write_text("the c")
    model.index(moved / "b/docs", (moved / "cache").rename("alone"))
    assert held("alone") == {"docs/x.md#1": "the a", "b/docs/x.md#1": "the c"}


def test_a_folder_that_moved_alone_is_pointed_out(stock, caplog):
    index(stock)
    Path("docs/cats.md").rename("docs/kittens.md")
    index(stock)
    assert "no longer be found" not in caplog.text
    index(stock, given=Path("docs").rename("handbook"))
    assert "3 files that can no longer be found, such as docs/README.txt" in caplog.text


def test_a_table_of_additions_without_rows_deletes_nothing(stock, save):
    for rows in ("a,red\n", ""):
        save("new.csv", f"id,text\n{rows}")
        index(stock, given="[docs,new.csv]")
    assert held()["a"] == "red"


def test_a_number_may_be_a_heading(stock, save, capsys):
    save("rows.jsonl", json.dumps({"heading": 7, "text": "a cat\nsleeps"}))
    assert main(["ask", f"checkpoint={stock}", "passages=rows.jsonl", "question=cat"]) == 0
    assert "a cat sleeps" in capsys.readouterr().out


def test_a_named_table_adds_its_ids_and_a_folder_takes_none_from_it(stock, save, capsys):
    for row in ("a,red", "b,blue"):
        save("rows.csv", f"id,text\n{row}\n")
        index(stock, given="rows.csv")
    assert held() == {"a": "red", "b": "blue"}
    index(stock, "remove=rows.csv", given="rows.csv")
    save("docs/rows.csv", "id,text\nb,green\n")
    assert "from rows.csv" in refusal(capsys, "index", f"checkpoint={stock}", "input=docs", "out=cache")
    assert held() == {"b": "blue"}


@pytest.mark.parametrize(
    "step", [(PassageCache, "put_vector"), (PassageCache, "delete_unused"), (Database, "compact")]
)
def test_a_stop_loses_nothing_and_the_next_run_finishes(student, tiny_bert, save, monkeypatch, step):
    model = bertlab.load(student, batch_size=1)
    model.index(Path("docs"), "cache", retriever=tiny_bert)
    before = set(held().values())
    save("docs/cats.md", "# cat\n\nthe green hill\n\n## red\n\nthe red cat runs\n\n## new\n")
    with monkeypatch.context() as stopped, pytest.raises(ZeroDivisionError):
        stopped.setattr(*step, lambda *_, **__: 1 / 0)
        model.index(Path("docs"), "cache")
    found = {one["passage"] for one in bertlab.load(student, index="cache").ask("a", candidates=9, top_k=9)}
    model.index(Path("docs"), "cache")
    assert found >= before or found == set(held().values())
    assert b"the cat sleeps" not in on_disk()
    assert query("SELECT count(*) FROM segments UNION SELECT count(*) FROM vectors") == [len(held())] == [5]


def test_a_removal_that_was_stopped_is_finished_and_spares_other_files(stock, save, monkeypatch, capsys):
    index(stock)
    own = [Path(save(f"cache/{name}", "mine")) for name in ("vectors-2024-05.npy", "bm25-100-run.trec")]
    with monkeypatch.context() as stopped, pytest.raises(ZeroDivisionError):
        stopped.setattr("bertlab.inference.cache.indexer.remove_outdated_indices", lambda _: 1 / 0)
        Indexer().index(Inputs(), Path("cache"), remove=["docs/README.txt"])
    assert b"river" in on_disk()
    assert "no source" in refusal(capsys, "index", "out=cache", "remove=docs/README.txt")
    assert b"river" not in on_disk() and all(map(Path.exists, own))


def test_a_reader_of_a_replaced_file_spares_the_next_writer():
    Database.create(Path("cache"), has_large_rows=False)
    reader, writer = Database(Path("cache")), Database(Path("cache"))
    writer.compact(is_tidy=True)
    writer.query("PRAGMA synchronous = OFF")  # Its journal is valid at once, as it otherwise is in a commit.
    with writer.transaction():
        writer.query("INSERT INTO passages (id, digest, text) VALUES (1, 2, 3)")
        assert reader.last_row == 0
    assert reader.last_row == 1


def test_a_journal_that_came_with_a_cache_deletes_no_file():
    Database.create(Path("cache"), has_large_rows=False)
    name, magic = bytes(Path("docs/cats.md")), bytes.fromhex("d9d505f920a163d7")
    header = magic + struct.pack(">5I", 0, 0, *query("PRAGMA page_count"), 512, 4096)
    ending = name + struct.pack(">2I", len(name), sum(name)) + magic
    Path("cache/passages.sqlite-journal").write_bytes(header.ljust(516, b"\0") + ending)
    with pytest.raises(UserError, match="refers to another file"):
        Database(Path("cache"))
    assert Path("docs/cats.md").exists()


def test_a_running_server_follows_the_cache(stock, tiny_bert, save):
    index(stock)
    with serving(stock, "index=cache") as server:

        def sources(question):
            answers = server.post("/ask", json={"question": question}).raise_for_status().json()
            return {one["source"] for one in answers}

        assert (sources("dog"), sources("zebra")) == ({"docs/more/dogs.html"}, set())
        Path("docs/more/dogs.html").unlink()
        save("docs/pets.md", "a green dog")
        index(stock)
        assert sources("dog") == {"docs/pets.md"}
        index(stock, f"retriever={tiny_bert}", "remove=docs/README.txt")
        assert sources("zebra") == {"docs/cats.md", "docs/pets.md"}
        shutil.rmtree("cache")
        index(stock, given="docs/cats.md")
        assert (sources("cat"), sources("dog")) == ({"docs/cats.md"}, set())


def test_a_reader_that_may_not_write_follows_too(stock, save, monkeypatch):
    index(stock)
    reader = bertlab.load(stock, index="cache")
    monkeypatch.setattr(reader.cache.database, "writing", Mock(side_effect=PermissionError))
    assert not reader.ask("hill", candidates=2)
    bertlab.load(stock).index(["a hill"], "cache")
    assert [one["passage"] for one in reader.ask("hill", candidates=2)] == ["a hill"]
    assert not list(Path("cache").glob("bm25*"))


def test_a_stock_cache_answers_questions_and_takes_a_students_states(student):
    reader = tiny.save_model("reader", "bert", transformers.AutoModelForQuestionAnswering)
    index(reader)
    (answer,) = bertlab.load(reader, index="cache").ask("dog", candidates=5)
    assert answer["source"] == "docs/more/dogs.html" and answer["prediction"] in answer["passage"]
    index(student, "dtype=fp16", given="docs/cats.md")
    model = bertlab.load(student, index="cache")
    model.ask("what")
    assert (model.cache.hits, model.cache.misses) == (4, 0)


def test_an_e5_model_gets_its_prompts_and_another_models_vectors_are_refused(stock, tiny_bert, capsys):
    e5 = shutil.copytree(tiny_bert, "e5-small-v2")
    index(stock, f"retriever={e5}")
    found = [*map(np.frombuffer, query("SELECT vector FROM vectors ORDER BY rowid"), ["<f2"] * 4)]
    expected = bertlab.embed(e5, [f"passage: {text}" for text in held().values()], normalize=True)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_allclose(
        Retriever(e5).query_vector("a cat"), bertlab.embed(e5, "query: a cat", normalize=True)[0], atol=1e-5
    )
    ask = ["ask", f"checkpoint={stock}", "index=cache", "question=zebra"]
    assert "are not those" in refusal(capsys, *ask, f"retriever={tiny_bert}")
    shutil.rmtree(e5)
    assert "retriever=false" in refusal(capsys, *ask)
    assert main([*ask, "retriever=false"]) == 0 and not capsys.readouterr().out
    index(stock, f"retriever={tiny_bert}")
    assert not any(vector.tobytes() in on_disk() for vector in found)
    assert main(ask) == 0 and len(capsys.readouterr().out.splitlines()) == 4


def test_a_retriever_that_came_with_a_cache_runs_none_of_its_code(stock, tiny_bert, monkeypatch):
    own = Path(shutil.copytree(tiny_bert, "cache/retriever"))
    index(stock, f"retriever={own}")
    (own / "theirs.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    monkeypatch.syspath_prepend(own)
    code = {
        "auto_map": {"AutoModel": "theirs.Model", "AutoConfig": "theirs.C", "AutoTokenizer": ["theirs.T"] * 2}
    }
    recipe = {
        "format": 1,
        "model": "x",
        "model_type": "bert",
        "max_length": 99,
        "decomposition": None,
        "task": {"_target_": "theirs.Task"},
    }
    for name, more in (("config.json", code | {"bertlab": recipe}), ("tokenizer_config.json", code)):
        (own / name).write_text(json.dumps(json.loads((own / name).read_text()) | more))
    assert bertlab.load(stock, index=Path("cache").rename("received")).ask("zebra", candidates=2)
    assert not Path("ran").exists()
