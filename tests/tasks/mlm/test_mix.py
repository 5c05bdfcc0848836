"""Several corpora at once, against each of them alone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from bertlab.cli import main
from bertlab.data.corpus.dataset import Masking, Vocabulary, open_corpus
from bertlab.data.corpus.mix import interleave
from bertlab.runs.folder import RunFolder
from bertlab.tasks.mlm.rows import CorpusStream, MixedStream
from tests import tiny
from tests.running import ROOT, assert_same_weights, checkpoint, finish, refusal, run, start


@pytest.fixture
def arguments(tiny_bert):
    for seed, (name, count) in enumerate({"wiki.en": 11, "news": 4}.items()):
        Path(name).mkdir()
        tiny.write_shard(Path(name, "train.hdf5"), count, seed)
        tiny.write_shard(Path(name, "test.hdf5"), count // 2, 10 + seed)
    return [f"model.pretrained={tiny_bert}", "batch_size=5", "lr=1e-3"]


def each_row(rows, indices):
    """Through one batch, so a row's tokens, masks and labels must have stayed together."""
    batch = rows.collate(np.array(indices))
    inputs, bounds = batch.inputs, np.cumsum([0, *batch.inputs.lengths])
    words, pairs = np.split(batch.targets.numpy(), [len(inputs.predicted)])
    return [
        (
            inputs.host_tokens[:, start:stop].tolist(),
            [
                (at - start, word)
                for at, word in zip(inputs.predicted, words, strict=True)
                if start <= at < stop
            ],
            pair,
        )
        for start, stop, pair in zip(bounds, bounds[1:], pairs, strict=False)
    ]


@pytest.mark.parametrize("start", [0, 10**11])
def test_any_stretch_has_the_shares_and_gives_each_row_to_one_corpus(start):
    shares = [0.62, 0.003, 0.25, 0.127]
    turns = list(interleave(shares, start, start + 1000))
    assert sorted(np.concatenate([places for places, _ in turns])) == list(range(1000))
    assert [len(places) for places, _ in turns] == pytest.approx(np.multiply(shares, 1000), abs=2)
    following = interleave(shares, start + 1000, start + 1001)
    assert [given for _, given in following] == [given + len(places) for places, given in turns]


def test_each_corpus_goes_through_its_own_epochs_however_the_stream_is_cut(arguments):
    corpora = [open_corpus(name, "train", Vocabulary.of(tiny.wordpiece())) for name in ("wiki.en", "news")]
    streams = [CorpusStream(corpus, Masking("token", 0.3), True, None) for corpus in corpora]
    mix = MixedStream(streams, [0.5, 0.5])
    pieces = [mix.draw(7, epoch, start, start + 4) for epoch in (0, 1) for start in range(0, 15, 4)]
    drawn = [row for rows in pieces for row in each_row(rows, range(len(rows)))]
    for stream, own in zip(streams, (drawn[::2], drawn[1::2]), strict=True):
        epochs = [stream.draw(7, epoch, 0, len(stream)) for epoch in range(4)]
        assert own == [row for rows in epochs for row in each_row(rows, range(len(rows)))][:15]
    whole = mix.draw(7, 1, 0, 15)
    assert each_row(whole, [9, 2, 14, 3]) == [drawn[15 + index] for index in (9, 2, 14, 3)]
    assert whole.lengths.tolist() == [len(tokens[0]) for tokens, _, _ in drawn[15:]]


def test_each_dev_loss_is_that_of_the_corpus_alone_and_no_weight_means_no_training(arguments):
    mixed = run("pretrain", "mixed", *arguments, "data.mix={wiki.en:2,news:0}")
    assert_same_weights(mixed, run("pretrain", "alone", *arguments, "data.dir=wiki.en"))
    scores = mixed.read_results()["metrics"]["dev"]
    for name in ("wiki.en", "news"):
        alone = run("eval", f"on {name}", "checkpoint=mixed", f"data.dir={name}").read_results()
        assert scores[f"{name}/mlm_loss"] == pytest.approx(alone["objective"], abs=1e-5)
    assert run("eval", "on both", "checkpoint=mixed").read_results()["metrics"]["dev"] == pytest.approx(
        scores
    )
    assert str(Path.cwd()) not in (mixed.model / "README.md").read_text()


def test_a_mix_resumes_exactly_after_a_move_but_not_with_other_weights(arguments, capsys):
    arguments += ["schedule=constant", "schedule.warmup=0", "data.mix={wiki.en:1,news:3}"]
    straight = run("pretrain", "straight", *arguments, "max_steps=7")
    resumed = run("pretrain", "resumed", *arguments, "max_steps=2")
    assert main(["pretrain", "resume=resumed"]) == 0
    other = ["resume=resumed", "max_steps=7", "data.mix={wiki.en:1,news:2}"]
    assert "train data changed" in refusal(capsys, "pretrain", *other)
    Path("données").mkdir()
    shutil.move("wiki.en", "données")
    assert main(["pretrain", *other[:2], "data.mix={news:0.75, données/wiki.en:0.25}"]) == 0
    assert_same_weights(resumed, straight)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["data.mix={news:0}"], "weight above 0"),
        (["data.mix={news:-1}"], "greater than or equal to 0"),
        (["data.mix={news:1,nowhere:1}"], "nowhere"),
        (["data.mix={news:1}", "data.dir=news"], "replaces data.dir"),
    ],
)
def test_a_bad_mix_is_refused(arguments, capsys, overrides, reason):
    assert reason in refusal(capsys, "pretrain", *arguments, *overrides)


@pytest.mark.slow
def test_a_mix_grows_exactly_on_two_processes_with_probes_and_after_a_change_of_their_number(
    arguments, own_task
):
    arguments += ["data.mix={wiki.en:1,news:1}", "schedule=wsd", "schedule.warmup=1", "schedule.decay=1"]
    probing = [f"probing.{key}" for key in (*own_task(), "max_steps=2") if key.startswith(("data.", "max_"))]
    alone = run("pretrain", "alone", *arguments, "model.dropout=0", "max_steps=6")
    run("pretrain", "changed", *arguments, "model.dropout=0", "max_steps=3")
    commands = [
        [*arguments, "max_steps=6", "out=straight"],
        [*arguments, "max_steps=4", "out=grown", "probes=[classify]", *probing],
        ["resume=grown", "max_steps=6"],
        ["resume=changed", "max_steps=6"],
    ]
    common = ["devices=2", "accelerator=cpu", "logger=csv"]
    Path("commands.json").write_text(json.dumps([["pretrain", *one, *common] for one in commands]))
    status, output = finish(start(ROOT / "tests/contract/two_processes.py", "commands.json"), 600)
    assert status == 0, output
    straight, grown, changed = (RunFolder(Path(name)) for name in ("straight", "grown", "changed"))
    assert_same_weights(grown, straight)
    assert [one["step"] for one in grown.read_results()["probes"]["classify"]["scores"]] == [0, 3, 6]
    torch.testing.assert_close(
        *(checkpoint(one)["state_dict"] for one in (changed, alone)), atol=1e-4, rtol=0
    )
