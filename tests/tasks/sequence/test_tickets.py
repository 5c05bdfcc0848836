"""A table as a help desk exports it: texts in two columns, ids, and customers who write more than once."""

import random
from itertools import chain
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest
import yaml

import bertlab
from bertlab.cli import main
from bertlab.config.settings import DataSettings
from bertlab.data.columns import Columns
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.io.stored import load_tokenizer
from bertlab.reports.comparison import Comparison
from bertlab.tasks import Classification
from bertlab.tasks.splits import Splits
from tests import tiny
from tests.running import ROOT, assert_same_weights, refusal, run


@pytest.fixture(scope="module")
def tickets():
    rng = random.Random(0)
    return pd.DataFrame(
        {
            "Ticket": f"T-{number:03}",
            "customer": f"c{rng.randrange(14)}",
            "Subject": tiny.sentence(rng, 3) if number % 4 else "",
            "body": tiny.sentence(rng) if number % 4 != 1 else "",
            "queue": ["billing", "billing", "cards", "fraud"][rng.randrange(4)],
        }
        for number in range(60)
    )


@pytest.fixture(scope="module")
def table(tickets, tmp_path_factory):
    tickets.to_csv(file := tmp_path_factory.mktemp("tickets") / "tickets.csv", index=False)
    return file


@pytest.fixture(scope="module")
def keys(table, tiny_bert):
    data = [f"data.train={table}", "data.text=[subject,body]", "data.label=queue", "data.id=ticket"]
    return [
        "task=classify",
        *data,
        "data.max_length=24",
        f"model.pretrained={tiny_bert}",
        "epochs=1",
        "fit_head=false",
    ]


@pytest.fixture(scope="module")
def trained(keys, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("trained"), *keys)


def whole_texts(tickets):
    return (tickets["Subject"] + "\n" + tickets["body"]).str.strip()


def predict(trained, file, *keys):
    assert main(["predict", f"checkpoint={trained.path}", f"input={file}", "out=answers", *keys]) == 0
    return pd.read_json("answers/predictions.jsonl", lines=True)


def test_several_columns_train_as_their_joined_text_does(trained, tickets, keys):
    tickets.assign(whole=whole_texts(tickets)).to_csv("joined.csv", index=False)
    assert_same_weights(trained, run("train", "joined", *keys, "data.train=joined.csv", "data.text=whole"))


def test_a_model_remembers_its_columns(trained, tickets, table):
    model = bertlab.load(trained.path)
    expected = [pytest.approx(one["scores"]) for one in model.predict(whole_texts(tickets))]
    from_file = predict(trained, table)
    from_dicts = pd.DataFrame(model.predict(pd.read_csv(table).to_dict("records")))  # Empty cells are NaN.
    for predictions in (from_file, from_dicts):
        assert predictions["id"].tolist() == tickets["Ticket"].tolist()
        assert predictions["scores"].tolist() == expected
    again = run("eval", "again", f"checkpoint={trained.path}")
    ids = [[line["id"] for line in tiny.read_lines(one.predictions_file("dev"))] for one in (again, trained)]
    assert ids[0] == ids[1]
    assert set(ids[0]) < set(tickets["Ticket"])


def test_new_input_may_have_other_columns(trained, capsys, tmp_path):
    file = tiny.write_table(tmp_path / "new.csv", [{"message": "a red cat"}])
    start = ["predict", f"checkpoint={trained.path}", f"input={file}"]
    assert "no column for the text (looked for 'subject')" in refusal(capsys, *start)
    assert "no column for the id" in refusal(capsys, *start, "data.text=message", "data.id=ticket")
    assert predict(trained, file, "data.text=message")["id"].tolist() == [0]
    tiny.write_table(file, [{"message": "a red cat", "case": "T-7"}])
    assert "has no column 'ticket'" in refusal(capsys, *start, "data.text=message")
    assert main([*start, "data.text=message", 'data.id=""', "out=numbered"]) == 0


@pytest.mark.parametrize(
    ("change", "key", "message"),
    [
        ({"Subject": "", "body": " "}, "seed=0", "line 5: its text ('subject + body') is empty"),
        ({"Ticket": ""}, "seed=0", "line 5: its id ('Ticket') is missing"),
        ({}, "data.label=[queue,customer]", "task=multilabel"),
    ],
)
def test_bad_tickets_are_refused(tickets, keys, capsys, change, key, message):
    changed = tickets.copy()
    for column, value in change.items():
        changed.loc[3, column] = value
    changed.to_csv("bad.csv", index=False)
    assert message in refusal(capsys, "train", *keys, "data.train=bad.csv", key, "logger=csv")


def test_unset_columns_leave_a_tasks_identity_as_it_was_released():
    task = Classification(name="classify", columns=Columns(text=["a", "b"]))
    assert task.as_node()["columns"] == {"text": ["a", "b"], "text_pair": None, "label": None}


def held_out(file, tiny_bert, names, **keys):
    """The ids in these splits, without training."""
    defaults = yaml.safe_load((ROOT / "conf/run.yaml").read_text())["data"]
    named = {"train": str(file), "text": ["subject", "body"], "label": "queue", "id": "ticket"}
    splits = Splits(Classification(name="classify"), DataSettings(**defaults | named | keys))
    splits.fit_task("train")
    encoder = InputEncoder(load_tokenizer(str(tiny_bert)), 24)
    return [[one.record["id"] for one in splits.load(name, encoder).rows.examples()] for name in names]


@pytest.mark.parametrize("keys", [{"dev_share": 0.2}, {"folds": 3, "fold": 1}])
def test_a_customer_stays_in_one_split(table, tickets, tiny_bert, keys):
    parts = held_out(table, tiny_bert, ["train", "dev", "holdout"], group="customer", holdout=0.2, **keys)
    assert sorted(chain(*parts)) == tickets["Ticket"].tolist()
    customers = [set(tickets.set_index("Ticket").loc[part, "customer"]) for part in parts]
    assert all(customers)
    assert sum(map(len, customers)) == tickets["customer"].nunique()


@pytest.mark.parametrize("group", [None, "customer"])
def test_each_row_is_in_the_dev_of_one_fold(table, tickets, tiny_bert, group):
    folds = [held_out(table, tiny_bert, ["train", "dev"], folds=4, fold=n, group=group) for n in range(4)]
    everything = tickets["Ticket"].tolist()
    assert sorted(chain(*(dev for _, dev in folds))) == everything
    assert all(sorted(train + dev) == everything for train, dev in folds)


def test_rows_without_a_customer_are_not_one_customer(tickets, tiny_bert):
    tickets.assign(customer="").to_csv("anonymous.csv", index=False)
    assert len(held_out("anonymous.csv", tiny_bert, ["dev"], group="customer")[0]) == 6


def test_what_dev_shares_with_train_is_counted(tickets, keys):
    train, dev = tickets[:45], tickets[40:].assign(Subject=tickets["Subject"].str.upper())
    train.to_csv("train.csv", index=False)
    dev.to_csv("dev.csv", index=False)
    files = ["data.train=train.csv", "data.dev=dev.csv", "data.group=customer"]
    results = run("train", "run", *keys, *files, "max_steps=1").read_results()
    texts = sum(text.split() in whole_texts(train).str.split().tolist() for text in whole_texts(tickets[40:]))
    customers = dev["customer"].isin(train["customer"]).sum()
    assert results["inputs"]["dev"]["texts_also_in_train"] == texts >= 5
    assert f"{texts} of 20 dev examples" in results["warnings"][0]
    assert f"{customers} of 20 dev examples" in results["warnings"][1]


def test_a_named_task_is_cross_validated_on_its_train_split(tiny_bert, capsys):
    keys = ["task=sample", f"model.pretrained={tiny_bert}", "max_steps=1", "data.limit=20", "data.folds=2"]
    folds = [run("train", f"folds/{fold}", *keys, f"data.fold={fold}") for fold in range(2)]
    assert "fold 1 of the 2 in train" in capsys.readouterr().err
    (ranking,) = Comparison.of([Path("folds")]).rankings
    (row,) = ranking.ranked
    expected = fmean(one.read_results()["objective"] for one in folds)
    assert (row.measures[ranking.objective.key].mean, ranking.scored_on[0]) == (pytest.approx(expected), 40)
    again = run("eval", "again", "checkpoint=folds/1").read_results()
    assert again["metrics"]["dev"] == pytest.approx(folds[1].read_results()["metrics"]["dev"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("data.folds=5", "add -m 'data.fold=range(5)'"),
        ("data.fold=0", "needs data.folds"),
        ("data.folds=5 data.fold=0 data.dev_share=0.3", "Leave out data.dev_share"),
        ("data.folds=4 data.fold=0 data.group=queue", "train has 3 groups"),
        ("data.group=client", "no column for the group"),
    ],
)
def test_splits_that_cannot_be_made_are_refused(keys, capsys, given, message):
    assert message in refusal(capsys, "train", *keys, *given.split(), "logger=csv")
