"""The size of a whole corpus's cache, exact and compressed, and a reranker's dev scores from each.

python benchmarks/ranking_cache.py CORPUS STUDENT [--queries RUN]

The queries and their candidates are those of the student's dev split, or of the run in --queries.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean

import bertlab
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.tasks.ranking.collection import read_corpus
from bertlab.tasks.ranking.metrics import measures
from bertlab.training.runtime.process import tune_for_work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="the passages with their ids")
    parser.add_argument("student", type=Path)
    parser.add_argument("--queries", type=Path, metavar="RUN")
    options = parser.parse_args()
    tune_for_work()
    texts = dict(read_corpus(SplitReader(open_files(options.corpus))))
    predictions = ((options.queries or options.student) / "predictions/dev.jsonl").read_bytes().splitlines()
    lines = [one for one in map(json.loads, predictions) if one["relevant"]]
    inputs = [(line["query"], {own: texts[own] for own in line["prediction"]}) for line in lines]
    sizes = []
    for dtype in ("fp32", "compressed"):
        with tempfile.TemporaryDirectory(dir=".") as cache:
            model = bertlab.load(options.student, device="cpu")
            model.index(texts, cache, dtype)
            model.ask(lines[0]["query"], candidates=1)  # Builds the BM25 index, which is part of the size.
            sizes.append(sum(file.stat().st_size for file in Path(cache).rglob("*")))
            found = [
                measures(ranked["prediction"], dict.fromkeys(line["relevant"], 1))
                for ranked, line in zip(model.predict(inputs), lines, strict=True)
            ]
        mean = {name: fmean(one[name] for one in found) for name in ("map", "ndcg_at_10")}
        print(f"{dtype}: MAP {mean['map']:.2%}, nDCG@10 {mean['ndcg_at_10']:.2%}, {sizes[-1] / 1e6:,.0f} MB")
    print(f"{sizes[0] / sizes[1]:.1f}x smaller")


if __name__ == "__main__":
    main()
