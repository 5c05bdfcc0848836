"""The table that closes a run."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bertlab.reports.classes import are_exclusive, class_rows, is_by_class
from bertlab.reports.frontier import describe_interval, frontier_table
from bertlab.reports.tables import as_terminal, printable
from bertlab.runs.scores import BASELINES, describe_metrics, format_score

_SHOWN_THRESHOLDS = (0.5, 0.7, 0.9, 0.99)


def summarise(results: Mapping[str, Any], folder: Path) -> str:
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    warnings = [("warning", warning) for warning in results["warnings"]]
    rows = [warnings.pop(0)] if results.get("learned") is False else []
    rows += [("recipe", results["recipe"])] if "recipe" in results else []
    is_compression = results["command"] == "compress"
    rows += _compression_rows(results) if is_compression else _score_rows(results)
    rows += [*_cost_rows(results), ("run folder", str(shown))]
    if is_compression:
        rows.append(("serve", f"bertlab serve {shlex.quote(f'checkpoint={shown}')}"))
    if results["command"].endswith("train"):
        needs = " data.dev=LABELLED_FILE" * (results["objective_metric"]["name"] == "agreement")
        rows.append(("evaluate", f"bertlab eval {shlex.quote(f'checkpoint={shown}')}{needs}"))
    rows += warnings
    width = max(len(title) for title, _ in rows)
    lines = [
        f"{results['task']} with {results['model']}",
        *(f"  {title:<{width}}  {text}" for title, text in rows),
    ]
    table = ["", as_terminal([frontier_table(found)], [])] if (found := results.get("compression")) else []
    return "\n".join([*table, "", *map(printable, lines)])


def _compression_rows(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    found, split = results["compression"], results["objective_metric"]["split"]
    cached = ", with its passages in a cache (bertlab index)" * found["needs_cache"]
    yield "chosen", f"{found['chosen']}, {found['speedup']:.1f}x as fast as {found['reference']}{cached}"
    yield (
        "kept",
        f"{found['kept']:.1%} of the {found['metric']} ({describe_interval(found['interval'])}), on "
        f"{found['reported_on']:,} other {split} examples",
    )
    if found["original"]:
        yield "  the original", describe_metrics(found["original"])
        yield "  this model", describe_metrics(results["metrics"][split])


def _score_rows(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for split, metrics in results["metrics"].items():
        yield (
            f"{split} ({results['examples'][split]:,})",
            describe_metrics(metrics) or "predicted; no labels to score",
        )
        for name, scores in results.get("baselines", {}).items():
            if scores.get(split):
                yield f"  baseline: {BASELINES[name]}", describe_metrics(scores[split])
        classes = results["classes"].get(split, {})
        if is_by_class(metrics) or not are_exclusive(classes):
            yield from class_rows(classes)
        yield from _coverage_rows(results.get("coverage", {}).get(split, []))
        if (answered := results.get("answered", {}).get(split)) is not None:
            yield f"  not abstaining ({answered['examples']:,})", _with_interval(answered)
    objective = results["objective_metric"]["name"]
    if (selection := results.get("selection")) and "out_of_fold" not in results:
        best, last = (
            f"{format_score(objective, one['metrics'][objective])} at step {one['step']}"
            for one in (selection["best"], selection["last"])
        )
        yield "selected", f"the {selection['select']} ({objective}: best {best}, last {last})"
    for name, probe in results.get("probes", {}).items():
        first, last = (
            f"{format_score(probe['metric'], one['score'])} at step {one['step']}"
            for one in (probe["scores"][0], probe["scores"][-1])
        )
        yield f"probe {name}", f"{probe['metric']} from {first} to {last}"
    if distillation := results.get("distillation"):
        yield from _distillation_rows(distillation, objective)


def _coverage_rows(table: Sequence[Mapping[str, float]]) -> Iterator[tuple[str, str]]:
    """Without a threshold that keeps the same examples as the one before."""
    kept = None
    for row in table:
        if row["threshold"] in _SHOWN_THRESHOLDS and row["examples"] != kept:
            kept = row["examples"]
            yield f"  confidence >= {row['threshold']} ({kept:,})", _with_interval(row)


def _with_interval(row: Mapping[str, float]) -> str:
    shown = describe_metrics({name: row[name] for name in ("coverage", "precision") if name in row})
    return f"{shown} ({100 * row['low']:.1f} to {100 * row['high']:.1f})" if "low" in row else shown


def _distillation_rows(distillation: Mapping[str, Any], objective: str) -> Iterator[tuple[str, str]]:
    for role in ("teacher", "student"):
        if side := distillation[role]:
            cost = f"{side['flops_per_example'] / 1e9:.3g} GFLOPs an example"
            if cached := side.get("cached_flops_per_example"):
                cost += f", {cached / 1e9:.3g} with the cache"
            yield role, f"{objective} {format_score(objective, side['objective'])}, {cost}"
    if (retained := distillation["retained"]) is not None:
        yield "retained", f"{retained:.1%} of the score, with {distillation['flop_speedup']:.2f}x fewer FLOPs"
    if speedup := distillation.get("speedup"):
        cached = ", with the cache" * ("cached_flops_per_example" in distillation["student"])
        yield "measured", f"{speedup:.2f}x as fast as the teacher here{cached}"


def _cost_rows(results: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    units = {name.removesuffix("_per_second"): rate for name, rate in results["throughput"].items()}
    yield (
        "throughput",
        ", ".join(
            f"{rate:,.{1 if rate >= 1 else 3}f} {unit.replace('_', ' ')}/s" for unit, rate in units.items()
        ),
    )
    if figures := results.get("benchmark"):
        yield from _benchmark_rows(figures)
    if results["peak_memory_mb"]:
        yield "peak memory", f"{results['peak_memory_mb']:,.0f} MB"


def _benchmark_rows(figures: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    def latencies(of: Mapping[str, Any]) -> str:
        return ", ".join(f"{name} {1000 * seconds:,.1f}" for name, seconds in of["step_seconds"].items())

    yield "step, ms", f"{latencies(figures)}, over {figures['steps']} steps of mode={figures['mode']}"
    yield "waiting for data", f"{figures['data_wait_share']:.1%} of the time"
    counted = f"PyTorch counts {figures['counted_flops_ratio']:.1%} of that"
    yield "forward pass", f"{figures['flops_per_example'] / 1e9:.3g} GFLOPs an example; {counted}"
    best = figures["matrix_product_flops_per_second"] / 1e9
    yield "utilisation", f"{figures['utilisation']:.1%} of a matrix product's {best:,.0f} GFLOP/s"
    if "startup_seconds" in figures:
        graphs = (
            f"; {figures['cuda_graphs']} CUDA graphs were recorded in {figures['recording_seconds']:.1f} s"
        )
        yield (
            "start-up",
            f"{figures['startup_seconds']:.1f} s beyond the usual steps"
            + graphs * bool(figures["cuda_graphs"]),
        )
    if cached := figures.get("cached"):
        cost = f"{cached['flops_per_example'] / 1e9:.3g} GFLOPs an example"
        yield "with the cache", f"{cached['examples_per_second']:,.1f} examples/s, {cost}"
        yield "  step, ms", latencies(cached)
