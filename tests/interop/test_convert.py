"""Conversion, against the model that the foreign checkpoint was made from."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import bertlab
from bertlab.cli import main
from tests.interop import foreign
from tests.interop.foreign import convert, paddle_arrays, write_nvidia, write_paddle
from tests.running import assert_same_weights, refusal, run
from tests.tiny import wordpiece

TEXTS = ["The red Cat runs", "北京 dog"], ["under the hill", "what river sings near a house"]


def assert_same_outputs(converted, model):
    found, tokenizer = converted
    inputs, original_inputs = (
        one(*TEXTS, padding=True, return_tensors="pt") for one in (tokenizer, wordpiece())
    )
    torch.testing.assert_close(
        found(**inputs).to_tuple(), model(**original_inputs).to_tuple(), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize(
    ("scheme", "protocol"), [("fluid", 0), ("paddlenlp", 4), ("paddlenlp", 2), ("dynamic", 3)]
)
def test_paddle_pretraining_checkpoints(scheme, protocol):
    model, words = foreign.ernie()
    source = write_paddle(Path("ernie"), scheme, paddle_arrays(model, scheme), words, protocol)
    assert_same_outputs(convert(source), model)


def test_a_fluid_training_checkpoint_with_an_untied_decoder(capsys):
    model, words = foreign.ernie(tie_word_embeddings=False)
    arrays = paddle_arrays(model, "fluid") | {
        "mask_lm_out_fc.w_0": model.cls.predictions.decoder.weight.numpy().T.copy(),
        "word_embedding_moment1_0": np.ones(3, np.float32),
        "pooled_fc.w_0.master": np.ones(3, np.float32),
        "@LR_DECAY_COUNTER@": np.ones(1, np.int64),
    }
    assert_same_outputs(convert(write_paddle(Path("ernie"), "fluid", arrays, words) / "params"), model)
    assert "@LR_DECAY_COUNTER@, pooled_fc.w_0.master, word_embedding_moment1_0" in capsys.readouterr().err


def test_ernie_2_adds_the_embedding_of_task_0():
    model, words = foreign.ernie()
    tasks = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)
    arrays = paddle_arrays(model, "fluid") | {"task_embedding": tasks}
    source = write_paddle(Path("ernie"), "fluid", arrays, words, use_task_id=True)
    model.bert.embeddings.token_type_embeddings.weight += torch.from_numpy(tasks[0])
    assert_same_outputs(convert(source), model)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForQuestionAnswering"])
def test_fine_tuned_paddlenlp_heads(head):
    model, words = foreign.ernie(getattr(transformers, f"Bert{head}"))
    arrays = paddle_arrays(model, "paddlenlp")
    source = write_paddle(Path("ernie"), "paddlenlp", arrays, words, init_class=f"Ernie{head}")
    assert_same_outputs(convert(source / "model_state.pdparams"), model)


@pytest.mark.parametrize(
    ("head", "is_archive"), [("ForPreTraining", True), ("ForSequenceClassification", False)]
)
def test_nvidia_checkpoints(head, is_archive):
    model, words = foreign.original(getattr(transformers, f"Bert{head}"), hidden_act="gelu_pytorch_tanh")
    state = foreign.nvidia_state(model)
    assert len(state["bert.embeddings.word_embeddings.weight"]) > len(words)
    file = write_nvidia(Path("nvidia"), state, words, _use_new_zipfile_serialization=is_archive)
    assert_same_outputs(convert(file), model)


def test_a_lone_file_needs_its_config_and_vocabulary_named(capsys):
    model, words = foreign.original(hidden_act="gelu_pytorch_tanh")
    write_nvidia(Path("nvidia"), foreign.nvidia_state(model), words).rename("lone.pt")
    command = ["convert", "input=lone.pt", "out=converted"]
    assert "model.tokenizer=" in refusal(capsys, *command)
    assert "number of attention heads" in refusal(capsys, *command, "model.tokenizer=nvidia/vocab.txt")
    assert_same_outputs(convert("lone.pt", "model.tokenizer=nvidia", "model.num_attention_heads=4"), model)
    assert_same_outputs(
        convert("lone.pt", "model.tokenizer=nvidia", "model.config=nvidia", out="again"), model
    )


def test_a_tokenizer_json_can_stand_for_the_vocabulary():
    model, words = foreign.original(hidden_act="gelu_pytorch_tanh")
    file = write_nvidia(Path("nvidia"), foreign.nvidia_state(model), words)
    file.with_name("vocab.txt").unlink()
    wordpiece().backend_tokenizer.save("own.json")
    assert_same_outputs(convert(file, "model.tokenizer=own.json"), model)


def test_a_flipped_bit_in_a_converted_model_is_named(capsys):
    model, words = foreign.ernie()
    convert(write_paddle(Path("ernie"), "fluid", paddle_arrays(model, "fluid"), words))
    weights = bytearray(Path("converted/model.safetensors").read_bytes())
    weights[-5] ^= 1
    Path("converted/model.safetensors").write_bytes(weights)
    Path("lines.txt").write_text("a red cat")
    message = refusal(capsys, "embed", "checkpoint=converted", "input=lines.txt", "out=vectors")
    assert "model.safetensors is not as it was saved" in message


def test_every_faulty_tensor_is_named_and_nothing_is_written(capsys):
    model, words = foreign.ernie()
    arrays = paddle_arrays(model, "fluid")
    del arrays["encoder_layer_1_ffn_fc_1.b_0"]
    arrays["encoder_layer_2_ffn_fc_0.w_0"] = arrays["encoder_layer_2_ffn_fc_0.w_0"][:, :40].copy()
    arrays["pooled_fc.b_0"][3] = np.nan
    write_paddle(Path("ernie"), "fluid", arrays | {"crf_transition": np.ones(3, np.float32)}, words)
    message = refusal(capsys, "convert", "input=ernie", "out=converted")
    assert "missing: encoder_layer_1_ffn_fc_1.b_0\n" in message
    assert "unknown: crf_transition\n" in message
    assert "of another shape: encoder_layer_2_ffn_fc_0.w_0 ([40, 32] for [48, 32])\n" in message
    assert "not finite: pooled_fc.b_0\n" in message
    assert [path.name for path in Path().iterdir()] == ["ernie"]


def test_ignore_leaves_out_what_it_names(capsys):
    model, words = foreign.ernie()
    arrays = paddle_arrays(model, "fluid") | {"crf_transition": np.ones(3, np.float32)}
    write_paddle(Path("ernie"), "fluid", arrays, words)
    assert "crv* matches no tensor" in refusal(capsys, "convert", "input=ernie", "out=x", "ignore=crv*")
    assert_same_outputs(convert("ernie", "ignore=[crf_*]"), model)
    assert "crf_transition" in Path("converted/README.md").read_text()


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("ernie_config.json", "{", "ernie_config.json: it is not valid JSON"),
        ("ernie_config.json", '{"num_attention_heads": 4}', "hidden_act"),
        ("ernie_config.json", '{"hidden_act": "relu", "num_attention_heads": 5}', "not a multiple"),
        ("ernie_config.json", '{"model_type": "roberta"}', "a roberta model"),
        ("vocab.txt", "[PAD]\t0\n[CLS]\tone\n", "vocab.txt, line 2"),
        ("vocab.txt", "[PAD]\n[CLS]\n[SEP]\n[MASK]\n", "lacks [UNK]"),
        ("vocab.txt", "[PAD]\n[CLS]\n[SEP]\n[MASK]\n[UNK]\t999\n", "1,000 tokens"),
        ("params/word_embedding", "", "word_embedding is not a whole Paddle variable"),
    ],
)
def test_bad_files_are_named(capsys, file, content, cause):
    model, words = foreign.ernie()
    (write_paddle(Path("ernie"), "fluid", paddle_arrays(model, "fluid"), words) / file).write_text(content)
    assert cause in refusal(capsys, "convert", "input=ernie", "out=converted")


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_runs_no_code(capsys):
    Path("model.pdparams").write_bytes(pickle.dumps({"weight": MakesFolder()}))
    torch.save({"model": {"weight": MakesFolder()}}, "model.pt")
    assert "mkdir" in refusal(capsys, "convert", "input=model.pdparams", "out=converted")
    assert "could run code" in refusal(capsys, "convert", "input=model.pt", "out=converted")
    assert not Path("ran").exists()


def test_damaged_pytorch_files(capsys):
    model, words = foreign.original()
    state = foreign.nvidia_state(model) | {"bert.pooler.dense_act.bias": torch.ones(1).expand(10**12)}
    file = write_nvidia(Path("nvidia"), state, words)
    assert "bert.pooler.dense_act.bias" in refusal(capsys, "convert", f"input={file}", "out=converted")
    file.write_bytes(file.read_bytes()[:5000])
    assert "not a whole PyTorch checkpoint" in refusal(capsys, "convert", f"input={file}", "out=converted")


def test_what_is_no_foreign_checkpoint(capsys, tiny_bert):
    Path("notes.txt").write_text("hello")
    assert "does not exist" in refusal(capsys, "convert", "input=absent", "out=converted")
    assert "neither a PyTorch" in refusal(capsys, "convert", "input=notes.txt", "out=converted")
    assert "used as it is" in refusal(capsys, "convert", f"input={tiny_bert}", "out=converted")


@pytest.mark.slow
def test_training_starts_from_a_foreign_checkpoint(own_task):
    model, words = foreign.ernie()
    write_paddle(Path("ernie"), "fluid", paddle_arrays(model, "fluid"), words)
    convert("ernie")
    for command, kind in [("train", "classify"), ("pretrain", "mlm")]:
        usual = [one for one in own_task(kind) if not one.startswith("model.pretrained")]
        direct = run(command, f"direct_{kind}", *usual, "model.pretrained=ernie")
        assert_same_weights(direct, run(command, f"converted_{kind}", *usual, "model.pretrained=converted"))
        assert direct.read_config()["model"]["pretrained"] == str(Path("ernie").absolute())
    convert(direct.last_checkpoint, out="pretrained")  # With its decoder tied.


def test_a_changed_checkpoint_is_converted_again():
    model, words = foreign.original(transformers.BertForSequenceClassification)
    state = foreign.nvidia_state(model)
    for favoured in (0, 1):
        state["classifier.bias"] = 50 * torch.eye(2)[favoured]
        shutil.rmtree("nvidia", ignore_errors=True)
        file = write_nvidia(Path("nvidia"), state, words)
        assert bertlab.load(file).predict("a cat")[0]["prediction"] == str(favoured)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classify", "qa_apart", "ngrams"])
def test_own_checkpoint_alone_gives_the_saved_model(trained, name):
    folder = trained(name)
    shutil.copy(folder.last_checkpoint, "moved.ckpt")
    assert main(["convert", "input=moved.ckpt", "out=converted"]) == 0
    (weights,) = folder.model.glob("*.safetensors")
    torch.testing.assert_close(load_file(f"converted/{weights.name}"), load_file(weights), rtol=0, atol=0)
    for file in ("config.json", "tokenizer.json"):
        assert json.loads(Path("converted", file).read_bytes()) == json.loads(
            (folder.model / file).read_bytes()
        )


def test_eval_takes_a_checkpoint_with_the_data_of_its_run(trained):
    folder = trained("classify")
    scored = run("eval", "scored", f"checkpoint={folder.last_checkpoint}")
    assert scored.read_results()["metrics"]["dev"] == pytest.approx(folder.read_results()["metrics"]["dev"])


def test_own_checkpoint_is_checked_too(trained, capsys):
    state = torch.load(trained("ngrams").last_checkpoint, weights_only=True)
    command = ["convert", "input=changed.ckpt", "out=converted"]
    torch.save(state | {"model_files": state["model_files"] | {"../outside.json": "{}"}}, "changed.ckpt")
    assert "does not describe its model" in refusal(capsys, *command)
    del state["state_dict"]["network.model.bert.ngram_encoder.vectors.weight"]
    torch.save(state, "changed.ckpt")
    assert "missing: bert.ngram_encoder.vectors.weight" in refusal(capsys, *command)
    assert [path.name for path in Path().iterdir()] == ["changed.ckpt"]
