"""What `bertlab train` makes of a few labelled rows, beside its baselines.

python benchmarks/few_labels.py scores DATA banking77 8 32 128   test scores at so many rows a class
python benchmarks/few_labels.py team DATA                        abstaining, wrong labels and new classes

Each sample is drawn from a set's training rows. The recipe was not chosen on any row that is scored here.
"""

import argparse
import csv
import json
import random
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

import bertlab
from bertlab.cli import main as command

Rows = list[dict[str, Any]]
TEST_ROWS = 1000


def rows_of(name: str, data: Path) -> tuple[Rows, Rows]:
    """Those to draw from, and those to score."""

    def table(file: str, header: int) -> list[list[str]]:
        return [line.split("\t") for line in (data / file).read_text("utf-8").splitlines()[header:]]

    def shuffled(rows: Rows) -> Rows:
        random.Random(0).shuffle(rows)
        return rows

    if name == "banking77":  # Its test set is not among the data.
        with (data / "banking77/train.csv").open(encoding="utf-8", newline="") as file:
            rows = shuffled([{"text": row["text"], "label": row["category"]} for row in csv.DictReader(file)])
        return rows[TEST_ROWS:], rows[:TEST_ROWS]
    if name == "topics":  # Which of 20 articles is a SQuAD question about?
        articles = json.loads((data / "squad/dev-v1.1.part1.json").read_bytes())["data"][:20]
        asked = (
            (one, article) for article in articles for part in article["paragraphs"] for one in part["qas"]
        )
        rows = shuffled([{"text": one["question"], "label": article["title"]} for one, article in asked])
        return rows[TEST_ROWS:], rows[:TEST_ROWS]
    emotions = (data / "goemotions/emotions.txt").read_text("utf-8").split()
    folder, header, row_of = {
        "sst2": ("glue/SST-2", 1, lambda cells: {"text": cells[0], "label": cells[1]}),
        "goemotions": (
            "goemotions",
            0,
            lambda cells: {"text": cells[0], "label": [emotions[int(n)] for n in cells[1].split(",")]},
        ),
        "stsb": (
            "glue/STS-B",
            1,
            lambda cells: {"text": cells[7], "text_pair": cells[8], "label": float(cells[9])},
        ),
    }[name]
    train, dev = ([*map(row_of, table(f"{folder}/{split}.tsv", header))] for split in ("train", "dev"))
    if (
        name == "sst2"
    ):  # The recipe has seen its dev set. Most training rows are fragments, and these are not.
        test = shuffled([row for row in train if len(row["text"]) > 60 and row["text"].endswith(". ")])[:600]
        scored = "\n".join(row["text"] for row in test)
        return [row for row in train if len(row["text"]) < 20 or row["text"] not in scored], test
    return train, shuffled(dev)[:TEST_ROWS]


def sample(rows: Rows, size: int, seed: int) -> Rows:
    """`size` rows of each class or label, as far as it has them, or of each whole number of a score."""
    counts: Counter[Any] = Counter()
    chosen = []
    for row in random.Random(seed).sample(rows, len(rows)):
        label = row["label"]
        classes = label if isinstance(label, list) else [round(label) if isinstance(label, float) else label]
        if any(counts[one] < size for one in classes):
            counts.update(classes)
            chosen.append(row)
    return chosen


def saved(name: str, rows: Rows) -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return name


def train(name: str, rows: Rows, test: Rows, *keys: str) -> dict[str, Any]:
    files = f"data.train={saved(f'{name}.jsonl', rows)}", f"data.test={saved(f'{name}_test.jsonl', test)}"
    assert command(["train", *files, *keys, "logger=csv", f"out={name}", "resume=auto"]) == 0
    return json.loads(Path(name, "results.json").read_bytes())


def scores(data: Path, name: str, sizes: list[int], samples: int) -> None:
    pool, test = rows_of(name, data)
    task, metric = {"goemotions": ("multilabel", "macro_f1"), "stsb": ("regress", "pearson")}.get(
        name, ("classify", "accuracy")
    )
    for size in sizes:
        runs = [
            train(f"{name}_{size}_{seed}", sample(pool, size, seed), test, f"task={task}")
            for seed in range(samples)
        ]
        found = {"model": [run["metrics"] for run in runs]}
        found |= {baseline: [run["baselines"][baseline] for run in runs] for baseline in ("tfidf", "probe")}
        each = {who: [100 * one["test"][metric] for one in own] for who, own in found.items()}
        leads = [own - max(others) for own, *others in zip(*each.values(), strict=True)]
        means = ", ".join(f"{who} {fmean(own):.1f}" for who, own in each.items())
        print(f"{name} at {size}: {means}; leads {' '.join(f'{lead:+.1f}' for lead in leads)}", flush=True)


def team(data: Path, samples: int) -> None:
    """With ten of Banking77's intents, at 30 rows each."""
    (pool, test), (_, comments) = rows_of("banking77", data), rows_of("goemotions", data)
    large = sorted(name for name, count in Counter(row["label"] for row in pool).items() if count >= 70)
    found: dict[str, list[float]] = {}
    for seed in range(samples):
        rng = random.Random(seed)
        classes = rng.sample(large, 13)
        old, new = ([row for row in pool if row["label"] in part] for part in (classes[:10], classes[10:]))
        rows, added = sample(old, 30, seed), sample(new, 30, seed)
        unseen, unseen_new = (
            [row for row in old if row not in rows][:500],
            [row for row in new if row not in added],
        )
        began = time.perf_counter()
        train(f"team_{seed}", rows, unseen[:10], "task=classify")
        figures = {"seconds": time.perf_counter() - began}
        model = bertlab.load(f"team_{seed}")
        others = [row for row in test if row["label"] not in classes[:10]]
        for kind, texts in {"real": unseen, "other": others, "reddit": comments[:500]}.items():
            figures[kind] = 100 * fmean(
                not one["abstain"] for one in model.predict(row["text"] for row in texts)
            )

        flipped = set(rng.sample(range(len(rows)), 30))
        noisy = [
            row
            | {"id": n}
            | ({"label": rng.choice(sorted({*classes[:10]} - {row["label"]}))} if n in flipped else {})
            for n, row in enumerate(rows)
        ]
        keys = f"data.train={saved(f'noisy_{seed}.jsonl', noisy)}", f"out=audit_{seed}", "overwrite=true"
        assert command(["audit", *keys]) == 0
        with Path(f"audit_{seed}/suspects.csv").open(encoding="utf-8-sig", newline="") as file:
            figures["found"] = sum(int(row["id"]) in flipped for row in list(csv.DictReader(file))[:30])

        train(f"next_{seed}", added, unseen[:10], "task=classify", f"model.pretrained=team_{seed}")
        later = bertlab.load(f"next_{seed}")
        for kind, own, texts in [
            ("before", model, unseen),
            ("after", later, unseen),
            ("new", later, unseen_new),
        ]:
            answers = own.predict(row["text"] for row in texts)
            right = (one["prediction"] == row["label"] for one, row in zip(answers, texts, strict=True))
            figures[kind] = 100 * fmean(right)
        for kind, value in figures.items():
            found.setdefault(kind, []).append(value)
    for kind, values in found.items():
        print(f"team {kind}: {', '.join(f'{value:.3g}' for value in values)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["scores", "team"])
    parser.add_argument("data", type=Path)
    parser.add_argument("name", nargs="?", choices=["banking77", "sst2", "goemotions", "topics", "stsb"])
    parser.add_argument("sizes", nargs="*", type=int)
    parser.add_argument("--samples", type=int, default=3)
    options = parser.parse_args()
    if options.what == "team":
        team(options.data, options.samples)
    else:
        scores(options.data, options.name, options.sizes, options.samples)


if __name__ == "__main__":
    main()
