"""What a benchmark counts. How long its steps take is not tested."""

import json
import time
from pathlib import Path

import pytest
import torch

from bertlab.data.features import Features
from bertlab.models.packed.network import PackedNetwork
from bertlab.reports.comparison import Comparison, render
from tests.running import assert_same_weights, refusal, run

SHORT = ["steps=3", "warmup_steps=1", "scored_examples=4"]


def without_data(arguments):
    return [one for one in arguments if not one.startswith(("data.train", "data.dev"))]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("kind", ["classify", "regress", "qa", "choice", "mlm", "asr"])
def test_synthetic_inputs_have_the_full_length_and_pytorch_counts_the_same_flops(own_task, kind, mode):
    no_filler = [] if kind == "asr" else ["data.max_length=64", "batch_size=32", "scored_examples=32"]
    keys = [*without_data(own_task(kind)), *SHORT, *no_filler]
    folder = run("benchmark", "run", *keys, "synthetic=true", f"mode={mode}")
    results = folder.read_results()
    rates = results["throughput"]
    tokens = {"choice": 4 * 64, "asr": 100}.get(kind, 64)
    assert rates["tokens_per_second"] / rates["examples_per_second"] == pytest.approx(
        tokens, rel=0.1 * (kind == "asr")
    )
    assert ("audio_seconds_per_second" in rates) == (kind == "asr")
    assert results["benchmark"]["steps"] == 3
    assert results["benchmark"]["counted_flops_ratio"] == pytest.approx(1, abs=0.02)
    assert results["metrics"]["train"]["loss"] > 0 < results["metrics"]["dev"]["loss"]
    assert not folder.model.exists()
    assert folder.read_config()["data"]["train"] is None


def test_warm_up_is_left_out_and_waiting_is_told_apart(own_task, monkeypatch):
    """On a clock that a batch moves by 1 s, and the forward passes by 100, 1, 2 and 6 s."""
    now, costs = [0.0], [100, 1, 2, 6]

    def costing(original, seconds):
        def call(*arguments):
            now[0] += seconds()
            return original(*arguments)

        return call

    def clock():
        now[0] += 1e-9
        return now[0]

    monkeypatch.setattr(time, "perf_counter", clock)
    monkeypatch.setattr(
        PackedNetwork, "forward", costing(PackedNetwork.forward, lambda: costs.pop(0) if costs else 0)
    )
    monkeypatch.setattr(Features, "collate", costing(Features.collate, lambda: 1))
    results = run("benchmark", "run", *own_task(), *SHORT, "batch_size=2").read_results()
    figures = results["benchmark"]
    assert [figures["step_seconds"][name] for name in ("mean", "p50", "p90")] == pytest.approx([4, 3, 6.2])
    assert figures["data_wait_share"] == pytest.approx(3 / 12)
    assert results["throughput"]["examples_per_second"] == pytest.approx(3 * 2 / 12)


def test_a_decomposed_model_is_timed_with_and_without_its_cache(own_task, capsys):
    folder = run("benchmark", "run", *own_task("qa"), *SHORT, "mode=eval", "distill.sep_layers=2")
    figures = folder.read_results()["benchmark"]
    assert figures["cached"]["flops_per_example"] < 0.8 * figures["flops_per_example"]
    assert "with the cache" in capsys.readouterr().out
    assert not (folder.path.parent / "outputs").exists()  # No teacher was trained.


@pytest.mark.slow
def test_profiles(own_task):
    trace = run("benchmark", "torch", *own_task(), *SHORT, "profile=torch").path / "trace.json"
    names = [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("Optimizer.step#AdamW.step") == 3
    listing = run("benchmark", "python", *own_task(), *SHORT, "profile=python").path / "profile.txt"
    assert "training_step" in listing.read_text()


@pytest.mark.slow
def test_compiled_layers_give_the_same_weights(own_task, monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, _):  # Generating code would take a minute.
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda *given, **options: compile_with(*given, **options, backend=backend)
    )
    assert_same_weights(
        run("train", "plain", *own_task()), run("train", "compiled", *own_task(), "compile=true")
    )
    assert graphs


def test_synthetic_input_excludes_real_data(own_task, capsys):
    assert "Leave out data.train" in refusal(capsys, "benchmark", *own_task(), "synthetic=true")


@pytest.mark.slow
def test_benchmarks_are_ranked_by_speed_in_one_table(own_task):
    synthetic = [*without_data(own_task()), *SHORT, "synthetic=true", "scored_examples=99", "precision=16"]
    folders = {size: run("benchmark", f"all/{size}", *synthetic, f"batch_size={size}") for size in (2, 4)}
    rates = {size: one.read_results()["throughput"]["examples_per_second"] for size, one in folders.items()}
    comparison = Comparison.of([Path("all")])
    (ranking,) = comparison.rankings
    assert [row.settings["batch_size"] for row in ranking.rows] == sorted(rates, key=rates.get, reverse=True)
    assert "so 32 was timed" in render(comparison, "markdown")
