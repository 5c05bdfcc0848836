"""The public data sets give their published row counts."""

import json

import pytest

from bertlab.data.reader import SplitReader
from bertlab.data.sources import Benchmark, SplitNotFound, find_split, open_files
from bertlab.data.texts import has_pairs, read_texts, survey
from bertlab.tasks.choice.reader import read_choices
from bertlab.tasks.qa.reader import read_questions

pytestmark = pytest.mark.real_data

SPLITS = ("train", "dev", "test")
GLUE_ROWS = {
    "CoLA": (8551, 1043, 1063),
    "SST-2": (67349, 872, 1821),
    "MRPC": (3668, 408, 1725),
    "STS-B": (5749, 1500, 1379),
    "QNLI": (None, 5463, 5463),  # Copies of this train split are often cut.
    "RTE": (2490, 277, 3000),
    "WNLI": (635, 71, 146),
}


def find(benchmark, split, root):
    try:
        return find_split(benchmark, split, str(root), hub=False)
    except SplitNotFound:
        pytest.skip(f"{benchmark.name} is not under {root}")


@pytest.mark.slow
@pytest.mark.parametrize("folder", GLUE_ROWS)
def test_glue_has_its_published_rows_also_as_own_data(real_data, folder):
    header = ["source", "label", "mark", "sentence"] if folder == "CoLA" else None
    files = {split: [f"{split}.tsv"] for split in SPLITS}
    benchmark = Benchmark(folder, [f"glue/{folder}"], files, quoting=False, header=header)
    dev = SplitReader(find(benchmark, "dev", real_data))
    labels = None if folder == "STS-B" else survey(dev).labels
    for split, rows in zip(SPLITS, GLUE_ROWS[folder], strict=True):
        if rows is None:
            continue
        source = find(benchmark, split, real_data)
        named, own = (
            list(read_texts(SplitReader(it, labelled=None), labels, pairs=has_pairs(dev)))
            for it in (source, open_files(str(source.files[0]), benchmark=benchmark))
        )
        assert len(named) == rows
        assert {example.label is None for example in named} == {split == "test"}
        assert own == named


def test_squad_dev_has_its_published_questions(real_data):
    files = [str(path) for path in sorted(real_data.glob("squad/dev-v1.1*.json"))]
    if not files:
        pytest.skip(f"SQuAD is not under {real_data}")
    reader = SplitReader(open_files(files))
    assert sum(1 for _ in read_questions(reader, unanswerable=False)) == 10570
    assert not reader.notes


def test_race_gives_every_question_its_group(real_data):
    source = find(Benchmark("race", ["RACE"], {"dev": ["dev"]}), "dev", real_data)
    expected = [path.parent.name for path in source.files for _ in json.loads(path.read_bytes())["questions"]]
    assert [example.group for example in read_choices(SplitReader(source))] == expected
