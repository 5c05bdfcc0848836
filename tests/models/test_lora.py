"""LoRA runs against peft's own loader, and against stock transformers."""

import json
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.config.settings import LoraSettings
from bertlab.models.io.load import build_network
from bertlab.models.lora import Lora
from bertlab.runs.folder import RunFolder
from tests import tiny
from tests.contract.test_contract import assert_same_scores, signal_in_step
from tests.models.test_packed import gradients, pack, padded, pairs, stock, stock_logits
from tests.running import checkpoint, refusal, run

LORA = ["lora.rank=2", "lr=0.02"]


def weights_in(folder):
    return load_file(next(Path(folder).glob("*.safetensors")))


def assert_peft_makes_the_merged_model(folder):
    """As docs/models.md tells a user to. Whatever the adapter lacked would be random or untrained."""
    config = transformers.AutoConfig.from_pretrained(folder.model)
    architecture = getattr(transformers, config.architectures[0])
    name = peft.PeftConfig.from_pretrained(folder.adapter).base_model_name_or_path
    adapted = peft.PeftModel.from_pretrained(
        architecture.from_pretrained(name, config=config), folder.adapter
    )
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(
        adapted.merge_and_unload().state_dict(),
        architecture.from_pretrained(folder.model).state_dict(),
        atol=1e-6,
        rtol=0,
    )


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_packed_logits_and_gradients_equal_those_of_pefts_padded_model(model_type):
    (model, tokenizer), (own, _) = stock(model_type, "sequence"), stock(model_type, "sequence")
    network = build_network(own, tokenizer, "sequence")
    lora = Lora.attach(own, LoraSettings(rank=2, alpha=6))
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=list(lora.targets), init_lora_weights=False)
    own.load_state_dict(peft.inject_adapter_in_model(config, model).state_dict())
    expected = stock_logits(model, "sequence", padded(model, tokenizer, pairs()))
    logits = network(pack(tokenizer, pairs())).logits
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    of_adapters = [
        {name: gradient for name, gradient in gradients(*one).items() if "lora_" in name}
        for one in ((own, logits), (model, expected))
    ]
    torch.testing.assert_close(*of_adapters, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "kind", "overrides"),
    [
        ("bert", "classify", ["lora.targets=[query,value]", "lora.alpha=3", "gradient_checkpointing=true"]),
        ("bert", "mlm", []),
        ("roberta", "choice", ["model.num_hidden_layers=2"]),
        ("distilbert", "qa", ["freeze_layers=1"]),
        ("modernbert", "regress", []),
        ("modernbert", "mlm", []),
        ("albert", "classify", []),
    ],
)
def test_peft_loads_the_adapter_with_its_whole_head(own_task, model_type, kind, overrides):
    start = tiny.save_model(Path("start"), model_type, transformers.AutoModelForMaskedLM)  # It has no pooler.
    command = "pretrain" if kind == "mlm" else "train"
    folder = run(command, "run", *own_task(kind), f"model.pretrained={start}", *LORA, *overrides)
    assert_peft_makes_the_merged_model(folder)
    assert not [name for name in weights_in(folder.adapter) if "embed" in name or "decoder" in name]
    scored = run("eval", "scored", f"checkpoint={folder.last_checkpoint}")
    assert_same_scores(scored, folder, 7, but="confidence")  # Only model/ is calibrated.


def test_only_the_targets_above_the_frozen_layers_and_the_head_change(own_task, tiny_bert):
    folder = run("train", "run", *own_task(), *LORA, "lora.targets=query", "freeze_layers=2")
    before, after = weights_in(tiny_bert), weights_in(folder.model)
    changed = {name for name in before if not torch.equal(before[name], after[f"bert.{name}"])}
    assert changed == {
        "encoder.layer.2.attention.self.query.weight",
        "pooler.dense.weight",
        "pooler.dense.bias",
    }
    state = checkpoint(folder)
    assert state["format"] == 2
    assert sorted(name.split(".")[-2] for name in state["state_dict"]) == sorted(
        ["classifier", "default", "dense"] * 2
    )


def test_model_and_adapter_are_of_the_best_step(own_task, monkeypatch):
    monkeypatch.setattr("bertlab.training.schedule.Progress.best", lambda self, _: self.validations[0])
    every_step = ["validate_every=1", "checkpoints.snapshot_every=1", "schedule.warmup=0"]
    folder = run("train", "run", *own_task(), *LORA, *every_step)
    torch.testing.assert_close(weights_in(folder.model), weights_in(folder.snapshot(1)), atol=0, rtol=0)
    assert_peft_makes_the_merged_model(folder)


def test_a_changed_base_is_noticed_and_a_moved_one_is_taken(own_task, tiny_bert, monkeypatch, capsys):
    start = shutil.copytree(tiny_bert, Path("start"))
    with monkeypatch.context() as patch:
        signal_in_step(patch, 2)
        run("train", "run", *own_task(), f"model.pretrained={start}", *LORA, status=128 + signal.SIGTERM)
    tiny.save_model(start, initializer_range=0.1)
    assert "base model changed" in refusal(capsys, "train", "resume=run")
    assert "has changed since" in refusal(capsys, "eval", "checkpoint=run/checkpoints/last.ckpt")
    shutil.rmtree(start)
    assert main(["train", "resume=run", f"model.pretrained={tiny_bert}"]) == 0
    assert_peft_makes_the_merged_model(RunFolder(Path("run")))


@pytest.fixture(scope="module")
def teacher(own_task, tmp_path_factory):
    return run("train", tmp_path_factory.mktemp("lora") / "teacher", *own_task())


def test_the_adapter_of_a_student_that_starts_as_its_teacher_names_the_teacher(own_task, teacher):
    taught = [f"distill.teacher={teacher.path}", "distill.sep_layers=0", "distill.start=teacher"]
    folder = run("train", "run", *own_task(), *LORA, *taught)
    config = json.loads((folder.adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(teacher.model)
    assert_peft_makes_the_merged_model(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "new_module"),
    [
        (["distill.teacher=TEACHER", "distill.sep_layers=1"], "matching"),
        (["distill.teacher=TEACHER", "distill.sep_layers=0", "model.num_hidden_layers=2"], "classifier"),
        (["task._target_=examples.ordinal.ordinal_task.Ordinal"], "own_head"),
        (["model.ngrams=ngrams.txt"], "ngram_encoder"),
    ],
)
def test_a_model_that_peft_could_not_make_has_no_adapter(own_task, teacher, capsys, overrides, new_module):
    Path("ngrams.txt").write_text("red cat\n")
    overrides = [one.replace("TEACHER", str(teacher.path)) for one in overrides]
    folder = run("train", "run", *own_task(), *LORA, *overrides)
    assert "No adapter is written" in capsys.readouterr().err and not folder.adapter.exists()
    assert [name for name in checkpoint(folder)["state_dict"] if f".{new_module}." in name]
    assert_same_scores(run("eval", "scored", f"checkpoint={folder.path}"), folder, 7)


def test_the_usual_lr_is_ten_times_that_of_full_training(teacher, capsys):
    def rate(*overrides):
        capsys.readouterr()
        assert main(["train", "model=minilm", *overrides, "--cfg", "job"]) == 0
        return yaml.safe_load(capsys.readouterr().out)["lr"]

    assert (rate(), rate("lora.rank=8"), rate("lora.rank=8", "lr=0.5")) == (1e-4, 1e-3, 0.5)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["lora.alpha=8"], "lora.rank"),
        (["lora.rank=2", "model.pretrained=null"], "model.pretrained"),
        (["lora.rank=2", "lora.targets=[query,q_lin]"], "attention.self.query"),
        (["lora.rank=2", "freeze_layers=3"], "freeze_layers"),
    ],
)
def test_what_cannot_work_is_refused(own_task, capsys, overrides, named):
    assert named in refusal(capsys, "train", *own_task(), *overrides)


def test_speech_is_refused(own_task, capsys):
    assert "text encoder" in refusal(capsys, "train", *own_task("asr"), "lora.rank=2")
