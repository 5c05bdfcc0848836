"""Pretraining, against transformers' own losses."""

import csv
import json
import math
import signal
import time
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import h5py
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bertlab.cli import main
from bertlab.data.batch import PackedBatch
from bertlab.data.corpus import shards
from bertlab.data.corpus.dataset import Corpus, Vocabulary, open_corpus
from bertlab.data.sampler import MicroBatcher, RowRange, Updates
from bertlab.data.tokenizer import InputEncoder
from bertlab.models.heads import Head
from bertlab.models.io.load import build_network, trained_model
from bertlab.models.io.stored import StoredModel
from bertlab.reports.comparison import Comparison
from bertlab.tasks import MaskedLM
from bertlab.training.module import Learner
from tests import tiny
from tests.running import assert_same_weights, refusal, run


def stock_inputs(shard):
    with h5py.File(shard) as file:
        columns = {name: torch.from_numpy(values[:]).long() for name, values in file.items()}
    labels = torch.full_like(columns["input_ids"], -100)
    labels.scatter_(1, columns["masked_lm_positions"], columns["masked_lm_ids"])[:, 0] = -100
    return {
        "input_ids": columns["input_ids"],
        "attention_mask": columns["input_mask"],
        "token_type_ids": columns["segment_ids"],
        "labels": labels,
        "next_sentence_label": columns["next_sentence_labels"],
    }


def curve(folder):
    with folder.metrics_file.open() as file:
        return [row for row in csv.DictReader(file) if row["train/lr"]]


@pytest.mark.parametrize(
    "overrides",
    [[], ["model.packed=false"], ["model.pretrained=null", "model.pre_ln=true"], ["optim=lamb"]],
    ids=["packed", "plain", "pre_ln", "lamb"],
)
def test_the_saved_model_has_the_runs_loss_in_stock_transformers(own_task, tiny_bert, overrides):
    folder = run("pretrain", "run", *own_task("mlm"), f"model.config={tiny_bert}", *overrides)
    model, report = transformers.AutoModelForPreTraining.from_pretrained(
        folder.model, output_loading_info=True
    )
    assert not any(report.values())
    inputs = stock_inputs(folder.read_config()["data"]["dev"])
    output, scores = model(**inputs), folder.read_results()["metrics"]["dev"]
    assert scores["loss"] == pytest.approx(output.loss.item(), abs=1e-5)
    assert scores["perplexity"] == pytest.approx(math.exp(scores["mlm_loss"]))
    hits = output.seq_relationship_logits.argmax(1) == inputs["next_sentence_label"]
    assert scores["nsp_accuracy"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize("model_type", tiny.PACKED)
def test_masked_logits_and_gradients_equal_the_padded_forward(model_type):
    config, tokenizer = tiny.config_and_tokenizer(model_type)
    torch.manual_seed(0)
    model = transformers.AutoModelForMaskedLM.from_config(config).double().eval()
    network = build_network(deepcopy(model), tokenizer, "masked")
    texts = ["the red cat sleeps near a river", "a bird", "where the dog runs"]
    encoder = InputEncoder(tokenizer, 64)
    batch = PackedBatch.of([encoder.join(ids)._asdict() for ids in encoder.tokenize(texts)])
    predicted = torch.tensor([1, 4, batch.token_count - 2])  # The middle text has none.

    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    expected = model(inputs.input_ids, inputs.attention_mask).logits[inputs.attention_mask.bool()][predicted]
    logits = network(replace(batch, predicted=predicted.numpy())).logits.tokens
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    for values in (logits, expected):
        values.logsumexp(1).sum().backward()
    gradients = [
        {name: weight.grad for name, weight in one.named_parameters()} for one in (network.model, model)
    ]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=0)


def test_a_pretrained_run_fine_tunes_from_its_weights(own_task):
    pretrained = run("pretrain", "pretrained", *own_task("mlm"), "task.next_sentence=false")
    assert "nsp_loss" not in pretrained.read_results()["metrics"]["dev"]
    tuned = run("train", "tuned", *own_task(), f"model.pretrained={pretrained.path}", "lr=0")
    before, after = (load_file(one.model / "model.safetensors") for one in (pretrained, tuned))
    encoder = [name for name in before if name.startswith("bert.")]
    assert len(encoder) > 40
    assert all(torch.equal(before[name], after[name]) for name in encoder)


def test_a_token_budget_decides_the_updates(own_task):
    folder = run("pretrain", "run", *own_task("mlm"), "batch_tokens=50", "log_every=1")
    results, rows = folder.read_results(), curve(folder)
    tokens = stock_inputs(folder.read_config()["data"]["train"])["attention_mask"].sum().item()
    assert results["throughput"]["tokens_per_second"] * results["seconds"] == pytest.approx(tokens)
    assert tokens / 50 <= results["steps"] < 11
    assert float(rows[-1]["epoch"]) == 1


def test_a_time_budget_ends_on_time_and_survives_an_interruption(own_task, monkeypatch):
    """On a clock that moves 10 s with each update, and a day during the interruption."""
    now, step = [0.0], Learner._step_if_finite

    def slow_step(learner):
        now[0] += 10
        if now[0] == 2040:
            signal.raise_signal(signal.SIGTERM)
        return step(learner)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Learner, "_step_if_finite", slow_step)
    overrides = [*own_task("mlm"), "time_budget=105s", "log_every=1", "schedule.warmup=0"]
    unbroken = run("pretrain", "unbroken", *overrides)
    rates = [float(row["train/lr"]) for row in curve(unbroken)]
    assert rates == pytest.approx([1e-3 * (1 - 10 * n / 105) for n in range(10)])

    now[0] = 2000
    broken = run("pretrain", "broken", *overrides, status=128 + signal.SIGTERM)
    now[0] += 86400
    assert main(["pretrain", "resume=broken"]) == 0
    assert_same_weights(broken, unbroken)


@pytest.mark.slow
def test_the_ngram_encoder_is_trained_saved_and_fine_tuned(own_task):
    Path("ngrams.txt").write_text("\n".join(f"{a} {b}" for a in tiny.WORDS for b in tiny.WORDS))
    arguments = [*own_task("mlm"), "model.ngrams=ngrams.txt"]
    start, pretrained = run("pretrain", "start", *arguments, "lr=0"), run("pretrain", "run", *arguments)
    tuned = run("train", "tuned", *own_task(), f"model.pretrained={pretrained.path}", "lr=0")
    first, trained, kept = (
        load_file(one.model / "model.ngrams.safetensors")["bert.ngram_encoder.vectors.weight"]
        for one in (start, pretrained, tuned)
    )
    assert (trained - first).abs().max() > 1e-4
    assert torch.equal(kept, trained)
    for folder in (pretrained, tuned):
        again = run("eval", f"{folder.path.name}_again", f"checkpoint={folder.path}")
        scores = [one.read_results()["metrics"]["dev"] for one in (folder, again)]
        assert scores[0] == pytest.approx(scores[1], rel=1e-5)
    with pytest.raises(ValueError, match="bertlab-ngrams"):
        transformers.AutoModel.from_pretrained(pretrained.model)


def test_an_ngram_reaches_only_the_texts_that_have_it(own_task):
    Path("ngrams.txt").write_text("red cat\nblue dog\n")
    stored = StoredModel.open(str(run("train", "run", *own_task("regress"), "model.ngrams=ngrams.txt").path))
    model, encoder = trained_model(stored, Head("sequence", "regress")), InputEncoder(stored.tokenizer(), 40)
    network = build_network(model, stored.tokenizer(), "sequence")
    texts = ["the red cat sings", "a blue dog", "the cat is red"]
    batch = PackedBatch.of([encoder.join(ids)._asdict() for ids in encoder.tokenize(texts)])
    before = network(batch).logits[:, 0]
    model.bert.ngram_encoder.vectors.weight.data[0].neg_()
    assert (network(batch).logits[:, 0] != before).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("command", "kind", "override", "message"),
    [
        ("train", "mlm", "seed=1", "`bertlab pretrain`"),
        ("pretrain", "classify", "seed=1", "bertlab train"),
        ("pretrain", "mlm", "distill.alpha=1", "applies to text"),
        ("pretrain", "mlm", "data.train_size=3", "does not apply to shards"),
        ("pretrain", "mlm", "data.dev_share=0.1", "does not apply to shards"),
        ("pretrain", "mlm", "model.pre_ln=true", "model.pretrained=null"),
        ("pretrain", "mlm", "model.ngram_layers=2", "adds none"),
        ("pretrain", "mlm", "time_budget=3", "number and a unit"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(own_task, capsys, command, kind, override, message):
    assert message in refusal(capsys, command, *own_task(kind), override)


def test_recipes_and_paths_that_would_train_the_wrong_thing_are_refused(own_task, tiny_bert, capsys):
    assert "model.pretrained" in refusal(capsys, "pretrain", "experiment=nvidia_phase2", "data.dir=.")
    shard = tiny.write_shard(Path("train_shard_0.hdf5"), 5)
    assert "same rows" in refusal(capsys, "pretrain", f"data.dir={shard}", f"model.pretrained={tiny_bert}")


@pytest.mark.slow
@pytest.mark.parametrize("limit", [None, 40_000])
def test_a_huge_update_reads_each_block_at_most_twice(monkeypatch, limit):
    with h5py.File(tiny.write_shard(Path("few.hdf5"), 512)) as file:
        block = {name: values[:] for name, values in file.items()}
    shards.write_shard(Path("many.hdf5"), [block] * 100, {})
    corpus = open_corpus("many.hdf5", "train", Vocabulary.of(tiny.wordpiece()))
    reads, read = [], Corpus._read_block
    monkeypatch.setattr(
        Corpus, "_read_block", lambda self, number: reads.append(number) or read(self, number)
    )
    rows = MaskedLM(name="mlm", masking="stored").training_rows(corpus, limit)
    update = Updates(rows, 0, MicroBatcher(0, 1, 256))[RowRange(0, 0, len(rows))]
    assert sum(map(len, update.batches)) == len(rows)
    assert len(reads) <= 2 * len(set(reads))


@pytest.mark.slow
@pytest.mark.real_data
def test_ernies_recipe_runs_from_its_own_config_vocabulary_and_file_lists(real_data):
    demo = real_data / "ernie-demo"
    sizes = ["model.num_hidden_layers=1", "model.hidden_size=24", "model.intermediate_size=24"]
    files = [f"model.config={demo / 'ernie_config.json'}", f"data.dir={demo}"]
    folder = run("pretrain", "run", "experiment=ernie_1", *files, *sizes, "max_steps=2")
    config, scores = (
        transformers.AutoConfig.from_pretrained(folder.model),
        folder.read_results()["metrics"]["dev"],
    )
    assert (config.model_type, config.hidden_act) == ("ernie", "relu")
    assert scores["mlm_loss"] == pytest.approx(math.log(config.vocab_size), abs=0.1)  # It knows nothing yet.
    assert scores["nsp_loss"] == pytest.approx(math.log(2), abs=0.05)


def test_training_scores_the_first_rows_of_dev_and_evaluation_all(own_task):
    folder = run("pretrain", "run", *own_task("mlm"), "task.validation_rows=3")
    assert folder.read_results()["examples"] == {"train": 11, "dev": 3}
    assert run("eval", "scored", "checkpoint=run").read_results()["examples"] == {"dev": 7}


@pytest.mark.slow
def test_a_lead_in_the_loss_is_tested_against_noise(own_task):
    for rate in (0, 0.01):
        run("pretrain", f"runs/{rate}", *own_task("mlm"), f"lr={rate}")
    best, second = Comparison.of([Path("runs")]).rankings[0].rows
    gap = second.measures["dev/mlm_loss"].mean - best.measures["dev/mlm_loss"].mean
    assert second.lead.low < gap < second.lead.high


@pytest.mark.slow
def test_ernies_own_config_gives_ernies_architecture_and_a_lone_vocabulary_serves(own_task):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "sent_type_vocab_size": 4}
    Path("ernie_config.json").write_text(json.dumps(sizes))
    vocabulary = tiny.wordpiece().get_vocab()
    Path("vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    folder = run(
        "pretrain", "new", *own_task("mlm"), "model.pretrained=null", "model.config=ernie_config.json"
    )
    config = transformers.AutoConfig.from_pretrained(folder.model)
    assert (config.intermediate_size, config.layer_norm_eps, config.type_vocab_size) == (32, 1e-5, 4)
    further = run("pretrain", "further", *own_task("mlm"), "model.tokenizer=vocab.txt")
    assert transformers.AutoTokenizer.from_pretrained(further.model).get_vocab() == vocabulary
