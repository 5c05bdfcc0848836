"""Embedding training against sentence-transformers, with the same loss and settings: score and speed.

python benchmarks/embedding_training.py glue/STS-B
python benchmarks/embedding_training.py ranking/scifact

STS-B is trained with CoSENT, and scored on dev. A BEIR folder is trained with in-batch negatives, and every
fifth query is held out to search the whole corpus. sentence-transformers scores both sides' models.
Each side trains for one epoch in each round, in a new process. The times are those of the updates alone.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import median
from typing import Any

from contest import python

BATCH_SIZE, LR, MAX_LENGTH = 32, 2e-5, 256
Rows = list[dict[str, Any]]


def read_table(file: Path) -> Rows:
    with file.open(encoding="utf-8") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def read_lines(file: Path) -> Rows:
    return list(map(json.loads, file.read_bytes().splitlines()))


def write_lines(file: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


def scored_pairs(folder: Path) -> tuple[Rows, Any]:
    """The rows to train on, and the evaluator."""
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    train, dev = (
        [
            {"sentence1": row["sentence1"], "sentence2": row["sentence2"], "score": float(row["score"])}
            for row in read_table(folder / name)
        ]
        for name in ("train.tsv", "dev.tsv")
    )
    return train, EmbeddingSimilarityEvaluator(*([row[key] for row in dev] for key in dev[0]))


def queries_and_passages(folder: Path) -> tuple[Rows, Any]:
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    corpus = {row["_id"]: f"{row['title']} {row['text']}" for row in read_lines(folder / "corpus.jsonl")}
    queries = {row["_id"]: row["text"] for row in read_lines(folder / "queries.jsonl")}
    relevant: dict[str, list[str]] = {}
    for row in read_table(folder / "qrels/train.tsv"):
        relevant.setdefault(row["query-id"], []).append(row["corpus-id"])
    held_out = {query: set(relevant.pop(query)) for query in list(relevant)[::5]}
    train = [
        {"anchor": queries[query], "positive": corpus[one]} for query, own in relevant.items() for one in own
    ]
    return train, InformationRetrievalEvaluator({one: queries[one] for one in held_out}, corpus, held_out)


def train_theirs(model_name: str, file: Path, seed: int, out: Path) -> float:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MultipleNegativesRankingLoss

    model = library.SentenceTransformer(model_name, device="cpu")
    model.max_seq_length = MAX_LENGTH
    train = datasets.Dataset.from_list(read_lines(file))
    is_scored = "score" in train.column_names
    arguments = library.SentenceTransformerTrainingArguments(
        str(out),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=LR,
        warmup_steps=0.1,
        weight_decay=0.01,
        batch_sampler="batch_sampler" if is_scored else "no_duplicates",
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    loss = (CoSENTLoss if is_scored else MultipleNegativesRankingLoss)(model)
    done = library.SentenceTransformerTrainer(model, arguments, train, loss=loss).train()
    model.save(str(out / "model"))
    return done.metrics["train_samples_per_second"]


def theirs(model_name: str, file: Path, seed: int, out: Path) -> float:
    output = python(__file__, out, "--model", model_name, "--train-theirs", file, "--seed", seed)
    return float(output.splitlines()[-1])


def own(model_name: str, file: Path, seed: int, out: Path) -> float:
    """Its dev split is only a formality, as the last weights are kept."""
    write_lines(dev := file.with_stem("dev"), read_lines(file)[:8])
    keys = {"model.pretrained": model_name, "data.train": file, "data.dev": dev}
    keys |= {} if "score" in read_lines(file)[0] else {"task.negatives": 0}
    keys |= {"data.max_length": MAX_LENGTH, "batch_size": BATCH_SIZE, "lr": LR, "seed": seed, "out": out}
    keys["optim.eps"] = 1e-8  # The rival's default. Ours is BERT's, which changes the steps by about 6%.
    words = [f"{key}={value}" for key, value in keys.items()]
    python("-m", "bertlab", "train", "task=embedding", *words, "select=last", "accelerator=cpu", "logger=csv")
    return json.loads((out / "results.json").read_bytes())["throughput"]["examples_per_second"]


def score(model: Path, evaluator: Any) -> str:
    """Spearman, or nDCG@10."""
    from sentence_transformers import SentenceTransformer

    scores = evaluator(SentenceTransformer(str(model), device="cpu"))
    return f"{100 * scores[evaluator.primary_metric]:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--limit", type=int, help="train on the first pairs, and skip the scores")
    parser.add_argument("--rounds", type=int, default=1, help="each has its own seed")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--train-theirs", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train_theirs:
        print(train_theirs(options.model, options.train_theirs, options.seed, options.folder))
        return
    rows, evaluator = (queries_and_passages if (options.folder / "qrels").is_dir() else scored_pairs)(
        options.folder
    )
    leads, scores = [], []
    with tempfile.TemporaryDirectory(dir=".") as work:
        write_lines(file := Path(work, "train.jsonl"), rows[: options.limit])
        for seed in range(options.seed, options.seed + options.rounds):
            outs = {side: Path(work, f"{side.__name__}{seed}") for side in (own, theirs)}
            rate, their_rate = (side(options.model, file, seed, out) for side, out in outs.items())
            print(f"{rate:.1f} pairs/s against {their_rate:.1f}", flush=True)
            leads.append(rate / their_rate)
            if not options.limit:
                scores.append([score(out / "model", evaluator) for out in outs.values()])
    print(f"Speed: {median(leads):.2f}x ({', '.join(f'{one:.2f}' for one in leads)})")
    if scores:
        print("Score:", " against ".join(" and ".join(side) for side in zip(*scores, strict=True)))


if __name__ == "__main__":
    main()
