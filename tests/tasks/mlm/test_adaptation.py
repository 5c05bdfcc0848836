"""From a table of texts to a model that is fine-tuned as well as the one it started from."""

import shlex
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.models.io.load import weights_beside
from bertlab.models.io.stored import StoredModel
from tests import tiny
from tests.running import refusal, run


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


@pytest.mark.slow
def test_the_named_command_adapts_a_model_and_fine_tuning_gets_its_pooler_back(own_task, capsys):
    tiny.save_model("my model", "bert", transformers.AutoModelForPreTraining)
    tiny.write_table(Path("tickets.csv"), tiny.examples("classify", 30))
    source = ["input=tickets.csv", "data.text=[text,text_pair]", "test_share=0.2", "max_length=32"]
    assert main(["prepare", *source, "model.pretrained=my model", "out=shards"]) == 0
    _, command, *keys = shlex.split(capsys.readouterr().err.splitlines()[-1])
    adapted = run(command, "adapted", *keys, "max_steps=2", "batch_size=4", "checkpoints.snapshot_every=1")

    before = weights("my model")
    untrained = {name: before[name] for name in before if "pooler" in name or "seq_relationship" in name}
    assert main(["convert", f"input={adapted.last_checkpoint}", "out=converted"]) == 0
    for folder in (adapted.model, adapted.snapshot(1), "converted"):
        after = weights(folder)
        torch.testing.assert_close({name: after[name] for name in untrained}, untrained, rtol=0, atol=0)
    for stock in (transformers.AutoModelForMaskedLM, transformers.AutoModelForPreTraining):
        assert not stock.from_pretrained(adapted.model, output_loading_info=True)[1]["missing_keys"]

    tuned = weights(run("train", "tuned", *own_task(), "model.pretrained=adapted", "lr=0").model)
    assert torch.equal(tuned["bert.pooler.dense.weight"], before["bert.pooler.dense.weight"])
    query = "bert.encoder.layer.0.attention.self.query.weight"
    assert not torch.equal(tuned[query], before[query])


@pytest.mark.parametrize(
    ("model_type", "kind", "modules"),
    [
        ("bert", "", {"bert.pooler.dense"}),
        ("bert", "ForMaskedLM", set()),
        ("bert", "ForSequenceClassification", {"bert.pooler.dense", "classifier"}),
        ("roberta", "", {"roberta.pooler.dense"}),
        ("distilbert", "", set()),
    ],
)
def test_only_stored_weights_are_kept_and_no_layer_that_was_cut_off(model_type, kind, modules):
    tiny.save_model("start", model_type, getattr(transformers, f"AutoModel{kind}"))
    model = transformers.AutoModelForMaskedLM.from_pretrained("start", num_hidden_layers=2)
    kept, stored = weights_beside(model, StoredModel.open("start")), weights("start")
    assert {name.rpartition(".")[0] for name in kept} == modules
    for name, weight in kept.items():
        assert torch.equal(weight, stored[name if kind else name.partition(".")[2]])


def test_a_table_is_no_shard(own_task, capsys):
    Path("tickets.csv").write_text("text\na cat\n")
    message = refusal(capsys, "pretrain", *own_task("mlm"), "data.train=tickets.csv", "logger=csv")
    assert "bertlab prepare input=" in message
