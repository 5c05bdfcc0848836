from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from bertlab.data.labels import Labels
from bertlab.data.reader import Columns, SplitReader
from bertlab.data.sources import Benchmark, SplitNotFound, find_split, hub_sibling, open_files
from bertlab.data.texts import read_texts, survey
from bertlab.errors import UserError
from tests.hub_standin import parquet_bytes

MRPC = Benchmark(
    "mrpc",
    ["glue/MRPC", "glue_data/MRPC", "MRPC"],
    {
        "train": ["train.tsv"],
        "dev": ["dev.tsv"],
        "test": ["test.tsv"],
        "ax": ["../diagnostic/diagnostic.tsv"],
    },
    "nyu-mll/glue",
    {"train": "mrpc/train", "dev": "mrpc/validation", "test": "mrpc/test", "ax": "ax/test"},
    quoting=False,
)
COLUMNS = Columns(["#1 String", "sentence1"], ["#2 String", "sentence2"], ["Quality", "label"])
LABELS = Labels(["0", "1"], {"0": ["not_equivalent"], "1": ["equivalent"]})
PAIRS = [('"Go, ""now"""', "Leave .", "1"), ("n/a", "It snows .", "0")]
TSV = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n" + "".join(
    f"{y}\t5\t6\t{a}\t{b}\n" for a, b, y in PAIRS
)
HUB_ROWS = [{"sentence1": a, "sentence2": b, "label": int(y), "idx": i} for i, (a, b, y) in enumerate(PAIRS)]


@pytest.fixture(autouse=True)
def glue(hub, tmp_path, monkeypatch):
    """An empty data root, and GLUE on the Hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("BERTLAB_DATA", raising=False)
    hidden = [row | {"label": -1} for row in HUB_ROWS]
    splits = {
        "mrpc/train": HUB_ROWS[::-1],
        "mrpc/validation": HUB_ROWS,
        "mrpc/test": hidden,
        "ax/test": hidden,
    }
    hub.add_dataset("nyu-mll/glue", splits, {"label": ["not_equivalent", "equivalent"]})


def read(source, labelled=True):
    examples = read_texts(SplitReader(source, COLUMNS, labelled), LABELS, pairs=True)
    return [(it.text, it.text_pair, it.label) for it in examples]


def names(source):
    return [path.name for path in source.files]


def test_a_task_reads_the_same_from_the_hub_its_folder_and_an_export(hub, save):
    assert read(find_split(MRPC, "dev", None)) == PAIRS
    assert hub.downloads == ["README.md", "mrpc/validation-00000-of-00001.parquet"]
    assert [label for *_, label in read(find_split(MRPC, "test", None), labelled=None)] == [None, None]

    save("data/GLUE_data/mrpc/Dev.tsv", TSV)
    assert names(find_split(MRPC, "dev", None)) == ["Dev.tsv"]
    assert read(find_split(MRPC, "dev", None)) == PAIRS

    save("export.csv", 'sentence1,sentence2,label\n"""Go, """"now""""""",Leave .,1.0\nn/a,It snows .,0.0\n')
    assert read(open_files("export.csv", benchmark=MRPC)) == PAIRS


@pytest.mark.parametrize("directory", ["mine", "mine/glue", "mine/glue/MRPC"])
def test_data_dir_is_the_tasks_folder_or_holds_it(save, directory):
    save("data/MRPC/dev.tsv", "not this one")
    save("mine/glue/MRPC/dev.tsv", TSV)
    assert read(find_split(MRPC, "dev", directory)) == PAIRS


@pytest.mark.parametrize("directory", [None, "data/MRPC", "data/none"])
def test_local_data_is_not_completed_from_the_hub(hub, save, directory):
    save("data/MRPC/dev.tsv", TSV)
    with pytest.raises(SplitNotFound, match="data/"):
        find_split(MRPC, "train", directory)
    assert hub.downloads == []


def test_a_separate_download_may_come_from_the_hub(save):
    save("data/MRPC/dev.tsv", TSV)
    assert names(find_split(MRPC, "ax", None)) == ["test-00000-of-00001.parquet"]
    save("data/diagnostic/diagnostic.tsv", TSV)
    assert names(find_split(MRPC, "ax", None)) == ["diagnostic.tsv"]


def test_unsplit_mrpc_is_explained(save):
    save("raw/msr_paraphrase_train.txt", TSV)
    with pytest.raises(SplitNotFound, match=r"dev_ids\.tsv"):
        find_split(MRPC, "train", "raw")


def test_without_the_hub_the_cache_serves_what_it_has(hub):
    online = find_split(MRPC, "dev", None)
    hub.stop()
    assert find_split(MRPC, "dev", None) == online
    with pytest.raises(SplitNotFound, match="not cached"):
        find_split(MRPC, "train", None)


def test_offline_no_file_of_an_older_commit_is_mixed_in(hub):
    hub.datasets["me/plain"] = {"train_a.tsv": b"old", "train_b.tsv": b"old", "valid.tsv": b"old"}
    open_files("me/plain"), hub_sibling("me/plain", "dev")
    hub.datasets["me/plain"] = {"train_a.tsv": b"new", "valid.tsv": b"new"}
    open_files("me/plain")
    hub.stop()
    assert [file.read_bytes() for file in open_files("me/plain").files] == [b"new"]
    with pytest.raises(UserError, match="not cached"):
        hub_sibling("me/plain", "dev")


def test_a_refused_request_does_not_shrink_the_data_set_to_what_is_cached(hub):
    hub.datasets["me/plain"] = {"train_a.tsv": b"a", "train_b.tsv": b"b", "valid.tsv": b"c"}
    open_files("hf://datasets/me/plain/train_a.tsv")
    hub.failures = [429]
    assert names(open_files("me/plain")) == ["train_a.tsv", "train_b.tsv"]
    hub.failures = [429, 429]
    assert names(hub_sibling("me/plain", "dev")) == ["valid.tsv"]


def test_files_that_were_cached_one_by_one_serve_with_a_warning(hub, caplog):
    hub.datasets["me/plain"] = {"train.tsv": b"a"}
    hf_hub_download("me/plain", "train.tsv", repo_type="dataset")
    hub.stop()
    assert names(open_files("me/plain")) == ["train.tsv"]
    assert "some may be missing" in caplog.text


def test_a_revision_pins_the_data_and_the_commit_is_shown(hub):
    hub.datasets["me/plain"] = {"train.tsv": b"old", "valid.tsv": b"old"}
    old = hub.tags["v1"] = hub.tags["refs/pr/3"] = hub.commit("me/plain")
    hub.datasets["me/plain"] = {"train.tsv": b"new", "valid.tsv": b"new"}
    pinned = ["me/plain@v1", f"hf://datasets/me/plain@{old}", "hf://datasets/me/plain@refs/pr/3/train.tsv"]
    for source in [*map(open_files, pinned), hub_sibling("hf://datasets/me/plain@v1", "dev")]:
        assert source.files[0].read_bytes() == b"old"
        assert old in source.description
    assert hub.commit("me/plain") in open_files("me/plain").description
    assert hub.commit("nyu-mll/glue") in find_split(MRPC, "dev", None).description
    with pytest.raises(UserError, match="no branch, tag or commit 'v2'"):
        open_files("me/plain@v2")


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        (["train/a.csv", "train/test_cases.csv"], ["test/a.csv"], []),
        (["data/train-00000-of-00001.csv"], [], ["data/train_eval-00000-of-00001.csv"]),
        (["train.csv", "training_2.csv"], ["eval.csv", "test.csv"], [".old/train.csv", "latest.csv"]),
        (["Train.csv"], ["Test.csv"], ["config.json", "label_map.json"]),
        (["a.csv", "b.csv"], [], ["config.json", "label_map.json"]),
    ],
)
def test_without_a_card_shards_decide_then_folders_then_names(hub, train, test, others):
    hub.datasets["me/plain"] = {name: name.encode() for name in [*train, *test, *others]}
    sources = open_files("me/plain"), hub_sibling("me/plain", "test")
    assert [[file.read_text() for file in it.files] if it else [] for it in sources] == [train, test]


def test_a_data_set_without_tables_is_explained(hub):
    hub.datasets["me/script"] = {"script.py": b"raise SystemExit"}
    with pytest.raises(UserError, match="no Parquet, JSON or CSV"):
        open_files("me/script")


def test_a_card_cannot_name_files_elsewhere(hub, save):
    card = f"---\nconfigs: [{{data_files: 'file://{save('own.csv', 'private')}'}}]\n---\n"
    hub.datasets["me/far"] = {"README.md": card.encode(), "own.csv": b""}
    with pytest.raises(UserError, match="not a path within"):
        open_files("me/far")


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("", ["data/training.csv", "training.csv"]),
        ("data_files: [{split: train, path: ['**/ing.csv', ./training.csv]}]", ["training.csv"]),
        ("data_files: '*ing.csv'", ["training.csv"]),
        ("data_files: [{split: train, path: '*.csv'}, {split: test, path: testing.csv}]", ["training.csv"]),
        ("data_dir: data, data_files: [{split: train, path: 'tr*'}]", ["data/training.csv"]),
    ],
)
def test_train_takes_only_its_own_files_from_the_hub(hub, config, expected):
    card = f"---\nconfigs: [{{config_name: default, {config}}}]\n---\n".encode()
    files = {name: name.encode() for name in ["training.csv", "testing.csv", "eval.csv", "data/training.csv"]}
    hub.datasets["me/mixed"] = files | {"README.md": card}
    assert [file.read_text() for file in open_files("me/mixed").files] == expected
    assert sorted(hub.downloads) == ["README.md", *expected]


@pytest.mark.parametrize(
    ("files", "train", "test"),
    [
        ("'*.csv'", ["shop.csv"], ["ShopTestSet.csv"]),
        ("[{split: train, path: shop.csv}, {split: test, path: shop.csv}]", ["shop.csv"], None),
    ],
)
def test_no_file_of_a_hub_set_is_both_learnt_and_scored(hub, files, train, test):
    card = f"---\nconfigs: [{{config_name: default, data_files: {files}}}]\n---\n".encode()
    hub.datasets["me/mixed"] = {"shop.csv": b"a", "ShopTestSet.csv": b"b", "README.md": card}
    scored = hub_sibling("me/mixed", "test")
    assert (names(open_files("me/mixed")), scored and names(scored)) == (train, test)


def test_a_partly_cached_split_is_not_used(hub):
    shards = {f"train-0000{number}-of-00002.parquet": parquet_bytes(HUB_ROWS) for number in range(2)}
    hub.datasets["me/shards"] = shards
    source = open_files("me/shards")
    assert read(source) == PAIRS * 2
    source.files[1].unlink()
    hub.stop()
    with pytest.raises(UserError, match="not cached"):
        open_files("me/shards")


def test_with_neither_source_the_error_gives_the_places_and_both_fixes(hub):
    hub.stop()
    with pytest.raises(SplitNotFound) as error:
        find_split(MRPC, "dev", None)
    for part in ("dev.tsv", "data/glue/MRPC", "data/MRPC", "data.dir=", "Hub can be reached", "nyu-mll/glue"):
        assert part in str(error.value)


def test_a_header_is_supplied_only_where_the_file_has_none(save):
    cola = Benchmark("cola", ["CoLA"], {"dev": ["dev.tsv"], "test": ["test.tsv"]}, quoting=False)
    cola = replace(cola, header=["source", "label", "mark", "sentence"])
    save("data/CoLA/dev.tsv", "xy01\t1\t\tOwls hunt.\nxy01\t0\t*\tHunt owls the.\n")
    save("data/CoLA/test.tsv", "index\tsentence\n0\tOwls sleep.\n")
    dev, test = (
        [(it.text, it.label) for it in read_texts(SplitReader(source, labelled=None), LABELS, pairs=False)]
        for source in (find_split(cola, split, None) for split in ("dev", "test"))
    )
    assert dev == [("Owls hunt.", "1"), ("Hunt owls the.", "0")]
    assert test == [("Owls sleep.", None)]


def test_hub_scores_keep_their_decimals(hub):
    hub.add_dataset("me/scores", {"default/train": [{"text": "a", "label": 3.8}]})
    assert next(read_texts(SplitReader(open_files("me/scores")), None, pairs=False)).label == 3.8


def test_a_hub_data_set_as_own_data():
    train = "hf://datasets/nyu-mll/glue/mrpc"
    assert survey(SplitReader(open_files(train))).labels.names == ("equivalent", "not_equivalent")
    assert read(open_files(train)) == PAIRS[::-1]
    assert read(open_files(f"{train}/validation")) == PAIRS
    assert read(open_files(f"{train}/validation-00000-of-00001.parquet")) == PAIRS
    assert read(hub_sibling(train, "dev")) == PAIRS
    assert hub_sibling(f"{train}/validation", "dev") is None
    assert hub_sibling("hf://datasets/nyu-mll/glue/ax", "dev") is None
    assert hub_sibling("data/train.csv", "dev") is None


def test_a_hub_data_set_without_a_card(hub):
    hub.datasets["me/plain"] = {"train.tsv": b"", "valid.tsv": b"", "latest.tsv": b""}
    assert names(open_files("me/plain")) == ["train.tsv"]
    assert names(hub_sibling("me/plain", "dev")) == ["valid.tsv"]
    assert hub_sibling("me/plain", "test") is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("nyu-mll/glue", "several configurations: mrpc, ax"),
        ("hf://datasets/nyu-mll/glue/mprc", "Did you mean mrpc"),
        ("hf://datasets/nyu-mll/glue/mrpc/trian", "Did you mean train"),
        ("me/unknown", "not a local file. The Hub has no data set"),
        ("folder/trian.csv", "No file matches"),
        ("*.csv", "No file matches"),
    ],
)
def test_what_cannot_be_found_is_explained(given, message):
    with pytest.raises(UserError, match=message):
        open_files(given)


def test_lists_globs_and_folders(save):
    for name in ("part10.csv", "part2.csv", "part[2].csv", "README.txt", ".part3.csv"):
        save(f"own/{name}", "")
    assert names(open_files("own")) == ["part2.csv", "part10.csv", "part[2].csv"]
    assert names(open_files(["own/part10.csv", "own/part[0-9]*"])) == ["part10.csv", "part2.csv"]
    assert names(open_files("own/part[2].csv")) == ["part[2].csv"]


def test_only_notes_and_other_kinds_of_file_are_skipped_and_each_is_named(save, caplog):
    data = ["license.csv", "license_plates.txt", "license_requests.csv", "readme_edits.csv"]
    others = ["LICENSE.txt", "LICENSE-data.txt", "README_en.txt", "chart.png"]
    for name in data + others:
        save(f"own/{name}", "")
    Path("own/again").symlink_to(".")
    assert names(open_files("own")) == data
    assert all(name in caplog.text for name in others)


@pytest.mark.parametrize("files", ["train.csv test.csv", "shop_train.csv shop_dev.csv", "shop.csv test.csv"])
def test_a_folder_of_several_splits_is_not_read_as_one(save, files):
    for name in files.split():
        save(f"own/{name}", "")
    with pytest.raises(UserError, match="several splits"):
        open_files("own")


def test_the_fingerprint_follows_content_and_settings_but_not_the_place(save):
    def fingerprint(name, content="text\na\n", **options):
        return open_files(str(save(name, content)), **options).fingerprint()

    assert fingerprint("a/one.csv") == fingerprint("b/two.csv")
    changed = [
        fingerprint("a/one.csv"),
        fingerprint("a/one.csv", "text\nb\n"),
        fingerprint("a/one.csv", encoding="cp1252"),
        fingerprint("a/one.txt"),
        open_files("a/one.csv").laid_out(["text"], None).fingerprint(),
        open_files("a/one.csv").laid_out(None, "May").fingerprint(),
        fingerprint("middle/one.csv"),
        fingerprint("high/one.csv"),
    ]
    assert len(set(changed)) == len(changed)


def test_the_fingerprint_that_stored_runs_have_still_holds(save):
    assert open_files(str(save("a.csv", "text\na\n"))).fingerprint() == (
        "d9086145d1aecc4c130a189bbf2a60120c0cb25954fcb8fd44202196d30923d4"
    )
