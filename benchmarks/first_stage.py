"""The first stage: its nDCG@10 on a BEIR set, and the speed and recall of vector search at a large size.

python benchmarks/first_stage.py DATA/ranking/scifact RETRIEVER [--size 1000000]

The first 200 judged queries chose the fusion, so they are left out. The large collections are made up, since
a million real vectors take hours. "Clustered" ones are the corpus's vectors plus Gaussian noise with the
corpus's own covariance. "Unclustered" ones are such noise around its mean, which is harder for an index. The
queries are real.
"""

import argparse
import csv
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from bertlab.data.bm25 import Bm25
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.data.vectors import VectorIndex, fused
from bertlab.runs import atomic
from bertlab.tasks.ranking.collection import read_corpus, read_queries
from bertlab.tasks.ranking.metrics import measures
from bertlab.tasks.ranking.retriever import Retriever

TUNING_QUERIES, TIMED_QUERIES, BLOCK = 200, 100, 20_000


def score(folder: Path, retriever: Retriever) -> tuple[np.ndarray, np.ndarray]:
    """Returns the vectors of the corpus and of the queries."""
    corpus = dict(read_corpus(SplitReader(open_files(folder / "corpus.jsonl"))))
    texts, relevant = dict(read_queries(SplitReader(open_files(folder / "queries.jsonl")))), defaultdict(dict)
    with (folder / "qrels/train.tsv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t"):
            relevant[int(row["query-id"])][int(row["corpus-id"])] = float(row["score"])
    ids, bm25, index = list(corpus), Bm25.of(corpus.values()), retriever.index_of(list(corpus.values()))
    found, vectors = defaultdict(list), []
    for query in list(relevant)[TUNING_QUERIES:]:
        vectors.append(vector := retriever.query_vector(texts[query]))
        rankings = {
            "BM25": bm25.best(texts[query], 100),
            "vectors": index.best(vector, 100),
            "fused": fused(bm25.scores(texts[query]), index, vector, 100),
        }
        for name, numbers in rankings.items():
            found[name].append(measures([ids[one] for one in numbers], relevant[query]))
    gains = {name: np.array([one["ndcg_at_10"] for one in own]) for name, own in found.items()}
    for name, own in found.items():
        recall = np.mean([one["recall_at_100"] for one in own])
        print(f"{name}: nDCG@10 {gains[name].mean():.1%}, recall@100 {recall:.1%}")
    lead = 100 * (gains["fused"] - gains["BM25"])
    margin = 1.96 * lead.std() / len(lead) ** 0.5
    print(f"Lead over BM25 on {len(lead)} queries: {lead.mean():.1f} ± {margin:.1f}")
    return index.vectors.astype(np.float32), np.array(vectors[:TIMED_QUERIES])


def make(folder: Path, real: np.ndarray, queries: np.ndarray, size: int, *, is_clustered: bool) -> None:
    """The index, and each query's exact best hundred."""
    rng, (variances, axes) = np.random.default_rng(0), np.linalg.eigh(np.cov(real.T))
    shaping = (axes * variances.clip(min=0) ** 0.5).T.astype(np.float32)
    vectors, scores = np.empty((size, real.shape[1]), np.float16), np.empty((len(queries), size), np.float32)
    for start in range(0, size, BLOCK):
        count = min(BLOCK, size - start)
        block = rng.standard_normal((count, real.shape[1]), np.float32) @ shaping
        block += real[rng.integers(len(real), size=count)] if is_clustered else real.mean(0)
        block /= np.linalg.norm(block, axis=1, keepdims=True)
        vectors[start : start + count], scores[:, start : start + count] = block, queries @ block.T
    with atomic.atomic_path(folder) as aside:
        aside.mkdir()
        VectorIndex.of(vectors).save(aside)
        np.save(aside / "exact.npy", [np.argpartition(one, -100)[-100:] for one in scores])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("beir", type=Path)
    parser.add_argument("retriever")
    parser.add_argument("--size", type=int, default=1_000_000)
    options = parser.parse_args()
    real, queries = score(options.beir, Retriever(options.retriever))
    for kind in ("clustered", "unclustered"):
        if not (folder := Path(f"{kind}_{options.size}")).exists():
            make(folder, real, queries, options.size, is_clustered=kind == "clustered")
        index, seconds, shares = VectorIndex.load(folder), [], []
        for query, exact in zip(queries, np.load(folder / "exact.npy"), strict=True):
            started = time.perf_counter()
            best = index.best(query, 100)
            seconds.append(time.perf_counter() - started)
            shares.append(np.isin(exact, best).mean())
        middle, slow = 1000 * np.percentile(seconds, [50, 95])
        print(
            f"{kind}: {middle:.0f} ms a query (p95 {slow:.0f} ms), {np.mean(shares):.1%} of the exact top 100"
        )


if __name__ == "__main__":
    main()
