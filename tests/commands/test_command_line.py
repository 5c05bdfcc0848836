import configparser
from pathlib import Path

import pytest
import yaml

from bertlab import resources
from bertlab.cli import main
from bertlab.commands import SUMMARIES
from bertlab.config.schema import flatten, validate
from bertlab.config.settings import TrainSettings
from bertlab.tasks.registry import create_task
from tests.running import ROOT, assert_same_weights, finish, refusal, run, start
from tests.tiny import write_lines


def composed(capsys, *overrides, command="train"):
    assert main([command, "--cfg", "job", *overrides]) == 0
    return yaml.safe_load(capsys.readouterr().out)


def test_a_task_brings_its_model_and_settings_and_the_command_line_wins(capsys):
    def chosen(*overrides):
        config = composed(capsys, *overrides)
        return config["model"]["name"], config["lr"], config["epochs"]

    assert chosen() == ("bert_tiny", 3e-4, 4)
    assert chosen("task=squad") == ("bert_base", 3e-5, 2)
    assert chosen("epochs=7", "model=bert_large", "lr=1e-4", "task=squad") == ("bert_large", 1e-4, 7)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("deformer_squad_base", {"distill.alpha": 1.1, "distill.sep_layers": 9, "schedule.from_start": True}),
        ("deformer_squad_base distill=labels_only", {"distill.alpha": 0, "distill.sep_layers": 9}),
        ("deformer_squad_base distill=none", {"distill.alpha": None, "distill.sep_layers": None}),
        ("deformer_mnli_base distill=race", {"distill.alpha": 0.4, "distill.positions": "restart"}),
        ("deformer_qqp_large model=roberta_large", {"model.pretrained": "FacebookAI/roberta-large"}),
        ("deformer_squad_base task.max_length=512", {"data.max_length": 512}),
        ("ernie_1 epochs=1", {"max_steps": None}),
        ("bert_24h epochs=1 max_steps=5", {"time_budget": None, "max_steps": 5}),
    ],
)
def test_the_command_line_wins_over_a_recipe(capsys, arguments, expected):
    config = flatten(composed(capsys, *f"experiment={arguments}".split()))
    assert {key: config[key] for key in expected} == expected


def test_a_path_under_the_home_folder_need_not_exist_yet(capsys):
    settings = validate(TrainSettings, composed(capsys, "logger.dir=~/not/there"))
    assert settings.logger.dir == str(Path.home() / "not/there")


OPTIONS = [
    (file.parent.name, file.stem)
    for file in sorted(resources.CONF.glob("*/*.yaml"))
    if file.parent.name in TrainSettings.model_fields
]


@pytest.mark.parametrize(("group", "option"), OPTIONS)
def test_every_shipped_option_composes(capsys, group, option):
    required = ["model.pretrained=phase1"] if option == "nvidia_phase2" else []
    settings = validate(TrainSettings, composed(capsys, f"{group}={option}", *required))
    node = create_task(settings.task).model_dump() if group == "task" else settings.model_dump()[group]
    assert option == (node if isinstance(node, str) else node.get("name", option)) or option == "quadratic"


@pytest.mark.parametrize(
    "path",
    [
        "my file.csv",
        "données (1).csv",
        "a[1]=b.csv",
        "007",
        "it's, ${here}.csv",
        "a\\b.csv",
        "${year}.csv",
        "a\\${b",
    ],
)
def test_any_path_is_taken_as_typed(capsys, path):
    config = composed(capsys, f"data.train={path}", f"out={path}", "trainer.benchmark=true")
    assert (config["data"]["train"], config["out"], config["trainer"]) == (path, path, {"benchmark": True})


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("data.text=${price}", "${price}"),
        ("data.label=${seed}", "${seed}"),
        ("data.train=['${a} b.csv','c.csv']", ["${a} b.csv", "c.csv"]),
        ("data.train='in ${year}.csv'", "in ${year}.csv"),
        ("task.labels=[${low},${lr}]", ["${low}", "${lr}"]),
        ("data.dev=${data.seed}.csv", "0.csv"),
        ("out=${oc.env:PLACE}/${seed}/${year}", "here/42/${year}"),
        ("max_steps=${batch_size}", 32),
    ],
)
def test_only_a_key_or_a_resolver_is_interpolated(capsys, monkeypatch, typed, expected):
    monkeypatch.setenv("PLACE", "here")
    assert flatten(composed(capsys, typed))[typed.partition("=")[0]] == expected


def test_a_dollar_sign_stays_text_in_all_that_follows_a_run(tiny_bert):
    file = write_lines(Path("${a}.jsonl"), [{"${lr}": f"cat {n}", "label": "xy"[n % 2]} for n in range(4)])
    data = ["task=classify", f"data.train={file}", "data.text=${lr}", f"model.pretrained={tiny_bert}"]
    run("train", "${run}", *data, "max_steps=1")
    scored = run("eval", "scored", "checkpoint=${run}", f"data.test=[{file}]").read_results()
    assert run("eval", "again", "--config-path", "scored").read_results()["metrics"] == scored["metrics"]
    assert scored["examples"] == {"test": 4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train task=mrcp", "Did you mean mrpc"),
        ("train model=bert-base", "Did you mean bert_base"),
        ("train data.max_lenght=64", "Did you mean data.max_length"),
        ("train max_length=64", "data.max_length"),
        ("train epoch=1", "Did you mean epochs"),
        ("train batch_size=0 precision=17", "precision=17"),
        ("train lr=1e-5,2e-5", "Add -m"),
        ("train trainer.max_epochs=2", "Use epochs"),
        ("train trainer.gradient_clip_val=2", "Use optim.clip_norm"),
        ("train -m lr=1,2 --cfg job", "Leave out -m"),
        ("train mrpc", "key=value"),
        ("train resume=nowhere", "not a run folder"),
        ("eval checkpoint=x lr=1", "has no key lr"),
        ("eval checkpoint=x data.dev=a data.test=b", "split=dev or split=test"),
        ("prepare input=x out=y model.ngrams=z", "use ngrams.file"),
        ("eval", "checkpoint: needs a value"),
        ("trian", "Did you mean train"),
    ],
)
def test_a_mistake_gets_its_cause_and_the_next_step(capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split())
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_help_and_mistakes_load_no_heavy_library():
    script = f"""
import sys
from bertlab.cli import main
assert all(main([name, "--help"]) == 0 for name in {list(SUMMARIES)})
assert main(["train", "task=mrcp"]) == main(["train", "data.lmit=1"]) == 2
print("loaded:", [name for name in ("torch", "transformers", "wandb", "matplotlib") if name in sys.modules])
"""
    status, output = finish(start("-c", script))
    assert status == 0, output
    assert "loaded: []" in output
    assert output.count("\nexamples:") == len(SUMMARIES)


def test_a_saved_config_repeats_the_run(own_task):
    first = run("train", "first", *own_task("qa"), "data.max_length=null")
    assert first.read_config()["data"]["max_length"] == 130  # All that the model has positions for.
    assert main(["train", "--config-path", "first", "logger=none", "out=second"]) == 0
    assert_same_weights(first, type(first)(Path("second")))


def test_half_precision_on_a_cpu_runs_in_32_bits_and_says_so_once(own_task, capsys):
    folder = run("train", "run", *own_task(), "precision=16", "distill.alpha=1")
    assert capsys.readouterr().err.count("would only emulate") == 1
    assert folder.read_results()["environment"]["precision"] == "32-true"


@pytest.mark.slow
def test_users_add_a_task_family_of_their_own(own_task, monkeypatch, capsys):
    Path("my_tasks.py").write_text(
        "from bertlab.tasks import Regression\n"
        "class Absolute(Regression):\n"
        "    def losses(self, logits, batch):\n"
        "        return {'label': (logits[:, 0] - batch.targets).abs().sum()}\n"
        "class Uncounted(Regression):\n"
        "    def losses(self, logits, batch):\n"
        "        return {'size': logits.square().sum()}\n"
    )
    Path("mine/task").mkdir(parents=True)
    Path("mine/task/absolute.yaml").write_text(
        "# @package _global_\ndefaults: [family/regression]\n"
        "task: {_target_: my_tasks.Absolute, name: absolute}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    folder = run("train", "run", *own_task("regress"), "task=absolute", "--config-dir", "mine")
    scores = folder.read_results()["metrics"]["dev"]
    assert scores != run("train", "squared", *own_task("regress")).read_results()["metrics"]["dev"]
    assert run("eval", "again", "checkpoint=run").read_results()["metrics"]["dev"] == pytest.approx(
        scores, abs=1e-5
    )
    assert "'size'" in refusal(capsys, "train", *own_task("regress"), "task._target_=my_tasks.Uncounted")

    cached = set(resources.cache_root().glob("features-*/*"))
    Path("my_tasks.py").write_text(Path("my_tasks.py").read_text() + "# Its encode() may have changed.\n")
    run("eval", "after_an_edit", "checkpoint=run")
    assert set(resources.cache_root().glob("features-*/*")) > cached


def test_setup_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in ROOT.glob("bertlab/**/__init__.py")}
    assert found <= set(setup["options"]["packages"].split())


@pytest.mark.parametrize(
    ("arguments", "lr"),
    [
        ("optim=lamb", 5e-4),
        ("optim=novograd", 1e-3),
        ("optim=lamb lr=1e-5", 1e-5),
        ("task=asr optim=adamw", 3e-4),
    ],
)
def test_an_optimizer_brings_a_rate_that_suits_it(capsys, arguments, lr):
    assert composed(capsys, "task=mrpc", *arguments.split())["lr"] == lr


def test_starting_from_a_run_takes_its_models_name_and_rate_and_says_the_rate(own_task, capsys):
    run("train", "run", *own_task(), "model=minilm")
    assert "at lr=0.001" in capsys.readouterr().err
    config = composed(capsys, "task=mrpc", "model.pretrained=run")
    assert (config["model"]["name"], config["lr"]) == ("minilm", 1e-4)


def test_prepare_takes_the_other_commands_keys(capsys):
    config = composed(
        capsys, "data.train=a.txt", "data.max_length=64", "task.masking=word", command="prepare"
    )
    assert (config["input"], config["max_length"], config["masking"]) == ("a.txt", 64, "word")


@pytest.mark.parametrize("override", ["select=last", "patience=2", "checkpoints.every=3"])
def test_a_benchmark_refuses_what_it_would_ignore(capsys, override):
    assert override.partition("=")[0] in refusal(capsys, "benchmark", override)


def test_a_benchmark_says_that_it_has_its_own_length(capsys):
    assert main(["benchmark", "--cfg", "job", "max_steps=3"]) == 0
    assert "max_steps has no effect" in capsys.readouterr().err


def test_a_recipe_that_names_no_model_leaves_a_student_its_teachers(capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/short.yaml").write_text("# @package _global_\nepochs: 1\n")
    keys = ["-cd", "mine", "experiment=short", "optim=lamb", "distill.teacher=some/teacher"]
    assert composed(capsys, *keys)["model"]["pretrained"] == "some/teacher"
