"""Against what Paddle computed, and against the published recipe for sentence-transformers' vectors."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy, normalize

import bertlab
from bertlab.cli import main
from bertlab.config.settings import Hints
from bertlab.interop.convert.sidecars import read_tokenizer
from bertlab.interop.convert.sources import Checkpoint
from tests.interop.foreign import convert

pytestmark = pytest.mark.real_data


@pytest.fixture
def paddle(real_data):
    return json.loads((real_data / "ernie-tiny/expected.json").read_bytes())


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)


def test_embeddings_are_paddles(real_data, paddle):
    pairs = zip(paddle["inputs"]["text_a"], paddle["inputs"]["text_b"], strict=True)
    rows = "".join(f"0\t{first}\t{second}\n" for first, second in pairs)
    Path("input.tsv").write_text(f"label\ttext_a\ttext_b\n{rows}", encoding="utf-8")
    command = ["embed", f"checkpoint={real_data / 'ernie-tiny'}", "input=input.tsv", "preset=ernie"]
    assert main([*command, "out=top"]) == main([*command, "out=bottom", "layer=0", "pooling=first"]) == 0
    assert_close(np.load("top/cls_emb.npy"), paddle["encoder"]["cls_emb"])
    assert_close(np.load("top/top_layer_emb.npy"), paddle["encoder"]["top_layer_emb"])
    assert_close(np.load("bottom/top_layer_emb.npy"), paddle["encoder"]["embedding_output"])
    assert np.diff(np.load("top/offsets.npy")).tolist() == paddle["inputs"]["seq_lens"]


def test_logits_and_losses_are_paddles(real_data, paddle):
    model, _ = convert(real_data / "ernie-tiny")
    expected = {name: torch.tensor(value) for name, value in paddle["pretraining"].items()}
    inputs = {name: torch.tensor(paddle["inputs"][name]) for name in ("token_type_ids", "attention_mask")}
    output = model(expected["masked_input_ids"], **inputs)
    masked = output.prediction_logits.flatten(0, 1)[expected["mask_pos"]]
    assert_close(masked, expected["mlm_logits"])
    assert_close(cross_entropy(masked, expected["mask_label"]), expected["mask_lm_loss"])
    # For Paddle, 1 means "is the next sentence"; for transformers, 0 does.
    pairs = output.seq_relationship_logits
    assert_close(pairs.flip(1), expected["next_sent_logits"])
    assert_close(cross_entropy(pairs, 1 - expected["next_sent_label"]), expected["next_sent_loss"])


def test_the_released_ernie_vocabulary(real_data):
    tokenizer = read_tokenizer(Checkpoint(real_data / "ernie-demo/params", "fluid"), Hints())
    assert len(tokenizer) == 17964
    assert tokenizer("\N{SNOWMAN WITHOUT SNOW}").input_ids == [1, 17963, 2]
    assert tokenizer("APP").input_ids == tokenizer("app").input_ids


@pytest.mark.slow
def test_mean_pooled_minilm(real_data):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    lines = (real_data / "glue/SST-2/dev.tsv").read_text(encoding="utf-8").splitlines()[1:41]
    texts = [line.split("\t")[0] for line in lines]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    expected = normalize((states * inputs.attention_mask[..., None]).sum(1))
    assert_close(bertlab.embed(name, texts, device="cpu"), expected)
