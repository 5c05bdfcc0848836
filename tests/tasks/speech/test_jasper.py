"""Jasper against a padded, masked forward over weights under NVIDIA's names."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

import bertlab
from bertlab.cli import main
from bertlab.data.speech.clips import Clip
from bertlab.data.speech.spectrogram import Input
from bertlab.data.speech.utterances import Frames, SpeechBatch, Utterance, Utterances
from bertlab.interop.load import open_model
from bertlab.models.jasper.config import read_blueprint
from bertlab.models.jasper.load import config_of, stored_blueprint, stored_jasper
from bertlab.models.jasper.model import JasperForCTC, JasperNetwork
from bertlab.tasks import Speech
from tests import tiny
from tests.running import assert_same_weights, refusal, run

BLOCKS = tomllib.loads(tiny.JASPER)["jasper"]


def test_the_published_model_has_its_published_size():
    with torch.device("meta"):
        model = JasperForCTC(config_of(read_blueprint("jasper_10x5dr")))
    assert sum(parameter.numel() for parameter in model.parameters()) == 332_632_349


def nvidia_weights():
    torch.manual_seed(0)
    weights, channels = {}, [16]

    def add(prefix, index, inputs, outputs, kernel):
        weights[f"{prefix}.{index}.weight"] = torch.randn(outputs, inputs, kernel) / (inputs * kernel) ** 0.5
        for name in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{prefix}.{index + 1}.{name}"] = torch.rand(outputs) + 0.2
        weights[f"{prefix}.{index + 1}.num_batches_tracked"] = torch.tensor(5)

    for number, block in enumerate(BLOCKS):
        prefix, filters = f"jasper_encoder.encoder.{number}", block["filters"]
        for step in range(block["repeat"]):
            add(f"{prefix}.conv", 4 * step, filters if step else channels[-1], filters, block["kernel"][0])
        for source in range(number) if block["residual"] else []:
            add(f"{prefix}.res.{source}", 0, channels[source + 1], filters, 1)
        channels.append(filters)
    weights["jasper_decoder.decoder_layers.0.weight"] = torch.randn(5, channels[-1], 1)
    weights["jasper_decoder.decoder_layers.0.bias"] = torch.randn(5)
    return weights | {"audio_preprocessor.featurizer.window": torch.ones(320)}


def padded_forward(weights, states, lengths):
    def convolve(prefix, index, states, lengths, stride=1, dilation=1):
        weight = weights[f"{prefix}.{index}.weight"]
        masked = states * (torch.arange(states.shape[2]) < lengths[:, None, None])
        states = functional.conv1d(masked, weight, None, stride, weight.shape[2] // 2 * dilation, dilation)
        norm = [
            weights[f"{prefix}.{index + 1}.{name}"]
            for name in ("running_mean", "running_var", "weight", "bias")
        ]
        return functional.batch_norm(states, *norm, eps=1e-3), (lengths - 1) // stride + 1

    outputs = []
    for number, block in enumerate(BLOCKS):
        prefix = f"jasper_encoder.encoder.{number}"
        for step in range(block["repeat"]):
            states = states.relu() if step else states
            states, lengths = convolve(
                f"{prefix}.conv", 4 * step, states, lengths, *block["stride"], *block["dilation"]
            )
        for source, earlier in enumerate(outputs if block["residual"] else []):
            states = states + convolve(f"{prefix}.res.{source}", 0, earlier, lengths)[0]
        outputs.append(states := states.relu())
    decoder = [weights[f"jasper_decoder.decoder_layers.0.{name}"] for name in ("weight", "bias")]
    return functional.conv1d(states, *decoder).mT, lengths


@pytest.mark.parametrize("later_names", [False, True])
@pytest.mark.parametrize("width", [0, 64])
def test_a_converted_checkpoint_gives_the_padded_forwards_logits(later_names, width):
    weights = saved = nvidia_weights()
    if later_names:
        saved = {
            name.replace("jasper_encoder.encoder", "encoder.layers").replace(
                "jasper_decoder.decoder_", "decoder."
            ): one
            for name, one in weights.items()
        }
    torch.save({"epoch": 3, "state_dict": saved}, "jasper.pt")
    Path("model.toml").write_text(tiny.JASPER)
    assert main(["convert", "input=jasper.pt", "out=converted", "model.config=model.toml"]) == 0
    stored = open_model("converted")
    network = JasperNetwork(stored_jasper(stored, stored_blueprint(stored))).eval()

    lengths, features = np.array([41, 8, 30]), torch.randn(3, 16, 41)
    expected, expected_lengths = padded_forward(weights, features, torch.from_numpy(lengths))
    packed = torch.cat([one.T[:length] for one, length in zip(features, lengths, strict=True)])
    logits = network(Frames(packed, lengths, width)).logits
    assert logits.lengths.tolist() == expected_lengths.tolist() == [21, 4, 15]
    real = torch.cat([one[:length] for one, length in zip(expected, expected_lengths, strict=True)])
    torch.testing.assert_close(logits.values, real, atol=1e-4, rtol=0)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(capsys):
    weights = nvidia_weights()
    del weights["jasper_encoder.encoder.2.res.1.0.weight"]
    torch.save({"state_dict": weights}, "jasper.pt")
    Path("model.toml").write_text(tiny.JASPER)
    message = refusal(capsys, "convert", "input=jasper.pt", "out=converted", "model.config=model.toml")
    assert "missing: blocks.2.shortcuts.1.conv.weight" in message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("kernel = [5]", "kernel = [4]", "odd"),
        ("features = 16", "features = 16, frame_splicing = 3", "frame_splicing"),
        ("labels.labels", "input_eval.features = 64\nlabels.labels", "differs between"),
        ("labels.labels", "encoder.convmask = false\nlabels.labels", "convmask"),
        ("jasper = [", "jasper = ", "not a Jasper model file"),
    ],
)
def test_a_model_file_that_cannot_be_followed_is_refused(old, new, message):
    Path("model.toml").write_text(tiny.JASPER.replace(old, new))
    with pytest.raises(bertlab.UserError, match=message):
        read_blueprint("model.toml")


def test_decoding_merges_repeats_within_each_utterance_and_the_wer_is_over_all_words():
    best = torch.tensor([1, 1, 4, 1, 0, 2, 2, 2, 0, 3, 0, 1, 4])  # 4 is the blank.
    logits = Frames(functional.one_hot(best).float(), np.array([7, 6]))
    rows = Utterances(
        [Utterance(Clip(0, Path(), text, ""), 1) for text in ("aa b", "b a a c")], Input(), " abc"
    )
    batch = SpeechBatch(logits, torch.tensor([1, 1, 0, 2, 2, 0, 1]), np.array([4, 3]), 0)
    task = Speech(name="asr")
    scores = task.score(rows, task.per_row(logits, batch), "dev")
    assert [one["prediction"] for one in scores.predictions] == ["aa b", "b c a"]
    assert scores.metrics["wer"] == pytest.approx(2 / 6)


@pytest.mark.parametrize("switch", ["gradient_checkpointing=true", "micro_batch_size=auto"])
def test_extra_forward_passes_leave_no_trace_in_the_statistics(own_task, switch):
    assert_same_weights(
        run("train", "plain", *own_task("asr")), run("train", "other", *own_task("asr"), switch)
    )


def test_it_memorises_and_transcribes_whatever_the_batch(own_task):
    arguments = own_task("asr")
    manifest = Path(arguments[1].partition("=")[2])
    settings = [
        "epochs=70",
        "batch_size=11",
        "validate_every=70",
        "task.augment=false",
        "model.dropout=0",
        "lr=0.03",
    ]
    folder = run("train", "run", *arguments, f"data.dev={manifest}", *settings)
    assert folder.read_results()["objective"] == 0
    clips = tiny.read_lines(manifest)
    files, texts = (
        [manifest.with_name(one["audio_filepath"]) for one in clips],
        [one["text"] for one in clips],
    )
    assert [one["prediction"] for one in bertlab.load(folder.path, batch_size=1).predict(files)] == texts
    assert main(["predict", "checkpoint=run", f"input={manifest.parent}/asr_train_*.wav", "out=heard"]) == 0
    heard = tiny.read_lines(Path("heard/predictions.jsonl"))
    assert heard == [{"id": str(file), "prediction": text} for file, text in zip(files, texts, strict=True)]


@pytest.mark.parametrize(
    ("kind", "override", "message"),
    [
        ("asr", "model.hidden_size=8", "for text models"),
        ("asr", "data.max_length=8", "task.max_duration"),
        ("asr", "distill.alpha=1", "applies to text"),
        ("asr", "model.config=jasper_tyni", "Did you mean jasper_tiny"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(own_task, capsys, kind, override, message):
    assert message in refusal(capsys, "train", *own_task(kind), override)


@pytest.mark.real_data
def test_librispeech_is_read_as_downloaded(real_data):
    arguments = [
        "task=librispeech",
        "model=jasper_tiny",
        f"data.dir={real_data}",
        "max_steps=1",
        "batch_size=2",
    ]
    results = run("train", "run", *arguments, "task.max_duration=30").read_results()
    assert results["examples"] == {"train": 54, "dev": 6}
    assert 60 * sum(one["hours"] for one in results["inputs"].values()) == pytest.approx(12.8, abs=0.05)


def test_a_trained_model_is_used_only_with_what_it_hears(own_task, capsys):
    run("train", "run", *own_task("asr"))
    for rate, message in [(8000, "trained with sample_rate = 16000"), (44100, "n_fft must be at least")]:
        Path("other.toml").write_text(tiny.JASPER.replace("{features", f"{{sample_rate = {rate}, features"))
        assert message in refusal(
            capsys, "train", *own_task("asr"), "model.pretrained=run", "model.config=other.toml"
        )
    with pytest.raises(bertlab.UserError, match="is a speech model"):
        bertlab.Embedder("run")
