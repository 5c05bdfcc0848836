"""The guarantees of docs/guarantees.md, for every task family."""

import csv
import json
import os
import signal
from pathlib import Path
from unittest.mock import ANY

import pytest
import torch

from bertlab.cli import main
from bertlab.runs.folder import RunFolder
from bertlab.training.evaluation import Evaluator
from bertlab.training.module import Learner
from tests.contract.families import FAMILIES
from tests.running import assert_same_weights, checkpoint, finish, run, start
from tests.tiny import read_lines, save_model

pytestmark = pytest.mark.slow

# With a rate of 0 the weights stand still, and Adam's first moment is a fixed mix of the gradients of
# all updates, of which the short last one is half.
GRADIENTS = ["model.dropout=0", "lr=0", "optim.betas=[0.5,0.5]", "optim.clip_norm=null"]
SIX_STEPS = ["data.limit=7", "batch_size=3", "max_steps=6", "validate_every=2", "log_every=4"]


class Suite:
    def __init__(self, folder, own_task, tiny_bert):
        self.folder, self._own_task, self._tiny_bert = folder, own_task, tiny_bert

    def arguments(self, name, *overrides):
        family = FAMILIES[name]
        arguments = [*self._own_task(family.data), *family.overrides]
        if family.model_type != "bert":
            start = self.folder / family.model_type
            arguments += [
                f"model.pretrained={start if start.exists() else save_model(start, family.model_type)}"
            ]
        if "student" in name:
            teacher = self.once(f"teacher_{family.data}", "train", *self._own_task(family.data))
            arguments += [f"distill.teacher={teacher.path}", f"model.config={self._tiny_bert}"]
        return [family.command, *arguments, *overrides]

    def once(self, title, command, *overrides):
        out = self.folder / title
        return RunFolder(out) if out.exists() else run(command, out, *overrides)

    def train(self, name, title, *overrides):
        return self.once(f"{name}_{title}", *self.arguments(name, *overrides))

    def evaluate(self, name, title, *overrides):
        trained = self.train(name, "unbroken", *SIX_STEPS)
        return self.once(f"{name}_{title}", "eval", f"checkpoint={trained.path}", *overrides)


@pytest.fixture(params=FAMILIES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def suite(tmp_path_factory, own_task, tiny_bert):
    return Suite(tmp_path_factory.mktemp("contract"), own_task, tiny_bert)


@pytest.fixture(scope="module")
def two_processes(suite):
    commands = {}
    for name in FAMILIES:
        commands[f"{name}_ddp"] = suite.arguments(name, *GRADIENTS, "micro_batch_size=2")
        commands[f"{name}_fsdp"] = suite.arguments(name, *GRADIENTS, "micro_batch_size=2", "strategy=fsdp")
        if FAMILIES[name].is_packed:
            commands[f"{name}_graphs"] = [*commands[f"{name}_ddp"], "cuda_graphs=true"]
        trained = suite.train(name, "unbroken", *SIX_STEPS)
        for count in (7, 1):
            commands[f"{name}_{count}_of_two"] = [
                "eval",
                f"checkpoint={trained.path}",
                f"data.limit={count}",
                "batch_size=4",
            ]
    common = ["devices=2", "accelerator=cpu", "logger=csv"]
    listed = [[*arguments, *common, f"out={suite.folder / title}"] for title, arguments in commands.items()]
    (suite.folder / "commands.json").write_text(json.dumps(listed))
    status, output = finish(
        start(Path(__file__).with_name("two_processes.py"), suite.folder / "commands.json"), 900
    )
    assert status == 0, output
    return {title: RunFolder(suite.folder / title) for title in commands}


def gradients(folder):
    return {number: state["exp_avg"] for number, state in checkpoint(folder)["optimizer"]["state"].items()}


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[key] - second[key]).abs().max() for key in first if first[key].is_floating_point())


def assert_same_gradients(folder, expected):
    moments = gradients(folder), gradients(expected)
    assert max(moment.abs().max() for moment in moments[1].values()) > 1e-2
    torch.testing.assert_close(*moments, atol=1e-5, rtol=0)
    assert float(curve(folder)[-1]["train/loss"]) == pytest.approx(
        float(curve(expected)[-1]["train/loss"]), rel=1e-5
    )


def assert_same_scores(folder, expected, count, but=None):
    results = folder.read_results()
    assert results["examples"]["dev"] == count
    for metric, value in expected.read_results()["metrics"]["dev"].items():
        tolerance = 1e-5 * (value if metric == "perplexity" else 1)  # The same bound, on its logarithm.
        assert results["metrics"]["dev"][metric] == pytest.approx(value, abs=tolerance), metric
    lines = [read_lines(one.predictions_file("dev")) for one in (folder, expected)]
    assert len(lines[0]) == count
    for line, expected_line in zip(*lines, strict=True):
        assert line == {key: ANY if key == but else roughly(value) for key, value in expected_line.items()}


def roughly(value):
    return list(map(roughly, value)) if isinstance(value, list) else pytest.approx(value, abs=1e-5)


def curve(folder):
    with folder.metrics_file.open() as file:
        return [{k: v for k, v in row.items() if "per_second" not in k} for row in csv.DictReader(file)]


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_gradients_do_not_depend_on_the_micro_batch_size(suite, name, micro_batch_size):
    split = suite.train(name, f"micro_{micro_batch_size}", *GRADIENTS, f"micro_batch_size={micro_batch_size}")
    whole = suite.train(name, "whole", *GRADIENTS)
    if FAMILIES[name].batch_norm:  # The manual's exception, and proof that the batch is really split.
        assert largest_difference(gradients(split), gradients(whole)) > 1e-3
    else:
        assert_same_gradients(split, whole)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gradients_do_not_depend_on_the_process_count(suite, two_processes, name, strategy):
    shared, alone = two_processes[f"{name}_{strategy}"], suite.train(name, "whole", *GRADIENTS)
    assert shared.read_results()["environment"]["processes"] == 2
    if FAMILIES[name].batch_norm:  # All processes must still score with the statistics that are saved.
        alone = suite.once(f"{name}_{strategy}_again", "eval", f"checkpoint={shared.path}")
    else:
        assert_same_gradients(shared, alone)
    assert_same_scores(shared, alone, 7)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.is_packed])
def test_gradients_do_not_depend_on_cuda_graphs_flat_buffer(suite, two_processes, name):
    replayed = two_processes[f"{name}_graphs"]
    assert replayed.read_results()["environment"]["cuda_graphs"], "it fell back to the plain path"
    assert_same_gradients(replayed, suite.train(name, "whole", *GRADIENTS))


def test_scores_do_not_depend_on_the_batch_size(suite, name):
    assert_same_scores(
        suite.evaluate(name, "one_by_one", "batch_size=1"), suite.evaluate(name, "7", "data.limit=7"), 7
    )


@pytest.mark.parametrize("count", [7, 1])
def test_scores_do_not_depend_on_the_process_count(suite, two_processes, name, count):
    alone = suite.evaluate(name, str(count), f"data.limit={count}")
    assert_same_scores(two_processes[f"{name}_{count}_of_two"], alone, count)


def test_the_saved_model_gives_the_runs_scores(suite, name):
    assert_same_scores(
        suite.evaluate(name, "7", "data.limit=7"), suite.train(name, "unbroken", *SIX_STEPS), 7
    )


def signal_in_step(monkeypatch, step, number=signal.SIGTERM):
    original = Learner.training_step

    def training_step(learner, *arguments):
        assert all(module.training for module in learner.modules())
        if learner.progress.step + 1 == step:
            os.kill(os.getpid(), number)
        original(learner, *arguments)

    monkeypatch.setattr(Learner, "training_step", training_step)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_stopped_at_every_step_ends_like_an_unbroken_one(suite, name, workers, monkeypatch, tmp_path):
    """Six steps cover the middle of an epoch, its last batch, and a validation that is still due."""
    unbroken = suite.train(name, "unbroken", *SIX_STEPS)
    command, *overrides = suite.arguments(name, *SIX_STEPS, f"data.workers={workers}")
    arguments = [command, *overrides, "logger=csv", "accelerator=cpu", "out=broken"]
    broken = RunFolder(tmp_path / "broken")
    for step in range(1, 7) if workers == 0 else [3]:
        with monkeypatch.context() as patch:
            signal_in_step(patch, step)
            assert main(arguments) == 128 + signal.SIGTERM
        assert (broken.status(), broken.read_results()["steps"]) == ("interrupted", step)
        assert checkpoint(broken)["global_step"] == step
        arguments = [command, "resume=broken"]
    assert main(arguments) == 0
    assert_same_weights(broken, unbroken)
    assert curve(broken) == curve(unbroken)
    assert broken.read_results()["selection"] == unbroken.read_results()["selection"]


def test_the_seed_decides_the_weights(suite, name):
    first, again, other = (
        suite.train(name, title, f"seed={seed}") for title, seed in [("a", 0), ("b", 0), ("c", 1)]
    )
    assert_same_weights(first, again)
    assert largest_difference(*(checkpoint(one)["state_dict"] for one in (first, other))) > 1e-3


def test_intervals_count_updates_and_only_validation_leaves_training_mode(suite, name, monkeypatch):
    signal_in_step(monkeypatch, step=-1)
    modes, original = [], Evaluator.outputs

    def outputs(evaluator, network, *arguments):
        with network.register_forward_pre_hook(lambda module, _: modes.append(module.training)):
            return original(evaluator, network, *arguments)

    monkeypatch.setattr(Evaluator, "outputs", outputs)
    intervals = ["max_steps=5", "validate_every=2", "log_every=1", "checkpoints.snapshot_every=3"]
    schedule = ["schedule=linear", "schedule.warmup=1", "lr=0.004"]
    folder = suite.train(name, "intervals", *intervals, "micro_batch_size=2", *schedule)
    rows = curve(folder)
    assert [float(row["train/lr"]) for row in rows] == pytest.approx([0, 0.004, 0.003, 0.002, 0.001])
    assert [int(row["step"]) for row in rows if row["dev/loss"]] == [2, 4, 5]
    assert [path.name for path in folder.snapshot(3).parent.iterdir()] == ["step-3"]
    assert modes
    assert not any(modes)
