"""Run folders written as training writes them, with scores that follow from their predictions."""

import yaml

from bertlab.runs.folder import RunFolder

EXAMPLES = 100
HOSTILE = "<img src=x onerror=alert(1)> $\\oops{$ | *a* [b](c) &amp; \"模型'"


def write_run(path, *, wrong=range(20), task="rte", model="bert_tiny", results=None, **settings):
    """A finished run that gets the examples in `wrong` wrong. `results` overrides keys of its results."""
    folder = RunFolder(path)
    config = {
        "task": {"name": task},
        "model": {"name": model, "base": f"hub/{model}", "pretrained": f"hub/{model}"},
        "data": {"dir": task, "limit": None},
        "distill": {"alpha": None},
        "logger": {"run_name": path.name},
        "lr": 2e-5,
        "seed": 1,
        "out": str(path),
    }
    for key, value in settings.items():
        config[key] = config.get(key, {}) | value if isinstance(value, dict) else value
    (path / "predictions").mkdir(parents=True)
    folder.config_file.write_text(yaml.safe_dump(config, sort_keys=False))
    folder.metrics_file.write_text("step,train/loss,dev/accuracy\n1,0.7,\n2,0.5,\n2,,0.8\n")
    folder.write_predictions(
        "dev",
        (
            {"id": index, "label": str(index % 2), "prediction": str((index + (index in wrong)) % 2)}
            for index in range(EXAMPLES)
        ),
    )
    accuracy = 1 - len(wrong) / EXAMPLES
    finished = {
        "status": "finished",
        "metrics": {"dev": {"accuracy": accuracy, "loss": 0.5}},
        "examples": {"dev": EXAMPLES},
        "objective": accuracy,
        "objective_metric": {"split": "dev", "name": "accuracy", "maximize": True},
        "throughput": {"examples_per_second": 1234.5, "tokens_per_second": 50000},
        "peak_memory_mb": 640,
        "environment": {"data": {"dev": task}},
    }
    folder.write_results(finished | (results or {}))
    return folder


def write_failed_run(path, error="The loss is not finite.", **settings):
    folder = write_run(path, **settings)
    folder.write_results({"status": "failed", "steps": 3, "error": error})
    return folder


def scored(name, value, maximize=True, **metrics):
    """Results whose objective is the dev metric `name`."""
    return {
        "metrics": {"dev": {name: value, **metrics}},
        "objective": value,
        "objective_metric": {"split": "dev", "name": name, "maximize": maximize},
    }
