import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

from bertlab.data.speech.audio import read_audio
from bertlab.data.speech.clips import Clip
from bertlab.data.speech.spectrogram import FeatureConfig, Input, cut_out, log_mel
from bertlab.data.speech.transcripts import spelled
from bertlab.data.speech.utterances import Utterance, Utterances
from tests import tiny
from tests.running import assert_same_weights, refusal, run

ENGLISH = " abcdefghijklmnopqrstuvwxyz'"


@pytest.mark.parametrize("count", [16000, 5555])
def test_features_equal_librosas(count):
    with np.load(Path(__file__).with_name("librosa_features.npz")) as stored:
        samples, expected = stored["samples"][:count], stored[f"of_{count}"]
    np.testing.assert_allclose(log_mel(samples, FeatureConfig()), expected, atol=1e-4)
    assert FeatureConfig().frames_in(count / 16000) == len(expected)


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", 8000, 1), ("a.flac", 44100, 2)])
@pytest.mark.parametrize("speed", [1.0, 1.1])
def test_any_rate_and_channel_count_gives_the_same_sound(name, rate, channels, speed):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)
    soundfile.write(name, np.tile(tone[:, None], channels), rate)
    samples = read_audio(Path(name), 16000, speed)
    assert len(samples) == round(16000 / speed)
    expected = 0.5 * np.sin(2 * np.pi * 440 * speed * np.arange(len(samples)) / 16000)
    np.testing.assert_allclose(samples[500:-500], expected[500:-500], atol=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_spec_augment_zeroes_whole_stripes_within_the_utterance(seed):
    settings = Input(cutout_x_regions=1, cutout_x_width=6, cutout_y_regions=1, cutout_y_width=4)
    is_cut = cut_out(torch.ones(9, 64), settings, np.random.default_rng(seed)) == 0
    assert (is_cut.all(0).sum(), is_cut.all(1).sum(), is_cut.sum()) == (6, 4, 6 * 9 + 4 * 58)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("IT'S  FINE", ("it's fine", 0)),
        (
            "Dr. Müller’s 21st café, 1,200 & 007!",
            ("doctor muller's twenty first cafe one thousand two hundred and zero zero seven", 0),
        ),
        ("a б c", ("a c", 1)),
    ],
)
def test_transcripts_are_spelled_in_the_alphabet(text, expected):
    assert spelled(text, ENGLISH) == expected


@pytest.mark.parametrize("seed", range(10))
def test_bucketing_draws_every_clip_once_and_spares_padding(seed):
    rng = np.random.default_rng(seed)
    seconds = rng.uniform(1, 16, rng.integers(200, 400))
    members = [Utterance(Clip(number, Path(), "", ""), one) for number, one in enumerate(seconds)]
    rows = Utterances(members, Input(), ENGLISH, bucket=8)
    epochs = [
        [rows.draw(seed, epoch, start, start + 8) for start in range(0, len(rows), 8)] for epoch in (0, 1)
    ]
    orders = [[one.clip.id for batch in batches for one in batch.members] for batches in epochs]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(len(rows)))
    assert sum(batch.lengths.max() * len(batch) for batch in epochs[0]) < 1.2 * rows.lengths.sum()


@pytest.fixture
def clips(tmp_path):
    return tiny.read_lines(tiny.write_recordings(tmp_path / "own.jsonl", 6))


def test_every_layout_trains_the_same_weights(own_task, clips):
    entries = [
        {
            "transcript": one["text"].upper(),
            "files": [{"fname": "gone.wav", "speed": 0.9}, {"fname": one["audio_filepath"], "speed": 1}],
        }
        for one in clips
    ]
    Path("first.json").write_text(json.dumps(entries[:2]))
    Path("second.json").write_text(json.dumps(entries[2:]))
    chapter = Path("LibriSpeech/train-clean-100/1/2")
    chapter.mkdir(parents=True)
    for number, one in enumerate(clips):
        soundfile.write(chapter / f"1-2-{number}.flac", *soundfile.read(one["audio_filepath"], dtype="int16"))
    (chapter / "1-2.trans.txt").write_text(
        "".join(f"1-2-{n} {one['text'].upper()}\r\n" for n, one in enumerate(clips))
    )

    lines = run("train", "lines", *own_task("asr"), "data.train=own.jsonl")
    assert_same_weights(
        lines, run("train", "nvidia", *own_task("asr"), "data.train=[first.json,second.json]")
    )
    folders = run("train", "folders", *own_task("asr"), "task=librispeech", "data.train=null", "data.dir=.")
    assert_same_weights(lines, folders)


def test_clips_outside_the_limits_are_counted_and_dev_keeps_all(own_task, clips):
    seconds = np.array([soundfile.info(one["audio_filepath"]).duration for one in clips])
    limit = float(np.median(seconds))
    files = ["data.train=own.jsonl", "data.dev=own.jsonl"]
    results = run("train", "run", *own_task("asr"), *files, f"task.max_duration={limit}").read_results()
    assert results["examples"] == {"train": 3, "dev": 6}
    assert results["inputs"]["train"]["dropped_as_too_long"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("text", "too long for"),
        ("missing", "does not exist"),
        ("header", "not a sound file"),
        ("body", "damaged"),
    ],
)
def test_a_bad_clip_is_named_or_skipped(own_task, clips, capsys, fault, message):
    soundfile.write("whole.flac", np.random.default_rng(0).normal(0, 0.1, 12000), 16000)
    sound = Path("whole.flac").read_bytes()
    Path("bad.flac").write_bytes({"header": b"<html>", "body": sound[: len(sound) // 2]}.get(fault, sound))
    row = {
        "audio_filepath": "typo.flac" if fault == "missing" else "bad.flac",
        "text": "ab" * (50 if fault == "text" else 1),
    }
    tiny.write_lines(Path("train.jsonl"), [*clips, row])
    arguments = [*own_task("asr"), "data.train=train.jsonl"]
    error = refusal(capsys, "train", *arguments, "logger=csv")
    assert "train.jsonl, line 7" in error
    assert message in error
    results = run("train", "run", *arguments, "data.skip_broken=true").read_results()
    assert (results["inputs"]["train"]["skipped_rows"], results["skipped_updates"]) == (1, 0)


def test_a_dev_transcript_too_long_for_its_clip_is_named_and_leaves_the_loss_finite(own_task, clips):
    tiny.write_lines(Path("dev.jsonl"), [*clips, clips[0] | {"text": "ab" * 50}])
    results = run("train", "run", *own_task("asr"), "data.dev=dev.jsonl").read_results()
    assert results["metrics"]["dev"]["loss"] > 0
    assert "dev.jsonl, line 7" in results["warnings"][0]


def test_an_offset_chooses_a_part_of_a_file(own_task, clips):
    sounds = [soundfile.read(one["audio_filepath"], dtype="int16")[0] for one in clips]
    soundfile.write("all.wav", np.concatenate(sounds), 16000)
    stops = np.cumsum([len(sound) for sound in sounds])
    rows = [
        one
        | {"audio_filepath": "all.wav", "offset": (stop - len(sound)) / 16000, "duration": len(sound) / 16000}
        for one, sound, stop in zip(clips, sounds, stops, strict=True)
    ]
    tiny.write_lines(Path("parts.jsonl"), rows)
    assert_same_weights(
        *(run("train", name, *own_task("asr"), f"data.train={name}.jsonl") for name in ("own", "parts"))
    )


@pytest.mark.parametrize("text", [None, " ", "???"])
def test_a_missing_transcript_is_not_silence(own_task, clips, capsys, text):
    tiny.write_lines(Path("dev.jsonl"), [*clips, clips[0] | {"text": text}])
    assert "line 7: its transcript has no" in refusal(capsys, "train", *own_task("asr"), "data.dev=dev.jsonl")
