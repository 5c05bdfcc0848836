"""Cached rerankers against sentence-transformers' CrossEncoder: quality, and the time for one query.

python benchmarks/reranking.py CORPUS STUDENT [STUDENT ...] --plot quality_and_latency.png

The queries and their candidates are those of the first student's dev split, or of the run in --queries.
A student may be an export. Caches and the bi-encoder's vectors are made before the clock starts.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

import bertlab
from bertlab.data.reader import SplitReader
from bertlab.data.sources import open_files
from bertlab.tasks.ranking.collection import read_corpus
from bertlab.tasks.ranking.metrics import best_first, measures
from bertlab.training.runtime.process import tune_for_work

RIVAL = "CrossEncoder"
Scorer = Callable[[str, Sequence[Any]], Sequence[float]]  # From a query and its candidates' ids.


def contestants(options: Any, texts: Mapping[Any, str], folder: Path) -> Iterator[tuple[str, Scorer]]:
    def scorer(model: Any) -> Scorer:
        return lambda query, ids: [
            one["prediction"] for one in model.predict([(query, texts[n]) for n in ids])
        ]

    def asker(model: Any) -> Scorer:
        def scores(query: str, ids: Sequence[Any]) -> list[float]:
            found = {one["id"]: one["prediction"] for one in model.ask(query, ids=ids, top_k=None)}
            return [found[own] for own in ids]

        return scores

    rival = CrossEncoder(options.teacher, device="cpu")
    yield RIVAL, lambda query, ids: rival.predict([(query, texts[n]) for n in ids], show_progress_bar=False)
    yield "bertlab, no cache", scorer(bertlab.load(options.teacher, device="cpu"))
    for student in options.students:
        for dtype in options.dtypes:
            model: Any = bertlab.load(student, device="cpu")
            name = f"{name_of(model)}, {dtype}"
            # A run and its export share their cache.
            cache, started = folder / f"{model.runner.cache_model}-{dtype}", time.perf_counter()
            model.index(texts, cache, dtype)
            size = sum(file.stat().st_size for file in cache.iterdir()) / 1e6
            seconds = time.perf_counter() - started
            print(f"{name}: {len(texts):,} passages in {seconds:.0f} s, {size:.1f} MB")
            yield name, asker(model)
    if options.bi_encoder:
        encoder = SentenceTransformer(options.bi_encoder, device="cpu")
        vectors = dict(
            zip(texts, encoder.encode(list(texts.values()), normalize_embeddings=True), strict=True)
        )
        yield "bi-encoder", lambda query, ids: np.stack([vectors[n] for n in ids]) @ encoder.encode(query)


def name_of(model: Any) -> str:
    layout, about = model.stored.decomposition, model.runner.describe()
    export = "" if about["runtime"] == "pytorch" else f" as {about['model_dtype']} export"
    return f"k={layout.sep_layers}{' frozen' * (layout.join == 'frozen')}{export}"


def contest(scorers: Mapping[str, Scorer], lines: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, float]]:
    """They take turns query by query, so that a change in the machine's speed meets all alike."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in scorers}
    for score in scorers.values():
        score(lines[0]["query"], lines[0]["prediction"][:8])
    for line in lines:
        ids = line["prediction"]
        for name, score in scorers.items():
            started = time.perf_counter()
            scores = np.array(score(line["query"], ids))
            seconds = time.perf_counter() - started
            quality = measures([ids[n] for n in best_first(ids, scores)], dict.fromkeys(line["relevant"], 1))
            results[name].append(quality | {"seconds": seconds, "scores": scores})
    rival = results[RIVAL]
    gap = max(
        np.abs(a["scores"] - b["scores"]).max()
        for a, b in zip(rival, results["bertlab, no cache"], strict=True)
    )
    print(f"Without a cache, the scores are within {gap:.1e} of CrossEncoder's.")
    return {
        name: {key: fmean(one[key] for one in own) for key in ("map", "ndcg_at_10", "seconds")}
        | {"lead": median(theirs["seconds"] / one["seconds"] for theirs, one in zip(rival, own, strict=True))}
        for name, own in results.items()
    }


def plot(figures: Mapping[str, Mapping[str, float]], file: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, ScalarFormatter

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "xlabel": "ms a query", "ylabel": "nDCG@10"})
    for (name, one), marker in zip(figures.items(), "os^vD<>PX*" * len(figures), strict=False):
        axes.scatter(1000 * one["seconds"], 100 * one["ndcg_at_10"], marker=marker, label=name)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside right upper")
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", help="the passages with their ids")
    parser.add_argument("students", nargs="+")
    parser.add_argument("--teacher", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--bi-encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="'' for none")
    parser.add_argument("--dtypes", nargs="+", default=["fp32", "compressed"])
    parser.add_argument("--queries", metavar="RUN")
    parser.add_argument("--count", type=int, help="how many of the queries")
    parser.add_argument("--plot", metavar="FILE")
    options = parser.parse_args()
    tune_for_work()
    file = Path(options.queries or options.students[0], "predictions/dev.jsonl")
    lines = [one for one in map(json.loads, file.read_bytes().splitlines()) if one["relevant"]][
        : options.count
    ]
    wanted = {passage for line in lines for passage in line["prediction"]}
    texts = {own: text for own, text in read_corpus(SplitReader(open_files(options.corpus))) if own in wanted}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        figures = contest(dict(contestants(options, texts, Path(folder))), lines)
    print(f"{f'{len(lines)} queries':<40}{'MAP':>8}{'nDCG@10':>9}{'ms a query':>12}{'lead':>8}")
    for name, one in figures.items():
        quality = f"{100 * one['map']:8.2f}{100 * one['ndcg_at_10']:9.2f}"
        print(f"{name:<40}{quality}{1000 * one['seconds']:12,.1f}{one['lead']:7.2f}x")
    if options.plot:
        plot(figures, options.plot)


if __name__ == "__main__":
    main()
