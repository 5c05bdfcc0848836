"""Scores are fractions in files and percentages on screen."""

from collections.abc import Mapping


def is_percentage(metric: str) -> bool:
    return not metric.endswith(("loss", "perplexity", "threshold", "per_second"))


def format_score(metric: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    if metric.endswith("per_second"):
        return f"{value:,.2f}"
    return f"{100 * value:.2f}" if is_percentage(metric) else f"{value:.4f}"


def describe_metrics(metrics: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {format_score(name, value)}" for name, value in metrics.items())
