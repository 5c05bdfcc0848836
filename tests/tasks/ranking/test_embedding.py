"""Embedding training, against sentence-transformers' losses and vectors."""

import random
from pathlib import Path

import datasets
import numpy as np
import onnxruntime
import pytest
import torch
from scipy.stats import spearmanr
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import CoSENTLoss, MultipleNegativesRankingLoss
from torch.nn.functional import normalize

import bertlab
from bertlab.cli import main
from bertlab.data.batch import Batch
from bertlab.models.packed.network import PackedNetwork
from bertlab.tasks import Embedding, Similarity
from tests import tiny
from tests.contract.test_contract import GRADIENTS, assert_same_gradients
from tests.running import refusal, run

TEXTS = ["a red cat", "the dog sleeps under the hill " * 30, "北京"]


@pytest.fixture
def scored(own_task):
    return [*own_task("regress"), "task=embedding"]


@pytest.fixture
def ranked(own_task):
    return [*own_task("rank"), "task=embedding"]


def vectors(count):
    return normalize(torch.randn(count, 8, generator=torch.Generator().manual_seed(0)))


def test_the_losses_are_sentence_transformers(tiny_bert):
    model, own = SentenceTransformer(str(tiny_bert), device="cpu"), vectors(12)
    triples = Embedding(name="e").losses(own, Batch(None, torch.arange(12), np.full(4, 3)))["label"]
    expected = MultipleNegativesRankingLoss(model).compute_loss_from_embeddings(
        [own[n::3] for n in range(3)], None
    )
    torch.testing.assert_close(triples / 4, expected)
    labels = torch.tensor([3, 0, 3, 5, 1, 0])
    pairs = Similarity(name="e").losses(own, Batch(None, labels.repeat_interleave(2), np.full(6, 2)))["label"]
    torch.testing.assert_close(
        pairs / 6, CoSENTLoss(model).compute_loss_from_embeddings([own[::2], own[1::2]], labels)
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", [MultipleNegativesRankingLoss, CoSENTLoss])
def test_without_dropout_and_shuffling_it_learns_what_sentence_transformers_learns(loss):
    rng, count, updates = random.Random(0), 12, 10  # Each update has all rows, so their order has no effect.
    texts = [(tiny.sentence(rng), tiny.sentence(rng, 30)) for _ in range(count)]
    if loss is CoSENTLoss:
        rows = [{"sentence1": a, "sentence2": b, "score": rng.random()} for a, b in texts]
    else:
        rows = [{"anchor": a, "positive": b} for a, b in texts]
    start = tiny.save_model("start", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    file = tiny.write_lines(Path("rows.jsonl"), rows)
    keys = [f"data.train={file}", f"data.dev={file}", f"model.pretrained={start}"]
    keys += ["task.negatives=0"] * (loss is not CoSENTLoss)
    keys += [f"batch_size={count}", f"epochs={updates}", "lr=1e-3", "optim.eps=1e-8", "select=last"]
    own = run("train", "own", "task=embedding", *keys)

    theirs = SentenceTransformer(start, device="cpu")
    before = theirs.encode(texts[0], normalize_embeddings=True)
    arguments = SentenceTransformerTrainingArguments(
        "theirs", per_device_train_batch_size=count, num_train_epochs=updates, learning_rate=1e-3,
        warmup_steps=0.1, weight_decay=0.01, use_cpu=True, save_strategy="no", report_to="none",
    )  # fmt: skip
    SentenceTransformerTrainer(theirs, arguments, datasets.Dataset.from_list(rows), loss=loss(theirs)).train()
    after = theirs.encode(texts[0], normalize_embeddings=True)

    assert np.abs(after - before).max() > 0.05
    np.testing.assert_allclose(bertlab.embed(own.path, texts[0]), after, atol=1e-4)


def test_a_right_passage_is_no_negative_wherever_it_stands_in_the_update():
    def loss(*texts):
        return Embedding(name="e").losses(vectors(4), Batch(None, torch.tensor(texts), np.full(2, 2)))[
            "label"
        ]

    assert loss(1, 2, 3, 2) == loss(1, 2, 1, 3) == loss(1, 2, 2, 1) == 0 < loss(1, 2, 3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [("bert", []), ("modernbert", ["task.pooling=first", "lora.rank=2"]), ("mpnet", [])],
)
def test_sentence_transformers_gives_the_same_vectors_and_score(scored, model_type, keys):
    folder = run("train", "out", *scored, f"model.pretrained={tiny.save_model('start', model_type)}", *keys)
    theirs = SentenceTransformer(str(folder.model), device="cpu")
    for checkpoint in (folder.path, folder.last_checkpoint):
        np.testing.assert_allclose(bertlab.embed(checkpoint, TEXTS), theirs.encode(TEXTS), atol=1e-5)
    assert not np.allclose(
        bertlab.embed("start", TEXTS, pooling="first" if keys else "mean", normalize=True, max_length=40),
        theirs.encode(TEXTS),
    )
    rows = tiny.examples("regress", 7, seed=1)
    cosines = theirs.similarity_pairwise(
        *(theirs.encode([row[key] for row in rows]) for key in ("text", "text_pair"))
    )
    assert [line["prediction"] for line in tiny.read_lines(folder.predictions_file("dev"))] == pytest.approx(
        cosines, abs=1e-5
    )
    expected = spearmanr(cosines, [row["label"] for row in rows]).statistic
    assert folder.read_results()["objective"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_it_keeps_its_pooling_and_pooler_and_is_exported(ranked, scored, tiny_bert):
    run("train", "first", *ranked, "task.pooling=first")
    further = run("train", "further", *scored, "model.pretrained=first", "lr=0")
    expected = bertlab.embed("first", TEXTS[:1])
    np.testing.assert_allclose(bertlab.embed(further.path, TEXTS[:1]), expected, atol=1e-6)
    assert bertlab.Embedder(further.path, pooling="pooler").width == 32
    assert main(["export", "checkpoint=further", "out=served"]) == 0
    inputs = dict(tiny.wordpiece()(TEXTS[:1], return_tensors="np"))
    (exported,) = onnxruntime.InferenceSession("served/model.onnx").run(["sentence_embedding"], inputs)
    np.testing.assert_allclose(exported, expected, atol=1e-5)


def test_a_model_of_sentence_transformers_scores_pairs_by_its_cosine(tiny_bert):
    theirs = SentenceTransformer(str(tiny_bert), device="cpu")
    theirs.save("theirs")
    query, passage = theirs.encode([TEXTS[0], TEXTS[2]], normalize_embeddings=True)
    (answer,) = bertlab.load("theirs").ask(TEXTS[0], [TEXTS[2]])
    assert answer["prediction"] == pytest.approx(query @ passage, abs=1e-5)


def test_scored_pairs_refuse_the_settings_for_queries(scored, capsys):
    assert "task.negatives is for queries" in refusal(capsys, "train", *scored, "task.negatives=5")


def test_scored_pairs_and_a_teacher_do_not_depend_on_the_micro_batch_size(scored):
    teacher = run("train", "teacher", *scored).path
    further = tiny.write_lines(Path("more.jsonl"), tiny.examples("regress", 6, seed=2))
    keys = [
        *scored,
        *GRADIENTS,
        f"distill.teacher={teacher}",
        f"distill.unlabelled={further}",
        "distill.start=pretrained",
    ]
    assert_same_gradients(run("train", "split", *keys, "micro_batch_size=2"), run("train", "whole", *keys))


def test_the_second_round_of_passes_draws_the_dropout_of_the_first(ranked, monkeypatch):
    seen, forward = {False: [], True: []}, PackedNetwork.forward

    def noting(network, *arguments):
        output = forward(network, *arguments)
        if network.training:
            seen[torch.is_grad_enabled()].append(output.logits.detach())
        return output

    monkeypatch.setattr(PackedNetwork, "forward", noting)
    run("train", "out", *ranked, "micro_batch_size=2", "model.dropout=0.3")
    assert len(seen[True]) > 3
    torch.testing.assert_close(seen[False], seen[True][: len(seen[False])], atol=1e-6, rtol=0)


def test_pairs_alone_teach_it_to_find_their_other_half(tiny_bert):
    words = list(zip(tiny.WORDS, "abcdefghijklmnopq", strict=False))
    file = tiny.write_table(Path("pairs.csv"), [{"anchor": a, "positive": b} for a, b in words])
    keys = ["task=embedding", f"data.train={file}", f"data.dev={file}", f"model.pretrained={tiny_bert}"]
    metrics = run(
        "train", "out", *keys, "epochs=30", "validate_every=30", "lr=3e-3", "model.dropout=0"
    ).read_results()["metrics"]["dev"]
    assert metrics["mrr"] > 0.9 > 0.5 > metrics["first_stage_mrr"]
    (line,) = bertlab.load("out").predict([("cat", ["c", "d", "e"])])
    assert line["prediction"][0] == 1
    Path("lines.txt").write_text("a cat")
    assert main(["predict", "checkpoint=out", "input=lines.txt", "out=vectors.jsonl"]) == 0
    (line,) = tiny.read_lines(Path("vectors.jsonl"))
    expected = SentenceTransformer("out/model").encode("a cat", normalize_embeddings=True)
    np.testing.assert_allclose(line["prediction"], expected, atol=1e-5)
