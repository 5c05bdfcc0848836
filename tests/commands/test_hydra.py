"""What someone who knows Hydra expects of any Hydra application."""

import csv
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import bertlab
from bertlab.cli import main
from bertlab.compose.request import Request
from bertlab.config.schema import flatten
from bertlab.config.settings import TrainSettings
from bertlab.runs.folder import RunFolder
from tests.running import ROOT, refusal, run, write_configs


@pytest.fixture(autouse=True)
def _own_configs():
    write_configs(
        {
            "experiment/short": "epochs: 1\nseed: 1\nstudy: ablation\nhydra.run.dir: runs/${study}-${seed}",
            "experiment/large": "defaults: [override /model: bert_large]\nseed: 2\nbatch_size: 32",
            "experiment/typo": "epoch: 1",
            "experiment/few": "data.limit: 3\nsplit: train",
            "experiment/again": "resume: runs/earlier",
            "experiment/mix": "data.mix: {wiki: 7, news: 3}",
            "cluster/north": "site: {name: north, cores: 4}\ndata.workers: 0",
            "study": "defaults: [train, _self_, override experiment: large]\nlr: 0.5",
        }
    )
    Path("mine/experiment/headless.yaml").write_text("lr: 0.5")


def printed(capsys, arguments):
    capsys.readouterr()
    assert main([*arguments.split(), "-cd", "mine"]) == 0
    return capsys.readouterr().out


def shown(capsys, arguments):
    return flatten(yaml.safe_load(printed(capsys, arguments)))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("+experiment=short", {"experiment": "short", "epochs": 1, "out": "runs/ablation-1"}),
        ("experiment=[short,large]", {"epochs": 1, "seed": 2, "model.name": "bert_large"}),
        ("+experiment=large +experiment=short", {"experiment": ["large", "short"], "seed": 1}),
        ("-cn study +experiment=short", {"experiment": ["large", "short"], "lr": 0.5}),
        ("-cn study experiment=short", {"experiment": "short", "model.name": "bert_tiny"}),
        ("+cluster=north site.cores=8 +note=x", {"site.name": "north", "site.cores": 8, "note": "x"}),
        ("+model=minilm +root=/a data.dir=${root}/b", {"model.name": "minilm", "data.dir": "/a/b"}),
        ("experiment=short out=here/${study}", {"out": "here/ablation"}),
        ("hydra.run.dir=a/${task.name},${seed} task=mrpc", {"out": "a/mrpc,42"}),
        ("task=mrpc optim=lamb hydra.run.dir=${lr}", {"out": "0.0005"}),
        ("hydra.run.dir=${hydra.job.override_dirname} seed=1 epochs=2", {"out": "epochs=2,seed=1"}),
        ("+chosen=${hydra:runtime.choices.model}", {"chosen": "bert_tiny"}),
        ("experiment=bert_24h debug=fdr", {"max_steps": 1, "time_budget": None, "logger.name": "csv"}),
    ],
)
def test_overrides_mean_what_they_do_in_hydra(capsys, arguments, expected):
    config = shown(capsys, f"train --cfg job {arguments}")
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train note=x", "+note=VALUE"),
        ("train +experiment=shrot", "Did you mean short"),
        ("train experiment=[short,lrage]", "Did you mean large"),
        ("train cluster=north", "+cluster=north"),
        ("train experiment=typo", "Did you mean epochs"),
        ("train experiment=[short,headless]", "# @package _global_"),
        ("train experiment=again", "resume=runs/earlier in the command"),
        ("train probing.lr=1", "bertlab pretrain"),
        ("train experiment=mix", "bertlab pretrain"),
        ("pretrain probes=[../task/mrpc]", "is a path"),
        ("train +data.note=x", "data.note=x: no such key"),
        ("train +checkpoint=x", "another name"),
        ("train hydra.run.dir=${tsak.name}", "tsak.name"),
        ("train hydra.rnu.dir=x", "Did you mean hydra.run.dir"),
        ("train hydra/launcher=joblib", "Add -m"),
        ("train +log=${hydra:runtime.output_dir}", "use ${out}"),
        ("train --cfg job -p modle", "Did you mean model"),
        ("train --cfg jobs", "invalid choice"),
        ("train --experimental-rerun x.pickle", "--config-path RUN"),
        ("eval checkpoint=x debug=overfit", "trains"),
        ("predict checkpoint=x input=y +note=z", "no such key"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split(), "-cd", "mine")
    assert os.listdir() == ["mine"]  # noqa: PTH208


@pytest.mark.parametrize(("key", "meant"), [("learning_rate", "lr"), ("experimnt", "experiment")])
def test_an_own_key_that_resembles_one_of_bertlabs_gets_a_warning(capsys, key, meant):
    assert main(["train", "--cfg", "job", f"+{key}=1", "+note=x"]) == 0
    (warning,) = capsys.readouterr().err.splitlines()
    assert f"{key} is your own key" in warning
    assert warning.endswith(f" {meant}.")


def test_a_mix_replaces_a_recipes_whole(capsys):
    config = printed(capsys, "pretrain -c job -p data.mix experiment=mix data.mix={wiki:1,web:2}")
    assert yaml.safe_load(config) == {"wiki": 1, "web": 2}


def test_a_key_counts_as_chosen_even_where_a_file_repeats_its_default():
    request = Request(
        "train", TrainSettings, ("experiment=large", "task=mrpc", "lr=1"), (Path("mine").absolute(),)
    )
    assert request.chosen == {"experiment", "task", "lr", "model", "seed", "batch_size"}


@pytest.mark.parametrize("command", ["train", "pretrain", "eval checkpoint=x"])
def test_hydras_flags(capsys, monkeypatch, command):
    for name, value in {"handlers": [], "level": logging.WARNING}.items():  # --info takes these over.
        monkeypatch.setattr(logging.getLogger(), name, value)
    job, hydra, both = (
        shown(capsys, f"{command} --cfg {one} +experiment=short") for one in ("job", "hydra", "all")
    )
    assert both == hydra | job
    assert hydra["hydra.run.dir"] == "runs/${study}-${seed}"
    assert shown(
        capsys, f"{command} -c hydra -p hydra.run --resolve hydra.run.dir=${{batch_size}} batch_size=7"
    ) == {"dir": "7"}
    assert printed(capsys, f"{command} -c job -p logger logger=csv") == "# @package logger\nname: csv\n"
    assert "--shell-completion" in printed(capsys, f"{command} --hydra-help")
    assert "experiment/short" in printed(capsys, f"{command} --info defaults +experiment=short")


@pytest.mark.parametrize("flag", ["--cfg job", "--cfg all --resolve", "-c job -p callbacks", "--info config"])
def test_no_flag_prints_a_secret(capsys, monkeypatch, flag):
    for name, value in {"handlers": [], "level": logging.WARNING}.items():
        monkeypatch.setattr(logging.getLogger(), name, value)
    keys = "callbacks.own._target_=my.Part callbacks.own.auth=[me,sesame] +hub_token=sesame"
    output = printed(capsys, f"train {flag} {keys} hydra.job.env_set.HF_TOKEN=sesame")
    assert "auth: <withheld>" in output
    assert "sesame" not in output


@pytest.mark.slow
def test_the_tab_key_in_bash():
    Path("bin").mkdir()
    Path("bin/bertlab").write_text(f"#!{sys.executable}\nfrom bertlab.entry import run\nrun()\n")
    Path("bin/bertlab").chmod(0o755)
    script = """
    eval "$(bertlab -sc install=bash)"
    for COMP_LINE in "$@"; do
        words=($COMP_LINE); COMP_CWORD=$((${#words[@]} - 1)); hydra_bash_completion; echo "${COMPREPLY[*]}"
    done"""
    lines = {
        "bertlab pre": "pretrain prepare predict",
        "bertlab train -cd mine +experiment=sh": "+experiment=short",
        "bertlab train +experiment=fsdp lr=1,2 -m task=qa task.doc": "task.doc_stride=",
        f"python {os.path.relpath(ROOT)}/eval.py spl": "split=",
    }
    path = os.pathsep.join(
        [str(Path("bin").absolute()), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        ["bash", "-c", script, "bash", *lines], env=environment, capture_output=True, text=True
    )
    assert (done.stdout.splitlines(), done.stderr) == ([*lines.values()], "")


def test_own_keys_are_stored_and_survive_a_resume_and_a_repeat(own_task, capsys):
    keys = ["train", *own_task(), "logger=csv", "accelerator=cpu", "-cd", "mine", "+experiment=short"]
    keys += ["+cluster=north", "+note=first", "+hub_token=swordfish", "resume=auto"]
    assert main(keys) == 0
    folder = RunFolder(Path("runs/ablation-1"))
    own = {"note": "first", "site.name": "north", "study": "ablation", "hub_token": "<withheld>"}
    assert flatten(folder.read_config()).items() > own.items()
    assert not [file for file in folder.path.rglob("*.*") if b"swordfish" in file.read_bytes()]

    assert shown(capsys, f"train -c job resume={folder.path}").items() > own.items()
    assert shown(capsys, f"train -c job resume={folder.path} note=second +cluster=north")["note"] == "second"
    assert shown(capsys, f"train -c job resume={folder.path} +label=${{study}}-2")["label"] == "ablation-2"
    assert main(keys) == 0
    assert "already finished" in capsys.readouterr().err
    again = shown(
        capsys, f"train -c job -cp {folder.path} debug=fdr hydra.run.dir=${{note}}-${{seed}} seed=5"
    )
    assert again.items() > (own | {"out": "first-5", "max_steps": 1}).items()

    scored = run("eval", "scored", f"checkpoint={folder.path}", "-cd", "mine", "+experiment=few", "+note=x")
    assert (scored.read_results()["examples"], scored.read_config()["note"]) == ({"train": 3}, "x")


def test_a_call_from_python_refuses_a_config_that_sweeps():
    write_configs({"experiment/grid": "hydra.mode: MULTIRUN"})
    with pytest.raises(bertlab.UserError, match="one run"):
        bertlab.train(experiment=["short", "grid"], config_dir="mine")


def test_debug_trains_one_batch_overfits_and_profiles(own_task):
    keys = [one for one in own_task() if not one.startswith(("max_steps", "epochs", "lr"))]
    results = run("train", "fdr", *keys, "debug=fdr", "batch_size=4").read_results()
    assert (results["steps"], results["examples"]) == (1, {"train": 4, "dev": 4})

    with run(
        "train", "overfit", *keys, "debug=overfit", "batch_size=4", "lr=1e-2"
    ).metrics_file.open() as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file)]
    assert losses[-1] < losses[0] / 10

    assert "training_step" in run("train", "profiled", *keys, "debug=profiler").log_file.read_text()


def test_the_printed_config_has_the_values_that_the_run_fills_in(own_task, capsys):
    keys = [*own_task("qa"), "distill.alpha=0.5", "data.max_length=null"]
    assert main(["train", "--cfg", "job", *keys]) == 0
    text = capsys.readouterr().out
    stored, promised = run("train", "student", *keys).read_config(), yaml.safe_load(text)
    assert promised["distill"] == stored["distill"] | {"start": None, "teachers_dir": None}
    assert (promised["task"], promised["data"]["max_length"]) == (
        stored["task"],
        stored["data"]["max_length"],
    )
    assert "  teachers_dir: null # default: outputs/teachers\n" in text
    assert shown(capsys, "train -c job task=mrpc")["data.max_length"] == 128
