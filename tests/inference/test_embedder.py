"""Embeddings, against transformers' own forward on one input at a time."""

import json
import random
import shutil
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import bertlab
from bertlab.cli import main
from bertlab.config.settings import InputSettings
from bertlab.data.batch import PackedBatch
from bertlab.data.sources import open_files
from bertlab.inference.files import embed_file
from tests.interop import conftest as interop
from tests.running import refusal
from tests.tiny import read_lines, save_model, sentence, write_lines

trained = interop.trained
_RNG = random.Random(0)
INPUTS = [(sentence(_RNG), sentence(_RNG) if number % 3 else None) for number in range(11)]


def stock(folder, inputs, **options):
    model = transformers.AutoModel.from_pretrained(folder).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(*pair, return_tensors="pt", **options) for pair in inputs]
    if model.config.model_type in ("distilbert", "modernbert", "mpnet"):
        encoded = [{"input_ids": one.input_ids} for one in encoded]
    return [model(**one, output_hidden_states=True) for one in encoded]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def embed(model, file, *overrides, out="vectors"):
    assert (
        main(["embed", f"checkpoint={model}", f"input={file}", f"out={out}", "accelerator=cpu", *overrides])
        == 0
    )
    return np.load(f"{out}/cls_emb.npy")


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "distilbert", "megatron-bert", "albert", "modernbert", "mpnet"]
)
def test_every_layer_and_pooling(kind):
    folder = save_model(Path("model"), kind)
    outputs = stock(folder, INPUTS)
    for layer in (0, 2, -1):
        states = [(one.last_hidden_state if layer < 0 else one.hidden_states[layer])[0] for one in outputs]
        first = bertlab.Embedder(folder, pooling="first", layer=layer, batch_size=4, device="cpu")
        assert_close(
            np.concatenate([one.tokens for one in first.stream(INPUTS, tokens=True)]), torch.cat(states)
        )
        assert_close(first.embed(INPUTS), [one[0] for one in states])
    means = torch.stack([one.mean(0) for one in states])
    found = bertlab.embed(folder, INPUTS, pooling="mean", normalize=True, device="cpu")
    assert_close(found, means / means.norm(dim=1, keepdim=True))
    assert_close(bertlab.embed(folder, INPUTS, device="cpu"), means)
    if "pooler_output" in outputs[0]:
        pooled = [one.pooler_output[0] for one in outputs]
        assert_close(bertlab.embed(folder, INPUTS, pooling="pooler", device="cpu"), pooled)


@pytest.mark.parametrize(("name", "layers"), [("ngrams", [1, 2, 3]), ("qa_apart", [3])])
def test_own_architectures_give_the_states_of_training(trained, name, layers):
    predictor = bertlab.load(trained(name).path, device="cpu")
    pair = "where the red cat runs", "a dog near the river"
    batch = PackedBatch.of([predictor.encoder.join(*predictor.encoder.tokenize(pair))._asdict()])
    with torch.no_grad():
        expected = predictor.network(batch, [layer - 1 for layer in layers]).states
    for layer, states in zip(layers, expected, strict=True):
        (found,) = bertlab.Embedder(trained(name).path, layer=layer, device="cpu").stream([pair], tokens=True)
        assert_close(found.tokens, states)


@pytest.mark.parametrize(("layer", "is_apart"), [(1, True), (2, True), (3, False)])
def test_separated_layers_do_not_see_the_other_text(trained, layer, is_apart):
    pairs = [("what cat", "a red hill"), ("what cat", "the dog sings")]
    first, second = bertlab.embed(trained("qa_apart").path, pairs, pooling="first", layer=layer, device="cpu")
    assert np.allclose(first, second, atol=1e-5) == is_apart


def test_ernies_files_in_input_order(tiny_bert):
    inputs = [('"red cat', "dog"), *INPUTS, ("cat " * 30, "dog " * 9)]
    rows = "".join(f"{first}\t{second or ''}\t0\n" for first, second in inputs)
    Path("input.tsv").write_text(f"text_a\ttext_b\tlabel\n{rows}")
    vectors = embed(tiny_bert, "input.tsv", "preset=ernie", "batch_size=2", "data.max_length=32")
    outputs = stock(tiny_bert, inputs, truncation=True, max_length=32)
    tokens, offsets = np.load("vectors/top_layer_emb.npy"), np.load("vectors/offsets.npy")
    assert (vectors.dtype, tokens.dtype, offsets[-1]) == (np.float32, np.float32, len(tokens))
    assert_close(vectors, [one.pooler_output[0] for one in outputs])
    for row, output in enumerate(outputs):
        assert_close(tokens[offsets[row] : offsets[row + 1]], output.last_hidden_state[0])
    assert [row["truncated"] for row in read_lines(Path("vectors/rows.jsonl"))] == [False] * 12 + [True]
    about = json.loads(Path("vectors/embeddings.json").read_bytes())
    assert about.items() >= {"format": 1, "pooling": "pooler", "layer": 3, "rows": 13, "truncated": 1}.items()
    assert about["crc32"]["cls_emb.npy"] == zlib.crc32(Path("vectors/cls_emb.npy").read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "overrides", "inputs"),
    [
        ("lines.txt", "red\tcat\n\ndog, hill\n", [], [("red cat", None), ("dog, hill", None)]),
        ("one.tsv", "text_a\nred cat\ndog\n", [], [("red cat", None), ("dog", None)]),
        ("own.csv", "a,b\nred,cat\n", ["data.text=b", "data.text_pair=a"], [("cat", "red")]),
        ("first.csv", "text_a,text_b\nred,cat\n", ["data.text=text_a"], [("red", None)]),
        (
            "some.jsonl",
            '{"text": "red"}\n{"text": "a", "text_pair": "cat"}',
            [],
            [("red", None), ("a", "cat")],
        ),
    ],
)
def test_other_inputs(tiny_bert, name, content, overrides, inputs):
    Path(name).write_text(content)
    vectors = embed(tiny_bert, name, *overrides)
    assert_close(vectors, [one.last_hidden_state[0].mean(0) for one in stock(tiny_bert, inputs)])
    assert {file.name for file in Path("vectors").iterdir()} == {
        "cls_emb.npy",
        "rows.jsonl",
        "embeddings.json",
    }


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(tiny_bert):
    embedder, peaks = bertlab.Embedder(tiny_bert, layer=0, device="cpu"), []
    for count in (500, 4000):
        file = write_lines(Path(f"{count}.jsonl"), [{"text": f"red cat {number}"} for number in range(count)])
        Path(str(count)).mkdir()
        tracemalloc.start()
        embed_file(embedder, open_files(str(file)), InputSettings(), Path(str(count)), tokens=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 500_000  # Kept, the further rows' arrays and examples would take 2 MB.


def test_an_occupied_folder_is_refused_before_anything_is_read(capsys):
    Path("mine.txt").write_text("kept")
    for command in (["embed", "checkpoint=absent", "input=absent"], ["export", "checkpoint=absent"]):
        assert "not an empty folder" in refusal(capsys, *command, "out=.")
        assert "not an empty folder" in refusal(capsys, *command, "out=mine.txt")


def test_an_empty_folder_stays_empty_on_failure_and_is_filled_in_place(capsys, tiny_bert):
    Path("vectors").mkdir()
    identity = Path("vectors").stat().st_ino
    Path("input.csv").write_text("text,id\nred,1\ncat,2,3\n")
    message = refusal(capsys, "embed", f"checkpoint={tiny_bert}", "input=input.csv", "out=vectors")
    assert "input.csv, line 3" in message
    assert not list(Path("vectors").iterdir())
    Path("input.csv").write_text("text,id\nred,1\n")
    assert embed(tiny_bert, "input.csv").shape == (1, 32)
    assert Path("vectors").stat().st_ino == identity


def test_no_random_weight_is_used(tiny_bert):
    folder = shutil.copytree(tiny_bert, Path("model"))
    weights = load_file(tiny_bert / "model.safetensors")
    del weights["pooler.dense.weight"], weights["pooler.dense.bias"]
    save_file(weights, folder / "model.safetensors")
    assert bertlab.Embedder(folder).pooling == "mean"
    with pytest.raises(bertlab.UserError, match="has no pooler"):
        bertlab.Embedder(folder, pooling="pooler")
    del weights["encoder.layer.1.output.dense.bias"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(bertlab.UserError, match=r"encoder\.layer\.1\.output\.dense\.bias"):
        bertlab.Embedder(folder)


@pytest.mark.parametrize(
    ("inputs", "options", "cause"),
    [
        ([], {"layer": 4}, "layers 0"),
        ([], {"layer": 1, "pooling": "pooler"}, "only the top layer"),
        ([], {"pooling": "max"}, "pooling=max"),
        ([], {"max_length": 500}, "at most 130"),
        ([3], {}, "a text or a pair"),
    ],
)
def test_mistakes_in_python(tiny_bert, inputs, options, cause):
    with pytest.raises(bertlab.UserError, match=cause):
        bertlab.embed(tiny_bert, inputs, **options)


def test_no_input_and_a_lone_text(tiny_bert):
    embedder = bertlab.Embedder(tiny_bert)
    assert (embedder.embed([]).shape, embedder.embed("red cat").shape) == ((0, 32), (1, 32))
